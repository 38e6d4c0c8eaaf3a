"""What is fitted on validation data, after training: a temperature and a margin offset."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._core import arguments
from ._core.decision import Decision
from ._core.dtypes import in_compute_type
from ._core.objective import UNANCHORED, LossOptions
from ._core.table import row_shape
from ._fitting.scores import check_class_logits
from ._ops import losses, sources
from .metrics import Outcomes, sums_by_margin

_MOST_LOG_TEMPERATURE = 5.0  # the likelihood of separable data rises for ever as it falls


def minimise(
    loss: Callable[[], Tensor],
    parameter: Tensor,
    steps: int,
    tolerance: float,
    loss_scale: float = 1,
) -> None:
    """Moves `parameter` to the minimum of a smooth loss, leaving every other gradient alone.

    `loss_scale` keeps a mean's gradients from underflowing in float16.
    """
    optimizer = torch.optim.LBFGS(
        [parameter], max_iter=steps, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        value = loss()
        if not value.isfinite():
            raise ValueError(
                f"the loss on the validation data is {value.item()}; it must be finite"
            )
        parameter.grad = torch.autograd.grad(value * loss_scale, parameter)[0] / loss_scale
        return value.detach()

    optimizer.step(closure)


def best_temperature(
    loss: Callable[[Tensor], Tensor], device: torch.device, loss_scale: float = 1
) -> float:
    """The T that minimises `loss(1 / T)`."""
    with torch.inference_mode(False):
        log = torch.zeros((), device=device, requires_grad=True)

        def temperature() -> Tensor:  # bounded smoothly, so that a long step can come back
            return (_MOST_LOG_TEMPERATURE * (log / _MOST_LOG_TEMPERATURE).tanh()).exp()

        minimise(
            lambda: loss(1 / temperature()), log, steps=30, tolerance=1e-6, loss_scale=loss_scale
        )
        return temperature().item()


def differentiable(tensor: Tensor) -> Tensor:
    """Validation data is often made under inference mode, whose tensors autograd refuses."""
    arguments.check_tensor("validation data", tensor)
    with torch.inference_mode(False):
        return tensor.clone() if tensor.is_inference() else tensor.detach()


def fit_temperature(
    input: Tensor, target: Tensor, *, dim: int = 1, ignore_index: int = -100
) -> float:
    """The T at which softmax(input / T) is likeliest. `input` holds the K class logits alone."""
    dim = arguments.class_dim(input, dim)
    check_class_logits(input, dim)
    input, target = differentiable(input), differentiable(target)
    rows = row_shape(input, dim)
    ignored = (arguments.class_indices(target, rows, input.device) == ignore_index).unsqueeze(dim)
    logits = differentiable(in_compute_type(input, input).masked_fill(ignored, 0))

    def cross_entropy(scale: Tensor) -> Tensor:
        source = sources.from_output(logits.movedim(dim, -1), logits, scale, None)
        never, options = logits.new_full(rows, -torch.inf), LossOptions(ignore_index=ignore_index)
        return losses.loss(losses.check_loss(source, target, 1.0, never, UNANCHORED, options))

    return best_temperature(cross_entropy, input.device)


def fit_offset(
    decision: Decision,
    target: Tensor,
    cost: float | Tensor | None = None,
    *,
    coverage: float | None = None,
    accepted_error: float | None = None,
    ignore_index: int = -100,
) -> float:
    """The offset for `decision.shifted` that best meets one goal on this data, exactly.

    Args:
        cost: Minimise the zero-one-c risk.
        coverage: Answer as few rows as possible, but at least this share.
        accepted_error: Answer as many rows as possible, with at most this share of answers wrong.
    """
    goals = {"cost": cost, "coverage": coverage, "accepted_error": accepted_error}
    given = [name for name, value in goals.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of cost, coverage and accepted_error, got {given}")
    rows = Outcomes.of(decision, target, ignore_index, 0.0 if cost is None else cost)
    if not len(rows.target):
        raise ValueError("fit_offset needs at least one row whose target is not ignore_index")

    # Entry i of each sum is for answering the first i groups. No offset answers +inf or NaN.
    cuts, answered, (errors, saved) = sums_by_margin(
        rows.margin, rows.wrong, torch.zeros_like(rows.margin, dtype=torch.float64) + rows.cost
    )
    groups = int((cuts < torch.inf).sum())
    answered, errors, saved = (
        torch.nn.functional.pad(sums[:groups], (1, 0)) for sums in (answered, errors, saved)
    )
    if coverage is not None:
        enough = answered / len(rows.target) >= arguments.fraction("coverage", coverage)
        if not enough.any():
            raise ValueError(
                f"coverage={coverage} is out of reach: too many margins are inf or NaN"
            )
        best = int(enough.nonzero()[0])
    elif accepted_error is not None:
        limit = arguments.fraction("accepted_error", accepted_error)
        best = int((errors / answered.clamp(min=1) <= limit).nonzero()[-1])
    else:
        best = int((errors - saved).argmin())

    # Margins below the threshold are answered. It lies midway in the gap, where floats allow.
    if best == 0:
        return -float(cuts[0]) if groups else 0.0
    above = torch.nextafter(cuts[best - 1], cuts.new_tensor(torch.inf))
    middle = cuts[best - 1] / 2 + cuts[best] / 2 if best < groups else above
    return -float(torch.maximum(middle, above))
