"""Compares rules for abstaining on next-token prediction by a frozen distilgpt2.

    python benchmarks/frozen_gpt2.py FILE_OR_FOLDER

A folder is split by file, and a single file into consecutive parts.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import torch
from harness import medians, peak_mib, training_step
from peers import plain_loss
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from reject_ops import Decision, RejectHead, fit_offset, report, risk_coverage

CONTEXT, WINDOWS_PER_FILE, BATCH = 128, 4, 1024
SPLITS = ("train", "validation", "test")
Split = tuple[Tensor, Tensor]  # hidden states and next tokens


def split_texts(path: Path, pattern: str) -> list[list[str]]:
    files = [path] if path.is_file() else sorted(p for p in path.rglob(pattern) if p.is_file())
    texts = [file.read_text("utf-8-sig", errors="replace") for file in files]
    if len(texts) >= 3:
        random.shuffle(texts)
        return [texts[i::3] for i in range(3)]
    text = "\n".join(texts)
    return [[text[i * len(text) // 3 : (i + 1) * len(text) // 3]] for i in range(3)]


@torch.no_grad()
def encode(
    model: Any, tokenizer: Any, texts: list[str], tokens: int, name: str
) -> tuple[Tensor, Tensor]:
    """Hidden states and next tokens of windows drawn evenly from the texts."""
    wanted, windows = -(-tokens // CONTEXT), []
    for text in texts:
        ids = tokenizer(text, verbose=False)["input_ids"]
        starts = range(0, len(ids) - CONTEXT, CONTEXT)
        share = min(len(starts), max(WINDOWS_PER_FILE, -(-wanted // len(texts))))
        windows += [ids[start : start + CONTEXT + 1] for start in random.sample(starts, share)]
    if not windows:
        sys.exit(f"The {name} split has no text of more than {CONTEXT} tokens.")
    ids = torch.tensor(windows[:wanted], device=model.device)
    batches = tqdm(ids[:, :-1].split(8), f"reading the {name} text")
    hidden = torch.cat([model.transformer(batch).last_hidden_state for batch in batches])
    return hidden.flatten(0, 1), ids[:, 1:].flatten()


def by_training(layer: Any, train: Split, test: Tensor, cost: float) -> dict[str, Decision]:
    head = RejectHead.from_linear(layer, cost)
    before = head(test)
    optimizer = torch.optim.Adam(head.reject.parameters(), lr=1e-3)
    for rows in tqdm(torch.randperm(len(train[1])).split(BATCH), "training the reject logit"):
        optimizer.zero_grad()
        head(train[0][rows], train[1][rows]).backward()
        optimizer.step()
    return {"Chow (the head as wrapped)": before, "trained reject logit": head(test)}


def by_fitting(layer: Any, validation: Split, test: Tensor, cost: float) -> dict[str, Decision]:
    head, chow = (RejectHead.from_linear(layer, cost) for _ in range(2))
    head.calibrate(*validation)
    chow.temperature = head.temperature
    chow.offset = fit_offset(chow(validation[0]), validation[1], cost)
    return {"Chow, calibrated": chow(test), "head.calibrate": head(test)}


def by_promise(layer: Any, validation: Split, test: Tensor, error: float) -> Decision:
    head = RejectHead.from_linear(layer, cost=error)
    head.calibrate(*validation, accepted_error=error, groups=windows_of(validation[1]))
    return head(test)


def windows_of(target: Tensor) -> Tensor:
    return torch.arange(len(target)) // CONTEXT


def show(decisions: dict[str, Decision], target: Tensor, cost: float, error: float) -> None:
    print(f"\nOn {len(target)} held-out tokens: risk at cost {cost}, coverage at {error:.0%} error")
    for name, decision in decisions.items():
        summary, curve = report(decision, target, cost), risk_coverage(decision, target)
        coverage = (curve.coverage * (curve.accepted_error <= error)).max()
        print(f"{name:>28} {summary.risk:.2%} ± {summary.standard_error:.2%} {coverage:7.2%}")


def compare_steps(head: RejectHead, hidden: Tensor, target: Tensor, cost: float) -> None:
    """A fine-tuning step of the output layer, with gradients for it and for the hidden state."""
    leaves, device = (
        (hidden.clone().requires_grad_(), head.linear.weight.requires_grad_()),
        hidden.device.type,
    )

    def unfused() -> Tensor:
        reject = head.reject(leaves[0])[:, 0]
        return plain_loss("gather", head.linear(leaves[0]), target, cost, reject_logit=reject)

    losses = {"RejectHead": lambda: head(leaves[0], target), "unfused": unfused}
    steps = {name: training_step(loss, *leaves) for name, loss in losses.items()}
    print(f"\nForward + backward of the output layer on {len(target)} tokens:")
    for name, milliseconds in medians(steps, rounds=3, device=device).items():
        peak = peak_mib(steps[name], *leaves, device=device)
        print(f"{name:>12} {milliseconds:7.0f} ms {peak:6.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a text file, or a folder of them")
    parser.add_argument("--pattern", default="*.txt", help="which files of a folder to read")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--tokens", type=int, default=40_000, help="in each of the three splits")
    parser.add_argument("--cost", type=float, default=0.3)
    parser.add_argument("--error", type=float, default=0.1, help="the share of wrong answers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    texts, cost = split_texts(args.text, args.pattern), args.cost
    if not any(texts[0]):
        parser.error(f"{args.text} is neither a text file nor a folder with {args.pattern} files")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device).requires_grad_(False)
    train, validation, (hidden, target) = (
        encode(model, tokenizer, part, args.tokens, name)
        for part, name in zip(texts, SPLITS, strict=True)
    )
    layer = model.lm_head
    trained = by_training(layer, train, hidden, cost)
    show(trained | by_fitting(layer, validation, hidden, cost), target, cost, args.error)
    print(f"\nWith a promise of at most {args.error:.0%} wrong answers:")
    promised = by_promise(layer, validation, hidden, args.error)
    print(report(promised, target, cost, groups=windows_of(target)))
    compare_steps(RejectHead.from_linear(layer, cost), hidden[:BATCH], target[:BATCH], cost)


if __name__ == "__main__":
    main()
