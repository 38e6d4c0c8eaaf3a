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
from .operators import REVISION
from .packing import COLUMNS, TASK, Argument, pack_columns, pack_task, unpack_columns, unpack_task
from .routes import COMPILER, DIRECT, OPERATORS, REFERENCE, Engine

_LAYER = "Tensor hidden, Tensor linear_weight, Tensor? bias, SymInt scratch_bytes"


def _reference_table(
    layer: Layer, target: Tensor | None, columns: Columns, shift: Tensor | None = None
) -> Tensor:
    logits = torch.nn.functional.linear(*layer.counted(target, columns.ignore_index))
    return reference.reduce(logits, target, columns, shift)


def _check(layer: Layer, columns: Columns) -> None:
    hidden, weight, bias = layer
    if hidden.dim() != 2 or weight.dim() != 2 or columns.dim != 1 or columns.tail > 1:
        raise ValueError("hidden and linear_weight must be matrices, with dim 1 and tail 0 or 1")
    packing.check_columns(hidden, (len(hidden), len(weight)), columns)
    packing.checked("bias", bias, hidden, (len(weight),), dtype=hidden.dtype)


def _checked_target(layer: Layer, target: packing.Optional, columns: Columns) -> packing.Optional:
    _check(layer, columns)
    return packing.checked("target", target, layer.hidden, (len(layer.hidden),), dtype=torch.int64)


def _as_results(like: Tensor, gradients: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator returns an empty tensor for a gradient that is not wanted."""
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _from_results(results: Sequence[Tensor], wanted: Sequence[bool]) -> PerTensor[Tensor | None]:
    return PerTensor._make(x if want else None for x, want in zip(results, wanted, strict=True))


def _fake_gradients(layer: Layer, wanted: Sequence[bool], dtype: torch.dtype) -> tuple[Tensor, ...]:
    gradients = [
        x.new_empty(x.shape, dtype=dtype) if want and x is not None else None
        for x, want in zip(layer, wanted, strict=True)
    ]
    return _as_results(layer.hidden, gradients)


@operators.kernel(
    "linear_reduce",
    f"({_LAYER}, Tensor? target, {COLUMNS}) -> Tensor",
    lambda hidden, weight, bias, _scratch, _target, *packed: kernels.new_table(
        Layer(hidden, weight, bias), unpack_columns(*packed).fields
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
    layer, columns = Layer(hidden, weight, bias), unpack_columns(*packed)
    return kernels.reduce(layer, _checked_target(layer, target, columns), columns, scratch_bytes)


def _fake_forward(layer: Layer, early: Sequence[bool], task: Task) -> tuple[Tensor, ...]:
    table = kernels.new_table(layer, TAIL + 1)
    loss = table.new_empty(task.target.shape if task.objective.reduction == "none" else ())
    gradients = _fake_gradients(layer, early, kernels.early_dtype(layer))
    return loss, table, table.new_empty(()), table.new_empty(()), *gradients


@operators.kernel(
    "linear_loss",
    f"({_LAYER}, bool[3] early, {TASK})"
    " -> (Tensor loss, Tensor table, Tensor divisor, Tensor factor, Tensor, Tensor, Tensor)",
    lambda hidden, weight, bias, _scratch, early, *packed: _fake_forward(
        Layer(hidden, weight, bias), early, unpack_task(*packed)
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
    layer, task = Layer(hidden, weight, bias), unpack_task(*packed)
    target = _checked_target(layer, task.target, task.columns)
    task = packing.checked_task(task, hidden, target, len(weight))
    if any(early) and task.objective.reduction == "none":
        raise ValueError("gradients cannot be made in forward for reduction='none'")
    out = kernels.forward(layer, task, scratch_bytes, PerTensor(*early))
    return out.loss, out.table, out.divisor, out.factor, *_as_results(hidden, out.early)


@operators.kernel(
    "linear_expand",
    f"({_LAYER}, bool[3] wanted, Tensor? target, Tensor table, Tensor? upstream, Tensor? divisor, "
    f"{COLUMNS}) -> (Tensor, Tensor, Tensor)",
    lambda hidden, weight, bias, _scratch, wanted, *_: _fake_gradients(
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
        _checked_target(layer, target, columns),
        columns,
        scratch_bytes,
        packing.checked("table", table, hidden, (columns.fields, rows), (TAIL + 1, rows)),
        packing.checked_numbers("upstream", upstream, hidden, (rows,)),
        packing.checked_numbers("divisor", divisor, hidden),
        PerTensor(*wanted),
    )
    return _as_results(hidden, gradients)


@register_flop_formula(torch.ops.reject_ops.linear_reduce)
def _product_flops(hidden: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * hidden[0] * weight[0] * weight[1]


@register_flop_formula([torch.ops.reject_ops.linear_loss, torch.ops.reject_ops.linear_expand])
def _gradient_flops(
    hidden: torch.Size,
    weight: torch.Size,
    _bias: object,
    _scratch_bytes: int,
    wanted: Sequence[bool],
    *_: object,
    **__: object,
) -> int:
    wants = PerTensor(*wanted)
    return (1 + wants.hidden + wants.weight) * _product_flops(hidden, weight)


def _wanted(ctx: Context) -> PerTensor[bool]:
    hidden, weight, bias, *_ = ctx.needs_input_grad
    return PerTensor(hidden, weight, bias)


def _gradients(
    ctx: Context,
    layer: Layer,
    target: Tensor | None,
    table: Tensor,
    upstream: Tensor | None = None,
    divisor: Tensor | None = None,
) -> PerTensor[Tensor | None]:
    """By making the logits again."""
    wanted, packed = list(_wanted(ctx)), pack_columns(ctx.columns)
    if not any(wanted):
        return PerTensor(None, None, None)
    found = _expand(*layer, ctx.scratch_bytes, wanted, target, table, upstream, divisor, *packed)
    return _from_results(found, wanted)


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
    ) -> Tensor:
        table = _reduce(hidden, weight, bias, scratch_bytes, target, *pack_columns(columns))
        ctx.columns, ctx.scratch_bytes = columns, scratch_bytes
        ctx.save_for_backward(hidden, weight, bias, target, table)
        return table

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target, table = ctx.saved_tensors
        layer = Layer(hidden, weight, bias)
        if not autograd.needs_reference(upstream):
            gradients = _gradients(ctx, layer, target, derivative_table(upstream, table))
            return *gradients, None, None, None

        def definition(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
            return _reference_table(Layer(x, w, b), target, ctx.columns, table[SHIFT].detach())

        return autograd.reference_gradients(definition, layer, ctx.needs_input_grad, upstream)


@operators.differentiable("linear_statistics", f"{_LAYER}, Tensor? target, {COLUMNS}")
def _hidden_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    target: Tensor | None,
    *packed: Argument,
) -> Tensor:
    layer = Layer(hidden, weight, bias)
    return statistics(OPERATORS, layer, target, unpack_columns(*packed), scratch_bytes)


def statistics(
    engine: Engine, layer: Layer, target: Tensor | None, columns: Columns, scratch_bytes: int
) -> Tensor:
    """The differentiable table of row statistics. Backward computes the logits again."""
    if engine is REFERENCE:
        return _reference_table(layer, target, columns)
    if engine is COMPILER:
        packed = pack_columns(columns)
        return _hidden_statistics(*layer, scratch_bytes, target, *packed, revision=REVISION)
    if engine is DIRECT and not torch.is_grad_enabled():
        return kernels.reduce(layer, target, columns, scratch_bytes)
    return _Statistics.apply(*layer, target, columns, scratch_bytes)


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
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
    ) -> Tensor:
        layer = Layer(hidden, weight, bias)
        if engine is DIRECT:
            out = kernels.forward(layer, task, scratch_bytes, early)
        else:
            results = _forward(*layer, scratch_bytes, list(early), *pack_task(task))
            loss, table, divisor, factor, *made = results
            out = LayerForward(loss, table, divisor, factor, _from_results(made, early))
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
        return out.loss

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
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
                *(g if g is None else _scaled(g, scale, dtype) for g in made)
            )
        else:
            gradients = _gradients(ctx, layer, task.target, table, upstream, divisor)
        d_reject = None
        _, _, _, wants_reject, *_ = ctx.needs_input_grad
        if wants_reject:
            d_reject = autograd.reject_gradient(task, table, upstream, divisor)
        return *gradients, d_reject, None, None, None, None


@operators.differentiable("differentiable_linear_loss", f"{_LAYER}, {TASK}")
def _hidden_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scratch_bytes: int, *packed: Argument
) -> Tensor:
    task = autograd.without_derivatives(unpack_task(*packed))
    return loss(OPERATORS, Layer(hidden, weight, bias), task, scratch_bytes)


def loss(engine: Engine, layer: Layer, task: Task, scratch_bytes: int) -> Tensor:
    """The loss, with Φ inside the chunk loop."""
    if engine is COMPILER:
        return _hidden_loss(*layer, scratch_bytes, *pack_task(task), revision=REVISION)
    eligible = torch.is_grad_enabled() and task.objective.reduction != "none"
    early = PerTensor(*(eligible and x is not None and x.requires_grad for x in layer))
    return _Loss.apply(*layer, task.reject_logit, task, scratch_bytes, early, engine)
