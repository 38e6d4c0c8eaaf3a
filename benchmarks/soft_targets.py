"""Forward + backward of reject_loss with soft targets.

Probabilities are timed beside plain PyTorch, and a few weighted labels beside one label.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import Report, medians, training_step
from peers import compiled
from torch import Tensor

from reject_ops import WeightedLabels, reject_loss

PHIS = ["ce", "gce", "squared", "least_squares"]
# The target's shape, the logits' dtype and Φ. The target is float32.
CASES = [
    *itertools.product(["512x21843", "1024x1000"], ["float32"], PHIS),
    *itertools.product(["512x21843", "1024x1000"], ["bfloat16"], ["ce"]),
    *itertools.product(["65536x10", "8x20x128x128", "256x10"], ["float32"], ["ce"]),
]
FORMS = ("padded", "split")
COUNTS = (2, 20)


def plain_loss(form: str, input: Tensor, target: Tensor, cost: float, phi: str) -> Tensor:
    """For rows that sum to 1, unchecked, which spares the peer a sum.

    "padded" gives the target a column for the reject entry; "split" takes it off the logits.
    """
    u, mass = input.float(), 1 - cost
    if form == "padded":
        shares, parts = [F.pad(target, (0, 0) * (u.dim() - 2) + (0, 1), value=mass)], [u]
        if phi == "ce":
            return F.cross_entropy(u, shares[0])
        if phi != "least_squares":
            parts = [u.softmax(1) if phi == "squared" else u.log_softmax(1)]
    else:
        shares, parts = [target, mass], u.split([target.shape[1], 1], 1)
        if phi != "least_squares":
            log_total = torch.logaddexp(parts[0].logsumexp(1, keepdim=True), parts[1])
        if phi in ("gce", "squared"):
            parts = [
                (part - log_total).exp() if phi == "squared" else part - log_total for part in parts
            ]
    if phi == "gce":
        parts = [(0.7 * part).exp() for part in parts]
    picked = sum((share * part).sum(1) for share, part in zip(shares, parts, strict=True))
    if phi == "ce":
        return ((1 + mass) * log_total[:, 0] - picked).mean()
    if phi == "gce":
        return (1 + mass - picked).mean() / 0.7
    return ((1 + mass) * (sum(part.square().sum(1) for part in parts) + 1) - 2 * picked).mean()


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
    parser.add_argument("--shapes", nargs="+", metavar="NxK", help="in place of the usual cases")
    parser.add_argument("--phis", nargs="+", choices=PHIS, default=PHIS, help="with --shapes")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each step")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case in (
        itertools.product(args.shapes, ["float32", "bfloat16"], args.phis) if args.shapes else CASES
    ):
        report.add(**measure(*case, args.device, args.seconds))


if __name__ == "__main__":
    main()
