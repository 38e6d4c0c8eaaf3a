"""What the operators on a linear layer share: its schema, checks, cost and optional gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.arguments import check_floats
from .._core.layer import Layer, PerTensor
from .._core.table import Columns
from . import packing
from .autograd import Context

LAYER = "Tensor hidden, Tensor linear_weight, Tensor? bias, SymInt scratch_bytes"


def _check(layer: Layer, columns: Columns) -> None:
    hidden, weight, bias = layer
    if hidden.dim() != 2 or weight.dim() != 2 or columns.dim != 1:
        raise ValueError("hidden and linear_weight must be matrices, with dim 1")
    packing.check_columns(hidden, (len(hidden), len(weight)), columns)
    packing.checked("bias", bias, hidden, (len(weight),), dtype=hidden.dtype)
    check_floats("linear_weight", weight, hidden.device)
    if weight.dtype is not hidden.dtype or weight.shape[1] != hidden.shape[1]:
        raise ValueError("hidden and linear_weight must have the same dtype and features")


def checked_target(
    layer: Layer, target: packing.Optional, columns: Columns, watch: Columns | None = None
) -> packing.Optional:
    _check(layer, columns)
    if watch is not None:
        _check(layer, watch)
    return packing.checked("target", target, layer.hidden, (len(layer.hidden),), dtype=torch.int64)


def product_flops(hidden: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * hidden[0] * weight[0] * weight[1]


def wanted_by(ctx: Context) -> PerTensor[bool]:
    """For a Function whose first arguments are a layer."""
    hidden, weight, bias, *_ = ctx.needs_input_grad
    return PerTensor(hidden, weight, bias)


def as_results(like: Tensor, gradients: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator returns an empty tensor for a gradient that is not wanted."""
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def from_results(results: Sequence[Tensor], wanted: Sequence[bool]) -> PerTensor[Tensor | None]:
    return PerTensor._make(x if want else None for x, want in zip(results, wanted, strict=True))


def fake_gradients(layer: Layer, wanted: Sequence[bool], dtype: torch.dtype) -> tuple[Tensor, ...]:
    gradients = [
        x.new_empty(x.shape, dtype=dtype) if want and x is not None else None
        for x, want in zip(layer, wanted, strict=True)
    ]
    return as_results(layer.hidden, gradients)
