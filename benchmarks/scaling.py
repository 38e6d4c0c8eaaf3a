"""Time and memory at the usual size, at ten times the rows, and at ten times the classes."""

import argparse
from pathlib import Path

import torch
from harness import MIB, Report, medians, peak_mib, training_step

from reject_ops import linear_reject_loss, reject_loss

SIZES = [(1024, 32000), (10240, 32000), (1024, 320000)]
FEATURES = 512


def measure(entry: str, rows: int, classes: int) -> dict[str, float]:
    y = torch.randint(classes, (rows,))
    shapes = (
        [(rows, classes + 1)]
        if entry == "reject_loss"
        else [(rows, FEATURES), (classes + 1, FEATURES)]
    )
    leaves = [torch.randn(shape, dtype=torch.bfloat16).div_(4).requires_grad_() for shape in shapes]
    loss = reject_loss if entry == "reject_loss" else linear_reject_loss
    step = training_step(lambda: loss(*leaves, y, 0.2), *leaves)  # type: ignore[operator]
    return {
        "ms": medians({"ours": step})["ours"],
        "peak_MiB": peak_mib(step, *leaves),
        "gradients_MiB": sum(leaf.nbytes for leaf in leaves) / MIB,
        "accumulator_MiB": 2 * leaves[1].nbytes / MIB if len(leaves) > 1 else 0.0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    report = Report(parser.parse_args().save)
    for entry in ("reject_loss", "linear_reject_loss"):
        for rows, classes in SIZES:
            report.add(N=rows, K=classes, **measure(entry, rows, classes), entry=entry)


if __name__ == "__main__":
    main()
