"""Calls the kernels that only the CPU module has. As in native.py, nothing here checks."""

from torch import Tensor

from .._core.dtypes import in_compute_type
from .._core.sampling import Chances, Picks
from .._core.table import Columns
from . import native
from .native import DTYPE_CODES, Struct, address, labels_struct, logits_struct

FEW_ROWS = 8  # kFewRows in csrc/cpu/kernels.h


def _matrix(tensor: Tensor) -> Struct:
    """Each of its rows must be contiguous."""
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *tensor.shape, tensor.stride(0)


def _picks(picks: Picks) -> Struct:
    return picks.columns.data_ptr(), picks.values.data_ptr(), *picks.columns.shape, picks.drawn


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def sample(
    logits: Tensor,
    target: Tensor | None,
    columns: Columns,
    chances: Chances,
    position: Tensor,
    picks: Picks,
    first_column: int,
) -> None:
    """As `sampling.sample`, for logits whose rows are contiguous."""
    native.launch(
        "sample",
        logits,
        logits_struct(logits, columns),
        labels_struct(target, columns),
        (chances.shift.data_ptr(), chances.rate.data_ptr(), chances.fewest, position.data_ptr()),
        _picks(picks),
        first_column,
    )


def gather(picks: Picks, source: Tensor, sums: Tensor) -> None:
    """sums += P @ source, where the picks are the sparse matrix P."""
    source = _dense_rows(source)
    native.launch("gather", source, _picks(picks), _matrix(source), _matrix(sums))


def scatter(picks: Picks, source: Tensor, common: Tensor | None, sharing: int, out: Tensor) -> None:
    """out = P.T @ source, with `common` added to its first `sharing` rows."""
    source, sharing = _dense_rows(source), 0 if common is None else sharing
    native.launch(
        "scatter", source, _picks(picks), _matrix(source), address(common), sharing, _matrix(out)
    )


def multiply(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    """out = left @ right + bias, for up to FEW_ROWS rows and contiguous columns in `right`."""
    left = _dense_rows(in_compute_type(left, left))
    bias = None if bias is None else bias.contiguous()
    native.launch("multiply", out, _matrix(left), _matrix(right.t()), address(bias), _matrix(out))
