"""Which entries of the logits' gradient a sampled step keeps, in plain PyTorch.

With M samples, a class other than the label has the chance min(1, M p). Lay a row's chances end to
end from a uniform start in [0, 1): a class is picked if it reaches a whole number. So it is picked
with exactly its chance, and its gradient over that chance is unbiased.

Chances are whole numbers of ticks, so that their running sum is exact however small they are.
csrc/cpu/sample.h follows the same rule.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .table import EXP_SUM, LABEL, SHIFT, Columns

CERTAIN = 1 << 24  # the ticks in a chance of 1


class Sampling(NamedTuple):
    samples: int  # M
    draws: Tensor  # where each row starts, in ticks


def draw(like: Tensor) -> Tensor:
    """One start for each row of `like`, from its device's generator."""
    return torch.randint(CERTAIN, like.shape[:1], device=like.device)


class Picks(NamedTuple):
    """A row's slots hold the drawn classes in order, then the label, then the tail.

    Any `further` slots hold the classes that `Columns` picks, with their own derivatives.
    """

    columns: Tensor  # (N, slots) in int32; the layer's width marks an empty slot
    values: Tensor  # (N, slots): the stored logits there, or their gradients
    tail: int
    further: int = 0

    @staticmethod
    def slots(width: int, tail: int, samples: int) -> int:
        # Beyond M: room for rounding in the chances, and for the tick that every class has.
        drawn = samples + 1 + (samples * 4096 + width) // CERTAIN
        return drawn + 1 + tail

    @staticmethod
    def unwritten(like: Tensor, rows: int, width: int, tail: int, samples: int) -> "Picks":
        shape = (rows, Picks.slots(width, tail, samples))
        return Picks(like.new_empty(shape, dtype=torch.int32), like.new_empty(shape), tail)

    def emptied(self, width: int) -> "Picks":
        return Picks(self.columns.fill_(width), self.values.zero_(), self.tail)

    @property
    def drawn(self) -> int:
        """The number of slots for drawn classes, which is also the label's slot."""
        return self.columns.shape[1] - 1 - self.tail - self.further


def samples_the_constant(columns: Columns) -> bool:
    """The "sum" moment gives every class one gradient, but not once a cap's slope multiplies it."""
    return columns.moment == "sum" and bool(columns.softcap)


def has_label(target: Tensor, classes: int, columns: Columns) -> Tensor:
    return (target >= columns.first_class) & (target < columns.first_class + classes)


def softmax_of(table: Tensor, target: Tensor | None, classes: int, columns: Columns) -> Tensor:
    """(2, N): the shift, and the sum of exp(u - shift) over `classes`, which may be a shard's."""
    shift, total = table[SHIFT], table[EXP_SUM]
    if target is not None:
        label = (table[LABEL] - shift).exp()
        total = total + torch.where(has_label(target, classes, columns), label, 0)
    return torch.stack([shift, total])


class Chances(NamedTuple):
    """A class has rate * exp(u - shift) ticks, within [fewest, CERTAIN]."""

    shift: Tensor
    rate: Tensor
    fewest: int

    @staticmethod
    def of(softmax: Tensor, classes: int, columns: Columns, samples: int) -> "Chances":
        (shift, total), ticks, fewest = softmax.unbind(), samples * CERTAIN, 1
        if samples_the_constant(columns):  # half of the samples then go to all classes alike
            ticks //= 2
            fewest = min(max(ticks // classes, 1), CERTAIN)
        return Chances(shift, float(ticks) / total, fewest)

    def ticks(self, logits: Tensor, columns: Columns) -> Tensor:
        """Whole numbers, in the compute type."""
        lengths = (reference.transformed(logits, columns) - self.shift[:, None]).exp_()
        return lengths.mul_(self.rate[:, None]).nan_to_num_(0).clamp_(self.fewest, CERTAIN).floor_()


def sample(
    logits: Tensor,
    target: Tensor | None,
    columns: Columns,
    chances: Chances,
    position: Tensor,
    picks: Picks,
    first_column: int,
) -> None:
    """Adds to `picks` the label and the drawn classes that lie in a tile of class logits.

    `position` holds each row's draw plus the ticks of the earlier tiles, and moves past this one.
    """
    ticks, last = chances.ticks(logits, columns).long(), logits.shape[1] - 1
    if target is not None:
        counted = (target != columns.ignore_index)[:, None]
        is_here = has_label(target, last + 1, columns)[:, None] & counted
        label = (target - columns.first_class).clamp(0, last)[:, None]
        ticks.mul_(counted).scatter_(1, label, ticks.gather(1, label) * ~is_here)
        _keep(picks, slice(picks.drawn, picks.drawn + 1), is_here, logits, label, first_column)
    ends = ticks.cumsum_(1)
    points = torch.arange(1, picks.drawn + 1, device=ends.device) * CERTAIN - position[:, None]
    reached, index = (points > 0) & (points <= ends[:, -1:]), torch.searchsorted(ends, points)
    _keep(picks, slice(picks.drawn), reached, logits, index.clamp_(max=last), first_column)
    position += ends[:, -1]


def _keep(
    picks: Picks, slots: slice, found: Tensor, logits: Tensor, index: Tensor, first_column: int
) -> None:
    picks.columns[:, slots] = torch.where(found, index + first_column, picks.columns[:, slots])
    picks.values[:, slots] = torch.where(found, logits.gather(1, index), picks.values[:, slots])
