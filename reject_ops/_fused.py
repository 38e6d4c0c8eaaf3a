"""The kernels on logits, as autograd Functions and operators: `statistics` and `loss`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _native, _one_read, _operators, _outputs, reference
from ._backends import DIRECT, OPERATOR, are_plain
from ._native import Call
from ._objective import SHIFT, TAIL, Columns
from ._operators import COLUMNS, OBJECTIVE, REVISION, checked_rows, dense
from ._rows import Rows
from ._torch_internals import bare_apply


def _checked_expand(
    logits: Tensor,
    target: Tensor | None,
    table: Tensor,
    upstream: Tensor | None,
    divisor: Tensor | None,
    *args: Any,
) -> Tensor:
    columns = Columns(*args)
    target, rows = checked_rows(logits, target, columns), columns.row_shape(logits)
    table = dense(
        "table", table, logits, (TAIL + columns.tail, *rows), (TAIL + 1 + columns.tail, *rows)
    )
    return _native.expand(
        logits,
        target,
        columns,
        table,
        1.0 if upstream is None else dense("upstream", upstream, logits, (), rows),
        1.0 if divisor is None else dense("divisor", divisor, logits, ()),
        _outputs.new_gradients(logits),
    )[0]


_expand_operator = _operators.define(
    "expand",
    f"Tensor logits, Tensor? target, Tensor table, Tensor? upstream, Tensor? divisor, {COLUMNS}",
    "Tensor",
    _checked_expand,
    lambda logits, *_: _outputs.new_gradient(logits),
)


def derivative_table(upstream: Tensor, table: Tensor) -> Tensor:
    """What expand reads: the gradient of a table of statistics, under its shift."""
    return torch.cat([table[SHIFT : SHIFT + 1], upstream[SHIFT + 1 :]])


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor | None,
        columns: Columns,
        run: Callable[..., Tensor],
    ) -> Tensor:
        table = run(logits, target, columns)
        ctx.columns = columns
        ctx.save_for_backward(logits, target, table)
        return table

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, table = ctx.saved_tensors
        if _autograd.needs_reference(upstream):
            (gradient,) = _autograd.reference_gradients(
                lambda u: reference.reduce(u, target, ctx.columns, table[SHIFT].detach()),
                [logits],
                [True],
                upstream,
            )
        else:
            derivatives = derivative_table(upstream, table)
            gradient = _expand_operator(logits, target, derivatives, None, None, *ctx.columns)
        return gradient, None, None, None


_reduce_operator = _operators.define(
    "reduce",
    f"Tensor logits, Tensor? target, {COLUMNS}",
    "Tensor",
    lambda u, y, *args: _native.reduce(u, checked_rows(u, y, Columns(*args)), Columns(*args)),
    lambda u, _, *args: _outputs.new_table(u, Columns(*args)),
    lambda run, u, y, *args: _Statistics.apply(u, y, Columns(*args), lambda *_: run(u, y, *args)),
)


def statistics(route: int, logits: Tensor, target: Tensor | None, columns: Columns) -> Tensor:
    """The differentiable table of row statistics."""
    if route == DIRECT:
        if logits.requires_grad and torch.is_grad_enabled():
            return _Statistics.apply(logits, target, columns, _native.reduce)
        return _native.reduce(logits, target, columns)
    if route == OPERATOR:
        return _reduce_operator(logits, target, *columns, revision=REVISION)
    return reference.reduce(logits, target, columns)


def _compact(upstream: Tensor) -> Tensor:
    """Contiguous; or one number, if all rows share it, as they do after `.sum()`."""
    if not upstream.dim():
        return upstream
    shared = upstream.numel() and not any(upstream.stride())
    return upstream.as_strided((), ()) if shared else upstream.contiguous()


class _Loss(torch.autograd.Function):
    """Takes the outputs of the forward kernel, already run, and records how they were made."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, reject_logit: Tensor | None, made: Any) -> Tensor:
        (_, target, _, ctx.columns, objective), ((loss, table, divisor), ctx.early) = made
        extras = _autograd.keep_objective(ctx, objective)
        ctx.save_for_backward(logits, reject_logit, target, table, divisor, *extras)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, reject_logit, target, table, divisor, *extras = ctx.saved_tensors
        columns, wanted = ctx.columns, ctx.needs_input_grad
        early, ctx.early = ctx.early, None  # or autograd would copy a gradient held here too
        if _autograd.needs_reference(upstream):
            objective = _autograd.restored(ctx.objective, extras)
            classes = logits.shape[columns.dim] - columns.tail

            def definition(u: Tensor, reject: Tensor | None) -> Tensor:
                sums = reference.reduce(u, target, columns)
                return reference.loss(sums, Rows.of(target, objective), reject, classes)

            inputs = (logits, reject_logit)
            return *_autograd.reference_gradients(definition, inputs, wanted[:2], upstream), None

        direct = wanted[0] and are_plain(upstream, logits, target)
        if direct:
            upstream = _compact(upstream)
            if _one_read.applies(logits) and _one_read.expectation.came(upstream, early):
                return *early.gradients, None
        if table is None:
            objective = _autograd.restored(ctx.objective, extras)
            _, table, divisor = _by_operator((logits, target, reject_logit, columns, objective))
        # Saved-tensor hooks may hand back any layout.
        if direct and table.is_contiguous() and target.is_contiguous():
            reject = reject_logit if wanted[1] else None
            out = early.gradients if early else _outputs.new_gradients(logits, reject)
            return *_native.expand(logits, target, columns, table, upstream, divisor, out), None

        d_logits = d_reject = None
        if wanted[0]:
            d_logits = _expand_operator(logits, target, table, upstream, divisor, *columns)
        if wanted[1]:
            d_reject = _autograd.reject_gradient(
                table[TAIL], upstream, divisor, target, columns.ignore_index
            )
        return d_logits, d_reject, None


_record_loss = bare_apply(_Loss)


def _checked_forward(
    logits: Tensor, target: Tensor, reject_logit: Tensor | None, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    columns, objective = _operators.gather(args)
    target = checked_rows(logits, target, columns)
    reject_logit = dense("reject_logit", reject_logit, logits, tuple(target.shape))
    objective = _operators.checked_objective(
        objective, logits, target, reject_logit, logits.shape[columns.dim], columns
    )
    return _native.forward((logits, target, reject_logit, columns, objective))


def _recorded_forward(
    run: Callable[..., Any], logits: Tensor, target: Tensor, reject_logit: Tensor | None, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    columns, objective = _operators.gather(args)
    _autograd.refuse_objective_gradients(objective)
    outputs = run(logits, target, reject_logit, *args)
    call = (logits, target, reject_logit, columns, objective)
    return _Loss.apply(logits, reject_logit, (call, (outputs, None))), *outputs[1:]


_loss_operator = _operators.define(
    "loss",
    f"Tensor logits, Tensor target, Tensor? reject_logit, {COLUMNS}, {OBJECTIVE}",
    "(Tensor loss, Tensor table, Tensor divisor)",
    _checked_forward,
    lambda u, y, _, *args: _outputs.new_loss(u, y, _operators.gather(args)[1].reduction),
    _recorded_forward,
)


def _by_operator(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, columns, objective = call
    return _loss_operator(
        *tensors, *columns, *_operators.spread(objective, call[0]), revision=REVISION
    )


def loss(route: int, call: Call) -> Tensor:
    """The loss for a built-in Φ, all in the kernels."""
    if route == OPERATOR:
        return _by_operator(call)[0]
    logits, _, reject_logit, _, _ = call
    one_read = _one_read.applies(logits)
    if torch.is_grad_enabled():
        if logits.requires_grad and one_read:
            return _record_loss(logits, reject_logit, (call, _one_read.expectation.forward(call)))
        if logits.requires_grad or (reject_logit is not None and reject_logit.requires_grad):
            return _record_loss(logits, reject_logit, (call, (_native.forward(call), None)))
    return _native.one_read(call) if one_read else _native.forward(call)[0]
