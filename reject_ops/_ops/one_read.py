"""Makes the gradient in forward, while each row is in cache, for an expected upstream gradient.

An upstream gradient is expected once it has come twice running. Backward hands over what forward
made if the expectation held, and otherwise does its usual work; the bits are the same. Only the
first forward after a backward works ahead, so at most one gradient is held early or made in vain.

This is for the CPU alone: on a GPU, reading the upstream gradient would wait for the device.
"""

from typing import NamedTuple

from torch import Tensor

from .._core.torch_internals import has_saved_tensor_hooks
from .._kernels.outputs import LogitGradients


class Guess(NamedTuple):
    gradients: LogitGradients
    upstream: float  # that they were made for


def applies(logits: Tensor) -> bool:
    return logits.is_cpu


class Expectation:
    """What recent backward passes suggest of the next. It steers work, and never a result."""

    def __init__(self) -> None:
        self.last: float | None = 1.0
        self.expected: float | None = None

    def take(self) -> float | None:
        """The upstream gradient that this forward should work ahead for, if any."""
        expected, self.expected = self.expected, None
        return None if has_saved_tensor_hooks() else expected

    def came(self, upstream: Tensor, guess: Guess | None) -> bool:
        """Notes an upstream gradient, and says whether `guess` was made for it."""
        value = None if upstream.dim() else upstream.item()
        self.expected, self.last = value if value == self.last else None, value
        return guess is not None and guess.upstream == value


expectation = Expectation()
