"""Easing a loss in, which keeps MAE and large-K GCE from collapsing."""


def ramp(step: float, steps: float, start: float, end: float) -> float:
    """Moves linearly from `start` to `end` over `steps` steps, then stays.

    Ramp `cost` down from 1, where rejecting earns nothing, and `q` up from 0, which is CE.
    """
    if not (steps > 0 and step >= 0):
        raise ValueError(f"steps must be positive and step 0 or more, got {steps} and {step}")
    return float(end if step >= steps else start + (end - start) * step / steps)
