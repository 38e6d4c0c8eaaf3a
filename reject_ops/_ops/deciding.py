"""The decisions and the summary of any source. Each is checked first, and then run."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments, decision, ranges
from .._core.decision import ANCHORED, CHOW, LOGITS, Decision
from .._core.layer import Layer
from .._core.summary import Summary
from .._core.table import EXP_SUM, MOST_INDEXED, SUMMARY, Columns
from .._kernels import native
from . import losses, routes, tables
from .called import Called
from .losses import LossCall
from .routes import DIRECT, Route
from .sources import Source

_NOT_PROBABILITIES = (
    "probs must be probabilities over the classes: not negative, and summing to at most 1 in each "
    "row. For logits or log-probabilities, pass their softmax."
)


class DecisionCall(NamedTuple):
    source: Source
    reject: float | Tensor | None
    columns: Columns
    rule: int
    route: Route


def _detached(source: Source) -> Source:
    """And wide enough for the table to hold a class."""
    data = source.data
    if isinstance(data, Called) and source.width <= MOST_INDEXED:
        return source._replace(data=data._replace(hidden=data.hidden.detach(), parameters={}))
    if isinstance(data, Layer):
        if source.width > MOST_INDEXED and source.like.dtype != torch.float64:
            raise ValueError(f"a layer of over 2^24 classes needs float64, got {source.width}")
        hidden, weight, bias = data
        layer = Layer(hidden.detach(), weight.detach(), None if bias is None else bias.detach())
        return source._replace(data=layer, gradient_samples=0)
    if source.width > MOST_INDEXED or isinstance(data, Called):
        return source._replace(data=(data := source.held().detach().double()), like=data)
    return source._replace(data=data.detach()) if data.requires_grad else source


def check_decision(
    source: Source, reject: float | Tensor | None, tail: int, rule: int, backend: str = "auto"
) -> DecisionCall:
    """`reject` is the reject logit, or for Chow's rule 1 - cost; None where there is a tail."""
    source = _detached(source)
    source.classes(tail)
    if isinstance(reject, Tensor):
        if rule == CHOW and not reject.dim():
            reject = reject.expand(source.rows)
        reject = arguments.row_logits("reject_logit", reject.detach(), source.rows, source.like)
    columns = source.columns(tail, decision.moment_for(rule))
    return DecisionCall(source, reject, columns, rule, routes.for_decision(source, backend, reject))


def check_prediction(
    source: Source, reject_logit: Tensor | None, anchored: bool, backend: str = "auto"
) -> DecisionCall:
    if anchored:
        arguments.check_anchor(reject_logit)
    if reject_logit is not None:
        arguments.check_tensor("reject_logit", reject_logit)
    tail, rule = int(reject_logit is None), ANCHORED if anchored else LOGITS
    return check_decision(source, reject_logit, tail, rule, backend)


def decide(call: DecisionCall) -> Decision:
    source, reject, columns, rule, route = call
    if route.engine is DIRECT and route.holds_logits and decides_natively(source):
        logits = source.held()
        if source.is_flat and len(source.rows) != 1:
            logits = logits.view(*source.rows, source.width)
            columns = columns._replace(dim=len(source.rows))
        if (found := native.decide(logits, reject, columns, rule)) is not None:
            return found
        columns = call.columns
    compared = source.flat(reject) if isinstance(reject, Tensor) else reject
    table = source.shaped(tables.table(route, source, None, columns, reject_logit=compared))
    if rule == CHOW:  # rounding may take a row a little past 1
        best = decision.best_logit(table)
        bad = (best < 0) | (best > 1.01) | (table[EXP_SUM] > 1.1)
        table = table + ranges.forbid(bad, _NOT_PROBABILITIES)
    return decision.from_table(table, reject, rule)


def loss_and_decision(step: LossCall, call: DecisionCall) -> tuple[Tensor, Decision]:
    """Both from one pass. `call` is a prediction on the step's source, which may be `heated`.

    An ignored row is rejected, with label 0 and a NaN margin.
    """
    loss, table = losses.watched_loss(step, call.columns)
    return loss, decision.from_table(table, call.reject, call.rule)


def decides_natively(source: Source) -> bool:
    return source.like.is_cpu and source.shards is None


class SummaryCall(NamedTuple):
    source: Source
    route: Route


def check_summary(source: Source, backend: str = "auto") -> SummaryCall:
    """Every column of the source is a class."""
    source.classes(0)
    return SummaryCall(source := _detached(source), routes.for_decision(source, backend))


def summarise(call: SummaryCall) -> Summary:
    source = call.source
    table = tables.table(call.route, source, None, source.columns(0, SUMMARY))
    return Summary.from_table(source.shaped(table))


def loss_and_summary(step: LossCall, call: SummaryCall) -> tuple[Tensor, Summary]:
    """As `loss_and_decision`. An ignored row has label 0, and NaN for its odds and gaps."""
    loss, table = losses.watched_loss(step, call.source.columns(0, SUMMARY))
    return loss, Summary.from_table(table)


def run(call: DecisionCall | SummaryCall) -> Decision | Summary:
    return decide(call) if isinstance(call, DecisionCall) else summarise(call)


def run_with_loss(
    step: LossCall, call: DecisionCall | SummaryCall
) -> tuple[Tensor, Decision | Summary]:
    if isinstance(call, DecisionCall):
        return loss_and_decision(step, call)
    return loss_and_summary(step, call)
