"""The same losses in plain PyTorch, in the forms that ran fastest eagerly and compiled."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PHIS = ("ce", "gce", "mae", "squared", "least_squares")


def plain_loss(
    form: str,
    input: Tensor,
    target: Tensor,
    cost: float | Tensor,
    phi: str = "ce",
    reject_logit: Tensor | None = None,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    has_ignored: bool = False,
) -> Tensor:
    """`form` says how the label's entry is picked.

    "mask" compares with an index, which Inductor fuses, so backward writes one tensor. "gather"
    takes label and reject entry at once, for one scatter in eager's backward. "nll" has the fewest
    operators, which is what counts on small inputs.
    """
    u = input if input.dtype == torch.float64 else input.float()
    if reject_logit is not None:
        u = torch.cat([u, reject_logit.to(u.dtype)[:, None]], 1)
    width, mass = u.shape[1], 1 - cost
    label = target.clamp(min=0) if has_ignored else target

    def pick(values: Tensor) -> tuple[Tensor, Tensor]:
        if form == "mask":
            index = torch.arange(width, dtype=torch.int32, device=u.device)
            is_label = index.view(-1, *[1] * (u.dim() - 2)) == label.int()[:, None]
            return torch.where(is_label, values, 0).sum(1), values[:, -1]
        if form == "nll":
            return -F.nll_loss(values, label, reduction="none"), values[:, -1]
        both = values.gather(1, torch.stack([label, torch.full_like(label, width - 1)], 1))
        return both[:, 0], both[:, 1]

    if phi in ("squared", "least_squares"):
        scores = u.softmax(1) if phi == "squared" else u
        y, r = pick(scores)
        losses = (1 + mass) * (scores.square().sum(1) + 1) - 2 * (y + mass * r)
    else:
        if form == "mask":
            (y, r), total = pick(u), u.logsumexp(1)
            y, r, uniform = y - total, r - total, lambda: total - u.mean(1)
        else:
            log_p = u.log_softmax(1)
            simple = isinstance(mass, float) and weight is None and reduction == "mean"
            if form == "nll" and phi == "ce" and simple and not (label_smoothing or has_ignored):
                return F.nll_loss(log_p, target) - mass * log_p[:, -1].mean()
            (y, r), uniform = pick(log_p), lambda: -log_p.mean(1)
        q = {"ce": 0, "gce": 0.7, "mae": 1}[phi]
        losses = ((1 + mass) - (q * y).exp() - mass * (q * r).exp()) / q if q else -y - mass * r
        if label_smoothing:
            losses = (1 - label_smoothing) * losses + label_smoothing * (1 + mass) * uniform()

    if weight is None and not has_ignored:
        return losses if reduction == "none" else getattr(losses, reduction)()
    weights = (target >= 0) * (1 if weight is None else weight[label])
    losses = losses * weights
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised to the shapes that it first sees, which is Inductor's best case."""
    return torch.compile(function, dynamic=False, fullgraph=True)


def loss_peers() -> dict[str, Callable[..., Tensor]]:
    torch.compiler.reset()
    return {
        "eager_gather": functools.partial(plain_loss, "gather"),
        "eager_nll": functools.partial(plain_loss, "nll"),
        "compiled": compiled(functools.partial(plain_loss, "mask")),
    }


def gpu_cross_entropies() -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Fused cross entropies from other packages, where they are installed."""
    found: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers")
        found["liger"] = liger.LigerCrossEntropyLoss()
    if importlib.util.find_spec("quack"):
        found["quack"] = importlib.import_module("quack.cross_entropy").cross_entropy
    return found
