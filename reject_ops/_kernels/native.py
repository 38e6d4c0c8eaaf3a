"""Calls the native kernels on tensors, the same way for the CPU and CUDA.

Nothing here checks its arguments. Logits may have any strides; every other tensor is contiguous,
on their device, and int64 or of their compute type. csrc/core/bindings.h reads the tuples.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._core import ranges
from .._core.decision import Decision
from .._core.dtypes import FLOATS, compute_dtype
from .._core.labels import heaviest
from .._core.objective import PHIS, Objective
from .._core.table import EXTRA, MOMENTS, SUMMARY, TAIL, Columns, row_shape
from .._core.torch_internals import current_stream
from .loading import modules
from .outputs import (
    MAX_DIMS,
    Forward,
    LogitGradients,
    new_forward,
    new_losses,
    new_table,
    on_huge_pages,
)

DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOATS)}
_PHIS: dict[object, int] = {phi: code for code, phi in enumerate(PHIS)}
_MOMENTS = {moment: code for code, moment in enumerate(MOMENTS)}

Struct = tuple[object, ...]

instruction_set = 0  # an index into _cpu.instruction_sets(), which lists the best first


class Task(NamedTuple):
    """What a loss takes beside the logits."""

    target: Tensor
    reject_logit: Tensor | None
    columns: Columns
    objective: Objective
    shares: Tensor | None = None  # the weights of a few labels; both are then shaped (..., M)

    def labels(self) -> Tensor | None:
        """One a row, which shows the ignored rows. Probabilities ignore none."""
        if self.shares is not None:
            return heaviest(self.target, self.shares, self.objective.ignore_index)
        return None if self.target.is_floating_point() else self.target


def launch(kernel: str, like: Tensor, *args: object) -> Any:
    if like.is_cpu:
        return getattr(modules["cpu"], kernel)((torch.get_num_threads(), instruction_set), *args)
    index = like.get_device()
    with torch.cuda.device(index):
        return launch_on_stream(kernel, like, current_stream(index), *args)


def launch_on_stream(kernel: str, like: Tensor, stream: int, *args: object) -> Any:
    # The allocator may reuse these after the call returns, but only for later work on the stream.
    workspaces = []

    def allocate(size: int) -> int:
        workspaces.append(like.new_empty(size, dtype=torch.uint8))
        return workspaces[-1].data_ptr()

    return getattr(modules["cuda"], kernel)((like.get_device(), stream, allocate), *args)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _per_row(value: float | Tensor) -> Struct:
    if type(value) is float:
        return 0, 0, value
    if value.dim():  # type: ignore[union-attr]
        return value.data_ptr(), 1, 0.0  # type: ignore[union-attr]
    # One number on the CPU may be float64 whatever the logits are, so it goes as a float.
    return (0, 0, value.item()) if value.is_cpu else (value.data_ptr(), 0, 0.0)  # type: ignore[union-attr]


def logits_struct(logits: Tensor, columns: Columns) -> Struct:
    return (
        logits.data_ptr(),
        DTYPE_CODES[logits.dtype],
        logits.shape,
        logits.stride(),
        columns.dim,
        columns.tail,
        _per_row(columns.scale),
        columns.softcap,
        _MOMENTS[columns.moment],
        _per_row(columns.power),
    )


def labels_struct(target: Tensor | None, columns: Columns) -> Struct:
    return address(target), columns.ignore_index, columns.first_class


def objective_struct(task: Task, classes: int) -> Struct:
    objective = task.objective
    return (
        _PHIS[objective.phi],
        classes,
        objective.smoothing,
        _per_row(objective.cost),
        _per_row(objective.q),
        address(task.reject_logit),
        address(objective.weight),
        objective.anchor,
        _per_row(task.columns.power),
    )


def losses_struct(loss: Tensor, divisor: Tensor | None, reduction: str) -> Struct:
    return loss.data_ptr(), reduction == "none", reduction == "mean", address(divisor)


def gradient_struct(
    out: LogitGradients | None, upstream: float | Tensor, divisor: float | Tensor
) -> Struct:
    if out is None:
        return 0, (), _per_row(upstream), _per_row(divisor), 0
    return (
        out.logits.data_ptr(),
        out.logits.stride(),
        _per_row(upstream),
        _per_row(divisor),
        address(out.reject_logit),
    )


def reachable(logits: Tensor) -> Tensor:
    return logits if logits.dim() <= MAX_DIMS else logits.contiguous()


def _refuse(task: Task, classes: int) -> NoReturn:
    """Names the value that a kernel found out of range."""
    ranges.checked_for(task.objective, task.target, classes)
    raise RuntimeError("target, cost or q was changed while the loss was reading it")


def reduce(
    logits: Tensor, target: Tensor | None, columns: Columns, out: Tensor | None = None
) -> Tensor:
    """The table of statistics. A target outside these columns is a row without a label."""
    logits = reachable(logits)
    table = on_huge_pages(new_table(logits, columns)) if out is None else out
    if columns.moment == SUMMARY:
        table[TAIL] = reduce(logits, None, columns._replace(moment="argmax_alone"), table)[EXTRA]
        target = table[TAIL].long()
        columns = columns._replace(moment="runners_up", first_class=0, ignore_index=-1)
    launch(
        "reduce",
        logits,
        logits_struct(logits, columns),
        labels_struct(target, columns),
        table.data_ptr(),
    )
    return table


def _forward(logits: Struct | None, task: Task, classes: int, out: Forward, reduction: str) -> None:
    if not launch(
        "forward",
        out.table,
        logits,
        labels_struct(task.target, task.columns),
        out.table.data_ptr(),
        task.target.numel(),
        DTYPE_CODES[out.table.dtype],
        objective_struct(task, classes),
        losses_struct(out.loss, out.divisor, reduction),
    ):
        _refuse(task, classes)


def forward(logits: Tensor, task: Task) -> Forward:
    logits, columns, reduction = reachable(logits), task.columns, task.objective.reduction
    out = new_forward(logits, task.target, reduction)
    on_huge_pages(out.table)
    classes = logits.shape[columns.dim] - columns.tail
    _forward(logits_struct(logits, columns), task, classes, out, reduction)
    return out


def one_read(
    logits: Tensor, task: Task, out: LogitGradients | None = None, upstream: float = 1.0
) -> Tensor:
    """The loss, on the CPU and without a table. It fills `out` in the same pass."""
    logits, columns, reduction = reachable(logits), task.columns, task.objective.reduction
    loss = new_losses(logits, task.target, reduction)
    classes = logits.shape[columns.dim] - columns.tail
    if not launch(
        "one_read",
        logits,
        logits_struct(logits, columns),
        labels_struct(task.target, columns),
        objective_struct(task, classes),
        losses_struct(loss, None, reduction),
        out and gradient_struct(out, upstream, 1.0),
    ):
        _refuse(task, classes)
    return loss


def apply_phi(table: Tensor, task: Task, classes: int) -> Tensor:
    """Turns a table of statistics into their derivatives, in place. Returns each row's loss."""
    out = Forward(table.new_empty(task.target.shape), table, table.new_empty(()))
    _forward(None, task, classes, out, "none")
    return out.loss


def decide(
    logits: Tensor, reject: float | Tensor | None, columns: Columns, rule: int
) -> Decision | None:
    """`decision.from_table` of the logits' table, on the CPU.

    None where Chow's rule meets a row that may not hold probabilities.
    """
    logits = reachable(logits)
    label = logits.new_empty(size=row_shape(logits, columns.dim), dtype=torch.int64)
    rejected = torch.empty_like(label, dtype=torch.bool)
    margin = torch.empty_like(label, dtype=compute_dtype(logits.dtype))
    valid = launch(
        "decide",
        logits,
        logits_struct(logits, columns),
        _per_row(0.0 if reject is None else reject),
        rule,
        label.data_ptr(),
        rejected.data_ptr(),
        margin.data_ptr(),
    )
    return Decision(label, rejected, margin) if valid else None


def expand(
    logits: Tensor,
    target: Tensor | None,
    columns: Columns,
    table: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    out: LogitGradients,
) -> LogitGradients:
    """Fills `out`, which may be the logits: upstream / divisor times the table's gradient."""
    logits = reachable(logits)
    launch(
        "expand",
        logits,
        logits_struct(logits, columns),
        labels_struct(target, columns),
        table.data_ptr(),
        gradient_struct(out, upstream, divisor),
    )
    return out
