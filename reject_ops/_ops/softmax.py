"""Softmax by the kernels, where no gradient is needed: it is the gradient of logsumexp."""

import torch
from torch import Tensor

from .._core.table import EXP_SUM, Columns
from .._core.tracing import can_read
from .._kernels import native, outputs
from .._kernels.loading import obstacle_for

# Below this many logits `torch.softmax` is faster. Along the last dimension a row costs it 64 more.
_LEAST_LOGITS = 1 << 16


def softmax(u: Tensor, dim: int) -> Tensor:
    if (
        (u.requires_grad and torch.is_grad_enabled())
        or not can_read(u)
        or u.numel() * (1 + 64 * (dim == u.dim() - 1) / u.shape[dim]) < _LEAST_LOGITS
        or obstacle_for(u)
        or not (out := outputs.new_gradients(u)).logits.is_contiguous()
    ):
        return u.softmax(dim)
    columns = Columns(dim, 0, "none", -1)
    table = native.reduce(u, None, columns)
    table[EXP_SUM].reciprocal_()
    return native.expand(u, None, columns, table, 1.0, 1.0, out).logits
