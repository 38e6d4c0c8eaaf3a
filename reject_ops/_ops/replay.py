"""Keeps a chunk that is computed again in backward the same as it was in forward."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._core import ranges
from .autograd import Context

_CHANGED = (
    "backward had to compute the loss again, and got another value. phi and the class layer must "
    "not change before backward, as they do after torch.func.functional_call or in a closure over "
    "a loop's variable, and for a second derivative they must draw no random numbers. Or give "
    "scratch_bytes room for all rows."
)


def forbid_change(again: Tensor, first: Tensor, tolerance: float) -> Tensor:
    """Returns 0, as `ranges.forbid` does."""
    return ranges.forbid((again - first).abs() > tolerance * (1 + first.abs()), _CHANGED)


class Unchanged(torch.autograd.Function):
    """For a checkpoint's result. There a saved tensor comes back recomputed."""

    @staticmethod
    def forward(ctx: Context, result: Tensor) -> Tensor:
        ctx.first = result.clone()
        ctx.save_for_backward(result)
        return result.clone()

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> Tensor:
        forbid_change(ctx.saved_tensors[0].detach(), ctx.first, 1e-4)
        return upstream


def _is_switch(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(entry, str) for entry in value)
    return isinstance(value, bool | str)


class Switches:
    """A module's flags and names as they are now, such as `training` or which adapter is active."""

    def __init__(self, module: nn.Module) -> None:
        self.values = [
            (vars(part), name, value[:] if isinstance(value, list) else value)
            for part in module.modules()
            for name, value in vars(part).items()
            if _is_switch(value)
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        moved = [
            (own, name, then, own[name])
            for own, name, then in self.values
            if own.get(name, then) != then
        ]
        for own, name, then, _ in moved:
            own[name] = then
        try:
            yield
        finally:
            for own, name, _, now in moved:
                own[name] = now
