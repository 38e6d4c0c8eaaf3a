"""A layer's reduced loss for a soft target as one operator, so that a compiler sees no loop.

It does what early_rows.py does, with the kernels in the place of autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core.dtypes import compute_dtype
from .._core.layer import Layer, PerTensor
from .._core.rows import without_ignored
from .._kernels import linear as kernels
from .._kernels.native import Task
from . import autograd, operators, soft, whole_rows
from .early_rows import Made
from .layer_operands import LAYER, as_results, checked_target, fake_gradients, from_results
from .linear import gradient_flops
from .operators import REVISION
from .packing import Argument
from .soft import SOFT_TASK


def _fake_forward(layer: Layer, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    d_reject = layer.hidden.new_empty(
        layer.hidden.shape[0], dtype=compute_dtype(layer.hidden.dtype)
    )
    return d_reject.new_empty(()), d_reject, *fake_gradients(layer, wanted, layer.hidden.dtype)


@operators.kernel(
    "linear_soft_loss",
    f"({LAYER}, bool[3] wanted, {SOFT_TASK}) -> (Tensor loss, Tensor, Tensor, Tensor, Tensor)",
    lambda hidden, weight, bias, _scratch, wanted, *_: _fake_forward(
        Layer(hidden, weight, bias), wanted
    ),
)
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch_bytes: int,
    wanted: Sequence[bool],
    *packed: Argument,
) -> tuple[Tensor, ...]:
    """With the gradients of the reject logit and the layer, for an upstream gradient of 1."""
    layer, task = Layer(hidden, weight, bias), soft.unpacked(*packed)
    checked_target(layer, None, task.columns)
    task = soft.checked(hidden.new_empty(()).expand(len(hidden), len(weight)), task)
    loss, d_reject, gradients = kernels.soft_forward(layer, task, scratch_bytes, PerTensor(*wanted))
    return loss, d_reject, *as_results(hidden, gradients)


register_flop_formula(torch.ops.reject_ops.linear_soft_loss)(gradient_flops)


@operators.differentiable("differentiable_linear_soft_loss", f"{LAYER}, {SOFT_TASK}")
def _hidden_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scratch_bytes: int, *packed: Argument
) -> Tensor:
    task = autograd.without_derivatives(soft.unpacked(*packed))
    layer, is_on = Layer(hidden, weight, bias), torch.is_grad_enabled()
    if is_on and any(x is not None and x.requires_grad for x in (task.target, task.shares)):
        raise RuntimeError("this operator has no derivative for the target")
    wanted = [is_on and x is not None and x.requires_grad for x in layer]
    with torch.no_grad():
        loss, d_reject, *found = _forward(*layer, scratch_bytes, wanted, *packed)

    def definition(x: Tensor, w: Tensor, b: Tensor | None, reject: Tensor | None) -> Tensor:
        if (labels := task.labels()) is not None:
            x = without_ignored(x, labels, task.objective.ignore_index)
        logits = torch.nn.functional.linear(x, w, b)
        return whole_rows.definition(logits, task._replace(reject_logit=reject))

    gradients = [*from_results(found, wanted), None if task.reject_logit is None else d_reject]
    return Made.apply(loss, gradients, definition, *layer, task.reject_logit)


def loss(layer: Layer, task: Task, scratch_bytes: int) -> Tensor:
    return _hidden_loss(
        *layer, scratch_bytes, *soft.pack(soft.readable(task, layer.hidden)), revision=REVISION
    )
