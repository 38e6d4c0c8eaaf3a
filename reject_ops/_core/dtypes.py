"""The stored types, and the type that each is computed in."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # as csrc/core/problem.h


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def in_compute_type(value: Tensor, like: Tensor) -> Tensor:
    dtype = compute_dtype(like.dtype)
    return value if value.dtype is dtype else value.to(dtype)  # even an idle `to` takes a while


def has_float64(device: torch.device) -> bool:
    """Whether it surely has. MPS has not, nor have some of Intel's GPUs."""
    return device.type in ("cpu", "cuda", "meta")


def moved(value: Tensor, device: torch.device) -> Tensor:
    """`value.to(device)`, with float32 for float64 where need be."""
    narrows = value.dtype is torch.float64 and not has_float64(device)
    return (value.float() if narrows else value).to(device)


def where_float64_is(value: Tensor) -> Tensor:
    """On its own device if that has float64, and otherwise on the CPU."""
    return value if has_float64(value.device) else value.cpu()


def no_autocast(like: Tensor) -> torch.autocast:
    """For work on tensors that were already cast as autocast asks."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
