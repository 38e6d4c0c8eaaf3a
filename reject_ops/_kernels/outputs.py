"""Allocates what the kernels write. The operators' fake kernels return the same."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.table import TAIL, Columns, row_shape
from .loading import modules

MAX_DIMS = 5  # the classes, and kMaxRowDims in csrc/core/problem.h
HUGE_PAGE_BYTES = 1 << 22


class Forward(NamedTuple):
    loss: Tensor
    table: Tensor  # of the loss's derivatives
    divisor: Tensor  # what the reduction divides those by


class LogitGradients(NamedTuple):
    logits: Tensor
    reject_logit: Tensor | None = None  # where that is a separate tensor


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for huge pages behind a dense tensor that nothing has written yet."""
    if fresh.nbytes >= HUGE_PAGE_BYTES and fresh.is_cpu and "cpu" in modules:
        modules["cpu"].advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def new_table(logits: Tensor, columns: Columns) -> Tensor:
    shape = (columns.fields, *row_shape(logits, columns.dim))
    return logits.new_empty(shape, dtype=compute_dtype(logits.dtype))


def new_gradient(logits: Tensor) -> Tensor:
    return torch.empty_like(logits) if logits.dim() <= MAX_DIMS else logits.new_empty(logits.shape)


def new_gradients(
    logits: Tensor, reject_logit: Tensor | None = None, inplace: bool = False
) -> LogitGradients:
    d_reject = None if reject_logit is None else reject_logit.new_empty(reject_logit.shape)
    d_logits = logits.detach() if inplace else on_huge_pages(new_gradient(logits))
    return LogitGradients(d_logits, d_reject)


def new_losses(like: Tensor, target: Tensor, reduction: str) -> Tensor:
    size = target.shape if reduction == "none" else ()
    return like.new_empty(size=size, dtype=compute_dtype(like.dtype))


def new_forward(like: Tensor, target: Tensor, reduction: str) -> Forward:
    loss = new_losses(like, target, reduction)
    return Forward(loss, loss.new_empty(size=(TAIL + 1, *target.shape)), loss.new_empty(size=()))
