"""Registers `torch.ops.reject_ops` operators, for torch.compile and dispatch modes.

Eager calls skip the dispatcher, which would double the time of a small loss.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._core.torch_internals import is_transformed

# Inductor's cache is keyed on the forward graph and holds the backward formula. With this in every
# call, a cached formula cannot outlive the source that it was traced from.
REVISION = zlib.crc32(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
)

_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library = torch.library.Library("reject_ops", "FRAGMENT")

Operator = Callable[..., Any]


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and unpack_dual(value).tangent is not None


def kernel(
    name: str, schema: str, fake: Callable[..., object]
) -> Callable[[Callable[..., object]], Operator]:
    """An operator with no derivative. It is all that a compiled graph holds, so it is cheap."""

    def register(function: Callable[..., object]) -> Operator:
        def run(*args: object) -> object:
            if torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in args):
                raise RuntimeError(f"reject_ops::{name} has no derivative")
            if is_transformed() and any(map(_has_tangent, args)):
                raise RuntimeError(f"reject_ops::{name} does not support forward-mode derivatives")
            return function(*args)

        _library.define(name + schema, tags=_TAGS)
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"reject_ops::{name}", fake, lib=_library)
        return getattr(torch.ops.reject_ops, name).default

    return register


def differentiable(name: str, arguments: str) -> Callable[[Callable[..., Tensor]], Operator]:
    """Hides a function from Dynamo, whose tracing of a backward would lose second derivatives.

    AOTAutograd then traces through it, down to the kernel operators. Pass `revision=REVISION`.
    """

    def register(function: Callable[..., Tensor]) -> Operator:
        _library.define(f"{name}({arguments}, *, int revision=0) -> Tensor", tags=_TAGS)
        _library.impl(name, lambda *args, revision=0: function(*args), "CompositeImplicitAutograd")
        return getattr(torch.ops.reject_ops, name).default

    return register
