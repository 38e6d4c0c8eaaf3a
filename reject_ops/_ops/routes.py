"""Chooses how a call runs, once. docs/architecture.md has the table of routes."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import torch_internals as internals
from .._core.arguments import check_backend
from .._core.dtypes import compute_dtype
from .._core.layer import Layer
from .._core.objective import CHOW, FromLogProb
from .._core.tracing import are_plain
from .._kernels.chunks import streams_weight
from .._kernels.loading import obstacle_for
from .._kernels.native import Task
from .._kernels.products import is_widened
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
    TABLE = enum.auto()  # in PyTorch, on the table
    WHOLE_ROWS = enum.auto()  # in PyTorch, on the logits


DIRECT, OPERATORS, COMPILER, REFERENCE = Engine
FUSED, TABLE, WHOLE_ROWS = Plan


class Route(NamedTuple):
    engine: Engine
    plan: Plan
    holds_logits: bool  # of a layer too
    samples: int = 0  # of a sampled gradient; 0 is the exact one


def _engine(backend: str, data: Tensor | Layer, *others: Tensor | float | None) -> Engine:
    if backend != "auto":
        if backend == "reference":
            return REFERENCE
        check_backend(backend)
    tensors = data if isinstance(data, Layer) else (data,)
    if internals.is_transformed():
        reason = "torch.func transforms and forward-mode derivatives use the reference"
    elif internals.is_exporting() or internals.is_tracing():
        reason = "exported programs use the reference, so that they load without reject_ops"
    else:
        reason = "" if tensors[0].is_meta else obstacle_for(tensors[0], backend == "auto")
        if reason and backend == "auto" and isinstance(data, Layer):
            reason = ""  # the chunk loop then takes the reference a tile at a time
    if reason:
        if backend == "fused":
            raise RuntimeError(f"backend='fused' is not possible here: {reason}")
        return REFERENCE
    if torch.compiler.is_dynamo_compiling():
        return COMPILER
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
    engine = _engine(backend, data, source.scale, *others)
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


def _needs_whole_rows(task: Task) -> str:
    """What does, if anything."""
    objective = task.objective
    if task.target.is_floating_point():
        return "probability targets need whole rows"
    if not (type(objective.phi) is str or isinstance(objective.phi, FromLogProb)):
        return "a callable phi other than FromLogProb needs whole rows"
    if objective.anchor == CHOW and objective.smoothing and objective.weight is not None:
        return "an anchored head with both weight and label_smoothing needs whole rows"
    return ""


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


def for_loss(source: Source, task: Task, backend: str) -> Route:
    objective = task.objective
    if objective.moment == "logit_squares":  # no entry of that gradient is small
        source = source._replace(gradient_samples=0)
    engine, _, holds_logits, samples = for_table(
        source,
        backend,
        task.target,
        task.reject_logit,
        objective.cost,
        objective.q,
        objective.weight,
    )
    if reason := _needs_whole_rows(task):
        if source.shards:
            raise TypeError(f"a DTensor is not possible here: {reason}")
        if backend == "fused":
            raise RuntimeError(f"backend='fused' is not possible here: {reason}")
        return Route(REFERENCE if obstacle_for(source.like) else engine, WHOLE_ROWS, True)
    if engine is REFERENCE or source.shards or objective.needs_grad or samples:
        fused = False
    elif holds_logits:
        fused = type(objective.phi) is str
    else:
        has_kernel = type(objective.phi) is str and not obstacle_for(source.like)
        fused = has_kernel or _fits_in_loop(source, task, engine)
    return Route(engine, FUSED if fused else TABLE, holds_logits, samples)
