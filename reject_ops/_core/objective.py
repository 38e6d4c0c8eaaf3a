"""Which loss to take."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class FromLogProb:
    """A `phi` of your own, Φ(u, j) = fn(log p_j), which runs on the fused kernels.

    `fn` works elementwise and is differentiable by autograd.
    """

    fn: Callable[[Tensor], Tensor]

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.fn(logits.log_softmax(1).gather(1, target[:, None]).squeeze(1))


Phi = str | Callable[[Tensor, Tensor], Tensor]

# In the order of the enums in csrc/core/problem.h.
PHIS = ("ce", "gce", "squared", "least_squares")
# What the reject logit is: a logit like the others, or an offset from the classes' logsumexp.
# CHOW is a head's offset, under which the classes train to log-probabilities; see `power_for`.
UNANCHORED, ODDS, CHOW = range(3)

# MAE's optimum is infinite logits, so no power is right. At 1 a head grows sure of everything.
_MAE_POWER = 2.0


class LossOptions(NamedTuple):
    """The options that every form of the loss takes, as the user gave them."""

    phi: Phi = "ce"
    q: float | Tensor | None = None
    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    backend: str = "auto"


class Objective(NamedTuple):
    """Which loss to take, checked. MAE appears as GCE with q = 1."""

    phi: Phi
    cost: float | Tensor  # a tensor is 0-dimensional or shaped like the target
    q: float | Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    anchor: int = UNANCHORED

    @property
    def moment(self) -> str:
        if self.phi == "squared":
            return "exp_squared"
        if self.phi == "least_squares":
            return "logit_squares"
        if self.anchor == CHOW and self.phi == "gce":
            return "exp_power"
        return "sum" if self.smoothing > 0 else "none"

    @property
    def needs_grad(self) -> bool:
        """The kernels have no derivative for the cost or the weights; PyTorch's Φ has."""
        cost, weight = self.cost, self.weight
        return (
            (type(cost) is not float and cost.requires_grad)  # type: ignore[union-attr]
            or (weight is not None and weight.requires_grad)
        ) and torch.is_grad_enabled()

    def for_chunks(self) -> "Objective":
        """Unreduced, and with copies of what all rows share, which may change before backward."""
        cost, q, weight = (
            x.clone() if isinstance(x, Tensor) else x for x in (self.cost, self.q, self.weight)
        )
        return self._replace(cost=cost, q=q, weight=weight, reduction="none")  # type: ignore[arg-type]


def power_for(q: float | Tensor) -> float | Tensor:
    """GCE's best logits are log p / (1 - q), so a head multiplies its log p by this for Φ."""
    if isinstance(q, Tensor):
        return torch.where(q < 1, 1 / (1 - q), _MAE_POWER)
    return 1 / (1 - q) if q < 1 else _MAE_POWER
