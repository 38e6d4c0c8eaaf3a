"""Range checks on values inside tensors, which hold under torch.compile, torch.func and export.

On the CPU they raise a typed error. Elsewhere they assert on the device, without synchronising.
"""

from typing import Any

import torch
from torch import Tensor

from . import _torch_internals as internals
from ._backends import can_read
from ._objective import Objective

_LAST_COLUMN = (
    " The last column is the reject logit, not a class: a model for K classes needs K + 1 outputs,"
    " or pass reject_logit."
)


def _assert_within(values: Tensor, name: str, high: int) -> None:
    allowed = "[0, K - 1] or ignore_index." + _LAST_COLUMN if name == "target" else f"[0, {high}]"
    internals.assert_async(((values >= 0) & (values <= high)).all(), f"{name} must be in {allowed}")


def check(values: Tensor, name: str, high: int) -> None:
    """That `values` are in [0, high]. For code that is never traced; otherwise see `require`."""
    if not values.is_cpu:
        _assert_within(values, name, high)
    elif values.numel():
        low, top = (bound.item() for bound in values.aminmax())
        if not (low >= 0 and top <= high):
            bad = top if low >= 0 else low
            if name != "target":
                raise ValueError(f"{name} must be in [0, {high}], got {bad}")
            raise IndexError(
                f"target must be in [0, {high}] or equal ignore_index, got {bad}."
                + (_LAST_COLUMN if bad == high + 1 else "")
            )


def surely_within(values: Tensor, high: int) -> bool:
    """Whether a look at `values`, where one is possible, finds them all in [0, high]."""
    if not (can_read(values) and values.numel()):
        return False
    low, top = values.aminmax()
    return low.item() >= 0 and top.item() <= high


def _require(values: Tensor, name: str, high: int) -> Tensor:
    check(values, name, high)
    return _zero(values)


def _zero(values: Tensor, *_: Any) -> Tensor:
    return values.new_zeros((), dtype=torch.int64)


torch.library.define("reject_ops::require", "(Tensor values, str name, SymInt high) -> Tensor")
torch.library.impl("reject_ops::require", "CompositeExplicitAutograd", _require)
torch.library.register_fake("reject_ops::require", _zero)
torch.library.register_vmap(
    "reject_ops::require", lambda _info, _dims, *args: (torch.ops.reject_ops.require(*args), None)
)


def require(values: Tensor, name: str, high: int) -> Tensor:
    """Checks that `values` are in [0, high] and returns 0.

    Add the result to something that is used, or a compiler drops the check.
    """
    if can_read(values):
        return _require(values.detach(), name, high)
    if internals.is_exporting():  # an exported program holds only PyTorch's own operators
        _assert_within(values, name, high)
        return _zero(values)
    return torch.ops.reject_ops.require(values.detach(), name, high)


def checked_target(
    target: Tensor,
    classes: int,
    ignore_index: int,
    cost: float | Tensor = 0.0,
    q: float | Tensor = 0.0,
) -> Tensor:
    """`target`, once it, `q` and the costs of its counted rows are known to be in range."""
    if type(cost) is float and type(q) is float and surely_within(target, classes - 1):
        return target
    ignored = target == ignore_index
    zero = require(target.masked_fill(ignored, 0), "target", classes - 1)
    if isinstance(cost, Tensor):
        zero = zero + require(torch.where(ignored, 0, cost) if cost.dim() else cost, "cost", 1)
    if isinstance(q, Tensor):
        zero = zero + require(q, "q", 1)
    return target + zero


def checked_for(objective: Objective, target: Tensor, classes: int) -> Tensor:
    return checked_target(target, classes, objective.ignore_index, objective.cost, objective.q)
