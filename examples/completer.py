"""A completer that shows only what it is sure of, fine-tuned on a folder of your text or code.

    python examples/completer.py FOLDER --pattern "*.py"
    python examples/completer.py FOLDER --fallback openai-community/gpt2

It trains on half of the files, calibrates to an error target on others, and tests on the rest.
"""

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from reject_ops.transformers import add_rejection, calibrate, decisions_in, generate

CONTEXT, BATCH, PROMPT, MOST_SHOWN = 128, 8, 48, 12  # tokens, except the batch
ENOUGH_FILES = 100  # to prove the target on files; with fewer, it is proved on windows
Window = dict[str, Tensor]


def windows(files: list[Path], tokenizer: Any, count: int) -> list[Window]:
    """Up to `count` stretches of text, taken from each file in turn."""
    of_files: list[list[Window]] = []
    for number, file in enumerate(files):
        text = file.read_text("utf-8-sig", errors="replace")
        ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        parts = [part for part in ids.split(CONTEXT) if len(part) == CONTEXT]
        random.shuffle(parts)
        group = torch.tensor(number)
        of_files.append([{"input_ids": part, "labels": part, "groups": group} for part in parts])
    return [w for turn in itertools.zip_longest(*of_files) for w in turn if w][:count]


def batches(data: list[Window], *keys: str) -> Any:
    return torch.utils.data.DataLoader([{key: w[key] for key in keys} for w in data], BATCH)


@torch.no_grad()
def best_tokens(model: Any, ids: Tensor) -> Tensor:
    return model(ids.to(model.device)).logits.argmax(-1).cpu()


def report_fallback(larger: Any, test: list[Window], decision: Any, target: Tensor) -> None:
    """The larger model takes the least sure tokens first."""
    reading = tqdm(batches(test, "input_ids"), "asking the larger model")
    theirs = torch.cat([best_tokens(larger, batch["input_ids"]) for batch in reading])
    counted = target != -100
    small, large = (decision.label == target)[counted], (theirs == target)[counted]
    margin, refused = decision.margin[counted], decision.rejected[counted]
    rank = margin.argsort(descending=True).argsort()
    handed = [(rank < share * len(rank), "") for share in (0, 0.25, 0.5, 0.75, 1)]
    handed.append((refused, "  <- the refused tokens"))
    print("\nThe larger model's share of the calls, and the accuracy of the two together:")
    for rows, note in sorted(handed, key=lambda entry: int(entry[0].sum())):
        accuracy = torch.where(rows, large, small).float().mean()
        print(f"{rows.float().mean():8.1%} {accuracy:8.1%}{note}")


def with_fallback(model: Any, larger: Any, tokenizer: Any, ids: Tensor) -> str:
    """The larger model's tokens are in brackets."""
    text, end = "", ids.shape[1] + MOST_SHOWN
    while ids.shape[1] < end:
        completion = generate(model, ids, max_new_tokens=end - ids.shape[1])
        ids, text = completion.sequences, text + tokenizer.decode(completion.new_tokens()[0])
        if not completion.refused:
            break
        token = best_tokens(larger, ids)[:, -1:].to(ids.device)
        ids, text = torch.cat([ids, token], 1), f"{text}[{tokenizer.decode(token[0])}]"
    return text


def show_samples(
    model: Any, larger: Any, tokenizer: Any, test: list[Window], shown: Tensor
) -> None:
    """At the first place in a window, after its prompt, where the completer has something."""
    offers = shown[:, PROMPT:-MOST_SHOWN]
    for row in offers.any(1).nonzero()[:5, 0]:
        ids, cut = test[row]["input_ids"], PROMPT + 1 + int(offers[row].nonzero()[0])
        prompt = ids[None, :cut].to(model.device)
        (tokens,) = generate(model, prompt, max_new_tokens=MOST_SHOWN).new_tokens()
        print(f"\n  prompt    ...{tokenizer.decode(ids[cut - 16 : cut])!r}")
        print(f"  shown     {tokenizer.decode(tokens)!r}")
        print(f"  the file  {tokenizer.decode(ids[cut : cut + MOST_SHOWN])!r}")
        if larger is not None:
            print(f"  together  {with_fallback(model, larger, tokenizer, prompt)!r}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pattern", default="*.txt", help="which files to read")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--fallback", help="a larger model with the same tokenizer")
    parser.add_argument("--error", type=float, default=0.1, help="of shown tokens, at most")
    parser.add_argument("--steps", type=int, default=30, help=f"each of {BATCH * CONTEXT} tokens")
    parser.add_argument("--windows", type=int, default=256, help="to calibrate on")
    parser.add_argument("--output", default="completer", help="where to save the model")
    args = parser.parse_args()
    if not 0 < args.error < 1 or args.steps < 1 or args.windows < 3:
        parser.error("--error must be between 0 and 1, --steps at least 1 and --windows at least 3")
    files = sorted(path for path in args.folder.rglob(args.pattern) if path.is_file())
    if len(files) < 5:
        parser.error(
            f"{args.folder} has {len(files)} files like {args.pattern}; it needs 5 or more"
        )
    set_seed(0)
    random.shuffle(files)

    tokenizer, larger = AutoTokenizer.from_pretrained(args.model), None
    if args.fallback:
        if AutoTokenizer.from_pretrained(args.fallback).get_vocab() != tokenizer.get_vocab():
            parser.error(f"{args.fallback} and {args.model} have different tokenizers")
        larger = AutoModelForCausalLM.from_pretrained(args.fallback)
    half, most = len(files) // 2, len(files) * 4 // 5
    train = windows(files[:half], tokenizer, args.steps * BATCH)
    validation = windows(files[half:most], tokenizer, args.windows)
    test = windows(files[most:], tokenizer, args.windows // 3)
    if not (train and validation and test):
        parser.error(f"too few of the files have {CONTEXT} tokens or more")

    model = add_rejection(AutoModelForCausalLM.from_pretrained(args.model), cost=0.3)
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, settings, train_dataset=train, processing_class=tokenizer)
    trainer.data_collator = torch.utils.data.default_collate
    trainer.train()

    by_file = len({int(window["groups"]) for window in validation}) >= ENOUGH_FILES
    keys = ["input_ids", "labels", *(["groups"] if by_file else [])]
    calibrate(model, batches(validation, *keys), accepted_error=args.error)
    trainer.save_model()
    print(f"\nSaved. Load it with reject_ops.transformers.from_pretrained({args.output!r}).")
    if not by_file:
        print("With so few files, the target holds for more of the same files, not for new ones.")

    decision, target = decisions_in(trainer.predict(test).predictions)
    right, shown = (rows[target != -100] for rows in (decision.label == target, ~decision.rejected))
    print(f"\nOn {len(right):,} tokens of held-out files:")
    print(f"  coverage   {shown.float().mean():6.1%} of tokens are shown")
    print(f"  precision  {right[shown].float().mean():6.1%} (target {1 - args.error:.0%})")
    print(f"  accuracy   {right.float().mean():6.1%} if every token were shown")
    if larger is not None:
        report_fallback(larger.to(model.device), test, decision, target)
    show_samples(model, larger, tokenizer, test, ~decision.rejected)


if __name__ == "__main__":
    main()
