"""Forward + backward of linear_reject_loss, beside its peers and its three bare matrix products."""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import MIB, Report, Step, medians, peak_mib, training_step
from peers import compiled, plain_loss
from torch import Tensor

from reject_ops import linear_reject_loss
from reject_ops._core.torch_internals import onednn_linear

SHAPES = {
    "cpu": ["1024x512x32000", "256x768x128256", "16384x256x50257"],
    "cuda": ["4096x4096x128256"],
}
MOST_PEER_LOGITS = 1 << 26  # on the CPU; unfused peers hold several float32 copies


def bare_products(x: Tensor, w: Tensor) -> dict[str, Step]:
    """On the K aligned rows, into existing buffers; and by oneDNN where that may be faster."""
    x, w = x.detach(), w.detach()[:-1]
    z, dx, dw = x.new_empty(len(x), len(w)), torch.empty_like(x), torch.empty_like(w)

    def mm() -> None:
        torch.mm(x, w.t(), out=z)
        torch.mm(z, w, out=dx)
        torch.mm(z.t(), x, out=dw)

    def onednn() -> None:  # in tiles, or its fresh outputs would be mostly page faults
        for rows in x.split(2048):
            transposed = rows.t().contiguous()
            for tile in w.split(2048):
                logits = onednn_linear(rows, tile, None)
                onednn_linear(logits, tile.t(), None)
                onednn_linear(transposed, logits.t(), None)

    return {"mm": mm, "onednn": onednn} if x.is_cpu and x.dtype == torch.float32 else {"mm": mm}


def peers(device: str, tall: bool) -> dict[str, Callable[..., Tensor]]:
    """After the first two come plain cross entropies: the nearest fused losses on offer."""
    torch.compiler.reset()
    found: dict[str, Callable[..., Tensor]] = {
        "eager": lambda x, w, y: plain_loss("gather", F.linear(x, w), y, 0.2),
        "compiled": compiled(lambda x, w, y: plain_loss("mask", F.linear(x, w), y, 0.2)),
    }
    if hasattr(F, "linear_cross_entropy"):
        sizes = {"chunked_512": {"batch_chunk_size": 512, "chunking_method": None}}
        if tall:  # with fewer rows than features, its automatic chunks take tens of seconds
            sizes["chunked_auto"] = {}
        for name, size in sizes.items():
            options = torch.nn.LinearCrossEntropyOptions(**size)
            found[name] = functools.partial(F.linear_cross_entropy, options=options)
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers")
        found["liger"] = lambda x, w, y: liger.LigerFusedLinearCrossEntropyLoss()(w, x, y)
    return found


def measure(shape: str, dtype: str, device: str) -> dict[str, Any]:
    rows, features, classes = map(int, shape.split("x"))
    like: Any = {"device": device, "dtype": getattr(torch, dtype)}
    x = torch.randn(rows, features, **like).requires_grad_()
    w = (torch.randn(classes + 1, features, **like) / features**0.5).requires_grad_()
    class_rows = w.detach()[:-1].requires_grad_()
    reject = torch.zeros(rows, **like, requires_grad=True)
    y = torch.randint(classes, (rows,), device=device)

    ours = functools.partial(linear_reject_loss, target=y, cost=0.2, backend="fused")
    others = (
        peers(device, rows >= features)
        if device == "cuda" or rows * classes <= MOST_PEER_LOGITS
        else {}
    )
    calls = {
        "ours": functools.partial(ours, x, w),
        "separate": functools.partial(ours, x, class_rows, reject_logit=reject),
        "ours_compiled": functools.partial(compiled(ours), x, w),
        **{name: functools.partial(f, x, w, y) for name, f in others.items()},
    }
    steps = {name: training_step(call, x, w, class_rows) for name, call in calls.items()}
    products = bare_products(x, w)
    ms = medians(steps | products, seconds=1.0, device=device)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(SHAPES))
    parser.add_argument("--shapes", nargs="+", metavar="NxDxK")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case in itertools.product(args.shapes or SHAPES[args.device], args.dtypes):
        report.add(**measure(*case, args.device))


if __name__ == "__main__":
    main()
