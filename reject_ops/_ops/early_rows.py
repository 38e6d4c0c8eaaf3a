"""A loss on whole rows of a layer, with the gradients made in forward, from logits still at hand.

That is only right if this file knows every tensor that the loss depends on. So it looks through
each chunk's graph, and on meeting any other leaves the loss to row_chunks.py.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype, no_autocast
from .._core.layer import Layer, PerTensor
from .._core.table import Columns
from .._core.torch_internals import has_saved_tensor_hooks
from .._kernels.chunks import LayerGradients, Sweep
from .._kernels.heap import Heap
from . import autograd, replay, row_chunks
from .autograd import Context
from .called import Called
from .linear import scaled
from .routes import DIRECT, Route
from .row_chunks import Job, Results, layer_of
from .sources import Source

# On the CPU, PyTorch's operators get about this many logits at once, which stay in cache.
_CACHED_LOGITS = 1 << 20


class _UnknownTensorError(Exception):
    """The loss depends on a tensor that needs a gradient and that no argument names."""


def _gradients(loss: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """Of those `leaves` that require one."""
    wanted, seen, pending = [x for x in leaves if x.requires_grad], set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and not any(node.variable is x for x in wanted):
                raise _UnknownTensorError
            pending += [source for source, _ in node.next_functions]
    if not loss.requires_grad:
        return [None] * len(leaves)
    with no_autocast(loss):
        found = iter(torch.autograd.grad(loss, wanted, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in leaves]


def _leaf(value: Tensor) -> Tensor:
    return value.detach().requires_grad_(value.requires_grad)


class _Pass:
    """Runs a job on some rows at a time, and keeps its results and its own values' gradients."""

    def __init__(self, source: Source, job: Job, divisor: float | Tensor) -> None:
        self.source, self.job, self.divisor = source, job, divisor
        self.parts: list[Results] = []
        self.heap = Heap(source.scratch // 2) if source.like.is_cpu else None
        self.d_values = [
            torch.zeros_like(x) if x.requires_grad else None for x in job.per_row.values()
        ]

    def run(self, rows: slice, logits: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Returns the gradients of `leaves`, from which the logits were made."""
        values = [
            x[rows].detach().requires_grad_(x.requires_grad) for x in self.job.per_row.values()
        ]
        found = self.job.on(self.source, logits, *values)
        gradients = _gradients(found[0].sum() / self.divisor, [*values, *leaves])
        if self.heap is not None:
            self.heap.trim()
        self.parts.append(tuple(x.detach() for x in found))
        for whole, part in zip(self.d_values, gradients, strict=False):
            if whole is not None and part is not None:
                whole[rows] = part
        return gradients[len(values) :]


def _of_products(layer: Layer, work: _Pass) -> list[Tensor | None]:
    """Large chunks for the products, and pieces of those for the job."""
    source, like, room = work.source, layer.hidden, work.source.scratch
    piece = source._replace(scratch_bytes=max(room // 2, 1)).rows_at_once(work.job.in_pytorch)
    if like.is_cpu:
        piece = min(piece, max(_CACHED_LOGITS // source.width, torch.get_num_threads()))
    room = max(room - piece * source.row_bytes(work.job.in_pytorch), 1)
    if work.job.in_pytorch:  # a trial on one row, before any product is spent
        zeros = like.new_zeros(1, source.width, requires_grad=True)
        work.run(slice(1), zeros, [zeros])
        work.parts.clear()

    plain = Layer._make(x if x is None else x.detach() for x in layer)
    sweep = Sweep(plain, None, Columns(1, 0, "none", -1), room, keep=True, whole_rows=True)
    dtypes: PerTensor[torch.dtype | None] = PerTensor._make(
        x.dtype if x is not None and x.requires_grad else None for x in layer
    )
    sums, done = LayerGradients(sweep, dtypes), 0
    for chunk in sweep:
        with no_autocast(like):
            logits = sweep.rows(chunk)
        for part in logits.split(piece):
            leaf = part.detach().requires_grad_()
            (gradient,) = work.run(slice(done, done := done + len(part)), leaf, [leaf])
            part[...] = 0 if gradient is None else gradient
        with no_autocast(like):
            sums.add_rows(chunk)
    return list(sums.result())


def _of_calls(layer: Called, work: _Pass) -> list[Tensor | None]:
    parameters = {name: _leaf(x) for name, x in layer.parameters.items()}
    d_hidden = torch.zeros_like(layer.hidden) if layer.hidden.requires_grad else None
    sums: list[Tensor | None] = [None] * len(parameters)
    step = work.source.rows_at_once(work.job.in_pytorch)
    for start in range(0, len(layer.hidden), step):
        rows = slice(start, start + step)
        hidden = _leaf(layer.hidden[rows])
        logits = layer._replace(hidden=hidden, parameters=parameters).logits()
        d_rows, *parts = work.run(rows, logits, [hidden, *parameters.values()])
        del logits
        if d_hidden is not None and d_rows is not None:
            d_hidden[rows] = d_rows
        for i, (total, part) in enumerate(zip(sums, parts, strict=True)):
            if part is not None:  # copied, since it may be a view that autograd expanded
                wide = compute_dtype(part.dtype)
                sums[i] = part.to(wide, copy=True) if total is None else total.add_(part)
        del parts
    return [d_hidden, *sums]


def _tensors(layer: Layer | Called) -> list[Tensor | None]:
    return list(layer) if isinstance(layer, Layer) else [layer.hidden, *layer.parameters.values()]


def _definition(source: Source, job: Job, divisor: float | Tensor) -> Callable[..., Tensor]:
    """The loss as a function of the layer's tensors and the job's, none of which it keeps alive."""
    layer, nothing, names = layer_of(source), source.like.new_empty(0), list(job.per_row)
    called = layer._replace(hidden=nothing) if isinstance(layer, Called) else None
    source = source._replace(data=nothing, like=nothing, hidden=None)
    job = job._replace(per_row={})

    def loss(*inputs: Tensor) -> Tensor:
        own, values = inputs[: -len(names)], inputs[-len(names) :]
        data: Layer | Called
        if called is None:
            data = Layer(*own)
        else:
            parameters = dict(zip(called.parameters, own[1:], strict=True))
            data = called._replace(hidden=own[0], parameters=parameters)
        again = job._replace(per_row=dict(zip(names, values, strict=True)))
        return row_chunks.results(DIRECT, source._replace(data=data), again)[0].sum() / divisor

    return loss


class Made(torch.autograd.Function):
    """Joins a loss to gradients that are already made."""

    @staticmethod
    def forward(
        ctx: Context,
        loss: Tensor,
        gradients: list[Tensor | None],
        definition: Callable[..., Tensor],
        *inputs: Tensor | None,
    ) -> Tensor:
        device = loss.device.type
        ctx.definition = definition
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.save_for_backward(loss, *inputs, *gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        loss, *saved = ctx.saved_tensors
        inputs, gradients = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        if not autograd.needs_reference(upstream):
            pairs = zip(gradients, inputs, strict=True)
            found = [g if g is None else scaled(g, upstream, x.dtype) for g, x in pairs]
            return None, None, None, *found

        def definition(*views: Tensor) -> Tensor:
            with torch.autocast(*ctx.autocast):
                again = ctx.definition(*views)
            # Other chunks round their products otherwise.
            is_low = ctx.autocast[2] or inputs[0].itemsize == 2
            return again + replay.forbid_change(again, loss, 1e-2 if is_low else 1e-5)

        wanted = ctx.needs_input_grad[3:]
        return None, None, None, *autograd.reference_gradients(definition, inputs, wanted, upstream)


@contextlib.contextmanager
def _own_saved_tensors() -> Iterator[None]:
    """Or each inner backward pass would make an outer checkpoint recompute."""
    if has_saved_tensor_hooks():
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            yield
    else:
        yield


def _early(source: Source, job: Job, divisor: float | Tensor) -> Results:
    layer, work = layer_of(source), _Pass(source, job, divisor)
    with _own_saved_tensors():
        made = _of_products(layer, work) if isinstance(layer, Layer) else _of_calls(layer, work)
    losses, *others = (torch.cat(pieces, -1) for pieces in zip(*work.parts, strict=True))
    loss = Made.apply(
        losses.sum() / divisor,
        [*made, *work.d_values],
        _definition(source, job, divisor),
        *_tensors(layer),
        *job.per_row.values(),
    )
    return loss, *others


def loss(
    route: Route,
    source: Source,
    job: Job,
    labels: Tensor | None,
    ignore_index: int,
    divisor: float | Tensor | None,
) -> Results:
    """The job's results. The first, each row's loss, is summed if there is a `divisor`."""
    source, job, restored = row_chunks.counted(source, job, labels, ignore_index)
    layer = layer_of(source)
    if (
        route.is_early
        and route.engine is DIRECT
        and divisor is not None
        and len(layer.hidden)
        and any(x is not None and x.requires_grad for x in _tensors(layer))
    ):
        with contextlib.suppress(_UnknownTensorError):
            value, *others = _early(source, job, divisor)
            return value, *map(restored, others)
    losses, *others = row_chunks.results(route.engine, source, job)
    return restored(losses) if divisor is None else losses.sum() / divisor, *map(restored, others)
