"""What the autograd Functions share: saving a task, and backward through the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import reference
from .._core import torch_internals as internals
from .._core.dtypes import no_autocast
from .._core.rows import Rows
from .._core.table import TAIL
from .._core.tracing import are_plain
from .._kernels.native import Task

Context = Any  # autograd's `ctx`, which takes any attribute


def needs_reference(upstream: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or batched, which no kernel can be."""
    if torch.is_grad_enabled() or internals.is_transformed():
        return True
    return not (torch.compiler.is_dynamo_compiling() or internals.has_storage(upstream))


def is_direct(*tensors: Tensor | None) -> bool:
    """Backward may be watched or compiled, even where forward was not."""
    return not torch.compiler.is_dynamo_compiling() and are_plain(*tensors)


def compact(upstream: Tensor) -> Tensor:
    """Contiguous; or one number, if all rows share it, as they do after `.sum()`."""
    if not upstream.dim():
        return upstream
    shared = upstream.numel() and not any(upstream.stride())
    return upstream.as_strided((), ()) if shared else upstream.contiguous()


def reference_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needs_input_grad: Sequence[bool],
    upstream: Tensor,
) -> tuple[Tensor | None, ...]:
    """A whole backward's result, where `inputs` are the Function's first arguments."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), no_autocast(upstream):
        # Fresh views, or an input that was computed from another would be counted twice.
        views = [x if x is None else x.view_as(x) for x in inputs]
        pairs = zip(views, needs_input_grad, strict=False)
        sources = [x for x, wanted in pairs if wanted and x is not None]
        found = iter(
            torch.autograd.grad(
                function(*views), sources, upstream, create_graph=create_graph, allow_unused=True
            )
        )
    return tuple(next(found) if wanted else None for wanted in needs_input_grad)


def reference_loss(table: Tensor, task: Task, reject_logit: Tensor | None, width: int) -> Tensor:
    rows = Rows.of(task.target, task.objective)
    return reference.loss(table, rows, reject_logit, width - task.columns.tail)


def save(ctx: Context, task: Task, **tensors: Tensor | None) -> None:
    """Through `save_for_backward`, which notices when a tensor is changed in place.

    Single numbers are copied instead, so that a schedule may move them before backward.
    """
    objective = task.objective
    tensors.update(target=task.target, reject_logit=task.reject_logit)
    if not (type(objective.cost) is type(objective.q) is float and objective.weight is None):
        cost, q = objective.cost, objective.q
        if isinstance(cost, Tensor) and cost.dim():
            tensors["cost"] = cost
        elif isinstance(cost, Tensor):
            cost = cost.clone()
        objective = objective._replace(cost=cost, q=q.clone() if isinstance(q, Tensor) else q)
        tensors["weight"] = objective.weight
    ctx.names, ctx.columns, ctx.objective = tuple(tensors), task.columns, objective
    ctx.save_for_backward(*tensors.values())


def load(ctx: Context) -> tuple[Task, dict[str, Tensor]]:
    """What `save` was given."""
    saved, objective = dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.objective
    if "weight" in saved:
        cost = saved.get("cost", objective.cost)
        objective = objective._replace(cost=cost, weight=saved["weight"])
    return Task(saved["target"], saved["reject_logit"], ctx.columns, objective), saved


def reject_gradient(task: Task, table: Tensor, upstream: Tensor, divisor: Tensor) -> Tensor:
    ignored = task.target == task.columns.ignore_index
    return torch.where(ignored, 0, table[TAIL] * (upstream / divisor))


def without_derivatives(task: Task) -> Task:
    """The task, once it is known to ask for no derivative that the kernels lack."""
    numbers = (task.objective.q, task.columns.scale, task.columns.power)
    if task.objective.needs_grad or any(getattr(x, "requires_grad", False) for x in numbers):
        raise RuntimeError("this operator has no derivative for cost, q, weight, scale or power")
    return task
