"""A head's decisions for a few rows, as in generation, beside its layer with softmax and max."""

import argparse
import itertools
from pathlib import Path

import torch
from harness import Report, medians

from reject_ops import RejectHead

LAYERS = ["768x50257", "512x32000", "256x8000"]


@torch.no_grad()
def measure(head: RejectHead, rows: int) -> dict[str, float]:
    x = torch.randn(rows, head.in_features).to(head.linear.weight)
    steps = {
        "plain": lambda: head.linear(x).softmax(-1).max(-1),
        "head": lambda: head(x),
        "confidence": lambda: head.confidence(x),
    }
    ms = medians(steps, seconds=0.1, rounds=3, device=x.device.type)
    return {f"{name}_ms": value for name, value in ms.items()} | {
        "speedup": ms["plain"] / ms["head"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="DxK")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for shape, dtype in itertools.product(args.layers, ["float32", "bfloat16"]):
        features, classes = map(int, shape.split("x"))
        head = RejectHead(features, classes, 0.3, device=args.device, dtype=getattr(torch, dtype))
        for rows in (1, 2, 4, 8):
            report.add(DxK=shape, dtype=dtype, N=rows, **measure(head, rows))


if __name__ == "__main__":
    main()
