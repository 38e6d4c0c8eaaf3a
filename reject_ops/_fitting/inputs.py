"""Checks the data that is fitted or measured, and tells apart the forms that scores come in."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core import arguments
from .._core.dtypes import moved
from .._core.tracing import whole

ANY_CLASS = 1 << 62  # a bound for where nothing says how many classes there are
TELLING_ROWS = 10  # fewer rows of logits may look like probabilities by chance


def check_two_classes(classes: int) -> None:
    if classes < 2:
        raise ValueError(
            "there is one score a row, but each class needs its own. For a binary model's logit z, "
            "use the two columns [0, z], or give z to a Rejector."
        )


def look_like_probabilities(scores: Tensor, dim: int) -> bool:
    """A single column is taken for a binary model's scores."""
    width = scores.shape[dim]
    if scores.numel() < TELLING_ROWS * width or scores.amin() < 0 or scores.amax() > 1:
        return False
    return width == 1 or bool(((scores.sum(dim) - 1).abs() < 0.02).all())


def check_class_logits(input: Tensor, dim: int) -> None:
    check_two_classes(input.shape[dim] if input.dim() > 1 else 1)
    if look_like_probabilities(input, dim):
        raise ValueError("input holds probabilities, but it must hold logits: pass their log")


def check_finite(name: str, values: Tensor, place: Tensor) -> None:
    if not (sound := values.isfinite().all(1)).all():
        raise ValueError(
            f"the {name} of row {int(place[~sound][0])} are not finite; mend the row, or set its "
            "target to ignore_index"
        )


def class_indices(target: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """As `arguments.class_indices`, for NumPy arrays and a binary model's flags too."""
    if isinstance(target, np.ndarray):
        target = moved(arguments.from_numpy(target), device)
    if isinstance(target, Tensor) and target.dtype is torch.bool:
        target = target.long()
    return arguments.class_indices(target, shape, device)


def group_ids(groups: Tensor | None, target: Tensor) -> Tensor | None:
    """An integer for each row, shaped like `target`."""
    if groups is None:
        return None
    if isinstance(groups, np.ndarray):  # may hold names
        groups = torch.from_numpy(np.unique(groups, return_inverse=True)[1].reshape(groups.shape))
    arguments.check_tensor("groups", groups := whole(groups))
    if groups.is_floating_point() or groups.is_complex():
        raise TypeError(f"groups must hold integers, got {groups.dtype}")
    if groups.dim() != target.dim() or any(
        have not in (1, want) for have, want in zip(groups.shape, target.shape, strict=True)
    ):
        raise ValueError(
            f"groups is shaped {tuple(groups.shape)}; it must be {tuple(target.shape)}, as target "
            "is, or have 1 in place of some sizes"
        )
    return groups.to(target.device, torch.int64).expand(target.shape)


class Counted(NamedTuple):
    """The rows whose target is not ignored."""

    place: Tensor  # among all the rows, flattened; on the CPU, as `groups` is
    target: Tensor
    groups: Tensor | None  # numbered from 0

    @staticmethod
    def of(target: Tensor, groups: Tensor | None, classes: int, ignore_index: int) -> "Counted":
        groups, target = group_ids(groups, target), target.flatten()
        place = (target != ignore_index).nonzero()[:, 0].cpu()
        if not len(place):
            raise ValueError("a fit needs at least one row whose target is not ignore_index")
        low, high = (int(bound) for bound in target[place].aminmax())
        if low < 0 or high >= classes:
            raise IndexError(
                f"target must be in [0, {classes - 1}] or equal ignore_index, "
                f"got {low if low < 0 else high}"
            )
        if groups is not None:
            groups = groups.flatten().cpu()[place].unique(return_inverse=True)[1]
        return Counted(place, target[place], groups)
