"""The few numbers a row that every softmax loss needs, and how partial ones combine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._objective import EXP_SUM, EXTRA, LABEL, SHIFT, TAIL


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
        top, _, exps = self.terms()
        return top + _total(exps).log()

    def log_probs(self) -> tuple[Tensor, ...]:
        """log softmax(u) at the label, then at each tail column; accurate near 0 too."""
        _, gaps, exps = self.terms()
        log_total = _total(exps).log()
        result = []
        for j, gap in enumerate(gaps):
            odds = _total(exps[:j] + exps[j + 1 :]) * (-gap.clamp(min=-2)).exp()
            result.append(torch.where(gap > -1, -odds.log1p(), gap - log_total))
        return tuple(result)

    def terms(self) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The row's maximum; the label and tail less that; their exponentials, then the others'."""
        top = self.shift
        for logit in self.tail:
            top = torch.maximum(top, logit.detach())
        gaps = [logit - top for logit in (self.label_logit, *self.tail)]
        return top, gaps, [gap.exp() for gap in gaps] + [self.exp_sum * (self.shift - top).exp()]


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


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
