"""How long the fits take, and what a fit adds to a decision.

python benchmarks/calibration.py [--save]
"""

import argparse
import time
from collections.abc import Callable

import torch
from harness import RESULTS, Report, medians

from reject_ops import RejectHead, Rejector


def seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def labels(logits: torch.Tensor) -> torch.Tensor:
    """Of a model that is overconfident, and more so for some classes than for others."""
    return (logits / 1.5 + torch.randn(logits.shape[1]) / 2).softmax(1).multinomial(1)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true")
    report = Report(RESULTS / "calibration.json" if parser.parse_args().save else None)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    logits = torch.randn(4_000_000, 10) * 6
    target = labels(logits)
    Rejector(0.2).fit(logits[:1000], target[:1000])  # imports SciPy
    for rows in (250_000, 1_000_000, 4_000_000):
        data = logits[:rows], target[:rows]
        report.add(
            rows=rows,
            cost_seconds=seconds(Rejector(0.2).fit, *data),
            error_seconds=seconds(Rejector(accepted_error=0.1).fit, *data),
        )

    head, x = RejectHead(768, 50257, 0.3), torch.randn(8192, 768) * 15
    y = torch.cat([labels(head.linear(part)) for part in x.split(512)])
    one_pass, whole = seconds(head, x), seconds(head.calibrate, x, y)
    report.add(rows=len(x), pass_seconds=one_pass, calibrate=whole, passes=whole / one_pass)

    for width, classes in ((64, 10), (768, 1000), (768, 50257)):
        plain, fitted = (RejectHead(width, classes, 0.3) for _ in range(2))
        x = torch.randn(200, width)
        fitted.calibrate(x, labels(fitted.linear(x)))
        steps = {"plain_ms": plain, "calibrated_ms": fitted}
        times = medians({k: lambda head=head, row=x[:1]: head(row) for k, head in steps.items()})
        report.add(rows=1, width=width, classes=classes, **times)


if __name__ == "__main__":
    main()
