"""From logits or probabilities to answers and refusals."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _arguments, _backends, _fused, _native, _outputs, _ranges, _sharding
from ._objective import (
    EXP_SUM,
    EXTRA,
    MOST_INDEXED,
    SHIFT,
    TAIL,
    Columns,
    compute_dtype,
    in_compute_type,
    row_shape,
)

_FEWEST_ON_GPU = 1 << 22  # logits; below this, launches cost more than `torch.max` loses
# Below this many logits `torch.softmax` is faster. Along the last dimension a row costs it 64 more.
_LEAST_SOFTMAX = 1 << 16


class Decision(NamedTuple):
    """One entry a row. A tie rejects, and so does a NaN margin."""

    label: Tensor  # the best class, even where the row is rejected
    rejected: Tensor
    margin: Tensor  # the reject logit minus the best class logit

    def shifted(self, offset: float) -> "Decision":
        """The decisions with `offset` added to the margin."""
        return decide(self.label, self.margin + offset) if offset else self


class Deferral(NamedTuple):
    decision: Decision  # `rejected` says where the model defers
    expert: Tensor  # the best expert, even where the model answers


def decide(label: Tensor, margin: Tensor) -> Decision:
    return Decision(label, ~(margin < 0), margin)


def decision_from_table(
    table: Tensor, reject_logit: float | Tensor | None, classes: int, anchored: bool
) -> Decision:
    if classes > MOST_INDEXED and table.dtype != torch.float64:
        raise ValueError(f"decisions on over 2^24 classes need float64 here, got {classes} classes")
    fields = table.unbind()
    reject = table[TAIL:].amax(0) if reject_logit is None else reject_logit
    total, best = fields[EXP_SUM], fields[SHIFT]
    if anchored:
        margin = (reject + total.log()).masked_fill(total == 0, torch.nan)
    else:  # the shift passes over NaN and stops short of -inf, which the sum shows
        best = torch.where((total > 0) | (best == torch.inf), best, total.log())
        margin = reject - best
    return decide(fields[EXTRA].long(), margin)


def _route(input: Tensor, classes: int, reject: object) -> int:
    if classes > MOST_INDEXED or not (
        input.is_cpu or torch.compiler.is_compiling() or input.numel() >= _FEWEST_ON_GPU
    ):
        return _backends.REFERENCE
    return _backends.choose("auto", input, reject)


def _decides_natively(route: int, input: Tensor) -> bool:
    return route == _backends.DIRECT and input.is_cpu


def _predict(
    input: Tensor, reject_logit: float | Tensor | None, dim: int, tail: int, anchored: bool = False
) -> Decision:
    classes = _arguments.class_count("input", input.shape[dim], tail)
    columns = Columns(dim, tail, "argmax", -1)
    if isinstance(reject_logit, Tensor):
        (whole,) = _sharding.whole(reject_logit.detach())
        reject_logit = _arguments.row_logits("reject_logit", whole, columns.row_shape(input), input)
    if _sharding.is_distributed(input):
        table = _sharding.statistics(input.detach(), None, columns, "auto")
        return decision_from_table(table, reject_logit, classes, anchored)
    route = _route(input, classes, reject_logit)
    if _decides_natively(route, input):
        reject = 0.0 if reject_logit is None else reject_logit
        rule = _native.ANCHORED if anchored else _native.LOGITS
        if fields := _native.decide(input, reject, columns, rule):
            return Decision(*fields)
        route = _backends.REFERENCE
    input = input.detach()
    if route != _backends.REFERENCE:
        table = _fused.statistics(route, input, None, columns)
        return decision_from_table(table, reject_logit, classes, anchored)
    dtype = compute_dtype(input.dtype)
    best, label = input.narrow(dim, 0, classes).max(dim)
    best = best.to(dtype)
    if reject_logit is None:
        rest = input.narrow(dim, classes, tail)
        reject_logit = rest.squeeze(dim) if tail == 1 else rest.amax(dim)
    if anchored:
        return decide(label, reject_logit + (input.to(dtype) - best.unsqueeze(dim)).logsumexp(dim))
    return decide(label, reject_logit - best)


def predict(
    input: Tensor, *, reject_logit: Tensor | None = None, anchored: bool = False, dim: int = 1
) -> Decision:
    """Rejects where the reject logit is largest. Arguments are as in `reject_loss`."""
    if reject_logit is not None:
        _arguments.check_tensor("reject_logit", reject_logit)
    if anchored:
        _arguments.check_anchor(reject_logit)
    dim = _arguments.class_dim(input, dim)
    return _predict(input, reject_logit, dim, int(reject_logit is None), anchored)


def predict_deferral(input: Tensor, experts: int = 1, *, dim: int = 1) -> Deferral:
    """The decisions that match `defer_loss`: defers where an expert's logit is largest."""
    if experts < 1:
        raise ValueError(f"experts must be 1 or more, got {experts}")
    if _sharding.is_distributed(input):
        raise TypeError("predict_deferral needs a plain tensor, got a DTensor")
    dim = _arguments.class_dim(input, dim)
    decision = _predict(input, None, dim, experts)
    return Deferral(decision, input.narrow(dim, -experts, experts).argmax(dim))


def log_mass(cost: float | Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """log(1 - cost) for rows of `shape`, in the compute type of `like`."""
    cost = _arguments.row_fractions("cost", cost, shape, like)
    dtype = compute_dtype(like.dtype)
    if not isinstance(cost, Tensor):
        return like.new_full((), 1 - cost, dtype=dtype).log_()
    mass = (1 - cost + _ranges.require(cost, "cost", 1)).to(dtype)
    return torch.where(mass == 0, -torch.inf, mass.masked_fill(mass == 0, 1).log())  # or 0 / 0


def chow(probs: Tensor, cost: float | Tensor, *, dim: int = 1) -> Decision:
    """Chow's rule on K class probabilities: answers only where the largest exceeds 1 - cost.

    The margin is log(1 - cost) minus the log of that probability.
    """
    dim = _arguments.class_dim(probs, dim)
    classes = _arguments.class_count("probs", probs.shape[dim], 0)
    if type(cost) is float and _decides_natively(_route(probs, classes, None), probs):
        mass = 1 - _arguments.fraction("cost", cost)
        if fields := _native.decide(probs, mass, Columns(dim, 0, "argmax", -1), _native.CHOW):
            return Decision(*fields)
    label, _, negated = _predict(probs, 0.0, dim, 0)
    # Catches logits given by mistake. Rounding may take a probability a little past 1.
    zero = _ranges.require(negated.nan_to_num(0) * -0.99, "0.99 times the largest of probs", 1)
    best = zero - negated
    return decide(label, log_mass(cost, tuple(best.shape), best).detach() - best.log())


def predict_proba(
    input: Tensor,
    *,
    phi: str = "ce",
    q: float | None = None,
    reject_logit: Tensor | None = None,
    dim: int = 1,
) -> Tensor:
    """The K class probabilities that a model trained to the optimum of `phi` stands for."""
    _arguments.check_choices(phi, q, "none", 0.0)
    q = _arguments.fraction("q", _arguments.DEFAULT_Q if q is None else q) if phi == "gce" else 0.0
    if phi == "mae" or q == 1 or not isinstance(phi, str):
        raise ValueError(
            "probabilities can be recovered for phi 'ce', 'gce' with q < 1, 'squared' and "
            f"'least_squares', got phi={phi!r}" + (" with q=1" if q == 1 else "")
        )
    dim = _arguments.class_dim(input, dim)
    classes = _arguments.class_count("input", input.shape[dim], int(reject_logit is None))
    if reject_logit is not None:
        _arguments.row_logits("reject_logit", reject_logit, row_shape(input, dim), input)
    u = in_compute_type(input.narrow(dim, 0, classes), input)
    if phi == "least_squares":  # the floor makes a row with no positive score uniform
        u = u.clamp(min=torch.finfo(u.dtype).tiny)
        return u / u.sum(dim, keepdim=True)
    return _softmax(u * (1 - q) if q else u, dim)


def _softmax(u: Tensor, dim: int) -> Tensor:
    """By the kernels where no gradient is needed: it is the gradient of logsumexp."""
    if (
        (u.requires_grad and torch.is_grad_enabled())
        or torch.compiler.is_compiling()
        or u.numel() * (1 + 64 * (dim == u.dim() - 1) / u.shape[dim]) < _LEAST_SOFTMAX
        or _route(u, u.shape[dim], None) != _backends.DIRECT
        or not (probs := _outputs.new_gradients(u))[0].is_contiguous()
    ):
        return u.softmax(dim)
    columns = Columns(dim, 0, "none", -1)
    table = _native.reduce(u, None, columns)
    table[EXP_SUM].reciprocal_()
    return _native.expand(u, None, columns, table, 1.0, 1.0, probs)[0]
