"""The kernels on logits, as operators and autograd Functions: `statistics` and `loss`."""

import enum

import torch
from torch import Tensor

from .._core import reference
from .._core.dtypes import in_compute_type
from .._core.table import SHIFT, TAIL, Columns, derivative_table, row_shape
from .._core.torch_internals import bare_apply
from .._kernels import native, outputs, picked
from .._kernels.native import Task
from .._kernels.outputs import Forward
from . import autograd, in_place, one_read, operators, packing
from .autograd import Context
from .operators import REVISION
from .packing import COLUMNS, TASK, pack_columns, pack_task, unpack_columns, unpack_task
from .routes import COMPILER, DIRECT, OPERATORS, REFERENCE, Engine


class _Writing(enum.Enum):
    """How the logits' gradient gets written."""

    FRESH = enum.auto()  # by expand, into new memory
    IN_PLACE = enum.auto()  # by expand, over the logits
    POINTWISE = enum.auto()  # by a compiler, which lets only its own code overwrite a dead input
    SCALED = enum.auto()  # in forward, for a compiler to scale: that spares backward's operator


_FRESH, _IN_PLACE, _POINTWISE, _SCALED = _Writing
_MOST_SCALED = 1 << 18  # logits; beyond this, scaling them takes longer than an operator's dispatch


@operators.kernel(
    "reduce",
    f"(Tensor logits, Tensor? target, {COLUMNS}) -> Tensor",
    lambda logits, _, *packed: outputs.new_table(logits, unpack_columns(*packed)),
)
def _reduce(logits: Tensor, target: Tensor | None, *packed: packing.Argument) -> Tensor:
    columns = unpack_columns(*packed)
    return picked.reduce(logits, packing.checked_target(logits, target, columns), columns)


def _checked(logits: Tensor, packed: packing.Packed) -> Task:
    task = unpack_task(*packed)
    target = packing.checked_target(logits, task.target, task.columns)
    return packing.checked_task(task, logits, target, logits.shape[task.columns.dim])


def _fake_forward(logits: Tensor, *packed: packing.Argument) -> tuple[Tensor, ...]:
    task = unpack_task(*packed)
    return tuple(outputs.new_forward(logits, task.target, task.objective.reduction))


@operators.kernel(
    "loss", f"(Tensor logits, {TASK}) -> (Tensor loss, Tensor table, Tensor divisor)", _fake_forward
)
def _forward(logits: Tensor, *packed: packing.Argument) -> Forward:
    return native.forward(logits, _checked(logits, packed))


def _fake_one_read(logits: Tensor, *packed: packing.Argument) -> list[Tensor]:
    task = unpack_task(*packed)
    loss = outputs.new_losses(logits, task.target, task.objective.reduction)
    d_reject = [] if task.reject_logit is None else [loss.new_empty(task.target.shape)]
    return [loss, outputs.new_gradient(logits), *d_reject]


@operators.kernel("loss_and_gradients", f"(Tensor logits, {TASK}) -> Tensor[]", _fake_one_read)
def _one_read(logits: Tensor, *packed: packing.Argument) -> list[Tensor]:
    """For an upstream gradient of 1, on the CPU."""
    task = _checked(logits, packed)
    out = outputs.new_gradients(logits, task.reject_logit)
    results = [native.one_read(logits, task, out), out.logits]
    return results if out.reject_logit is None else [*results, out.reject_logit]


@operators.kernel(
    "expand",
    f"(Tensor logits, Tensor? target, Tensor table, Tensor? upstream, Tensor? divisor, {COLUMNS})"
    " -> Tensor",
    lambda logits, *_: outputs.new_gradient(logits),
)
def _expand(
    logits: Tensor,
    target: Tensor | None,
    table: Tensor,
    upstream: Tensor | None,
    divisor: Tensor | None,
    *packed: packing.Argument,
) -> Tensor:
    columns = unpack_columns(*packed)
    target, rows = packing.checked_target(logits, target, columns), row_shape(logits, columns.dim)
    return picked.expand(
        logits,
        target,
        columns,
        packing.checked(
            "table", table, logits, (columns.fields, *rows), (max(columns.fields, TAIL + 1), *rows)
        ),
        packing.checked_numbers("upstream", upstream, logits, rows),
        packing.checked_numbers("divisor", divisor, logits),
        outputs.new_gradients(logits).logits,
    )


def _dense(tensor: Tensor | None) -> Tensor | None:
    """Saved-tensor hooks may hand back any layout."""
    return None if tensor is None else tensor.contiguous()


def _traced_gradient(
    ctx: Context,
    logits: Tensor,
    target: Tensor | None,
    table: Tensor,
    upstream: Tensor | None = None,
    divisor: Tensor | None = None,
) -> Tensor:
    if ctx.writing is not _POINTWISE or ctx.columns.picked is not None:
        return _expand(logits, target, table, upstream, divisor, *pack_columns(ctx.columns))
    scale = 1.0 if upstream is None or divisor is None else upstream / divisor
    return reference.expand(logits, target, ctx.columns, table, scale)


def _writing(engine: Engine, logits: Tensor, inplace: bool) -> _Writing:
    return _IN_PLACE if inplace and engine is DIRECT and in_place.is_possible(logits) else _FRESH


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        logits: Tensor,
        target: Tensor | None,
        columns: Columns,
        engine: Engine,
        writing: _Writing,
    ) -> Tensor:
        if engine is DIRECT:
            table = picked.reduce(logits, target, columns)
        else:
            table = _reduce(logits, target, *pack_columns(columns))
        ctx.columns, ctx.writing = columns, writing
        ctx.save_for_backward(logits, target, table)
        return table

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, table = ctx.saved_tensors
        if autograd.needs_reference(upstream):
            return autograd.reference_gradients(
                lambda u: reference.reduce(u, target, ctx.columns, table[SHIFT].detach()),
                [logits],
                ctx.needs_input_grad,
                upstream,
            )
        table = derivative_table(upstream, table).contiguous()
        if autograd.is_direct(table, logits, target):
            out = outputs.new_gradients(
                logits, None, ctx.writing is _IN_PLACE and in_place.claim(logits)
            )
            gradient = picked.expand(
                logits, _dense(target), ctx.columns, table, 1.0, 1.0, out.logits
            )
        else:
            gradient = _traced_gradient(ctx, logits, target, table)
        return gradient, None, None, None, None


@operators.differentiable("statistics", f"Tensor logits, Tensor? target, bool inplace, {COLUMNS}")
def _hidden_statistics(
    logits: Tensor, target: Tensor | None, inplace: bool, *packed: packing.Argument
) -> Tensor:
    writing = _POINTWISE if inplace else _FRESH
    return _Statistics.apply(logits, target, unpack_columns(*packed), OPERATORS, writing)


def statistics(
    engine: Engine, logits: Tensor, target: Tensor | None, columns: Columns, inplace: bool = False
) -> Tensor:
    """The differentiable table of row statistics."""
    if engine is REFERENCE:
        return reference.reduce(logits, target, columns)
    if engine is COMPILER:
        packed = pack_columns(columns)
        return _hidden_statistics(logits, target, inplace, *packed, revision=REVISION)
    if engine is DIRECT and not (logits.requires_grad and torch.is_grad_enabled()):
        return picked.reduce(logits, target, columns)
    return _Statistics.apply(logits, target, columns, engine, _writing(engine, logits, inplace))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        logits: Tensor,
        reject_logit: Tensor | None,
        task: Task,
        engine: Engine,
        writing: _Writing,
    ) -> Tensor:
        ctx.writing, ctx.guess = writing, None
        if writing is _SCALED:
            loss, d_logits, *rest = _one_read(logits, *pack_task(task))
            autograd.save(ctx, task, logits=logits, d_logits=d_logits, d_reject=(*rest, None)[0])
            return loss
        table = divisor = None
        if engine is not DIRECT:
            loss, table, divisor = _forward(logits, *pack_task(task))
        elif (
            logits.requires_grad
            and one_read.applies(logits)
            and writing is _FRESH
            and (expected := one_read.expectation.take()) is not None
        ):
            wanted = (
                reject_logit if reject_logit is not None and reject_logit.requires_grad else None
            )
            ctx.guess = one_read.Guess(outputs.new_gradients(logits, wanted), expected)
            loss = native.one_read(logits, task, ctx.guess.gradients, expected)
        else:
            loss, table, divisor = native.forward(logits, task)
        autograd.save(ctx, task, logits=logits, table=table, divisor=divisor)
        return loss

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        task, saved = autograd.load(ctx)
        logits, target, columns = saved["logits"], task.target, task.columns
        wants_logits, wants_reject, *_ = ctx.needs_input_grad
        if autograd.needs_reference(upstream):

            def definition(u: Tensor, reject: Tensor | None) -> Tensor:
                sums = reference.reduce(u, target, columns)
                return autograd.reference_loss(sums, task, reject, u.shape[columns.dim])

            inputs = (logits, task.reject_logit)
            return autograd.reference_gradients(definition, inputs, ctx.needs_input_grad, upstream)

        if ctx.writing is _SCALED:
            scale = each = upstream
            if upstream.dim():  # an ignored row's may be NaN
                scale = torch.where(target == columns.ignore_index, 0, upstream)
                each = scale.unsqueeze(columns.dim)
            d_reject = saved["d_reject"] * scale if wants_reject else None
            return saved["d_logits"] * each, d_reject, None, None, None

        direct = wants_logits and autograd.is_direct(upstream, logits, target)
        if direct:
            guess, ctx.guess = ctx.guess, None  # or autograd would copy a gradient held here too
            upstream = autograd.compact(upstream)
            if one_read.applies(logits) and one_read.expectation.came(upstream, guess):
                return *guess.gradients, None, None, None
        table, divisor = saved["table"], saved["divisor"]
        if table is None:
            _, table, divisor = _forward(logits, *pack_task(task))
        if direct:
            reject = task.reject_logit if wants_reject else None
            inplace = ctx.writing is _IN_PLACE and in_place.claim(logits)
            out = guess.gradients if guess else outputs.new_gradients(logits, reject, inplace)
            native.expand(
                logits, _dense(target), columns, table.contiguous(), upstream, divisor, out
            )
            return *out, None, None, None

        d_logits = d_reject = None
        if wants_logits:
            d_logits = _traced_gradient(ctx, logits, target, table, upstream, divisor)
        if wants_reject:
            d_reject = autograd.reject_gradient(task, table, upstream, divisor)
        return d_logits, d_reject, None, None, None


_record_loss = bare_apply(_Loss)


@operators.differentiable("differentiable_loss", f"Tensor logits, bool inplace, {TASK}")
def _hidden_loss(logits: Tensor, inplace: bool, *packed: packing.Argument) -> Tensor:
    task = autograd.without_derivatives(unpack_task(*packed))
    writing = _POINTWISE if inplace else _FRESH
    size = logits.numel()  # symbolic where the graph serves many shapes
    if (
        isinstance(size, int)
        and size <= _MOST_SCALED
        and one_read.applies(logits)
        and logits.requires_grad
        and torch.is_grad_enabled()
    ):  # widened, so that half precision is still rounded once
        logits, writing = in_compute_type(logits, logits), _SCALED
    return _Loss.apply(logits, task.reject_logit, task, OPERATORS, writing)


def loss(engine: Engine, logits: Tensor, task: Task, inplace: bool = False) -> Tensor:
    """The loss for a built-in Φ, all in the kernels."""
    reject_logit = task.reject_logit
    if engine is COMPILER:
        return _hidden_loss(logits, inplace, *pack_task(task), revision=REVISION)
    if engine is OPERATORS:
        return _Loss.apply(logits, reject_logit, task, engine, _FRESH)
    if torch.is_grad_enabled() and (
        logits.requires_grad or (reject_logit is not None and reject_logit.requires_grad)
    ):
        return _record_loss(logits, reject_logit, task, engine, _writing(engine, logits, inplace))
    if one_read.applies(logits):
        return native.one_read(logits, task)
    return native.forward(logits, task).loss
