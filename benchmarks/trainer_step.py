"""A whole `Trainer` step of a language model, with rejection and without: time and peak memory.

    python benchmarks/trainer_step.py --model distilbert/distilgpt2 --dtype bfloat16

Each variant trains its own copy on the same text, one after another, with AdamW and clipping.
`body` has no output layer. With that layer's bare products added, it gives the least that a step
with rejection could take: three products for the exact gradient, and one for the sampled.

On a processor without bfloat16 instructions, pass --widen; see widened.py.
"""

import argparse
import ctypes
import gc
import itertools
import pydoc_data.topics
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from harness import MIB, Report, medians, status_bytes
from linear import bare_products
from widened import widen_products

from reject_ops.transformers import add_rejection

# The head's options, or None for the stock model; and whether it is compiled.
VARIANTS = {
    "body": (None, False),
    "stock": (None, False),
    "stock_compiled": (None, True),
    "exact": ({}, False),
    "exact_compiled": ({}, True),
    "sampled": ({"gradient_samples": 1024}, False),
}


class Meter(hf.TrainerCallback):
    """The first step warms up. The last measures memory, which slows it."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.profile = torch.profiler.profile(profile_memory=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == args.max_steps - 1:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            self.profile.start()
        self.resident, self.start = status_bytes("VmRSS"), time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        self.peak = (status_bytes("VmHWM") - self.resident) / MIB

    def tensors_mib(self) -> float:
        """The most that tensors held at once. Resident memory also counts what malloc keeps."""
        self.profile.stop()
        events = self.profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return max(itertools.accumulate(size for _, size in changes)) / MIB


def without_output_layer(model: Any) -> None:
    model.set_output_embeddings(torch.nn.Identity())
    model.loss_function = lambda logits, *_, **__: logits.float().square().mean()


def products_ms(args: argparse.Namespace, config: Any, backward: bool) -> float:
    dtype = getattr(torch, args.dtype)
    hidden = torch.randn(args.batch * (args.length - 1), config.hidden_size, dtype=dtype)
    weight = torch.randn(config.vocab_size, config.hidden_size, dtype=dtype)
    return min(medians(bare_products(hidden, weight, backward), rounds=2).values())


def measure(args: argparse.Namespace, variant: str, rows: torch.Tensor) -> Meter:
    options, compiled = VARIANTS[variant]
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if variant == "body":
        without_output_layer(model)
    if options is not None:
        add_rejection(model, 0.3, **options)
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            max_steps=args.steps + 2,
            per_device_train_batch_size=args.batch,
            bf16=args.dtype == "bfloat16",
            torch_compile=compiled,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = hf.Trainer(model, settings, train_dataset=data, callbacks=[meter := Meter()])
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--widen", action="store_true", help="multiply bfloat16 in float32")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    _kernels = widen_products() if args.widen else None
    text = "\n".join(pydoc_data.topics.topics.values())  # Python's own help
    ids = hf.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    rows = torch.tensor(ids).unfold(0, args.length, args.length)
    rows = rows[: len(rows) // args.batch * args.batch]
    config = hf.AutoConfig.from_pretrained(args.model)
    logits_bytes = (
        args.batch * args.length * config.vocab_size * getattr(torch, args.dtype).itemsize
    )
    report = Report(args.save)
    report.environment["transformers"] = hf.__version__
    for variant in args.variants:
        meter = measure(args, variant, rows)
        timed = [1e3 * seconds for seconds in meter.seconds[1:-1]]
        bare = {}
        if variant == "body":
            bare["one_product_ms"] = products_ms(args, config, backward=False)
            bare["three_products_ms"] = products_ms(args, config, backward=True)
        report.add(
            model=args.model,
            dtype=args.dtype,
            widened=args.widen,
            tokens=f"{args.batch}x{args.length}",
            variant=variant,
            ms=statistics.median(timed),
            fastest_ms=min(timed),
            slowest_ms=max(timed),
            resident_MiB=meter.peak,
            tensors_MiB=meter.tensors_mib(),
            logits_MiB=logits_bytes / MIB,
            **bare,
        )
        gc.collect()


if __name__ == "__main__":
    main()
