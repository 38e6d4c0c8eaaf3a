"""The small typed values that the public functions turn their arguments into."""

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
MOMENTS = ("none", "exp_squared", "sum", "squares", "argmax")

# The rows of a table of statistics.
SHIFT, EXP_SUM, EXTRA, LABEL, TAIL = range(5)
MOST_INDEXED = 1 << 24  # classes whose index a float32 table holds exactly


class Objective(NamedTuple):
    """Which loss to take. MAE appears as GCE with q = 1."""

    phi: Phi
    cost: float | Tensor  # a tensor is 0-dimensional or shaped like the target
    q: float | Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    anchored: bool = False  # the reject logit is an offset from the logsumexp of the classes

    @property
    def moment(self) -> str:
        if self.phi == "squared":
            return "exp_squared"
        if self.phi == "least_squares":
            return "squares"
        return "sum" if self.smoothing > 0 else "none"


class Columns(NamedTuple):
    """How to read rows of logits, and what to gather from them."""

    dim: int
    tail: int  # trailing columns that are not classes
    moment: str
    ignore_index: int
    first_class: int = 0  # of a shard or a tile
    scale: float = 1.0
    softcap: float = 0.0  # 0 is none

    def row_shape(self, logits: Tensor) -> tuple[int, ...]:
        return row_shape(logits, self.dim)


def row_shape(logits: Tensor, dim: int) -> tuple[int, ...]:
    shape = tuple(logits.shape)
    return shape[:dim] + shape[dim + 1 :]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def in_compute_type(value: Tensor, like: Tensor) -> Tensor:
    dtype = compute_dtype(like.dtype)
    return value if value.dtype is dtype else value.to(dtype)  # even an idle `to` takes a while
