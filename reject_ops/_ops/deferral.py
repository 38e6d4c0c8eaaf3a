"""The loss of learning to defer, for any source."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments, ranges, reference
from .._core.dtypes import compute_dtype, in_compute_type
from .._core.objective import UNANCHORED, LossOptions, Objective
from .._core.rows import Rows, weighed
from .._core.statistics import RowStatistics, from_table
from .._core.table import Columns, fields_of
from .._core.tracing import whole
from . import early_rows, losses, routes, tables, whole_rows
from .losses import LossCall
from .routes import WHOLE_ROWS, Route
from .row_chunks import Job, Results
from .sources import Source

Fees = float | Sequence[float] | Tensor


class DeferralCall(NamedTuple):
    source: Source
    route: Route
    columns: Columns
    objective: Objective
    alpha: float
    target: Tensor
    right: Tensor  # (..., experts): the chance that each is right
    fee: Tensor | None  # (..., experts): the cost of consulting each


def _right(expert: Tensor, target: Tensor) -> Tensor:
    """(..., experts), as bools or probabilities."""
    if expert.is_complex():
        raise TypeError(
            f"expert must hold class indices, bools or probabilities, got {expert.dtype}"
        )
    answers = expert[..., None] if expert.shape == target.shape else expert
    if answers.dim() == 0 or answers.shape[:-1] != target.shape or answers.shape[-1] == 0:
        raise ValueError(
            f"expert is shaped {tuple(expert.shape)}; it must be {tuple(target.shape)}, or that "
            "and then the number of experts"
        )
    if answers.dtype == torch.bool or answers.is_floating_point():
        return answers
    return answers == target[..., None]


def _fee(fees: Fees, expert: Tensor, like: Tensor, objective: Objective) -> Tensor | None:
    """Shaped like `expert`; None where consulting is free."""
    if isinstance(fees, Sequence) and not isinstance(fees, str):
        each = (arguments.scalar_tensor(arguments.fraction("consult_cost", x), like) for x in fees)
        fees = torch.stack(list(each)).squeeze(0)
    fee = arguments.row_fractions("consult_cost", fees, tuple(expert.shape), like)
    if not isinstance(fee, Tensor) and fee == 0:
        return None
    if callable(objective.phi):
        raise ValueError("consult_cost needs a built-in phi; no one form is right for every other")
    return in_compute_type(arguments.scalar_tensor(fee, like), like).expand(expert.shape)


def check(
    source: Source, target: Tensor, expert: Tensor, alpha: float, fees: Fees, options: LossOptions
) -> LossCall | DeferralCall:
    like = source.like
    target = arguments.class_indices(target, source.rows, like.device)
    arguments.check_tensor("expert", expert := whole(expert), like.device)
    right = _right(expert, target)
    if not 0 <= alpha < float("inf"):
        raise ValueError(f"alpha must be finite and 0 or more, got {alpha}")
    experts = right.shape[-1]
    objective = arguments.objective(like, source.rows, source.classes(experts), 0.0, options)
    fee = _fee(fees, expert, like, objective)
    if right.is_floating_point():
        right = _checked(in_compute_type(right, like), "a floating-point expert", target, objective)
    if experts == 1 and alpha == 1 and fee is None:  # rejecting costs 1 where the expert is wrong
        cost = 1 - right if right.is_floating_point() else ~right
        return losses.check_loss(source, target, cost[..., 0], None, UNANCHORED, options)
    if fee is not None:
        fee = source.flat(_checked(fee.reshape(right.shape), "consult_cost", target, objective))
    target, right = source.flat(target), source.flat(in_compute_type(right, like))
    columns = source.columns(experts, objective.moment, objective.ignore_index)
    route = routes.for_deferral(source, objective, options.backend, target, right)
    return DeferralCall(source, route, columns, objective, alpha, target, right, fee)


def _checked(values: Tensor, name: str, target: Tensor, objective: Objective) -> Tensor:
    """In [0, 1], and 0 on the ignored rows."""
    values = torch.where(target[..., None] == objective.ignore_index, 0, values)
    return values + ranges.require(values, name, 1)


def _with_fees(row: RowStatistics, fee: Tensor, classes: int) -> RowStatistics:
    """With each fee added to the expert's odds, exp(u_j) / Σ exp(u_k) over the classes.

    CE trains those odds to the chance of being right, so the model's own go to that less the fee.
    Odds under 1 / K never win, and get less of the fee: a floor on one expert's odds would raise
    the others'.
    """
    tail, total = torch.stack(row.tail), row._replace(tail=()).logsumexp()
    stays = (fee == 0) | (tail == -torch.inf)
    own, fee = tail.masked_fill(stays, 0), fee.masked_fill(stays, 1)
    lift = fee.log() + torch.minimum(total, own + torch.full_like(total, classes).log())
    return row._replace(tail=tuple(fields_of(torch.where(stays, tail, own.logaddexp(lift)))))


def _terms(
    row: RowStatistics, right: Tensor, fee: Tensor | None, classes: int, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Φ at the label and at each expert, and the experts' weights. All have the rows last.

    The weight `right - fee` may be negative, which leaves only a bounded Φ bounded. CE and least
    squares get other forms, whose minimisers make the same decisions.
    """
    if fee is None:
        return reference.terms(row, classes, right, objective), right
    if objective.phi == "least_squares":
        terms = reference.terms(row, classes, right, objective)
        return torch.cat([terms, 2 * torch.stack(row.tail)]), torch.cat([right, fee])
    is_ce = objective.phi != "squared" and objective.q == 0
    if is_ce is not False:
        row = _with_fees(row, fee * is_ce, classes)
    return reference.terms(row, classes, right, objective), right - fee + fee * is_ce


def _loss(call: DeferralCall) -> Tensor:
    source, route, columns, objective, alpha, target, right, fee = call
    classes, chances = source.width - columns.tail, right.movedim(-1, 0)
    if route.plan is WHOLE_ROWS:
        assert callable(objective.phi)
        rows = Rows.checked(target, objective, classes)
        u = whole_rows.rows_of(source.held(target, columns.ignore_index), target, columns)
        entries = [rows.label, *(torch.full_like(target, classes + j) for j in range(columns.tail))]
        terms, shares = torch.stack(whole_rows.phi_at(objective.phi, u, entries)), chances
    else:
        compared = {"q": objective.q}
        if source.shards:
            places = torch.arange(1, columns.tail + 1, device=right.device)
            compared["expert"] = (right * places).sum(-1)
            compared["consult_cost"] = (0 * right if fee is None else fee * places).sum(-1)
        row = from_table(tables.table(route, source, target, columns, False, **compared))
        rows = Rows.checked(target, objective, classes)
        fees = None if fee is None else fee.movedim(-1, 0)
        terms, shares = _terms(row, chances, fees, classes, objective)
    own = torch.ones_like(chances[0])
    if alpha != 1:
        own = alpha + (1 - alpha) * (1 - chances).prod(0)
    return rows.reduced(weighed(torch.cat([own[None], shares]), terms).sum(0))


def _by_rows(call: DeferralCall) -> Tensor:
    source, route, columns, objective, alpha, target, right, fee = call
    inner, each = route.on_chunk(source.like), objective.for_chunks()

    def of_chunk(held: Source, target: Tensor, right: Tensor, fee: Tensor | None = None) -> Results:
        return (_loss(DeferralCall(held, inner, columns, each, alpha, target, right, fee)),)

    per_row = {"target": target, "right": right} | ({} if fee is None else {"fee": fee})
    job = Job(of_chunk, per_row, inner.in_pytorch)
    rows = Rows.checked(target, objective, source.width - columns.tail)
    divisor = rows.divisor(compute_dtype(source.like.dtype))
    return early_rows.loss(route, source, job, target, columns.ignore_index, divisor)[0]


def loss(call: LossCall | DeferralCall) -> Tensor:
    if isinstance(call, LossCall):
        return losses.loss(call)
    value = _by_rows(call) if call.route.by_rows else _loss(call)
    return call.source.shaped(value) if call.objective.reduction == "none" else value
