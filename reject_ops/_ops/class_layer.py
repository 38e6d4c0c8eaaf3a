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
from .._core.tracing import PLAIN_TYPES, is_distributed
from . import sources
from .agreement import errors_shared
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


class ClassLayer(NamedTuple):
    module: nn.Module
    in_features: int
    num_classes: int
    logit_scale: float | Tensor
    softcap: float | None
    scratch_bytes: int | None
    gradient_samples: int | None = None  # a layer that must be called has the exact gradient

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
        logits = self.module(input)
        with errors_shared(logits):
            if logits.shape[-1] != self.num_classes:
                raise ValueError(
                    f"the wrapped layer returned {logits.shape[-1]} of its {self.num_classes} "
                    "logits; a tensor-parallel one must return a DTensor (use_local_output=False)"
                )
            yield sources.from_output(logits, input, self.logit_scale, self.softcap)
