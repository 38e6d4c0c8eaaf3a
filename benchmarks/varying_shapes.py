"""Resident memory and time of the linear loss over steps whose length and padding keep changing."""

import argparse
import random
import time
from pathlib import Path

import torch
from harness import MIB, Report, status_bytes

from reject_ops import RejectHead
from reject_ops._kernels import products

ROWS, FEATURES, CLASSES = 1024, 64, 2300


def measure(dtype: str, steps: int) -> dict[str, float]:
    random.seed(0)
    head = RejectHead(FEATURES, CLASSES, 0.2, dtype=getattr(torch, dtype))
    x, y = torch.randn(ROWS, FEATURES).to(head.linear.weight), torch.randint(CLASSES, (ROWS,))
    head(x.clone().requires_grad_(), y).backward()
    before, start = status_bytes("VmRSS"), time.perf_counter()
    for _ in range(steps):
        rows = random.randint(1, ROWS)
        target = y[:rows].clone()
        target[rows - random.randint(0, rows * 2 // 3) :] = -100
        head(x[:rows].clone().requires_grad_(), target).backward()
    return {
        "ms_a_step": 1e3 * (time.perf_counter() - start) / steps,
        "MiB_gained": (status_bytes("VmRSS") - before) / MIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--onednn", action="store_true", help="as on a processor with AVX-512")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    products._HAS_AVX512 |= args.onednn
    Report(args.save).add(dtype=args.dtype, onednn=args.onednn, **measure(args.dtype, args.steps))


if __name__ == "__main__":
    main()
