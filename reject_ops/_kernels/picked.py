"""Reduce and expand for any `Columns`: the kernels or the reference, and then the picked logits.

A picked logit stays in the row's sums, so its gradient is what expand gives it plus its own.
"""

import torch
from torch import Tensor

from .._core import reference
from .._core.table import Columns
from . import native
from .loading import obstacle_for
from .outputs import LogitGradients, new_table, on_huge_pages


def reduce(
    logits: Tensor, target: Tensor | None, columns: Columns, out: Tensor | None = None
) -> Tensor:
    """As `native.reduce`. Where `out` has fields to spare, the picked logits are still its last."""
    picked = columns.picked
    if picked is None and not obstacle_for(logits):
        return native.reduce(logits, target, columns, out)
    table = on_huge_pages(new_table(logits, columns)) if out is None else out
    sums = columns._replace(picked=None)
    if obstacle_for(logits):
        table[: sums.fields] = reference.reduce(logits, target, sums)
    else:
        native.reduce(logits, target, sums, table)
    if picked is not None:
        table[-len(picked) :] = reference.picked_logits(logits, target, columns)
    return table


def _at_picked(
    logits: Tensor, target: Tensor, columns: Columns, table: Tensor, scale: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Columns (..., M), their whole gradients, and where expand's own result must stand."""
    index, is_here = reference.picked_columns(logits, target, columns)
    own = torch.where(is_here, (table[-index.shape[-1] :] * scale).movedim(0, -1), 0)
    # Entries of one column get one value, so that the order of writing them cannot matter.
    first = torch.searchsorted(index.sort().values, index)
    own = torch.zeros_like(own).scatter_add_(-1, first, own).gather(-1, first)
    stored = logits.movedim(columns.dim, -1).gather(-1, index).to(table.dtype)
    as_classes = columns._replace(dim=-1, tail=0, picked=None)
    whole = reference.expand(stored, None, as_classes, table, scale) + own
    label = target[..., None]
    stands = (index + columns.first_class == label) | (label == columns.ignore_index)
    return index, whole.to(logits.dtype), stands


def expand(
    logits: Tensor,
    target: Tensor | None,
    columns: Columns,
    table: Tensor,
    upstream: float | Tensor,
    divisor: float | Tensor,
    out: Tensor,
) -> Tensor:
    """As `native.expand`. A pick of the row's own label must have no derivative."""
    patch = None
    if (
        columns.picked is not None
        and target is not None
        and logits.shape[columns.dim] > columns.tail
    ):
        patch = _at_picked(logits, target, columns, table, upstream / divisor)  # while they last
    if obstacle_for(logits):
        out.copy_(reference.expand(logits, target, columns, table, upstream / divisor))
    else:
        native.expand(logits, target, columns, table, upstream, divisor, LogitGradients(out))
    if patch is not None:
        (index, whole, stands), rows = patch, out.movedim(columns.dim, -1)
        rows.scatter_(-1, index, torch.where(stands, rows.gather(-1, index), whole))
    return out
