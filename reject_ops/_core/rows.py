"""Which rows count, what they weigh, and the reduction over them."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import ranges
from .objective import Objective
from .tracing import can_read

# Masks are slow on the CPU, where a look at the values can often spare them. These two are True
# only where such a look is possible.


def surely_finite(values: Tensor) -> bool:
    return can_read(values) and abs(values.detach().sum().item()) < torch.inf


def none_ignored(target: Tensor, ignore_index: int) -> bool:
    return can_read(target) and target.numel() > 0 and ignore_index < int(target.amin())


def without_ignored(values: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """(..., D) with its ignored rows zeroed, so that no gradient picks up 0 * NaN from them."""
    if none_ignored(target, ignore_index):
        return values
    return torch.where((target == ignore_index)[..., None], 0, values)


def weighed(weight: float | Tensor, term: Tensor) -> Tensor:
    """weight * term, where a weight of 0 leaves out even an infinite term."""
    if surely_finite(term):
        return weight * term
    return weight * torch.where(term.isinf() & (weight == 0), 0, term)


class Rows(NamedTuple):
    label: Tensor  # 0 where the row is ignored
    counted: Tensor | None  # None when every row is
    objective: Objective

    @staticmethod
    def of(target: Tensor, objective: Objective) -> "Rows":
        if none_ignored(target, objective.ignore_index):
            return Rows(target, None, objective)
        counted = target != objective.ignore_index
        return Rows(target * counted, counted, objective)

    @staticmethod
    def checked(target: Tensor, objective: Objective, classes: int) -> "Rows":
        return Rows.of(ranges.checked_for(objective, target, classes), objective)

    def only(self, values: Tensor) -> Tensor:
        """0 on the ignored rows, which may hold NaN."""
        return values if self.counted is None else torch.where(self.counted, values, 0)

    def mass(self, dtype: torch.dtype) -> float | Tensor:
        """1 - cost, the weight of the reject term."""
        mass = 1 - self.objective.cost
        return self.only(mass).to(dtype) if isinstance(mass, Tensor) else mass

    def weights(self, dtype: torch.dtype) -> Tensor:
        weight, label = self.objective.weight, self.label
        if weight is None:
            return self.only(torch.ones_like(label, dtype=dtype))
        return self.only(weight.gather(0, label.flatten()).view_as(label))

    def divisor(self, dtype: torch.dtype) -> float | Tensor | None:
        """What the reduction divides the sum of the weighted losses by; None if it takes no sum."""
        if self.objective.reduction == "mean":
            return self.weights(dtype).sum()
        return 1.0 if self.objective.reduction == "sum" else None

    def reduced(self, losses: Tensor, weigh: bool = True) -> Tensor:
        """Weighs the rows' losses, unless they hold their weights, and applies the reduction."""
        reduction = self.objective.reduction
        if self.counted is None and self.objective.weight is None:
            return losses if reduction == "none" else getattr(losses, reduction)()
        weights = self.weights(losses.dtype)
        losses = self.only(losses) * weights if weigh else self.only(losses)
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum()
        if self.counted is None:
            return losses.sum() / weights.sum()
        # With no counted row the mean is NaN and every derivative is 0.
        some = self.counted.any()
        return torch.where(some, losses.sum() / torch.where(some, weights.sum(), 1), torch.nan)
