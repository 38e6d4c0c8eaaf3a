"""Named tuples that an exported program can return in a process without this package.

PyTorch saves a named tuple under its class's name, which only this package could look up. So under
export each is made as a subclass that PyTorch saves, and later loads, as a plain tuple.
"""

from typing import Any, TypeVar

from . import torch_internals as internals

_T = TypeVar("_T", bound=tuple[Any, ...])
_twins: dict[type, type] = {}


def saved_as_tuple(cls: type[_T]) -> type[_T]:
    # Without a callable `_asdict`, PyTorch no longer takes the class for a named tuple.
    twin = type(cls.__name__, (cls,), {"__slots__": (), "_asdict": None})
    internals.register_tuples(named=cls, plain=twin)
    _twins[cls] = twin
    return cls


def portable(value: _T) -> _T:
    return _twins[type(value)](*value) if internals.is_exporting() else value
