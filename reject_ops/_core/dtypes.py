"""The stored types, and the type that each is computed in."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # as csrc/core/problem.h


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def in_compute_type(value: Tensor, like: Tensor) -> Tensor:
    dtype = compute_dtype(like.dtype)
    return value if value.dtype is dtype else value.to(dtype)  # even an idle `to` takes a while


def no_autocast(like: Tensor) -> torch.autocast:
    """For work on tensors that were already cast as autocast asks."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
