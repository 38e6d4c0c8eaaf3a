"""Forward + backward of linear_reject_loss, beside its peers and its three bare matrix products."""

import argparse
import functools
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import MIB, Report, Step, medians, peak_mib, training_step
from peers import compiled, plain_loss
from torch import Tensor

from reject_ops import linear_reject_loss
from reject_ops._core.torch_internals import onednn_linear
from reject_ops._kernels.products import as_multiplied, caches_shapes, is_widened

SHAPES = {
    "cpu": ["1024x512x32000", "1500x384x30523", "256x768x128256"],
    "cuda": ["4096x4096x128256"],
}
MOST_PEER_LOGITS = 1 << 26  # on the CPU; unfused peers hold several float32 copies


def bare_products(x: Tensor, w: Tensor, backward: bool = True) -> dict[str, Step]:
    """Whole and in tiles, into existing buffers; and by oneDNN where that may be faster.

    Where the processor has no instructions for their dtype, the operands are float32 beforehand.
    """
    x, w = as_multiplied(x.detach()), as_multiplied(w.detach())
    z, dx, dw = x.new_empty(len(x), len(w)), torch.empty_like(x), torch.empty_like(w)

    def mm() -> None:
        torch.mm(x, w.t(), out=z)
        if backward:
            torch.mm(z, w, out=dx)
            torch.mm(z.t(), x, out=dw)

    def tiled() -> None:
        for tile, d_tile in zip(w.split(2048), dw.split(2048), strict=True):
            logits = z.view(-1)[: len(x) * len(tile)].view(len(x), len(tile))
            torch.mm(x, tile.t(), out=logits)
            if backward:
                dx.addmm_(logits, tile)
                torch.mm(logits.t(), x, out=d_tile)

    def onednn() -> None:  # in tiles, or its fresh outputs would be mostly page faults
        for rows in x.split(2048):
            transposed = rows.t().contiguous()
            for tile in w.split(2048):
                logits = onednn_linear(rows, tile, None)
                if backward:
                    onednn_linear(logits, tile.t(), None)
                    onednn_linear(transposed, logits.t(), None)

    if not x.is_cpu:
        return {"mm": mm}
    has_onednn = x.dtype == torch.float32 and caches_shapes(x)
    return {"mm": mm, "tiled": tiled} | ({"onednn": onednn} if has_onednn else {})


def peers(x: Tensor) -> dict[str, Callable[..., Tensor]]:
    """After the first two come plain cross entropies: the nearest fused losses on offer."""
    torch.compiler.reset()
    dtype = torch.float32 if is_widened(x) else x.dtype  # or they would be tens of times slower

    def plain(form: str, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        return plain_loss(form, F.linear(x.to(dtype), w.to(dtype)), y, 0.2)

    found: dict[str, Callable[..., Tensor]] = {
        "eager": functools.partial(plain, "gather"),
        "compiled": compiled(lambda x, w, y: plain("mask", x, w, y)),
    }
    if hasattr(F, "linear_cross_entropy"):
        sizes = {"chunked_512": {"batch_chunk_size": 512, "chunking_method": None}}
        if x.is_cuda:  # on the CPU, its automatic chunks are several times slower
            sizes["chunked_auto"] = {}
        for name, size in sizes.items():
            options = torch.nn.LinearCrossEntropyOptions(**size)
            found[name] = functools.partial(F.linear_cross_entropy, options=options)
    if x.is_cuda and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers")
        found["liger"] = lambda x, w, y: liger.LigerFusedLinearCrossEntropyLoss()(w, x, y)
    return found


def slow_medians(steps: Mapping[str, Step], args: argparse.Namespace) -> dict[str, float]:
    """Milliseconds, as `medians` gives them but from fewer runs. The first round warms up."""
    if args.device == "cuda":
        return medians(steps, seconds=1.0, rounds=args.rounds, device=args.device)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(args.rounds + 1), steps.items()):
        for _ in range(args.repeats):
            start = time.perf_counter()
            step()
        times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(found[1:]) for name, found in times.items()}


def measure(shape: str, dtype: str, args: argparse.Namespace) -> dict[str, Any]:
    device = args.device
    rows, features, classes = map(int, shape.split("x"))
    like: Any = {"device": device, "dtype": getattr(torch, dtype)}
    x = torch.randn(rows, features, **like).requires_grad_()
    w = (torch.randn(classes + 1, features, **like) / features**0.5).requires_grad_()
    class_rows = w.detach()[:-1].requires_grad_()
    reject = torch.zeros(rows, **like, requires_grad=True)
    y = torch.randint(classes, (rows,), device=device)

    ours = functools.partial(linear_reject_loss, target=y, cost=0.2, backend="fused")
    others = peers(x) if device == "cuda" or rows * classes <= MOST_PEER_LOGITS else {}
    calls = {
        "ours": functools.partial(ours, x, w),
        "separate": functools.partial(ours, x, class_rows, reject_logit=reject),
        "ours_compiled": functools.partial(compiled(ours), x, w),
        **{name: functools.partial(f, x, w, y) for name, f in others.items()},
    }
    steps = {name: training_step(call, x, w, class_rows) for name, call in calls.items()}
    products = bare_products(x, class_rows)
    ms = slow_medians(steps | products, args)
    bare = min(ms[name] for name in products)
    gradients = (x.nbytes + w.nbytes) / MIB
    return {
        **{"NxDxK": shape, "dtype": dtype},
        **{f"{name}_ms": ms[name] for name in steps},
        "products_ms": bare,
        "speedup": min(ms[name] for name in others) / ms["ours"] if others else None,
        "over_products": ms["ours"] / bare,
        "MiB_beyond_gradients": peak_mib(steps["ours"], x, w, device=device) - gradients,
        "accumulator_MiB": 0.0 if dtype == "float32" else 4 * w.numel() / MIB,
    }


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", choices=list(SHAPES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--repeats",
        type=int,
        default=2,
        help="of a step in its turn; the last is timed. With 1 it meets another step's allocator",
    )
    parser.add_argument("--save", type=Path)
    return parser


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", metavar="NxDxK")
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case in itertools.product(args.shapes or SHAPES[args.device], args.dtypes):
        report.add(**measure(*case, args))


if __name__ == "__main__":
    main()
