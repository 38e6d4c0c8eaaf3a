"""The loss in plain PyTorch: its definition, the kernels' check, and the path for other devices.

    L(u, y) = Φ(u, y) + (1 - cost) Φ(u, reject)

It has the kernels' shape: `reduce` turns each row into a table of a few numbers, `loss` sees only
those, and autograd does the expanding.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ._objective import Columns, FromLogProb, Objective, in_compute_type
from ._rows import Rows, surely_finite, weighed
from ._statistics import RowStatistics, from_table

_SMALLEST_Q = 1e-20  # below this, GCE equals CE to the last bit


def transformed(logits: Tensor, columns: Columns) -> Tensor:
    """The logits in the compute type, scaled and capped. A class masked with -inf stays so."""
    u = in_compute_type(logits, logits)
    if columns.softcap:
        capped = (u * (columns.scale / columns.softcap)).tanh() * columns.softcap
        return torch.where(u == -torch.inf, u.detach(), capped)
    return u if columns.scale == 1 else u * columns.scale


def reduce(
    logits: Tensor, target: Tensor | None, columns: Columns, shift: Tensor | None = None
) -> Tensor:
    """The fields of `RowStatistics`, stacked. `shift` replaces the rows' maxima."""
    u = logits.movedim(columns.dim, -1)
    classes = u.shape[-1] - columns.tail
    index = torch.arange(classes, device=u.device) + columns.first_class
    if target is None:
        is_label = index < 0
    else:
        is_label = index == target[..., None]
        u = torch.where(target[..., None] == columns.ignore_index, 0, u)
    u, tail = transformed(u, columns).split([classes, columns.tail], -1)

    lowest = torch.finfo(u.dtype).min
    if shift is None:
        shift = u.detach().amax(-1).clamp(min=lowest) if classes else u.detach().sum(-1) + lowest
    gaps = u - shift[..., None]
    exps = torch.where(is_label, 0, gaps.exp())
    exp_sum = extra = torch.zeros_like(shift)
    if columns.moment == "squares":
        extra = torch.where(is_label, 0, u).square().sum(-1)
    else:
        exp_sum = exps.sum(-1)
    if columns.moment == "exp_squared":
        extra = exps.square().sum(-1)
    elif columns.moment == "sum":
        extra = gaps.sum(-1)
    elif columns.moment == "argmax" and classes:
        extra = u.argmax(-1).to(u.dtype)
    label_logit = torch.where(is_label, u, 0).sum(-1)
    table = torch.stack([shift, exp_sum, extra, label_logit, *tail.unbind(-1)])
    return table if target is None else torch.where(target == columns.ignore_index, 0, table)


def _one_minus_exp(x: Tensor) -> Tensor:
    # Autograd takes expm1's derivative as its result plus 1, which is 0 far below zero.
    return torch.where(x > -1, -x.expm1(), 1 - x.exp())


def phi_of_log_prob(log_p: Tensor, objective: Objective) -> Tensor:
    """Φ(u, j) for the losses that depend on log p_j alone."""
    q = objective.q
    if isinstance(objective.phi, FromLogProb):
        result = objective.phi.fn(log_p)
        if result.shape != log_p.shape:
            raise ValueError(
                f"FromLogProb's function must work elementwise, but it turned shape "
                f"{tuple(log_p.shape)} into {tuple(result.shape)}"
            )
        return result
    if objective.phi == "ce":
        return -log_p
    if not isinstance(q, Tensor):
        return _one_minus_exp(q * log_p) / q if q > _SMALLEST_Q else -log_p
    floored = q.to(log_p.dtype).clamp(min=_SMALLEST_Q)
    return torch.where(q > _SMALLEST_Q, _one_minus_exp(floored * log_p) / floored, -log_p)


def _softmax(row: RowStatistics, anchored: bool) -> tuple[Tensor, Tensor, Tensor]:
    """top, log p at the label and the reject entry, and log_total; see `Softmax`."""
    top, gaps, log_total = (row._replace(tail=()) if anchored else row).softmax()
    if not anchored:
        return top, gaps - log_total, log_total
    # The offset is the log odds of rejecting, and the classes share what is left.
    odds = row.tail[0] * torch.where(
        row.tail[0] == torch.inf, torch.nan, 1
    )  # an overflow must show
    log_total = log_total - logsigmoid(-odds)
    return top, torch.stack([gaps[0] - log_total, logsigmoid(odds)]), log_total


def _phi(row: RowStatistics, classes: int, mass: float | Tensor, objective: Objective) -> Tensor:
    """Φ(u, y) and Φ(u, reject), stacked. Flipping a stack gives each term the other's entry."""
    if objective.phi == "least_squares":
        scores = torch.stack([row.label_logit, *row.tail])
        return row.extra + (scores - 1).square() + scores.flip(0).square()

    top, log_p, log_total = _softmax(row, objective.anchored)
    if objective.phi == "squared":
        others = row.extra * (2 * (row.shift - top - log_total)).exp()
        return others + _one_minus_exp(log_p).square() + (2 * log_p).exp().flip(0)
    if isinstance(objective.phi, FromLogProb) and not surely_finite(log_p):
        # Its slope at -inf may be NaN, which a weight of 0 would not cancel.
        stand_in = torch.where(log_p[1].isinf() & (mass == 0), -1e4, log_p[1])
        log_p = torch.stack([log_p[0], stand_in])
    terms = phi_of_log_prob(log_p, objective)
    if not objective.smoothing:
        return terms
    keep = 1 - objective.smoothing
    uniform = -(row.extra + classes * (row.shift - top - log_total) + log_p[1]) / (classes + 1)
    return keep * terms + objective.smoothing * uniform if keep else uniform.expand_as(terms)


def loss(table: Tensor, rows: Rows, reject_logit: Tensor | None, classes: int) -> Tensor:
    """The loss from a table of statistics."""
    row = from_table(table)
    if reject_logit is not None:
        row = row._replace(tail=(rows.only(reject_logit),))
    mass = rows.mass(table.dtype)
    phi_label, phi_reject = _phi(row, classes, mass, rows.objective)
    return rows.reduced(phi_label + weighed(mass, phi_reject))
