"""Runs any function of whole rows on a layer's logits, a chunk of rows at a time.

Each chunk is a checkpoint: backward makes its logits again, and autograd finds whatever else the
function used. early_rows.py spares that second product where it can.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._core.dtypes import compute_dtype, in_compute_type, no_autocast
from .._core.layer import Layer, PerTensor
from .._core.rows import none_ignored, without_ignored
from .._core.torch_internals import constant_when_compiled
from .._core.tracing import can_read
from .._kernels import chunks, products
from .._kernels.heap import Heap
from .._kernels.outputs import on_huge_pages
from . import autograd, replay
from .autograd import Context
from .called import Called
from .routes import DIRECT, Engine
from .sources import Source

Results = tuple[Tensor, ...]  # each has the rows last


class Job(NamedTuple):
    function: Callable[..., Results]  # of some rows' logits, and their part of `per_row`
    per_row: dict[str, Tensor]  # each has the rows first
    in_pytorch: bool  # of the chunks' route

    def on(self, source: Source, logits: Tensor, *values: Tensor) -> Results:
        held = source._replace(data=logits, like=logits, rows=(logits.shape[0],), is_flat=False)
        return self.function(held, **dict(zip(self.per_row, values, strict=True)))


def layer_of(source: Source) -> Layer | Called:
    assert not isinstance(source.data, Tensor)
    return source.data


def counted(
    source: Source, job: Job, labels: Tensor | None, ignore_index: int
) -> tuple[Source, Job, Callable[[Tensor], Tensor]]:
    """Without the ignored rows, or with them zeroed; and what puts 0 back for them in a result."""
    layer = layer_of(source)
    if labels is None or none_ignored(labels, ignore_index):
        return source, job, lambda result: result
    if not (can_read(labels) and len(kept := (labels != ignore_index).nonzero()[:, 0])):
        hidden = without_ignored(layer.hidden, labels, ignore_index)
        return source._replace(data=layer._replace(hidden=hidden)), job, lambda result: result
    return (
        source._replace(data=layer._replace(hidden=layer.hidden.index_select(0, kept))),
        job._replace(per_row={name: value[kept] for name, value in job.per_row.items()}),
        lambda result: result.new_zeros(*result.shape[:-1], len(labels)).index_copy(
            -1, kept, result
        ),
    )


class _NoSums(torch.autograd.Function):
    """Stands for a weight in the compute type, without its memory."""

    @staticmethod
    def forward(ctx: Context, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.new_zeros((), dtype=compute_dtype(weight.dtype)).expand(weight.shape)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor | None) -> Tensor | None:
        return upstream


class _Product(torch.autograd.Function):
    """A chunk's logits. `sums` is handed from chunk to chunk, so in backward they all add to one
    gradient of the weight, where each would otherwise make its own."""

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, sums: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        logits = hidden.new_empty(len(hidden), len(weight))
        bias = None if bias is None else bias.to(weight.dtype)
        layer = Layer(products.as_multiplied(hidden.contiguous()), weight, bias)
        with no_autocast(hidden):
            for tile in chunks.tiles_of(weight):
                chunks.write_logits(logits[:, tile], layer, tile)
        return logits, sums.view_as(sums)

    @staticmethod
    def backward(
        ctx: Context, d_logits: Tensor | None, d_weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if d_logits is None:
            return None, None, None, d_weight
        hidden, weight = ctx.saved_tensors
        wants_hidden, wants_weight, wants_bias, _ = ctx.needs_input_grad
        wide, is_first = compute_dtype(hidden.dtype), d_weight is None
        with no_autocast(hidden):
            if autograd.needs_reference(d_logits):
                d_bias = d_logits.sum(0, dtype=wide) if wants_bias else None
                return d_logits @ weight, d_logits.t() @ hidden, d_bias, d_weight
            if wants_weight and is_first:
                d_weight = on_huge_pages(weight.new_empty(weight.shape, dtype=wide))
            sums = PerTensor(
                hidden.new_empty(hidden.shape, dtype=wide) if wants_hidden else None,
                d_weight if wants_weight else None,
                weight.new_zeros(len(weight), dtype=wide) if wants_bias else None,
            )
            layer = Layer(products.as_multiplied(hidden.contiguous()), weight, None)
            dense = d_logits.contiguous()
            chunks.pull_back(
                layer, ((t, dense[:, t]) for t in chunks.tiles_of(weight)), sums, is_first
            )
        return sums.hidden, None, sums.bias, sums.weight


# From some hidden states and a tensor that one chunk hands to the next: their logits, and that.
_Maker = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _by_products(layer: Layer) -> tuple[_Maker, Tensor]:
    weight = layer.weight
    bias = None if layer.bias is None else in_compute_type(layer.bias, weight)

    def make(hidden: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(hidden)
        if not (products.caches_shapes(hidden) and (padding := products.usual_rows(rows) - rows)):
            return _Product.apply(hidden, weight, bias, sums)
        logits, sums = _Product.apply(F.pad(hidden, (0, 0, 0, padding)), weight, bias, sums)
        return logits[:rows], sums

    return make, _NoSums.apply(weight)


@constant_when_compiled
def _product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    is_widened = device.type == "cpu" and products.is_widened(torch.empty(0, dtype=dtype))
    return torch.float32 if is_widened else dtype


def _by_pytorch(layer: Layer) -> tuple[_Maker, Tensor]:
    """For a tracer. Through wide copies, so that the chunks' gradients are summed unrounded."""
    dtype = layer.hidden.dtype
    low = _product_dtype(dtype, layer.hidden.device)
    weight, bias = (x if x is None else in_compute_type(x, x) for x in (layer.weight, layer.bias))

    def make(hidden: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        with no_autocast(hidden):
            operands = (x if x is None else x.to(low) for x in (hidden, weight, bias))
            return F.linear(*operands).to(dtype), carried + 0  # type: ignore[arg-type]

    return make, layer.hidden.new_empty(0)


def _by_calls(layer: Called) -> tuple[_Maker, Tensor]:
    """Through wide copies of the parameters, as `_by_pytorch` is."""
    wide = {name: (in_compute_type(x, x), x.dtype) for name, x in layer.parameters.items()}
    switches = None if torch.compiler.is_compiling() else replay.Switches(layer.module)

    def make(hidden: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        parameters = {name: x.to(dtype) for name, (x, dtype) in wide.items()}
        with contextlib.nullcontext() if switches is None else switches.restored():
            return layer._replace(hidden=hidden, parameters=parameters).logits(), carried + 0

    return make, layer.hidden.new_empty(0)


def _split(tensor: Tensor, step: int) -> Sequence[Tensor]:
    """A compiled graph must index, for the reason that `table.fields_of` gives."""
    if not torch.compiler.is_compiling():
        return tensor.split(step)
    return [tensor[i * step : (i + 1) * step] for i in range((tensor.shape[0] + step - 1) // step)]


def results(engine: Engine, source: Source, job: Job) -> Results:
    """The job's results for all rows, differentiable to any order."""
    layer = layer_of(source)
    if isinstance(layer, Called):
        make, carried = _by_calls(
            layer if torch.is_grad_enabled() else layer._replace(parameters={})
        )
    else:
        make, carried = (_by_products if engine is DIRECT else _by_pytorch)(layer)

    step = source.rows_at_once(job.in_pytorch)
    is_whole = layer.hidden.shape[0] <= step
    heap = Heap(source.scratch // 2) if can_read(layer.hidden) and not is_whole else None

    # As a checkpoint's argument, a weight that is changed before backward raises.
    weight = layer.weight if isinstance(layer, Layer) else None

    def run(hidden: Tensor, carried: Tensor, _weight: Tensor | None, *values: Tensor) -> Results:
        if heap is not None:
            heap.trim()
        logits, carried = make(hidden, carried)
        # Or a value's gradient, which waits for all chunks, might be a view of a whole chunk's.
        values = tuple(x * 1 if x.requires_grad else x for x in values)
        first, *others = job.on(source, logits, *values)
        if first.requires_grad and not (is_whole or torch.compiler.is_compiling()):
            first = replay.Unchanged.apply(first)
        return carried, first, *others

    if is_whole:
        return run(layer.hidden, carried, weight, *job.per_row.values())[1:]
    parts = []
    tensors = (layer.hidden, *job.per_row.values())
    for hidden, *values in zip(*(_split(x, step) for x in tensors), strict=True):
        if torch.is_grad_enabled():
            carried, *found = checkpoint(run, hidden, carried, weight, *values, use_reentrant=False)
        else:
            carried, *found = run(hidden, carried, weight, *values)
        parts.append(found)
    return tuple(torch.cat(pieces, -1) for pieces in zip(*parts, strict=True))
