"""The losses that need whole rows in PyTorch: any callable Φ, and the definition of
soft targets."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core import ranges, reference
from .._core.labels import Mixture
from .._core.objective import CHOW, Objective
from .._core.rows import Rows, surely_finite, weighed, without_ignored
from .._core.table import EXP_SUM, SHIFT, Columns, fields_of
from .._core.tracing import can_read
from .._kernels.native import Task
from .logits import statistics
from .routes import REFERENCE, Engine


def rows_of(logits: Tensor, labels: Tensor | None, columns: Columns) -> Tensor:
    """(..., columns) in the compute type, with the ignored rows zeroed."""
    u = logits.movedim(columns.dim, -1)
    if labels is not None:
        u = without_ignored(u, labels, columns.ignore_index)
    return reference.transformed(u, columns)


def _with_reject(u: Tensor, task: Task, labels: Tensor | None) -> Tensor:
    """(..., K + 1), as Φ takes them."""
    if (reject := task.reject_logit) is None:
        return u
    if labels is not None:
        reject = Rows.of(labels, task.objective).only(reject)
    if task.objective.anchor:
        u = u - u.detach().amax(-1, keepdim=True)  # or large logits swallow the offset
        reject = reject + u.logsumexp(-1)
    u = torch.cat([u, reject[..., None]], -1)
    return u * task.columns.power if task.columns.moment == "exp_power" else u


def loss(engine: Engine, logits: Tensor, task: Task) -> Tensor:
    target, objective, phi = task.target, task.objective, task.objective.phi
    if target.is_floating_point():
        u = _with_reject(rows_of(logits, None, task.columns), task, None)
        losses = _expected_losses(engine, u, _checked(target.to(u.dtype), objective), objective)
        return losses if objective.reduction == "none" else getattr(losses, objective.reduction)()

    classes = logits.shape[task.columns.dim] - task.columns.tail
    if task.shares is None:
        rows = Rows.checked(target, objective, classes)
        label, labels, shares = target, rows.label[None], None
    else:
        mixture = Mixture.of(target, task.shares, objective.ignore_index)
        unweighted = objective._replace(weight=None)
        label, labels, shares = mixture.checked(objective if callable(phi) else unweighted, classes)
        rows = Rows.of(label, unweighted)
        labels = rows.only(labels)
    u = _with_reject(rows_of(logits, label, task.columns), task, label)
    if callable(phi):
        *each, rejecting = phi_at(phi, u, [*fields_of(labels), torch.full_like(label, classes)])
        losses = torch.stack(each) + weighed(rows.mass(u.dtype), rejecting)
        return rows.reduced(losses[0] if shares is None else weighed(shares, losses).sum(0))
    shares = torch.ones_like(labels, dtype=u.dtype) if shares is None else shares
    probs = u.new_zeros(*label.shape, classes).scatter_add(
        -1, labels.movedim(0, -1), shares.movedim(0, -1)
    )
    if isinstance(objective.cost, Tensor):
        objective = objective._replace(cost=rows.only(objective.cost))
    return rows.reduced(_expected_losses(engine, u, probs, objective), weigh=False)


def definition(logits: Tensor, task: Task) -> Tensor:
    """The loss of a soft target in plain PyTorch, differentiable to any order."""
    if task.shares is None:
        return loss(REFERENCE, logits, task)
    mixture = Mixture.of(task.target, task.shares, task.objective.ignore_index)
    columns = task.columns._replace(picked=mixture.labels)
    table = reference.reduce(logits, mixture.label, columns)
    classes = logits.shape[columns.dim] - columns.tail
    return reference.mixed_loss(table, mixture, columns, task.objective, task.reject_logit, classes)


def phi_at(
    phi: Callable[[Tensor, Tensor], Tensor], u: Tensor, entries: list[Tensor]
) -> list[Tensor]:
    """A callable Φ(u, j) for each j of `entries`. Each call gets a copy, which it may edit."""
    u = u.reshape(-1, u.shape[-1])
    terms = [phi(u.clone(memory_format=torch.contiguous_format), j.flatten()) for j in entries]
    if terms[0].shape != u.shape[:1]:
        raise ValueError(
            f"phi must return one loss a row, shaped {tuple(u.shape[:1])}, got "
            f"{tuple(terms[0].shape)}. Give it reduction='none', and no tensor with an entry "
            "for each row of the batch, since a layer's rows come in chunks."
        )
    return [term.reshape(entries[0].shape) for term in terms]


def _checked(probs: Tensor, objective: Objective) -> Tensor:
    probs = ranges.checked_shares(probs, "a floating-point target")
    for name, value in (("cost", objective.cost), ("q", objective.q)):
        if isinstance(value, Tensor) and not can_read(zero := ranges.require(value, name, 1)):
            probs = probs + zero
    return probs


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
        table = statistics(engine, u, None, Columns(u.dim() - 1, 0, "none", -1))
        u, log_total = u - table[SHIFT].detach()[..., None], table[EXP_SUM].log()
        if objective.phi == "ce":  # linear in log p, which saves a pass
            return total * log_total - _weighed_sum(shares, u)
        u = u - log_total[..., None]
        if objective.phi != "squared":
            return _weighed_sum(shares, reference.phi_of_log_prob(u, objective))
        u = u.exp()
    return total * (u.square().sum(-1) + 1) - 2 * (shares * u).sum(-1)
