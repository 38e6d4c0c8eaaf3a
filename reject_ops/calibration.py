"""Two numbers that can be fitted by themselves on validation data: a temperature and an offset."""

from torch import Tensor

from ._core import arguments
from ._core.decision import Decision
from ._core.tracing import is_distributed
from ._fitting import goal as goals
from ._fitting import inputs
from ._fitting.temperature import best_temperature
from ._ops import sources
from .metrics import Outcomes


def fit_temperature(
    input: Tensor, target: Tensor, *, dim: int = 1, ignore_index: int = -100
) -> float:
    """The T at which softmax(input / T) is likeliest. `input` holds the K class logits alone.

    A row whose true class has a logit of -inf is impossible at every T, and is left out.
    """
    source = sources.from_logits(input := arguments.from_numpy(input), dim)
    if not is_distributed(input):
        inputs.check_class_logits(input.detach(), source.dim)
    target = inputs.class_indices(target, source.rows, source.like.device)
    inputs.Counted.of(target, None, source.width, ignore_index)
    return best_temperature(source, target, ignore_index)


def fit_offset(
    decision: Decision,
    target: Tensor,
    cost: float | Tensor | None = None,
    *,
    coverage: float | None = None,
    accepted_error: float | None = None,
    confidence_level: float | None = 0.95,
    groups: Tensor | None = None,
    ignore_index: int = -100,
) -> float:
    """The offset for `decision.shifted` that best meets one goal.

    Args:
        cost: Minimise the zero-one-c risk on these rows.
        coverage: Answer as few of these rows as possible, but at least this share.
        accepted_error: Answer as many rows as possible, with at most this share of answers wrong
            on new data. If these rows cannot support that, it warns and returns inf, which
            rejects everything. Nothing in `decision` may have been fitted on these rows.
        confidence_level: The chance that `accepted_error` holds. With None it holds on these rows,
            and about half the time on new ones.
        groups: For each row, the text, patient or other unit whose rows are not independent.
    """
    goal = goals.Goal.checked(
        None if cost is None else 0, coverage, accepted_error, confidence_level
    )
    if cost is None and coverage is None and accepted_error is None:
        raise ValueError("give exactly one of cost, coverage and accepted_error, got none")
    if groups is not None and goal.miss is None:
        raise ValueError("groups applies only to accepted_error with a confidence_level")
    rows = Outcomes.of(decision, target, ignore_index, 0.0 if cost is None else cost, groups)
    if not len(rows.target):
        raise ValueError("fit_offset needs at least one row whose target is not ignore_index")
    groups = None if rows.groups is None else rows.groups.cpu()
    sample = goals.Sample(rows.margin.cpu(), rows.wrong.cpu(), groups)
    if cost is None:
        return goals.offset(goal, sample, len(rows.target), stacklevel=2)
    return goals.least_risk(sample, rows.cost.cpu() if isinstance(rows.cost, Tensor) else rows.cost)
