"""The few numbers a row that every softmax loss needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .portable import portable, saved_as_tuple
from .table import fields_of


class Softmax(NamedTuple):
    """log p_k = u_k - top - log_total."""

    top: Tensor
    gaps: Tensor  # u - top at the label and at each tail column, stacked
    log_total: Tensor


@saved_as_tuple
class RowStatistics(NamedTuple):
    """What one read of the logits u gives. Every field is shaped like the target.

    `shift` has no gradient, so use it only in expressions whose value does not depend on it, as
    `logsumexp` and `log_probs` do. An ignored row holds 0 in every field.
    """

    shift: Tensor  # the largest class logit
    exp_sum: Tensor  # Σ exp(u_k - shift) over the classes other than the label
    extra: Tensor  # the moment asked for
    label_logit: Tensor  # -inf without a target
    tail: tuple[Tensor, ...]  # the logits after the classes: reject, or one for each expert

    def logsumexp(self) -> Tensor:
        """log Σ exp u over the whole row."""
        softmax = self.softmax()
        return softmax.top + softmax.log_total

    def log_probs(self) -> Tensor:
        """log softmax(u) at the label and then at each tail column, stacked along dimension 0."""
        softmax = self.softmax()
        return softmax.gaps - softmax.log_total

    def softmax(self) -> Softmax:
        entries = torch.stack([self.label_logit, *self.tail])
        # Where one of these entries is the largest, the gradient through `top` cancels its own,
        # and what remains is the sum of the small probabilities instead of 1 - p.
        best = entries.amax(0)
        top = torch.where(best >= self.shift, best, self.shift)  # a maximum would share it on a tie
        gaps = entries - top
        exps = gaps.exp()
        ones = exps.detach().floor()  # kept out of the sum, so that log p keeps its digits near 0
        small = (exps - ones).sum(0) + self.exp_sum * (self.shift - top).exp()
        return Softmax(top, gaps, (small + (ones.sum(0) - 1)).log1p())


def from_table(table: Tensor, labelled: bool = True) -> RowStatistics:
    shift, exp_sum, extra, label_logit, *tail = fields_of(table)
    if not labelled:
        label_logit = torch.full_like(label_logit, -torch.inf)
    return portable(RowStatistics(shift.detach(), exp_sum, extra, label_logit, tuple(tail)))
