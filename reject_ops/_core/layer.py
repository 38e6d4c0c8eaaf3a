"""A linear output layer, whose logits need never be held."""

from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from .rows import without_ignored

_T = TypeVar("_T")


class Layer(NamedTuple):
    """The logits are hidden @ weight.T + bias."""

    hidden: Tensor  # (N, D)
    weight: Tensor  # (columns, D)
    bias: Tensor | None

    def counted(self, target: Tensor | None, ignore_index: int) -> "Layer":
        """With its ignored rows zeroed."""
        if target is None:
            return self
        return Layer(without_ignored(self.hidden, target, ignore_index), self.weight, self.bias)


class PerTensor(NamedTuple, Generic[_T]):
    """Something for each tensor of a layer, such as its gradient."""

    hidden: _T
    weight: _T
    bias: _T
