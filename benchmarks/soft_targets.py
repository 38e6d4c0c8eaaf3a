"""Forward + backward of reject_loss with soft targets.

Probabilities are timed beside plain PyTorch, and a few weighted labels beside one label.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from harness import Report, medians, training_step
from peers import compiled
from torch import Tensor

from reject_ops import WeightedLabels, reject_loss

SHAPES = ["512x21843", "1024x1000", "65536x10", "8x20x128x128", "256x10"]  # of the target
PHIS = ["ce", "gce", "squared", "least_squares"]
FORMS = ("log_softmax", "sums")
COUNTS = (2, 20)


def plain_loss(form: str, input: Tensor, target: Tensor, cost: float, phi: str) -> Tensor:
    """Of the forms, "log_softmax" has the fewest operators, and "sums" slices only the input."""
    u, total, mass = input.float(), target.sum(1), 1 - cost
    if form == "log_softmax":
        scores = (
            u if phi == "least_squares" else u.softmax(1) if phi == "squared" else u.log_softmax(1)
        )
        classes, reject = scores[:, :-1], scores[:, -1]
    else:
        classes, reject, scores = u[:, :-1], u[:, -1], u
        if phi != "least_squares":
            log_total = u.logsumexp(1)
            if phi == "ce":
                return (
                    total * ((1 + mass) * log_total - mass * reject) - (target * classes).sum(1)
                ).mean()
            classes, reject = classes - log_total[:, None], reject - log_total
        if phi == "squared":
            classes, reject, scores = classes.exp(), reject.exp(), (u - log_total[:, None]).exp()
    if phi == "gce":
        classes, reject = (0.7 * classes).exp(), (0.7 * reject).exp()
    picked = (target * classes).sum(1) + mass * total * reject
    if phi == "ce":
        return -picked.mean()
    if phi == "gce":
        return ((1 + mass) * total - picked).mean() / 0.7
    return ((1 + mass) * total * (scores.square().sum(1) + 1) - 2 * picked).mean()


def measure(shape: str, dtype: str, phi: str, device: str, seconds: float) -> dict[str, Any]:
    rows, classes, *rest = map(int, shape.split("x"))
    u = torch.randn(rows, classes + 1, *rest, device=device).mul_(2).to(getattr(torch, dtype))
    target = torch.randn(rows, classes, *rest, device=device).mul_(2).softmax(1)
    torch.compiler.reset()
    ours = functools.partial(reject_loss, backend="fused")
    losses = {"ours": ours}
    for form in FORMS:
        losses[f"eager_{form}"] = functools.partial(plain_loss, form)
        losses[f"compiled_{form}"] = compiled(functools.partial(plain_loss, form))
    u.requires_grad_()
    calls = {name: functools.partial(f, u, target, 0.2, phi=phi) for name, f in losses.items()}
    for call in calls.values():
        torch.testing.assert_close(call(), calls["ours"](), rtol=1e-3, atol=0)

    labels = torch.randint(classes, (rows, max(COUNTS), *rest), device=device)
    few: dict[str, Any] = {"one_label": labels[:, 0].contiguous()}
    for count in COUNTS:
        weights = torch.rand(rows, count, *rest, device=device).softmax(1)
        few[f"{count}_labels"] = WeightedLabels(labels[:, :count].contiguous(), weights)
    calls |= {name: functools.partial(ours, u, y, 0.2, phi=phi) for name, y in few.items()}

    steps = {name: training_step(call, u) for name, call in calls.items()}
    ms = medians(steps, seconds, device=device)
    peers = {kind: min(ms[f"{kind}_{form}"] for form in FORMS) for kind in ("eager", "compiled")}
    return {
        **{"shape": shape, "dtype": dtype, "phi": phi, "ours_ms": ms["ours"]},
        **{f"{kind}_ms": time for kind, time in peers.items()},
        "speedup": min(peers.values()) / ms["ours"],
        "one_label_ms": ms["one_label"],
        **{f"{count}_labels_over_one": ms[f"{count}_labels"] / ms["one_label"] for count in COUNTS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="the logits'")
    parser.add_argument("--phis", nargs="+", default=PHIS, choices=PHIS)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each step")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case in itertools.product(args.shapes, args.dtypes, args.phis):
        report.add(**measure(*case, args.device, args.seconds))


if __name__ == "__main__":
    main()
