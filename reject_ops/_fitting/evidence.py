"""What counted errors say of the true error rate: binomial tails, widened for dependent rows."""

import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


def _earlier_in_group(values: Floats, order: Integers, starts: Integers) -> Floats:
    """For each row, the sum over its group's earlier rows."""
    before = values[order].cumsum() - values[order]
    result = np.empty_like(before)
    result[order] = before - before[starts]
    return result


class Evidence(NamedTuple):
    """Beta(errors, rights) bounds the error rate from above, as in Clopper and Pearson's interval.

    For independent rows, `errors` is one more than was counted and `rights` is as counted.
    """

    errors: Floats
    rights: Floats

    @staticmethod
    def counted(errors: Floats | Integers, answers: Integers) -> "Evidence":
        return Evidence(
            np.asarray(errors + 1, np.float64), np.asarray(answers - errors, np.float64)
        )

    @staticmethod
    def of(wrong: NDArray[np.bool_], groups: Integers | None, counts: Integers) -> "Evidence":
        """For the first `counts` rows. Each count is 1 or more."""
        flags, last = wrong.astype(np.float64), counts - 1
        errors = flags.cumsum()[last]
        if groups is None:
            return Evidence.counted(errors, counts)

        # Sums over groups of answers², answers × errors and errors², as each row adds to them.
        order = groups.argsort(kind="stable")
        starts = groups[order].searchsorted(groups[order])
        a, e = (_earlier_in_group(x, order, starts) for x in (np.ones_like(flags), flags))
        aa, ae, ee = (
            step.cumsum()[last] for step in (2 * a + 1, e + flags * (a + 1), flags * (2 * e + 1))
        )
        # The one error more becomes a whole wrong group, of the size that a random answer is in.
        # Without it, a kind of group that is rare and bad would pass whenever none was drawn.
        size = aa / counts
        rate = (errors + size) / (counts + size)
        # The spread of the groups' errors - rate × answers, over what independent rows would give,
        # is how many rows are worth one independent row.
        spread = ee - 2 * rate * ae + rate**2 * aa + (size * (1 - rate)) ** 2
        worth = np.maximum(spread / np.maximum((errors + size) * (1 - rate), 1e-9), 1)
        return Evidence((errors + size) / worth, (counts - errors) / worth)

    def p_values(self, limit: float) -> Floats:
        """The chance of so few errors if the true rate were `limit`."""
        from scipy import special  # slow to import

        return np.where(self.rights > 0, special.betaincc(self.errors, self.rights, limit), 1.0)

    def upper_bound(self, miss: float) -> Floats:
        """The true rate is higher with a chance of at most `miss`."""
        from scipy import special

        return np.where(self.rights > 0, special.betainccinv(self.errors, self.rights, miss), 1.0)


def miss_of(confidence_level: float) -> float:
    """The chance that a statement made at this level is false."""
    if not isinstance(confidence_level, numbers.Real) or not 0 < float(confidence_level) < 1:
        raise ValueError(f"confidence_level must be above 0 and below 1, got {confidence_level!r}")
    return 1 - float(confidence_level)


def _two_sided(of_errors: Evidence, of_rights: Evidence, confidence_level: float) -> Floats:
    miss = miss_of(confidence_level) / 2
    return np.stack([1 - of_rights.upper_bound(miss), of_errors.upper_bound(miss)], -1)


def intervals(errors: Integers, answers: Integers, confidence_level: float) -> Floats:
    """For the error rate of each set of independent answers."""
    sides = Evidence.counted(errors, answers), Evidence.counted(answers - errors, answers)
    return _two_sided(*sides, confidence_level)


def interval(
    wrong: NDArray[np.bool_], groups: Integers | None, confidence_level: float
) -> tuple[float, float]:
    """For the error rate of these answers."""
    every = np.array([len(wrong)])
    if len(wrong):
        sides = Evidence.of(wrong, groups, every), Evidence.of(~wrong, groups, every)
        low, high = _two_sided(*sides, confidence_level)[0]
    else:
        low, high = intervals(every, every, confidence_level)[0]
    return float(low), float(high)
