"""Autocast's copy of a large weight, and of its gradient, on huge pages.

On ordinary pages, the faults take four fifths of such a cast's time.
"""

import torch
from torch import Tensor

from .._core.tracing import can_read
from .._kernels.outputs import HUGE_PAGE_BYTES, on_huge_pages
from . import autograd
from .autograd import Context


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        return on_huge_pages(torch.empty_like(x, dtype=dtype)).copy_(x)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        if autograd.needs_reference(upstream):
            return upstream.to(ctx.dtype), None
        return cast(upstream, ctx.dtype), None


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`."""
    if x.dtype == dtype or not can_read(x) or x.nbytes < HUGE_PAGE_BYTES:
        return x.to(dtype)
    return _Cast.apply(x, dtype)
