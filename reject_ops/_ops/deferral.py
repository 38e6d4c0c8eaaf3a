"""The loss of learning to defer, for any source."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments
from .._core.objective import UNANCHORED, LossOptions
from .._core.rows import Rows, weighed
from .._core.tracing import whole
from . import losses
from .losses import LossCall, StatisticsCall
from .sources import Source


class DeferralCall(NamedTuple):
    statistics: StatisticsCall
    rows: Rows
    right: Tensor  # (..., experts)
    alpha: float


def _right(expert: Tensor, target: Tensor) -> Tensor:
    arguments.check_tensor("expert", expert := whole(expert), target.device)
    if expert.is_floating_point() or expert.is_complex():
        raise TypeError(f"expert must hold class indices or bools, got {expert.dtype}")
    answers = expert[..., None] if expert.shape == target.shape else expert
    if answers.dim() == 0 or answers.shape[:-1] != target.shape or answers.shape[-1] == 0:
        raise ValueError(
            f"expert is shaped {tuple(expert.shape)}; it must be {tuple(target.shape)}, or that "
            "and then the number of experts"
        )
    return answers if answers.dtype == torch.bool else answers == target[..., None]


def check(
    source: Source, target: Tensor, expert: Tensor, alpha: float, options: LossOptions
) -> LossCall | DeferralCall:
    target = arguments.class_indices(target, source.rows, source.like.device)
    right = _right(expert, target)
    if not 0 <= alpha < float("inf"):
        raise ValueError(f"alpha must be finite and 0 or more, got {alpha}")
    experts = right.shape[-1]
    if experts == 1 and alpha == 1:  # rejecting costs 1 where the expert is wrong
        return losses.check_loss(source, target, ~right[..., 0], None, UNANCHORED, options)
    statistics = losses.check_statistics(
        source, target, experts, None, options.ignore_index, options.backend
    )
    objective = arguments.objective(source.like, source.rows, source.width - experts, 0.0, options)
    return DeferralCall(statistics, Rows.of(target, objective), right, alpha)


def loss(call: LossCall | DeferralCall) -> Tensor:
    if isinstance(call, LossCall):
        return losses.loss(call)
    source = call.statistics.source
    compared = {"expert": source.flat(call.right).sum(-1)} if source.shards else {}
    row = losses.statistics(call.statistics, **compared)
    shares = call.right.movedim(-1, 0).to(row.shift.dtype)
    own = torch.ones_like(row.shift) if call.alpha == 1 else 1 - (1 - call.alpha) * shares.amax(0)
    return call.rows.reduced(-weighed(torch.cat([own[None], shares]), row.log_probs()).sum(0))
