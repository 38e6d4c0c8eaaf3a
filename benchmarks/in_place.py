"""Forward + backward of reject_loss(inplace=True), on logits that a layer has just written."""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import Report, Step, medians, peak_mib
from peers import PHIS, loss_peers

from reject_ops import reject_loss

SHAPES = {"cpu": ["1024x32001", "512x128257"], "cuda": ["8192x128257", "16384x32001"]}
FEATURES = 16


def measure(shape: str, dtype: str, phi: str, device: str) -> dict[str, Any]:
    rows, width = map(int, shape.split("x"))
    x = torch.randn(rows, FEATURES, device=device, requires_grad=True)
    w, y = (
        torch.randn(FEATURES, width, device=device) / 2,
        torch.randint(width - 1, (rows,), device=device),
    )
    fresh: list[torch.Tensor] = []

    def write_logits() -> None:
        fresh[:] = [(x @ w).to(getattr(torch, dtype))]

    def step(loss: Callable[..., torch.Tensor]) -> Step:
        return lambda: torch.autograd.grad(loss(fresh[0], y, 0.2, phi=phi), fresh[0])

    steps = {
        "in_place": step(functools.partial(reject_loss, inplace=True)),
        "default": step(reject_loss),
        "compiled": step(loss_peers()["compiled"]),
    }
    ms = medians(steps, device=device, prepare=write_logits)
    write_logits()
    return {
        **{"shape": shape, "dtype": dtype, "phi": phi},
        **{f"{name}_ms": value for name, value in ms.items()},
        "speedup": ms["compiled"] / ms["in_place"],
        "in_place_MiB": peak_mib(steps["in_place"], device=device),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(SHAPES))
    parser.add_argument("--shapes", nargs="+", metavar="NxC")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--phis", nargs="+", default=["ce"], choices=PHIS)
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case in itertools.product(args.shapes or SHAPES[args.device], args.dtypes, args.phis):
        report.add(**measure(*case, args.device))


if __name__ == "__main__":
    main()
