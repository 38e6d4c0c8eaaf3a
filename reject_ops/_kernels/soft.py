"""Calls the kernels for soft targets, as native.py calls the others.

Probabilities may have any strides, and any float dtype whose compute type is the logits'.
csrc/core/soft_target.h lays out the table.
"""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._core import ranges
from .._core.dtypes import compute_dtype, in_compute_type
from .._core.labels import Mixture
from .._core.table import TAIL, row_shape
from . import native
from .native import DTYPE_CODES, Struct, Task, reachable
from .outputs import LogitGradients, on_huge_pages

_MIXTURE_FIELDS = 3


class Forward(NamedTuple):
    loss: Tensor
    table: Tensor  # of the loss's derivatives
    divisor: Tensor  # what the reduction divides those by
    slots: Tensor  # (M, *rows): each label once, then -1. Probabilities have an M of 0


def shapes(logits: Tensor, task: Task) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the table and of the slots."""
    rows = row_shape(logits, task.columns.dim)
    if task.shares is None:
        return (TAIL + 1 + _MIXTURE_FIELDS, *rows), (0, *rows)
    count = task.target.shape[-1]
    return (TAIL + 1 + 2 * count, *rows), (count, *rows)


def new_forward(logits: Tensor, task: Task) -> Forward:
    fields, slots = shapes(logits, task)
    table = logits.new_empty(size=fields, dtype=compute_dtype(logits.dtype))
    return Forward(
        table.new_empty(size=fields[1:] if task.objective.reduction == "none" else ()),
        table,
        table.new_empty(size=()),
        table.new_empty(size=slots, dtype=torch.int64),
    )


def _operand(values: Tensor, dim: int) -> Struct:
    """Of a tensor whose classes come last, for logits that have them along `dim`."""
    *rows, step = values.stride()
    return values.data_ptr(), DTYPE_CODES[values.dtype], (*rows[:dim], step, *rows[dim:])


def _problem(
    logits: Tensor, target: Tensor, task: Task, slots: Tensor, d_target: Tensor | None = None
) -> Struct:
    columns = task.columns
    classes = logits.shape[columns.dim] - columns.tail
    shared = native.logits_struct(logits, columns), native.objective_struct(task, classes)
    if task.shares is None:
        written = None if d_target is None else _operand(d_target, columns.dim)
        return *shared, _operand(target, columns.dim), written, None
    given = target.data_ptr(), task.shares.data_ptr(), target.shape[-1], columns.ignore_index
    return *shared, None, None, (*given, slots.data_ptr())


def _refuse(logits: Tensor, task: Task) -> NoReturn:
    """Names the value that a kernel found out of range. A NaN beside it would hide it."""
    objective, columns = task.objective, task.columns
    if task.shares is None:
        probabilities = in_compute_type(task.target, logits).nan_to_num()
        ranges.checked_shares(probabilities, "a floating-point target")
        ranges.checked_for(objective, logits.new_zeros((), dtype=torch.int64), 1)
    else:
        mixture = Mixture.of(task.target, task.shares.nan_to_num(), objective.ignore_index)
        mixture.checked(objective, logits.shape[columns.dim] - columns.tail)
    raise RuntimeError("target, cost or q was changed while the loss was reading it")


def forward(
    logits: Tensor, task: Task, early: LogitGradients | None = None, upstream: float = 1.0
) -> Forward:
    """It fills `early` for `upstream`, on the CPU in the same pass."""
    logits, target = reachable(logits), reachable(task.target)
    out = new_forward(logits, task)
    if not native.launch(
        "soft_forward",
        logits,
        _problem(logits, target, task, out.slots),
        on_huge_pages(out.table).data_ptr(),
        native.losses_struct(out.loss, out.divisor, task.objective.reduction),
        early and native.gradient_struct(early, upstream, 1.0),
    ):
        _refuse(logits, task)
    return out


def expand(
    logits: Tensor,
    task: Task,
    table: Tensor,
    slots: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    out: LogitGradients | None,
    d_target: Tensor | None,
) -> None:
    """Fills those given. `out` may be the logits; only probabilities have a `d_target`."""
    logits, target = reachable(logits), reachable(task.target)
    native.launch(
        "soft_expand",
        logits,
        _problem(logits, target, task, slots, d_target),
        table.data_ptr(),
        native.gradient_struct(out, upstream, divisor),
    )
