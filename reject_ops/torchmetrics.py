"""Streaming and distributed forms of the metrics. Needs the `torchmetrics` extra.

Each is updated with `(decision, target)` and matches its function on all the data seen.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from . import metrics
from ._core.decision import Decision
from ._core.dtypes import where_float64_is
from .metrics import Outcomes

_UNIT = 1 << 30  # losses are summed as integer multiples of 1 / _UNIT: some devices lack float64


class _Streaming(Metric):
    is_differentiable = False
    full_state_update = False

    def __init__(self, ignore_index: int, *settings: object, **options: Any) -> None:
        super().__init__(**options)
        self.ignore_index = ignore_index
        # A MetricCollection gives one state to all metrics whose states have the same names, and
        # the same values after the first batch. This name is shared only where updates are alike.
        name = f"fed by {type(self).update.__qualname__} {(ignore_index, *settings)}"
        self.add_state(name, torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")


class _Counted(_Streaming):
    """Keeps sums, so its memory does not grow."""

    sums: Tensor

    def __init__(
        self, shape: tuple[int, ...], ignore_index: int, *settings: object, **options: Any
    ) -> None:
        super().__init__(ignore_index, *settings, **options)
        self.add_state("sums", torch.zeros(shape, dtype=torch.int64), dist_reduce_fx="sum")


class _Answers(_Counted):
    def __init__(self, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__((3,), ignore_index, **options)

    def update(self, decision: Decision, target: Tensor) -> None:
        rows = Outcomes.of(decision, target, self.ignore_index)
        answered = ~rows.rejected
        self.sums += torch.stack([rows.rejected, answered, answered & rows.wrong]).sum(1)


class RejectRate(_Answers):
    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[:2].sum()


class AcceptedError(_Answers):
    higher_is_better = False

    def compute(self) -> Tensor:
        return self.sums[2] / self.sums[1]


class ZeroOneCRisk(_Counted):
    higher_is_better = False

    def __init__(self, cost: float, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__((3,), ignore_index, cost, **options)
        self.cost = cost

    def update(
        self, decision: Decision, target: Tensor, cost: float | Tensor | None = None
    ) -> None:
        """A `cost` given here replaces the metric's for this batch."""
        rows = Outcomes.of(decision, target, self.ignore_index, self.cost if cost is None else cost)
        losses = rows.losses()
        powers = torch.stack([torch.ones_like(losses), losses, losses.square()])
        self.sums += (powers * _UNIT).round().long().sum(1)

    def _moments(self) -> Tensor:
        """The number of rows, the sum of their losses and the sum of the squares."""
        return where_float64_is(self.sums).double() / _UNIT

    def compute(self) -> Tensor:
        count, total, _ = self._moments()
        return total / count


class RiskStandardError(ZeroOneCRisk):
    def compute(self) -> Tensor:
        count, total, squares = self._moments()
        return ((squares - total**2 / count).clamp(min=0) / (count - 1) / count).sqrt()


class ClassCoverage(_Counted):
    def __init__(self, num_classes: int, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__((num_classes, 2), ignore_index, **options)

    def update(self, decision: Decision, target: Tensor) -> None:
        rows = Outcomes.of(decision, target, self.ignore_index)
        self.sums += metrics.class_counts(rows, len(self.sums))

    def compute(self) -> Tensor:
        return self.sums[:, 0] / self.sums.sum(1)


class RiskCoverageCurve(_Streaming):
    """Keeps a margin and a flag for every row seen."""

    margins: list[Tensor]
    wrong: list[Tensor]

    def __init__(self, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__(ignore_index, **options)
        self.add_state("margins", [], dist_reduce_fx="cat")
        self.add_state("wrong", [], dist_reduce_fx="cat")

    def update(self, decision: Decision, target: Tensor) -> None:
        rows = Outcomes.of(decision, target, self.ignore_index)
        self.margins.append(rows.margin.clone())
        self.wrong.append(rows.wrong.float())

    def compute(self) -> Any:
        return metrics.RiskCoverage.of(dim_zero_cat(self.margins), dim_zero_cat(self.wrong))


class AURC(RiskCoverageCurve):
    higher_is_better = False

    def compute(self) -> Tensor:
        return super().compute().aurc()


class AUGRC(RiskCoverageCurve):
    higher_is_better = False

    def compute(self) -> Tensor:
        return super().compute().augrc()


class ErrorAUROC(RiskCoverageCurve):
    higher_is_better = True

    def compute(self) -> Tensor:
        return super().compute().auroc()
