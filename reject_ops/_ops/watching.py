"""A watch as an operator's last arguments.

A *watch* is a second reading of a layer's logits, with no label and no derivative, made in the pass
that makes the first. It lets a training step decide without another matrix product.
"""

from collections.abc import Sequence

from .._core.table import Columns
from .packing import Argument, Packed, pack_unpicked, unpack_columns

WATCH = "Tensor? watch_scale=None, Tensor? watch_power=None, str? watch=None"


def pack_watch(watch: Columns | None) -> Packed:
    return () if watch is None else pack_unpicked(watch)


def split_watch(schema: str, packed: Sequence[Argument]) -> tuple[Packed, Columns | None]:
    """The arguments that `schema` lists, and the watch after them, which a call may leave out."""
    count = schema.count(",") + 1
    watch = packed[count:]
    return tuple(packed[:count]), unpack_columns(*watch) if watch and watch[-1] else None


def fields_of(watch: Columns | None) -> int:
    return 0 if watch is None else watch.fields
