"""Forward + backward of reject_loss, beside plain PyTorch and the memory floor."""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import Report, Step, medians, peak_mib, training_step
from peers import PHIS, gpu_cross_entropies, loss_peers

from reject_ops import reject_loss
from reject_ops._kernels import outputs

SHAPES = {
    "cpu": ["1024x32001", "512x128257", "4096x1001", "65536x11", "8x1000001", "256x11"],
    "cuda": ["8192x128257", "8192x128256", "16384x32001", "65536x4097", "65536x4096", "1048576x11"],
}


def floor(logits: torch.Tensor) -> Step:
    """One read, then one copy into a new huge-page buffer: two reads and a write."""
    words = logits.detach().flatten()[: logits.numel() // 2 * 2].view(torch.float32)
    if logits.is_cuda:
        return lambda: (words.sum(), words.clone())
    return lambda: (words.sum(), outputs.on_huge_pages(torch.empty_like(words)).copy_(words))


def with_changing_upstream(loss: Callable[[], torch.Tensor], leaf: torch.Tensor) -> Step:
    """No upstream gradient comes twice running, so forward never makes the gradient."""
    upstreams = itertools.cycle(torch.tensor([0.5, 0.25], device=leaf.device).unbind())

    def step() -> None:
        leaf.grad = None
        loss().backward(next(upstreams))

    return step


def measure(shape: str, dtype: str, phi: str, device: str) -> dict[str, Any]:
    rows, width = map(int, shape.split("x"))
    u = torch.randn(rows, width, device=device).mul_(2).to(getattr(torch, dtype)).requires_grad_()
    y = torch.randint(width - 1, (rows,), device=device)
    losses = {"ours": functools.partial(reject_loss, backend="fused"), **loss_peers()}
    calls = {name: functools.partial(f, u, y, 0.2, phi=phi) for name, f in losses.items()}
    others: dict[str, Any] = {"cross_entropy": F.cross_entropy}
    if device == "cuda":
        others |= gpu_cross_entropies()
    torch.testing.assert_close(calls["ours"](), calls["compiled"](), rtol=1e-3, atol=0)
    scratch = u.detach().clone().requires_grad_()  # Liger overwrites its input
    steps = {name: training_step(call, u) for name, call in calls.items()}
    steps |= {
        n: training_step(functools.partial(f, scratch, y), scratch) for n, f in others.items()
    }
    steps["floor"] = floor(u)
    steps["two_reads"] = with_changing_upstream(calls["ours"], u)
    if device == "cuda":
        steps["copy"] = functools.partial(scratch.detach().copy_, u.detach())

    ms = medians(steps, device=device)
    eager = min(ms["eager_gather"], ms["eager_nll"])
    row = {
        **{"shape": shape, "dtype": dtype, "phi": phi, "ours_ms": ms["ours"], "eager_ms": eager},
        "two_reads_ms": ms["two_reads"],
        "compiled_ms": ms["compiled"],
        "speedup": min(eager, ms["compiled"]) / ms["ours"],
        **{f"{name}_ms": ms[name] for name in others},
        "GB/s": 2 * u.nbytes / ms["ours"] / 1e6,
        "over_floor": ms["ours"] / ms["floor"],
        "ours_MiB": peak_mib(steps["ours"], u, device=device),
        "compiled_MiB": peak_mib(steps["compiled"], u, device=device),
    }
    if device == "cuda":
        row["copy_ms"] = ms["copy"]
        row["share_of_copy"] = 1.5 * ms["copy"] / ms["ours"]  # a GPU reads twice and writes once
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(SHAPES))
    parser.add_argument("--shapes", nargs="+", metavar="NxC")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--phis", nargs="+", default=PHIS, choices=PHIS)
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case in itertools.product(args.shapes or SHAPES[args.device], args.dtypes, args.phis):
        report.add(**measure(*case, args.device))


if __name__ == "__main__":
    main()
