"""Timing, peak memory and saved results, shared by the benchmarks."""

import ctypes
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import reject_ops

RESULTS = Path(__file__).parent / "results"
MIB = 1 << 20
Step = Callable[[], object]


def training_step(loss: Callable[[], torch.Tensor], *leaves: torch.Tensor) -> Step:
    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        loss().backward()

    return step


def medians(
    steps: Mapping[str, Step],
    seconds: float = 0.3,
    rounds: int = 5,
    device: str = "cpu",
    prepare: Step | None = None,
) -> dict[str, float]:
    """Milliseconds for each step. They take turns, so that a noisy spell hits all alike.

    `prepare` runs before every step, off the clock.
    """
    batch = (
        10 if device == "cuda" and not prepare else 1
    )  # launches queue up, as they do in training

    def once(step: Step) -> float:
        if prepare:
            prepare()
            getattr(torch, device).synchronize()
        start = time.perf_counter()
        for _ in range(batch):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / batch

    samples: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name, step in steps.items():
            if not turn or once(step) < seconds / 50:  # time to learn the upstream gradient again
                once(step)
            if once(step) > seconds and turn >= 3:  # settles the allocator; a slow step ends early
                continue
            deadline = time.perf_counter() + seconds / rounds
            samples[name].append(once(step))
            while time.perf_counter() < deadline:
                samples[name].append(once(step))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_mib(step: Step, *leaves: torch.Tensor, device: str = "cpu") -> float:
    """How far one step raises memory, gradients included: resident pages on Linux, or CUDA's."""
    for leaf in leaves:
        leaf.grad = None
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = status_bytes("VmRSS")
    step()
    return max(status_bytes("VmHWM") - before, 0) / MIB


def environment(device: str) -> dict[str, Any]:
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return {
        "processor": re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1],
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "threads": torch.get_num_threads(),
        "pytorch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "transparent_huge_pages": re.findall(r"\[(\w+)\]", huge_pages)[0],
        "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "reject_ops": reject_ops.__version__,
    }


class Report:
    """Prints each row as it comes, and saves them all with the hardware and versions."""

    def __init__(self, path: Path | None, device: str = "cpu") -> None:
        self.path, self.environment = path, environment(device)
        self.rows: list[dict[str, Any]] = []
        print(self.environment)

    def add(self, **row: Any) -> None:
        row = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()}
        if not self.rows or list(row) != list(self.rows[-1]):
            print("  ".join(f"{key:>{max(len(key), 8)}}" for key in row))
        print("  ".join(f"{v!s:>{max(len(key), 8)}}" for key, v in row.items()), flush=True)
        self.rows.append(row)
        if self.path:
            rows = ",\n".join(json.dumps(row) for row in self.rows)
            self.path.write_text(
                f'{{"environment": {json.dumps(self.environment)},\n"rows": [\n{rows}\n]}}\n'
            )
