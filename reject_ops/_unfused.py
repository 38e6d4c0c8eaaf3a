"""The losses that need whole rows, in plain PyTorch: any callable Φ, and probability targets."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import _arguments, _backends, _ranges, _sharding, reference
from ._objective import FromLogProb, Objective, Phi, compute_dtype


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


def whole_rows(
    logits: Tensor, reject_logit: Tensor | None, dim: int, anchored: bool = False
) -> Tensor:
    """(..., K + 1) in the compute type."""
    u = logits.movedim(dim, -1).to(compute_dtype(logits.dtype))
    if reject_logit is None:
        return u
    return torch.cat(
        [u, (reject_logit + u.logsumexp(-1) if anchored else reject_logit)[..., None]], -1
    )


def loss(u: Tensor, target: Tensor, objective: Objective) -> Tensor:
    phi = objective.phi
    if not target.is_floating_point() and callable(phi):
        return _callable_loss(phi, u, target, objective)
    if not isinstance(phi, str | FromLogProb):
        raise TypeError(f"probability targets need a built-in phi or FromLogProb, got {phi!r}")
    return _probability_loss(u, target, objective)


def _callable_loss(
    phi: Callable[[Tensor, Tensor], Tensor], u: Tensor, target: Tensor, objective: Objective
) -> Tensor:
    classes = u.shape[-1] - 1
    target = _ranges.checked_for(objective, target, classes)
    counted = target != objective.ignore_index
    u = torch.where(counted[..., None], u, 0).reshape(-1, classes + 1)
    labels = (target * counted).flatten()
    terms = [phi(u, labels), phi(u, torch.full_like(labels, classes))]
    if terms[0].shape != labels.shape:
        raise ValueError(
            f"phi must return one loss a row, shaped {tuple(labels.shape)}, got "
            f"{tuple(terms[0].shape)}. Give it reduction='none'."
        )
    phi_label, phi_reject = (term.reshape(target.shape) for term in terms)
    mass = reference.reject_mass(objective, counted, u.dtype)
    return reference.reduced(phi_label + reference.weighed(mass, phi_reject), target, objective)


def _phi_of_every_entry(u: Tensor, objective: Objective, log_total: Tensor) -> Tensor:
    """`u` is shifted so that log p = u - log_total, except for least squares."""
    if objective.phi not in ("squared", "least_squares"):
        return reference.phi_of_log_prob(u - log_total, objective)
    scores = u if objective.phi == "least_squares" else (u - log_total).exp()
    return scores.square().sum(-1, keepdim=True) - 2 * scores + 1


def _probability_loss(u: Tensor, probs: Tensor, objective: Objective) -> Tensor:
    """Σ_y probs[y] weight[y] L(u, y), for `probs` shaped (..., K)."""
    if objective.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to probability targets")
    probs = probs.to(u.dtype)
    for name, value in (("cost", objective.cost), ("q", objective.q)):
        if isinstance(value, Tensor):
            u = u + _ranges.require(value, name, 1)
    if objective.weight is not None:
        probs = probs * objective.weight
    total = probs.sum(-1)
    mass = (1 - objective.cost) * total
    shares = torch.cat([probs, mass.to(u.dtype)[..., None]], -1)
    if objective.smoothing:
        uniform = objective.smoothing * (total + mass) / u.shape[-1]
        shares = (1 - objective.smoothing) * shares + uniform.to(u.dtype)[..., None]

    log_total = u
    if objective.phi != "least_squares":
        u = u - u.detach().amax(-1, keepdim=True)
        log_total = u.exp().sum(-1, keepdim=True).log()
    losses = reference.weighed(shares, _phi_of_every_entry(u, objective, log_total)).sum(-1)
    if objective.reduction == "none":
        return losses
    return losses.sum() if objective.reduction == "sum" else losses.mean()
