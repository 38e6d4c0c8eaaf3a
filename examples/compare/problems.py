"""The problems that every method meets: a task, its labels and its costs."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from tasks import Split, Task, fashion, gaussians, small_fashion
from torch import Tensor

COST = 0.2
GAUSSIAN_SIZES = [10_000, 30_000, 100_000]


class Costs(NamedTuple):
    """What rejecting each row costs."""

    train: Tensor
    validation: Tensor
    test: Tensor


class Problem(NamedTuple):
    task: Task
    costs: Costs
    hides_costs: bool = False  # a row's cost is not known until after its decision
    corrects_noise: bool = False  # the methods may raise the cost to allow for wrong labels
    is_tuned: bool = True  # otherwise one CE model is trained, at the task's learning rate


def _splits(task: Task) -> list[Split]:
    return [task.train, task.validation, task.test]


def _at_one_cost(task: Task, cost: float = COST) -> Problem:
    return Problem(task, Costs._make(torch.full(s.y.shape, cost) for s in _splits(task)))


def clean(folder: Path, seed: int) -> Problem:
    return _at_one_cost(small_fashion(folder))


def noisy(folder: Path, seed: int, share: float, corrects: bool) -> Problem:
    """A share of the training and validation labels become another class, chosen uniformly."""
    task = small_fashion(folder)

    def spoiled(split: Split) -> Split:
        other = (split.y + torch.randint_like(split.y, 1, task.classes)) % task.classes
        return Split(split.x, torch.where(torch.rand(len(other)) < share, other, split.y))

    task = dataclasses.replace(task, train=spoiled(task.train), validation=spoiled(task.validation))
    return _at_one_cost(task)._replace(corrects_noise=corrects)


def known_costs(folder: Path, seed: int) -> Problem:
    """Each row comes with its own cost, whose log odds are one more input of the model."""
    task = small_fashion(folder)
    draws = [torch.randn(len(split.y)) for split in _splits(task)]
    train, validation, test = (
        Split(torch.cat([split.x, draw[:, None]], 1), split.y)
        for split, draw in zip(_splits(task), draws, strict=True)
    )
    task = dataclasses.replace(task, train=train, validation=validation, test=test)
    return Problem(task, Costs._make((draw - 1.6).sigmoid() for draw in draws))


def hidden_costs(folder: Path, seed: int) -> Problem:
    """The cost's log odds depend on the true class, on the image and on chance."""
    task = small_fashion(folder)

    def cost(split: Split) -> Tensor:
        image = split.x[:, -1].abs() / task.train.x[:, -1].std()  # the first principal component
        return (split.y % 3 + image + torch.randn(len(image)) / 2 - 3.2).sigmoid()

    return Problem(task, Costs._make(map(cost, _splits(task))), hides_costs=True)


def expert(folder: Path, seed: int) -> Problem:
    """Rejecting costs 1 where an expert errs: on 5% of classes 0 to 4, and 40% of the rest."""
    task = small_fashion(folder)
    errors = (torch.where(split.y < 5, 0.05, 0.4).bernoulli() for split in _splits(task))
    return Problem(task, Costs._make(errors), hides_costs=True)


def many_classes(folder: Path, seed: int, size: int) -> Problem:
    task = gaussians(size, seed, 1000)
    return _at_one_cost(dataclasses.replace(task, batch=250, learning_rate=3e-2))


def full_size(folder: Path, seed: int, cost: float) -> Problem:
    return _at_one_cost(fashion(folder, 40), cost)._replace(is_tuned=False)


PROBLEMS: dict[str, Callable[[Path, int], Problem]] = {
    "clean": clean,
    **{
        f"noise-{share}{'-corrected' * corrects}": functools.partial(
            noisy, share=share, corrects=corrects
        )
        for corrects in (False, True)
        for share in (0.1, 0.4)
    },
    "known-costs": known_costs,
    "hidden-costs": hidden_costs,
    "expert": expert,
    **{f"gaussians-{size}": functools.partial(many_classes, size=size) for size in GAUSSIAN_SIZES},
    **{f"full-size-{cost}": functools.partial(full_size, cost=cost) for cost in (0.05, COST)},
}
