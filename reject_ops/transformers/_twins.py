"""Shallow copies of modules. A call changes its own copy, so other threads never see the change."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from ._adapters import active
from ._deferred import Unsupported

_M = TypeVar("_M", bound=nn.Module)


def twin(module: _M) -> _M:
    """Shares the module's tensors and children. Setting an attribute leaves the module alone."""
    copy = object.__new__(type(module))
    for name, value in module.__dict__.items():
        copy.__dict__[name] = value.copy() if isinstance(value, dict) else value
    return copy


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "unshard")


def with_child(module: _M, path: str, replace: Callable[[nn.Module], nn.Module]) -> _M:
    """A twin in which the module at the dotted `path` is replaced."""
    name, _, rest = path.partition(".")
    child = active(getattr(module, name))
    if rest and (is_fsdp(child) or "forward" in child.__dict__):
        raise Unsupported(
            f"the output layer lies inside {name!r}, which is sharded or wrapped on its own. "
            "Leave that module to the model as a whole."
        )
    copy = twin(module)
    copy.add_module(name, with_child(child, rest, replace) if rest else replace(child))
    return copy
