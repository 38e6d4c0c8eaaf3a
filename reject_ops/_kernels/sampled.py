"""Reduce and expand for a sampled step: one matrix product, then sums of a few rows.

Reduce keeps the logits that it picks, so expand needs no product to make them again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import sampling
from .._core.dtypes import no_autocast
from .._core.layer import Layer, PerTensor
from .._core.sampling import CERTAIN, Chances, Picks, Sampling
from .._core.table import EXTRA, Columns, derivative_table
from . import cpu_only, picked, sparse
from .chunks import Chunk, Sweep, has_cpu_kernels
from .linear import new_table
from .outputs import on_huge_pages

_SLOTS_AT_ONCE = 1 << 17  # on the CPU, where the temporaries then stay in cache


class Sampled(NamedTuple):
    table: Tensor  # as `linear.reduce` gives it
    softmax: Tensor  # see `sampling.softmax_of`
    picks: Picks  # with their stored logits


def _new_picks(layer: Layer, rows: int, columns: Columns, samples: int) -> Picks:
    picks = Picks.unwritten(layer.hidden, rows, len(layer.weight), columns.tail, samples)
    on_huge_pages(picks.columns)
    on_huge_pages(picks.values)
    return picks.emptied(len(layer.weight))


def _sample(sweep: Sweep, chunk: Chunk, softmax: Tensor, rule: Sampling, picks: Picks) -> None:
    """Fills `picks`, which has the chunk's rows."""
    layer, columns, target = sweep.layer, sweep.columns, chunk.target
    classes = len(layer.weight) - columns.tail
    sample = cpu_only.sample if has_cpu_kernels(layer.hidden) else sampling.sample
    chances = Chances.of(softmax, classes, columns, rule.samples)
    position = rule.draws[chunk.rows] % CERTAIN
    for tile in sweep.tiles:
        logits, count = sweep.room(chunk, tile)[: chunk.size], classes - tile.start
        if count:
            own = sweep.columns_of(tile, columns)._replace(tail=0)
            sample(logits[:, :count], target, own, chances, position, picks, tile.start)
    if tail := columns.tail:
        picks.columns[:, -tail:] = torch.arange(classes, classes + tail, device=logits.device)
        picks.values[:, -tail:] = logits[:, -tail:]
        if target is not None:
            ignored = (target == columns.ignore_index)[:, None]
            picks.columns[:, -tail:].masked_fill_(ignored, classes + tail)


def reduce(
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    rule: Sampling,
    watch: Columns | None,
) -> Sampled:
    table, softmax = new_table(layer, columns.fields), new_table(layer, 2)
    classes = len(layer.weight) - columns.tail
    picks = _new_picks(layer, len(layer.hidden), columns, rule.samples)
    # The picks come out of the scratch, for as long as that leaves chunks of a useful size.
    room = max(scratch_bytes - picks.columns.nbytes - picks.values.nbytes, scratch_bytes // 2)
    with no_autocast(layer.hidden):
        sweep = Sweep(layer, target, columns, room, keep=True, watch=watch)
        for chunk in sweep:
            part = sweep.reduce(chunk)
            table[:, chunk.rows] = part[: len(table)]
            softmax[:, chunk.rows] = own = sampling.softmax_of(part, chunk.target, classes, columns)
            found = Picks(picks.columns[chunk.rows], picks.values[chunk.rows], picks.tail)
            _sample(sweep, chunk, own, rule, found)
            if isinstance(chunk.rows, Tensor):  # which made copies
                picks.columns[chunk.rows], picks.values[chunk.rows] = found.columns, found.values
    return Sampled(torch.cat([table, sweep.watched]), softmax, picks)


def _estimates(picks: Picks, columns: Columns, chances: Chances, derivatives: Tensor) -> Picks:
    """The picks with their gradients, each over its chance, in place of their logits."""
    logits, drawn = picks.values, picks.drawn
    estimates = on_huge_pages(derivatives.new_empty(logits.shape)).copy_(logits)
    label = torch.full_like(picks.columns[:, 0], drawn, dtype=torch.int64)
    slots = columns._replace(first_class=0, ignore_index=-1, picked=None)
    picked.expand(estimates, label, slots, derivatives, 1.0, 1.0, estimates)
    step = max(_SLOTS_AT_ONCE // drawn if logits.is_cpu else len(logits), 1)
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        some = chances._replace(shift=chances.shift[rows], rate=chances.rate[rows])
        estimates[rows, :drawn] /= some.ticks(logits[rows, :drawn], columns).div_(CERTAIN)
    return picks._replace(values=estimates)


def _with_picked(
    estimates: Picks, target: Tensor, columns: Columns, derivatives: Tensor, width: int
) -> Picks:
    assert columns.picked is not None
    count, classes = len(columns.picked), width - columns.tail
    counts = sampling.has_label(columns.picked, classes, columns) & (target != columns.ignore_index)
    index = torch.where(counts, columns.picked - columns.first_class, width).int()
    return Picks(
        torch.cat([estimates.columns, index.t()], 1),
        torch.cat([estimates.values, derivatives[-count:].t()], 1),
        estimates.tail,
        count,
    )


def expand(
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    samples: int,
    softmax: Tensor,
    picks: Picks,
    upstream: Tensor,
    wanted: PerTensor[bool],
) -> PerTensor[Tensor | None]:
    """Unbiased estimates of the layer's gradients, from `upstream`, that of the table."""
    hidden, weight, _ = layer
    width, classes = len(weight), len(weight) - columns.tail
    chances = Chances.of(softmax, classes, columns, samples)
    derivatives = derivative_table(upstream, softmax)
    if target is not None:
        derivatives = torch.where(target == columns.ignore_index, 0, derivatives)
    constant = None  # that every class of a row gets: a term of rank one, which is kept exact
    if columns.moment == "sum" and not sampling.samples_the_constant(columns):
        constant, columns = derivatives[EXTRA] * columns.scale, columns._replace(moment="none")

    def of_classes(source: Tensor) -> Tensor:
        common = None if constant is None else sparse.sum_of_rows(source, constant)
        return sparse.transposed_product(picks, source, width, common)

    d_hidden = d_weight = d_bias = None
    with no_autocast(hidden):
        picks = _estimates(picks, columns, chances, derivatives)
        if columns.picked is not None and target is not None:
            picks = _with_picked(picks, target, columns, derivatives, width)
        if wanted.hidden:
            sums = on_huge_pages(derivatives.new_empty(hidden.shape)).zero_()
            if constant is not None:
                all_classes = sparse.sum_of_rows(weight[:classes], constant.new_ones(classes))
                torch.outer(constant, all_classes, out=sums)
            sparse.add_product(sums, picks, weight)
            d_hidden = sums.to(hidden.dtype)
            del sums
        if wanted.weight:
            d_weight = of_classes(layer.counted(target, columns.ignore_index).hidden)
        if wanted.bias:
            d_bias = of_classes(derivatives.new_ones(len(hidden), 1))[:, 0].to(hidden.dtype)
    return PerTensor(d_hidden, d_weight, d_bias)
