"""Logits that are never made, in the hands of a model's own `forward`.

The output layer is replaced by one that returns `DeferredLogits`. The model then scales, caps,
shifts, pools and flattens them as it would a tensor. What it does to rows is done to the hidden
states, and what it does to values is noted. Its call of `F.cross_entropy` goes to a reader.
Anything else raises, so no model is served approximately.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

IGNORED = -100  # the target of a row that does not count, throughout Transformers
# The method for each of PyTorch's functions. The compiler sends operators this way too.
_FUNCTIONS = {
    "cross_entropy": "_cross_entropy",
    "tanh": "tanh",
    "gather": "gather",
    "add": "__add__",
    "getitem": "__getitem__",
    "__getitem__": "__getitem__",
}


class Transform(NamedTuple):
    """The logits are scale * (output + bias), or with a cap, cap * tanh(that)."""

    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, output: Tensor) -> Tensor:
        output = output if self.bias is None else output + self.bias
        output = output if self.scale == 1 else output * self.scale
        return output if self.cap is None else output.tanh() * self.cap


class Unsupported(ValueError):
    """The model does something that cannot be done exactly without its logits."""


def _refuse(operation: str) -> NoReturn:
    raise Unsupported(
        f"the model applies {operation} to its logits, which reject_ops cannot do without making "
        "them. It follows scaling, a soft cap, a bias, a choice of rows and cross entropy."
    )


def _keeps_classes(index: tuple[Any, ...], dims: int) -> bool:
    if isinstance(index[-1], slice) and index[-1] == slice(None):
        return True
    used = 0
    for place, part in enumerate(index):
        if part is Ellipsis:
            if place < len(index) - 1:
                return False
        elif part is not None:
            used += part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1
    return used < dims


OnLoss = Callable[["DeferredLogits", Tensor, str], Tensor]  # logits, target, reduction


class DeferredLogits:
    """`transform(layer(hidden))`, not yet computed."""

    def __init__(
        self, hidden: Tensor, layer: nn.Module, on_loss: OnLoss, transform: Transform
    ) -> None:
        self.hidden, self.layer, self.on_loss, self.transform = hidden, layer, on_loss, transform
        self.classes: int = layer.out_features  # type: ignore[assignment]
        self.shape = torch.Size([*hidden.shape[:-1], self.classes])
        self.ndim, self.dtype, self.device = hidden.dim(), hidden.dtype, hidden.device

    def of_rows(self, hidden: Tensor) -> "DeferredLogits":
        return DeferredLogits(hidden, self.layer, self.on_loss, self.transform)

    def _with(self, transform: Transform) -> "DeferredLogits":
        return DeferredLogits(self.hidden, self.layer, self.on_loss, transform)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *_: Any, **__: Any) -> "DeferredLogits":
        """The head computes in float32 or wider, on its own device."""
        return self

    def reshape(self, *shape: Any) -> "DeferredLogits":
        *rows, width = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        if width not in (self.classes, -1):
            _refuse(f"a reshape to {width} columns")
        hidden = self.hidden.reshape(*rows, -1 if width == -1 else self.hidden.shape[-1])
        if hidden.shape[-1] != self.hidden.shape[-1]:
            _refuse("a reshape that joins rows")
        return self.of_rows(hidden)

    def __getitem__(self, index: Any) -> "DeferredLogits":
        if not _keeps_classes(index if isinstance(index, tuple) else (index,), self.ndim):
            _refuse("a choice of classes")
        return self.of_rows(self.hidden[index])

    def gather(self, dim: int, index: Tensor) -> "DeferredLogits":
        is_of_rows = dim == 0 and self.ndim == 2 and index.shape[1:] == (self.classes,)
        if not (is_of_rows and index.stride(1) == 0):
            _refuse("a choice of classes")
        return self[index[:, 0]]

    def __mul__(self, factor: Any) -> "DeferredLogits":
        if not isinstance(factor, (int, float)) or factor <= 0:
            _refuse("a factor that is not a positive number")
        bias, scale, cap = self.transform
        if cap is None:
            return self._with(Transform(bias, scale * factor))
        return self._with(Transform(bias, scale, cap * factor))

    def __truediv__(self, divisor: Any) -> "DeferredLogits":
        return self * (1 / divisor)

    def __add__(self, term: Any) -> "DeferredLogits":
        bias, scale, cap = self.transform
        is_bias = isinstance(term, Tensor) and 0 < term.dim() <= self.ndim and cap is None
        if not (is_bias and term.numel() == term.shape[-1] == self.classes):
            _refuse("a sum with something other than a bias")
        term = term.flatten() / scale
        return self._with(Transform(term if bias is None else bias + term, scale))

    def tanh(self) -> "DeferredLogits":
        if self.transform.cap is not None:
            _refuse("a second tanh")
        return self._with(Transform(self.transform.bias, self.transform.scale, 1.0))

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = IGNORED,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        size_average: None = None,
        reduce: None = None,
    ) -> Tensor:
        if weight is not None or label_smoothing:
            _refuse("a weighted or smoothed cross entropy")
        if self.ndim != 2 or target.is_floating_point():
            _refuse("a cross entropy without one class index for each row")
        if ignore_index != IGNORED:
            target = torch.where(target == ignore_index, IGNORED, target)
        return self.on_loss(self, target, reduction)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = function.__name__
        if name == "add" and isinstance(args[0], Tensor):
            args = args[::-1]
        if name not in _FUNCTIONS or not (args and isinstance(args[0], DeferredLogits)):
            _refuse(name)
        return getattr(args[0], _FUNCTIONS[name])(*args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            _refuse(name)
        raise AttributeError(name)

    def __setitem__(self, *_: Any) -> None:
        _refuse("an assignment")

    view = reshape
    __rmul__ = __mul__
    contiguous = float = to


class DeferringLayer(nn.Module):
    """Stands in for the output layer during one call of the model."""

    def __init__(self, layer: nn.Module, on_loss: OnLoss) -> None:
        super().__init__()
        self.layer, self.on_loss = layer, on_loss

    @property
    def weight(self) -> Any:
        """Some models cast the hidden state to its dtype."""
        return self.layer.weight

    def forward(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(hidden, self.layer, self.on_loss, Transform())
