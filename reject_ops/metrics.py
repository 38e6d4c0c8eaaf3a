"""How good a set of decisions is. Rows whose target is `ignore_index` are left out."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._core import arguments, ranges
from ._core.decision import Decision
from ._core.dtypes import compute_dtype, in_compute_type
from ._core.tracing import are_plain, can_read

_NO_LIMIT = 1 << 62  # decisions do not say how many classes there are


class Outcomes(NamedTuple):
    """The counted rows, flattened."""

    label: Tensor
    rejected: Tensor
    margin: Tensor
    target: Tensor
    cost: float | Tensor

    @staticmethod
    def of(
        decision: Decision, target: Tensor, ignore_index: int, cost: float | Tensor = 0.0
    ) -> "Outcomes":
        target, cost = _checked(decision, target, cost)
        rows = [tensor.flatten() for tensor in (*decision, target)]
        if isinstance(cost, Tensor):
            rows.append(cost.expand(target.shape).flatten())
        if target.numel() and not (ignore_index < 0 <= int(target.amin())):
            counted = (rows[3] != ignore_index).nonzero()[:, 0]
            rows = [tensor[counted] for tensor in rows]
            ranges.check(rows[3], "target", _NO_LIMIT)
        if isinstance(cost, Tensor):
            cost = rows.pop()
            ranges.check(cost, "cost", 1)
        return Outcomes(rows[0], rows[1], rows[2], rows[3], cost)

    @property
    def wrong(self) -> Tensor:
        return self.label != self.target

    def losses(self) -> Tensor:
        return _losses(self.rejected, self.wrong, self.cost, self.margin)


def _checked(decision: Decision, target: Tensor, cost: float | Tensor) -> tuple[Tensor, Any]:
    if not isinstance(decision, Decision):
        raise TypeError(
            f"decision must be a Decision, as from predict, got {type(decision).__name__}"
        )
    shape = tuple(decision.label.shape)
    target = arguments.class_indices(target, shape, decision.label.device)
    return target, arguments.row_fractions("cost", cost, shape, decision.margin)


def _losses(rejected: Tensor, wrong: Tensor, cost: float | Tensor, like: Tensor) -> Tensor:
    return torch.where(rejected, cost, in_compute_type(wrong, like))


def zero_one_c_risk(
    decision: Decision, target: Tensor, cost: float | Tensor, *, ignore_index: int = -100
) -> Tensor:
    """The mean of `cost` for a refusal, 1 for a wrong answer and 0 for a right one."""
    target, cost = _checked(decision, target, cost)
    label, rejected, margin = decision
    if type(cost) is float and can_read(target) and are_plain(label, rejected) and target.numel():
        labels = target.numpy()  # NumPy's calls cost a third of PyTorch's
        if ignore_index < 0 <= labels.min():
            refused = rejected.numpy()
            errors = np.count_nonzero((label.numpy() != labels) > refused)
            risk = (cost * int(np.count_nonzero(refused)) + int(errors)) / labels.size
            return margin.new_full((), risk, dtype=compute_dtype(margin.dtype))
    target = ranges.checked_target(target, _NO_LIMIT + 1, ignore_index, cost)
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
        cuts, answered, (errors,) = sums_by_margin(margin, wrong)
        return RiskCoverage(answered / len(margin), errors / answered, cuts)

    def _area(self, heights: Tensor) -> Tensor:
        return (
            (_steps(self.coverage) * heights).sum()
            if heights.numel()
            else heights.sum() * torch.nan
        )

    def aurc(self) -> Tensor:
        """The mean over rows of the accepted error at the row's own margin."""
        return self._area(self.accepted_error)

    def augrc(self) -> Tensor:
        """The area under (wrong answers / all rows) against coverage, by trapezoids from 0."""
        risk = self.accepted_error * self.coverage
        return self._area(risk - _steps(risk) / 2)

    def plot(self, ax: Any = None, **line_options: Any) -> Any:
        """Draws the curve on a matplotlib Axes, the current one by default, and returns that."""
        import matplotlib.pyplot as plt

        ax = plt.gca() if ax is None else ax
        ax.plot(
            self.coverage.cpu(), self.accepted_error.cpu(), drawstyle="steps-pre", **line_options
        )
        ax.set(xlabel="coverage", ylabel="accepted error", xlim=(0, 1))
        return ax


def sums_by_margin(margin: Tensor, *values: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The distinct margins, rising; and up to each, the number of rows and each value's sum."""
    margin = in_compute_type(margin.detach(), margin).nan_to_num(torch.inf, torch.inf, -torch.inf)
    # NumPy's sort is vectorised, and several times faster than PyTorch's on the CPU.
    order = torch.from_numpy(margin.numpy().argsort()) if margin.is_cpu else margin.argsort()
    cuts, sizes = margin[order].unique_consecutive(return_counts=True)
    rows = sizes.cumsum(0)
    return cuts, rows.double(), [v[order].cumsum(0, dtype=torch.float64)[rows - 1] for v in values]


def risk_coverage(decision: Decision, target: Tensor, *, ignore_index: int = -100) -> RiskCoverage:
    """The risk-coverage curve, with its `aurc()`, `augrc()` and `plot()`."""
    rows = Outcomes.of(decision, target, ignore_index)
    return RiskCoverage.of(rows.margin, rows.wrong)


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

    def __str__(self) -> str:
        lines = [
            f"risk            {self.risk:7.2%} ± {self.standard_error:.2%}",
            f"reject rate     {self.reject_rate:7.2%}",
            f"accepted error  {self.accepted_error:7.2%}",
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
    decision: Decision, target: Tensor, cost: float | Tensor, *, ignore_index: int = -100
) -> Report:
    """The risk with its standard error, the trivial rules' risks, and any sign of collapse."""
    rows = Outcomes.of(decision, target, ignore_index, cost)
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
    return Report(risk, error, rate, wrong, always, never, collapse)
