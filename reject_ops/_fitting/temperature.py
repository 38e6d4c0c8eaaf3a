"""The temperature of greatest likelihood, found from the likelihood's values alone."""

import functools
import math

import torch
from torch import Tensor

from .._ops import deciding, losses
from .._ops.sources import Source
from .progress import progress

_USUAL_GAPS = (0.05, 50.0)  # between the two best logits of a model that needs no rescaling
_MASKED = 1e6  # a row's loss above this says that its class was masked, at every temperature
_PRIOR = 0.005  # times (log T)²: separable data would otherwise lower T for ever
_ORIGIN = 100.0  # Brent's tolerance is relative, so it searches log T + _ORIGIN


def _start(source: Source, backend: str) -> float:
    gaps = deciding.summarise(deciding.check_summary(source, backend)).gap
    gap = float(gaps[(gaps > 0) & (gaps < _MASKED**2)].median())
    return gap if gap < _USUAL_GAPS[0] or gap > _USUAL_GAPS[1] else 1.0


def best_temperature(
    source: Source,
    target: Tensor,
    ignore_index: int = -100,
    backend: str = "auto",
    least_gain: float = 0.0,
) -> float:
    """It stays 1 unless that lowers the log-likelihood by `least_gain` or more."""
    from scipy import optimize  # slow to import

    def row_losses(temperature: float) -> Tensor:
        heated = source.heated(temperature)
        call = losses.check_statistics(heated, target, 0, None, ignore_index, backend)
        return -losses.statistics(call).log_probs()[0].cpu().double()

    with torch.no_grad(), progress("fitting the temperature") as bar:
        start = _start(source, backend)
        first = row_losses(start)
        if first.isnan().any():
            raise ValueError(
                "the loss on the validation data is nan; its logits must be finite. Mend the rows "
                "that hold NaN or +inf, or set their targets to ignore_index."
            )
        possible = first < _MASKED

        @functools.cache
        def loss(x: float) -> float:
            bar.update()
            step = x - _ORIGIN
            values = row_losses(start * math.exp(step)) if step else first
            return float(values[possible].sum()) + _PRIOR * step**2

        here = _ORIGIN
        step = 0.25 if loss(here + 0.25) < loss(here) else -0.25
        behind = here - step
        if step > 0:
            behind, here, step = here, here + step, 2 * step
        while loss(here + step) < loss(here):
            behind, here, step = here, here + step, 2 * step
        if loss(behind) > loss(here) < loss(here + step):
            bracket = behind, here, here + step
            here = optimize.brent(loss, brack=bracket, tol=1e-3 / _ORIGIN)
        if start == 1 and loss(_ORIGIN) - loss(here) < least_gain:
            return 1.0
        return start * math.exp(here - _ORIGIN)
