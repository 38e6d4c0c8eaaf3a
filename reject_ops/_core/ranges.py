"""Range checks on values inside tensors, which hold under torch.compile, torch.func and export.

On the CPU they raise a typed error. Elsewhere they assert on the device, without synchronising.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import torch_internals as internals
from .objective import Objective
from .tracing import can_read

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
            allowed = f"in [0, {high}]" if high < 1 << 60 else "0 or more"  # no K is known
            raise IndexError(
                f"target must be {allowed} or equal ignore_index, got {bad}."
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


def _forbid(bad: Tensor, message: str) -> Tensor:
    if not bad.is_cpu:
        internals.assert_async(~bad.any(), message)
    elif bad.any():
        raise ValueError(message)
    return _zero(bad)


def _zero(values: Tensor, *_: object) -> Tensor:
    return values.new_zeros((), dtype=torch.int64)


def _define(name: str, arguments: str, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    path = f"reject_ops::{name}"
    torch.library.define(path, f"({arguments}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(path, "CompositeExplicitAutograd", kernel)
    torch.library.register_fake(path, _zero)
    operator = getattr(torch.ops.reject_ops, name).default
    torch.library.register_vmap(path, lambda _info, _dims, *args: (operator(*args), None))
    return operator


_require_operator = _define("require", "Tensor values, str name, SymInt high", _require)
_forbid_operator = _define("forbid", "Tensor bad, str message", _forbid)


def require(values: Tensor, name: str, high: int) -> Tensor:
    """Checks that `values` are in [0, high] and returns 0.

    Add the result to something that is used, or a compiler drops the check.
    """
    if can_read(values):
        return _require(values.detach(), name, high)
    if internals.is_exporting():  # an exported program holds only PyTorch's own operators
        _assert_within(values, name, high)
        return _zero(values)
    return _require_operator(values.detach(), name, high)


def forbid(bad: Tensor, message: str) -> Tensor:
    """Checks that no entry of `bad` is True and returns 0, as `require` does."""
    if internals.is_exporting():
        internals.assert_async(~bad.any(), message)
        return _zero(bad)
    return _forbid(bad, message) if can_read(bad) else _forbid_operator(bad, message)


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


def checked_shares(shares: Tensor, name: str) -> Tensor:
    """`shares`, once they are known to be in [0, 1], give or take their rounding."""
    if not shares.numel():
        return shares
    # One pass where it can be, but ONNX has no aminmax.
    low, high = shares.detach().aminmax() if can_read(shares) else (shares.min(), shares.max())
    zero = forbid(
        (low < -0.01) | (high > 1.01),
        f"{name} must hold probabilities, in [0, 1]. For a teacher's logits or "
        "log-probabilities, pass their softmax.",
    )
    return shares if can_read(zero) else shares + zero


def checked_for(objective: Objective, target: Tensor, classes: int) -> Tensor:
    return checked_target(target, classes, objective.ignore_index, objective.cost, objective.q)
