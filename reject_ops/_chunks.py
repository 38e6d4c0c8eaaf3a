"""The chunk loop: statistics and gradients of a linear layer's logits, never all held at once.

Rows are taken in chunks and classes in tiles. On the CPU a tile stays in cache from its product to
its reduce, and its gradient from expand to the two products that use it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native, _outputs
from ._objective import TAIL, Columns, compute_dtype
from ._products import add_product, write_product
from ._statistics import merge

Index = slice | Tensor
Gradients = list[Tensor | None]


class _Tiling(NamedTuple):
    classes: int  # in a tile
    rows: int  # most in a chunk of such tiles
    alignment: int  # the multiple of classes that keeps products on their fast kernels
    drops_ignored: bool  # which on a GPU would take a synchronisation
    scratch_bytes: int


# Every chunk rewrites the weight's gradient, which a GPU hides only behind thousands of rows.
CPU_TILING = _Tiling(2048, 1024, 1, True, 224 << 20)
GPU_TILING = _Tiling(16384, 8192, 64, False, 2048 << 20)


class Layer(NamedTuple):
    """The logits are hidden @ weight.T + bias."""

    hidden: Tensor  # (N, D)
    weight: Tensor  # (columns, D)
    bias: Tensor | None


def tiling_for(like: Tensor) -> _Tiling:
    return CPU_TILING if like.is_cpu else GPU_TILING


class _Chunk(NamedTuple):
    rows: Index
    hidden: Tensor
    target: Tensor | None


class Sweep:
    """One pass over a layer. With `keep`, a chunk's logits live from its reduce to its expand."""

    def __init__(
        self, layer: Layer, target: Tensor | None, columns: Columns, scratch_bytes: int, keep: bool
    ) -> None:
        self.layer, self.target, self.columns, self.keep = layer, target, columns, keep
        hidden = layer.hidden
        width, features = layer.weight.shape
        tile, most_rows, alignment, self.drops_ignored, _ = tiling_for(hidden)
        aligned = width - width % alignment
        starts = sorted({0, *range(0, aligned, tile), aligned} - {width}) or [0]
        self.tiles = [slice(a, b) for a, b in zip(starts, [*starts[1:], width], strict=True)]

        self.counted: Tensor | None = None
        if target is not None and self.drops_ignored:
            counted = target != columns.ignore_index
            if not counted.all():
                self.counted = counted.nonzero()[:, 0]
        self.count = len(hidden if self.counted is None else self.counted)

        widest = max(min(tile, width), 1)
        held = (width if keep else widest) * hidden.element_size()
        # Beside the logits: a tile's gradient, its product's temporaries, tables and hidden states.
        row_bytes = held + 12 * widest + 80 * len(self.tiles) + 16 * features
        limit = max(1, min(scratch_bytes // row_bytes, most_rows * tile // max(widest, features)))
        if limit > 64:
            limit -= limit % 64
        self.chunk_count = -(-self.count // limit)
        even = -(-self.count // max(self.chunk_count, 1))
        self.step = max(1, min(limit, even + -even % 64, self.count))
        self._logits = self._scratch(width if keep else widest)
        self._widest = widest

    def _scratch(self, columns: int) -> Tensor:
        return _outputs.on_huge_pages(self.layer.hidden.new_empty(self.step * columns))

    def _chunk(self, index: int) -> _Chunk:
        rows: Index = slice(index * self.step, (index + 1) * self.step)
        if self.counted is not None:
            rows = self.counted[rows]
        hidden = self.layer.hidden[rows]
        if self.target is None:
            return _Chunk(rows, hidden, None)
        target = self.target[rows]
        if not self.drops_ignored:  # or an ignored NaN would reach the weight's gradient as 0 * NaN
            hidden = hidden.masked_fill((target == self.columns.ignore_index)[:, None], 0)
        return _Chunk(rows, hidden.contiguous(), target)

    def _tile(self, chunk: _Chunk, tile: slice, compute: bool) -> tuple[Tensor, Columns]:
        rows, width = len(chunk.hidden), tile.stop - tile.start
        start = tile.start * rows if self.keep else 0
        logits = self._logits[start : start + rows * width].view(rows, width)
        if compute:
            _, weight, bias = self.layer
            write_product(
                logits, chunk.hidden, weight[tile].t(), None if bias is None else bias[tile]
            )
        return logits, self.columns._replace(
            first_class=self.columns.first_class + tile.start,
            tail=self.columns.tail if tile is self.tiles[-1] else 0,
        )

    def _reduce(self, chunk: _Chunk) -> Tensor:
        """Always has a row for the reject logit, whose derivative goes there."""
        dtype = compute_dtype(chunk.hidden.dtype)
        parts = chunk.hidden.new_zeros((len(self.tiles), TAIL + 1, len(chunk.hidden)), dtype=dtype)
        widths = []
        for tile, part in zip(self.tiles, parts.unbind(), strict=True):
            logits, columns = self._tile(chunk, tile, compute=True)
            _native.reduce(logits, chunk.target, columns, out=part)
            widths.append(logits.shape[1] - columns.tail)
        return parts[0] if len(parts) == 1 else merge(parts, widths, self.columns.moment)

    def tables(self, visit: Callable[[Index, Tensor], object]) -> None:
        """Calls `visit(rows, table of statistics)` for each chunk."""
        for index in range(self.chunk_count):
            chunk = self._chunk(index)
            visit(chunk.rows, self._reduce(chunk))

    def gradients(
        self,
        derivatives: Callable[..., Tensor],
        upstream: float | Tensor,
        divisor: float | Tensor,
        dtypes: Sequence[torch.dtype | None],
    ) -> Gradients:
        """The gradient of each tensor of the layer that has a dtype in `dtypes`.

        `derivatives(rows)` gives a chunk's table of derivatives; with `keep`, it also takes the
        chunk's statistics.
        """
        hidden, weight, _ = self.layer
        wide = compute_dtype(hidden.dtype)

        def allocate(shape: Sequence[int], dtype: torch.dtype | None, zero: bool) -> Tensor:
            fresh = _outputs.on_huge_pages(hidden.new_empty(shape, dtype=dtype))
            return fresh.zero_() if zero else fresh

        d_hidden = d_weight = d_bias = None
        if dtypes[0]:
            d_hidden = allocate(hidden.shape, dtypes[0], self.counted is not None)
        if dtypes[1]:
            dtype = wide if self.chunk_count > 1 else dtypes[1]
            d_weight = allocate(weight.shape, dtype, self.chunk_count == 0)
        if dtypes[2]:
            d_bias = allocate(weight.shape[:1], wide, True)
        scratch = self._scratch(self._widest)

        for index in range(self.chunk_count):
            chunk = self._chunk(index)
            rows = chunk.rows
            table = derivatives(rows, self._reduce(chunk)) if self.keep else derivatives(rows)
            scale = upstream[rows] if isinstance(upstream, Tensor) and upstream.dim() else upstream
            d_chunk = chunk.hidden.new_empty(chunk.hidden.shape if dtypes[0] else 0, dtype=wide)
            for number, tile in enumerate(self.tiles):
                logits, columns = self._tile(chunk, tile, compute=not self.keep)
                d_logits = scratch[: logits.numel()].view_as(logits)
                _native.expand(
                    logits, chunk.target, columns, table, scale, divisor, (d_logits, None)
                )
                if d_hidden is not None:
                    (add_product if number else write_product)(d_chunk, d_logits, weight[tile])
                if d_weight is not None:
                    (add_product if index else write_product)(
                        d_weight[tile], d_logits.t(), chunk.hidden
                    )
                if d_bias is not None:
                    d_bias[tile] += d_logits.sum(0, dtype=wide)
            if d_hidden is not None:
                d_hidden[rows] = d_chunk.to(d_hidden.dtype)

        del scratch, self._logits
        return [
            g if g is None or g.dtype == dtype else allocate(g.shape, dtype, False).copy_(g)
            for g, dtype in zip((d_hidden, d_weight, d_bias), dtypes, strict=True)
        ]
