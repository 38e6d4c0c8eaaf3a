"""Allocates what the kernels write. The operators' fake kernels return the same."""

import torch
from torch import Tensor

from ._backends import modules
from ._objective import TAIL, Columns, compute_dtype

MAX_DIMS = 5  # the classes, and kMaxRowDims in csrc/core/problem.h
_HUGE_PAGE_BYTES = 1 << 22

Gradients = tuple[Tensor, Tensor | None]  # of the logits and of a separate reject logit


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for huge pages behind a dense tensor that nothing has written yet."""
    if fresh.nbytes >= _HUGE_PAGE_BYTES and fresh.is_cpu:
        modules["cpu"].advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def new_table(logits: Tensor, columns: Columns) -> Tensor:
    shape = (TAIL + columns.tail, *columns.row_shape(logits))
    return logits.new_empty(shape, dtype=compute_dtype(logits.dtype))


def new_gradient(logits: Tensor) -> Tensor:
    return torch.empty_like(logits) if logits.dim() <= MAX_DIMS else logits.new_empty(logits.shape)


def new_gradients(logits: Tensor, reject_logit: Tensor | None = None) -> Gradients:
    d_reject = None if reject_logit is None else reject_logit.new_empty(reject_logit.shape)
    return on_huge_pages(new_gradient(logits)), d_reject


def new_losses(like: Tensor, target: Tensor, reduction: str) -> Tensor:
    size = target.shape if reduction == "none" else ()
    return like.new_empty(size=size, dtype=compute_dtype(like.dtype))


def new_loss(like: Tensor, target: Tensor, reduction: str) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the loss, its table of derivatives and the mean's divisor."""
    loss = new_losses(like, target, reduction)
    return loss, loss.new_empty(size=(TAIL + 1, *target.shape)), loss.new_empty(size=())
