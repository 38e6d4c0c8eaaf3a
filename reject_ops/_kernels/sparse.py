"""Products with P, the sparse matrix whose entries are the picks: weighted sums of rows.

Each has a CPU kernel, and a form in PyTorch with static shapes for other devices.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._core.sampling import Picks
from . import cpu_only
from .chunks import has_cpu_kernels
from .outputs import on_huge_pages


def _weights(picks: Picks, width: int, like: Tensor) -> Tensor:
    return torch.where(picks.columns < width, picks.values, 0).to(like.dtype)


def add_product(sums: Tensor, picks: Picks, source: Tensor) -> None:
    """sums += P @ source, where `sums` has the compute type."""
    if has_cpu_kernels(source):
        return cpu_only.gather(picks, source, sums)
    width = len(source)
    columns, weights = picks.columns.clamp(max=width - 1), _weights(picks, width, source)
    sums += embedding_bag(columns, source.contiguous(), mode="sum", per_sample_weights=weights)


def transposed_product(
    picks: Picks, source: Tensor, width: int, common: Tensor | None = None
) -> Tensor:
    """P.T @ source, with the row `common` added for every column but the tail's."""
    classes = width - picks.tail
    if has_cpu_kernels(source):
        out = on_huge_pages(source.new_empty(width, source.shape[1]))
        cpu_only.scatter(picks, source, common, classes, out)
        return out
    columns, device = picks.columns.flatten(), source.device
    # Empty slots weigh 0. They are dealt out, since one thread would sum them all for one column.
    dealt = torch.arange(len(columns), device=device) % width
    columns, order = torch.where(columns < width, columns, dealt).sort(stable=True)
    out = embedding_bag(
        order // picks.columns.shape[1],
        source.contiguous(),
        torch.searchsorted(columns, torch.arange(width, device=device)),
        mode="sum",
        per_sample_weights=_weights(picks, width, source).flatten()[order],
    )
    if common is not None:
        out[:classes] += common
    return out


def sum_of_rows(source: Tensor, weights: Tensor) -> Tensor:
    """weights @ source in the weights' type, with the same bits on any number of threads."""
    sums = weights.new_zeros(1, source.shape[1])
    if not has_cpu_kernels(source):
        for rows, part in zip(source.split(1 << 14), weights.split(1 << 14), strict=True):
            sums += (rows * part[:, None]).sum(0)
        return sums[0]
    columns = torch.arange(len(source) + 1, dtype=torch.int32)  # with an empty slot for a label
    values = torch.nn.functional.pad(weights, (0, 1))
    cpu_only.gather(Picks(columns[None], values[None], tail=0), source, sums)
    return sums[0]
