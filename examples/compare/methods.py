"""Ways to get a rejector, each tuned on one grid by one rule. Test labels only score the winner."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from problems import Costs, Problem
from torch import Tensor
from training import Model, train_each

from reject_ops import (
    Decision,
    RejectHead,
    chow,
    fit_offset,
    fit_temperature,
    predict,
    ramp,
    reject_loss,
    zero_one_c_risk,
)

RATES = [0.1, 0.3, 1, 3, 10]  # times the task's learning rate
PHIS = ["ce", "gce", "mae", "squared", "least_squares"]
CHOW, THRESHOLD, RECIPE, ONE_VS_ALL = "Chow", "Chow, calibrated", "recipe", "one-vs-all"


class Rows(NamedTuple):
    """Validation rows."""

    x: Tensor
    y: Tensor
    cost: Tensor
    expected_cost: Tensor  # what a decision may know of the cost

    def half(self, which: int) -> "Rows":
        return Rows._make(column[which::2] for column in self)


class Candidate(NamedTuple):
    rate: float
    first_cost: float | None  # of its ramp
    model: Model


class Score(NamedTuple):
    method: str
    rate: float
    first_cost: float | None  # of its ramp
    validation: float
    test: float


Rule = Callable[[Tensor, Tensor], Decision]  # of inputs and their expected costs
Fit = Callable[[Model, Rows], Rule]


def plain_chow(model: Model, rows: Rows) -> Rule:
    return lambda x, cost: chow(model(x).softmax(1), cost)


def heated_chow(model: Model, rows: Rows) -> Rule:
    temperature = fit_temperature(model(rows.x), rows.y)
    return lambda x, cost: chow((model(x) / temperature).softmax(1), cost)


def recipe(model: Model, rows: Rows) -> Rule:
    head = RejectHead.from_linear(model.output, 0.5)  # every call gives its own cost
    head.calibrate(model.body(rows.x), rows.y)
    return lambda x, cost: head(model.body(x), cost=cost)


def largest_logit(model: Model, rows: Rows) -> Rule:
    return lambda x, _: predict(model(x))


def one_positive_score(model: Model, rows: Rows) -> Rule:
    def rule(x: Tensor, _: Tensor) -> Decision:
        scores, labels = model(x).topk(2)
        margin = torch.maximum(-scores[:, 0], scores[:, 1])
        return Decision(labels[:, 0], margin >= 0, margin)

    return rule


def with_offset(fit: Fit) -> Fit:
    def fit_both(model: Model, rows: Rows) -> Rule:
        rule = fit(model, rows)
        offset = fit_offset(rule(rows.x, rows.expected_cost), rows.y, rows.cost)
        return lambda x, cost: rule(x, cost).shifted(offset)

    return fit_both


def one_vs_all_loss(scores: Tensor, y: Tensor, cost: Tensor) -> Tensor:
    """Charoenphakdee et al. (2021), with the sigmoid loss."""
    positive = scores.sigmoid()
    own = positive.gather(-1, y[..., None])[..., 0]
    return cost * (1 - own) + (1 - cost) * (positive.sum(-1) - own)


def _rates(problem: Problem) -> list[float]:
    return [problem.task.learning_rate * factor for factor in (RATES if problem.is_tuned else [1])]


def candidates(problem: Problem, seed: int, phi: str, cost: Tensor | None) -> list[Candidate]:
    """A model for each point of the grid. With no `cost` they are plain classifiers."""
    task, rates = problem.task, _rates(problem)

    def trained(first_cost: float | None) -> list[Model]:
        def loss(u: Tensor, rows: Tensor, step: int) -> Tensor:
            y = task.train.y[rows].expand(len(u), -1)
            eased = ramp(step, task.steps / 2, 0, 1) if first_cost else 1.0
            q = 0.7 * eased if phi == "gce" else None
            options = {"phi": phi, "q": q, "dim": -1, "reduction": "none"}
            if cost is None:
                never = torch.full(y.shape, -torch.inf)
                return reject_loss(u, y, 1.0, reject_logit=never, **options)
            now = cost[rows] + (1 - eased) * ((first_cost or 0) - cost[rows])
            if phi == ONE_VS_ALL:
                return one_vs_all_loss(u, y, now)
            return reject_loss(u, y, now, **options)

        torch.manual_seed(seed)
        return train_each(task, task.classes + (cost is not None and phi in PHIS), rates, loss)

    # At a cost of 1 a refusal earns nothing, and at 1 - 1/K as much as a blind guess.
    first_costs = [None, *sorted({1.0, round(1 - 1 / task.classes, 2)})]
    if cost is None:  # only q is left to ramp
        first_costs = [None, 1.0] if phi == "gce" else [None]
    return [
        Candidate(rate, first_cost, model)
        for first_cost in first_costs
        for rate, model in zip(rates, trained(first_cost), strict=True)
    ]


def regressed_costs(problem: Problem) -> Costs:
    """Each row's cost as a second network predicts it, tuned on its validation error."""
    task, costs = problem.task, problem.costs

    def loss(u: Tensor, rows: Tensor, step: int) -> Tensor:
        target = costs.train[rows].expand(len(u), -1)
        return F.binary_cross_entropy_with_logits(u[..., 0], target, reduction="none")

    def error(model: Model) -> float:
        return F.mse_loss(model(task.validation.x)[:, 0].sigmoid(), costs.validation).item()

    best = min(train_each(task, 1, _rates(problem), loss), key=error)
    return Costs._make(best(x)[:, 0].sigmoid() for x, _ in (task.train, task.validation, task.test))


def corrected_costs(problem: Problem, classifiers: list[Candidate]) -> Costs:
    """The costs at which Chow's rule on the noisy labels is the best rule on clean ones.

    The share of wrong labels is taken to be a CE model's error on its surest fifth of the rows.
    """
    (x, y), classes = problem.task.validation, problem.task.classes
    logits = min((c.model(x) for c in classifiers), key=lambda u: F.cross_entropy(u, y).item())
    confidence, label = logits.softmax(1).max(1)
    noise = (label != y)[confidence.topk(len(y) // 5).indices].float().mean()
    return Costs._make(noise + c * (1 - noise * classes / (classes - 1)) for c in problem.costs)


def scores(problem: Problem, seed: int) -> Iterator[Score]:
    """Each method's candidate with the least validation risk."""
    task, classifiers = problem.task, candidates(problem, seed, "ce", None)
    costs = corrected_costs(problem, classifiers) if problem.corrects_noise else problem.costs
    expected = regressed_costs(problem) if problem.hides_costs else costs

    def best(method: str, among: list[Candidate], fit: Fit, known: Costs = expected) -> Score:
        rows = Rows(*task.validation, costs.validation, known.validation)

        def risk(model: Model, half: int) -> float:
            """On one half of the rows, with anything fitted on the other."""
            rule, unseen = fit(model, rows.half(1 - half)), rows.half(half)
            decision = rule(unseen.x, unseen.expected_cost)
            return zero_one_c_risk(decision, unseen.y, unseen.cost).item()

        risks = [(risk(c.model, 0) + risk(c.model, 1)) / 2 for c in among]
        chosen = among[risks.index(min(risks))]
        test = task.test_risk(fit(chosen.model, rows)(task.test.x, known.test), problem.costs.test)
        return Score(method, chosen.rate, chosen.first_cost, min(risks), test)

    yield best(CHOW, classifiers, plain_chow)
    yield best(THRESHOLD, classifiers, with_offset(heated_chow))
    yield best(RECIPE, classifiers, recipe)
    if not problem.is_tuned:
        return
    if problem.hides_costs:
        mean = Costs._make(costs.train.mean().expand_as(cost) for cost in costs)
        yield best(f"{THRESHOLD}, mean cost", classifiers, with_offset(heated_chow), mean)
    yield best(f"{RECIPE} on gce", candidates(problem, seed, "gce", None), recipe)
    for phi in [*PHIS, ONE_VS_ALL]:
        trained = candidates(problem, seed, phi, costs.train)
        fit = one_positive_score if phi == ONE_VS_ALL else largest_logit
        yield best(phi, trained, fit)
        yield best(f"{phi} + offset", trained, with_offset(fit))
