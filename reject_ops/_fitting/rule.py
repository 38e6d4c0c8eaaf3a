"""Applies a fit: from a row's summary to the log odds that its best class is right, to a margin."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import arguments
from .._core.dtypes import in_compute_type
from .._core.summary import Summary
from .stored import SCORES, Fit

_CERTAIN = 16.0  # stands for the log odds of a probability of exactly 1, as forests give
_LARGEST = 1e4


class Scores(NamedTuple):
    label: Tensor
    values: Tensor  # (..., SCORES). The first is the simple score: the best class's log odds.

    @staticmethod
    def of(summary: Summary, learnt: Tensor | None = None) -> "Scores":
        """`learnt` is what a reject logit says of the row."""
        learnt = torch.zeros_like(summary.gap) if learnt is None else learnt
        odds = torch.stack([summary.log_odds, summary.gap, summary.rest_gap, learnt], -1)
        odds = odds.nan_to_num(torch.nan, _CERTAIN, -_CERTAIN).clamp(-_LARGEST, _LARGEST)
        doubts = torch.stack([F.logsigmoid(summary.log_odds), summary.entropy()], -1)
        return Scores(summary.label, torch.cat([odds, odds.asinh(), doubts], -1))


def log_odds(weights: Tensor, terms: Tensor, scores: Tensor, features: Tensor | None) -> Tensor:
    """Not a matrix product, which autocast or TF32 would round. Only a finite result counts."""
    odds = (scores * weights[:SCORES]).sum(-1) + terms
    if features is not None:
        odds = odds + (features * weights[SCORES:]).sum(-1).to(odds.dtype)
    return odds.nan_to_num(torch.nan, torch.nan, torch.nan)


def break_even(cost: float) -> float:
    """The log odds at which answering and rejecting cost the same."""
    return math.log((1 - cost) / cost) if 0 < cost < 1 else math.copysign(math.inf, 0.5 - cost)


def threshold_at(cost: float | Tensor, shape: tuple[int, ...], like: Tensor) -> float | Tensor:
    cost = arguments.row_fractions("cost", cost, shape, like)
    if not isinstance(cost, Tensor):
        return break_even(cost)
    return arguments.log_mass(cost, shape, like) - in_compute_type(cost, like).log()


def margin(
    fit: Fit,
    scores: Scores,
    features: Tensor | None,
    threshold: float | Tensor,
    follows_goal: bool,
) -> Tensor:
    """If `follows_goal`, `threshold` serves only where the fit has none of its own."""
    terms, own = fit.of_class(scores.label)
    odds = log_odds(fit.weights(), terms, scores.values, features)
    has_goal = follows_goal and fit.header.has_goal > 0
    if isinstance(has_goal, Tensor):
        return torch.where(has_goal, own - odds, threshold - odds)
    return (own if has_goal else threshold) - odds
