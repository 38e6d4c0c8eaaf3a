"""Tells apart the forms that a model's scores come in, which are easy to mistake for each other."""

from torch import Tensor

_FEWEST_TELLING_ROWS = 10  # fewer rows of logits may look like probabilities by chance


def check_two_classes(classes: int) -> None:
    if classes < 2:
        raise ValueError(
            "there is one score a row, but each class needs its own. For a binary model's logit z, "
            "use the two columns [0, z], or give z to a Rejector."
        )


def look_like_probabilities(scores: Tensor, dim: int) -> bool:
    """A single column is taken for a binary model's scores."""
    width = scores.shape[dim]
    if scores.numel() < _FEWEST_TELLING_ROWS * width or scores.amin() < 0 or scores.amax() > 1:
        return False
    return width == 1 or bool(((scores.sum(dim) - 1).abs() < 0.02).all())


def check_class_logits(input: Tensor, dim: int) -> None:
    check_two_classes(input.shape[dim] if input.dim() > 1 else 1)
    if look_like_probabilities(input, dim):
        raise ValueError("input holds probabilities, but it must hold logits: pass their log")
