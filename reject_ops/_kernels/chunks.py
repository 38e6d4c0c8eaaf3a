"""A linear layer's logits and gradients, a piece at a time.

Rows are taken in chunks and classes in tiles. On the CPU a tile stays in cache from its product to
its reduce, and its gradient from expand to the two products that use it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.layer import Layer, PerTensor
from .._core.rows import none_ignored
from .._core.table import DECIDING, MOST_INDEXED, TAIL, Columns, merge
from . import cpu_only, picked
from .loading import obstacle_for
from .outputs import on_huge_pages
from .products import add_product, as_multiplied, caches_shapes, usual_rows, write_product


class _Tiling(NamedTuple):
    classes: int  # in a tile
    rows: int  # most in a chunk of such tiles
    alignment: int  # the multiple of classes that keeps products on their fast kernels
    drops_ignored: bool  # which on a GPU would take a synchronisation
    scratch_bytes: int
    cpu_kernels: bool  # whether those of cpu_only.py apply


_ROW_ALIGNMENT = 64  # logits; cuBLAS is slow on rows that do not start aligned

# Every chunk rewrites the weight's gradient, which a GPU hides only behind thousands of rows.
CPU_TILING = _Tiling(2048, 1024, 1, True, 224 << 20, True)
GPU_TILING = _Tiling(16384, 8192, 64, False, 2048 << 20, False)


def tiling_for(like: Tensor) -> _Tiling:
    return CPU_TILING if like.is_cpu else GPU_TILING


def has_cpu_kernels(like: Tensor) -> bool:
    return tiling_for(like).cpu_kernels and not obstacle_for(like)


def streams_weight(layer: Layer) -> bool:
    """Whether the rows are so few, as in generation, that a kernel of ours is the best product."""
    hidden, weight, _ = layer
    return len(hidden) <= cpu_only.FEW_ROWS and weight.stride(1) == 1 and has_cpu_kernels(hidden)


def _tiles(width: int, size: int, alignment: int, tail: int = 0) -> list[slice]:
    """Classes beyond a multiple of `alignment` go last, with that many more for company.

    Alone they might be a single class, whose operands have strides that cuBLAS can refuse. The
    last tile holds the whole tail.
    """
    ragged = max(width - width % alignment - alignment, 0) if width % alignment else width
    if width - tail < (ragged if ragged < width else (width - 1) // size * size):
        ragged = (width - tail) // alignment * alignment
    starts = sorted({0, *range(0, ragged, size), ragged} - {width}) or [0]
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], width], strict=True)]


def tiles_of(weight: Tensor) -> list[slice]:
    tiling = tiling_for(weight)
    return _tiles(len(weight), tiling.classes, tiling.alignment)


def write_logits(out: Tensor, layer: Layer, tile: slice, streams: bool = False) -> Tensor:
    bias = None if layer.bias is None else layer.bias[tile]
    product = cpu_only.multiply if streams else write_product
    product(out, layer.hidden, layer.weight[tile].t(), bias)
    return out


def pull_back(
    layer: Layer,
    tiles: Iterable[tuple[slice, Tensor]],
    sums: PerTensor[Tensor | None],
    is_first: bool,
) -> None:
    """From the gradient of each tile of the logits, writes that of the hidden states, and adds to
    those of the bias and the weight. With `is_first`, the weight's holds nothing yet."""
    for tile, d_logits in tiles:
        d_logits = as_multiplied(d_logits)
        if sums.hidden is not None:
            product = add_product if tile.start else write_product
            product(sums.hidden, d_logits, layer.weight[tile])
        if sums.weight is not None:
            product = write_product if is_first else add_product
            product(sums.weight[tile], d_logits.t(), layer.hidden)
        if sums.bias is not None:
            sums.bias[tile] += d_logits.sum(0, dtype=sums.bias.dtype)


class Chunk(NamedTuple):
    rows: slice | Tensor  # of the layer's
    size: int
    hidden: Tensor  # those rows, then any rows of zeros that pad the products; `as_multiplied`
    target: Tensor | None
    picked: Tensor | None


class Sweep:
    """One pass over a layer. With `keep`, a chunk's logits live from its reduce to its expand.

    `watch` is a second reading of the logits, without labels; reduce puts its table in `watched`.
    With `whole_rows`, the kept tiles lie side by side, as one matrix.
    """

    def __init__(
        self,
        layer: Layer,
        target: Tensor | None,
        columns: Columns,
        scratch_bytes: int,
        *,
        keep: bool,
        watch: Columns | None = None,
        whole_rows: bool = False,
    ) -> None:
        self.layer, self.target, self.columns, self.keep = layer, target, columns, keep
        hidden = layer.hidden
        width, features = layer.weight.shape
        self.tiling = tiling = tiling_for(hidden)
        # Only to decide: a backward pass must make the very logits that its forward did.
        self.streams = columns.moment in DECIDING and streams_weight(layer)
        # A few rows fit in cache whole, and each further tile would cost them a round of calls.
        size = tiling.classes
        if self.streams:
            size = max(size, min(scratch_bytes // (20 * cpu_only.FEW_ROWS), MOST_INDEXED))
        self.tiles = _tiles(width, size, tiling.alignment, columns.tail)
        self.is_native = not obstacle_for(hidden)
        self.pads = not self.streams and caches_shapes(hidden)
        self.watch, self.wide = watch, compute_dtype(hidden.dtype)
        self.watched = hidden.new_zeros(watch.fields if watch else 0, len(hidden), dtype=self.wide)

        self.counted: Tensor | None = None
        if tiling.drops_ignored and not (
            target is None or none_ignored(target, columns.ignore_index)
        ):
            self.counted = (target != columns.ignore_index).nonzero()[:, 0]
        self.count = len(hidden if self.counted is None else self.counted)

        widest = max(*(tile.stop - tile.start for tile in self.tiles), 1)
        self.fields = max(columns.fields, TAIL + 1)  # always one for the reject logit's derivative
        self._stride = width + -width % _ROW_ALIGNMENT if whole_rows else 0
        held = self._stride or (width if keep else widest)
        # Beside the logits: a tile's temporaries, the tables and the hidden states.
        temporaries = (12 if self.is_native else 48) * widest
        tables = 16 * self.fields * len(self.tiles)
        row_bytes = held * hidden.itemsize + temporaries + tables + 16 * features
        most = tiling.rows * size // max(widest, features)
        limit = max(1, min(scratch_bytes // row_bytes, most))
        if limit > 64:
            limit -= limit % 64
        while self._padded(limit) > limit:
            limit -= 64 if limit > 64 else 1
        self.chunk_count = -(-self.count // limit)
        even = -(-self.count // max(self.chunk_count, 1))
        self.step = self._padded(max(1, min(limit, even + -even % 64, self.count)))
        self.chunk_count = -(-self.count // self.step)
        self._logits = on_huge_pages(hidden.new_empty(self.step * held))

    def _padded(self, rows: int) -> int:
        return usual_rows(rows) if self.pads else rows

    def __iter__(self) -> Iterator[Chunk]:
        for start in range(0, self.count, self.step):
            span = slice(start, start + self.step)
            rows = span if self.counted is None else self.counted[span]
            hidden = self.layer.hidden[rows]
            target = None if self.target is None else self.target[rows]
            if target is not None and not self.tiling.drops_ignored:  # or 0 * NaN reaches a weight
                hidden = hidden.masked_fill((target == self.columns.ignore_index)[:, None], 0)
            count = len(hidden)
            if padding := self._padded(count) - count:
                hidden = torch.nn.functional.pad(hidden, (0, 0, 0, padding))
            picks = None if self.columns.picked is None else self.columns.picked[:, rows]
            yield Chunk(rows, count, as_multiplied(hidden.contiguous()), target, picks)
        del self._logits

    def room(self, chunk: Chunk, tile: slice) -> Tensor:
        rows, width = len(chunk.hidden), tile.stop - tile.start
        if self._stride:
            return self._logits[: rows * self._stride].view(rows, self._stride)[:, tile]
        start = tile.start * rows if self.keep else 0
        return self._logits[start : start + rows * width].view(rows, width)

    def _product(self, chunk: Chunk, tile: slice) -> Tensor:
        layer = self.layer._replace(hidden=chunk.hidden)
        return write_logits(self.room(chunk, tile), layer, tile, self.streams)

    def rows(self, chunk: Chunk) -> Tensor:
        """The chunk's logits, of a sweep by whole rows. Overwrite them for `LayerGradients`."""
        for tile in self.tiles:
            self._product(chunk, tile)
        padded = self.room(chunk, slice(0, len(self.layer.weight)))
        padded[chunk.size :] = 0
        return padded[: chunk.size]

    def _reading(self, chunk: Chunk, tile: slice) -> Columns:
        columns = self.columns_of(tile, self.columns)
        return columns if chunk.picked is None else columns._replace(picked=chunk.picked)

    def columns_of(self, tile: slice, columns: Columns) -> Columns:
        if len(self.tiles) == 1:
            return columns
        return columns._replace(
            first_class=columns.first_class + tile.start,
            tail=columns.tail if tile is self.tiles[-1] else 0,
        )

    def _merged(self, parts: Tensor, columns: Columns) -> Tensor:
        if len(self.tiles) == 1:
            return parts[0]
        widths = [t.stop - t.start - self.columns_of(t, columns).tail for t in self.tiles]
        return merge(parts, widths, columns)

    def reduce(self, chunk: Chunk) -> Tensor:
        """The chunk's table."""
        parts = chunk.hidden.new_zeros(len(self.tiles), self.fields, chunk.size, dtype=self.wide)
        watch, watched = self.watch, torch.zeros_like(parts) if self.watch else parts
        for i, tile in enumerate(self.tiles):
            logits = self._product(chunk, tile)[: chunk.size]
            picked.reduce(logits, chunk.target, self._reading(chunk, tile), parts[i])
            if watch:
                picked.reduce(logits, None, self.columns_of(tile, watch), watched[i])
        if watch:
            self.watched[:, chunk.rows] = self._merged(watched, watch)[: watch.fields]
        return self._merged(parts, self.columns)

    def expand(
        self,
        chunk: Chunk,
        tile: slice,
        table: Tensor,
        upstream: float | Tensor,
        divisor: float | Tensor,
    ) -> Tensor:
        """The gradient of a tile's logits, in their place."""
        padded = self.room(chunk, tile) if self.keep else self._product(chunk, tile)
        logits, columns = padded[: chunk.size], self._reading(chunk, tile)
        picked.expand(logits, chunk.target, columns, table, upstream, divisor, logits)
        if len(padded) > chunk.size:
            padded[chunk.size :] = 0
        return padded


class LayerGradients:
    """Sums the gradient of each tensor of a sweep's layer that has a dtype in `dtypes`."""

    def __init__(self, sweep: Sweep, dtypes: PerTensor[torch.dtype | None]) -> None:
        self.sweep, self.dtypes, self.is_first = sweep, dtypes, True
        layer = sweep.layer
        self.wide = wide = sweep.wide
        self.hidden = self.weight = self.bias = None
        if dtypes.hidden:
            self.hidden = self._new(layer.hidden.shape, dtypes.hidden, sweep.counted is not None)
        if dtypes.weight:
            dtype = wide if sweep.chunk_count > 1 else dtypes.weight
            self.weight = self._new(layer.weight.shape, dtype, sweep.chunk_count == 0)
        if dtypes.bias:
            self.bias = self._new(layer.weight.shape[:1], wide, True)

    def _new(self, shape: Sequence[int], dtype: torch.dtype | None, zero: bool) -> Tensor:
        fresh = on_huge_pages(self.sweep.layer.hidden.new_empty(shape, dtype=dtype))
        return fresh.zero_() if zero else fresh

    def add(
        self, chunk: Chunk, table: Tensor, upstream: float | Tensor, divisor: float | Tensor
    ) -> None:
        """Takes in a chunk's table of derivatives, times upstream / divisor."""
        self._add(chunk, lambda tile: self.sweep.expand(chunk, tile, table, upstream, divisor))

    def add_rows(self, chunk: Chunk) -> None:
        """Takes in the gradient that was written over `Sweep.rows`."""
        self._add(chunk, lambda tile: self.sweep.room(chunk, tile))

    def _add(self, chunk: Chunk, gradient_of: Callable[[slice], Tensor]) -> None:
        d_chunk = None
        if self.hidden is not None:
            d_chunk = torch.empty_like(chunk.hidden, dtype=self.wide)
        pull_back(
            self.sweep.layer._replace(hidden=chunk.hidden),
            ((tile, gradient_of(tile)) for tile in self.sweep.tiles),
            PerTensor(d_chunk, self.weight, self.bias),
            self.is_first,
        )
        if self.hidden is not None and d_chunk is not None:
            self.hidden[chunk.rows] = d_chunk[: chunk.size].to(self.hidden.dtype)
        self.is_first = False

    def result(self) -> PerTensor[Tensor | None]:
        return PerTensor._make(
            g if g is None or g.dtype == dtype else self._new(g.shape, dtype, False).copy_(g)
            for g, dtype in zip((self.hidden, self.weight, self.bias), self.dtypes, strict=True)
        )
