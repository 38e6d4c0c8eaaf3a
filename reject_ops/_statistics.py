"""The few numbers a row that every softmax loss needs, and how partial ones combine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._objective import EXP_SUM, EXTRA, LABEL, SHIFT, TAIL


class Softmax(NamedTuple):
    """log p_k = u_k - top - log_total."""

    top: Tensor
    gaps: Tensor  # u - top at the label and at each tail column, stacked
    log_total: Tensor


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
    shift, exp_sum, extra, label_logit, *tail = table.unbind()
    if not labelled:
        label_logit = torch.full_like(label_logit, -torch.inf)
    return RowStatistics(shift.detach(), exp_sum, extra, label_logit, tuple(tail))


def merge(parts: Tensor, widths: Sequence[int], moment: str) -> Tensor:
    """One table from a stack of tables for consecutive ranges of `widths` classes.

    A part holds 0 for a label or a tail column that lies in another.
    """
    shifts = parts[:, SHIFT].detach()
    shift, best = shifts.max(0, keepdim=True)
    gaps = shifts - shift
    factors, extra = gaps.exp(), parts[:, EXTRA]
    if moment == "exp_squared":
        extra = extra * factors.square()
    elif moment == "sum":
        extra = torch.stack([extra[i] + gaps[i] * width for i, width in enumerate(widths) if width])
    elif moment == "argmax":
        extra = torch.stack([extra[i] + sum(widths[:i]) for i in range(len(widths))]).gather(
            0, best
        )
    sums = [(parts[:, EXP_SUM] * factors).sum(0), extra.sum(0), parts[:, LABEL].sum(0)]
    return torch.cat([shift, torch.stack(sums), parts[:, TAIL:].sum(0)])
