"""Chooses how a call runs, once. docs/architecture.md has the table of routes."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import torch_internals as internals
from .._core.arguments import check_backend
from .._core.dtypes import compute_dtype
from .._core.layer import Layer
from .._core.objective import CHOW, FromLogProb, Objective
from .._core.tracing import are_plain
from .._kernels.chunks import streams_weight
from .._kernels.loading import obstacle_for
from .._kernels.native import Task
from .._kernels.products import is_widened
from .called import Called
from .sources import Source

_FEW_LOGITS = 1 << 15
_FEW_SLOW_MULTIPLIES = 1 << 17  # in a dtype that only the chunk loop widens
_FEW_WEIGHTS = 1 << 20  # beyond which the chunk loop's product for a few rows repays its set-up


class Engine(enum.Enum):
    """What reads the logits."""

    DIRECT = enum.auto()  # the kernels, called from Python
    OPERATORS = enum.auto()  # the kernels through torch.ops, where modes and subclasses see them
    COMPILER = enum.auto()  # those, under one operator that Dynamo does not look into
    REFERENCE = enum.auto()  # plain PyTorch


class Plan(enum.Enum):
    """Where Φ runs."""

    FUSED = enum.auto()  # between reduce and expand, in the kernels or the chunk loop
    SOFT = enum.auto()  # in the kernels for soft targets, which take whole rows
    TABLE = enum.auto()  # in PyTorch, on the table
    WHOLE_ROWS = enum.auto()  # in PyTorch, on the logits


DIRECT, OPERATORS, COMPILER, REFERENCE = Engine
FUSED, SOFT, TABLE, WHOLE_ROWS = Plan


class Route(NamedTuple):
    engine: Engine
    plan: Plan
    holds_logits: bool  # of a layer too
    samples: int = 0  # of a sampled gradient; 0 is the exact one
    by_rows: bool = False  # the plan runs on a layer's logits, a chunk of rows at a time
    is_early: bool = False  # and may make the gradients in forward

    @property
    def in_pytorch(self) -> bool:
        """Whether whole rows go through PyTorch's operators, and not the kernels."""
        return self.plan is WHOLE_ROWS or self.engine is REFERENCE

    def on_chunk(self, like: Tensor) -> "Route":
        return Route(REFERENCE if obstacle_for(like) else self.engine, self.plan, True)


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"backend='fused' is not possible here: {reason}")


def _engine(backend: str, source: Source, *others: Tensor | float | None) -> Engine:
    if backend != "auto":
        if backend == "reference":
            return REFERENCE
        check_backend(backend)
        if backend == "fused" and source.why_held:
            raise _refusal(f"the logits must be held, since {source.why_held}")
    data = source.data
    if internals.is_transformed():
        reason = "torch.func transforms and forward-mode derivatives use the reference"
    elif internals.is_exporting() or internals.is_tracing():
        reason = "exported programs use the reference, so that they load without reject_ops"
    else:
        reason = "" if source.like.is_meta else obstacle_for(source.like, backend == "auto")
        if reason and backend == "auto" and not isinstance(data, Tensor):
            reason = ""  # its chunks then take the reference
    if reason:
        if backend == "fused":
            raise _refusal(reason)
        return REFERENCE
    if torch.compiler.is_dynamo_compiling():
        return COMPILER
    tensors = data if isinstance(data, Layer) else (source.like,)
    return DIRECT if are_plain(*tensors, *others) else OPERATORS


def _is_small(layer: Layer, source: Source, engine: Engine) -> bool:
    """Whether the logits are so few that setting up the chunk loop would take longer."""
    hidden, weight, _ = layer
    return (
        engine in (DIRECT, OPERATORS)
        and source.scratch_bytes is None
        and hidden.is_cpu
        and len(hidden) * len(weight) <= _FEW_LOGITS
        and not (is_widened(hidden) and len(hidden) * weight.numel() > _FEW_SLOW_MULTIPLIES)
        and not obstacle_for(hidden)
    )


def _samples(source: Source, engine: Engine) -> int:
    """0 unless every rank has more classes than samples: the exact gradient is then no dearer."""
    if not source.gradient_samples or engine is REFERENCE:
        return 0
    fewest = source.width
    if source.shards:
        fewest -= source.shards.starts()[-2]
    return source.gradient_samples if source.gradient_samples < fewest else 0


def for_table(source: Source, backend: str, *others: Tensor | float | None) -> Route:
    data = source.data
    engine = _engine(backend, source, source.scale, *others)
    if type(data) is Called:
        return Route(engine, TABLE, holds_logits=False, by_rows=True)
    if samples := _samples(source, engine):
        return Route(engine, TABLE, holds_logits=False, samples=samples)
    return Route(engine, TABLE, not isinstance(data, Layer) or _is_small(data, source, engine))


def for_decision(source: Source, backend: str, *others: Tensor | float | None) -> Route:
    route, data = for_table(source, backend, *others), source.data
    if route.holds_logits and isinstance(data, Layer):
        streams = data.weight.numel() > _FEW_WEIGHTS and streams_weight(data)
        return route._replace(holds_logits=False) if streams else route
    return route


def with_watch(route: Route) -> Route:
    """For a loss whose logits are read a second time, to decide."""
    return route._replace(holds_logits=True) if route.engine is REFERENCE else route


def _needs_whole_rows(objective: Objective) -> str:
    """What does, whatever the target."""
    if not (type(objective.phi) is str or isinstance(objective.phi, FromLogProb)):
        return "a callable phi other than FromLogProb needs whole rows"
    if objective.anchor == CHOW and objective.smoothing and objective.weight is not None:
        return "an anchored head with both weight and label_smoothing needs whole rows"
    return ""


def _can_be_early(source: Source, objective: Objective) -> bool:
    """Whether gradients can be made for an upstream gradient of 1, and scaled in backward.

    In float16 they would underflow before they met the loss scale.
    """
    if not (torch.is_grad_enabled() and objective.reduction != "none"):
        return False
    device = source.like.device.type
    is_cast = (
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    )
    return not (is_cast or source.like.dtype == torch.float16 or objective.needs_grad)


def _on_rows(plan: Plan, route: Route, source: Source, objective: Objective) -> Route:
    """For a plan that takes whole rows, which a layer gives it a chunk at a time."""
    route = Route(route.engine, plan, route.holds_logits)
    if route.holds_logits or route.engine is REFERENCE:
        return route.on_chunk(source.like)
    return route._replace(
        by_rows=True, is_early=route.engine is DIRECT and _can_be_early(source, objective)
    )


def _in_pytorch(
    reason: str, route: Route, source: Source, objective: Objective, backend: str
) -> Route:
    if source.shards:
        raise TypeError(f"a DTensor is not possible here: {reason}")
    if backend == "fused" and isinstance(source.data, Tensor) and source.hidden is None:
        raise _refusal(reason)
    return _on_rows(WHOLE_ROWS, route, source, objective)


def _of_table(plan: Plan, route: Route, source: Source, objective: Objective) -> Route:
    """For a loss that the chunk loop cannot hold. Early by rows, it still takes three products."""
    if source.shards or route.samples:
        return route
    on_rows = _on_rows(plan, route, source, objective)
    return on_rows if route.holds_logits or route.by_rows or on_rows.is_early else route


def _table_for(source: Source, objective: Objective, backend: str, *others: Tensor | None) -> Route:
    if objective.moment == "logit_squares":  # no entry of that gradient is small
        source = source._replace(gradient_samples=0)
    return for_table(source, backend, objective.cost, objective.q, objective.weight, *others)


def for_deferral(source: Source, objective: Objective, backend: str, *others: Tensor) -> Route:
    route = _table_for(source, objective, backend, *others)
    if reason := _needs_whole_rows(objective):
        return _in_pytorch(reason, route, source, objective, backend)
    return _of_table(TABLE, route, source, objective)


def _fits_in_loop(source: Source, task: Task, engine: Engine) -> bool:
    """Whether the chunk loop can take Φ's derivative by autograd, which saves a fourth product.

    An operator cannot hold a function, the loop would miss the gradients of the function's own
    parameters, and float16 needs a bound on its slope.
    """
    like, phi = source.like, task.objective.phi
    if not (engine is DIRECT and torch.is_grad_enabled()):
        return False
    if not isinstance(phi, FromLogProb):
        return True
    probe = like.new_full((1,), -1, dtype=compute_dtype(like.dtype))
    return like.dtype != torch.float16 and not phi.fn(probe).requires_grad


def _for_soft(route: Route, source: Source, task: Task, has_kernel: bool, backend: str) -> Route:
    objective, shares = task.objective, task.target if task.shares is None else task.shares
    is_learnt = shares.requires_grad and torch.is_grad_enabled()
    if (
        route.engine is COMPILER
        and isinstance(source.data, Layer)
        and has_kernel
        and not (is_learnt or (route.samples and task.shares is not None))
        and _can_be_early(source, objective)
    ):
        return Route(COMPILER, SOFT, holds_logits=False, by_rows=True, is_early=True)
    if task.shares is not None:
        return _of_table(SOFT if has_kernel and not is_learnt else TABLE, route, source, objective)
    if has_kernel:
        return _on_rows(SOFT, route, source, objective)
    reason = "probability targets need whole rows here"
    return _in_pytorch(reason, route, source, objective, backend)


def for_loss(source: Source, task: Task, backend: str) -> Route:
    objective, target = task.objective, task.target
    route = _table_for(source, objective, backend, target, task.reject_logit, task.shares)
    if reason := _needs_whole_rows(objective):
        return _in_pytorch(reason, route, source, objective, backend)
    engine, holds_logits = route.engine, route.holds_logits
    may_fuse = not (engine is REFERENCE or source.shards or objective.needs_grad)
    is_built_in = may_fuse and type(objective.phi) is str
    has_kernel = is_built_in and (holds_logits or not obstacle_for(source.like))
    if task.shares is not None or target.is_floating_point():
        return _for_soft(route, source, task, has_kernel, backend)
    if route.by_rows:
        return _on_rows(FUSED if has_kernel else TABLE, route, source, objective)
    if route.samples or not (
        has_kernel or (may_fuse and not holds_logits and _fits_in_loop(source, task, engine))
    ):
        return route
    return Route(engine, FUSED, holds_logits)
