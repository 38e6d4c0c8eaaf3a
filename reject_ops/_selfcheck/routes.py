"""Each route of the kernels against the float64 reference.

A check yields errors as shares of what is allowed, so anything above 1 is wrong.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import FLOATS, compute_dtype
from .._core.labels import WeightedLabels
from .._core.objective import PHIS
from ..decisions import predict
from ..functional import reject_loss
from ..head import RejectHead
from ..linear import linear_predict, linear_reject_loss

_SHAPES = ((70, 11), (9, 1001), (2, 40001), (2, 21, 5, 7))
_SCRATCH_BYTES = 1 << 20  # several chunks


def _error(got: Tensor, want: Tensor, dtype: torch.dtype, roundings: int = 1) -> Tensor:
    info, want = torch.finfo(dtype), want.detach()
    allowed = max(roundings * info.eps, 1e-9 if dtype is torch.float64 else 1e-5)
    gaps = (got.detach().double() - want).abs() - info.tiny * info.eps  # the step of a subnormal
    return gaps.clamp(min=0).norm() / want.norm() / allowed


def _compare(
    loss: Callable[..., Tensor], *inputs: Tensor, roundings: int = 1, **options: Any
) -> Iterator[Tensor]:
    results = []
    for backend, tensors in (("fused", inputs), ("reference", [x.double() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in tensors]
        value = loss(*(x * 1 for x in leaves), cost=0.2, backend=backend, **options)
        results.append((value, *torch.autograd.grad(value.sum() * 48, leaves)))
    for got, want in zip(*results, strict=True):
        yield _error(got, want, inputs[0].dtype, roundings)


def _targets(classes: int, shape: tuple[int, ...], device: str) -> Tensor:
    target = torch.randint(classes, shape, device=device)
    target.view(-1)[1::7] = -100
    return target


def _layer(classes: int, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor, Tensor]:
    x, w = torch.randn(300, 32, device=device), torch.randn(classes + 1, 32, device=device) / 4
    return x.to(dtype), w.to(dtype), _targets(classes, (300,), device)


def logits(device: str, inplace: bool = False) -> Iterator[Tensor]:
    for shape, dtype, phi in itertools.product(_SHAPES, FLOATS, (*PHIS, "mae")):
        u = torch.randn(shape, device=device).mul(3).to(dtype)
        y = _targets(shape[1] - 1, (shape[0], *shape[2:]), device)
        yield from _compare(reject_loss, u, target=y, phi=phi, inplace=inplace)


def in_place(device: str) -> Iterator[Tensor]:
    return logits(device, inplace=True)


def soft_targets(device: str) -> Iterator[Tensor]:
    for shape, dtype, phi in itertools.product(_SHAPES, FLOATS, PHIS):
        u = torch.randn(shape, device=device).mul(3).to(dtype)
        probabilities = torch.randn_like(u[:, 1:], dtype=compute_dtype(dtype)).softmax(1)
        yield from _compare(reject_loss, u, probabilities, phi=phi, inplace=True)
        labels = _targets(shape[1] - 1, (shape[0], 3, *shape[2:]), device)
        for target in (
            probabilities.to(dtype),
            WeightedLabels(labels, probabilities[:, :3].sqrt()),
        ):
            yield from _compare(reject_loss, u, target=target, phi=phi)


def linear(device: str) -> Iterator[Tensor]:
    for classes, dtype, reduction in itertools.product((1023, 1024), FLOATS, ("mean", "none")):
        x, w, y = _layer(classes, dtype, device)
        options = {"reduction": reduction, "scratch_bytes": _SCRATCH_BYTES, "softcap": 8.0}
        yield from _compare(linear_reject_loss, x, w, roundings=4, target=y, **options)


def any_loss(device: str) -> Iterator[Tensor]:
    """By chunks of whole rows, and from a table with picked labels."""

    def hinge(u: Tensor, j: Tensor) -> Tensor:
        return torch.nn.functional.softplus(u - u.gather(1, j[:, None])).mean(1)

    for dtype, reduction in itertools.product((torch.float32, torch.bfloat16), ("mean", "none")):
        x, w, y = _layer(1024, dtype, device)
        few = WeightedLabels(_targets(1024, (300, 3), device), torch.rand(300, 3, device=device))
        options = {"reduction": reduction, "scratch_bytes": _SCRATCH_BYTES}
        yield from _compare(linear_reject_loss, x, w, roundings=4, target=few, **options)
        yield from _compare(linear_reject_loss, x, w, roundings=4, target=y, phi=hinge, **options)


def sampled(device: str) -> Iterator[Tensor]:
    """On flat rows, M just under the width keeps every class that is not masked."""
    for dtype in FLOATS:
        x, w, y = _layer(2000, dtype, device)
        bias = w.new_full((2001,), -torch.inf)
        bias[:100], bias[-1], y = 0, 0, y.clamp(max=99)

        def loss(x: Tensor, w: Tensor, bias: Tensor = bias, **options: Any) -> Tensor:
            return linear_reject_loss(x, w, linear_bias=bias.to(w.dtype), **options)

        yield from _compare(loss, x, w / 8, roundings=4, target=y, gradient_samples=1999)


def head(device: str) -> Iterator[Tensor]:
    x, _, y = _layer(1000, torch.float32, device)
    for options in ({"phi": "gce"}, {"label_smoothing": 0.1}):
        scale = torch.tensor(0.7, device=device)
        module = RejectHead(32, 1000, 0.2, logit_scale=scale, device=device, **options)

        def loss(x: Tensor, cost: float, backend: str, module: RejectHead = module) -> Tensor:
            module.backend = backend
            return module.to(x.dtype)(x, y, cost)

        yield from _compare(loss, x)


def decisions(device: str) -> Iterator[Tensor]:
    x, w, _ = _layer(5000, torch.float64, device)
    z = x @ w.t()
    best, label = z[:, :-1].max(1)
    for got in (predict(z), linear_predict(x, w, backend="fused", scratch_bytes=_SCRATCH_BYTES)):
        yield _error(got.margin, z[:, -1] - best, torch.float64) + 2 * (got.label != label).sum()


def graph_capture(device: str) -> Iterator[Tensor]:
    """A replay, with other rows ignored, against a fresh call."""
    x, w, y = _layer(3000, torch.float32, device)
    w.requires_grad_()

    def step() -> Tensor:
        loss = reject_loss(x @ w.t(), y, 0.2) + linear_reject_loss(x, w, y, 0.2)
        return torch.autograd.grad(loss, w)[0]

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        gradient = step()
    y[::3] = -100
    graph.replay()
    yield _error(gradient, step(), torch.float32)


CHECKS: dict[str, Callable[[str], Iterator[Tensor]]] = {
    "each phi and dtype": logits,
    "in place": in_place,
    "soft targets": soft_targets,
    "linear loss": linear,
    "any loss through a layer": any_loss,
    "sampled gradient": sampled,
    "head": head,
    "decisions": decisions,
}
CUDA_CHECKS = {**CHECKS, "graph capture": graph_capture}
