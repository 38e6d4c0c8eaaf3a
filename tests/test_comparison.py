"""What the comparison in examples/compare rests on."""

import dataclasses
import importlib
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_near


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples" / "compare")
    names = ["methods", "problems", "tasks", "training"]
    return types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def blobs(compare, rows, steps):
    """Three classes that barely overlap."""
    labels = [torch.randint(3, (rows,)) for _ in range(3)]
    splits = [compare.tasks.Split(3 * F.one_hot(y) + torch.randn(rows, 3), y) for y in labels]
    return compare.tasks.Task(3, 8, steps, 100, 0.03, *splits)


def test_models_trained_together_equal_models_trained_alone(compare):
    task, rates = blobs(compare, 300, 20), [1e-3, 3e-2]

    def losses(u, rows, step):
        y = task.train.y[rows].expand(len(u), -1)
        return F.cross_entropy(u.transpose(1, 2), y, reduction="none")

    def alone(rate):
        torch.manual_seed(1)
        model = torch.nn.Sequential(task.body()[0], torch.nn.Linear(8, 3))
        compare.training.train(
            dataclasses.replace(task, learning_rate=rate),
            model,
            lambda rows, _: F.cross_entropy(model(task.train.x[rows]), task.train.y[rows]),
        )
        return model

    torch.manual_seed(1)
    for rate, model in zip(rates, compare.training.train_each(task, 3, rates, losses), strict=True):
        assert_near(model(task.test.x), alone(rate)(task.test.x).double())


def test_the_share_of_wrong_labels_is_found_from_noisy_labels(compare, monkeypatch):
    monkeypatch.setattr(compare.problems, "small_fashion", lambda _: blobs(compare, 20000, 100))
    problem = compare.problems.noisy(None, 0, share=0.3, corrects=True)
    classifiers = compare.methods.candidates(problem, 0, "ce", None)
    costs = compare.methods.corrected_costs(problem, classifiers)
    assert costs.test[0].item() == pytest.approx(0.3 + 0.2 * (1 - 0.3 * 3 / 2), abs=0.02)


def test_test_labels_and_hidden_test_costs_steer_nothing(compare, monkeypatch):
    monkeypatch.setattr(compare.problems, "small_fashion", lambda _: blobs(compare, 200, 5))
    monkeypatch.setattr(compare.methods, "RATES", [0.1, 3])
    problem, decisions = compare.problems.hidden_costs(None, 0), []
    monkeypatch.setattr(compare.tasks.Task, "test_risk", lambda _, made, __: decisions.append(made))
    unknown = problem._replace(
        task=dataclasses.replace(problem.task, test=problem.task.test._replace(y=None)),
        costs=problem.costs._replace(test=problem.costs.test * torch.nan),
    )
    assert len(list(compare.methods.scores(unknown, 0))) == len(decisions) > 0
    assert not any(decision.margin.isnan().any() for decision in decisions)
