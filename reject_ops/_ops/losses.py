"""The loss and the row statistics of any source. Each is checked first, and then run."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments, ranges, reference
from .._core.dtypes import compute_dtype
from .._core.labels import Mixture, Target
from .._core.layer import Layer
from .._core.objective import UNANCHORED, LossOptions, power_for
from .._core.rows import Rows, none_ignored
from .._core.statistics import RowStatistics, from_table
from .._core.table import EXP_SUM, Columns
from .._kernels.native import Task
from . import early_rows, linear, linear_soft, logits, routes, soft, tables, whole_rows
from .routes import COMPILER, FUSED, SOFT, TABLE, Route
from .row_chunks import Job, Results
from .sources import Source


class LossCall(NamedTuple):
    source: Source
    task: Task
    route: Route
    inplace: bool


def check_loss(
    source: Source,
    target: Target,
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
    shares = None
    if isinstance(target, tuple):
        target, shares = arguments.weighted_labels(target, rows, dim, like)
    elif (target := arguments.targets(target, rows, dim, classes, like)).is_floating_point():
        arguments.check_probabilities(objective)
    if source.is_flat:
        target = source.flat(target)
        shares = None if shares is None else source.flat(shares)
        reject_logit = None if reject_logit is None else source.flat(reject_logit)
        if isinstance(objective.cost, Tensor) and objective.cost.dim():
            objective = objective._replace(cost=source.flat(objective.cost))
    moment = objective.moment
    power = power_for(objective.q) if moment == "exp_power" else 1.0
    columns = source.columns(tail, moment, objective.ignore_index, power)
    task = Task(target, reject_logit, columns, objective, shares)
    return LossCall(source, task, routes.for_loss(source, task, options.backend), inplace)


def _from_table(call: LossCall, watch: Columns | None) -> tuple[Tensor, Tensor | None]:
    source, (label, reject_logit, columns, objective, shares), route, inplace = call
    classes, mixture, watched = source.width - columns.tail, None, None
    compared = {"cost": objective.cost, "q": objective.q, "reject_logit": reject_logit}
    if shares is not None:
        mixture = Mixture.of(label, shares, objective.ignore_index)
        label, columns = mixture.label, columns._replace(picked=mixture.labels)
        if source.shards:
            compared.update(label=mixture.labels.sum(0), weight=mixture.shares.square().sum(0))
    if watch is None:
        table = tables.table(route, source, label, columns, inplace, **compared)
    else:
        table, watched = tables.watched_table(route, source, label, columns, watch, **compared)
    if mixture is None:
        rows = Rows.checked(label, objective, classes)
        return reference.loss(table, rows, reject_logit, classes), watched
    return reference.mixed_loss(table, mixture, columns, objective, reject_logit, classes), watched


def _by_rows(call: LossCall, watch: Columns | None) -> tuple[Tensor, Tensor | None]:
    """The loss on logits, for each chunk of a layer's rows."""
    source, task, route, _ = call
    if route.is_early and route.engine is COMPILER and watch is None:
        assert isinstance(source.data, Layer)
        return linear_soft.loss(source.data, task, source.scratch), None
    inner, columns, objective = route.on_chunk(source.like), task.columns, task.objective
    per_row = {"target": task.target, "reject_logit": task.reject_logit, "shares": task.shares}
    each = objective.for_chunks()
    if isinstance(objective.cost, Tensor) and objective.cost.dim():
        per_row["cost"], each = objective.cost, each._replace(cost=0.0)

    def of_chunk(
        held: Source,
        target: Tensor,
        reject_logit: Tensor | None = None,
        shares: Tensor | None = None,
        cost: Tensor | None = None,
    ) -> Results:
        own = each if cost is None else each._replace(cost=cost)
        losses = loss(
            LossCall(held, Task(target, reject_logit, columns, own, shares), inner, False)
        )
        if watch is None:
            return (losses,)
        return losses, logits.statistics(inner.engine, held.held().detach(), None, watch)

    labels = task.labels()
    rows = Rows.checked(
        torch.zeros_like(task.target[:, 0], dtype=torch.int64) if labels is None else labels,
        objective if labels is task.target else objective._replace(weight=None),
        source.width - columns.tail,
    )
    divisor = rows.divisor(compute_dtype(source.like.dtype))
    given = {name: value for name, value in per_row.items() if value is not None}
    job = Job(of_chunk, given, inner.in_pytorch)
    value, *watched = early_rows.loss(route, source, job, labels, columns.ignore_index, divisor)
    return value, watched[0] if watched else None


def _loss(call: LossCall, watch: Columns | None) -> tuple[Tensor, Tensor | None]:
    """Only a layer whose logits are not held takes a watch."""
    source, task, route, inplace = call
    plan, watched = route.plan, None
    if route.by_rows:
        value, watched = _by_rows(call, watch)
    elif plan is TABLE:
        value, watched = _from_table(call, watch)
    elif not route.holds_logits and isinstance(source.data, Layer):
        value, watched = linear.loss(route.engine, source.data, task, source.scratch, watch)
    else:
        held = source.data
        if not isinstance(held, Tensor):
            held = source.held(task.labels(), task.columns.ignore_index)
        if plan is FUSED:
            value = logits.loss(route.engine, held, task, inplace)
        elif plan is SOFT:
            value = soft.loss(route.engine, held, task, inplace)
        else:
            value = whole_rows.loss(route.engine, held, task)
    return source.shaped(value) if task.objective.reduction == "none" else value, watched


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
    labels = call.task.labels()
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


def statistics(call: StatisticsCall) -> RowStatistics:
    table = tables.table(call.route, call.source, call.target, call.columns)
    return from_table(call.source.shaped(table), labelled=call.target is not None)
