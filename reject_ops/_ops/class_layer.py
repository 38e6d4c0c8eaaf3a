"""A head's class layer as a source: by its weights where it is bare, and otherwise by a call."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core import arguments
from .._core import torch_internals as internals
from .._core.dtypes import FLOATS
from .._core.tracing import PLAIN_TYPES, are_plain, is_distributed
from . import called, sources
from .agreement import errors_shared
from .called import Needs
from .sources import Source


def like_layer(module: nn.Module) -> Tensor:
    """A tensor of the layer's device and dtype. A quantised layer may hold no float."""
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    device = tensors[0].device if tensors else None
    return next((x for x in tensors if x.dtype in FLOATS), torch.empty(0, device=device))


def _bare_weight(module: nn.Module) -> Tensor | None:
    """None for a layer with an adapter, hooks or a quantised weight, which must be called."""
    if (
        type(module).forward is not nn.Linear.forward
        or "forward" in module.__dict__
        or internals.has_hooks(module)
    ):
        return None
    weight: Tensor = module.weight  # type: ignore[assignment]
    is_plain = type(weight) in PLAIN_TYPES or is_distributed(weight) or internals.is_fake(weight)
    return weight if is_plain else None


def _is_ordinary(input: Tensor) -> bool:
    """Whether the call is eager or compiled, with nothing else that would see a layer's trial."""
    if internals.is_transformed() or internals.is_exporting() or internals.is_tracing():
        return False
    return called.TRIES_WHEN_COMPILED if torch.compiler.is_dynamo_compiling() else are_plain(input)


class ClassLayer(NamedTuple):
    module: nn.Module
    in_features: int
    num_classes: int
    logit_scale: float | Tensor
    softcap: float | None
    scratch_bytes: int | None
    gradient_samples: int | None = None  # a layer that must be called has the exact gradient
    backend: str = "auto"

    @contextlib.contextmanager
    def checks(self, input: Tensor) -> Iterator[None]:
        """For checks that come before `source`. It makes those on the input."""
        is_fsdp = hasattr(self.module, "unshard")  # whose ranks each have their own call
        with errors_shared(None if is_fsdp else next(self.module.parameters(), None)):
            arguments.check_floats("input", input)
            if input.shape[-1:] != (self.in_features,):
                raise ValueError(
                    f"input is shaped {tuple(input.shape)}, not (..., {self.in_features})"
                )
            sources.check_samples(self.gradient_samples)
            yield

    @contextlib.contextmanager
    def source(self, input: Tensor) -> Iterator[Source]:
        """For the remaining checks on a call, as `errors_shared` is."""
        with self.checks(input):
            weight = _bare_weight(self.module)
        if weight is not None:
            bias: Tensor | None = self.module.bias  # type: ignore[assignment]
            with errors_shared(weight):
                yield sources.from_layer(
                    input,
                    weight,
                    bias,
                    self.logit_scale,
                    self.softcap,
                    self.scratch_bytes,
                    gradient_samples=self.gradient_samples,
                )
            return
        source, why_held = self._by_rows(input)
        if source is not None:
            yield source
            return
        logits = self.module(input)
        with errors_shared(logits):
            if logits.shape[-1] != self.num_classes:
                raise ValueError(
                    f"the wrapped layer returned {logits.shape[-1]} of its {self.num_classes} "
                    "logits; a tensor-parallel one must return a DTensor (use_local_output=False)"
                )
            source = sources.from_output(logits, input, self.logit_scale, self.softcap)
            yield source._replace(why_held=why_held)

    def _by_rows(self, input: Tensor) -> tuple[Source | None, str]:
        """None where the layer gets one call, with the reason unless its logits are few anyway."""
        if called.is_watched(self.module):
            return None, "the class layer has hooks, a replaced forward or sharded parameters"
        if not _is_ordinary(input) or self.backend == "reference":
            return None, ""
        source = sources.from_module(
            self.module, input, self.num_classes, self.logit_scale, self.softcap, self.scratch_bytes
        )
        fits = source.like.shape[0] <= source.rows_at_once(in_pytorch=True)
        if fits and self.backend != "fused":
            return None, ""
        needs = called.needs_of(
            self.module, self.in_features, self.num_classes, input.dim(), input.dtype, input.device
        )
        if needs is Needs.BATCH:
            return None, "the class layer keeps state, or a row's logits depend on the other rows"
        if fits:
            return None, ""
        return sources.with_extremes(source) if needs is Needs.EXTREMES else source, ""
