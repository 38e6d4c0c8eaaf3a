"""The loss and the row statistics of any source. Each is checked first, and then run."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments, ranges, reference
from .._core.layer import Layer
from .._core.objective import UNANCHORED, LossOptions, power_for
from .._core.rows import Rows, none_ignored
from .._core.statistics import RowStatistics, from_table
from .._core.table import EXP_SUM, Columns
from .._kernels.native import Task
from . import linear, logits, routes, tables, whole_rows
from .routes import FUSED, TABLE, Route
from .sources import Source


class LossCall(NamedTuple):
    source: Source
    task: Task
    route: Route
    inplace: bool


def check_loss(
    source: Source,
    target: Tensor,
    cost: float | Tensor,
    reject_logit: Tensor | None,
    anchor: int,
    options: LossOptions,
    inplace: bool = False,
) -> LossCall:
    like, rows, tail = source.like, source.rows, int(reject_logit is None)
    classes = source.classes(tail)
    reject_logit = arguments.row_logits("reject_logit", reject_logit, rows, like)
    objective = arguments.objective(like, rows, classes, cost, options, anchor)
    if anchor != UNANCHORED:
        arguments.check_anchor(reject_logit, options.phi)
    dim = len(rows) if source.is_flat else source.dim
    target = arguments.targets(target, rows, dim, classes, like)
    if source.is_flat:
        target = source.flat(target)
        reject_logit = None if reject_logit is None else source.flat(reject_logit)
        if isinstance(objective.cost, Tensor) and objective.cost.dim():
            objective = objective._replace(cost=source.flat(objective.cost))
    moment = objective.moment
    power = power_for(objective.q) if moment == "exp_power" else 1.0
    columns = source.columns(tail, moment, objective.ignore_index, power)
    task = Task(target, reject_logit, columns, objective)
    return LossCall(source, task, routes.for_loss(source, task, options.backend), inplace)


def _loss(call: LossCall, watch: Columns | None) -> tuple[Tensor, Tensor | None]:
    """Only the chunk loop takes a watch."""
    source, task, route, inplace = call
    target, reject_logit, columns, objective = task
    watched = None
    if route.plan is FUSED:
        if isinstance(source.data, Layer) and not route.holds_logits:
            value, watched = linear.loss(route.engine, source.data, task, source.scratch, watch)
        else:
            value = logits.loss(
                route.engine, source.held(target, columns.ignore_index), task, inplace
            )
    elif route.plan is TABLE:
        compared = {"cost": objective.cost, "q": objective.q, "reject_logit": reject_logit}
        if watch is None:
            table = tables.table(route, source, target, columns, inplace, **compared)
        else:
            table, watched = tables.watched_table(route, source, target, columns, watch, **compared)
        classes = source.width - columns.tail
        value = reference.loss(
            table, Rows.checked(target, objective, classes), reject_logit, classes
        )
    else:
        value = whole_rows.loss(route.engine, source, task)
    return source.shaped(value) if objective.reduction == "none" else value, watched


def loss(call: LossCall) -> Tensor:
    return _loss(call, None)[0]


def watched_loss(call: LossCall, watch: Columns) -> tuple[Tensor, Tensor]:
    """The loss, and the table that `watch` reads from the same logits, without a gradient.

    An ignored row has no logits, so it reads as a row of NaN would.
    """
    source, route, ignore_index = (
        call.source,
        routes.with_watch(call.route),
        call.task.columns.ignore_index,
    )
    labels = None if call.task.target.is_floating_point() else call.task.target
    if route.holds_logits:
        held = source.held(labels, ignore_index)
        value = loss(call._replace(source=source._replace(data=held)))
        detached = source._replace(data=held.detach(), hidden=None)
        watched = tables.table(route, detached, None, watch)
    else:
        value, found = _loss(call, watch)
        assert found is not None
        watched = found
    if labels is not None and not none_ignored(labels, ignore_index):
        ignored = labels == ignore_index
        watched = torch.where(ignored, 0, watched)
        watched[EXP_SUM].masked_fill_(ignored, torch.nan)
    return value, source.shaped(watched)


class StatisticsCall(NamedTuple):
    source: Source
    target: Tensor | None
    columns: Columns
    route: Route


def check_statistics(
    source: Source,
    target: Tensor | None,
    tail: int,
    moment: str | None,
    ignore_index: int,
    backend: str,
) -> StatisticsCall:
    if moment not in (None, "exp_squared", "sum"):
        raise ValueError(f"moment must be None, 'exp_squared' or 'sum', got {moment!r}")
    if tail < 0:
        raise ValueError(f"tail must be 0 or more, got {tail}")
    classes = source.classes(tail)
    if target is not None:
        target = source.flat(arguments.class_indices(target, source.rows, source.like.device))
        if source.shards is None:  # ranks check theirs together
            target = ranges.checked_target(target, classes, ignore_index)
    columns = source.columns(tail, moment or "none", ignore_index)
    return StatisticsCall(source, target, columns, routes.for_table(source, backend, target))


def statistics(call: StatisticsCall, **per_row: Tensor) -> RowStatistics:
    table = tables.table(call.route, call.source, call.target, call.columns, False, **per_row)
    return from_table(call.source.shaped(table), labelled=call.target is not None)
