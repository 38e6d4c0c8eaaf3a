"""The kernels for soft targets on logits: probabilities, or a few weighted labels a row.

The operators and the autograd Function have the shape of those in logits.py.
"""

import torch
from torch import Tensor

from .._core.arguments import check_tensor, class_count
from .._core.dtypes import FLOATS, compute_dtype, in_compute_type
from .._core.table import TAIL, row_shape
from .._core.torch_internals import bare_apply
from .._kernels import outputs
from .._kernels import soft as kernels
from .._kernels.native import Task
from . import autograd, in_place, one_read, operators, packing, whole_rows
from .autograd import Context
from .operators import REVISION
from .packing import TASK, pack_task, unpack_task
from .routes import COMPILER, DIRECT, OPERATORS, Engine

SOFT_TASK = f"Tensor? shares, {TASK}"


def pack(task: Task) -> packing.Packed:
    return task.shares, *pack_task(task)


def unpacked(shares: Tensor | None, *packed: packing.Argument) -> Task:
    return unpack_task(*packed)._replace(shares=shares)


def _is_readable(probabilities: Tensor, logits: Tensor) -> bool:
    dtype = probabilities.dtype
    return dtype in FLOATS and compute_dtype(dtype) is compute_dtype(logits.dtype)


def readable(task: Task, like: Tensor) -> Task:
    if task.shares is None and not _is_readable(task.target, like):
        return task._replace(target=in_compute_type(task.target, like))
    return task


def checked(logits: Tensor, task: Task) -> Task:
    target, shares, columns = task.target, task.shares, task.columns
    packing.checked_target(logits, None, columns)
    rows, width = row_shape(logits, columns.dim), logits.shape[columns.dim]
    classes = class_count("logits", width, columns.tail)
    if shares is None:
        check_tensor("target", target, logits.device)
        dtype = target.dtype if _is_readable(target, logits) else compute_dtype(logits.dtype)
        if (target.dtype, target.shape) != (dtype, (*rows, classes)):
            raise ValueError(
                f"target must be {dtype} and shaped {(*rows, classes)}, "
                f"got {target.dtype} and {tuple(target.shape)}"
            )
    else:
        shape = (*rows, max((*target.shape[-1:], 1)))
        target = packing.checked("target", target, logits, shape, dtype=torch.int64)
        shares = packing.checked("shares", shares, logits, shape)
    task = packing.checked_task(task, logits, target[..., 0], width)
    return task._replace(target=target, shares=shares)


@operators.kernel(
    "soft_loss",
    f"(Tensor logits, {SOFT_TASK}) -> (Tensor loss, Tensor table, Tensor divisor, Tensor slots)",
    lambda logits, *packed: tuple(kernels.new_forward(logits, unpacked(*packed))),
)
def _forward(logits: Tensor, *packed: packing.Argument) -> kernels.Forward:
    return kernels.forward(logits, checked(logits, unpacked(*packed)))


def _fake_expand(
    logits: Tensor,
    table: Tensor,
    slots: Tensor,
    upstream: Tensor,
    divisor: Tensor,
    to_logits: bool,
    to_target: bool,
    *packed: packing.Argument,
) -> list[Tensor]:
    pairs = (logits, to_logits), (unpacked(*packed).target, to_target)
    return [outputs.new_gradient(like) for like, wanted in pairs if wanted]


@operators.kernel(
    "soft_expand",
    "(Tensor logits, Tensor table, Tensor slots, Tensor upstream, Tensor divisor, "
    f"bool to_logits, bool to_target, {SOFT_TASK}) -> Tensor[]",
    _fake_expand,
)
def _expand(
    logits: Tensor,
    table: Tensor,
    slots: Tensor,
    upstream: Tensor,
    divisor: Tensor,
    to_logits: bool,
    to_target: bool,
    *packed: packing.Argument,
) -> list[Tensor]:
    """The gradients that are asked for, the logits' first."""
    task = checked(logits, unpacked(*packed))
    if task.shares is not None and (to_target or not to_logits):
        raise ValueError("with weighted labels, the logits alone have a gradient")
    table_shape, slots_shape = kernels.shapes(logits, task)
    out = outputs.new_gradients(logits) if to_logits else None
    d_target = outputs.new_gradients(task.target).logits if to_target else None
    kernels.expand(
        logits,
        task,
        packing.checked("table", table, logits, table_shape),
        packing.checked("slots", slots, logits, slots_shape, dtype=torch.int64),
        packing.checked_numbers("upstream", upstream, logits, table_shape[1:]),
        packing.checked_numbers("divisor", divisor, logits),
        out,
        d_target,
    )
    return [gradient for gradient in (out and out.logits, d_target) if gradient is not None]


def _guess(logits: Tensor, task: Task) -> one_read.Guess | None:
    """Room for the gradients, where forward should make them."""
    if task.target.requires_grad or not (logits.requires_grad and one_read.applies(logits)):
        return None
    if (expected := one_read.expectation.take()) is None:
        return None
    reject = task.reject_logit
    wanted = reject if reject is not None and reject.requires_grad else None
    return one_read.Guess(outputs.new_gradients(logits, wanted), expected)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        logits: Tensor,
        reject_logit: Tensor | None,
        target: Tensor,
        task: Task,
        engine: Engine,
        inplace: bool,
    ) -> Tensor:
        guess = _guess(logits, task) if engine is DIRECT and not inplace else None
        if engine is not DIRECT:
            loss, table, divisor, slots = _forward(logits, *pack(task))
        else:
            loss, table, divisor, slots = kernels.forward(logits, task, *guess or ())
        ctx.guess, ctx.inplace = guess, inplace
        autograd.save(
            ctx, task, logits=logits, shares=task.shares, table=table, divisor=divisor, slots=slots
        )
        return loss

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        task, saved = autograd.load(ctx)
        task = task._replace(shares=saved["shares"])
        logits, table, slots, divisor = (saved[x] for x in ("logits", "table", "slots", "divisor"))
        wants_logits, wants_reject, wants_target, *_ = ctx.needs_input_grad
        if autograd.needs_reference(upstream):

            def definition(u: Tensor, reject: Tensor | None, target: Tensor) -> Tensor:
                return whole_rows.definition(u, task._replace(reject_logit=reject, target=target))

            inputs = (logits, task.reject_logit, task.target)
            return autograd.reference_gradients(definition, inputs, ctx.needs_input_grad, upstream)

        d_logits = d_reject = d_target = None
        if (wants_logits or wants_target) and autograd.is_direct(upstream, logits, task.target):
            guess, ctx.guess = ctx.guess, None  # or autograd would copy a gradient held here too
            upstream = autograd.compact(upstream)
            if one_read.applies(logits) and one_read.expectation.came(upstream, guess):
                return *guess.gradients, None, None, None, None
            out = guess.gradients if guess else None
            if wants_logits and not guess:
                reject = task.reject_logit if wants_reject else None
                out = outputs.new_gradients(logits, reject, ctx.inplace and in_place.claim(logits))
            if wants_target:
                d_target = outputs.new_gradients(task.target).logits
            if (weight := task.objective.weight) is not None:  # saved-tensor hooks may stride it
                task = task._replace(objective=task.objective._replace(weight=weight.contiguous()))
            dense = table.contiguous(), slots.contiguous()
            kernels.expand(logits, task, *dense, upstream, divisor, out, d_target)
            d_logits, d_reject = out or (None, None)
        elif wants_logits or wants_target:
            found = _expand(
                logits, table, slots, upstream, divisor, wants_logits, wants_target, *pack(task)
            )
            d_logits = found[0] if wants_logits else None
            d_target = found[-1] if wants_target else None
        if wants_reject and d_reject is None:
            d_reject = table[TAIL] * (upstream / divisor)
            if task.shares is not None:
                d_reject = torch.where(slots[0] < 0, 0, d_reject)
        return d_logits, d_reject, d_target, None, None, None


_record_loss = bare_apply(_Loss)


@operators.differentiable("differentiable_soft_loss", f"Tensor logits, {SOFT_TASK}")
def _hidden_loss(logits: Tensor, *packed: packing.Argument) -> Tensor:
    task = autograd.without_derivatives(unpacked(*packed))
    if task.shares is not None and task.shares.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("this operator has no derivative for the weights of labels")
    return _Loss.apply(logits, task.reject_logit, task.target, task, OPERATORS, False)


def loss(engine: Engine, logits: Tensor, task: Task, inplace: bool = False) -> Tensor:
    """The loss for a built-in Φ, all in the kernels. A compiled graph does not work in place."""
    task = readable(task, logits)
    if engine is COMPILER:
        return _hidden_loss(logits, *pack(task), revision=REVISION)
    inputs = logits, task.reject_logit, task.target
    if engine is OPERATORS:
        return _Loss.apply(*inputs, task, engine, False)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _record_loss(*inputs, task, engine, inplace and in_place.is_possible(logits))
    return kernels.forward(logits, task).loss
