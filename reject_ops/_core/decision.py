"""A decision, and the rules that make one from a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import arguments
from .portable import portable, saved_as_tuple
from .table import EXP_SUM, EXTRA, SHIFT, TAIL

# What the reject entry is compared with; see Rule in csrc/cpu/backend.h.
LOGITS, ANCHORED, CHOW = range(3)


@saved_as_tuple
class Decision(NamedTuple):
    """One entry a row. A tie rejects, and so does a NaN margin."""

    label: Tensor  # the best class, even where the row is rejected
    rejected: Tensor
    margin: Tensor  # the reject logit minus the best class logit

    def shifted(self, offset: float | Tensor) -> "Decision":
        """The decisions with `offset`, one number or one for each row, added to the margin."""
        margin = arguments.from_numpy(self.margin)
        offset = arguments.row_numbers("offset", offset, tuple(margin.shape), margin)
        margin = margin.to(torch.promote_types(margin.dtype, torch.float32))
        return decide(arguments.from_numpy(self.label), margin + offset)


def decide(label: Tensor, margin: Tensor) -> Decision:
    return portable(Decision(label, ~(margin < 0), margin))


def moment_for(rule: int) -> str:
    return "argmax" if rule == ANCHORED else "argmax_alone"


def best_logit(table: Tensor) -> Tensor:
    """The shift passes over NaN, which the sum shows, and stops short of -inf."""
    total, shift = table[EXP_SUM], table[SHIFT]
    best = torch.where(shift > torch.finfo(shift.dtype).min, shift, -torch.inf)
    return torch.where(total.isnan(), total, best)


def from_table(table: Tensor, reject: float | Tensor | None, rule: int) -> Decision:
    """`reject` serves where the table has no tail. For Chow's rule it is 1 - cost."""
    entry = table[TAIL:].amax(0) if reject is None else reject
    if rule == ANCHORED:
        margin = entry + torch.where(table[EXP_SUM] > 0, table[EXP_SUM].log(), torch.nan)
    elif rule == LOGITS:
        margin = entry - best_logit(table)
    else:
        margin = torch.div(entry, best_logit(table)).log()
    return decide(table[EXTRA].long(), margin)
