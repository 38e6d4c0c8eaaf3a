"""What a row of logits says of how sure the model is."""

from typing import NamedTuple

import torch
from torch import Tensor

from .table import EXP_SUM, EXTRA, LABEL, SHIFT, TAIL


class Summary(NamedTuple):
    """One entry a row, for p = softmax(logits). A row with NaN, +inf or only -inf has NaN."""

    label: Tensor  # the best class
    best: Tensor  # its logit
    log_odds: Tensor  # log p - log(1 - p) of that class, which keeps its digits as p nears 1
    gap: Tensor  # the best logit minus the second
    rest_gap: Tensor  # the best logit minus the mean of the others, weighted by their p

    @staticmethod
    def from_table(table: Tensor) -> "Summary":
        best, rest = table[LABEL], table[EXP_SUM]
        gap = torch.where(best.isfinite(), best - table[SHIFT], torch.nan) + rest * 0
        gap = torch.where(rest == 0, gap + torch.inf, gap)
        rest = rest.clamp(min=1)
        return Summary(table[TAIL].long(), best, gap - rest.log(), gap, gap - table[EXTRA] / rest)

    def mean_gap(self) -> Tensor:
        """The best logit minus the mean of all the logits, weighted by p."""
        doubt = (-self.log_odds).sigmoid()
        return torch.where(doubt == 0, 0, doubt * self.rest_gap)

    def entropy(self) -> Tensor:
        return self.mean_gap() - torch.nn.functional.logsigmoid(self.log_odds)
