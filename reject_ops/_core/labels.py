"""Targets of a few labels a row, each with a weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import ranges
from .objective import Objective


class WeightedLabels(NamedTuple):
    """A target that spreads each row over M labels, as mixup or a teacher's top M does.

    It gives the loss of the probabilities that it stands for, without their N × K tensor. A label
    may repeat. One equal to `ignore_index` is padding, and a row of nothing else is ignored.
    """

    labels: Tensor  # shaped like a probability target, with M in place of K
    weights: Tensor  # in [0, 1]; one for each of the M, or any shape that broadcasts to the labels


Target = Tensor | WeightedLabels


def heaviest(labels: Tensor, weights: Tensor, ignore_index: int) -> Tensor:
    """One label for each row of (..., M), which is `ignore_index` only where all are."""
    weights = torch.where(labels == ignore_index, -torch.inf, weights.detach())
    return labels.gather(-1, weights.argmax(-1, keepdim=True))[..., 0].contiguous()


class Mixture(NamedTuple):
    """Weighted labels as a table takes them: one is its label, and all are picked."""

    label: Tensor
    labels: Tensor  # (M, ...); padding repeats `label`
    shares: Tensor  # (M, ...); 0 for padding

    @staticmethod
    def of(labels: Tensor, weights: Tensor, ignore_index: int) -> "Mixture":
        """From two tensors shaped (..., M)."""
        label = heaviest(labels, weights, ignore_index)
        labels, weights = labels.movedim(-1, 0), weights.movedim(-1, 0)
        padding = labels == ignore_index
        labels = torch.where(padding, label, labels).contiguous()
        return Mixture(label, labels, torch.where(padding, 0, weights))

    def checked(self, objective: Objective, classes: int) -> "Mixture":
        """With every value in range, and the class weights in the shares."""
        labels = ranges.checked_target(self.labels, classes, objective.ignore_index)
        shares = ranges.checked_shares(self.shares, "the labels' weights")
        if objective.weight is not None:
            counted = labels != objective.ignore_index
            shares = shares * objective.weight[labels * counted]
        return Mixture(ranges.checked_for(objective, self.label, classes), labels, shares)
