"""The table of a linear layer with a sampled gradient, as operators and an autograd Function.

Φ then runs on the table in PyTorch, so every Φ, reduction and upstream gradient is served alike.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core.layer import Layer, PerTensor
from .._core.sampling import Picks, Sampling
from .._core.table import SHIFT, Columns
from .._kernels import sampled as kernels
from .._kernels.linear import new_table
from . import autograd, linear, operators, packing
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
from .packing import COLUMNS, Argument, pack_columns, unpack_columns
from .routes import COMPILER, OPERATORS, Engine
from .watching import WATCH, fields_of, pack_watch, split_watch

_SAMPLED = f"{LAYER}, Tensor? target, SymInt samples, Tensor draws, {COLUMNS}, {WATCH}"
_SOFTMAX_MOMENTS = ("none", "exp_squared", "sum", "exp_power")


def _check(layer: Layer, columns: Columns, samples: int) -> None:
    classes = len(layer.weight) - columns.tail
    if not (samples >= 1 and 1 <= classes < 2**31 - 1 and columns.moment in _SOFTMAX_MOMENTS):
        raise ValueError(f"cannot take {samples} samples of {classes} classes with {columns}")


def _fake_reduce(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    _scratch_bytes: int,
    _target: Tensor | None,
    samples: int,
    _draws: Tensor,
    *packed: Argument,
) -> tuple[Tensor, ...]:
    own, watch = split_watch(COLUMNS, packed)
    layer, columns = Layer(hidden, weight, bias), unpack_columns(*own)
    picks = Picks.unwritten(hidden, hidden.shape[0], weight.shape[0], columns.tail, samples)
    table = new_table(layer, columns.fields + fields_of(watch))
    return table, new_table(layer, 2), picks.columns, picks.values


@operators.kernel(
    "sampled_reduce",
    f"({_SAMPLED}) -> (Tensor table, Tensor softmax, Tensor slots, Tensor logits)",
    _fake_reduce,
)
def _reduce(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    target: Tensor | None,
    samples: int,
    draws: Tensor,
    *packed: Argument,
) -> tuple[Tensor, ...]:
    own, watch = split_watch(COLUMNS, packed)
    layer, columns = Layer(hidden, weight, bias), unpack_columns(*own)
    target = checked_target(layer, target, columns, watch)
    _check(layer, columns, samples)
    draws = packing.checked("draws", draws, hidden, (len(hidden),), dtype=torch.int64)
    rule = Sampling(samples, draws)
    table, softmax, picks = kernels.reduce(layer, target, columns, scratch_bytes, rule, watch)
    return table, softmax, picks.columns, picks.values


@operators.kernel(
    "sampled_expand",
    "(Tensor hidden, Tensor linear_weight, Tensor? bias, bool[3] wanted, Tensor slots, "
    "Tensor logits, Tensor? target, SymInt samples, Tensor softmax, Tensor upstream, "
    f"{COLUMNS}) -> (Tensor, Tensor, Tensor)",
    lambda hidden, weight, bias, wanted, *_: fake_gradients(
        Layer(hidden, weight, bias), wanted, hidden.dtype
    ),
)
def _expand(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    picked: Tensor,
    logits: Tensor,
    target: Tensor | None,
    samples: int,
    softmax: Tensor,
    upstream: Tensor,
    *packed: Argument,
) -> tuple[Tensor, ...]:
    layer, columns, rows = Layer(hidden, weight, bias), unpack_columns(*packed), len(hidden)
    target = checked_target(layer, target, columns)
    _check(layer, columns, samples)
    slots = (rows, Picks.slots(len(weight), columns.tail, samples))
    picks = Picks(
        packing.checked("slots", picked, hidden, slots, dtype=torch.int32),
        packing.checked("logits", logits, hidden, slots, dtype=hidden.dtype),
        columns.tail,
    )
    softmax = packing.checked("softmax", softmax, hidden, (2, rows))
    upstream = packing.checked("upstream", upstream, hidden, (columns.fields, rows))
    gradients = kernels.expand(
        layer, target, columns, samples, softmax, picks, upstream, PerTensor(*wanted)
    )
    return as_results(hidden, gradients)


register_flop_formula(torch.ops.reject_ops.sampled_reduce)(product_flops)


@register_flop_formula(torch.ops.reject_ops.sampled_expand)
def _sparse_flops(
    hidden: torch.Size,
    _weight: torch.Size,
    _bias: object,
    wanted: Sequence[bool],
    picked: torch.Size,
    *_: object,
    **__: object,
) -> int:
    """As if every slot were full."""
    wants = PerTensor(*wanted)
    return (wants.hidden + wants.weight) * 2 * picked[0] * picked[1] * hidden[1]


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
        rule: Sampling,
        watch: Columns | None,
    ) -> Tensor:
        packed = (*pack_columns(columns), *pack_watch(watch))
        table, softmax, picked, logits = _reduce(
            hidden, weight, bias, scratch_bytes, target, rule.samples, rule.draws, *packed
        )
        ctx.columns, ctx.samples = columns, rule.samples
        ctx.save_for_backward(hidden, weight, bias, target, softmax, picked, logits)
        return table

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target, softmax, picked, logits = ctx.saved_tensors
        layer, wanted = Layer(hidden, weight, bias), list(wanted_by(ctx))
        upstream, packed = upstream[: ctx.columns.fields], pack_columns(ctx.columns)
        if autograd.needs_reference(upstream):
            return linear.reference_gradients(ctx, layer, target, softmax[SHIFT], upstream)
        found = _expand(
            *layer, wanted, picked, logits, target, ctx.samples, softmax, upstream, *packed
        )
        return *from_results(found, wanted), None, None, None, None, None


@operators.differentiable("sampled_statistics", _SAMPLED)
def _hidden_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    target: Tensor | None,
    samples: int,
    draws: Tensor,
    *packed: Argument,
) -> Tensor:
    own, watch = split_watch(COLUMNS, packed)
    layer, rule = Layer(hidden, weight, bias), Sampling(samples, draws)
    return statistics(OPERATORS, layer, target, unpack_columns(*own), scratch_bytes, rule, watch)


def statistics(
    engine: Engine,
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    rule: Sampling,
    watch: Columns | None = None,
) -> Tensor:
    """As `linear.statistics`, with a backward that samples."""
    if engine is COMPILER:
        packed = (*pack_columns(columns), *pack_watch(watch))
        return _hidden_statistics(
            *layer, scratch_bytes, target, rule.samples, rule.draws, *packed, revision=REVISION
        )
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in layer)):
        return linear.statistics(engine, layer, target, columns, scratch_bytes, watch)
    return _Statistics.apply(*layer, target, columns, scratch_bytes, rule, watch)
