"""What stands between Python and a tensor's values: tracers, subclasses, devices and meshes."""

import sys
from typing import TypeVar

import torch
from torch import Tensor

from . import torch_internals as internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_T = TypeVar("_T")


def are_plain(*values: Tensor | float | None) -> bool:
    """Whether these tensors' memory holds their values, and nothing watches operator calls."""
    for value in values:
        if type(value) in PLAIN_TYPES:
            if value.is_neg() or value.is_meta:  # type: ignore[union-attr]
                return False
        elif value is not None and type(value) is not float:
            return False
    return not internals.dispatch_modes()


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor's values: nothing traces it or must wait for it."""
    return (
        not (torch.compiler.is_compiling() or internals.is_transformed() or internals.is_tracing())
        and are_plain(tensor)
        and tensor.is_cpu
    )


def varies_when_compiled(number: float) -> bool:
    """Whether the graph being traced takes this number as an input, and not as a constant."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow, but loaded by now

    return not has_static_value(number)


def is_distributed(value: object) -> bool:
    # Whoever made a DTensor has imported its module, which takes too long to do for everyone.
    return (
        type(value) is not Tensor
        and isinstance(value, Tensor)
        and "torch.distributed.tensor" in sys.modules
        and isinstance(value, torch.distributed.tensor.DTensor)
    )


def whole(value: _T) -> _T:
    """A small argument as a plain tensor, the same on every rank."""
    return value.full_tensor() if is_distributed(value) else value  # type: ignore[attr-defined]
