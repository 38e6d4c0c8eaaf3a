"""The plain PyTorch that runs where the kernels do not, against float64 on the CPU."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.objective import PHIS
from ..functional import reject_loss
from ..linear import linear_predict, linear_reject_loss
from .routes import _error, _layer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # which every device has


def _compare(
    loss: Callable[..., Tensor], *inputs: Tensor, target: Tensor, roundings: int, **options: Any
) -> Iterator[Tensor]:
    results = []
    for backend, tensors in (("auto", inputs), ("reference", [x.cpu().double() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in tensors]
        value = loss(*leaves, target.to(leaves[0].device), 0.2, backend=backend, **options)
        results.append((value, *torch.autograd.grad(value * 48, leaves)))
    for got, want in zip(*results, strict=True):
        yield _error(got.cpu(), want, inputs[0].dtype, roundings)


def logits(device: str) -> Iterator[Tensor]:
    for dtype, phi in itertools.product(_DTYPES, (*PHIS, "mae")):
        x, w, y = _layer(100, dtype, device)
        yield from _compare(reject_loss, x @ w.t(), target=y, roundings=1, phi=phi)


def linear(device: str) -> Iterator[Tensor]:
    for dtype in _DTYPES:
        x, w, y = _layer(1024, dtype, device)
        yield from _compare(linear_reject_loss, x, w, target=y, roundings=4, scratch_bytes=1 << 22)


def decisions(device: str) -> Iterator[Tensor]:
    x, w, _ = _layer(1024, torch.float32, device)
    z = x.cpu().double() @ w.cpu().double().t()
    label, _, margin = (field.cpu() for field in linear_predict(x, w))
    for best in (z[:, :-1].amax(1), z.gather(1, label[:, None])[:, 0]):
        yield _error(margin, z[:, -1] - best, torch.float32)


CHECKS: dict[str, Callable[[str], Iterator[Tensor]]] = {
    "each phi and dtype": logits,
    "linear loss": linear,
    "decisions": decisions,
}
