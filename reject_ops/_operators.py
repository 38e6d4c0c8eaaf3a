"""Registers a kernel as a `torch.ops.reject_ops` operator, for torch.compile and dispatch modes.

Eager calls skip the dispatcher, which would double the time of a small loss.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _backends
from . import _torch_internals as internals
from ._arguments import check_floats, check_tensor, scalar_tensor
from ._objective import MOMENTS, PHIS, Columns, Objective, compute_dtype, in_compute_type

# Inductor's cache is keyed on the forward graph and holds the backward formula. With this in every
# call, a cached formula cannot outlive the source that it was traced from.
REVISION = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))

# Schemas of the named tuples, which operators take spread out.
COLUMNS = (
    "int dim, int tail, str moment, SymInt ignore_index, SymInt first_class, "
    "float scale, float softcap"
)
OBJECTIVE = (
    "str phi, Tensor cost, Tensor q, Tensor? weight, SymInt ignored, str reduction, "
    "float smoothing, bool anchored"
)

_library = torch.library.Library("reject_ops", "FRAGMENT")


def define(
    name: str,
    arguments: str,
    results: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: Callable[..., Any] | None = None,
) -> Any:
    """`autograd` takes a function that runs the operator without recording, then the arguments."""
    _library.define(
        f"{name}({arguments}, *, int revision=0) -> {results}", tags=torch.Tag.needs_exact_strides
    )
    operator = getattr(torch.ops.reject_ops, name).default

    def run(first: Tensor, *args: Any, revision: int = 0) -> Any:
        if reason := _backends.problem(first.device.type, first.device.index):
            raise RuntimeError(reason)
        return kernel(first, *args)

    def unrecorded(*args: Any) -> Any:
        with internals.below_autograd():
            return operator(*args)

    def record(*args: Any, revision: int = 0) -> Any:
        if not (torch.is_grad_enabled() or internals.is_transformed()):
            return unrecorded(*args)
        tensors = [value for value in args if isinstance(value, Tensor)]
        if internals.is_transformed() and any(unpack_dual(t).tangent is not None for t in tensors):
            raise RuntimeError(f"reject_ops::{name} does not support forward-mode derivatives")
        if not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
            return unrecorded(*args)
        if autograd is None:
            raise RuntimeError(f"reject_ops::{name} has no derivative")
        return autograd(unrecorded, *args)

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, record, "Autograd")
    torch.library.register_fake(operator, lambda *args, revision=0: fake(*args), lib=_library)
    return operator


def spread(objective: Objective, like: Tensor) -> tuple[Any, ...]:
    phi, cost, q, *rest = objective
    return phi, scalar_tensor(cost, like), scalar_tensor(q, like), *rest


def gather(args: tuple[Any, ...]) -> tuple[Columns, Objective]:
    count = len(Columns._fields)
    return Columns(*args[:count]), Objective(*args[count:])


# Anyone can call torch.ops, so operators check whatever the native code trusts.


def dense(
    name: str, value: Any, like: Tensor, *shapes: tuple[int, ...], dtype: torch.dtype | None = None
) -> Any:
    """`value` made contiguous, if it is None or has one of `shapes` and the compute type."""
    if value is None:
        return None
    check_tensor(name, value, like.device)
    dtype = dtype or compute_dtype(like.dtype)
    if value.dtype != dtype or value.shape not in shapes:
        raise ValueError(
            f"{name} must be {dtype} and shaped {' or '.join(map(str, shapes))}, "
            f"got {value.dtype} and {tuple(value.shape)}"
        )
    return value.contiguous()


def check_columns(shape: tuple[int, ...], columns: Columns) -> None:
    if not (
        0 <= columns.dim < len(shape)
        and 0 <= columns.tail <= shape[columns.dim]
        and columns.moment in MOMENTS
    ):
        raise ValueError(f"{columns} does not describe logits shaped {shape}")


def checked_rows(logits: Tensor, target: Tensor | None, columns: Columns) -> Any:
    check_floats("logits", logits)
    check_columns(tuple(logits.shape), columns)
    return dense("target", target, logits, columns.row_shape(logits), dtype=torch.int64)


def checked_objective(
    objective: Objective,
    like: Tensor,
    target: Tensor,
    reject_logit: Tensor | None,
    width: int,
    columns: Columns,
) -> Objective:
    expected = (int(reject_logit is None), objective.moment, objective.ignore_index, 0)
    if (
        objective.phi not in PHIS
        or objective.reduction not in ("mean", "sum", "none")
        or columns[1:5] != expected
    ):
        raise ValueError(f"{columns} and {objective} do not make a loss")

    def fraction(name: str, value: Any, *shapes: tuple[int, ...]) -> float | Tensor:
        if value.is_cpu and value.dim() == 0 and 0 <= value.item() <= 1:
            return float(value)  # as an eager call has it, to the last bit
        return dense(name, in_compute_type(value, like), like, (), *shapes)

    return objective._replace(
        cost=fraction("cost", objective.cost, tuple(target.shape)),
        q=fraction("q", objective.q),
        weight=dense("weight", objective.weight, like, (width - columns.tail,)),
    )
