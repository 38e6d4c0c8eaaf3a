"""What the autograd Functions share: saving an objective, and backward through the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch_internals as internals
from ._objective import Objective


def needs_reference(upstream: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or batched, which no kernel can be."""
    return (
        torch.is_grad_enabled() or internals.is_transformed() or not internals.has_storage(upstream)
    )


def reference_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, or an input that was computed from another would be counted twice.
        views = [x if x is None else x.view_as(x) for x in inputs]
        sources = [x for x, want in zip(views, wanted, strict=True) if want and x is not None]
        found = iter(
            torch.autograd.grad(
                function(*views), sources, upstream, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(found) if want else None for want in wanted]


def objective_tensors(objective: Objective) -> list[Any]:
    """For `save_for_backward`, which notices when one is changed in place."""
    _, cost, q, weight, _, _, _ = objective
    if weight is None and type(cost) is float and type(q) is float:
        return []
    return [None if type(cost) is float else cost, None if type(q) is float else q, weight]


def objective_needs_grad(objective: Objective) -> bool:
    """The kernels have no derivative for the cost or the weights; PyTorch's Φ has."""
    cost, weight = objective.cost, objective.weight
    return (
        (type(cost) is not float and cost.requires_grad)  # type: ignore[union-attr]
        or (weight is not None and weight.requires_grad)
    ) and torch.is_grad_enabled()


def restored(objective: Objective, saved: Sequence[Any]) -> Objective:
    cost, q, weight = saved or [None] * 3
    return objective._replace(
        cost=objective.cost if cost is None else cost,
        q=objective.q if q is None else q,
        weight=weight,
    )


def refuse_objective_gradients(objective: Objective) -> None:
    if torch.is_grad_enabled() and any(
        value is not None and value.requires_grad for value in objective_tensors(objective)
    ):
        raise RuntimeError("this operator has no derivative for cost, q or weight")


def reject_gradient(
    derivative: Tensor, upstream: Tensor, divisor: Tensor, target: Tensor, ignore_index: int
) -> Tensor:
    return torch.where(target == ignore_index, 0, derivative * (upstream / divisor))
