"""The most rows that can be answered while the error on new data stays within a limit.

Thresholds are tested from strict to lenient (Learn then Test, Angelopoulos et al., 2021). The
chance of a false pass that we may spend is dealt out among them, and one that passes hands its
share on to the next (Wiens's fallback procedure, 2003). So a few unlucky errors among the surest
rows cost only the shares dealt so far, where they would end a single sequence.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .evidence import Evidence, Floats, Integers

# Shares go to thresholds that answer _FIRST of the rows, then _RATIO times fewer, and so on.
_FIRST, _RATIO = 0.55, 2.5
_MOST_STEPS = 500


class Verdict(NamedTuple):
    cuts: int  # how many are answered
    growth: float = 1.0  # if none: about how many times the data would do; inf if none seems to


def answers_needed(errors: Floats | float, limit: float, miss: Floats | float) -> Floats:
    """The fewest independent answers that prove the limit, if so many of them are wrong."""
    from scipy import special  # slow to import

    return np.ceil(special.bdtrin(errors, miss, limit))


def _plan(answered: Integers, limit: float, miss: float) -> tuple[Integers, Floats]:
    """The cuts to test and their shares of `miss`. It sees nothing of which rows are wrong.

    Each test comes just where one more error becomes affordable, which is where it passes most.
    """
    from scipy import special

    rows = int(answered[-1])
    room = max(rows * _FIRST / float(answers_needed(0, limit, miss)), 1)
    turns = np.arange(1 + int(math.log(room, _RATIO)))
    shares = miss / (turns + 1) / (1 / (turns + 1)).sum()
    affordable = np.nan_to_num(special.bdtrik(shares, rows * _FIRST / _RATIO**turns, limit))
    starts = answers_needed(affordable.round(), limit, shares)
    errors = np.unique((np.linspace(0, math.sqrt(rows * limit), _MOST_STEPS) ** 2).round())
    counts = np.concatenate([starts, answers_needed(errors, limit, miss / 2), [rows]])
    cuts, places = np.unique(answered.searchsorted(np.fmin(counts, rows)), return_inverse=True)
    return cuts, np.bincount(places[: len(starts)], shares, len(cuts)).astype(np.float64)


def _growth(evidence: Evidence, limit: float, miss: float) -> float:
    """By Chernoff's bound, at the threshold that is nearest to passing."""
    from scipy import special

    count = evidence.errors + evidence.rights
    rate = np.maximum(evidence.errors - 1, 0) / np.maximum(count - 1, 1e-9)
    gain = (count - 1) * (special.rel_entr(rate, limit) + special.rel_entr(1 - rate, 1 - limit))
    best = gain[rate < limit].max(initial=0)
    return max(-math.log(miss) / best, 1.5) if best > 0 else math.inf


def most_answered(
    wrong: NDArray[np.bool_], groups: Integers | None, answered: Integers, limit: float, miss: float
) -> Verdict:
    """`wrong` and `groups` are ranked, and `answered` counts the rows up to each cut.

    With a chance of at most `miss`, the true error at the chosen cut is above `limit`.
    """
    if limit == 1:
        return Verdict(len(answered))
    if limit == 0 or not len(answered):
        return Verdict(0, math.inf)
    cuts, shares = _plan(answered, limit, miss)
    evidence = Evidence.of(wrong, groups, answered[cuts])
    best, level = 0, 0.0
    for cut, share, p_value in zip(cuts, shares, evidence.p_values(limit), strict=True):
        level += share
        if level and p_value <= level:
            best = int(cut) + 1
        else:
            level = 0.0
    return Verdict(best) if best else Verdict(0, _growth(evidence, limit, miss / 2))
