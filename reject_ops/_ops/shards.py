"""Which classes each rank holds, and the collectives between the ranks, with their derivatives."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._core.layer import Layer
from .._core.table import MOST_INDEXED
from .._core.tracing import is_distributed
from .autograd import Context

if TYPE_CHECKING:  # too slow to import for everyone
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


class Shards(NamedTuple):
    mesh: "DeviceMesh"
    axis: int  # of the mesh, along which the classes are spread
    width: int

    @staticmethod
    def of(name: str, tensor: Any, dim: int) -> "Shards":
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
        return Shards(tensor.device_mesh, spread[0], tensor.shape[dim])

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.axis)

    def starts(self) -> list[int]:
        """Each rank's first column, then the number of columns."""
        ranks = self.mesh.size(self.axis)
        return [min(rank * -(-self.width // ranks), self.width) for rank in range(ranks + 1)]

    def local_layer(self, layer: Layer) -> Layer:
        from torch.distributed.tensor import DTensor

        weight: Any = layer.weight
        bias: Any = layer.bias
        if bias is not None:
            if not is_distributed(bias):
                bias = DTensor.from_local(bias, self.mesh, run_check=False)
            bias = bias.redistribute(placements=weight.placements).to_local()
        return Layer(self.shared(layer.hidden), weight.to_local(), bias)

    def shared(self, tensor: Tensor) -> Tensor:
        """A tensor that every rank holds and uses for its own classes."""
        return _Share.apply(tensor, self) if torch.is_grad_enabled() else tensor

    def of_first_replica(self, tensor: Tensor) -> Tensor:
        """One value for all the ranks that hold the same classes."""
        replicas = [axis for axis in range(self.mesh.ndim) if axis != self.axis]
        if not replicas:
            return tensor
        return collect(tensor[None], self.mesh, replicas, torch.distributed.tensor.Shard(0))[0]

    def gathered(self, part: Tensor) -> Tensor:
        """The part of each rank along the classes, stacked."""
        return _Gather.apply(part, self)


def collect(tensor: Tensor, mesh: "DeviceMesh", axes: list[int], placement: "Placement") -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    placements = [placement if axis in axes else Replicate() for axis in range(mesh.ndim)]
    return DTensor.from_local(tensor, mesh, placements, run_check=False).full_tensor()


# Every rank computes the same loss from the gathered table, so the transpose of gathering is taking
# one's own part, and that of sharing a tensor is summing. Each is the other's backward, which makes
# derivatives of any order right.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, part: Tensor, shards: Shards) -> Tensor:
        ctx.shards = shards
        return collect(part[None], shards.mesh, [shards.axis], torch.distributed.tensor.Shard(0))

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.shards.shared(upstream)[ctx.shards.rank], None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, tensor: Tensor, shards: Shards) -> Tensor:
        ctx.shards = shards
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(upstream, ctx.shards), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, part: Tensor, shards: Shards) -> Tensor:
        ctx.shards = shards
        partial = torch.distributed.tensor.Partial()
        return collect(part.contiguous(), shards.mesh, [shards.axis], partial)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.shards.shared(upstream), None
