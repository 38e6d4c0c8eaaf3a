"""Ways to get a rejector: each Φ, the baselines of Cao et al., and rules fitted after training."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from tasks import Task
from torch import Tensor, nn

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

Rule = Callable[[Tensor], Decision]  # of hidden states

RECIPE = "RejectHead, calibrated"
ONE_VS_ALL = "cost-sensitive one-vs-all"
# The Φ, and whether cost and q are ramped in over the first half of training.
LOSSES = {
    "ce (learning to defer)": ("ce", False),
    "gce": ("gce", False),
    "gce, ramped": ("gce", True),
    "mae": ("mae", False),
    "mae, ramped": ("mae", True),
    "squared": ("squared", False),
    "least_squares": ("least_squares", False),
}


class Score(NamedTuple):
    method: str
    cost: float
    validation: float
    test: float


def train(task: Task, model: nn.Module, loss: Callable[[Tensor, Tensor, int], Tensor]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), task.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    x, y = task.train
    passes = -(-task.steps * task.batch // len(y))
    order = torch.cat([torch.randperm(len(y)) for _ in range(passes)])
    for step, rows in enumerate(order.split(task.batch)[: task.steps]):
        optimizer.zero_grad()
        loss(x[rows], y[rows], step).backward()
        optimizer.step()
        schedule.step()
    model.requires_grad_(False)


def scores(
    task: Task,
    body: nn.Module,
    method: str,
    costs: list[float],
    fit: Callable[[Tensor, Tensor], Callable[[float], Rule]],
) -> Iterator[Score]:
    """`fit` sees validation data. Its validation risk is on the half that it did not see."""
    hidden, y = body(task.validation[0]), task.validation[1]
    halves = [slice(0, None, 2), slice(1, None, 2)]
    validation = dict.fromkeys(costs, 0.0)
    for seen, unseen in (halves, halves[::-1]):
        rule_at = fit(hidden[seen], y[seen])
        for cost in costs:
            validation[cost] += (
                zero_one_c_risk(rule_at(cost)(hidden[unseen]), y[unseen], cost).item() / 2
            )
    rule_at, test = fit(hidden, y), body(task.test[0])
    for cost in costs:
        yield Score(method, cost, validation[cost], task.test_risk(rule_at(cost)(test), cost))


def after_cross_entropy(task: Task, costs: list[float]) -> list[Score]:
    """One model serves every cost. The default head trains its classes exactly as plain CE does."""
    body, width = task.body()
    head = RejectHead(width, task.classes, costs[0])
    train(task, nn.ModuleList([body, head]), lambda x, y, _: head(body(x), y))

    def plain(hidden: Tensor, y: Tensor) -> Callable[[float], Rule]:
        return lambda cost: lambda h: chow(head.linear(h).softmax(1), cost)

    def default(hidden: Tensor, y: Tensor) -> Callable[[float], Rule]:
        return lambda cost: lambda h: head(h, cost=cost)

    def calibrated(hidden: Tensor, y: Tensor) -> Callable[[float], Rule]:
        temperature = fit_temperature(head.linear(hidden), y)

        def rule_at(cost: float) -> Rule:
            def rule(h: Tensor) -> Decision:
                return chow((head.linear(h) / temperature).softmax(1), cost)

            offset = fit_offset(rule(hidden), y, cost)
            return lambda h: rule(h).shifted(offset)

        return rule_at

    def recipe(hidden: Tensor, y: Tensor) -> Callable[[float], Rule]:
        head.calibrate(hidden, y)
        return default(hidden, y)

    fits = {
        "Chow": plain,
        "RejectHead, default": default,
        "Chow, calibrated": calibrated,
        RECIPE: recipe,
    }
    return [score for name, fit in fits.items() for score in scores(task, body, name, costs, fit)]


def one_vs_all_loss(g: Tensor, y: Tensor, cost: float) -> Tensor:
    """Charoenphakdee et al. (2021), with the sigmoid loss."""
    positive = g.sigmoid()
    own = positive.gather(1, y[:, None])[:, 0]
    return (cost * (1 - own) + (1 - cost) * (positive.sum(1) - own)).mean()


def one_vs_all_decision(g: Tensor) -> Decision:
    """Answers when exactly one score is positive."""
    (best, second), label = g.topk(2).values.unbind(1), g.argmax(1)
    return Decision(label, (g > 0).sum(1) != 1, torch.maximum(-best, second))


def end_to_end(task: Task, method: str, cost: float) -> list[Score]:
    body, width = task.body()
    output = nn.Linear(width, task.classes + (method != ONE_VS_ALL))
    decide = one_vs_all_decision if method == ONE_VS_ALL else predict

    def loss(x: Tensor, y: Tensor, step: int) -> Tensor:
        if method == ONE_VS_ALL:
            return one_vs_all_loss(output(body(x)), y, cost)
        phi, ramped = LOSSES[method]
        now = step if ramped else task.steps
        q = ramp(now, task.steps / 2, 0.0, 0.7) if phi == "gce" else None
        return reject_loss(output(body(x)), y, ramp(now, task.steps / 2, 1.0, cost), phi=phi, q=q)

    def bare(hidden: Tensor, y: Tensor) -> Callable[[float], Rule]:
        return lambda _: lambda h: decide(output(h))

    def shifted(hidden: Tensor, y: Tensor) -> Callable[[float], Rule]:
        offset = fit_offset(decide(output(hidden)), y, cost)
        return lambda _: lambda h: decide(output(h)).shifted(offset)

    train(task, nn.ModuleList([body, output]), loss)
    return [
        *scores(task, body, method, [cost], bare),
        *scores(task, body, f"{method} + offset", [cost], shifted),
    ]
