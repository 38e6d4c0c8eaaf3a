"""Training one model, or one for each learning rate at once."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from tasks import Task
from torch import Tensor, nn

# (outputs (models, rows, width), places in the training set (rows,), step) -> (models, rows)
Loss = Callable[[Tensor, Tensor, int], Tensor]


class Model(NamedTuple):
    body: nn.Module
    output: nn.Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.output(self.body(x))


def train(task: Task, model: nn.Module, loss: Callable[[Tensor, int], Tensor]) -> None:
    """Adam with cosine decay. `loss` takes the places of a batch's rows, and the step."""
    optimizer = torch.optim.Adam(model.parameters(), task.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    size = len(task.train.y)
    passes = -(-task.steps * task.batch // size)
    order = torch.cat([torch.randperm(size) for _ in range(passes)])
    for step, rows in enumerate(order.split(task.batch)[: task.steps]):
        optimizer.zero_grad()
        loss(rows, step).backward()
        optimizer.step()
        schedule.step()
    model.requires_grad_(False)


def _new_model(task: Task, outputs: int) -> Model:
    body, width = task.body()
    return Model(body, nn.Linear(width, outputs))


def train_each(task: Task, outputs: int, rates: list[float], loss: Loss) -> list[Model]:
    """One model for each learning rate, from one start and on the same batches, as one product.

    A model's weights are start + rate × change. With its loss divided by its rate, Adam at a rate
    of 1 on the change is Adam at that rate on the weights.
    """
    starts = [p.detach() for p in nn.ModuleList(_new_model(task, outputs)).parameters()]
    starts = [p.t().contiguous() if p.dim() == 2 else p[None] for p in starts]
    changes = nn.ParameterList(torch.zeros(len(rates), *start.shape) for start in starts)
    scales = torch.tensor(rates)[:, None, None]

    def weights() -> list[Tensor]:
        return [a.addcmul(scales, b) for a, b in zip(starts, changes, strict=True)]

    def total(rows: Tensor, step: int) -> Tensor:
        x, now = task.train.x[rows].expand(len(rates), -1, -1), weights()
        for layer in range(0, len(now), 2):
            x = now[layer + 1].baddbmm(x.relu_() if layer else x, now[layer])
        return (loss(x, rows, step).mean(1) / scales.flatten()).sum()

    train(dataclasses.replace(task, learning_rate=1.0), changes, total)
    models = [_new_model(task, outputs) for _ in rates]
    for model, *trained in zip(models, *weights(), strict=True):
        parameters = nn.ModuleList(model).requires_grad_(False).parameters()
        for parameter, value in zip(parameters, trained, strict=True):
            parameter.copy_(value.t().reshape(parameter.shape))
    return models
