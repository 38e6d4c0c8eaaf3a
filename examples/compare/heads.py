"""The test risk of a default RejectHead under each Φ: `python examples/compare/heads.py FOLDER`."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
from tasks import Split, Task, fashion, gaussians
from torch import Tensor, nn
from training import train

from reject_ops import FromLogProb, RejectHead, ramp

COST, SEEDS = 0.2, 2
PHIS: dict[str, Any] = {
    **{name: name for name in ("ce", "gce", "mae", "squared", "least_squares")},
    "gce, q ramped": "gce",
    "focal": FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2),
}


def few_gaussians(seed: int) -> Task:
    """10 overlapping classes in 16 dimensions."""
    means = torch.randn(10, 16, generator=torch.Generator().manual_seed(seed)) / 2
    targets = [torch.randint(10, (rows,)) for rows in (100_000, 1, 50_000)]
    splits = [Split(means[y] + torch.randn(len(y), 16), y) for y in targets]
    return Task(10, 0, 1000, 256, 2e-2, *splits)


def risk(task: Task, name: str) -> float:
    body, width = task.body()
    head = RejectHead(width, task.classes, COST, phi=PHIS[name])

    def loss(rows: Tensor, step: int) -> Tensor:
        if "ramped" in name:
            head.q = ramp(step, task.steps / 2, 0.0, 0.7)
        return head(body(task.train.x[rows]), task.train.y[rows])

    train(task, nn.ModuleList([body, head]), loss)
    return 100 * task.test_risk(head(body(task.test.x)), COST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--phis", nargs="+", default=list(PHIS), choices=list(PHIS))
    args = parser.parse_args()
    tasks = [
        few_gaussians,
        lambda _: fashion(args.fashion, 20),
        lambda s: gaussians(100_000, s, 2000),
    ]
    print("| Φ | 10 Gaussians | Fashion-MNIST | 1000 Gaussians |")
    for name in args.phis:
        cells = []
        for task in tasks:
            risks = []
            for seed in range(SEEDS):
                torch.manual_seed(seed)
                risks.append(risk(task(seed), name))
            cells.append(f"{statistics.mean(risks):.1f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
