"""The chunk loop as operators and autograd Functions: `statistics` and `loss` of a linear layer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core import reference
from .._core import torch_internals as internals
from .._core.layer import Layer, PerTensor
from .._core.table import SHIFT, TAIL, Columns, derivative_table
from .._core.tracing import are_plain
from .._kernels import linear as kernels
from .._kernels.linear import LayerForward
from .._kernels.native import Task
from . import autograd, operators, packing
from .autograd import Context
from .layer_operands import (
    LAYER,
    as_results,
    checked_target,
    fake_gradients,
    from_results,
    product_flops,
    wanted_by,
)
from .operators import REVISION
from .packing import COLUMNS, TASK, Argument, pack_columns, pack_task, unpack_columns, unpack_task
from .routes import COMPILER, DIRECT, OPERATORS, REFERENCE, Engine
from .watching import WATCH, fields_of, pack_watch, split_watch


def _reference_table(
    layer: Layer, target: Tensor | None, columns: Columns, shift: Tensor | None = None
) -> Tensor:
    logits = torch.nn.functional.linear(*layer.counted(target, columns.ignore_index))
    return reference.reduce(logits, target, columns, shift)


def reference_gradients(
    ctx: Context, layer: Layer, target: Tensor | None, shift: Tensor, upstream: Tensor
) -> tuple[Tensor | None, ...]:
    """The exact backward of a table, in a form that can be differentiated or batched."""

    def definition(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return _reference_table(Layer(x, w, b), target, ctx.columns, shift.detach())

    return autograd.reference_gradients(definition, layer, ctx.needs_input_grad, upstream)


def _fake_reduce(layer: Layer, packed: Sequence[Argument]) -> Tensor:
    own, watch = split_watch(COLUMNS, packed)
    return kernels.new_table(layer, unpack_columns(*own).fields + fields_of(watch))


@operators.kernel(
    "linear_reduce",
    f"({LAYER}, Tensor? target, {COLUMNS}, {WATCH}) -> Tensor",
    lambda hidden, weight, bias, _scratch, _target, *packed: _fake_reduce(
        Layer(hidden, weight, bias), packed
    ),
)
def _reduce(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    target: Tensor | None,
    *packed: Argument,
) -> Tensor:
    own, watch = split_watch(COLUMNS, packed)
    layer, columns = Layer(hidden, weight, bias), unpack_columns(*own)
    target = checked_target(layer, target, columns, watch)
    return kernels.reduce(layer, target, columns, scratch_bytes, watch)


def _fake_forward(
    layer: Layer, early: Sequence[bool], packed: Sequence[Argument]
) -> tuple[Tensor, ...]:
    own, watch = split_watch(TASK, packed)
    task, table = unpack_task(*own), kernels.new_table(layer, TAIL + 1)
    watched = kernels.new_table(layer, fields_of(watch))
    loss = table.new_empty(task.target.shape if task.objective.reduction == "none" else ())
    gradients = fake_gradients(layer, early, kernels.early_dtype(layer))
    return loss, table, table.new_empty(()), table.new_empty(()), watched, *gradients


@operators.kernel(
    "linear_loss",
    f"({LAYER}, bool[3] early, {TASK}, {WATCH}) -> (Tensor loss, Tensor table, Tensor divisor, "
    "Tensor factor, Tensor watched, Tensor, Tensor, Tensor)",
    lambda hidden, weight, bias, _scratch, early, *packed: _fake_forward(
        Layer(hidden, weight, bias), early, packed
    ),
)
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    early: Sequence[bool],
    *packed: Argument,
) -> tuple[Tensor, ...]:
    own, watch = split_watch(TASK, packed)
    layer, task = Layer(hidden, weight, bias), unpack_task(*own)
    target = checked_target(layer, task.target, task.columns, watch)
    task = packing.checked_task(task, hidden, target, len(weight))
    if any(early) and task.objective.reduction == "none":
        raise ValueError("gradients cannot be made in forward for reduction='none'")
    out = kernels.forward(layer, task, scratch_bytes, PerTensor(*early), watch)
    return out.loss, out.table, out.divisor, out.factor, out.watched, *as_results(hidden, out.early)


@operators.kernel(
    "linear_expand",
    f"({LAYER}, bool[3] wanted, Tensor? target, Tensor table, Tensor? upstream, Tensor? divisor, "
    f"{COLUMNS}) -> (Tensor, Tensor, Tensor)",
    lambda hidden, weight, bias, _scratch, wanted, *_: fake_gradients(
        Layer(hidden, weight, bias), wanted, hidden.dtype
    ),
)
def _expand(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    wanted: Sequence[bool],
    target: Tensor | None,
    table: Tensor,
    upstream: Tensor | None,
    divisor: Tensor | None,
    *packed: Argument,
) -> tuple[Tensor, ...]:
    layer, columns, rows = Layer(hidden, weight, bias), unpack_columns(*packed), len(hidden)
    gradients = kernels.expand(
        layer,
        checked_target(layer, target, columns),
        columns,
        scratch_bytes,
        packing.checked(
            "table", table, hidden, (columns.fields, rows), (max(columns.fields, TAIL + 1), rows)
        ),
        packing.checked_numbers("upstream", upstream, hidden, (rows,)),
        packing.checked_numbers("divisor", divisor, hidden),
        PerTensor(*wanted),
    )
    return as_results(hidden, gradients)


register_flop_formula(torch.ops.reject_ops.linear_reduce)(product_flops)


@register_flop_formula([torch.ops.reject_ops.linear_loss, torch.ops.reject_ops.linear_expand])
def gradient_flops(
    hidden: torch.Size,
    weight: torch.Size,
    _bias: object,
    _scratch_bytes: int,
    wanted: Sequence[bool],
    *_: object,
    **__: object,
) -> int:
    wants = PerTensor(*wanted)
    return (1 + wants.hidden + wants.weight) * product_flops(hidden, weight)


def _gradients(
    ctx: Context,
    layer: Layer,
    target: Tensor | None,
    table: Tensor,
    upstream: Tensor | None = None,
    divisor: Tensor | None = None,
) -> PerTensor[Tensor | None]:
    """By making the logits again."""
    wanted, packed = list(wanted_by(ctx)), pack_columns(ctx.columns)
    if not any(wanted):
        return PerTensor(None, None, None)
    found = _expand(*layer, ctx.scratch_bytes, wanted, target, table, upstream, divisor, *packed)
    return from_results(found, wanted)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor | None,
        columns: Columns,
        scratch_bytes: int,
        watch: Columns | None,
    ) -> Tensor:
        packed = (*pack_columns(columns), *pack_watch(watch))
        table = _reduce(hidden, weight, bias, scratch_bytes, target, *packed)
        ctx.columns, ctx.scratch_bytes = columns, scratch_bytes
        ctx.save_for_backward(hidden, weight, bias, target, table)
        return table

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target, table = ctx.saved_tensors
        layer = Layer(hidden, weight, bias)
        upstream = upstream[: ctx.columns.fields]
        if autograd.needs_reference(upstream):
            return reference_gradients(ctx, layer, target, table[SHIFT], upstream)
        gradients = _gradients(ctx, layer, target, derivative_table(upstream, table))
        return *gradients, None, None, None, None


@operators.differentiable("linear_statistics", f"{LAYER}, Tensor? target, {COLUMNS}, {WATCH}")
def _hidden_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    target: Tensor | None,
    *packed: Argument,
) -> Tensor:
    layer, (own, watch) = Layer(hidden, weight, bias), split_watch(COLUMNS, packed)
    return statistics(OPERATORS, layer, target, unpack_columns(*own), scratch_bytes, watch)


def statistics(
    engine: Engine,
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    watch: Columns | None = None,
) -> Tensor:
    """The differentiable table, with the watch's under it. Backward computes the logits again."""
    if engine is REFERENCE:
        return _reference_table(layer, target, columns)
    if engine is COMPILER:
        packed = (*pack_columns(columns), *pack_watch(watch))
        return _hidden_statistics(*layer, scratch_bytes, target, *packed, revision=REVISION)
    if engine is DIRECT and not torch.is_grad_enabled():
        return kernels.reduce(layer, target, columns, scratch_bytes, watch)
    return _Statistics.apply(*layer, target, columns, scratch_bytes, watch)


def scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In place where nothing else can see `gradient`, which is as large as the weight."""
    traced = torch.compiler.is_dynamo_compiling() or not are_plain(gradient, scale)
    # A dimension on `scale` stops PyTorch from rounding it to the gradient's dtype first.
    if traced or internals.graph_is_retained():
        return (gradient * scale[None]).to(dtype)
    if not scale.is_cpu:
        return gradient.mul_(scale[None]).to(dtype)
    return (gradient if scale.item() == 1 else gradient.mul_(scale.item())).to(dtype)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reject_logit: Tensor | None,
        task: Task,
        scratch_bytes: int,
        early: PerTensor[bool],
        engine: Engine,
        watch: Columns | None,
    ) -> tuple[Tensor, Tensor]:
        layer = Layer(hidden, weight, bias)
        if engine is DIRECT:
            out = kernels.forward(layer, task, scratch_bytes, early, watch)
        else:
            results = _forward(
                *layer, scratch_bytes, list(early), *pack_task(task), *pack_watch(watch)
            )
            loss, table, divisor, factor, watched, *made = results
            out = LayerForward(loss, table, divisor, factor, watched, from_results(made, early))
        ctx.scratch_bytes, ctx.is_early = scratch_bytes, any(early)
        autograd.save(
            ctx,
            task,
            **{f"layer_{name}": x for name, x in layer._asdict().items()},
            **{f"early_{name}": x for name, x in out.early._asdict().items()},
            table=out.table,
            divisor=out.divisor,
            factor=out.factor,
        )
        ctx.mark_non_differentiable(out.watched)
        return out.loss, out.watched

    @staticmethod
    def backward(ctx: Context, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        task, saved = autograd.load(ctx)
        layer = Layer(*(saved[f"layer_{name}"] for name in Layer._fields))
        if autograd.needs_reference(upstream):

            def definition(x: Tensor, w: Tensor, b: Tensor | None, reject: Tensor | None) -> Tensor:
                sums = _reference_table(Layer(x, w, b), task.target, task.columns)
                return autograd.reference_loss(sums, task, reject, w.shape[0])

            inputs = (*layer, task.reject_logit)
            return autograd.reference_gradients(definition, inputs, ctx.needs_input_grad, upstream)

        table, divisor = saved["table"], saved["divisor"]
        if ctx.is_early:
            scale, dtype = upstream * saved["factor"], layer.hidden.dtype
            made = [saved[f"early_{name}"] for name in Layer._fields]
            gradients: PerTensor[Tensor | None] = PerTensor(
                *(g if g is None else scaled(g, scale, dtype) for g in made)
            )
        else:
            gradients = _gradients(ctx, layer, task.target, table, upstream, divisor)
        d_reject = None
        _, _, _, wants_reject, *_ = ctx.needs_input_grad
        if wants_reject:
            d_reject = autograd.reject_gradient(task, table, upstream, divisor)
        return *gradients, d_reject, None, None, None, None, None


@operators.differentiable("differentiable_linear_loss", f"{LAYER}, {TASK}, {WATCH}")
def _hidden_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scratch_bytes: int, *packed: Argument
) -> Tensor:
    """With a watch, the loss and its table come end to end: such an operator has one result."""
    own, watch = split_watch(TASK, packed)
    task = autograd.without_derivatives(unpack_task(*own))
    value, watched = loss(OPERATORS, Layer(hidden, weight, bias), task, scratch_bytes, watch)
    return value if watched is None else torch.cat([value.flatten(), watched.flatten()])


def loss(
    engine: Engine, layer: Layer, task: Task, scratch_bytes: int, watch: Columns | None = None
) -> tuple[Tensor, Tensor | None]:
    """The loss, with Φ inside the chunk loop, and the table of any watch."""
    is_reduced = task.objective.reduction != "none"
    if engine is COMPILER:
        packed = (*pack_task(task), *pack_watch(watch))
        both = _hidden_loss(*layer, scratch_bytes, *packed, revision=REVISION)
        if watch is None:
            return both, None
        rows = layer.hidden.shape[0]
        value, watched = both.split([1 if is_reduced else rows, watch.fields * rows])
        return (value[0] if is_reduced else value).clone(), watched.detach().view(
            watch.fields, rows
        )
    eligible = torch.is_grad_enabled() and is_reduced
    early = PerTensor(*(eligible and x is not None and x.requires_grad for x in layer))
    value, watched = _Loss.apply(
        *layer, task.reject_logit, task, scratch_bytes, early, engine, watch
    )
    return value, None if watch is None else watched
