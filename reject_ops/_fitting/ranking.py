"""Rows in the order in which a rising threshold on the margin answers them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import in_compute_type, where_float64_is


def argsort(values: Tensor) -> Tensor:
    # NumPy's sort is vectorised, and several times faster than PyTorch's on the CPU.
    return torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()


class Ranking(NamedTuple):
    """Rows with equal margins are answered together. NaN counts as +inf."""

    order: Tensor  # of the rows
    cuts: Tensor  # the distinct margins, rising
    answered: Tensor  # the number of rows up to each cut

    @staticmethod
    def of(margin: Tensor) -> "Ranking":
        margin = in_compute_type(where_float64_is(margin.detach()), margin)
        margin = margin.nan_to_num(torch.inf, torch.inf, -torch.inf)
        order = argsort(margin)
        cuts, sizes = margin[order].unique_consecutive(return_counts=True)
        return Ranking(order, cuts, sizes.cumsum(0))

    def sums(self, values: Tensor) -> Tensor:
        """Of one value a row, up to each cut, in float64."""
        ranked = values.to(self.order.device)[self.order]
        return ranked.cumsum(0, dtype=torch.float64)[self.answered - 1]

    def answerable(self) -> "Ranking":
        """Without the cut at +inf, which no threshold passes."""
        count = int((self.cuts < torch.inf).sum())
        return Ranking(self.order, self.cuts[:count], self.answered[:count])

    def threshold(self, cuts: int) -> float:
        """A number above the first `cuts` cuts alone: midway to the next, where floats allow."""
        if cuts == 0:
            return float(self.cuts[0]) if len(self.cuts) else 0.0
        last = self.cuts[cuts - 1]
        above = torch.nextafter(last, last.new_tensor(torch.inf))
        middle = last / 2 + self.cuts[cuts] / 2 if cuts < len(self.cuts) else above
        return float(torch.maximum(middle, above))
