"""The losses that need whole rows in PyTorch: any callable Φ, and probability targets."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import _arguments, _backends, _fused, _ranges, _sharding, reference
from ._objective import (
    EXP_SUM,
    SHIFT,
    Columns,
    FromLogProb,
    Objective,
    Phi,
    in_compute_type,
)
from ._rows import Rows, surely_finite, weighed, without_ignored


def needs_whole_rows(target: Tensor, phi: Phi) -> bool:
    if not isinstance(target, Tensor):
        _arguments.check_tensor("target", target)
    return target.is_floating_point() or not (type(phi) is str or isinstance(phi, FromLogProb))


def check_allowed(tensor: Tensor, backend: str) -> None:
    reason = "probability targets and a callable phi other than FromLogProb need whole rows"
    if _sharding.is_distributed(tensor):
        raise TypeError(f"a DTensor is not possible here: {reason}")
    _backends.choose(backend, tensor, unfused=reason)


def probabilities(target: Tensor, shape: tuple[int, ...], dim: int, like: Tensor) -> Tensor:
    """Checks a floating-point target and moves its classes last."""
    _arguments.check_tensor("target", target, like.device)
    if target.shape != shape:
        raise TypeError(
            f"target is {target.dtype} and shaped {tuple(target.shape)}; it must hold integer "
            f"class indices, or probabilities shaped {shape} with no entry for the reject logit"
        )
    return target.movedim(dim, -1)


def _whole_rows(logits: Tensor, reject_logit: Tensor | None, anchored: bool) -> Tensor:
    """(..., K + 1) in the compute type."""
    u = in_compute_type(logits, logits)
    if reject_logit is None:
        return u
    if anchored:
        u = u - u.detach().amax(-1, keepdim=True)  # or large logits swallow the offset
        reject_logit = reject_logit + u.logsumexp(-1)
    return torch.cat([u, reject_logit[..., None]], -1)


def loss(
    logits: Tensor,
    reject_logit: Tensor | None,
    dim: int,
    target: Tensor,
    objective: Objective,
    backend: str,
) -> Tensor:
    phi, u = objective.phi, logits.movedim(dim, -1)
    if objective.anchored and not target.is_floating_point():
        u = without_ignored(u, target, objective.ignore_index)  # or logsumexp spreads their NaN
    u = _whole_rows(u, reject_logit, objective.anchored)
    if not target.is_floating_point() and callable(phi):
        return _callable_loss(phi, u, target, objective)
    if not isinstance(phi, str | FromLogProb):
        raise TypeError(f"probability targets need a built-in phi or FromLogProb, got {phi!r}")
    losses = _expected_losses(u, *_shares(target.to(u.dtype), objective), objective, backend)
    return losses if objective.reduction == "none" else getattr(losses, objective.reduction)()


def _callable_loss(
    phi: Callable[[Tensor, Tensor], Tensor], u: Tensor, target: Tensor, objective: Objective
) -> Tensor:
    classes = u.shape[-1] - 1
    rows = Rows.checked(target, objective, classes)
    u = without_ignored(u, target, objective.ignore_index).reshape(-1, classes + 1)
    labels = rows.label.flatten()
    terms = [phi(u, labels), phi(u, torch.full_like(labels, classes))]
    if terms[0].shape != labels.shape:
        raise ValueError(
            f"phi must return one loss a row, shaped {tuple(labels.shape)}, got "
            f"{tuple(terms[0].shape)}. Give it reduction='none'."
        )
    phi_label, phi_reject = (term.reshape(target.shape) for term in terms)
    return rows.reduced(phi_label + weighed(rows.mass(u.dtype), phi_reject))


def _shares(probs: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """The weight of each of the K + 1 Φ(u, j) in Σ_y probs[y] weight[y] L(u, y), and their sum."""
    if objective.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to probability targets")
    if objective.weight is not None:
        probs = probs * objective.weight
    total = probs.sum(-1)
    for name, value in (("cost", objective.cost), ("q", objective.q)):
        if isinstance(value, Tensor):
            total = total + _ranges.require(value, name, 1)
    mass = ((1 - objective.cost) * total).to(probs.dtype)
    shares, total = torch.cat([probs, mass[..., None]], -1), total + mass
    if not objective.smoothing:
        return shares, total
    uniform = objective.smoothing * total / shares.shape[-1]
    return (1 - objective.smoothing) * shares + uniform[..., None], total


def _weighed_sum(shares: Tensor, terms: Tensor) -> Tensor:
    if _backends.can_read(terms) and surely_finite(plain := (shares * terms).sum(-1)):
        return plain
    return weighed(shares, terms).sum(-1)


def _expected_losses(
    u: Tensor, shares: Tensor, total: Tensor, objective: Objective, backend: str
) -> Tensor:
    if objective.phi != "least_squares":
        columns = Columns(u.dim() - 1, 0, "none", -1)
        table = _fused.statistics(_backends.choose(backend, u), u, None, columns)
        u, log_total = u - table[SHIFT].detach()[..., None], table[EXP_SUM].log()
        if objective.phi == "ce":  # linear in log p, which saves a pass
            return total * log_total - _weighed_sum(shares, u)
        u = u - log_total[..., None]
        if objective.phi != "squared":
            return _weighed_sum(shares, reference.phi_of_log_prob(u, objective))
        u = u.exp()
    return total * (u.square().sum(-1) + 1) - 2 * (shares * u).sum(-1)
