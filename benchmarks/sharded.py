"""Memory for each rank, and bytes exchanged, as ranks and classes grow. Uses gloo on loopback."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from harness import Report, peak_mib
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones
from torch.utils._python_dispatch import TorchDispatchMode

from reject_ops import linear_reject_loss, reject_loss

ROWS, FEATURES = 256, 256


class Traffic(TorchDispatchMode):
    """Adds up the bytes that this rank hands to collectives."""

    bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace and any(
            word in op.name() for word in ("gather", "reduce", "all_to")
        ):
            self.bytes += args[0].nbytes
        return op(*args, **(kwargs or {}))


def worker(rank: int, ranks: int, store: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    x, y = torch.ones(ROWS, FEATURES, requires_grad=True), torch.arange(ROWS)
    for classes in (50_000, 200_000):
        u = ones(ROWS, classes + 1, device_mesh=mesh, placements=[Shard(1)], requires_grad=True)
        w = ones(classes + 1, FEATURES, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
        for loss, leaves in ((reject_loss, [u]), (linear_reject_loss, [x, w])):

            def step(loss: Any = loss, leaves: Any = leaves) -> object:
                # Not backward(), which would copy a leaf DTensor's gradient into .grad.
                return torch.autograd.grad(loss(*leaves, y, 0.2), leaves)

            with Traffic() as traffic:
                step()
            row = {"peak_MiB": peak_mib(step, *leaves), "bytes_sent": traffic.bytes}
            if rank == 0:
                results.put({"ranks": ranks, "K": classes, **row, "entry": loss.__name__})
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    report, results = (
        Report(parser.parse_args().save),
        multiprocessing.get_context("spawn").SimpleQueue(),
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            multiprocessing.spawn(worker, (ranks, f"{folder}/store", results), ranks)
        while not results.empty():
            report.add(**results.get())


if __name__ == "__main__":
    main()
