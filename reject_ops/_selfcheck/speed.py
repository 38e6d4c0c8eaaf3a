"""Brief timings of forward + backward, beside eager PyTorch."""

import statistics
import timeit
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import reject_loss
from ..linear import linear_reject_loss

_WIDTH = 32001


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
    u, y = (
        F.linear(x, w).detach().requires_grad_(),
        torch.randint(_WIDTH - 1, (rows,), device=device),
    )
    for name, ours, plain, leaves in (
        (f"loss, {rows} x {_WIDTH}", lambda: reject_loss(u, y, 0.2), lambda: _plain(u, y), [u]),
        (
            f"linear loss, {rows} x {features} x {_WIDTH}",
            lambda: linear_reject_loss(x, w, y, 0.2),
            lambda: _plain(F.linear(x, w), y),
            [x, w],
        ),
    ):
        fast, slow = _milliseconds(ours, *leaves), _milliseconds(plain, *leaves)
        yield f"{name}, {dtype}: {fast:.2f} ms, eager PyTorch {slow:.2f} ms ({slow / fast:.1f}x)"
