"""The chunk loop as autograd Functions and operators: `statistics` and `loss` of a linear layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _linear_kernels, _operators, reference
from . import _torch_internals as internals
from ._arguments import check_floats
from ._backends import DIRECT, OPERATOR, are_plain
from ._chunks import Gradients, Layer
from ._fused import derivative_table
from ._objective import SHIFT, TAIL, Columns, Objective
from ._operators import COLUMNS, OBJECTIVE, REVISION, dense
from ._rows import Rows, without_ignored

_LAYER = "Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor? target, SymInt scratch_bytes"


def reference_logits(layer: Layer, target: Tensor | None, ignore_index: int) -> Tensor:
    hidden = layer.hidden
    if target is not None:
        hidden = without_ignored(hidden, target, ignore_index)
    return torch.nn.functional.linear(hidden, layer.weight, layer.bias)


def _reference_table(
    layer: Layer, target: Tensor | None, columns: Columns, shift: Tensor | None = None
) -> Tensor:
    logits = reference_logits(layer, target, columns.ignore_index)
    return reference.reduce(logits, target, columns, shift)


def _checked_target(layer: Layer, target: Tensor | None, columns: Columns) -> Any:
    hidden, weight, bias = layer
    check_floats("hidden", hidden)
    if hidden.dim() != 2 or weight.dim() != 2 or columns.dim != 1 or columns.tail > 1:
        raise ValueError("hidden and linear_weight must be matrices, with dim 1 and tail 0 or 1")
    _operators.check_columns((len(hidden), len(weight)), columns)
    dense("bias", bias, hidden, (len(weight),), dtype=hidden.dtype)
    return dense("target", target, hidden, (len(hidden),), dtype=torch.int64)


def _as_results(like: Tensor, gradients: Gradients) -> list[Tensor]:
    """An operator returns an empty tensor for a gradient that is not wanted."""
    return [like.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _fake_gradients(layer: Layer, wanted: Sequence[bool], dtype: torch.dtype) -> list[Tensor]:
    gradients = [
        x.new_empty(x.shape, dtype=dtype) if want and x is not None else None
        for x, want in zip(layer, wanted, strict=True)
    ]
    return _as_results(layer.hidden, gradients)


def _checked_expand(*args: Any) -> tuple[Tensor, ...]:
    layer, columns = Layer(*args[:3]), Columns(*args[9:])
    target, scratch_bytes, table, upstream, divisor, wanted = args[3:9]
    hidden, rows = layer.hidden, len(layer.hidden)
    gradients = _linear_kernels.expand(
        layer,
        _checked_target(layer, target, columns),
        columns,
        scratch_bytes,
        dense("table", table, hidden, (TAIL + columns.tail, rows), (TAIL + 1, rows)),
        1.0 if upstream is None else dense("upstream", upstream, hidden, (), (rows,)),
        1.0 if divisor is None else dense("divisor", divisor, hidden, ()),
        wanted,
    )
    return tuple(_as_results(hidden, gradients))


_expand_operator = _operators.define(
    "linear_expand",
    f"{_LAYER}, Tensor table, Tensor? upstream, Tensor? divisor, bool[3] wanted, {COLUMNS}",
    "(Tensor, Tensor, Tensor)",
    _checked_expand,
    lambda *args: tuple(_fake_gradients(Layer(*args[:3]), args[8], args[0].dtype)),
)


def _expand(ctx: Any, layer: Layer, target: Tensor | None, *derivatives: Any) -> Gradients:
    wanted = list(ctx.needs_input_grad[:3])
    if not any(wanted):
        return [None] * 3
    found = _expand_operator(*layer, target, ctx.scratch_bytes, *derivatives, wanted, *ctx.columns)
    return [gradient if want else None for gradient, want in zip(found, wanted, strict=True)]


class _Statistics(torch.autograd.Function):
    """Takes the table, already made, and records how."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Any) -> Tensor:
        target, ctx.scratch_bytes, ctx.columns, table = call
        ctx.save_for_backward(hidden, weight, bias, target, table)
        return table

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, target, table = ctx.saved_tensors
        layer = Layer(*tensors)
        if not _autograd.needs_reference(upstream):
            return *_expand(ctx, layer, target, derivative_table(upstream, table), None, None), None

        def definition(*inputs: Any) -> Tensor:
            return _reference_table(Layer(*inputs), target, ctx.columns, table[SHIFT].detach())

        wanted = ctx.needs_input_grad[:3]
        return *_autograd.reference_gradients(definition, layer, wanted, upstream), None


def _checked_reduce(*args: Any) -> Tensor:
    layer, columns = Layer(*args[:3]), Columns(*args[5:])
    return _linear_kernels.reduce(layer, _checked_target(layer, args[3], columns), columns, args[4])


_reduce_operator = _operators.define(
    "linear_reduce",
    f"{_LAYER}, {COLUMNS}",
    "Tensor",
    _checked_reduce,
    lambda *args: _linear_kernels.new_table(Layer(*args[:3]), Columns(*args[5:]).tail),
    lambda run, *args: _Statistics.apply(*args[:3], (*args[3:5], Columns(*args[5:]), run(*args))),
)


def statistics(
    route: int, layer: Layer, target: Tensor | None, columns: Columns, scratch_bytes: int
) -> Tensor:
    """The differentiable table of row statistics. Backward computes the logits again."""
    if route not in (DIRECT, OPERATOR):
        return _reference_table(layer, target, columns)
    return _reduce_operator(*layer, target, scratch_bytes, *columns, revision=REVISION)


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In place where nothing else can see `gradient`, which is as large as the weight."""
    # A dimension on `scale` stops PyTorch from rounding it to the gradient's dtype first.
    if not are_plain(gradient, scale) or internals.graph_is_retained():
        return (gradient * scale[None]).to(dtype)
    if not scale.is_cpu:
        return gradient.mul_(scale[None]).to(dtype)
    return (gradient if scale.item() == 1 else gradient.mul_(scale.item())).to(dtype)


class _Loss(torch.autograd.Function):
    """Takes the outputs of `_linear_kernels.forward`, already run, and records how."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reject_logit: Tensor | None,
        call: Any,
    ) -> Tensor:
        target, ctx.columns, objective, ctx.scratch_bytes, outputs = call
        loss, table, divisor, factor, early = outputs
        ctx.save_for_backward(
            *(hidden, weight, bias, reject_logit, target, table, divisor, factor),
            *early,
            *_autograd.keep_objective(ctx, objective),
        )
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        layer, early = Layer(*saved[:3]), saved[8:11]
        reject_logit, target, table, divisor, factor = saved[3:8]
        columns, wanted = ctx.columns, ctx.needs_input_grad[:4]
        if _autograd.needs_reference(upstream):
            objective = _autograd.restored(ctx.objective, saved[11:])
            classes = layer.weight.shape[0] - columns.tail

            def definition(*inputs: Any) -> Tensor:
                sums = _reference_table(Layer(*inputs[:3]), target, columns)
                rows = Rows.of(target, objective)
                return reference.loss(sums, rows, inputs[3], classes)

            inputs = (*layer, reject_logit)
            return *_autograd.reference_gradients(definition, inputs, wanted, upstream), None

        if all(made is not None for made, want in zip(early, wanted, strict=False) if want):
            scale, dtype = upstream * factor, layer.hidden.dtype
            gradients = [
                _scaled(made, scale, dtype) if want else None
                for made, want in zip(early, wanted, strict=False)
            ]
        else:
            gradients = _expand(ctx, layer, target, table, upstream, divisor)
        d_reject = None
        if wanted[3]:
            d_reject = _autograd.reject_gradient(
                table[TAIL], upstream, divisor, target, columns.ignore_index
            )
        return *gradients, d_reject, None


# The loss operator's arguments: the layer, target, scratch_bytes, reject_logit, early,
# then Columns and Objective.


def _checked_forward(*args: Any) -> tuple[Tensor, ...]:
    layer, (target, scratch_bytes, reject_logit, early) = Layer(*args[:3]), args[3:7]
    columns, objective = _operators.gather(args[7:])
    target = _checked_target(layer, target, columns)
    reject_logit = dense("reject_logit", reject_logit, layer.hidden, tuple(target.shape))
    objective = _operators.checked_objective(
        objective, layer.hidden, target, reject_logit, len(layer.weight), columns
    )
    if any(early) and objective.reduction == "none":
        raise ValueError("gradients cannot be made in forward for reduction='none'")
    *outputs, gradients = _linear_kernels.forward(
        layer, target, reject_logit, columns, objective, scratch_bytes, early
    )
    return *outputs, *_as_results(layer.hidden, gradients)


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    layer, objective = Layer(*args[:3]), _operators.gather(args[7:])[1]
    table = _linear_kernels.new_table(layer, 1)
    loss = table.new_empty(table.shape[1:] if objective.reduction == "none" else ())
    early = _fake_gradients(layer, args[6], _linear_kernels.early_dtype(layer))
    return loss, table, table.new_empty(()), table.new_empty(()), *early


def _recorded_forward(run: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
    target, scratch_bytes, reject_logit, early = args[3:7]
    columns, objective = _operators.gather(args[7:])
    _autograd.refuse_objective_gradients(objective)
    results = run(*args)
    made = [gradient if want else None for gradient, want in zip(results[4:], early, strict=True)]
    call = (target, columns, objective, scratch_bytes, (*results[:4], made))
    return _Loss.apply(*args[:3], reject_logit, call), *results[1:]


_loss_operator = _operators.define(
    "linear_loss",
    f"{_LAYER}, Tensor? reject_logit, bool[3] early, {COLUMNS}, {OBJECTIVE}",
    "(Tensor loss, Tensor table, Tensor divisor, Tensor factor, Tensor, Tensor, Tensor)",
    _checked_forward,
    _fake_forward,
    _recorded_forward,
)


def loss(
    route: int,
    layer: Layer,
    target: Tensor,
    reject_logit: Tensor | None,
    columns: Columns,
    objective: Objective,
    scratch_bytes: int,
) -> Tensor:
    """The loss, with Φ inside the chunk loop."""
    eligible = torch.is_grad_enabled() and objective.reduction != "none"
    early = [eligible and x is not None and x.requires_grad for x in layer]
    if route == OPERATOR:
        args = (*layer, target, scratch_bytes, reject_logit, early, *columns)
        return _loss_operator(
            *args, *_operators.spread(objective, layer.hidden), revision=REVISION
        )[0]
    with torch.no_grad():
        outputs = _linear_kernels.forward(
            layer, target, reject_logit, columns, objective, scratch_bytes, early
        )
    call = (target, columns, objective, scratch_bytes, outputs)
    return _Loss.apply(*layer, reject_logit, call)
