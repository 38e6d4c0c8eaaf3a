"""The entry points on seeded random shapes, dtypes, options and values, beside plain PyTorch.

With ATEN_CPU_CAPABILITY=avx2 in the environment, both sides are held to AVX2.
"""

import argparse
import functools
import math
import random
import statistics
from pathlib import Path
from typing import Any

import torch
from entry_points import decisions
from harness import Report, Step, medians, training_step
from peers import PHIS, compiled, loss_peers

from reject_ops import RejectLoss, reject_loss
from reject_ops._kernels import loading, native

MOST_LOGITS = {"cpu": 2e7, "cuda": 5e8}
DECISIONS = ("predict", "chow", "predict_proba", "zero_one_c_risk", "aurc")
CHOICES = {
    "dtype": ["float32", "float32", "bfloat16", "bfloat16", "float16", "float64"],
    "phi": PHIS,
    "layout": ["dense", "dense", "sliced", "image", "channels_last"],
    "values": ["normal", "peaked", "masked", "wide"],
    "option": ["none", "cost", "weight", "ignored", "reject_logit", "smoothing", "per_row"],
    "call": ["function", "function", "module", "forward"],
    "threads": [1, 2],
}


def draw(seed: int, device: str = "cpu") -> dict[str, Any]:
    rng = random.Random(seed)
    rows = classes = 10**6
    while rows * classes > MOST_LOGITS[device]:
        rows, classes = (round(10 ** rng.uniform(0, 6)) for _ in range(2))
    case: dict[str, Any] = {name: rng.choice(values) for name, values in CHOICES.items()}
    if case["option"] == "smoothing":
        case["phi"] = "ce"
    if case["values"] == "masked" and (
        case["phi"] == "least_squares" or case["option"] == "smoothing"
    ):
        case["values"] = "normal"  # these are infinite on a masked class
    return {"seed": seed, "N": rows, "K": classes, **case}


def inputs(
    case: dict[str, Any], device: str = "cpu"
) -> tuple[torch.Tensor, torch.Tensor, Any, dict[str, Any]]:
    rows, classes, layout, option = case["N"], case["K"], case["layout"], case["option"]
    width, side = classes + (option != "reject_logit"), min(math.isqrt(rows), 56)
    pixels = (side, side) if layout in ("image", "channels_last") else ()
    batch = rows // math.prod(pixels)
    u = torch.randn(batch, width + 3 * (layout == "sliced"), *pixels, device=device)
    y = torch.randint((classes + 1) // 2, (batch, *pixels), device=device)
    u *= 40 if case["values"] == "wide" else 2  # wide rows have denormal probabilities
    if case["values"] == "peaked":
        u.scatter_(1, y[:, None], 25.0)
    if case["values"] == "masked":
        u[:, (classes + 1) // 2 : classes] = -torch.inf
    u = u.to(getattr(torch, case["dtype"]))[:, :width]
    if layout == "channels_last":
        u = u.contiguous(memory_format=torch.channels_last)
    if option == "ignored":
        y.view(-1)[1::4] = -100
    options = {
        "weight": {"weight": torch.rand(classes, device=device) + 0.1},
        "reject_logit": {"reject_logit": torch.randn_like(y, dtype=u.dtype).requires_grad_()},
        "smoothing": {"label_smoothing": 0.1},
        "per_row": {"reduction": "none"},
    }.get(option, {})
    cost = torch.rand(y.shape, device=device) if option == "cost" else 0.2
    return u.requires_grad_(), y, cost, {"phi": case["phi"], **options}


def loss_steps(case: dict[str, Any], device: str) -> dict[str, Step]:
    u, y, cost, options = inputs(case, device)
    calls = {
        name: functools.partial(
            peer, u, y, cost, has_ignored=case["option"] == "ignored", **options
        )
        for name, peer in loss_peers().items()
    }
    if case["layout"] == "channels_last":
        del calls["eager_nll"]  # F.nll_loss's backward refuses this layout
    ours = compiled(reject_loss) if case["call"] == "compiled" else reject_loss
    calls["ours"] = functools.partial(ours, u, y, cost, **options)
    if case["call"] == "module":
        reject = options.pop("reject_logit", None)
        calls["ours"] = functools.partial(RejectLoss(cost, **options), u, y, reject_logit=reject)
    if case["option"] == "per_row":
        calls = {name: lambda call=call: call().sum() for name, call in calls.items()}  # type: ignore[misc]
    torch.testing.assert_close(
        calls["ours"](), calls["eager_gather"](), rtol=2e-3, atol=1e-5 * y.numel()
    )
    return {n: training_step(c, u) if torch.is_grad_enabled() else c for n, c in calls.items()}


def measure(case: dict[str, Any], device: str = "cpu") -> dict[str, Any]:
    torch.manual_seed(case["seed"])
    torch.set_num_threads(case["threads"])
    with torch.set_grad_enabled(case["call"] != "forward"):
        if case["call"] in DECISIONS:
            case = case | {"option": "none", "K": max(case["K"], 2)}  # `chow` needs two classes
            u, y, _, _ = inputs(case, device)
            steps = dict(
                zip(("ours", "plain"), decisions(u.detach(), y)[case["call"]], strict=True)
            )
        else:
            steps = loss_steps(case, device)
        ms = medians(steps, seconds=0.15, device=device)
    ours, peer = ms.pop("ours"), min(ms.values())
    return {**case, "ours_ms": ours, "peer_ms": peer, "speedup": peer / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 136), metavar=("FIRST", "END"))
    parser.add_argument(
        "--calls", nargs="+", choices=["compiled", *DECISIONS], help="in place of the eager losses"
    )
    parser.add_argument("--device", default="cpu", choices=list(MOST_LOGITS))
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    if torch.backends.cpu.get_cpu_capability() == "AVX2" and not loading.obstacle("cpu", None):
        native.instruction_set = loading.modules["cpu"].instruction_sets().index("avx2")
    report = Report(args.save, args.device)
    for seed in range(*args.seeds):
        case = draw(seed, args.device)
        for call in args.calls or [case["call"]]:
            report.add(**measure(case | {"call": call}, args.device))
    for call in args.calls or ["the eager losses"]:
        speedups = [row["speedup"] for row in report.rows if not args.calls or row["call"] == call]
        print(
            f"{call}: geometric mean {statistics.geometric_mean(speedups):.2f}, worst "
            f"{min(speedups):.2f}; of {len(speedups)}, {sum(s < 2 for s in speedups)} under 2 and "
            f"{sum(s < 1 for s in speedups)} under 1"
        )


if __name__ == "__main__":
    main()
