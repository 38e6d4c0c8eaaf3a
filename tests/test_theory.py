"""The method's guarantees, on posteriors that are known exactly."""

import math

import pytest
import torch
from oracle import PHIS, assert_near

from reject_ops import FromLogProb, chow, predict, predict_proba, reject_loss, zero_one_c_risk

ROWS, CLASSES = 60, 4


@pytest.fixture
def posterior():
    return (torch.randn(ROWS, CLASSES, dtype=torch.float64) * 1.5).softmax(1) * 0.92 + 0.02


def expected_loss(u, posterior, cost, **options):
    labels = torch.arange(CLASSES).expand(ROWS, -1)
    cost = cost[:, None] if isinstance(cost, torch.Tensor) else cost
    losses = reject_loss(
        u[..., None].expand(-1, -1, CLASSES), labels, cost, reduction="none", **options
    )
    return (losses * posterior).sum(1)


def minimise(loss, u):
    options = {"max_iter": 2000, "tolerance_change": 1e-16, "line_search_fn": "strong_wolfe"}

    def closure():
        value = loss()
        (u.grad,) = torch.autograd.grad(value, u)
        return value.detach()

    torch.optim.LBFGS([u], **options).step(closure)


def minimiser(posterior, cost, **options):
    u = torch.zeros(ROWS, CLASSES + 1, dtype=torch.float64, requires_grad=True)
    if options.get("phi") == "mae":  # its optimum is at infinity, and long steps land on plateaus
        for _ in range(100):
            u.data -= torch.autograd.grad(expected_loss(u, posterior, cost, **options).sum(), u)[0]
    else:
        minimise(lambda: expected_loss(u, posterior, cost, **options).sum(), u)
    return u.detach()


def zero_one_c_regret(u, posterior, cost):
    label, rejected, _ = predict(u)
    risk = torch.where(rejected, cost, 1 - posterior[range(ROWS), label])
    return risk - torch.minimum(cost, 1 - posterior.amax(1))


def augmented(posterior, cost):
    return torch.cat([posterior, 1 - cost[:, None]], 1) / (2 - cost[:, None])


@pytest.mark.parametrize("phi", PHIS)
@pytest.mark.parametrize("per_example", [False, True])
def test_the_minimiser_is_chows_rule(posterior, phi, per_example):
    cost = torch.rand(ROWS, dtype=torch.float64) * 0.6 if per_example else 0.35
    got, want = predict(minimiser(posterior, cost, phi=phi)), chow(posterior, cost)
    assert torch.equal(got.rejected, want.rejected) and 5 < want.rejected.sum() < 55
    assert torch.equal(got.label[~want.rejected], want.label[~want.rejected])


@pytest.mark.parametrize(
    "options",
    [{"phi": "ce"}, {"phi": "gce", "q": 0.4}, {"phi": "squared"}, {"phi": "least_squares"}],
)
def test_probabilities_are_recovered(posterior, options):
    assert_near(predict_proba(minimiser(posterior, 0.3, **options), **options), posterior, 1e-3)


def test_the_regret_is_two_minus_c_times_that_of_the_augmented_problem(posterior):
    u, cost = torch.randn(ROWS, CLASSES + 1), torch.rand(ROWS, dtype=torch.float64)
    masses = augmented(posterior, cost)
    regret = masses.amax(1) - masses[range(ROWS), u.argmax(1)]
    assert_near(zero_one_c_regret(u, posterior, cost), (2 - cost) * regret)


@pytest.mark.parametrize("noise", [0.1, 0.5, 3.0])
def test_cross_entropy_bounds_the_regret(posterior, noise):
    cost = torch.rand(ROWS, dtype=torch.float64)
    best = augmented(posterior, cost).log()
    u = best + noise * torch.randn_like(best)
    excess = expected_loss(u, posterior, cost) - expected_loss(best, posterior, cost)
    regret = zero_one_c_regret(u, posterior, cost)
    assert regret.any() and (regret <= (2 * (2 - cost) * excess).sqrt()).all()


def test_the_sampled_risk_tends_to_the_bayes_risk(posterior):
    many = posterior.repeat(2000, 1)
    risk = zero_one_c_risk(chow(many, 0.3), many.multinomial(1)[:, 0], 0.3)
    assert risk == pytest.approx((1 - posterior.amax(1)).clamp(max=0.3).mean().item(), abs=3e-3)


def least_on_a_grid(function, posterior, cost):
    """The global minimiser for two classes, which descent could miss where Φ is not convex."""
    axis = torch.arange(-150, 151, dtype=torch.float64) / 50
    u = torch.cartesian_prod(axis, axis, axis.new_zeros(1))
    options = {"phi": FromLogProb(function), "reduction": "none"}
    losses = [reject_loss(u, torch.full((len(u),), y), cost, **options) for y in (0, 1)]
    return u[(posterior @ torch.stack(losses)).argmin()]


@pytest.mark.parametrize("cost", [0.1, 0.25, 0.45])
@pytest.mark.parametrize("first", [0.15, 0.35, 0.7, 0.95])
def test_a_slope_that_is_negative_everywhere_is_calibrated(first, cost):
    posterior = torch.tensor([first, 1 - first], dtype=torch.float64)
    u = least_on_a_grid(lambda t: (3 * t).sin() / 10 - t, posterior, cost)
    masses = torch.cat([posterior, posterior.new_tensor([1 - cost])])
    assert (u == u.max()).tolist() == (masses == masses.max()).tolist()


def test_strictly_decreasing_is_not_enough():
    def flat_at_one_third(log_p):
        above = log_p + math.log(3)
        return torch.where(above < 0, above.square(), -above.square() / 100)

    assert (flat_at_one_third(torch.linspace(-9, 0, 1000, dtype=torch.float64)).diff() < 0).all()
    posterior = torch.tensor([0.7, 0.3], dtype=torch.float64)
    u = least_on_a_grid(flat_at_one_third, posterior, 0.45)
    assert u.tolist() == [0, 0, 0]
    assert predict(u[None]).rejected and not chow(posterior[None], 0.45).rejected


def test_uniform_label_noise_acts_as_a_lower_cost(posterior):
    noise, cost = 0.3, 0.28
    noisy = (1 - noise) * posterior + noise * (1 - posterior) / (CLASSES - 1)
    raised = noise + cost * (1 - noise * CLASSES / (CLASSES - 1))
    want = chow(posterior, cost).rejected
    assert not want.all() and predict(minimiser(noisy, cost)).rejected.all()
    assert torch.equal(predict(minimiser(noisy, raised)).rejected, want)
