"""Reduce, forward and expand for a linear layer: native.py's three steps over the chunk loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import ranges, reference
from .._core.dtypes import compute_dtype, no_autocast
from .._core.layer import Layer, PerTensor
from .._core.rows import Rows
from .._core.table import SHIFT, TAIL, Columns
from . import native, soft
from .chunks import Chunk, LayerGradients, Sweep
from .native import Task
from .outputs import LogitGradients


class LayerForward(NamedTuple):
    loss: Tensor
    table: Tensor  # of the loss's derivatives
    divisor: Tensor  # what the reduction divides those by
    factor: Tensor  # times this, the early gradients are for an upstream gradient of 1
    watched: Tensor  # the watch's table, which has no fields without one
    early: PerTensor[Tensor | None]


def new_table(layer: Layer, fields: int) -> Tensor:
    hidden = layer.hidden
    return hidden.new_zeros((fields, hidden.shape[0]), dtype=compute_dtype(hidden.dtype))


def _dtypes(wanted: PerTensor[bool], dtype: torch.dtype) -> PerTensor[torch.dtype | None]:
    return PerTensor._make(dtype if want else None for want in wanted)


def reduce(
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    watch: Columns | None = None,
) -> Tensor:
    """The table of statistics, with the watch's under it."""
    table = new_table(layer, columns.fields)
    with no_autocast(layer.hidden):
        sweep = Sweep(layer, target, columns, scratch_bytes, keep=False, watch=watch)
        for chunk in sweep:
            table[:, chunk.rows] = sweep.reduce(chunk)[: columns.fields]
    return torch.cat([table, sweep.watched]) if watch else table


def expand(
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    table: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    wanted: PerTensor[bool],
) -> PerTensor[Tensor | None]:
    with no_autocast(layer.hidden):
        sweep = Sweep(layer, target, columns, scratch_bytes, keep=False)
        gradients = LayerGradients(sweep, _dtypes(wanted, layer.hidden.dtype))
        for chunk in sweep:
            gradients.add(chunk, table[:, chunk.rows].contiguous(), _of(chunk, upstream), divisor)
    return gradients.result()


def _of(chunk: Chunk, value: float | Tensor) -> float | Tensor:
    return value[chunk.rows] if isinstance(value, Tensor) and value.dim() else value


def early_dtype(layer: Layer) -> torch.dtype:
    """Of gradients made in forward. float16 has too little range to wait for the loss scale."""
    dtype = layer.hidden.dtype
    return torch.float32 if dtype == torch.float16 else dtype


def _task_of(chunk: Chunk, task: Task) -> Task:
    return task._replace(
        target=task.target[chunk.rows],
        shares=None if task.shares is None else task.shares[chunk.rows],
        reject_logit=None if task.reject_logit is None else task.reject_logit[chunk.rows],
        objective=task.objective._replace(cost=_of(chunk, task.objective.cost), reduction="none"),
    )


def _apply_phi_by_autograd(table: Tensor, task: Task, classes: int) -> Tensor:
    """As `native.apply_phi`, for a Φ or a device that has no kernel."""
    rows = Rows.of(task.target, task.objective)
    if task.reject_logit is not None:
        table[TAIL] = rows.only(task.reject_logit)
    # Fresh hooks, or this inner backward would make a checkpoint recompute for every chunk.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        leaf = table.detach().requires_grad_()
        losses = reference.loss(leaf, rows, None, classes)
        table[SHIFT + 1 :] = torch.autograd.grad(losses.sum(), leaf)[0][SHIFT + 1 :]
    return losses.detach()


def forward(
    layer: Layer,
    task: Task,
    scratch_bytes: int,
    early: PerTensor[bool],
    watch: Columns | None = None,
) -> LayerForward:
    """The loss. Making the `early` gradients while the logits are at hand saves a product."""
    objective, classes = task.objective, len(layer.weight) - task.columns.tail
    sweep = Sweep(layer, task.target, task.columns, scratch_bytes, keep=any(early), watch=watch)
    has_kernel = sweep.is_native and isinstance(objective.phi, str)
    apply_phi = native.apply_phi if has_kernel else _apply_phi_by_autograd
    if objective.weight is not None or not has_kernel:  # no kernel checks before these are used
        ranges.checked_for(objective, task.target, classes)

    table = new_table(layer, TAIL + 1)
    losses, divisor = table.new_zeros(len(task.target)), table.new_ones(())
    if objective.reduction == "mean":
        divisor = Rows.of(task.target, objective).weights(table.dtype).sum()
    unit, factor = divisor, table.new_ones(())
    if layer.hidden.dtype == torch.float16 and any(early):
        unit = _float16_unit(task, table)
        factor = torch.where(divisor == 0, 0, unit / divisor)

    gradients = LayerGradients(sweep, _dtypes(early, early_dtype(layer)))
    with no_autocast(layer.hidden):
        for chunk in sweep:
            part = sweep.reduce(chunk)
            losses[chunk.rows] = apply_phi(part, _task_of(chunk, task), classes)
            table[:, chunk.rows] = part
            if any(early):
                gradients.add(chunk, part, 1.0, unit)
    loss = losses if objective.reduction == "none" else losses.sum() / divisor
    return LayerForward(loss, table, divisor, factor, sweep.watched, gradients.result())


def soft_forward(
    layer: Layer, task: Task, scratch_bytes: int, wanted: PerTensor[bool]
) -> tuple[Tensor, Tensor, PerTensor[Tensor | None]]:
    """A soft target's mean or sum, and its gradients: the reject logit's, and then the layer's."""
    labels, objective = task.labels(), task.objective
    sweep = Sweep(layer, labels, task.columns, scratch_bytes, keep=True, whole_rows=True)
    gradients = LayerGradients(sweep, _dtypes(wanted, layer.hidden.dtype))
    losses, d_reject = new_table(layer, 1)[0], new_table(layer, 1)[0]
    divisor = losses.new_ones(())
    if objective.reduction == "mean":
        divisor *= len(losses) if labels is None else (labels != objective.ignore_index).sum()
    with no_autocast(layer.hidden):
        for chunk in sweep:
            logits, part = sweep.rows(chunk), _task_of(chunk, task)
            losses[chunk.rows], table, _, slots = soft.forward(logits, part)
            own = losses.new_zeros(chunk.size)
            out = LogitGradients(logits, None if task.reject_logit is None else own)
            soft.expand(logits, part, table, slots, 1.0, divisor, out, None)
            d_reject[chunk.rows] = own
            gradients.add_rows(chunk)
    return losses.sum() / divisor, d_reject, gradients.result()


def _float16_unit(task: Task, like: Tensor) -> Tensor:
    """A divisor that puts the logits' gradient at the top of float16's range.

    At weight 1 and scale 1 its entries are within 4 times the power for a softmax Φ, and within
    4 |u| + 2 otherwise.
    """
    one, weight = like.new_ones(()), task.objective.weight
    scale = one * task.columns.scale
    unit = (one if weight is None else weight.abs().amax().clamp(min=1e-30)) * scale
    if task.objective.phi == "least_squares":
        return unit * 8 * scale.clamp(min=1)
    return (unit * task.columns.power / 8192).to(like.dtype)
