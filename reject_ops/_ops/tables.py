"""The table of any source: of logits or a layer, on one rank or merged over many.

Each rank reduces its own columns, and an all-gather of a few numbers a row lets every rank merge
the same table. Backward needs no exchange for logits, and one sum for the hidden state.
"""

import itertools

import torch
from torch import Tensor

from .._core import sampling
from .._core.layer import Layer
from .._core.sampling import Sampling
from .._core.table import TAIL, Columns, fields_of, merge
from . import agreement, linear, logits, row_chunks, sampled
from .routes import Route
from .row_chunks import Job, Results
from .sources import Source


def _by_rows(route: Route, source: Source, target: Tensor | None, columns: Columns) -> Tensor:
    inner = route.on_chunk(source.like)

    def of_chunk(held: Source, target: Tensor | None = None) -> Results:
        return (logits.statistics(inner.engine, held.held(), target, columns),)

    job = Job(of_chunk, {} if target is None else {"target": target}, inner.in_pytorch)
    return row_chunks.results(route.engine, source, job)[0]


def _local(
    route: Route,
    source: Source,
    target: Tensor | None,
    columns: Columns,
    inplace: bool = False,
    watch: Columns | None = None,
) -> Tensor:
    """With the watch's table under it. Logits that are held need no watch."""
    layer, engine = source.data, route.engine
    if route.by_rows:
        return _by_rows(route, source, target, columns)
    if route.holds_logits or not isinstance(layer, Layer):
        held = source.held(target, columns.ignore_index)
        return logits.statistics(engine, held, target, columns, inplace)
    if not route.samples:
        return linear.statistics(engine, layer, target, columns, source.scratch, watch)
    # Even with no gradient to make: a reentrant checkpoint's two passes must draw alike.
    draws = sampling.draw(layer.hidden)
    if source.shards:  # or replicas of a weight would drift apart
        draws = source.shards.of_first_replica(draws)
    rule = Sampling(route.samples, draws)
    return sampled.statistics(engine, layer, target, columns, source.scratch, rule, watch)


def _own_width(source: Source) -> int:
    data = source.data
    return data.weight.shape[0] if isinstance(data, Layer) else source.held().shape[source.dim]


def _own_columns(source: Source, columns: Columns) -> Columns:
    """Those of this rank."""
    if source.shards is None:
        return columns
    starts, rank = source.shards.starts(), source.shards.rank
    tail = starts[rank + 1] - max(starts[rank], source.width - columns.tail)
    return columns._replace(first_class=starts[rank], tail=min(max(tail, 0), _own_width(source)))


def _merged(
    table: Tensor,
    source: Source,
    target: Tensor | None,
    columns: Columns,
    per_row: dict[str, float | Tensor | None],
) -> Tensor:
    """The table of whole rows, from this rank's."""
    if (shards := source.shards) is None:
        return table
    starts, classes = shards.starts(), source.width - columns.tail
    widths = [min(b, classes) - min(a, classes) for a, b in itertools.pairwise(starts)]
    start, tail = starts[shards.rank], _own_columns(source, columns).tail
    misfit = _own_width(source) != starts[shards.rank + 1] - start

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
    fields, before = fields_of(table), min(max(start - classes, 0), columns.tail)
    own = slice(TAIL, TAIL + tail)
    fields[own] = [blank] * before + fields[own] + [blank] * (columns.tail - before - tail)
    parts = agreement.gathered(shards, torch.stack(fields), classes, misfit, hidden, **per_row)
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
    own = _local(
        route, source, target, _own_columns(source, columns), inplace and not source.shards
    )
    return _merged(own, source, target, columns, per_row)


def watched_table(
    route: Route,
    source: Source,
    target: Tensor | None,
    columns: Columns,
    watch: Columns,
    **per_row: float | Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`table`, and from the same pass of the chunk loop the watch's table."""
    own = _own_columns(source, columns)
    both = _local(route, source, target, own, watch=_own_columns(source, watch))
    table = _merged(both[: own.fields], source, target, columns, per_row)
    # The ranks have just compared their hidden states, but for the ignored rows.
    return table, _merged(
        both[own.fields :].detach(), source._replace(hidden=None), None, watch, {}
    )
