"""Brief timings of forward + backward, beside eager PyTorch."""

import functools
import statistics
import timeit
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import reject_loss
from ..linear import linear_reject_loss

_WIDTH = 32001
_SAMPLES = 256


def _plain(logits: Tensor, target: Tensor) -> Tensor:
    log_p = logits.log_softmax(1, dtype=torch.float32)
    return F.nll_loss(log_p, target) - 0.8 * log_p[:, -1].mean()


def _milliseconds(loss: Callable[[], Tensor], *leaves: Tensor) -> float:
    def step() -> float:  # reading an entry waits for a GPU
        return torch.autograd.grad(loss(), leaves)[0][0, 0].item()

    timeit.timeit(step, number=5)  # the first steps touch memory that is new to the process
    return 1e3 * statistics.median(timeit.repeat(step, number=1, repeat=7))


def timings(device: str) -> Iterator[str]:
    on_gpu = device == "cuda"
    rows, features, dtype = (4096, 1024, torch.float16) if on_gpu else (256, 64, torch.float32)
    x = torch.randn(rows, features, device=device, dtype=dtype).requires_grad_()
    w = torch.randn(_WIDTH, features, device=device, dtype=dtype).div_(8).requires_grad_()
    u = F.linear(x, w).detach().requires_grad_()
    y = torch.randint(_WIDTH - 1, (rows,), device=device)

    def line(name: str, ours: Callable[[], Tensor], plain: float, *leaves: Tensor) -> str:
        fast = _milliseconds(ours, *leaves)
        return f"{name}: {fast:.2f} ms, eager PyTorch {plain:.2f} ms ({plain / fast:.1f}x)"

    plain = _milliseconds(lambda: _plain(u, y), u)
    yield line(f"loss, {rows} x {_WIDTH}, {dtype}", lambda: reject_loss(u, y, 0.2), plain, u)
    plain = _milliseconds(lambda: _plain(F.linear(x, w), y), x, w)
    linear = functools.partial(linear_reject_loss, x, w, y, 0.2)
    yield line(f"linear loss, {rows} x {features} x {_WIDTH}, {dtype}", linear, plain, x, w)
    sampled = functools.partial(linear, gradient_samples=_SAMPLES)
    yield line(f"the same with {_SAMPLES} gradient samples", sampled, plain, x, w)
