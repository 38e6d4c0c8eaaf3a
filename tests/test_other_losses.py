"""The code of docs/other-losses.md, against each loss's formula in float64."""

import types

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_near
from test_docs import SNIPPETS
from test_theory import minimise

import reject_ops as ro

ROWS, CLASSES = 24, 7
LABELS = torch.arange(ROWS) % CLASSES
RIGHT = torch.arange(ROWS) % 3 > 0


@pytest.fixture(scope="module")
def page():
    names = {}
    exec(SNIPPETS["other-losses.md"], names)
    return types.SimpleNamespace(**names)


def at_label(values):
    return values[range(ROWS), LABELS]


def expert_chance(u):
    exps = u.exp()
    return exps[:, -1] / (exps[:, -1] + exps[:, :-1].sort(1).values[:, :-1].sum(1))


def formula(name, u):
    p, s = u.softmax(1), u[:, :-1].softmax(1)
    if name == "gamblers":
        return -(at_label(p) + p[:, -1] / 2.2).log()
    if name == "self_adaptive":  # at an example's second visit, with momentum 0.8
        average = F.one_hot(LABELS).double()
        for _ in range(2):
            average = 0.8 * average + 0.2 * s.detach()
        return -at_label(average) * at_label(p).log() - (1 - at_label(average)) * p[:, -1].log()
    if name == "realizable":
        return -0.3 * (at_label(p) + RIGHT * p[:, -1]).log() - 0.7 * at_label(s).log()
    if name == "one_vs_all":
        is_positive = torch.cat([F.one_hot(LABELS).bool(), RIGHT[:, None]], 1)
        return torch.where(is_positive, -u, u).exp().log1p().sum(1)
    return -at_label(s).log() - torch.where(RIGHT, expert_chance(u), 1 - expert_chance(u)).log()


def written(page, name, statistics, defer, best):
    row = statistics(LABELS)
    if name == "gamblers":
        return page.gamblers_loss(row, 2.2)
    if name == "self_adaptive":
        history, index = torch.ones(99, dtype=row.shift.dtype), torch.randperm(99)[:ROWS]
        page.self_adaptive_loss(row, history, index, 0.8)
        return page.self_adaptive_loss(row, history, index, 0.8)
    if name == "realizable":
        return page.realizable_loss(row, RIGHT, 0.3)
    if name == "one_vs_all":
        return defer(LABELS, RIGHT, phi=page.one_vs_all, reduction="none")
    return page.asymmetric_loss(row, statistics(best), RIGHT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("through_layer", [False, True])
@pytest.mark.parametrize("scale", [0.3, 1.5])
@pytest.mark.parametrize(
    "name", ["gamblers", "self_adaptive", "realizable", "one_vs_all", "asymmetric"]
)
def test_values_and_gradients(page, name, scale, through_layer, dtype):
    x, w, b = leaves = [
        (torch.randn(shape, dtype=dtype) * scale).requires_grad_()
        for shape in [(ROWS, 5), (CLASSES + 1, 5), (CLASSES + 1,)]
    ]
    u = F.linear(x, w, b)

    def either(on_logits, on_layer, **fixed):
        if through_layer:
            return lambda *args, **more: on_layer(x, w, *args, linear_bias=b, **fixed, **more)
        return lambda *args, **more: on_logits(u, *args, **fixed, **more)

    statistics = either(ro.row_statistics, ro.linear_row_statistics, tail=1)
    defer = either(ro.defer_loss, ro.linear_defer_loss)
    got = written(page, name, statistics, defer, either(ro.predict, ro.linear_predict)().label)
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    want, upstream = formula(name, F.linear(*exact)), torch.randn(ROWS, dtype=dtype)
    assert_near(got, want)
    gradients = torch.autograd.grad(got, leaves, upstream)
    for ours, theirs in zip(gradients, torch.autograd.grad(want, exact, upstream), strict=True):
        assert_near(ours, theirs)


def asymmetric(page, u, y, right):
    rows = (ro.row_statistics(u, labels, tail=1) for labels in (y, ro.predict(u).label))
    return page.asymmetric_loss(*rows, right)


def one_vs_all(page, u, y, right):
    return ro.defer_loss(u, y, right, phi=page.one_vs_all, reduction="none")


@pytest.mark.parametrize(
    ("loss", "chance_of"), [(asymmetric, expert_chance), (one_vs_all, lambda u: u[:, -1].sigmoid())]
)
def test_the_minimiser_knows_the_expert_and_defers_rightly(page, loss, chance_of):
    posterior = torch.randn(ROWS, 3, dtype=torch.float64).softmax(1)
    chance = torch.linspace(0.1, 0.9, ROWS, dtype=torch.float64)
    u = torch.randn(ROWS, 4, dtype=torch.float64, requires_grad=True)

    def expected():
        return sum(
            (posterior[:, y] * share)
            @ loss(page, u, torch.full((ROWS,), y), torch.full((ROWS,), right))
            for y in range(3)
            for right, share in [(True, chance), (False, 1 - chance)]
        )

    minimise(expected, u)
    assert_near(chance_of(u.detach()), chance, 1e-3)
    assert torch.equal(ro.predict(u).rejected, chance > posterior.amax(1))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("lead", [80.0, 110.0])
def test_the_asymmetric_softmax_fails_loudly_past_its_range(page, lead, right):
    u = torch.tensor([[lead, 0, 0, 0]], requires_grad=True)
    asymmetric(page, u, torch.tensor([0]), torch.tensor([right])).backward()
    assert u.grad.isfinite().all() == (lead < 87)
