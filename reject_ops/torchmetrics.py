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
from .metrics import Outcomes


class _Counted(Metric):
    """Keeps sums, so its memory does not grow."""

    is_differentiable = False
    full_state_update = False
    sums: Tensor

    def __init__(self, sums: Tensor, ignore_index: int, **options: Any) -> None:
        super().__init__(**options)
        self.ignore_index = ignore_index
        self.add_state("sums", sums, dist_reduce_fx="sum")


class _Answers(_Counted):
    def __init__(self, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__(torch.zeros(3, dtype=torch.int64), ignore_index, **options)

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
        super().__init__(torch.zeros(3, dtype=torch.float64), ignore_index, **options)
        self.cost = cost

    def update(
        self, decision: Decision, target: Tensor, cost: float | Tensor | None = None
    ) -> None:
        """A `cost` given here replaces the metric's for this batch."""
        rows = Outcomes.of(decision, target, self.ignore_index, self.cost if cost is None else cost)
        losses = rows.losses().double()
        self.sums += torch.stack([torch.ones_like(losses), losses, losses.square()]).sum(1)

    def compute(self) -> Tensor:
        return self.sums[1] / self.sums[0]


class RiskStandardError(ZeroOneCRisk):
    def compute(self) -> Tensor:
        count, total, squares = self.sums
        return ((squares - total**2 / count).clamp(min=0) / (count - 1) / count).sqrt()


class ClassCoverage(_Counted):
    def __init__(self, num_classes: int, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__(torch.zeros(num_classes, 2, dtype=torch.int64), ignore_index, **options)

    def update(self, decision: Decision, target: Tensor) -> None:
        rows = Outcomes.of(decision, target, self.ignore_index)
        self.sums += metrics.class_counts(rows, len(self.sums))

    def compute(self) -> Tensor:
        return self.sums[:, 0] / self.sums.sum(1)


class RiskCoverageCurve(Metric):
    """Keeps a margin and a flag for every row seen."""

    is_differentiable = False
    full_state_update = False
    margins: list[Tensor]
    wrong: list[Tensor]

    def __init__(self, *, ignore_index: int = -100, **options: Any) -> None:
        super().__init__(**options)
        self.ignore_index = ignore_index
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
