"""Forward + backward of other losses through a linear layer, beside holding the logits.

Each is also timed against the built-in cross entropy with one label.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import MIB, Report, peak_mib, training_step
from linear import slow_medians
from peers import compiled
from torch import Tensor, nn

import reject_ops as ro

Loss = Callable[[], Tensor]


def cross_entropy(u: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(u, y, reduction="none")


class Adapted(nn.Module):
    """A frozen layer with a LoRA of rank 8."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, (self.out_features, self.in_features) = weight.detach(), weight.shape
        self.down, self.up = nn.Linear(self.in_features, 8, False), nn.Linear(8, len(weight), False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + self.up(self.down(x))


def cases(x: Tensor, w: Tensor, y: Tensor, scratch: int | None) -> dict[str, tuple[Loss, Loss]]:
    """Each loss through the layer, and the same loss on held logits."""
    heat = torch.ones((), device=x.device, requires_grad=True)
    answers = torch.where(torch.rand(len(y), 3, device=x.device) < 0.8, y[:, None], 0)
    mixed = ro.WeightedLabels(torch.stack([y, y.roll(1)], 1), x.new_tensor([0.7, 0.3]))
    probabilities = torch.randn(len(y), len(w) - 1, device=x.device).softmax(1)
    head = ro.RejectHead.from_linear(Adapted(w).to(w), 0.2, scratch_bytes=scratch)
    hooked = copy.deepcopy(head)
    hooked.linear.register_forward_hook(lambda *_: None)  # which has it called once

    def both(target: Tensor | ro.WeightedLabels, **options: object) -> tuple[Loss, Loss]:
        return (
            lambda: ro.linear_reject_loss(x, w, target, 0.2, scratch_bytes=scratch, **options),
            lambda: ro.reject_loss(F.linear(x, w), target, 0.2, **options),
        )

    def z_loss(row: ro.RowStatistics) -> Tensor:
        label, reject = row.log_probs()
        return (1e-4 * row.logsumexp().square() - label - 0.8 * reject).mean()

    return {
        "statistics": (
            lambda: z_loss(ro.linear_row_statistics(x, w, y, tail=1, scratch_bytes=scratch)),
            lambda: z_loss(ro.row_statistics(F.linear(x, w), y, tail=1)),
        ),
        "experts": (
            lambda: ro.linear_defer_loss(x, w, y % (len(w) - 3), answers, scratch_bytes=scratch),
            lambda: ro.defer_loss(F.linear(x, w), y % (len(w) - 3), answers),
        ),
        "labels": both(mixed),
        "probabilities": both(probabilities),
        "callable": both(y, phi=cross_entropy),
        "learnt": both(y, phi=lambda u, j: cross_entropy(u / heat, j)),
        "adapter": (lambda: head(x, y), lambda: hooked(x, y)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--shape", default="2048x256x50000", metavar="NxDxK")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--scratch-mib", type=int)
    parser.add_argument("--compile", action="store_true", help="both sides")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path)
    args = parser.parse_args(namespace=argparse.Namespace(repeats=1))
    rows, features, classes = map(int, args.shape.split("x"))
    torch.manual_seed(0)
    x = torch.randn(rows, features, device=args.device, requires_grad=True)
    w = (torch.randn(classes + 1, features, device=args.device) / features**0.5).requires_grad_()
    y = torch.randint(classes, (rows,), device=args.device)
    scratch = args.scratch_mib and args.scratch_mib * MIB
    report = Report(args.save, args.device)

    def built_in() -> Tensor:
        return ro.linear_reject_loss(x, w, y, 0.2, scratch_bytes=scratch)

    for name, (ours, held) in cases(x, w, y, scratch).items():
        if args.cases and name not in args.cases:
            continue
        torch.compiler.reset()
        steps = {
            key: training_step(compiled(loss) if args.compile else loss, x, w)
            for key, loss in {"ours": ours, "held": held, "ce": built_in}.items()
        }
        ms = slow_medians(steps, args)
        peaks = {key: peak_mib(steps[key], x, w, device=args.device) for key in ("ours", "held")}
        report.add(
            NxDxK=args.shape,
            ours_ms=ms["ours"],
            over_ce=ms["ours"] / ms["ce"],
            over_held=ms["ours"] / ms["held"],
            ours_MiB=peaks["ours"],
            held_MiB=peaks["held"],
            case=name,
        )


if __name__ == "__main__":
    main()
