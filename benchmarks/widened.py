"""Makes PyTorch multiply bfloat16 matrices in float32, for processors without such instructions.

There its own kernels are up to 60 times slower than in float32, and a timing shows little else.
Tensors stay bfloat16, and products accumulate in float32 as they do in hardware. The float32 copies
lie in buffers that are kept, so after the first step they add no allocation or page fault.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_buffers: dict[int, Tensor] = {}


def _room(slot: int, size: int) -> Tensor:
    if slot not in _buffers or len(_buffers[slot]) < size:
        _buffers[slot] = torch.empty(size)
    return _buffers[slot][:size]


def _wide(slot: int, x: Tensor) -> Tensor:
    if x.dim() > 1 and x.mT.is_contiguous() and not x.is_contiguous():
        return _wide(slot, x.mT).mT
    return _room(slot, x.numel()).view(x.shape).copy_(x)


def _product(name: str, *operands: Tensor, out: Tensor | None = None, **factors: Any) -> Tensor:
    *_, left, right = operands
    shape = torch.Size([*left.shape[:-1], right.shape[-1]])
    result = _room(-1, shape.numel()).view(shape)
    getattr(torch, name)(*(_wide(*each) for each in enumerate(operands)), out=result, **factors)
    return result.bfloat16() if out is None else out.resize_(shape).copy_(result)


def _attention(name: str, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    def wide(x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) else x

    found = getattr(torch.ops.aten, name)(
        *map(wide, args), **{key: wide(value) for key, value in options.items()}
    )
    if name.endswith("backward"):
        return tuple(gradient.bfloat16() for gradient in found)
    output, logsumexp = found
    return output.bfloat16(), logsumexp


def widen_products() -> torch.library.Library:
    """Holds for as long as the result is kept, in eager and in compiled code."""
    library = torch.library.Library("aten", "IMPL")

    def replace(operator: str, widened: Callable[..., Any]) -> None:
        own = torch.library.get_kernel(f"aten::{operator}", "CPU")

        def kernel(keys: Any, *args: Any, **options: Any) -> Any:
            if args[0].dtype == torch.bfloat16:
                return widened(*args, **options)
            return own.call_boxed(keys, *args, **options)

        library.impl(operator, kernel, "CPU", with_keyset=True)

    for name in ("mm", "addmm", "bmm"):
        for operator in (name, f"{name}.out"):
            replace(operator, functools.partial(_product, name))
    attention = "_scaled_dot_product_flash_attention_for_cpu"
    for name in (attention, f"{attention}_backward"):
        replace(name, functools.partial(_attention, name))
    return library
