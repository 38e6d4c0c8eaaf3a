"""From logits or probabilities to answers and refusals. NumPy arrays serve as tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import arguments, ranges
from ._core.arguments import from_numpy
from ._core.decision import CHOW, LOGITS, Decision
from ._core.dtypes import in_compute_type
from ._core.portable import portable, saved_as_tuple
from ._core.table import row_shape
from ._core.tracing import is_distributed
from ._ops import deciding, sources
from ._ops.agreement import errors_shared
from ._ops.softmax import softmax


@saved_as_tuple
class Deferral(NamedTuple):
    decision: Decision  # `rejected` says where the model defers
    expert: Tensor  # the best expert, even where the model answers


def predict(
    input: Tensor, *, reject_logit: Tensor | None = None, anchored: bool = False, dim: int = 1
) -> Decision:
    """Rejects where the reject logit is largest. Arguments are as in `reject_loss`."""
    with errors_shared(input):
        source = sources.from_logits(from_numpy(input), dim)
        call = deciding.check_prediction(source, from_numpy(reject_logit), anchored)
    return deciding.decide(call)


def predict_deferral(input: Tensor, experts: int = 1, *, dim: int = 1) -> Deferral:
    """The decisions that match `defer_loss`: defers where an expert's logit is largest."""
    if experts < 1:
        raise ValueError(f"experts must be 1 or more, got {experts}")
    if is_distributed(input):
        raise TypeError("predict_deferral needs a plain tensor, got a DTensor")
    source = sources.from_logits(input := from_numpy(input), dim)
    decision = deciding.decide(deciding.check_decision(source, None, experts, LOGITS))
    expert = input.narrow(source.dim, -experts, experts).argmax(source.dim)
    return portable(Deferral(decision, expert))


_BINARY = "For a binary model's scores p, pass torch.stack([1 - p, p], 1) with p shaped (N,)."


def chow(probs: Tensor, cost: float | Tensor, *, dim: int = 1) -> Decision:
    """Chow's rule on K class probabilities: answers only where the largest exceeds 1 - cost.

    The margin is log(1 - cost) minus the log of that probability.
    """
    with errors_shared(probs):
        arguments.check_floats("probs", probs := from_numpy(probs))
        source = sources.from_logits(probs, dim)
        if source.width == 1:
            raise ValueError(f"probs has one column; it needs one for each class. {_BINARY}")
        mass = arguments.mass(cost, source.rows, source.like)
        if probs.dim() == 1:
            message = f"a vector of probs is one row, which must sum to 1. {_BINARY}"
            mass = mass + in_compute_type(
                ranges.forbid((probs.sum() - 1).abs() > 0.02, message), probs
            )
        call = deciding.check_decision(source, mass, 0, CHOW)
    return deciding.decide(call)


def predict_proba(
    input: Tensor,
    *,
    phi: str = "ce",
    q: float | None = None,
    reject_logit: Tensor | None = None,
    dim: int = 1,
) -> Tensor:
    """The K class probabilities that a model trained to the optimum of `phi` stands for."""
    arguments.check_choices(phi, q, "none", 0.0)
    q = arguments.fraction("q", arguments.DEFAULT_Q if q is None else q) if phi == "gce" else 0.0
    if phi == "mae" or q == 1 or not isinstance(phi, str):
        raise ValueError(
            "probabilities can be recovered for phi 'ce', 'gce' with q < 1, 'squared' and "
            f"'least_squares', got phi={phi!r}" + (" with q=1" if q == 1 else "")
        )
    input, reject_logit = from_numpy(input), from_numpy(reject_logit)
    dim = arguments.class_dim(input, dim)
    classes = arguments.class_count("input", input.shape[dim], int(reject_logit is None))
    if reject_logit is not None:
        arguments.row_logits("reject_logit", reject_logit, row_shape(input, dim), input)
    u = in_compute_type(input.narrow(dim, 0, classes), input)
    if phi == "least_squares":  # the floor makes a row with no positive score uniform
        u = u.clamp(min=torch.finfo(u.dtype).tiny)
        return u / u.sum(dim, keepdim=True)
    return softmax(u * (1 - q) if q else u, dim)
