"""A class layer that has to be called, and whether it may be called on a few rows at a time."""

import enum
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .._core import torch_internals as internals
from .._core.dtypes import compute_dtype, in_compute_type
from .._core.tracing import is_distributed

# Older compilers cannot hand a module to `needs_of`.
TRIES_WHEN_COMPILED = torch.__version__ >= "2.13"


def times(logits: Tensor, sign: Tensor) -> Tensor:
    """A class masked with -inf stays so, and stays out of the gradient of `sign`."""
    masked = logits == -torch.inf
    wide = in_compute_type(logits.masked_fill(masked, 0), logits)
    return torch.where(masked, logits.detach(), (wide * sign).to(logits.dtype))


def extremes_of(hidden: Tensor) -> Tensor:
    """Two rows that span the range of every feature."""
    return torch.stack([hidden.detach().amin(0), hidden.detach().amax(0)])


class Called(NamedTuple):
    """The logits are module(hidden), times any `sign`."""

    hidden: Tensor  # (N, D)
    module: nn.Module
    parameters: dict[str, Tensor]  # what stands for the module's trainable ones
    sign: Tensor | None
    extremes: Tensor | None  # of the whole batch, which go along with every part of it

    def logits(self) -> Tensor:
        hidden = self.hidden
        rows = hidden if self.extremes is None else torch.cat([hidden, self.extremes])
        if self.parameters and not torch.compiler.is_dynamo_compiling():
            logits = functional_call(self.module, self.parameters, rows)
        else:
            logits = self.module(rows)
        if self.extremes is not None:
            logits = logits[: hidden.shape[0]]
        return logits if self.sign is None else times(logits, self.sign)


class Needs(enum.Enum):
    """What a row's logits depend on, beside that row."""

    NOTHING = enum.auto()
    EXTREMES = enum.auto()  # the batch's range, as under dynamic quantisation
    BATCH = enum.auto()


def is_watched(module: nn.Module) -> bool:
    """Whether something expects one call on the whole batch: a hook, or the other ranks."""
    return any(
        internals.has_hooks(part) or "forward" in part.__dict__ for part in module.modules()
    ) or any(is_distributed(parameter) for parameter in module.parameters())


def _tried(module: nn.Module, rows: Tensor, classes: int) -> Tensor:
    """The logits, from one random state for every trial. Raises if the call leaves a trace."""
    most = classes + rows.shape[-1]  # a larger buffer is a weight
    before = {name: x for name, x in module.named_buffers() if x.numel() <= most}
    after = {name: x.clone() for name, x in before.items()}
    devices = [] if rows.is_cpu else [rows.device]
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=rows.device.type):
        logits = functional_call(module, after, rows)
    if not (
        logits.shape == (*rows.shape[:-1], classes)
        and (logits.device, compute_dtype(logits.dtype)) == (rows.device, compute_dtype(rows.dtype))
        and all(torch.equal(x, after[name]) for name, x in before.items())
    ):
        raise ValueError("this layer is more than a function of its rows")
    return logits.reshape(-1, classes)


def _by_trial(module: nn.Module, like: Tensor, rank: int, classes: int) -> Needs:
    """Watches one row of a small batch, shaped as the user's is, while the others change."""
    generator = torch.Generator().manual_seed(0)
    batch = 4 * torch.randn(8, like.shape[-1], generator=generator, device="cpu").to(like)
    alone = torch.zeros_like(batch)
    alone[5] = batch[5]
    shaped = batch.view(2, *[1] * (rank - 3), 4, -1) if rank > 2 else batch
    try:
        wanted = _tried(module, shaped, classes)[5]
        if torch.equal(_tried(module, alone, classes)[5], wanted):
            return Needs.NOTHING
        alone[-2:] = extremes_of(batch)
        if torch.equal(_tried(module, alone, classes)[5], wanted):
            return Needs.EXTREMES
    except Exception:  # the call on the whole batch will raise it, if it is the user's to see
        return Needs.BATCH
    return Needs.BATCH


_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[object, Needs]] = weakref.WeakKeyDictionary()


@internals.constant_when_compiled
def needs_of(
    module: nn.Module,
    features: int,
    classes: int,
    rank: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Needs:
    """For an input of `rank` dimensions. A module is tried once in each of its modes."""
    known = _verdicts.setdefault(module, {})
    key = (rank, classes, dtype, *((type(part), part.training) for part in module.modules()))
    if key not in known:
        like = torch.empty(0, features, dtype=dtype, device=device)
        known[key] = _by_trial(module, like, rank, classes)
    return known[key]
