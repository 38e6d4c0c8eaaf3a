"""Makes the gradient in forward, while each row is in cache, for an expected upstream gradient.

An upstream gradient is expected once it has come twice running. Backward hands over what forward
made if the expectation held, and otherwise does its usual work; the bits are the same. Only the
first forward after a backward works ahead, so at most one gradient is held early or made in vain.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _native, _outputs
from ._native import Call
from ._outputs import Gradients
from ._torch_internals import has_saved_tensor_hooks


class Early(NamedTuple):
    gradients: Gradients
    upstream: float | Tensor  # that they were made for


# The loss, then the table and the divisor if they were kept.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def _new_gradients(call: Call) -> Gradients:
    reject = call[2]
    return _outputs.new_gradients(
        call[0], reject if reject is not None and reject.requires_grad else None
    )


class _Cpu:
    """Keeps no table, which for narrow rows is as large as the logits."""

    def __init__(self) -> None:
        self.last: float | None = 1.0
        self.expected: float | None = None

    def loss(self, call: Call, early: Early | None = None) -> Tensor:
        logits, target, _, _, objective = call
        loss = _outputs.new_losses(logits, target, objective.reduction)
        _native.one_read(call, loss, None, None, *(early or ()))
        return loss

    def forward(self, call: Call) -> tuple[Outputs, Early | None]:
        expected, self.expected = self.expected, None
        if expected is None or has_saved_tensor_hooks():
            return _native.forward(call), None
        early = Early(_new_gradients(call), expected)
        return (self.loss(call, early), None, None), early

    def came(self, upstream: Tensor, early: Early | None) -> bool:
        """Notes an upstream gradient, and says whether `early` is surely made for it."""
        value = None if upstream.dim() else upstream.item()
        self.expected, self.last = value if value == self.last else None, value
        return early is not None and early.upstream == value


class _Cuda:
    """Reading the upstream gradient would wait for the GPU, so the kernels keep the expectation."""

    fewest_bytes = 1 << 25  # fewer logits are still in the cache when backward reads them

    def __init__(self) -> None:
        self.due = False

    def loss(self, call: Call) -> Tensor:
        return _native.forward(call)[0]

    def forward(self, call: Call) -> tuple[Outputs, Early | None]:
        logits, target, _, columns, objective = call
        if (
            logits.nbytes < self.fewest_bytes
            or objective.reduction == "none"
            or not _native.suits_one_read(logits, columns)
        ):
            return _native.forward(call), None
        due, self.due = self.due, False
        outputs, early = _outputs.new_loss(logits, target, objective.reduction), None
        if due and not has_saved_tensor_hooks():
            early = Early(_new_gradients(call), torch.empty_like(outputs[2]))
        _native.one_read(call, *outputs, *(early or ()))  # either way, or the last bits would vary
        return outputs, early

    def came(self, upstream: Tensor, early: Early | None) -> bool:
        self.due = True
        return False


CPU, CUDA = _Cpu(), _Cuda()


def on_device_of(logits: Tensor) -> _Cpu | _Cuda:
    return CPU if logits.is_cpu else CUDA
