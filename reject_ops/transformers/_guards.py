"""Catches training that would go wrong, or that would pass the head by without a word."""

import warnings
from typing import Any

import torch
from torch import Tensor


def check_labels(labels: Any) -> None:
    if isinstance(labels, Tensor) and labels.is_floating_point():
        raise TypeError(
            f"labels must be class indices of an integer dtype, got {labels.dtype}. A model with "
            "rejection takes no regression targets, probabilities or several labels a row."
        )


def check_trainer(trainer: Any) -> None:
    """With either of these, `Trainer` takes the labels out and scores the logits itself."""
    if getattr(trainer, "compute_loss_func", None) is not None:
        raise ValueError(
            "Trainer's compute_loss_func keeps the labels from the model, so its reject head would "
            "take no part. Give add_rejection a phi or a weight in its place, or add rejection "
            "after training."
        )
    if getattr(trainer, "label_smoother", None) is not None:
        raise ValueError(
            "Trainer's label_smoothing_factor keeps the labels from the model, so its reject head "
            "would take no part. Set it to 0, and use add_rejection(..., label_smoothing="
            f"{trainer.args.label_smoothing_factor})."
        )


def _warn_of_bypass(_: Tensor) -> None:
    warnings.warn(
        "a loss was computed from this model's logits, so its reject head takes no part in it. "
        "Pass labels to the model, and use the loss that it returns.",
        stacklevel=1,
    )


def watched(output: Any) -> Any:
    """The output of a training call without labels, as in a `compute_loss` that pops them."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.requires_grad and not torch.compiler.is_compiling():
        logits.register_hook(_warn_of_bypass)
    return output
