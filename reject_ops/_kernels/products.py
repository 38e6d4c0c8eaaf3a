"""Matrix products for the linear loss: the fastest that PyTorch ships, accumulated in float32."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._core.torch_internals import onednn_linear
from .._core.tracing import can_read

# Smaller products finish before oneDNN has set up.
_ONEDNN_MULTIPLIES = 1 << 24

_CPU = torch.cpu.get_capabilities()
_HAS_AVX512 = _CPU.get("avx512_f", False)
_HAS_BFLOAT16 = _CPU.get("avx512_bf16", False) or _CPU.get("bf16", False)

_SETTING_LOCK = threading.Lock()


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def is_widened(operand: Tensor) -> bool:
    """Float16 products overflow, and only oneDNN on bfloat16 instructions beats float32."""
    native = operand.dtype == torch.bfloat16 and _HAS_BFLOAT16 and _has_onednn()
    return operand.is_cpu and operand.itemsize == 2 and not native


def as_multiplied(operand: Tensor) -> Tensor:
    """Widened once, where each of several products would otherwise widen it."""
    return operand.float() if is_widened(operand) else operand


def caches_shapes(like: Tensor) -> bool:
    """Whether products may go through oneDNN, which keeps about 1 MiB for each shape it meets."""
    return (
        (_HAS_AVX512 or _HAS_BFLOAT16)
        and like.is_cpu
        and like.dtype != torch.float64
        and _has_onednn()
    )


def usual_rows(rows: int) -> int:
    """The next of a few row counts: 1, 2, 4, 8, 16, 32, then multiples of 32, eight an octave."""
    octave = 1 << (rows - 1).bit_length()
    return rows + -rows % max(min(octave, 32), octave // 16)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """`torch.mm` runs float32 through MKL, which leaves AVX-512 unused on AMD processors."""
    return (
        _HAS_AVX512
        and left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * right.shape[1] >= _ONEDNN_MULTIPLIES
        and _has_onednn()
    )


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN copies a transposed left operand. Transposing the result instead may move less.
    if not left.is_contiguous() and bias is None and right.shape[1] < left.shape[1]:
        left, right = right.t().contiguous(), left.t()
        return _onednn(left, right).t()
    if not right.t().is_contiguous():
        right = right.contiguous()
    return onednn_linear(left, right.t(), bias)


@contextlib.contextmanager
def _float32_accumulation() -> Iterator[None]:
    """Suspends `allow_fp16_accumulation`, under which PyTorch refuses `out_dtype`.

    Products in float16 are no way out: their operand is scaled to the top of its range.
    """
    matmul = torch.backends.cuda.matmul
    with _SETTING_LOCK:  # the setting is the process's, and each GPU has a thread for backward
        allowed, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, False
        try:
            yield
        finally:
            matmul.allow_fp16_accumulation = allowed


def _has_out_dtype(operand: Tensor) -> bool:
    """Whether the device multiplies this half-precision operand straight into float32."""
    return operand.is_cuda and (
        operand.dtype == torch.float16 or torch.cuda.get_device_capability(operand.device)[0] >= 8
    )


def _operands(out: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    if out.dtype == left.dtype or left.is_cpu or _has_out_dtype(left):
        return as_multiplied(left), as_multiplied(right)
    return left.float(), right.float()


def write_product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    """out = left @ right + bias. Without a bias, `out` may be float32 for half-precision input."""
    left, right = _operands(out, left, right)
    bias = None if bias is None else as_multiplied(bias)
    if bias is not None and len(left) == 1:  # cuBLASLt checks even the stride of a single row
        left = left[0][None]
    if _suits_onednn(left, right):
        out.copy_(_onednn(left, right, None if bias is None else bias.contiguous()))
    elif out.dtype != left.dtype and left.is_cuda:
        with _float32_accumulation():
            torch.mm(left, right, out_dtype=out.dtype, out=out)
    elif out.dtype != left.dtype or not (out.is_cpu or out.is_cuda or out.is_contiguous()):
        # MPS has a record of silent faults on strided outputs.
        out.copy_(left @ right if bias is None else torch.addmm(bias, left, right))
    elif bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)


def add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """out += left @ right, where `out` has the compute type."""
    left, right = _operands(out, left, right)
    if _suits_onednn(left, right):
        out.add_(_onednn(left, right).contiguous())  # a transposing copy beats a transposed add
    elif out.is_cuda and len(out) == 1:  # PyTorch would take a single row for a layer's bias
        write_product(term := out.new_empty(out.shape), left, right)
        out.add_(term)
    elif out.dtype == left.dtype:
        out.addmm_(left, right)
    elif left.is_cuda:
        with _float32_accumulation():
            torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    else:
        out.add_(left @ right)


def on_usual_rows(layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """`layer(hidden)`, on rows padded to a usual count where PyTorch would cache their shape."""
    low = hidden.itemsize == 2 or torch.is_autocast_enabled("cpu")
    if not (low and can_read(hidden) and caches_shapes(hidden)):
        return layer(hidden)
    rows = hidden.shape[:-1]
    flat, count = hidden.reshape(rows.numel(), hidden.shape[-1]), rows.numel()
    out = layer(torch.nn.functional.pad(flat, (0, 0, 0, usual_rows(count) - count)))
    return out[:count].view(*rows, out.shape[-1])
