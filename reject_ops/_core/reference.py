"""The loss in plain PyTorch: its definition, the kernels' check, and the path for other devices.

    L(u, y) = Φ(u, y) + (1 - cost) Φ(u, reject)

It has the kernels' shape: `reduce` turns each row into a table of a few numbers, `loss` sees only
those, and autograd does the expanding. `expand` serves where no graph is kept.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .dtypes import in_compute_type
from .labels import Mixture
from .objective import CHOW, FromLogProb, Objective, power_for
from .rows import Rows, surely_finite, weighed
from .statistics import RowStatistics, from_table
from .table import EXP_SUM, EXTRA, LABEL, SHIFT, SUMMARY, TAIL, Columns

_SMALLEST_Q = 1e-20  # below this, GCE equals CE to the last bit


def transformed(logits: Tensor, columns: Columns) -> Tensor:
    """The logits in the compute type, scaled and capped. A class masked with -inf stays so."""
    u, scale = in_compute_type(logits, logits), columns.scale
    if columns.softcap:
        capped = (u * (scale / columns.softcap)).tanh() * columns.softcap
        return torch.where(u == -torch.inf, u.detach(), capped)
    return u * scale if isinstance(scale, Tensor) or scale != 1 else u


def _is_label(u: Tensor, classes: int, target: Tensor | None, columns: Columns) -> Tensor:
    index = torch.arange(classes, device=u.device) + columns.first_class
    return index < 0 if target is None else index == target[..., None]


def picked_columns(logits: Tensor, target: Tensor, columns: Columns) -> tuple[Tensor, Tensor]:
    """(..., M): a class column for each picked class, and whether it is that class and counts."""
    assert columns.picked is not None
    local = columns.picked.movedim(0, -1) - columns.first_class
    index = local.clamp(0, logits.shape[columns.dim] - columns.tail - 1).contiguous()
    return index, (index == local) & (target[..., None] != columns.ignore_index)


def picked_logits(logits: Tensor, target: Tensor | None, columns: Columns) -> Tensor:
    """The table's last fields."""
    assert columns.picked is not None and target is not None
    if logits.shape[columns.dim] == columns.tail:
        return in_compute_type(torch.zeros_like(columns.picked), logits)
    index, is_here = picked_columns(logits, target, columns)
    found = logits.movedim(columns.dim, -1).gather(-1, index)
    return torch.where(is_here, in_compute_type(found, logits), 0).movedim(-1, 0)


def reduce(
    logits: Tensor, target: Tensor | None, columns: Columns, shift: Tensor | None = None
) -> Tensor:
    """The table of statistics. `shift` replaces the rows' maxima."""
    moment = columns.moment
    if moment == SUMMARY:
        best = reduce(logits, None, columns._replace(moment="argmax_alone"))[EXTRA]
        rest = columns._replace(moment="runners_up", first_class=0, ignore_index=-1)
        return torch.cat([reduce(logits, best.long(), rest), best[None]])
    if columns.picked is not None:
        wide = in_compute_type(logits, logits)  # so that the two gradients are summed unrounded
        sums = reduce(wide, target, columns._replace(picked=None), shift)
        return torch.cat([sums, picked_logits(wide, target, columns)])
    u = logits.movedim(columns.dim, -1)
    classes = u.shape[-1] - columns.tail
    is_label = _is_label(u, classes, target, columns)
    if target is not None:
        u = torch.where(target[..., None] == columns.ignore_index, 0, u)
    u, tail = transformed(u, columns), []
    if columns.tail:
        u, rest = u.split([classes, columns.tail], -1)
        tail = list(rest.unbind(-1))

    label_logit = torch.where(is_label, u, 0).sum(-1)
    exp_sum = extra = torch.zeros_like(label_logit)
    if moment == "runners_up":
        u = torch.where(is_label, -torch.inf, u)
    if shift is None:
        shift = extra - torch.inf
        if classes and moment in ("argmax", "argmax_alone"):
            shift, index = torch.where(u.isnan(), -torch.inf, u.detach()).max(-1)
            extra = index.to(u.dtype)
        elif classes:
            shift = u.detach().amax(-1)
        shift = shift.clamp(min=torch.finfo(u.dtype).min)

    if moment == "logit_squares":
        extra = torch.where(is_label, 0, u).square().sum(-1)
    elif moment == "argmax_alone":
        exp_sum = torch.where(u == -torch.inf, 0, u.abs()).sum(-1)
    else:
        gaps = u - shift[..., None]
        exps = torch.where(is_label, 0, gaps.exp())
        exp_sum = exps.sum(-1)
    if moment == "exp_squared":
        extra = exps.square().sum(-1)
    elif moment == "exp_power":
        extra = torch.where(is_label, 0, (gaps * columns.power).exp()).sum(-1)
    elif moment == "sum":
        extra = gaps.sum(-1)
    elif moment == "runners_up":
        extra = torch.where(exps > 0, exps * gaps, 0).sum(-1)
    table = torch.stack([shift, exp_sum, extra, label_logit, *tail])
    return table if target is None else torch.where(target == columns.ignore_index, 0, table)


def expand(
    logits: Tensor, target: Tensor | None, columns: Columns, table: Tensor, scale: float | Tensor
) -> Tensor:
    """`scale` times the gradient that a table of derivatives stands for, entry by entry."""
    stored = logits.movedim(columns.dim, -1)
    u, moment, width = transformed(stored, columns), columns.moment, stored.shape[-1]
    derivative = (table * scale)[..., None]
    gaps = u - table[SHIFT][..., None]
    gradient, at_label = derivative[EXP_SUM] * gaps.exp(), derivative[LABEL]
    if moment == "logit_squares":
        gradient = 2 * derivative[EXTRA] * u
    elif moment == "sum":
        gradient, at_label = gradient + derivative[EXTRA], at_label + derivative[EXTRA]
    elif moment != "none":
        power = 2 if moment == "exp_squared" else columns.power
        gradient = gradient + power * derivative[EXTRA] * (gaps * power).exp()
    gradient = torch.where(_is_label(u, width, target, columns), at_label, gradient)
    from_end = width - torch.arange(width, device=u.device)
    for j in range(columns.tail):
        gradient = torch.where(from_end == columns.tail - j, derivative[TAIL + j], gradient)
    if columns.softcap:
        gradient = gradient * (1 - (u / columns.softcap).clamp(min=-1).square())
    gradient = gradient * columns.scale
    if target is not None:
        gradient = torch.where(target[..., None] == columns.ignore_index, 0, gradient)
    return gradient.to(logits.dtype).movedim(-1, columns.dim)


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
    odds = row.tail[0] * (1 + 0 * row.tail[0].detach().clamp(min=0))  # an overflow shows as NaN
    log_total = log_total - logsigmoid(-odds)
    return top, torch.stack([gaps[0] - log_total, logsigmoid(odds)]), log_total


def _powered(row: RowStatistics, power: float | Tensor) -> RowStatistics:
    """Of the anchored row of log-probabilities, times `power`; `extra` holds "exp_power"."""
    top, gaps, log_total = row._replace(tail=()).softmax()
    others = row.extra * ((row.shift - top) * power).exp()
    reject = (row.tail[0] + log_total) * power
    return RowStatistics(torch.zeros_like(row.shift), others, others, gaps[0] * power, (reject,))


def _sums_of_the_others(stack: Tensor) -> Tensor:
    """For each entry of a stack. Taking it from the total would lose them beside a large one."""
    if stack.shape[0] == 2:
        return stack.flip(0)
    zero = torch.zeros_like(stack[:1])
    before, after = (torch.cat([zero, x[:-1]]).cumsum(0) for x in (stack, stack.flip(0)))
    return before + after.flip(0)


def terms(row: RowStatistics, classes: int, mass: float | Tensor, objective: Objective) -> Tensor:
    """Φ at the label and at each column of the tail, stacked. `mass` will weigh the latter."""
    if objective.phi == "least_squares":
        scores = torch.stack([row.label_logit, *row.tail])
        return row.extra + (scores - 1).square() + _sums_of_the_others(scores.square())

    anchored = bool(objective.anchor)
    if objective.moment == "exp_power":
        row, anchored = _powered(row, power_for(objective.q)), False
    top, log_p, log_total = _softmax(row, anchored)
    if objective.phi == "squared":
        others = row.extra * (2 * (row.shift - top - log_total)).exp()
        return others + _one_minus_exp(log_p).square() + _sums_of_the_others((2 * log_p).exp())
    if isinstance(objective.phi, FromLogProb) and not surely_finite(log_p):
        # Its slope at -inf may be NaN, which a weight of 0 would not cancel.
        stand_in = torch.where(log_p[1:].isinf() & (mass == 0), -1e4, log_p[1:])
        log_p = torch.cat([log_p[:1], stand_in])
    plain = phi_of_log_prob(log_p, objective)
    if not objective.smoothing:
        return plain
    keep = 1 - objective.smoothing
    uniform = -(row.extra + classes * (row.shift - top - log_total))
    if objective.anchor == CHOW:
        label_term = objective.smoothing * uniform / classes + (keep * plain[0] if keep else 0)
        return torch.stack([label_term, plain[1]])
    uniform = (uniform - log_p[1]) / (classes + 1)
    return keep * plain + objective.smoothing * uniform if keep else uniform.expand_as(plain)


def _statistics(table: Tensor, rows: Rows, reject_logit: Tensor | None) -> RowStatistics:
    row = from_table(table)
    return row if reject_logit is None else row._replace(tail=(rows.only(reject_logit),))


def _losses(row: RowStatistics, rows: Rows, classes: int) -> Tensor:
    mass = rows.mass(row.shift.dtype)
    phi_label, phi_reject = terms(row, classes, mass, rows.objective)
    return phi_label + weighed(mass, phi_reject)


def loss(table: Tensor, rows: Rows, reject_logit: Tensor | None, classes: int) -> Tensor:
    """The loss from a table of statistics."""
    return rows.reduced(_losses(_statistics(table, rows, reject_logit), rows, classes))


def _relabelled(
    row: RowStatistics, logits: Tensor, kept: Tensor, columns: Columns
) -> RowStatistics:
    """The statistics with each of `logits`, (M, ...), as the label; but for those `kept`."""
    logits = torch.where(kept, row.shift, logits)

    def swapped(total: Tensor, term: Callable[[Tensor], Tensor]) -> Tensor:
        return total + torch.where(kept, 0, term(row.label_logit) - term(logits))

    def powers(power: float | Tensor) -> Callable[[Tensor], Tensor]:
        return lambda u: ((u - row.shift) * power).exp()

    extra = row.extra
    if columns.moment == "logit_squares":
        extra = swapped(extra, torch.square)
    elif columns.moment in ("exp_squared", "exp_power"):
        extra = swapped(extra, powers(2 if columns.moment == "exp_squared" else columns.power))
    exp_sum, label_logit = (
        swapped(row.exp_sum, powers(1)),
        torch.where(kept, row.label_logit, logits),
    )
    tail = tuple(column.expand_as(logits) for column in row.tail)
    return RowStatistics(row.shift, exp_sum, extra, label_logit, tail)


def mixed_loss(
    table: Tensor,
    mixture: Mixture,
    columns: Columns,
    objective: Objective,
    reject_logit: Tensor | None,
    classes: int,
) -> Tensor:
    """The weighted sum of each label's loss, from a table that has picked them."""
    label, labels, shares = mixture.checked(objective, classes)
    rows, count = Rows.of(label, objective._replace(weight=None)), labels.shape[0]
    row, stored = _statistics(table[:-count], rows, reject_logit), table[-count:]
    masked = (shares == 0) & (stored == -torch.inf)  # where Φ's slope may be NaN
    kept = (labels == label) | masked
    each = _relabelled(row, transformed(stored, columns), kept, columns)
    losses = weighed(shares, _losses(each, rows, classes)).sum(0)
    if objective.anchor == CHOW and objective.smoothing:
        # As `F.cross_entropy` smooths: by the same amount, whatever the shares sum to.
        uniform = rows._replace(objective=rows.objective._replace(smoothing=1.0))
        rest = (1 - shares.sum(0)) * objective.smoothing
        losses = losses + weighed(rest, _losses(row, uniform, classes))
    return rows.reduced(losses)
