"""Calls the native kernels on tensors, the same way for the CPU and CUDA.

Nothing here checks its arguments. Logits may have any strides; every other tensor is contiguous,
on their device, and int64 or of their compute type.
"""

from typing import Any

import torch
from torch import Tensor

from . import _ranges
from ._arguments import FLOATS
from ._backends import modules
from ._objective import MOMENTS, PHIS, TAIL, Columns, Objective, compute_dtype

MAX_DIMS = 5  # the classes, and kMaxRowDims in csrc/core/problem.h
_HUGE_PAGE_BYTES = 1 << 22
_DTYPES = {dtype: code for code, dtype in enumerate(FLOATS)}
_MOMENTS = {moment: code for code, moment in enumerate(MOMENTS)}

instruction_set = 0  # an index into _cpu.instruction_sets(), which lists the best first


def _launch(kernel: str, like: Tensor, *args: Any) -> Any:
    if like.is_cpu:
        return getattr(modules["cpu"], kernel)((torch.get_num_threads(), instruction_set), *args)
    with torch.cuda.device(like.device):
        return launch_on_stream(kernel, like, torch.cuda.current_stream().cuda_stream, *args)


def launch_on_stream(kernel: str, like: Tensor, stream: int, *args: Any) -> Any:
    # The allocator may reuse these after the call returns, but only for later work on the stream.
    workspaces = []

    def allocate(size: int) -> int:
        workspaces.append(like.new_empty(size, dtype=torch.uint8))
        return workspaces[-1].data_ptr()

    return getattr(modules["cuda"], kernel)((like.get_device(), stream, allocate), *args)


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for huge pages behind a dense tensor that nothing has written yet."""
    if fresh.nbytes >= _HUGE_PAGE_BYTES and fresh.is_cpu:
        modules["cpu"].advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def _per_row(value: float | Tensor) -> tuple[int, int, float]:
    if type(value) is float:
        return 0, 0, value
    return value.data_ptr(), 1 if value.dim() else 0, 0.0  # type: ignore[union-attr]


def _read(logits: Tensor, target: Tensor | None, columns: Columns) -> tuple[Any, Any]:
    dim, tail, moment, ignore_index, first_class, scale, softcap = columns
    address, dtype, code = logits.data_ptr(), _DTYPES[logits.dtype], _MOMENTS[moment]
    return (
        (address, dtype, logits.shape, logits.stride(), dim, tail, scale, softcap, code),
        (0 if target is None else target.data_ptr(), ignore_index, first_class),
    )


def _reachable(logits: Tensor) -> Tensor:
    return logits if logits.dim() <= MAX_DIMS else logits.contiguous()


def new_table(logits: Tensor, columns: Columns) -> Tensor:
    shape = (TAIL + columns.tail, *columns.row_shape(logits))
    return logits.new_empty(shape, dtype=compute_dtype(logits.dtype))


def new_gradient(logits: Tensor) -> Tensor:
    return torch.empty_like(logits) if logits.dim() <= MAX_DIMS else logits.new_empty(logits.shape)


def new_loss(like: Tensor, target: Tensor, reduction: str) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the loss, its table of derivatives and the mean's divisor."""
    shape = target.shape
    table = like.new_empty(size=(TAIL + 1, *shape), dtype=compute_dtype(like.dtype))
    divisor = table.new_empty(size=())
    return (
        table.new_empty(shape) if reduction == "none" else torch.empty_like(divisor),
        table,
        divisor,
    )


def reduce(
    logits: Tensor, target: Tensor | None, columns: Columns, out: Tensor | None = None
) -> Tensor:
    """The table of statistics. A target outside these columns is a row without a label."""
    logits = _reachable(logits)
    table = on_huge_pages(new_table(logits, columns)) if out is None else out
    _launch("reduce", logits, *_read(logits, target, columns), table.data_ptr())
    return table


def _forward(
    read: tuple[Any, Any],
    target: Tensor,
    reject_logit: Tensor | None,
    classes: int,
    objective: Objective,
    loss: Tensor,
    table: Tensor,
    divisor: Tensor,
) -> None:
    phi, cost, q, weight, _, reduction, smoothing = objective
    reject = 0 if reject_logit is None else reject_logit.data_ptr()
    weights = 0 if weight is None else weight.data_ptr()
    if not _launch(
        "forward",
        table,
        read[0],
        read[1],
        table.data_ptr(),
        target.numel(),
        _DTYPES[table.dtype],
        (PHIS.index(phi), classes, smoothing, _per_row(cost), _per_row(q), reject, weights),
        (loss.data_ptr(), reduction == "none", reduction == "mean", divisor.data_ptr()),
    ):
        _ranges.checked_for(objective, target, classes)
        raise RuntimeError("target, cost or q was changed while the loss was reading it")


def forward(
    logits: Tensor,
    target: Tensor,
    reject_logit: Tensor | None,
    columns: Columns,
    objective: Objective,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the table of its derivatives, and what the reduction divides those by."""
    logits = _reachable(logits)
    outputs = new_loss(logits, target, objective.reduction)
    on_huge_pages(outputs[1])
    classes = logits.shape[columns.dim] - columns.tail
    _forward(_read(logits, target, columns), target, reject_logit, classes, objective, *outputs)
    return outputs


def apply_phi(
    table: Tensor, target: Tensor, reject_logit: Tensor | None, classes: int, objective: Objective
) -> Tensor:
    """Turns a table of statistics into their derivatives, in place. Returns each row's loss."""
    losses, read = table.new_empty(target.shape), (target.data_ptr(), objective.ignore_index, 0)
    each = objective._replace(reduction="none")
    _forward((None, read), target, reject_logit, classes, each, losses, table, table.new_empty(()))
    return losses


def expand(
    logits: Tensor,
    target: Tensor | None,
    columns: Columns,
    table: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of the logits: upstream / divisor times that of the table's derivatives."""
    gradient = on_huge_pages(new_gradient(logits)) if out is None else out
    logits = _reachable(logits)
    _launch(
        "expand",
        logits,
        *_read(logits, target, columns),
        table.data_ptr(),
        gradient.data_ptr(),
        gradient.stride(),
        _per_row(upstream),
        _per_row(divisor),
    )
    return gradient
