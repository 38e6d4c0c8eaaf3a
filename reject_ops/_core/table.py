"""The table, a few numbers for each row of logits: its layout, and how partial ones combine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# What the table's EXTRA holds. csrc/core/problem.h defines each, in this order.
MOMENTS = (
    "none",
    "exp_squared",
    "sum",
    "logit_squares",
    "exp_power",
    "runners_up",
    "argmax",
    "argmax_alone",
)
# Two reads of each row: its best class, then "runners_up" with that class as the label. LABEL holds
# the best logit, and the first field of the tail its class.
SUMMARY = "summary"
DECIDING = ("argmax", "argmax_alone", SUMMARY)  # which have no derivative

SHIFT, EXP_SUM, EXTRA, LABEL, TAIL = range(5)
MOST_INDEXED = 1 << 24  # classes whose index a float32 table holds exactly


class Columns(NamedTuple):
    """How to read rows of logits, and what to gather from them."""

    dim: int
    tail: int  # trailing columns that are not classes
    moment: str
    ignore_index: int
    first_class: int = 0  # of a shard or a tile
    scale: float | Tensor = 1.0  # one number, as `power` is
    softcap: float = 0.0  # 0 is none
    power: float | Tensor = 1.0  # of "exp_power"
    picked: Tensor | None = None  # (M, ...) classes, whose stored logits are the last M fields

    @property
    def fields(self) -> int:
        picked = 0 if self.picked is None else self.picked.shape[0]
        return TAIL + self.tail + (self.moment == SUMMARY) + picked


def row_shape(logits: Tensor, dim: int) -> tuple[int, ...]:
    shape = tuple(logits.shape)
    return shape[:dim] + shape[dim + 1 :]


def fields_of(table: Tensor) -> list[Tensor]:
    """A compiled graph saves the results of `unbind` as if each had memory of its own, and its
    backward then writes over them while the table is still to be read. Indexing is safe."""
    if torch.compiler.is_compiling() or type(table) is not Tensor:
        return [table[field] for field in range(table.shape[0])]
    return list(table.unbind())  # whose backward is faster


def derivative_table(upstream: Tensor, table: Tensor) -> Tensor:
    """What expand reads: the gradient of a table of statistics, under its shift."""
    return torch.cat([table[SHIFT : SHIFT + 1], upstream[SHIFT + 1 :]])


def merge(parts: Tensor, widths: Sequence[int], columns: Columns) -> Tensor:
    """One table from a stack of tables for consecutive ranges of `widths` classes.

    A part holds 0 for a label, a tail column or a picked class that lies in another.
    """
    moment = columns.moment
    if moment == SUMMARY:
        return _merge_summaries(parts, widths)
    shifts = parts[:, SHIFT].detach()
    shift, best = shifts.max(0, keepdim=True)
    gaps = shifts - shift
    factors, exp_sum, extra = gaps.exp(), parts[:, EXP_SUM], parts[:, EXTRA]
    if moment != "argmax_alone":
        exp_sum = exp_sum * factors
    if moment == "exp_squared":
        extra = extra * factors.square()
    elif moment == "exp_power":
        extra = extra * (gaps * columns.power).exp()
    elif moment == "sum":
        extra = torch.stack([extra[i] + gaps[i] * width for i, width in enumerate(widths) if width])
    elif moment == "runners_up":
        extra = torch.where(factors > 0, extra * factors + exp_sum * gaps, 0)
    elif moment in ("argmax", "argmax_alone"):
        extra = _class_of(best, extra, widths)
    sums = [exp_sum.sum(0), extra.sum(0), parts[:, LABEL].sum(0)]
    return torch.cat([shift, torch.stack(sums), parts[:, TAIL:].sum(0)])


def _class_of(part: Tensor, indices: Tensor, widths: Sequence[int]) -> Tensor:
    """The chosen part's index, counted from the first class of all."""
    starts = [sum(widths[:i]) for i in range(len(widths))]
    shifted = [index + start for index, start in zip(indices.unbind(), starts, strict=True)]
    return torch.stack(shifted).gather(0, part)


def _merge_summaries(parts: Tensor, widths: Sequence[int]) -> Tensor:
    """Each part's best class joins the runners-up as a part of its own, but for the best of all."""
    bests = torch.stack([parts[i, LABEL] - (0 if n else torch.inf) for i, n in enumerate(widths)])
    best, winner = bests.max(0, keepdim=True)
    losers = bests.scatter(0, winner, -torch.inf)
    shift, zero = losers.clamp(min=torch.finfo(best.dtype).min), torch.zeros_like(losers)
    singles = torch.stack([shift, (losers - shift).exp(), zero, zero], 1)
    rest = merge(torch.cat([parts[:, :TAIL], singles]), (), Columns(0, 0, "runners_up", -1))
    return torch.cat([rest[:LABEL], best, _class_of(winner, parts[:, TAIL], widths)])
