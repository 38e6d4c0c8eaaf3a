"""Every other public entry point, beside its plain PyTorch equivalent."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import Report, Step, medians, training_step
from peers import plain_loss
from torch import Tensor

import reject_ops as ro

SHAPES = ["1024x32001", "256x11"]
FEATURES = 128


def focal(log_p: Tensor) -> Tensor:
    return -log_p * (1 - log_p.exp()) ** 2


def losses(u: Tensor, y: Tensor) -> dict[str, tuple[Step, Step]]:
    """Forward + backward: ours, then what it is compared with."""
    phi = ro.FromLogProb(focal)
    probs, right = torch.rand(len(u), u.shape[1] - 1).softmax(1), torch.rand(len(u)) < 0.5
    both = torch.stack([y, torch.full_like(y, u.shape[1] - 1)], 1)
    shares, margin_loss = torch.tensor([1, 0.8]), torch.nn.MultiMarginLoss(reduction="none")

    pairs = {
        "FromLogProb": (
            lambda: ro.reject_loss(u, y, 0.2, phi=phi),
            lambda: (focal(u.log_softmax(1).gather(1, both)) @ shares).mean(),
        ),
        "defer_loss": (
            lambda: ro.defer_loss(u, y, right),
            lambda: plain_loss("gather", u, y, 1 - right.float()),
        ),
        "z-loss": (
            lambda: ro.row_statistics(u).logsumexp().square().mean(),
            lambda: u.logsumexp(1).square().mean(),
        ),
        "probability targets": (
            lambda: ro.reject_loss(u, probs, 0.2),
            lambda: F.cross_entropy(u, F.pad(probs, (0, 1), value=0.8)),
        ),
        "callable phi": (
            lambda: ro.reject_loss(u, y, 0.2, phi=margin_loss),
            lambda: (margin_loss(u, y) + 0.8 * margin_loss(u, both[:, 1])).mean(),
        ),
    }
    return {name: (training_step(a, u), training_step(b, u)) for name, (a, b) in pairs.items()}


def layers(y: Tensor, width: int) -> dict[str, tuple[Step, Step]]:
    x = torch.randn(len(y), FEATURES, requires_grad=True)
    w, head = (
        torch.randn(width, FEATURES).div(10).requires_grad_(),
        ro.RejectHead(FEATURES, width - 1, 0.2),
    )

    def plain_head() -> Tensor:
        z = head.linear(x)
        reject = z.logsumexp(1) + head.reject(x)[:, 0] / FEATURES**0.5 - 0.223
        return plain_loss("gather", z, y, 0.2, reject_logit=reject)

    def step(loss: Step) -> Step:
        return training_step(loss, x, w, *head.parameters())  # type: ignore[arg-type]

    return {
        "linear_reject_loss": (
            step(lambda: ro.linear_reject_loss(x, w, y, 0.2)),
            step(lambda: plain_loss("nll" if len(y) < 1000 else "gather", F.linear(x, w), y, 0.2)),
        ),
        "RejectHead": (step(lambda: head(x, y)), step(plain_head)),
        "RejectHead decisions": (
            lambda: head(x),
            torch.no_grad()(
                lambda: head.reject(x)[:, 0] - 0.223 >= head.linear(x).log_softmax(1).max(1)[0]
            ),
        ),
    }


def decisions(u: Tensor, y: Tensor) -> dict[str, tuple[Step, Step]]:
    decision, probs = ro.predict(u), ro.predict_proba(u)

    def plain_predict() -> object:
        best, label = u[:, :-1].max(1)
        margin = u[:, -1] - best
        return label, margin >= 0, margin

    def plain_chow() -> object:
        best, label = probs.max(1)
        return label, best <= 0.8, (0.8 / best).log()

    def plain_aurc() -> Tensor:
        errors = (decision.label != y).flatten()[decision.margin.flatten().argsort()].cumsum(0)
        return (errors / torch.arange(1, y.numel() + 1, device=y.device)).mean()

    return {
        "predict": (lambda: ro.predict(u), plain_predict),
        "chow": (lambda: ro.chow(probs, 0.2), plain_chow),
        "predict_proba": (
            lambda: ro.predict_proba(u),
            lambda: u[:, :-1].softmax(1, dtype=probs.dtype),
        ),
        "zero_one_c_risk": (
            lambda: ro.zero_one_c_risk(decision, y, 0.2),
            lambda: torch.where(decision.rejected, 0.2, (decision.label != y).float()).mean(),
        ),
        "aurc": (lambda: ro.risk_coverage(decision, y).aurc(), plain_aurc),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", metavar="NxC", default=SHAPES)
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save)
    for shape in args.shapes:
        rows, width = map(int, shape.split("x"))
        u, y = torch.randn(rows, width, requires_grad=True), torch.randint(width - 1, (rows,))
        pairs = losses(u, y) | layers(y, width) | decisions(u.detach(), y)
        for name, (ours, other) in pairs.items():
            ms = medians({"ours": ours, "other": other}, seconds=0.25)
            speedup = ms["other"] / ms["ours"]
            report.add(
                shape=shape, ours_ms=ms["ours"], other_ms=ms["other"], speedup=speedup, entry=name
            )


if __name__ == "__main__":
    main()
