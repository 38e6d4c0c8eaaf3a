"""Trains a language model on your own text with the exact gradient and with a sampled one.

    python examples/sampled_training.py FOLDER --model scratch
    python examples/sampled_training.py FOLDER --model distilgpt2

For each seed, both runs start from the same weights and see the same batches. A tenth of the files
is held out. The clock counts whole training steps, optimiser included, and no evaluation.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, GPT2Config, GPT2Model

from reject_ops import chow, linear_reject_loss, zero_one_c_risk

PRETRAINED, COST = "distilbert/distilgpt2", 0.5
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONTEXT, WINDOWS, TEST_WINDOWS = 64, 8, 96


class Recipe(NamedTuple):
    learning_rate: float  # constant after the warm-up, so that every check is a fair end point
    warm_up: int
    checks: tuple[int, ...]  # the steps after which the model is tested


RECIPES = {
    "scratch": Recipe(2e-3, 30, (100, 200, 300, 400)),
    "distilgpt2": Recipe(1e-4, 4, (11, 22, 33)),
}


class Text(NamedTuple):
    train: Tensor  # tokens
    test: Tensor  # windows of them
    is_rare: Tensor  # of each class: the rarest, which make up a tenth of the training tokens


def windows(tokens: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(tokens) - CONTEXT, (count, 1), generator=generator)
    return tokens[starts + torch.arange(CONTEXT + 1)]


def read(files: list[Path]) -> Text:
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    texts = [file.read_text("utf-8", errors="replace") for file in files]
    random.Random(0).shuffle(texts)
    ids, held_out = tokenizer(texts, verbose=False)["input_ids"], max(len(texts) // 10, 1)
    test, train = (
        torch.tensor(list(itertools.chain(*part))) for part in (ids[:held_out], ids[held_out:])
    )
    counts, order = train.bincount(minlength=len(tokenizer)).sort(stable=True)
    is_rare = (counts.cumsum(0) <= len(train) // 10)[order.argsort()]
    return Text(train, windows(test, TEST_WINDOWS, torch.Generator().manual_seed(0)), is_rare)


def new_model(name: str) -> GPT2Model:
    """Its output layer is its token embedding."""
    if name == "distilgpt2":
        return GPT2Model.from_pretrained(PRETRAINED, **NO_DROPOUT)
    return GPT2Model(GPT2Config(n_positions=CONTEXT, n_embd=128, n_layer=2, n_head=4, **NO_DROPOUT))


def hidden_and_target(model: GPT2Model, batch: Tensor) -> tuple[Tensor, Tensor]:
    hidden = model(batch[:, :-1], use_cache=False).last_hidden_state
    return hidden.flatten(0, 1), batch[:, 1:].flatten()


@torch.no_grad()
def evaluate(model: GPT2Model, text: Text) -> dict[str, float]:
    losses, risks = [], []
    for batch in text.test.split(2):
        hidden, target = hidden_and_target(model, batch)
        probs = F.linear(hidden, model.wte.weight).softmax(1)
        losses.append(-probs.gather(1, target[:, None])[:, 0].log())
        risks.append(float(zero_one_c_risk(chow(probs, COST), target, COST)))
    loss, is_rare = torch.cat(losses), text.is_rare[text.test[:, 1:].flatten()]
    return {
        "loss": loss.mean().item(),
        "rare_loss": loss[is_rare].mean().item(),
        "risk_percent": 100 * statistics.mean(risks),
    }


def train(name: str, text: Text, seed: int, samples: int | None) -> Iterator[dict[str, float]]:
    torch.manual_seed(seed)
    model, recipe, batches = new_model(name), RECIPES[name], torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=recipe.warm_up)
    chows_rule, seconds = torch.full((WINDOWS * CONTEXT,), math.log(1 - COST)), 0.0
    for step in range(1, recipe.checks[-1] + 1):
        start = time.perf_counter()
        hidden, target = hidden_and_target(model, windows(text.train, WINDOWS, batches))
        optimizer.zero_grad()
        linear_reject_loss(
            hidden,
            model.wte.weight,
            target,
            COST,
            reject_logit=chows_rule,
            anchored=True,
            gradient_samples=samples,
        ).backward()
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        if step in recipe.checks:
            yield {"step": step, "seconds": seconds, **evaluate(model, text)}


def print_means(rows: list[dict]) -> None:
    print("\nMean ± standard deviation over the seeds:")
    for key in sorted({(row["step"], row["samples"] or 0) for row in rows}):
        seeds = [row for row in rows if (row["step"], row["samples"] or 0) == key]
        cells = [f"step {key[0]}", f"sampled, M = {key[1]}" if key[1] else "exact"]
        for name in ("seconds", "loss", "rare_loss", "risk_percent"):
            values = [row[name] for row in seeds]
            spread = statistics.stdev(values) if len(values) > 1 else math.nan
            cells.append(f"{name} {statistics.mean(values):.3f} ± {spread:.3f}")
        print(" | ".join(cells))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .txt files")
    parser.add_argument("--model", choices=list(RECIPES), default="scratch")
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--append", type=Path, help="a file that gets each check as a JSON line")
    args = parser.parse_args()
    files = sorted(args.folder.rglob("*.txt"))
    if len(files) < 2:
        parser.error(f"{args.folder} must be a folder with two or more .txt files")
    text, rows = read(files), []
    for seed, samples in itertools.product(args.seeds, (None, args.samples)):
        for check in train(args.model, text, seed, samples):
            rounded = {name: round(value, 4) for name, value in check.items()}
            rows.append({"model": args.model, "seed": seed, "samples": samples, **rounded})
            print(json.dumps(rows[-1]), flush=True)
            if args.append:
                with args.append.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
    print_means(rows)


if __name__ == "__main__":
    main()
