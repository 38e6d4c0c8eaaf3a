"""Reduce, forward and expand for a linear layer: _native.py's three steps over the chunk loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native, _ranges, reference
from ._autograd import no_autocast
from ._chunks import Gradients, Index, Layer, Sweep
from ._objective import SHIFT, TAIL, Columns, Objective, compute_dtype
from ._rows import Rows


def new_table(layer: Layer, tail: int) -> Tensor:
    hidden = layer.hidden
    return hidden.new_zeros((TAIL + tail, hidden.shape[0]), dtype=compute_dtype(hidden.dtype))


def reduce(layer: Layer, target: Tensor | None, columns: Columns, scratch_bytes: int) -> Tensor:
    table = new_table(layer, columns.tail)

    def save(rows: Index, part: Tensor) -> None:
        table[:, rows] = part[: len(table)]

    with no_autocast(layer.hidden):
        Sweep(layer, target, columns, scratch_bytes, keep=False).tables(save)
    return table


def expand(
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    table: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    dtypes = [layer.hidden.dtype if want else None for want in wanted]
    with no_autocast(layer.hidden):
        sweep = Sweep(layer, target, columns, scratch_bytes, keep=False)
        return sweep.gradients(lambda rows: table[:, rows].contiguous(), upstream, divisor, dtypes)


def early_dtype(layer: Layer) -> torch.dtype:
    """Of gradients made in forward. float16 has too little range to wait for the loss scale."""
    dtype = layer.hidden.dtype
    return torch.float32 if dtype == torch.float16 else dtype


def _apply_phi(
    table: Tensor, target: Tensor, reject_logit: Tensor | None, classes: int, objective: Objective
) -> Tensor:
    if isinstance(objective.phi, str):
        return _native.apply_phi(table, target, reject_logit, classes, objective)
    if reject_logit is not None:
        table[TAIL] = reject_logit.masked_fill(target == objective.ignore_index, 0)
    # Fresh hooks, or this inner backward would make a checkpoint recompute for every chunk.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        leaf = table.detach().requires_grad_()
        rows = Rows.of(target, objective._replace(reduction="none"))
        losses = reference.loss(leaf, rows, None, classes)
        table[SHIFT + 1 :] = torch.autograd.grad(losses.sum(), leaf)[0][SHIFT + 1 :]
    return losses.detach()


def forward(
    layer: Layer,
    target: Tensor,
    reject_logit: Tensor | None,
    columns: Columns,
    objective: Objective,
    scratch_bytes: int,
    early: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Gradients]:
    """The loss, table and divisor, as `_native.forward`; then a factor and the `early` gradients.

    Those gradients, times the factor, are for an upstream gradient of 1. Making them while the
    logits are at hand saves the fourth product.
    """
    classes = len(layer.weight) - columns.tail
    table = new_table(layer, 1)
    losses = table.new_zeros(len(target))
    divisor = factor = table.new_ones(())
    if objective.weight is not None or not isinstance(objective.phi, str):  # no kernel checks first
        target = _ranges.checked_for(objective, target, classes)
    if objective.reduction == "mean":
        divisor = Rows.of(target, objective).weights(table.dtype).sum()

    def derivatives(rows: Index, part: Tensor) -> Tensor:
        cost: Any = objective.cost
        own = objective._replace(cost=cost[rows]) if getattr(cost, "ndim", 0) else objective
        reject: Any = None if reject_logit is None else reject_logit[rows]
        losses[rows] = _apply_phi(part, target[rows], reject, classes, own)
        table[:, rows] = part
        return part

    gradients: Gradients = [None] * 3
    with no_autocast(layer.hidden):
        sweep = Sweep(layer, target, columns, scratch_bytes, keep=any(early))
        if any(early):
            unit = divisor
            if layer.hidden.dtype == torch.float16:
                unit = _float16_unit(objective, columns, table)
                factor = torch.where(divisor == 0, 0, unit / divisor)
            dtypes = [early_dtype(layer) if want else None for want in early]
            gradients = sweep.gradients(derivatives, 1.0, unit, dtypes)
        else:
            sweep.tables(derivatives)
    loss = losses if objective.reduction == "none" else losses.sum() / divisor
    return loss, table, divisor, factor.clone(), gradients


def _float16_unit(objective: Objective, columns: Columns, like: Tensor) -> Tensor:
    """A divisor that puts the logits' gradient at the top of float16's range.

    At weight 1 and scale 1 its entries are within 4 for a softmax Φ, and 4 |u| + 2 otherwise.
    """
    weight = like.new_ones(()) if objective.weight is None else objective.weight.abs().amax()
    if objective.phi == "least_squares":
        return weight.clamp(min=1e-30) * (8 * columns.scale * max(columns.scale, 1))
    return weight.clamp(min=1e-30) * (columns.scale / 8192)
