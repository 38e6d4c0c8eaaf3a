"""Makes the gradient in forward, while each row is in cache, for an expected upstream gradient.

An upstream gradient is expected once it has come twice running. Backward hands over what forward
made if the expectation held, and otherwise does its usual work; the bits are the same. Only the
first forward after a backward works ahead, so at most one gradient is held early or made in vain.

This is for the CPU alone: on a GPU, reading the upstream gradient would wait for the device.
"""

from typing import NamedTuple

from torch import Tensor

from . import _native, _outputs
from ._native import Call
from ._outputs import Gradients
from ._torch_internals import has_saved_tensor_hooks


class Early(NamedTuple):
    gradients: Gradients
    upstream: float  # that they were made for


# The loss, then the table and the divisor if they were kept.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def applies(logits: Tensor) -> bool:
    return logits.is_cpu


class Expectation:
    """What recent backward passes suggest of the next. It steers work, and never a result."""

    def __init__(self) -> None:
        self.last: float | None = 1.0
        self.expected: float | None = None

    def forward(self, call: Call) -> tuple[Outputs, Early | None]:
        expected, self.expected = self.expected, None
        if expected is None or has_saved_tensor_hooks():
            return _native.forward(call), None
        logits, _, reject, _, _ = call
        wanted = reject if reject is not None and reject.requires_grad else None
        early = Early(_outputs.new_gradients(logits, wanted), expected)
        return (_native.one_read(call, *early), None, None), early

    def came(self, upstream: Tensor, early: Early | None) -> bool:
        """Notes an upstream gradient, and says whether `early` was made for it."""
        value = None if upstream.dim() else upstream.item()
        self.expected, self.last = value if value == self.last else None, value
        return early is not None and early.upstream == value


expectation = Expectation()
