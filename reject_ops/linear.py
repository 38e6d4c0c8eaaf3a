"""The loss and the decisions of a linear output layer, without ever holding its logits."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _arguments, _backends, _fused, _fused_linear, _sharding, _unfused, reference
from ._autograd import objective_needs_grad
from ._chunks import Layer, tiling_for
from ._objective import Columns, FromLogProb, Objective, Phi, compute_dtype, in_compute_type
from ._products import is_widened
from ._rows import Rows, without_ignored
from .decisions import Decision, decision_from_table, predict

_FEW_LOGITS = 1 << 15
_FEW_SLOW_MULTIPLIES = 1 << 17  # in a dtype that only the chunk loop widens


def _layer(input: Tensor, weight: Tensor, bias: Tensor | None, scale: float | Tensor) -> Layer:
    """Checks the layer, flattens its rows and casts it as `F.linear` would."""
    _arguments.check_floats("input", input)
    _arguments.check_floats("linear_weight", weight, input.device)
    if input.dim() == 0 or weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"linear_weight is shaped {tuple(weight.shape)} and input {tuple(input.shape)}; "
            "they must be (classes, D) and (..., D)"
        )
    if bias is not None:
        _arguments.check_floats("linear_bias", bias, input.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"linear_bias is shaped {tuple(bias.shape)}; it must be ({weight.shape[0]},)"
            )
    if input.dim() != 2:  # a needless view would stop autograd from adding to the gradient in place
        input = input.reshape(math.prod(input.shape[:-1]), weight.shape[1])
    tensors: list[Any] = [input, weight, bias]
    if isinstance(scale, Tensor):  # a learnt temperature gets its gradient through these
        if scale.dim():
            raise ValueError(f"logit_scale must have no dimensions, got {tuple(scale.shape)}")
        tensors[0] = (in_compute_type(tensors[0], input) * scale).to(input.dtype)
        if bias is not None:
            tensors[2] = _arguments.scaled(_sharding.whole(bias)[0], scale)
    device = input.device.type
    if not input.is_meta and torch.is_autocast_enabled(device):
        low = torch.get_autocast_dtype(device)
        tensors = [x if x is None or x.dtype == torch.float64 else x.to(low) for x in tensors]
    for name, x in (("linear_weight", tensors[1]), ("linear_bias", tensors[2])):
        if x is not None and x.dtype != tensors[0].dtype:
            raise TypeError(f"{name} is {x.dtype}; it must have the input's dtype, {input.dtype}")
    return Layer(*tensors)


def _columns(
    tail: int, moment: str, ignore_index: int, scale: float | Tensor, softcap: float | None
) -> Columns:
    scale = 1.0 if isinstance(scale, Tensor) else scale
    for name, value in (("logit_scale", scale), ("softcap", softcap)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")
    return Columns(1, tail, moment, ignore_index, 0, float(scale), float(softcap or 0))


def _scratch(scratch_bytes: int | None, like: Tensor) -> int:
    if scratch_bytes is None:
        return tiling_for(like).scratch_bytes
    if scratch_bytes <= 0:
        raise ValueError(f"scratch_bytes must be positive, got {scratch_bytes}")
    return int(scratch_bytes)


def _table(
    layer: Layer,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    backend: str,
    cost: float | Tensor = 0.0,
) -> Tensor:
    if _sharding.is_distributed(layer.weight):
        return _sharding.linear_statistics(*layer, target, columns, scratch_bytes, backend, cost)
    route = _backends.choose(backend, *layer, target)
    return _fused_linear.statistics(route, layer, target, columns, scratch_bytes)


def _is_small(layer: Layer) -> bool:
    """Whether the logits are so few that setting up the chunk loop would take longer."""
    hidden, weight, _ = layer
    return (
        not torch.compiler.is_compiling()
        and hidden.is_cpu
        and len(hidden) * len(weight) <= _FEW_LOGITS
        and not (is_widened(hidden) and len(hidden) * weight.numel() > _FEW_SLOW_MULTIPLIES)
    )


def _held_logits(layer: Layer, target: Tensor | None, columns: Columns) -> Tensor:
    """All the layer's logits, in the compute type."""
    logits = _fused_linear.reference_logits(layer, target, columns.ignore_index)
    return reference.transformed(logits, columns)


def _fits_in_loop(route: int, layer: Layer, objective: Objective) -> bool:
    """Whether Φ can run inside the chunk loop, which takes three products and not four."""
    if route == _backends.REFERENCE or objective_needs_grad(objective):
        return False
    if not isinstance(objective.phi, FromLogProb):
        return True
    # An operator cannot hold a function, the loop would miss the gradients of the function's own
    # parameters, and float16 needs a bound on its slope.
    hidden = layer.hidden
    probe = hidden.new_full((1,), -1, dtype=compute_dtype(hidden.dtype))
    return (
        route == _backends.DIRECT
        and torch.is_grad_enabled()
        and hidden.dtype != torch.float16
        and not objective.phi.fn(probe).requires_grad
    )


def linear_reject_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    cost: float | Tensor,
    *,
    linear_bias: Tensor | None = None,
    reject_logit: Tensor | None = None,
    anchored: bool = False,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    phi: Phi = "ce",
    q: float | Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """`reject_loss(F.linear(input, linear_weight, linear_bias), ...)`, a chunk at a time.

    Args:
        input: Hidden states, (..., D).
        linear_weight: (K + 1, D) with the reject row last, or (K, D) with `reject_logit`. A DTensor
            may be sharded along its rows.
        target: Class indices, shaped (...).
        linear_bias: One entry for each row of the weight. -inf masks a class, under `softcap` too.
        reject_logit: Shaped like `target`. It is not scaled or capped.
        anchored: Take `reject_logit` as an offset from the logsumexp of the class logits.
        logit_scale: Multiplies the layer's output. A 0-dimensional tensor may be learnt.
        softcap: Then replaces each logit z by softcap * tanh(z / softcap).
        scratch_bytes: Bounds the working memory: 224 MiB on the CPU and 2 GiB on a GPU by
            default, and never less than one row's.
        cost, phi, q, weight, ignore_index, reduction, label_smoothing, backend: As in
            `reject_loss`.
    """
    input, target, cost, reject_logit, weight = _sharding.whole(
        input, target, cost, reject_logit, weight
    )
    labels = _arguments.hidden_target(input, target)
    if labels is not None and isinstance(logit_scale, Tensor):
        input = without_ignored(input, labels, ignore_index)
    layer = _layer(input, linear_weight, linear_bias, logit_scale)
    hidden, rows, tail = layer.hidden, tuple(input.shape[:-1]), int(reject_logit is None)
    classes = _arguments.class_count("linear_weight", linear_weight.shape[0], tail)
    objective = _arguments.objective(
        hidden,
        rows,
        classes,
        cost,
        phi,
        q,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        anchored,
    )
    if isinstance(objective.cost, Tensor) and objective.cost.dim():
        objective = objective._replace(cost=objective.cost.flatten())
    reject_logit = _arguments.row_logits("reject_logit", reject_logit, rows, hidden)
    if reject_logit is not None:
        reject_logit = reject_logit.flatten()
    if anchored:
        _arguments.check_anchor(reject_logit, phi)
    columns = _columns(tail, objective.moment, ignore_index, logit_scale, softcap)
    budget, sharded = _scratch(scratch_bytes, hidden), _sharding.is_distributed(linear_weight)
    labels = labels if labels is None else labels.flatten()

    if labels is None or _unfused.needs_whole_rows(labels, phi):
        _unfused.check_allowed(linear_weight, backend)
        logits = _held_logits(layer, labels, columns)
        if labels is None:
            labels = _unfused.probabilities(target, (*rows, classes), -1, hidden).reshape(
                -1, classes
            )
        loss = _unfused.loss(logits, reject_logit, 1, labels, objective, backend)
        return loss.reshape(rows) if reduction == "none" else loss

    route = _backends.REFERENCE
    if not sharded:
        route = _backends.choose(backend, *layer, labels, reject_logit, *objective[1:4])
    if not _fits_in_loop(route, layer, objective):
        table = _table(layer, labels, columns, budget, backend, objective.cost)
        counted = Rows.checked(labels, objective, classes)
        loss = reference.loss(table, counted, reject_logit, classes)
    elif scratch_bytes is None and isinstance(phi, str) and _is_small(layer):
        logits = _held_logits(layer, labels, columns)
        columns = columns._replace(scale=1.0, softcap=0.0)
        loss = _fused.loss(route, (logits, labels, reject_logit, columns, objective))
    else:
        loss = _fused_linear.loss(route, layer, labels, reject_logit, columns, objective, budget)
    return loss.reshape(rows) if reduction == "none" else loss


def linear_predict(
    input: Tensor,
    linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reject_logit: Tensor | None = None,
    anchored: bool = False,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    backend: str = "auto",
) -> Decision:
    """`predict` on a linear layer's output, a chunk at a time. See `linear_reject_loss`."""
    if anchored:
        _arguments.check_anchor(reject_logit)
    with torch.no_grad():
        input, reject_logit = _sharding.whole(input, reject_logit)
        layer = _layer(input, linear_weight, linear_bias, logit_scale)
        rows, tail = tuple(input.shape[:-1]), int(reject_logit is None)
        classes = _arguments.class_count("linear_weight", linear_weight.shape[0], tail)
        reject_logit = _arguments.row_logits("reject_logit", reject_logit, rows, layer.hidden)
        columns = _columns(tail, "argmax", -1, logit_scale, softcap)
        if (
            scratch_bytes is None
            and backend == "auto"
            and _is_small(layer)
            and not _sharding.is_distributed(linear_weight)
        ):
            logits = _held_logits(layer, None, columns).view(*rows, classes + tail)
            return predict(logits, reject_logit=reject_logit, anchored=anchored, dim=-1)
        table = _table(layer, None, columns, _scratch(scratch_bytes, input), backend)
        table = table.reshape(table.shape[0], *rows)
        return decision_from_table(table, reject_logit, classes, anchored)
