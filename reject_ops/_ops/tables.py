"""The table of any source: of logits or a layer, on one rank or merged over many.

Each rank reduces its own columns, and an all-gather of a few numbers a row lets every rank merge
the same table. Backward needs no exchange for logits, and one sum for the hidden state.
"""

import itertools

import torch
from torch import Tensor

from .._core.layer import Layer
from .._core.table import Columns, merge
from . import agreement, linear, logits
from .routes import Route
from .shards import Shards
from .sources import Source


def _local(
    route: Route, source: Source, target: Tensor | None, columns: Columns, inplace: bool = False
) -> Tensor:
    if isinstance(source.data, Layer) and not route.holds_logits:
        return linear.statistics(route.engine, source.data, target, columns, source.scratch)
    held = source.held(target, columns.ignore_index)
    return logits.statistics(route.engine, held, target, columns, inplace)


def _merged(
    route: Route,
    source: Source,
    shards: Shards,
    target: Tensor | None,
    columns: Columns,
    per_row: dict[str, float | Tensor | None],
) -> Tensor:
    data, starts, classes = source.data, shards.starts(), source.width - columns.tail
    width = data.weight.shape[0] if isinstance(data, Layer) else data.shape[source.dim]
    widths = [min(b, classes) - min(a, classes) for a, b in itertools.pairwise(starts)]
    start, expected = starts[shards.rank], starts[shards.rank + 1] - starts[shards.rank]
    tail = min(expected - widths[shards.rank], width)
    table = _local(route, source, target, columns._replace(first_class=start, tail=tail))

    blank, hidden = torch.zeros_like(table[0].detach()), source.hidden
    if target is not None:
        counted = target != columns.ignore_index
        per_row = {
            name: torch.where(counted, value, 0) if getattr(value, "ndim", 0) else value  # type: ignore[arg-type]
            for name, value in per_row.items()
        }
        per_row.update(target=target * counted, ignored_row=~counted)
        if hidden is not None:
            hidden = torch.where(counted[..., None], hidden.detach(), 0)

    # Zeros stand for the columns of the tail that other ranks hold.
    fields = list(table.unbind())
    common, before = len(fields) - tail, min(max(start - classes, 0), columns.tail)
    fields[common:] = [blank] * before + fields[common:]
    fields += [blank] * (columns.fields - len(fields))
    parts = agreement.gathered(
        shards, torch.stack(fields), classes, width != expected, hidden, **per_row
    )
    return merge(parts, widths, columns)


def table(
    route: Route,
    source: Source,
    target: Tensor | None,
    columns: Columns,
    inplace: bool = False,
    **per_row: float | Tensor | None,
) -> Tensor:
    """Differentiable. `per_row` are the call's other values, on which ranks must agree."""
    if source.shards is None:
        return _local(route, source, target, columns, inplace)
    return _merged(route, source, source.shards, target, columns, per_row)
