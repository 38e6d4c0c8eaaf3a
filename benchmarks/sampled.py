"""Forward + backward with `gradient_samples`, beside the exact step, exact peers and one product.

A case is `distilgpt2`, its own layer and hidden states on the text of --text; `flat:NxDxK`, a new
layer; or `peaked:NxDxK`, a random one whose rows keep about as many classes as distilgpt2's do.
`--rounds 0` measures memory alone.
"""

import argparse
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import Report, Step, peak_mib, training_step
from linear import MOST_PEER_LOGITS, bare_products, new_parser, peers, slow_medians
from torch import Tensor

from reject_ops import linear_reject_loss

CASES = ["distilgpt2", "flat:1024x768x50257", "peaked:1500x384x30523", "peaked:256x512x250002"]
SPREADS = {"flat": 0.5, "peaked": 4.0}  # standard deviations of the logits


@functools.cache
def distilgpt2(folder: Path) -> tuple[Tensor, Tensor, Tensor]:
    """On 128 tokens from the middle of each of 8 files, spread over those of 10 kB or more."""
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    files = [file for file in sorted(folder.rglob("*.txt")) if file.stat().st_size >= 10_000]
    texts = [files[i * len(files) // 8].read_text("utf-8") for i in range(8)]
    encoded = tokenizer(texts, verbose=False)["input_ids"]
    ids = torch.tensor([tokens[len(tokens) // 2 :][:129] for tokens in encoded])
    with torch.no_grad():
        hidden = model(ids[:, :-1]).last_hidden_state.flatten(0, 1)
    return hidden, model.wte.weight.detach(), ids[:, 1:].flatten()


def layer(case: str, text: Path) -> tuple[Tensor, Tensor, Tensor]:
    """The weight has a reject row, which starts as the mean of the classes'."""
    if case == "distilgpt2":
        x, w, y = distilgpt2(text)
    else:
        kind, shape = case.split(":")
        rows, features, classes = map(int, shape.split("x"))
        x, w = torch.randn(rows, features), torch.randn(classes, features)
        w, y = w.mul_(SPREADS[kind] / features**0.5), torch.randint(classes, (rows,))
    return x, torch.cat([w, w.mean(0, keepdim=True)]), y


def errors(steps: Mapping[str, Step], x: Tensor, w: Tensor, y: Tensor) -> dict[str, float]:
    """Of the gradients, in percent of the norm of the exact float32 ones on the same input."""
    wide, found = [t.detach().float().requires_grad_() for t in (x, w)], {}
    want = torch.autograd.grad(linear_reject_loss(*wide, y, 0.2), wide)
    for name, step in steps.items():
        step()
        pairs = {
            "hidden": (x.grad, want[0]),
            "weight": (w.grad, want[1]),
            "classes": (w.grad[:-1], want[1][:-1]),  # the reject row's norm would hide their error
        }
        for part, (got, true) in pairs.items():
            found[f"{name}_{part}_error"] = float(100 * (got - true).norm() / true.norm())
    return found


def measure(case: str, dtype: str, args: argparse.Namespace) -> dict[str, Any]:
    x, w, y = (t.to(args.device) for t in layer(case, args.text))
    chances = F.linear(x[:64], w[:-1]).softmax(1).mul(args.samples).clamp(max=1)
    x, w = (t.to(getattr(torch, dtype), copy=True).requires_grad_() for t in (x, w))
    loss = functools.partial(linear_reject_loss, x, w, y, 0.2, backend="fused")
    sampled = functools.partial(loss, gradient_samples=args.samples)
    ours = {"sampled": training_step(sampled, x, w), "exact": training_step(loss, x, w)}
    row: dict[str, Any] = {"case": case, "dtype": dtype, "picks": float(chances.sum(1).mean())}
    if args.rounds:
        others = {
            name: training_step(functools.partial(peer, x, w, y), x, w)
            for name, peer in peers(x).items()
            if name != "eager" and (x.is_cuda or len(x) * len(w) <= MOST_PEER_LOGITS)
        }
        products = bare_products(x, w[:-1], backward=False)
        ms = slow_medians(ours | others | products, args)
        peer, product = (
            min((ms[name] for name in names), default=0) for names in (others, products)
        )
        row |= {f"{name}_ms": ms[name] for name in (*ours, *others)} | {"product_ms": product}
        row |= {"over_exact": ms["exact"] / ms["sampled"], "over_peer": peer / ms["sampled"]}
        row["of_product"] = ms["sampled"] / product
    row |= {f"{name}_MiB": peak_mib(step, x, w, device=args.device) for name, step in ours.items()}
    return row | errors(ours, x, w, y) if case == "distilgpt2" else row


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--text", type=Path, help="a folder of .txt files")
    args = parser.parse_args()
    if "distilgpt2" in args.cases and not args.text:
        parser.error("the distilgpt2 case needs --text")
    torch.manual_seed(0)
    report = Report(args.save, args.device)
    for case, dtype in itertools.product(args.cases, args.dtypes):
        report.add(**measure(case, dtype, args))


if __name__ == "__main__":
    main()
