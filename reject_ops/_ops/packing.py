"""`Columns` and `Objective` as an operator's arguments, and the checks on what comes out.

Each travels as its tensors and one string for all its other fields, since the dispatcher takes
time over every argument. Anyone can call torch.ops, so whatever the native code trusts is checked.
"""

import functools
import json
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.arguments import check_floats, check_tensor
from .._core.dtypes import FLOATS, compute_dtype
from .._core.objective import PHIS, Objective
from .._core.table import MOMENTS, SUMMARY, Columns, row_shape
from .._core.torch_internals import constant_when_compiled
from .._kernels.loading import obstacle_for
from .._kernels.native import Task

_UNPICKED = "Tensor? scale, Tensor? power, str columns"
COLUMNS = f"{_UNPICKED}, Tensor? picked"
TASK = (
    f"Tensor target, Tensor? reject_logit, {_UNPICKED}, "
    "Tensor? cost, Tensor? q, Tensor? weight, str objective"
)

Argument = Any  # a tensor, None or a string, in the order of COLUMNS or TASK
Packed = tuple[Argument, ...]
_Record = TypeVar("_Record", Columns, Objective)
Optional = TypeVar("Optional", Tensor, Tensor | None)


@constant_when_compiled
def _encoded(**fields: object) -> str:
    return json.dumps(fields)


def _constant(value: Any) -> object:
    """Of a field, which fixes a number that the compiler had left open. A tensor has none."""
    if isinstance(value, Tensor):
        return None
    if value is None or isinstance(value, str) or not torch.compiler.is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow, but loaded by now

    return guard_scalar(value)


def _packed(record: Columns | Objective, *tensors: float | Tensor | None) -> Packed:
    text = _encoded(**{name: _constant(getattr(record, name)) for name in record._fields})
    return *(value if isinstance(value, Tensor) else None for value in tensors), text


def pack_unpicked(columns: Columns) -> Packed:
    return _packed(columns, columns.scale, columns.power)


def pack_columns(columns: Columns) -> Packed:
    return *pack_unpicked(columns), columns.picked


def pack_task(task: Task) -> Packed:
    objective = task.objective
    return (
        task.target,
        task.reject_logit,
        *pack_unpicked(task.columns),
        *_packed(objective, objective.cost, objective.q, objective.weight),
    )


@functools.lru_cache(1024)
def _decoded(kind: type[_Record], text: str) -> _Record:
    return kind(**json.loads(text))


def _filled(record: _Record, **tensors: Tensor | None) -> _Record:
    given: dict[str, Any] = {name: value for name, value in tensors.items() if value is not None}
    return record._replace(**given)


def unpack_columns(
    scale: Tensor | None, power: Tensor | None, text: str, picked: Tensor | None = None
) -> Columns:
    columns = _decoded(Columns, text)
    if scale is power is picked is None:
        return columns
    return _filled(columns, scale=scale, power=power, picked=picked)


def unpack_task(
    target: Tensor,
    reject_logit: Tensor | None,
    scale: Tensor | None,
    power: Tensor | None,
    columns: str,
    cost: Tensor | None,
    q: Tensor | None,
    weight: Tensor | None,
    text: str,
) -> Task:
    objective = _decoded(Objective, text)
    if not (cost is q is weight is None):
        objective = _filled(objective, cost=cost, q=q, weight=weight)
    return Task(target, reject_logit, unpack_columns(scale, power, columns), objective)


def checked(
    name: str,
    value: Optional,
    like: Tensor,
    *shapes: tuple[int, ...],
    dtype: torch.dtype | None = None,
) -> Optional:
    """`value` made contiguous, if it is None or has one of `shapes` and the compute type."""
    if value is None:
        return None
    if not (value.is_cpu and like.is_cpu):
        check_tensor(name, value, like.device)
    dtype = dtype or compute_dtype(like.dtype)
    if value.dtype is not dtype or value.shape not in shapes:
        raise ValueError(
            f"{name} must be {dtype} and shaped {' or '.join(map(str, shapes))}, "
            f"got {value.dtype} and {tuple(value.shape)}"
        )
    return value.contiguous()


def checked_numbers(
    name: str, value: float | Tensor | None, like: Tensor, *shapes: tuple[int, ...]
) -> float | Tensor:
    """One number, or a tensor of one of `shapes`. None stands for 1."""
    if not isinstance(value, Tensor):
        return 1.0 if value is None else value
    if value.is_cpu and not value.dim():
        return value
    return checked(name, value, like, (), *shapes)


def check_columns(like: Tensor, shape: tuple[int, ...], columns: Columns) -> None:
    if like.dtype not in FLOATS:
        check_floats("logits", like)
    if not (
        0 <= columns.dim < len(shape)
        and 0 <= columns.tail <= shape[columns.dim]
        and (columns.moment in MOMENTS or (columns.moment == SUMMARY and not columns.tail))
    ):
        raise ValueError(f"{columns} does not describe logits shaped {shape}")
    if not (type(columns.scale) is type(columns.power) is float):
        checked_numbers("scale", columns.scale, like)
        checked_numbers("power", columns.power, like)
    if (picked := columns.picked) is not None:
        rows = shape[: columns.dim] + shape[columns.dim + 1 :]
        checked("picked", picked, like, (max(len(picked), 1), *rows), dtype=torch.int64)


def checked_target(logits: Tensor, target: Optional, columns: Columns) -> Optional:
    if reason := obstacle_for(logits):
        raise RuntimeError(reason)
    check_columns(logits, logits.shape, columns)
    return checked("target", target, logits, row_shape(logits, columns.dim), dtype=torch.int64)


def checked_task(task: Task, like: Tensor, target: Tensor, width: int) -> Task:
    """`target` is the task's, already checked."""
    columns, objective = task.columns, task.objective
    if (
        objective.phi not in PHIS
        or objective.reduction not in ("mean", "sum", "none")
        or columns.tail != (task.reject_logit is None)
        or columns.moment != objective.moment
        or columns.ignore_index != objective.ignore_index
        or columns.first_class
    ):
        raise ValueError(f"{columns} and {objective} do not make a loss")
    if not (type(objective.cost) is type(objective.q) is float and objective.weight is None):
        objective = objective._replace(
            cost=checked_numbers("cost", objective.cost, like, target.shape),
            q=checked_numbers("q", objective.q, like),
            weight=checked("weight", objective.weight, like, (width - columns.tail,)),
        )
    elif task.reject_logit is None and target is task.target:
        return task
    reject_logit = checked("reject_logit", task.reject_logit, like, target.shape)
    return Task(target, reject_logit, columns, objective)
