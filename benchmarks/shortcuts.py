"""What each shortcut gains where it applies: the time without it, over the time with it."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch._functorch.config
from harness import Report, Step, medians, training_step
from peers import compiled

import reject_ops as ro

Off = Callable[[], contextlib.AbstractContextManager[object]]


def setting(path: str, value: object) -> Off:
    return functools.partial(mock.patch, f"reject_ops._ops.{path}", value)


def cases() -> Iterator[tuple[str, str, Callable[[], Step], Off]]:
    """A name, a size, what makes the step, and what turns the shortcut off."""
    x, w = torch.randn(256, 64, requires_grad=True), torch.randn(101, 64, requires_grad=True)
    u, y = torch.randn(256, 11, requires_grad=True), torch.randint(10, (256,))
    wide = torch.randn(256, 1001)

    def compiled_step() -> Step:
        loss = compiled(lambda u: ro.reject_loss(u, y, 0.2))
        return training_step(lambda: loss(u), u)

    linear = training_step(lambda: ro.linear_reject_loss(x, w, y, 0.2), x, w)
    yield "small layer", "256x64x100", lambda: linear, setting("routes._FEW_LOGITS", 0)
    low = [t.detach().bfloat16().requires_grad_() for t in (x, w)]
    half = training_step(lambda: ro.linear_reject_loss(*low, y, 0.2), *low)
    off = setting("routes._FEW_SLOW_MULTIPLIES", torch.inf)
    yield "no small layer in bfloat16", "256x64x100", lambda: half, off
    token = functools.partial(ro.linear_predict, torch.randn(1, 768), torch.randn(32001, 768))
    yield "one token", "1x768x32000", lambda: token, setting("routes._FEW_WEIGHTS", torch.inf)
    off = setting("softmax._LEAST_LOGITS", torch.inf)
    yield "softmax by the kernels", "256x1001", lambda: lambda: ro.predict_proba(wide), off
    off = setting("softmax._LEAST_LOGITS", 0)
    yield "softmax by PyTorch", "256x11", lambda: lambda: ro.predict_proba(u.detach()), off
    yield "one operator", "256x11", compiled_step, setting("logits._MOST_SCALED", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    report = Report(parser.parse_args().save)
    torch._functorch.config.enable_autograd_cache = False  # which cannot see a shortcut go off
    for name, size, make, off in cases():
        ms = []
        for state in (contextlib.nullcontext, off):
            torch.compiler.reset()
            with state():
                ms.append(medians({name: make()})[name])
        report.add(size=size, with_ms=ms[0], without_ms=ms[1], gain=ms[1] / ms[0], shortcut=name)


if __name__ == "__main__":
    main()
