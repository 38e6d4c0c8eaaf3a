"""Checks that the ranks of a sharded call were given the same rows, and fail all together.

A roll call of fixed size comes first, since ranks that differ in their number of rows, or of which
one has already raised, would leave any other collective waiting.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core import ranges
from .._core.dtypes import in_compute_type
from .._core.tracing import is_distributed
from .shards import Shards, collect

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_ADVICE = (
    " differ, but sharded classes need the same rows on every rank of their mesh. Where each rank"
    " has its own batch, call the head inside the module that FSDP wraps, or shard its weight over"
    " the tensor-parallel mesh alone."
)
_ALONE = contextlib.nullcontext()


def _roll_call(mesh: "DeviceMesh", refused: bool, size: int) -> Tensor:
    one = torch.ones((), dtype=torch.int64, device=mesh.device_type)
    answer = torch.stack([one * refused, one * size])[None]
    return collect(answer, mesh, list(range(mesh.ndim)), torch.distributed.tensor.Shard(0))


@contextlib.contextmanager
def _answering(mesh: "DeviceMesh") -> Iterator[None]:
    try:
        yield
    except Exception:
        _roll_call(mesh, refused=True, size=0).cpu()
        raise


def errors_shared(tensor: object) -> contextlib.AbstractContextManager[None]:
    """For the checks on a call's arguments. If `tensor` is sharded, one rank's error stops all."""
    if type(tensor) is Tensor or not is_distributed(tensor) or torch.compiler.is_compiling():
        return _ALONE
    return _answering(tensor.device_mesh)  # type: ignore[attr-defined]


def _fingerprints(hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Two projections of each row, and how far rounding could move them."""
    x = in_compute_type(hidden.detach(), hidden).nan_to_num(0, 0, 0).reshape(-1, hidden.shape[-1])
    angles = torch.arange(1, x.shape[1] + 1, device=x.device, dtype=x.dtype).square()
    slack = x.norm(dim=1) * max(2 * torch.finfo(hidden.dtype).eps, 1e-4)
    return torch.stack([(x * angles.sin()).sum(1), (x * angles.cos()).sum(1)]), slack


def gathered(
    shards: Shards,
    table: Tensor,
    classes: int,
    misfit: bool,
    hidden: Tensor | None,
    **per_row: float | Tensor | None,
) -> Tensor:
    """Each rank's table, stacked. What may differ or be wrong travels too, so that all raise."""
    mesh, blank = shards.mesh, torch.zeros_like(table[0].detach())
    given = {name: value for name, value in per_row.items() if value is not None}
    checks = {name: (blank + value).detach() for name, value in given.items()}
    checks["misfit"] = blank + misfit
    if hidden is not None:
        (checks["first"], checks["second"]), checks["slack"] = _fingerprints(hidden)
    sent = torch.cat([table, torch.stack([x.to(blank).view_as(blank) for x in checks.values()])])

    refused, sizes = _roll_call(mesh, False, sent.numel()).unbind(1)
    zero = ranges.forbid(refused > 0, "another rank's arguments were refused; see its error")
    zero = zero + ranges.forbid(sizes != sizes[0], "the ranks' batch sizes or options" + _ADVICE)
    tables, received = shards.gathered(sent + zero).split([len(table), len(checks)], 1)
    received = received.detach()
    if replicas := [axis for axis in range(mesh.ndim) if axis != shards.axis]:
        received = collect(received.contiguous(), mesh, replicas, torch.distributed.tensor.Shard(0))
    return tables + _verified(
        dict(zip(checks, received.unbind(1), strict=True)), list(given), classes
    )


def _verified(found: dict[str, Tensor], shared: list[str], classes: int) -> Tensor:
    """Returns 0, as `ranges.require` does. Each of `found` has every rank's values, stacked."""
    zero = ranges.forbid(found["misfit"] > 0, "the shards must be sized as torch.chunk sizes them")
    for name, high in (("target", classes - 1), ("cost", 1), ("q", 1)):
        if name in found:
            values = found[name].long() if name == "target" else found[name]
            zero = zero + ranges.require(values, name, high)
    if "slack" in found:
        prints = torch.stack([found["first"], found["second"]], 1)
        apart = (prints - prints[0]).abs() > found["slack"][0]
        zero = zero + ranges.forbid(apart, "the ranks' inputs" + _ADVICE)
    for name in shared:
        values = found[name].nan_to_num(0)
        slack = (1 + values[0].abs()) / 32 if name == "reject_logit" else 0
        apart = (values - values[0]).abs() > slack
        zero = zero + ranges.forbid(apart, f"the ranks' {name}s" + _ADVICE)
    return zero
