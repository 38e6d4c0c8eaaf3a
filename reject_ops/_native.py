"""Calls the native kernels on tensors, the same way for the CPU and CUDA.

Nothing here checks its arguments. Logits may have any strides; every other tensor is contiguous,
on their device, and int64 or of their compute type.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _ranges
from ._arguments import FLOATS
from ._backends import modules
from ._objective import MOMENTS, PHIS, Columns, Objective, compute_dtype
from ._outputs import MAX_DIMS, Gradients, new_loss, new_losses, new_table, on_huge_pages
from ._torch_internals import current_stream

LOGITS, ANCHORED, CHOW = range(3)  # Rule in csrc/cpu/backend.h
_DTYPES = {dtype: code for code, dtype in enumerate(FLOATS)}
_PHIS: dict[object, int] = {phi: code for code, phi in enumerate(PHIS)}
_MOMENTS = {moment: code for code, moment in enumerate(MOMENTS)}

Call = tuple[Tensor, Tensor, Tensor | None, Columns, Objective]  # logits, target, reject logit

instruction_set = 0  # an index into _cpu.instruction_sets(), which lists the best first


def _launch(kernel: str, like: Tensor, *args: Any) -> Any:
    if like.is_cpu:
        return getattr(modules["cpu"], kernel)((torch.get_num_threads(), instruction_set), *args)
    index = like.get_device()
    with torch.cuda.device(index):
        return launch_on_stream(kernel, like, current_stream(index), *args)


def launch_on_stream(kernel: str, like: Tensor, stream: int, *args: Any) -> Any:
    # The allocator may reuse these after the call returns, but only for later work on the stream.
    workspaces = []

    def allocate(size: int) -> int:
        workspaces.append(like.new_empty(size, dtype=torch.uint8))
        return workspaces[-1].data_ptr()

    return getattr(modules["cuda"], kernel)((like.get_device(), stream, allocate), *args)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _per_row(value: float | Tensor) -> tuple[int, int, float]:
    if type(value) is float:
        return 0, 0, value
    return value.data_ptr(), 1 if value.dim() else 0, 0.0  # type: ignore[union-attr]


def _read(logits: Tensor, target: Tensor | None, columns: Columns) -> tuple[Any, Any]:
    dim, tail, moment, ignore_index, first_class, scale, softcap = columns
    address, dtype, code = logits.data_ptr(), _DTYPES[logits.dtype], _MOMENTS[moment]
    return (
        (address, dtype, logits.shape, logits.stride(), dim, tail, scale, softcap, code),
        (_address(target), ignore_index, first_class),
    )


def _reachable(logits: Tensor) -> Tensor:
    return logits if logits.dim() <= MAX_DIMS else logits.contiguous()


def _objective(objective: Objective, reject_logit: Tensor | None, classes: int) -> Any:
    phi, cost, q, weight, _, _, smoothing, anchored = objective
    reject, weights = _address(reject_logit), _address(weight)
    return _PHIS[phi], classes, smoothing, _per_row(cost), _per_row(q), reject, weights, anchored


def _losses(loss: Tensor, divisor: Tensor | None, reduction: str) -> Any:
    return loss.data_ptr(), reduction == "none", reduction == "mean", _address(divisor)


def _gradient(gradients: Gradients, upstream: float | Tensor, divisor: float | Tensor) -> Any:
    out, d_reject = gradients
    return out.data_ptr(), out.stride(), _per_row(upstream), _per_row(divisor), _address(d_reject)


def _refuse(objective: Objective, target: Tensor, classes: int) -> NoReturn:
    """Names the value that a kernel found out of range."""
    _ranges.checked_for(objective, target, classes)
    raise RuntimeError("target, cost or q was changed while the loss was reading it")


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
    if not _launch(
        "forward",
        table,
        read[0],
        read[1],
        table.data_ptr(),
        target.numel(),
        _DTYPES[table.dtype],
        _objective(objective, reject_logit, classes),
        _losses(loss, divisor, objective.reduction),
    ):
        _refuse(objective, target, classes)


def forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the table of its derivatives, and what the reduction divides those by."""
    logits, target, reject_logit, columns, objective = call
    logits = _reachable(logits)
    outputs = new_loss(logits, target, objective.reduction)
    on_huge_pages(outputs[1])
    classes = logits.shape[columns.dim] - columns.tail
    _forward(_read(logits, target, columns), target, reject_logit, classes, objective, *outputs)
    return outputs


def one_read(call: Call, gradients: Gradients | None = None, upstream: float = 1.0) -> Tensor:
    """The loss, on the CPU and without a table. It fills `gradients` in the same pass."""
    logits, target, reject_logit, columns, objective = call
    logits, loss = _reachable(logits), new_losses(logits, target, objective.reduction)
    source, labels = _read(logits, target, columns)
    classes = source[2][columns[0]] - columns[1]
    if not _launch(
        "one_read",
        logits,
        source,
        labels,
        _objective(objective, reject_logit, classes),
        _losses(loss, None, objective.reduction),
        gradients and _gradient(gradients, upstream, 1.0),
    ):
        _refuse(objective, target, classes)
    return loss


def apply_phi(
    table: Tensor, target: Tensor, reject_logit: Tensor | None, classes: int, objective: Objective
) -> Tensor:
    """Turns a table of statistics into their derivatives, in place. Returns each row's loss."""
    losses, read = table.new_empty(target.shape), (target.data_ptr(), objective.ignore_index, 0)
    each = objective._replace(reduction="none")
    _forward((None, read), target, reject_logit, classes, each, losses, table, table.new_empty(()))
    return losses


def decide(
    logits: Tensor, reject: float | Tensor, columns: Columns, rule: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The fields of a `Decision`, on the CPU. `reject` serves where there is no tail.

    None if a row's best class is not finite, or for Chow's rule no probability.
    """
    logits = _reachable(logits)
    label = logits.new_empty(size=columns.row_shape(logits), dtype=torch.int64)
    rejected = torch.empty_like(label, dtype=torch.bool)
    margin = torch.empty_like(label, dtype=compute_dtype(logits.dtype))
    out = label.data_ptr(), rejected.data_ptr(), margin.data_ptr()
    valid = _launch("decide", logits, _read(logits, None, columns)[0], _per_row(reject), rule, *out)
    return (label, rejected, margin) if valid else None


def expand(
    logits: Tensor,
    target: Tensor | None,
    columns: Columns,
    table: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    out: Gradients,
) -> Gradients:
    """The gradients: upstream / divisor times those of the table's derivatives."""
    logits = _reachable(logits)
    _launch(
        "expand",
        logits,
        *_read(logits, target, columns),
        table.data_ptr(),
        _gradient(out, upstream, divisor),
    )
    return out
