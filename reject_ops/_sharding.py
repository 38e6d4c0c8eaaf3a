"""Row statistics of logits, or of an output layer, sharded along the classes.

Each rank reduces its own columns, and one all-gather of a few numbers a row lets every rank merge
the same table. Backward needs no exchange for logits, and one sum for the hidden state.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _backends, _fused, _fused_linear, _ranges
from ._chunks import Layer
from ._objective import MOST_INDEXED, Columns
from ._statistics import merge


def is_distributed(value: object) -> bool:
    # Whoever made a DTensor has imported its module, which takes too long to do for everyone.
    return (
        isinstance(value, Tensor)
        and type(value) is not Tensor
        and "torch.distributed.tensor" in sys.modules
        and isinstance(value, torch.distributed.tensor.DTensor)
    )


def whole(*values: Any) -> list[Any]:
    """Small arguments as plain tensors, the same on every rank."""
    return [value.full_tensor() if is_distributed(value) else value for value in values]


class _Shards(NamedTuple):
    mesh: Any  # the one-dimensional mesh that the classes are spread over
    rank: int
    starts: list[int]  # each rank's first column, then the number of columns
    classes: int

    @staticmethod
    def of(name: str, tensor: Any, dim: int, tail: int) -> "_Shards":
        from torch.distributed.tensor import Shard

        if tensor.shape[dim] > MOST_INDEXED:
            raise ValueError(f"{name} may have 2^24 sharded classes, got {tensor.shape[dim]}")
        placements = tensor.placements
        spread = [axis for axis, p in enumerate(placements) if not p.is_replicate()]
        if len(spread) != 1 or placements[spread[0]] not in (Shard(dim), Shard(dim - tensor.dim())):
            raise ValueError(
                f"{name} has placements {placements}; it must be Shard({dim}) on one mesh "
                "dimension and Replicate() on any other. Redistribute it, or pass .to_local() if "
                "each rank holds whole rows."
            )
        mesh = tensor.device_mesh
        if mesh.ndim > 1:
            if mesh.mesh_dim_names is None:
                raise ValueError(f"{name}'s device mesh has several dimensions and needs names")
            mesh = mesh[mesh.mesh_dim_names[spread[0]]]
        width, rank = tensor.shape[dim], mesh.get_local_rank()
        step = -(-width // mesh.size())
        starts = [min(r * step, width) for r in range(mesh.size() + 1)]
        return _Shards(mesh, rank, starts, width - tail)

    def widths(self) -> list[int]:
        """Each rank's number of classes."""
        bounds = [min(start, self.classes) for start in self.starts]
        return [bounds[r + 1] - bounds[r] for r in range(len(bounds) - 1)]

    def local(self, columns: Columns) -> Columns:
        start, end = self.starts[self.rank : self.rank + 2]
        return columns._replace(first_class=start, tail=end - start - self.widths()[self.rank])

    def merged(
        self,
        table: Tensor,
        width: int,
        target: Tensor | None,
        columns: Columns,
        cost: float | Tensor,
    ) -> Tensor:
        """The whole rows' table from this rank's, which was taken over `width` columns."""
        local, blank = self.local(columns), torch.zeros_like(table[0].detach())
        before = min(max(local.first_class - self.classes, 0), columns.tail)
        fields = list(table.unbind())
        own = len(fields) - local.tail
        fields[own:] = [blank] * before + fields[own:]
        fields += [blank] * (own + columns.tail - len(fields))

        # What may be wrong on one rank travels too, so that all raise and none is left waiting.
        labels = costs = blank
        if target is not None:
            counted = target != columns.ignore_index
            labels = blank + target * counted
            if isinstance(cost, Tensor):
                costs = torch.where(counted, cost.detach(), 0).to(blank.dtype)
        misfit = blank + (width != self.starts[self.rank + 1] - self.starts[self.rank])
        parts = _Gather.apply(torch.stack([*fields, labels, costs, misfit]), self)
        labels, costs, misfit = parts[:, -3:].detach().unbind(1)
        zero = (
            _ranges.require(misfit, "the number of shards not sized as torch.chunk would", 0)
            + _ranges.require(labels.long(), "target", self.classes - 1)
            + _ranges.require(costs, "cost", 1)
            + _ranges.require((labels - labels[0]).abs(), "the gap between the ranks' targets", 0)
        )
        return merge(parts[:, :-3], self.widths(), columns.moment) + zero


# Every rank computes the same loss from the gathered table, so the transpose of gathering is taking
# one's own part, and that of sharing a tensor is summing. Each is the other's backward, which makes
# derivatives of any order right.


def _collect(tensor: Tensor, shards: _Shards, placement: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, shards.mesh, [placement], run_check=False).full_tensor()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, shards: _Shards) -> Tensor:
        ctx.shards = shards
        return _collect(part[None], shards, torch.distributed.tensor.Shard(0))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _shared(upstream, ctx.shards)[ctx.shards.rank], None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shards: _Shards) -> Tensor:
        ctx.shards = shards
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(upstream, ctx.shards), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, shards: _Shards) -> Tensor:
        ctx.shards = shards
        return _collect(part.contiguous(), shards, torch.distributed.tensor.Partial())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _shared(upstream, ctx.shards), None


def _shared(tensor: Tensor, shards: _Shards) -> Tensor:
    return _Share.apply(tensor, shards) if torch.is_grad_enabled() else tensor


def statistics(
    logits: Any, target: Tensor | None, columns: Columns, backend: str, cost: float | Tensor = 0.0
) -> Tensor:
    shards = _Shards.of("input", logits, columns.dim, columns.tail)
    local = logits.to_local()
    width = local.shape[columns.dim]
    own = shards.local(columns)
    own = own._replace(tail=min(own.tail, width))
    table = _fused.statistics(_backends.choose(backend, local, target), local, target, own)
    return shards.merged(table, width, target, columns, cost)


def linear_statistics(
    hidden: Tensor,
    weight: Any,
    bias: Any,
    target: Tensor | None,
    columns: Columns,
    scratch_bytes: int,
    backend: str,
    cost: float | Tensor = 0.0,
) -> Tensor:
    from torch.distributed.tensor import DTensor

    shards = _Shards.of("linear_weight", weight, 0, columns.tail)
    if bias is not None:
        if not is_distributed(bias):
            bias = DTensor.from_local(bias, weight.device_mesh, run_check=False)
        bias = bias.redistribute(placements=weight.placements).to_local()
    layer = Layer(_shared(hidden, shards), weight.to_local(), bias)
    width = layer.weight.shape[0]
    own = shards.local(columns)
    own = own._replace(tail=min(own.tail, width))
    route = _backends.choose(backend, *layer, target)
    table = _fused_linear.statistics(route, layer, target, own, scratch_bytes)
    return shards.merged(table, width, target, columns, cost)
