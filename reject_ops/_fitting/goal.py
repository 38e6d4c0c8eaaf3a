"""What the user asks of the decisions, and the offsets of the margin that achieve it."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments
from . import guarantee
from .evidence import miss_of
from .ranking import Ranking


class Goal(NamedTuple):
    """At most one of the first three is given."""

    cost: float | None = None
    coverage: float | None = None
    accepted_error: float | None = None
    miss: float | None = None  # the chance of breaking `accepted_error`, if it is guaranteed
    per_class: bool = False

    @staticmethod
    def checked(
        cost: float | Tensor | None,
        coverage: float | None,
        accepted_error: float | None,
        confidence_level: float | None,
        per_class: bool = False,
    ) -> "Goal":
        if isinstance(cost, Tensor) and not cost.dim():
            cost = cost.item()
        goals = {"cost": cost, "coverage": coverage, "accepted_error": accepted_error}
        given = {name: value for name, value in goals.items() if value is not None}
        if len(given) > 1:
            raise ValueError(
                f"give only one of cost, coverage and accepted_error, got {list(given)}"
            )
        if per_class and accepted_error is None:
            raise ValueError("per_class applies only to accepted_error")
        miss = None if confidence_level is None else miss_of(confidence_level)
        goal = Goal(miss=None if accepted_error is None else miss, per_class=bool(per_class))
        return goal._replace(**{k: arguments.fraction(k, v) for k, v in given.items()})  # type: ignore[arg-type]


class Sample(NamedTuple):
    """Validation rows, on the CPU."""

    margin: Tensor
    wrong: Tensor
    groups: Tensor | None

    def at(self, index: Tensor) -> "Sample":
        groups = None if self.groups is None else self.groups[index]
        return Sample(self.margin[index], self.wrong[index], groups)


class Found(NamedTuple):
    offset: float  # inf, which answers nothing, where an error goal cannot be met
    growth: float = 1.0  # as in `guarantee.Verdict`


def least_risk(sample: Sample, cost: float | Tensor) -> float:
    ranking = Ranking.of(sample.margin).answerable()
    change = ranking.sums(sample.wrong.double() - cost)  # of the risk, from rejecting every row
    return -ranking.threshold(int(torch.nn.functional.pad(change, (1, 0)).argmin()))


def _covering(sample: Sample, coverage: float) -> float:
    ranking = Ranking.of(sample.margin).answerable()
    shares = torch.nn.functional.pad(ranking.answered.double(), (1, 0)) / len(sample.margin)
    if shares[-1] < coverage:
        raise ValueError(f"coverage={coverage} is out of reach: too many margins are inf or NaN")
    return -ranking.threshold(int((shares < coverage).sum()))


def _within(sample: Sample, limit: float, miss: float | None) -> Found:
    ranking = Ranking.of(sample.margin).answerable()
    if miss is None:
        meeting = (ranking.sums(sample.wrong) / ranking.answered <= limit).nonzero()
        cuts, growth = int(meeting[-1]) + 1 if len(meeting) else 0, math.inf
    else:
        _, wrong, groups = sample.at(ranking.order)
        ids = None if groups is None else groups.numpy()
        answered = ranking.answered.numpy()
        cuts, growth = guarantee.most_answered(wrong.numpy(), ids, answered, limit, miss)
    return Found(-ranking.threshold(cuts)) if cuts else Found(math.inf, growth)


def _warn(goal: Goal, whom: str, growth: float, rows: int, grouped: bool, stacklevel: int) -> None:
    if goal.miss is not None and growth < math.inf:
        why = f"Proving it would take roughly {float(f'{growth * rows:.2g}'):,.0f} rows like these"
        why += ", in that many times more groups" if grouped else ""
        why += ", for the first of those classes" if goal.per_class else ""
    elif goal.miss is not None and goal.accepted_error:
        fewest = guarantee.answers_needed(0, goal.accepted_error, goal.miss)
        why = (
            "The surest rows are too few or too often wrong. Proving it takes at least "
            f"{fewest:,.0f} independent rows or groups that are answered without error"
        )
    elif goal.miss is not None:
        why = "No number of rows can prove an error of 0"
    else:
        why = "No threshold meets it"
    warnings.warn(
        f"these {rows:,} rows cannot support accepted_error={goal.accepted_error}, so {whom} will "
        f"be rejected. {why}.",
        stacklevel=stacklevel + 1,
    )


def offset(goal: Goal, sample: Sample, rows: int, stacklevel: int) -> float:
    """For a coverage or error goal. `rows` is how many the user gave, which a warning names."""
    if goal.coverage is not None:
        return _covering(sample, goal.coverage)
    assert goal.accepted_error is not None
    found = _within(sample, goal.accepted_error, goal.miss)
    if found.offset == math.inf:
        _warn(goal, "every row", found.growth, rows, sample.groups is not None, stacklevel + 1)
    return found.offset


def class_offsets(
    goal: Goal, sample: Sample, label: Tensor, classes: int, rows: int, stacklevel: int
) -> Tensor:
    """For an error goal that holds for every predicted class at once."""
    assert goal.accepted_error is not None
    limit, miss, sizes = goal.accepted_error, goal.miss, label.bincount(minlength=classes)
    # A class too small to pass even with all of `miss` fails anyway, so it needs no share.
    fewest = guarantee.answers_needed(0, limit, miss) if miss and 0 < limit < 1 else 1
    if miss is not None:
        miss /= max(int((sizes >= float(fewest)).sum()), 1)
    offsets, growths = sample.margin.new_full((classes,), math.inf), []
    for k, index in enumerate(label.argsort(stable=True).split(sizes.tolist())):
        if len(index):
            offsets[k], growth = _within(sample.at(index), limit, miss)
            growths += [growth] if offsets[k] == math.inf else []
    if lost := (offsets == math.inf).nonzero()[:, 0].tolist():
        whom = f"rows predicted as {len(lost)} of the {classes} classes, such as {lost[:5]},"
        growth = min(growths, default=math.inf)
        _warn(
            goal._replace(miss=miss), whom, growth, rows, sample.groups is not None, stacklevel + 1
        )
    return offsets
