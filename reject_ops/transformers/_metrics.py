"""Metrics for `Trainer`, from the decisions that a model returns in evaluation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.decision import Decision
from ..metrics import report, risk_coverage
from ._model import head_of


def decisions_in(predictions: Any) -> tuple[Decision, Tensor]:
    """The decisions and their targets, from among whatever else `Trainer` has gathered."""
    for candidate in (predictions, *(predictions if isinstance(predictions, tuple) else ())):
        if isinstance(candidate, tuple) and candidate and isinstance(candidate[0], Decision):
            fields, target = candidate
            return Decision(*map(torch.as_tensor, fields)), torch.as_tensor(target)
    raise TypeError(
        "the predictions hold no decisions. The data must have labels, and the model must get "
        "them. Trainer withholds them under compute_loss_func and label_smoothing_factor; for the "
        "latter, use add_rejection(..., label_smoothing=...)."
    )


def metrics_for(model: nn.Module) -> Callable[[Any], dict[str, float]]:
    """A `compute_metrics` for `Trainer`. The risk is at the head's cost when it is called."""
    head_of(model)

    def compute_metrics(evaluation: Any) -> dict[str, float]:
        decision, target = decisions_in(evaluation.predictions)
        summary = report(decision, target, float(head_of(model).cost))
        return {
            "risk": summary.risk,
            "coverage": 1 - summary.reject_rate,
            "accepted_error": summary.accepted_error,
            "accuracy": 1 - summary.never_reject,
            "aurc": float(risk_coverage(decision, target).aurc()),
        }

    return compute_metrics
