"""Makes CPU tensors take the Python branches of a GPU, and refuses the products that it would.

The rules were read from PyTorch's `native/cuda/Blas.cpp`, `cuBlasCommonArgs.h` and `CUDABlas.cpp`.
"""

import contextlib
from typing import NamedTuple

import torch
from stand_in import StandIn

from reject_ops._kernels import loading, native

aten = torch.ops.aten


class Product(NamedTuple):
    shape: tuple[int, int, int]  # rows, terms, columns
    dtype: torch.dtype
    out_dtype: torch.dtype
    copies: bool  # whether PyTorch must first copy a matrix into a layout that cuBLAS takes
    aligned: bool  # to 16 bytes, as the fastest kernels need
    float16_sums: bool


def by_rows(matrix):
    """The matrix or its transpose, whichever cuBLAS is given as rows. None if it needs a copy."""
    for view in (matrix, matrix.t()):
        if view.is_contiguous():
            return view
    for view in (matrix.t(), matrix):
        if view.stride(1) == 1 and view.stride(0) >= view.shape[1]:
            return view
    return None


def takes_cublaslt(out, added, right):
    """PyTorch gives it what looks like a layer with a bias, and does not mend the strides first."""
    return (
        added is not None
        and out.is_contiguous()
        and added.is_contiguous()
        and added.squeeze().dim() == 1
        and min(right.shape) > 1
    )


class CheckedProducts(StandIn):
    def __init__(self, capability):
        super().__init__()
        self.capability, self.products = capability, []

    def run(self, func, args, kwargs):
        if func.overloadpacket not in (aten.mm, aten.addmm, aten.addmm_):
            return func(*args, **kwargs)
        *added, left, right = (x for x in args if isinstance(x, torch.Tensor))
        added = added[0] if added else None
        out = added if func.overloadpacket is aten.addmm_ else kwargs.get("out")
        if out is None:
            out = left.new_empty(len(left), right.shape[1])
        self.check_dtypes(out, added, left, right, "dtype" in func.name())
        self.check_layouts(out, added, left, right)
        exact = left.double() @ right.double()
        return out.copy_(exact if added is None else exact + added)

    def check_dtypes(self, out, added, left, right, has_out_dtype):
        assert left.dtype == right.dtype and (added is None or added.dtype == out.dtype)
        if not has_out_dtype:
            assert out.dtype == left.dtype
            return
        assert left.itemsize == 2 and out.dtype == torch.float32
        if left.dtype == torch.float16:
            assert not torch.backends.cuda.matmul.allow_fp16_accumulation
        else:
            assert self.capability >= (8, 0)

    def check_layouts(self, out, added, left, right):
        assert out.shape == (len(left), right.shape[1]), "PyTorch would resize `out`"
        views = [by_rows(matrix) for matrix in (out, left, right)]
        assert views[0] is not None, "`out` would be written through a copy"
        if takes_cublaslt(out, added, right):
            assert added.dim() == 1, "an accumulator would be taken for a bias"
            assert all(v is None or v.stride(0) >= v.shape[1] for v in views), "leading dimension"
        self.products.append(
            Product(
                (*left.shape, right.shape[1]),
                left.dtype,
                out.dtype,
                copies=any(view is None for view in views),
                aligned=all(
                    v is None or v.data_ptr() % 16 == v.stride(0) * v.itemsize % 16 == 0
                    for v in views
                ),
                float16_sums=torch.backends.cuda.matmul.allow_fp16_accumulation,
            )
        )


@contextlib.contextmanager
def as_cuda(capability=(8, 0)):
    """Yields the list of products made. The CPU's kernels stand in for the GPU's."""
    kernels, mode = loading.modules["cpu"], CheckedProducts(capability)
    with mode.unseen() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(
            native, "launch", lambda name, _, *args: getattr(kernels, name)((1, 0), *args)
        )
        yield mode.products
