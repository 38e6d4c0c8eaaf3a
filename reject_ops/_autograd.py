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


def no_autocast(like: Tensor) -> torch.autocast:
    """For work on tensors that were already cast as autocast asks."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def reference_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), no_autocast(upstream):
        # Fresh views, or an input that was computed from another would be counted twice.
        views = [x if x is None else x.view_as(x) for x in inputs]
        sources = [x for x, want in zip(views, wanted, strict=True) if want and x is not None]
        found = iter(
            torch.autograd.grad(
                function(*views), sources, upstream, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(found) if want else None for want in wanted]


def keep_objective(ctx: Any, objective: Objective) -> list[Tensor | None]:
    """Returns the tensors for `save_for_backward`, which notices when one is changed in place.

    Single numbers are copied instead. An operator has them as tensors and an eager call as floats,
    and a checkpoint may take both routes and needs the same tensors saved on each.
    """
    _, cost, q, weight, _, _, _, _ = ctx.objective = objective
    if weight is None and type(cost) is float and type(q) is float:
        return []
    if isinstance(q, Tensor):
        ctx.objective = objective._replace(q=q.clone())
    if isinstance(cost, Tensor) and cost.dim():
        return [cost, weight]
    if isinstance(cost, Tensor):
        ctx.objective = ctx.objective._replace(cost=cost.clone())
    return [None, weight]


def objective_needs_grad(objective: Objective) -> bool:
    """The kernels have no derivative for the cost or the weights; PyTorch's Φ has."""
    cost, weight = objective.cost, objective.weight
    return (
        (type(cost) is not float and cost.requires_grad)  # type: ignore[union-attr]
        or (weight is not None and weight.requires_grad)
    ) and torch.is_grad_enabled()


def restored(objective: Objective, saved: Sequence[Any]) -> Objective:
    cost, weight = saved or (None, None)
    return objective._replace(cost=objective.cost if cost is None else cost, weight=weight)


def refuse_objective_gradients(objective: Objective) -> None:
    if objective_needs_grad(objective) or getattr(objective.q, "requires_grad", False):
        raise RuntimeError("this operator has no derivative for cost, q or weight")


def reject_gradient(
    derivative: Tensor, upstream: Tensor, divisor: Tensor, target: Tensor, ignore_index: int
) -> Tensor:
    return torch.where(target == ignore_index, 0, derivative * (upstream / divisor))
