"""How good a set of decisions is. Rows whose target is `ignore_index` are left out."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._core import arguments, ranges
from ._core.decision import Decision
from ._core.dtypes import compute_dtype, in_compute_type
from ._core.tracing import are_plain, can_read
from ._fitting import evidence, inputs
from ._fitting.ranking import Ranking


class Outcomes(NamedTuple):
    """The counted rows, flattened."""

    label: Tensor
    rejected: Tensor
    margin: Tensor
    target: Tensor
    cost: float | Tensor
    groups: Tensor | None

    @staticmethod
    def of(
        decision: Decision,
        target: Tensor,
        ignore_index: int,
        cost: float | Tensor = 0.0,
        groups: Tensor | None = None,
    ) -> "Outcomes":
        decision, target, cost = _checked(decision, target, cost)
        groups = inputs.group_ids(groups, target)
        if isinstance(cost, Tensor):
            cost = cost.expand(target.shape)
        rows = Outcomes(*decision, target, cost, groups)._map(Tensor.flatten)
        if target.numel() and not (ignore_index < 0 <= int(target.amin())):
            counted = (rows.target != ignore_index).nonzero()[:, 0]
            rows = rows._map(lambda tensor: tensor[counted])
            ranges.check(rows.target, "target", inputs.ANY_CLASS)
        if isinstance(rows.cost, Tensor):
            ranges.check(rows.cost, "cost", 1)
        return rows

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Outcomes":
        return Outcomes._make(change(x) if isinstance(x, Tensor) else x for x in self)

    @property
    def wrong(self) -> Tensor:
        return self.label != self.target

    def losses(self) -> Tensor:
        return _losses(self.rejected, self.wrong, self.cost, self.margin)


def _checked(
    decision: Decision, target: Tensor, cost: float | Tensor
) -> tuple[Decision, Tensor, Any]:
    if not isinstance(decision, Decision):
        raise TypeError(
            f"decision must be a Decision, as from predict, got {type(decision).__name__}"
        )
    if not isinstance(decision.label, Tensor):
        decision = Decision._make(map(arguments.from_numpy, decision))
    shape = tuple(decision.label.shape)
    target = inputs.class_indices(target, shape, decision.label.device)
    return decision, target, arguments.row_fractions("cost", cost, shape, decision.margin)


def _losses(rejected: Tensor, wrong: Tensor, cost: float | Tensor, like: Tensor) -> Tensor:
    return torch.where(rejected, cost, in_compute_type(wrong, like))


def zero_one_c_risk(
    decision: Decision, target: Tensor, cost: float | Tensor, *, ignore_index: int = -100
) -> Tensor:
    """The mean of `cost` for a refusal, 1 for a wrong answer and 0 for a right one."""
    (label, rejected, margin), target, cost = _checked(decision, target, cost)
    if type(cost) is float and can_read(target) and are_plain(label, rejected) and target.numel():
        labels = target.numpy()  # NumPy's calls cost a third of PyTorch's
        if ignore_index < 0 <= labels.min():
            refused = rejected.numpy()
            errors = np.count_nonzero((label.numpy() != labels) > refused)
            risk = (cost * int(np.count_nonzero(refused)) + int(errors)) / labels.size
            return margin.new_full((), risk, dtype=compute_dtype(margin.dtype))
    target = ranges.checked_target(target, inputs.ANY_CLASS + 1, ignore_index, cost)
    counted = target != ignore_index
    losses = _losses(rejected, label != target, cost, margin)
    return torch.where(counted, losses, 0).sum() / counted.sum()


def reject_rate(decision: Decision, target: Tensor, *, ignore_index: int = -100) -> Tensor:
    rejected = Outcomes.of(decision, target, ignore_index).rejected
    return rejected.count_nonzero() / len(rejected)


def accepted_error(decision: Decision, target: Tensor, *, ignore_index: int = -100) -> Tensor:
    """The share of answers that are wrong; NaN when there are none."""
    rows = Outcomes.of(decision, target, ignore_index)
    answered = ~rows.rejected
    return (rows.wrong & answered).count_nonzero() / answered.count_nonzero()


def class_counts(rows: Outcomes, num_classes: int) -> Tensor:
    """(num_classes, 2): each true class's answers, then its refusals."""
    ranges.check(rows.target, "target", num_classes - 1)
    return rows.rejected.add(rows.target, alpha=2).bincount(minlength=2 * num_classes).view(-1, 2)


def class_coverage(
    decision: Decision, target: Tensor, num_classes: int, *, ignore_index: int = -100
) -> Tensor:
    """The share of each true class's rows that are answered; NaN for a class with none."""
    counts = class_counts(Outcomes.of(decision, target, ignore_index), num_classes)
    return counts[:, 0] / counts.sum(1)


def _steps(values: Tensor) -> Tensor:
    """The rise to each point, from 0. torchmetrics strips a curve of one point of its dimension."""
    return values.reshape(-1).diff(prepend=values.new_zeros(1))


class RiskCoverage(NamedTuple):
    """One point for each distinct margin, rising: every row up to that margin is answered.

    Tied rows enter together, so nothing depends on the order of the data. NaN margins come last.
    """

    coverage: Tensor
    accepted_error: Tensor
    margin: Tensor

    @staticmethod
    def of(margin: Tensor, wrong: Tensor) -> "RiskCoverage":
        ranking = Ranking.of(margin)
        answered = ranking.answered.double()
        return RiskCoverage(answered / len(margin), ranking.sums(wrong) / answered, ranking.cuts)

    def _area(self, heights: Tensor) -> Tensor:
        return (
            (_steps(self.coverage) * heights).sum()
            if heights.numel()
            else heights.sum() * torch.nan
        )

    def aurc(self) -> Tensor:
        """The mean over rows of the accepted error at the row's own margin.

        This is a step sum, so it differs from the AURC of fd-shifts, which uses trapezoids.
        """
        return self._area(self.accepted_error)

    def augrc(self) -> Tensor:
        """The area under (wrong answers / all rows) against coverage, by trapezoids from 0."""
        risk = self.accepted_error * self.coverage
        return self._area(risk - _steps(risk) / 2)

    def auroc(self) -> Tensor:
        """The chance that a wrong row has a higher margin than a right one; a tie counts half."""
        wrong = (self.accepted_error * self.coverage).reshape(-1)
        right = self.coverage - wrong
        pairs = (_steps(wrong) * (right - _steps(right) / 2)).sum()
        return pairs / (wrong[-1:] * right[-1:]).sum()

    def plot(self, ax: Any = None, **line_options: Any) -> Any:
        """Draws the curve on a matplotlib Axes, the current one by default, and returns that."""
        import matplotlib.pyplot as plt

        ax = plt.gca() if ax is None else ax
        ax.plot(
            self.coverage.cpu(), self.accepted_error.cpu(), drawstyle="steps-pre", **line_options
        )
        ax.set(xlabel="coverage", ylabel="accepted error", xlim=(0, 1))
        return ax


def risk_coverage(decision: Decision, target: Tensor, *, ignore_index: int = -100) -> RiskCoverage:
    """The risk-coverage curve, with its `aurc()`, `augrc()` and `plot()`."""
    rows = Outcomes.of(decision, target, ignore_index)
    return RiskCoverage.of(rows.margin, rows.wrong)


def error_auroc(decision: Decision, target: Tensor, *, ignore_index: int = -100) -> Tensor:
    """How well the margin detects wrong labels: 1 is perfect, and 0.5 is chance."""
    return risk_coverage(decision, target, ignore_index=ignore_index).auroc()


@dataclasses.dataclass(frozen=True)
class Report:
    """A model beside the two rules that need no rejector. Print it."""

    risk: float
    standard_error: float
    reject_rate: float
    accepted_error: float
    always_reject: float
    never_reject: float
    collapse: str | None  # what has gone wrong, if training has collapsed
    accepted_error_interval: tuple[float, float] = (0.0, 1.0)

    def __str__(self) -> str:
        low, high = self.accepted_error_interval
        lines = [
            f"risk            {self.risk:7.2%} ± {self.standard_error:.2%}",
            f"reject rate     {self.reject_rate:7.2%}",
            f"accepted error  {self.accepted_error:7.2%} ({low:.2%} to {high:.2%})",
            f"always reject   {self.always_reject:7.2%}",
            f"never reject    {self.never_reject:7.2%}",
        ]
        return "\n".join(lines + ([f"collapse: {self.collapse}"] if self.collapse else []))


def _lost_classes(rows: Outcomes) -> str | None:
    """Classes with 10 rows or more that are never the best class, if they hold 5% of the rows."""
    classes, sizes = rows.target.unique(return_counts=True)
    lost = (sizes >= 10) & ~torch.isin(classes, rows.label)
    share = float(sizes[lost].sum() / len(rows.target))
    if not share >= 0.05:
        return None
    return (
        f"the model has lost classes: {int(lost.sum())} with {share:.0%} of the rows are never its "
        f"best class, such as {classes[lost][:5].tolist()}"
    )


def report(
    decision: Decision,
    target: Tensor,
    cost: float | Tensor,
    *,
    confidence_level: float = 0.95,
    groups: Tensor | None = None,
    ignore_index: int = -100,
) -> Report:
    """The risk with its standard error, the trivial rules' risks, and any sign of collapse.

    `confidence_level` and `groups`, as in `fit_offset`, are for the accepted error's interval.
    """
    rows = Outcomes.of(decision, target, ignore_index, cost, groups)
    losses, count = rows.losses(), len(rows.target)
    risk = float(losses.mean())
    error = float(losses.std() / count**0.5) if count > 1 else float("nan")
    always = float(rows.cost.mean()) if isinstance(rows.cost, Tensor) else rows.cost
    never = float(rows.wrong.count_nonzero() / count)
    rate = float(reject_rate(decision, target, ignore_index=ignore_index))

    collapse = "the model rejects nearly everything" if rate >= 0.99 else _lost_classes(rows)
    if collapse is None and risk - 2 * error > min(always, never):
        collapse = f"the model is worse than {'always' if always < never else 'never'} rejecting"
    wrong = float(accepted_error(decision, target, ignore_index=ignore_index))
    answered = (~rows.rejected).cpu().numpy()
    bounds = evidence.interval(
        rows.wrong.cpu().numpy()[answered],
        None if rows.groups is None else rows.groups.cpu().numpy()[answered],
        confidence_level,
    )
    return Report(risk, error, rate, wrong, always, never, collapse, bounds)


@dataclasses.dataclass(frozen=True)
class ClassReport:
    """One entry for each class that has rows. Print it."""

    classes: Tensor
    rows: Tensor
    coverage: Tensor
    accepted_error: Tensor  # NaN where nothing is answered
    accepted_error_interval: Tensor  # (classes, 2)

    def __str__(self) -> str:
        columns = (getattr(self, field.name).tolist() for field in dataclasses.fields(self))
        lines = [
            f"{label:7} {rows:9} {coverage:9.2%} {error:9.2%} ({low:.2%} to {high:.2%})"
            for label, rows, coverage, error, (low, high) in zip(*columns, strict=True)
        ]
        return "\n".join(["  class      rows  coverage  accepted error", *lines])


def class_report(
    decision: Decision,
    target: Tensor,
    *,
    by: str = "predicted",
    confidence_level: float = 0.95,
    ignore_index: int = -100,
) -> ClassReport:
    """Coverage and accepted error for each `"predicted"` class, or each `"true"` one."""
    if by not in ("predicted", "true"):
        raise ValueError(f"by must be 'predicted' or 'true', got {by!r}")
    rows = Outcomes.of(decision, target, ignore_index)
    keys, answered = (rows.target if by == "true" else rows.label).cpu(), ~rows.rejected.cpu()
    classes, index, sizes = keys.unique(return_inverse=True, return_counts=True)
    answers, errors = (
        index[chosen].bincount(minlength=len(classes))
        for chosen in (answered, answered & rows.wrong.cpu())
    )
    bounds = evidence.intervals(errors.numpy(), answers.numpy(), confidence_level)
    return ClassReport(classes, sizes, answers / sizes, errors / answers, torch.from_numpy(bounds))
