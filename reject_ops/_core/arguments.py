"""Checks and normalises arguments, once, at the edge. Values inside tensors: see ranges.py."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import ranges
from .dtypes import FLOATS, compute_dtype, in_compute_type, moved
from .labels import Target, WeightedLabels, heaviest
from .objective import PHIS, UNANCHORED, FromLogProb, LossOptions, Objective, Phi
from .torch_internals import is_transformed
from .tracing import varies_when_compiled, whole

DEFAULT_Q = 0.7


def from_numpy(value: Any) -> Any:
    """A NumPy array as a tensor, sharing its memory where PyTorch can. Anything else as it is."""
    if isinstance(value, Tensor) or not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "biuf":
        raise TypeError(f"a NumPy array must hold numbers, got dtype {value.dtype}")
    strange = not value.flags.writeable or any(s < 0 or s % value.itemsize for s in value.strides)
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=strange))


def check_tensor(name: str, value: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on the input's device, {device}")


def check_floats(name: str, value: Tensor, device: torch.device | None = None) -> None:
    if type(value) is not Tensor or device is not None:
        check_tensor(name, value, device)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")


def class_dim(input: Tensor, dim: int) -> int:
    """Checks the logits and returns `dim` counted from the front."""
    check_floats("input", input)
    rank = input.dim()
    if rank == 1 and dim == 1:
        return 0
    if not -rank <= dim < rank:
        raise ValueError(f"dim={dim} is not a dimension of input, shaped {tuple(input.shape)}")
    return dim % rank


def class_count(name: str, columns: int, tail: int) -> int:
    if columns <= tail:
        raise ValueError(
            f"{name} has {columns} logits a row; it needs at least 1 class and {tail} to reject. "
            "A binary model needs one logit for each of its two classes too."
        )
    return columns - tail


def class_indices(target: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """`target` as contiguous int64."""
    if type(target) is not Tensor:
        target = whole(target)
    check_tensor("target", target, device)
    if target.dtype is not torch.int64:
        if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
            raise TypeError(
                f"target must hold integer class indices, got {target.dtype}: use .long()"
            )
        target = target.long()
    if target.shape != shape:
        if not shape and target.shape == (1,):
            return target[0]
        raise ValueError(
            f"target is shaped {tuple(target.shape)}; it must be {shape}, the input's shape "
            "without its class or feature dimension. Where a function takes `dim`, "
            "(B, T, C) logits need dim=-1."
        )
    return target.contiguous()


def targets(target: Tensor, rows: tuple[int, ...], dim: int, classes: int, like: Tensor) -> Tensor:
    """Class indices; or probabilities, with their classes moved from `dim` to the end."""
    if not (isinstance(target, Tensor) and target.is_floating_point()):
        return class_indices(target, rows, like.device)
    check_tensor("target", target := whole(target), like.device)
    shape = (*rows[:dim], classes, *rows[dim:])
    if target.shape != shape:
        raise TypeError(
            f"target is {target.dtype} and shaped {tuple(target.shape)}; it must hold integer "
            f"class indices, or probabilities shaped {shape} with no entry for the reject logit"
        )
    return target if dim == len(rows) else target.movedim(dim, -1)


def check_probabilities(objective: Objective) -> None:
    """That these options apply to probability targets."""
    if objective.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to probability targets")
    if not isinstance(objective.phi, str | FromLogProb):
        raise TypeError(
            f"probability targets need a built-in phi or FromLogProb, got {objective.phi!r}. Any "
            "callable takes WeightedLabels."
        )


def weighted_labels(
    target: Target, rows: tuple[int, ...], dim: int, like: Tensor
) -> WeightedLabels:
    """Both contiguous and shaped (*rows, M), from tensors that have M along `dim`."""
    if len(target) != 2:
        raise TypeError(f"target must be WeightedLabels(labels, weights), got {len(target)} parts")
    labels, weights = (whole(part) for part in target)
    check_tensor("target.labels", labels, like.device)
    check_tensor("target.weights", weights, like.device)
    if weights.is_complex():
        raise TypeError(f"target.weights must be real, got {weights.dtype}")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype is torch.bool:
        raise TypeError(
            f"target.labels must hold integer class indices, got {labels.dtype}. Labels come "
            "first, where topk returns them second."
        )
    shape = tuple(labels.shape)
    if len(shape) != len(rows) + 1 or shape[:dim] + shape[dim + 1 :] != rows or not shape[dim]:
        wanted = ", ".join(map(str, (*rows[:dim], "M", *rows[dim:])))
        raise ValueError(
            f"target.labels is shaped {shape}; it must be ({wanted}), with M of 1 or more"
        )
    weights = in_compute_type(weights, like)
    if weights.dim() == 1 and dim != len(rows):  # one for each label, not for the last dimension
        weights = weights.view(-1, *[1] * (len(rows) - dim))
    if weights.shape != shape:
        weights = broadcast("target.weights", weights, shape)
    if dim != len(rows):
        labels, weights = labels.movedim(dim, -1), weights.movedim(dim, -1)
    return WeightedLabels(labels.long().contiguous(), weights.contiguous())


def row_labels(
    target: Target | None, rows: tuple[int, ...], like: Tensor, ignore_index: int
) -> Tensor | None:
    """One label a row, which shows the ignored rows; None for targets that ignore none."""
    if isinstance(target, tuple):
        return heaviest(*weighted_labels(target, rows, len(rows), like), ignore_index)
    if target is None or (isinstance(target, Tensor) and target.is_floating_point()):
        return None
    return class_indices(target, rows, like.device)


def row_logits(
    name: str, value: Tensor | None, shape: tuple[int, ...], like: Tensor
) -> Tensor | None:
    """One logit a row, contiguous and in the compute type."""
    if value is None:
        return None
    check_floats(name, value := whole(value), like.device)
    if value.shape != shape:
        raise ValueError(f"{name} is shaped {tuple(value.shape)}; it must be {shape}, one a row")
    return in_compute_type(value, like).contiguous()


def fraction(name: str, value: float) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real | torch.SymFloat):
        raise TypeError(f"{name} must be a number in [0, 1], got {value!r}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return float(value)


def scalar_tensor(value: float | Tensor, like: Tensor) -> Tensor:
    """Written as a product, which torch.compile traces without fixing the value."""
    if isinstance(value, Tensor):
        return value
    dtype = torch.float64 if like.device.type == "cpu" else compute_dtype(like.dtype)
    return torch.ones((), dtype=dtype, device=like.device) * value


def row_fractions(
    name: str, value: float | Tensor, shape: tuple[int, ...], like: Tensor
) -> float | Tensor:
    """As `row_numbers`. A float is in [0, 1]; a tensor's range is checked where it is read."""
    if type(value) is not float:
        value = row_numbers(name, value, shape, like)
        if isinstance(value, Tensor):
            return value
    if torch.compiler.is_dynamo_compiling() and (
        varies_when_compiled(value) or not 0 <= value <= 1
    ):
        return scalar_tensor(value, like)
    return fraction(name, value)


def row_numbers(
    name: str, value: float | Tensor, shape: tuple[int, ...], like: Tensor
) -> float | Tensor:
    """A number, a 0-dimensional tensor, or a contiguous tensor of `shape` in the compute type."""
    if isinstance(value, np.ndarray):
        value = moved(from_numpy(value), like.device)
    if not isinstance(value, Tensor):
        return value
    if (value := whole(value)).is_complex():
        raise TypeError(f"{name} must be real, got {value.dtype}")
    if value.dim() == 0 and value.is_cpu:
        unread = value.requires_grad or torch.compiler.is_compiling() or is_transformed()
        if not (unread or like.is_cpu):
            return value.item()
        if value.dtype is torch.float64 and like.is_cpu:  # as a float: 1 - cost keeps its digits
            return value
        value = moved(value, like.device)
    check_tensor(name, value, like.device)
    value = in_compute_type(value, like)
    if value.dim() == 0 or value.shape == shape:
        return value.contiguous()
    return broadcast(name, value, shape).contiguous()


def broadcast(name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    if value.dim() > len(shape) or any(
        have != 1 and have != want
        for have, want in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} is shaped {tuple(value.shape)}; it must broadcast to {shape}")
    return value.expand(shape)


def check_backend(backend: str) -> None:
    if backend not in ("auto", "fused", "reference"):
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {backend!r}")


def check_choices(
    phi: Phi, q: float | Tensor | None, reduction: str, label_smoothing: float
) -> None:
    """The checks that need no input, which modules also run when they are built."""
    if phi not in PHIS and phi != "mae" and not callable(phi):
        raise ValueError(
            f"phi must be 'ce', 'gce', 'mae', 'squared', 'least_squares' or a callable, got {phi!r}"
        )
    if isinstance(phi, type):
        raise TypeError(f"phi is the class {phi.__name__}; pass an instance, with reduction='none'")
    if q is not None:
        if phi != "gce":
            raise ValueError(f"q applies only to phi='gce', got phi={phi!r}")
        if isinstance(q, Tensor) and (q.dim() or q.requires_grad):
            raise ValueError("q must be a float, or a 0-dimensional tensor that needs no gradient")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if label_smoothing != 0 and fraction("label_smoothing", label_smoothing) and phi != "ce":
        raise ValueError(f"label_smoothing applies only to phi='ce', got phi={phi!r}")


def check_anchor(reject_logit: Tensor | None, phi: Phi = "ce") -> None:
    if reject_logit is None or phi == "least_squares":
        raise ValueError("anchored needs a reject_logit, and a phi other than 'least_squares'")


def objective(
    like: Tensor,
    shape: tuple[int, ...],
    classes: int,
    cost: float | Tensor,
    options: LossOptions,
    anchor: int = UNANCHORED,
) -> Objective:
    """For rows of `shape`, with logits of the dtype and device of `like`."""
    phi, q, weight, ignore_index = options.phi, options.q, options.weight, options.ignore_index
    check_choices(phi, q, options.reduction, options.label_smoothing)
    if q is not None:
        q = row_fractions("q", q, (), like)
    elif phi == "mae":
        phi, q = "gce", 1.0
    else:
        q = DEFAULT_Q if phi == "gce" else 0.0
    if weight is not None:
        check_floats("weight", weight := whole(weight), like.device)
        if weight.shape != (classes,):
            raise ValueError(
                f"weight is shaped {tuple(weight.shape)}; it must be ({classes},), one entry for "
                "each class and none for the reject logit"
            )
        weight = in_compute_type(weight, like).contiguous()
    if type(ignore_index) is not int and not isinstance(ignore_index, numbers.Integral):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    cost, smoothing = row_fractions("cost", cost, shape, like), float(options.label_smoothing)
    return Objective(phi, cost, q, weight, int(ignore_index), options.reduction, smoothing, anchor)


def log_mass(cost: float | Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """log(1 - cost) for rows of `shape`, in the compute type of `like`."""
    share = mass(cost, shape, like)
    if not isinstance(share, Tensor):
        return like.new_full((), share, dtype=compute_dtype(like.dtype)).log_()
    return torch.where(share == 0, -torch.inf, share.masked_fill(share == 0, 1).log())  # or 0 / 0


def mass(cost: float | Tensor, shape: tuple[int, ...], like: Tensor) -> float | Tensor:
    """1 - cost, checked."""
    cost = row_fractions("cost", cost, shape, like)
    if not isinstance(cost, Tensor):
        return 1 - cost
    return in_compute_type(1 - cost + ranges.require(cost, "cost", 1), like)
