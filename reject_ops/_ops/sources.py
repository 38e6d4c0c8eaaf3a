"""Where a call's logits come from: a tensor, a linear layer, or a module to be called."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core import arguments
from .._core.dtypes import compute_dtype, in_compute_type
from .._core.labels import Target
from .._core.layer import Layer
from .._core.rows import without_ignored
from .._core.table import Columns, row_shape
from .._core.tracing import is_distributed, whole
from .._kernels.chunks import tiling_for
from .._kernels.products import on_usual_rows
from .called import Called, extremes_of, times
from .casts import cast
from .shards import Shards

# Tensors of a row's size, in the compute type, that a step by chunks of rows is taken to hold.
_COPIES = 2  # the logits and their gradient
_COPIES_IN_PYTORCH = 8  # the temporaries of two calls of a Φ, and of their backward
_COPIES_IN_A_CALL = 3  # those of an adapter


class Source(NamedTuple):
    """Checked, and made of this rank's plain tensors."""

    data: Tensor | Layer | Called
    like: Tensor  # of the logits' dtype and device
    rows: tuple[int, ...]  # as the user shaped them; a layer's are flattened
    dim: int
    width: int  # columns in a whole row
    scale: float | Tensor = 1.0  # positive, and with no gradient; see `_split`
    softcap: float = 0.0
    scratch_bytes: int | None = None
    shards: Shards | None = None
    hidden: Tensor | None = None  # that sharded logits were made from, for the ranks to compare
    is_flat: bool = False
    gradient_samples: int = 0  # 0 asks for the exact gradient
    why_held: str = ""  # for logits that a layer had to make all at once

    def classes(self, tail: int) -> int:
        return arguments.class_count("linear_weight" if self.is_flat else "input", self.width, tail)

    def columns(
        self, tail: int, moment: str, ignore_index: int = -1, power: float | Tensor = 1.0
    ) -> Columns:
        return Columns(self.dim, tail, moment, ignore_index, 0, self.scale, self.softcap, power)

    def flat(self, value: Tensor) -> Tensor:
        """A tensor that starts with the user's rows, with them as `data` has them."""
        if not self.is_flat or len(self.rows) == 1:
            return value
        return value.flatten(0, len(self.rows) - 1) if self.rows else value[None]

    def shaped(self, value: Tensor) -> Tensor:
        """A tensor that ends with the rows of `data`, with them as the user has them."""
        return value.reshape((*value.shape[:-1], *self.rows)) if self.is_flat else value

    @property
    def scratch(self) -> int:
        return self.scratch_bytes or tiling_for(self.like).scratch_bytes

    def row_bytes(self, in_pytorch: bool) -> int:
        copies = _COPIES + _COPIES_IN_PYTORCH * in_pytorch
        copies += _COPIES_IN_A_CALL * isinstance(self.data, Called)
        return copies * self.width * compute_dtype(self.like.dtype).itemsize

    def rows_at_once(self, in_pytorch: bool) -> int:
        """Whole rows within the scratch, for work in PyTorch's operators or in the kernels."""
        rows = max(self.scratch // self.row_bytes(in_pytorch), 1)
        return rows - rows % 32 if rows > 32 else rows

    def heated(self, temperature: float | Tensor) -> "Source":
        """With the logits divided by a positive number, before any cap and after any rounding."""
        if isinstance(temperature, Tensor):
            temperature = in_compute_type(temperature.detach(), self.like).to(self.like.device)
        return self._replace(scale=self.scale / temperature)

    def held(self, target: Tensor | None = None, ignore_index: int = -1) -> Tensor:
        """All of this rank's logits at once, not yet scaled or capped."""
        if isinstance(self.data, Tensor):
            return self.data
        if isinstance(self.data, Called):
            return self.data.logits()
        hidden, weight, bias = self.data.counted(target, ignore_index)
        return on_usual_rows(lambda x: torch.nn.functional.linear(x, weight, bias), hidden)


class _Transform(NamedTuple):
    scale: float | Tensor
    softcap: float
    sign: Tensor | None  # multiplies the stored logits


def _split(scale: float | Tensor, softcap: float | None, like: Tensor) -> _Transform:
    """A tensor's size goes to the kernels, which apply it without rounding, as they do a float.

    What is left is exactly 1, -1 or 0, and carries the gradient.
    """
    for name, value in (("logit_scale", scale), ("softcap", softcap)):
        if not (value is None or isinstance(value, Tensor) or 0 < value < math.inf):
            raise ValueError(f"{name} must be positive and finite, got {value}")
    if isinstance(softcap, Tensor):
        raise TypeError("softcap must be a number, got a tensor")
    if not isinstance(scale, Tensor):
        return _Transform(float(scale), float(softcap or 0), None)
    if scale.dim():
        raise ValueError(f"logit_scale must have no dimensions, got {tuple(scale.shape)}")
    scale = in_compute_type(whole(scale), like).to(like.device)
    size = torch.where(scale == 0, 1, scale.detach().abs())
    return _Transform(size, float(softcap or 0), scale / size)


def from_logits(input: Tensor, dim: int) -> Source:
    dim = arguments.class_dim(input, dim)
    rows, width = row_shape(input, dim), input.shape[dim]
    if type(input) is Tensor or not is_distributed(input):
        return Source(input, input, rows, dim, width)
    shards, local = Shards.of("input", input, dim), input.to_local()  # type: ignore[attr-defined]
    return Source(local, local, rows, dim, width, shards=shards)


def from_output(
    logits: Tensor, hidden: Tensor, logit_scale: float | Tensor, softcap: float | None
) -> Source:
    """As `from_layer`, for a layer that had to be called."""
    source = from_logits(logits, -1)
    data, (scale, softcap, sign) = source.like, _split(logit_scale, softcap, source.like)
    if sign is not None:
        data = times(data, source.shards.shared(sign) if source.shards else sign)
    return source._replace(data=data, scale=scale, softcap=softcap, hidden=hidden)


def _checked_scratch(scratch_bytes: int | None) -> int | None:
    if scratch_bytes is not None and not scratch_bytes >= 1:
        raise ValueError(f"scratch_bytes must be positive, got {scratch_bytes}")
    return scratch_bytes and int(scratch_bytes)


def from_module(
    module: nn.Module,
    input: Tensor,
    width: int,
    logit_scale: float | Tensor,
    softcap: float | None,
    scratch_bytes: int | None,
) -> Source:
    """As `from_layer`, for a layer that will be called on some rows at a time."""
    rows, (scale, softcap, sign) = tuple(input.shape[:-1]), _split(logit_scale, softcap, input)
    hidden = input.reshape(math.prod(rows), input.shape[-1])
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    called = Called(hidden, module, dict(trained), sign, None)
    return Source(
        called,
        hidden,
        rows,
        1,
        width,
        scale,
        softcap,
        _checked_scratch(scratch_bytes),
        is_flat=True,
    )


def with_extremes(source: Source) -> Source:
    called = source.data
    assert isinstance(called, Called)
    return source._replace(data=called._replace(extremes=extremes_of(called.hidden)))


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    arguments.check_floats("input", input)
    arguments.check_floats("linear_weight", weight, input.device)
    if input.dim() == 0 or weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"linear_weight is shaped {tuple(weight.shape)} and input {tuple(input.shape)}; "
            "they must be (classes, D) and (..., D)"
        )
    if bias is not None:
        arguments.check_floats("linear_bias", bias, input.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"linear_bias is shaped {tuple(bias.shape)}; it must be ({weight.shape[0]},)"
            )


def _autocast(layer: Layer) -> Layer:
    """Cast as `F.linear` would."""
    given = layer.hidden.dtype
    if not layer.hidden.is_meta and torch.is_autocast_enabled(device := layer.hidden.device.type):
        low = torch.get_autocast_dtype(device)
        parts = [x if x is None or x.dtype == torch.float64 else cast(x, low) for x in layer]
        layer = Layer(*parts)  # type: ignore[arg-type]
    for name, x in (("linear_weight", layer.weight), ("linear_bias", layer.bias)):
        if x is not None and x.dtype != layer.hidden.dtype:
            raise TypeError(f"{name} is {x.dtype}; it must have the input's dtype, {given}")
    return layer


def check_samples(gradient_samples: int | None) -> int:
    """0 stands for None."""
    if gradient_samples is None:
        return 0
    is_integer = isinstance(gradient_samples, numbers.Integral | torch.SymInt)
    if not is_integer or isinstance(gradient_samples, bool):
        raise TypeError(f"gradient_samples must be an integer or None, got {gradient_samples!r}")
    if gradient_samples < 1:
        raise ValueError(
            "gradient_samples must be 1 or more, or None for the exact gradient, "
            f"got {gradient_samples}"
        )
    return int(gradient_samples)


def from_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float | Tensor,
    softcap: float | None,
    scratch_bytes: int | None,
    target: Target | None = None,
    ignore_index: int = -1,
    *,
    gradient_samples: int | None = None,
) -> Source:
    """`target` says which rows to keep out of a tensor `logit_scale`'s gradient."""
    _check_layer(input := whole(input), weight, bias)
    scratch_bytes = _checked_scratch(scratch_bytes)
    rows, width, samples = tuple(input.shape[:-1]), weight.shape[0], check_samples(gradient_samples)
    scale, softcap, sign = _split(logit_scale, softcap, input)
    if sign is not None:
        labels = arguments.row_labels(target, rows, input, ignore_index)
        input = input if labels is None else without_ignored(input, labels, ignore_index)
    if input.dim() != 2:  # a needless view would stop autograd from adding to the gradient in place
        input = input.reshape(math.prod(rows), weight.shape[1])
    layer, shards = Layer(input, weight, bias), None
    if is_distributed(weight):
        shards = Shards.of("linear_weight", weight, 0)
        layer, sign = shards.local_layer(layer), None if sign is None else shards.shared(sign)
    elif bias is not None:
        layer = layer._replace(bias=whole(bias))
    if sign is not None:
        hidden = (in_compute_type(layer.hidden, input) * sign).to(input.dtype)
        layer = Layer(hidden, layer.weight, None if layer.bias is None else times(layer.bias, sign))
    layer = _autocast(layer)
    return Source(
        layer,
        layer.hidden,
        rows,
        dim=1,
        width=width,
        scale=scale,
        softcap=softcap,
        scratch_bytes=scratch_bytes,
        shards=shards,
        hidden=input,
        is_flat=True,
        gradient_samples=samples,
    )
