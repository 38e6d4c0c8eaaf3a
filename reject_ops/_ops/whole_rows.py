"""The losses that need whole rows in PyTorch: any callable Φ, and probability targets."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core import ranges, reference
from .._core.objective import CHOW, FromLogProb, Objective
from .._core.rows import Rows, surely_finite, weighed, without_ignored
from .._core.table import EXP_SUM, SHIFT, Columns
from .._core.tracing import can_read
from .._kernels.native import Task
from . import logits
from .routes import Engine
from .sources import Source


def _whole_rows(source: Source, task: Task, labels: Tensor | None) -> Tensor:
    """(..., K + 1) in the compute type, as Φ takes them."""
    ignore_index, reject = task.objective.ignore_index, task.reject_logit
    u = source.held(labels, ignore_index).movedim(source.dim, -1)
    if labels is not None:
        u = without_ignored(u, labels, ignore_index)
    u = reference.transformed(u, task.columns)
    if reject is None:
        return u
    if labels is not None:
        reject = Rows.of(labels, task.objective).only(reject)
    if task.objective.anchor:
        u = u - u.detach().amax(-1, keepdim=True)  # or large logits swallow the offset
        reject = reject + u.logsumexp(-1)
    u = torch.cat([u, reject[..., None]], -1)
    return u * task.columns.power if task.columns.moment == "exp_power" else u


def loss(engine: Engine, source: Source, task: Task) -> Tensor:
    target, objective, phi = task.target, task.objective, task.objective.phi
    u = _whole_rows(source, task, None if target.is_floating_point() else target)
    if target.is_floating_point():
        if not isinstance(phi, str | FromLogProb):
            raise TypeError(f"probability targets need a built-in phi or FromLogProb, got {phi!r}")
        losses = _expected_losses(engine, u, _checked(target.to(u.dtype), objective), objective)
        return losses if objective.reduction == "none" else getattr(losses, objective.reduction)()
    classes = u.shape[-1] - 1
    rows = Rows.checked(target, objective, classes)
    if callable(phi):
        return rows.reduced(_callable_losses(phi, u, rows))
    probs = (torch.arange(classes, device=u.device) == rows.label[..., None]).to(u.dtype)
    if isinstance(objective.cost, Tensor):
        objective = objective._replace(cost=rows.only(objective.cost))
    return rows.reduced(_expected_losses(engine, u, probs, objective), weigh=False)


def _callable_losses(phi: Callable[[Tensor, Tensor], Tensor], u: Tensor, rows: Rows) -> Tensor:
    u, labels = u.reshape(-1, u.shape[-1]), rows.label.flatten()
    terms = [phi(u, labels), phi(u, torch.full_like(labels, u.shape[-1] - 1))]
    if terms[0].shape != labels.shape:
        raise ValueError(
            f"phi must return one loss a row, shaped {tuple(labels.shape)}, got "
            f"{tuple(terms[0].shape)}. Give it reduction='none'."
        )
    phi_label, phi_reject = (term.reshape(rows.label.shape) for term in terms)
    return phi_label + weighed(rows.mass(u.dtype), phi_reject)


def _checked(probs: Tensor, objective: Objective) -> Tensor:
    if objective.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to probability targets")
    if not probs.numel():
        return probs
    # One pass where it can be, but ONNX has no aminmax.
    low, high = probs.detach().aminmax() if can_read(probs) else (probs.min(), probs.max())
    zero = ranges.forbid(
        (low < -0.01) | (high > 1.01),
        "a floating-point target must hold probabilities, in [0, 1]. For a teacher's logits or "
        "log-probabilities, pass their softmax.",
    )
    for name, value in (("cost", objective.cost), ("q", objective.q)):
        if isinstance(value, Tensor):
            zero = zero + ranges.require(value, name, 1)
    return probs if can_read(zero) else probs + zero


def _shares(probs: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """The weight of each of the K + 1 Φ(u, j) in Σ_y probs[y] weight[y] L(u, y), and their sum."""
    smoothing = objective.smoothing
    if smoothing and objective.anchor == CHOW:  # as `F.cross_entropy` smooths
        probs, smoothing = (1 - smoothing) * probs + smoothing / probs.shape[-1], 0
    if objective.weight is not None:
        probs = probs * objective.weight
    total = probs.sum(-1)
    mass = ((1 - objective.cost) * total).to(probs.dtype)
    shares, total = torch.cat([probs, mass[..., None]], -1), total + mass
    if not smoothing:
        return shares, total
    return (1 - smoothing) * shares + (smoothing * total / shares.shape[-1])[..., None], total


def _weighed_sum(shares: Tensor, terms: Tensor) -> Tensor:
    if can_read(terms) and surely_finite(plain := (shares * terms).sum(-1)):
        return plain
    return weighed(shares, terms).sum(-1)


def _expected_losses(engine: Engine, u: Tensor, probs: Tensor, objective: Objective) -> Tensor:
    shares, total = _shares(probs, objective)
    if objective.phi != "least_squares":
        table = logits.statistics(engine, u, None, Columns(u.dim() - 1, 0, "none", -1))
        u, log_total = u - table[SHIFT].detach()[..., None], table[EXP_SUM].log()
        if objective.phi == "ce":  # linear in log p, which saves a pass
            return total * log_total - _weighed_sum(shares, u)
        u = u - log_total[..., None]
        if objective.phi != "squared":
            return _weighed_sum(shares, reference.phi_of_log_prob(u, objective))
        u = u.exp()
    return total * (u.square().sum(-1) + 1) - 2 * (shares * u).sum(-1)
