"""Learning to defer, on logits and through a layer."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import NAN, PHIS, REDUCTIONS, assert_near, assert_same_with_gradient, pick, seeded_cases
from torch import nn

from reject_ops import FromLogProb, defer_loss, linear_defer_loss, predict_deferral, reject_loss
from reject_ops._kernels import chunks

FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)
HINGE = nn.MultiMarginLoss(reduction="none")


def formula(u, y, right, phi, fee=0.0, alpha=1.0, weight=None, reduction="mean"):
    counted, classes = y != -100, u.shape[1] - right.shape[1]
    u, right, y = u.double(), torch.where(counted[:, None], right.double(), 0), y * counted
    fee, extra = torch.where(counted[:, None], fee + 0 * right, 0), 0
    own = alpha + (1 - alpha) * (1 - right).prod(1)
    if phi == "ce":
        odds = u[:, classes:].exp()
        lifted = odds + fee * (classes * odds).minimum(u[:, :classes].exp().sum(1, keepdim=True))
        u = torch.cat([u[:, :classes], lifted.log()], 1)
    elif phi == "least_squares":
        extra = 2 * (fee * u[:, classes:]).sum(1)
    else:
        right = right - fee
    losses = extra + own * oracle.phi_of(u, y, phi, None, 0)
    for j, share in enumerate(right.unbind(1)):
        losses = losses + share * oracle.phi_of(u, y * 0 + classes + j, phi, None, 0)
    weights = counted * (1.0 if weight is None else weight[y])
    losses = losses * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


@pytest.mark.parametrize("phi", [*PHIS, FOCAL, HINGE])
@seeded_cases(8)
def test_every_option_on_logits_and_through_a_layer(monkeypatch, device, phi):
    monkeypatch.setattr(chunks, "CPU_TILING", chunks.CPU_TILING._replace(classes=4))
    experts, y = pick(1, 3), torch.randint(7, (20,))
    x, w = torch.randn(20, 4, requires_grad=True), torch.randn(7 + experts, 4, requires_grad=True)
    chances = torch.rand(20, experts, requires_grad=True)
    right = pick(chances, chances > 0.5).clone()
    fee = 0.0 if callable(phi) else pick(0.0, 0.3, torch.rand(experts), torch.rand(20, experts))
    y[0], right[0] = -100, NAN
    options = {"alpha": pick(1.0, 0.3), "weight": pick(None, torch.rand(7))}
    options["reduction"] = pick(*REDUCTIONS)
    want = formula(oracle.linear_logits(x, w), y, right, phi, fee, **options)

    leaves = (x, w, chances) if right.requires_grad else (x, w)
    options = {k: oracle.moved(v, device) for k, v in (options | {"consult_cost": fee}).items()}
    x_, w_, y_, right_ = (t.to(device) for t in (x, w, y, right))
    got = defer_loss(F.linear(x_, w_), y_, right_, phi=phi, **options)
    assert_same_with_gradient(got, want, *leaves)
    got = linear_defer_loss(x_, w_, y_, right_, phi=phi, scratch_bytes=3000, **options)
    assert_same_with_gradient(got, want, *leaves)


@pytest.mark.parametrize("phi", PHIS)
@pytest.mark.parametrize(
    ("fees", "best"), [([0, 0], 4), ([0, 0.15], 3), ([0.3, 0.15], 4), ([0.3, 1], 0)]
)
def test_the_minimiser_takes_the_cheapest_action(phi, fees, best):
    """The best class is right 60% of the time, and the experts 80% and 90%."""
    y = torch.tensor([0] * 6 + [1] * 3 + [2])
    right = torch.arange(10)[:, None] < torch.tensor([8, 9])
    u = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([u], 0.03 if phi == "least_squares" else 0.1, (0.7, 0.9))
    for step in range(70):
        optimizer.param_groups[0]["lr"] *= 0.9 if step > 35 else 1
        optimizer.zero_grad()
        defer_loss(u.expand(10, 5), y, right, phi=phi, consult_cost=fees).backward()
        optimizer.step()
    assert u.argmax() == best


def test_an_expert_who_is_not_worth_the_fee_does_not_raise_the_others():
    y, right = torch.tensor([0, 0, 0, 1]), torch.tensor([0.7, 0.05]).expand(4, 2)
    u = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([u], max_iter=60, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := defer_loss(u.expand(4, 4), y, right, consult_cost=[0.05, 0.3])).backward()
        return value

    optimizer.step(loss)
    assert_near((u[:3] - u[:2].logsumexp(0)).exp(), torch.tensor([0.75, 0.25, 0.65]), 1e-3)


@pytest.mark.parametrize("q", [0.0, torch.tensor(0.0)])
def test_a_fee_leaves_cross_entropy_bounded(q):
    u, y, wrong = torch.tensor([[0.0, -30, -1e4]]), torch.tensor([0]), torch.tensor([False])
    assert 0 <= defer_loss(u, y, wrong, phi="gce", q=q, consult_cost=0.2) < 1e-6


def test_bad_experts_and_fees_are_named():
    u, y = oracle.problem()
    for error, options in {
        "floating-point expert must be in": {"expert": y.float() + 2},
        "consult_cost must be in": {"consult_cost": 1.5},
        r"consult_cost must be in \[0, 1\], got -1": {"consult_cost": -torch.ones(6)},
        "consult_cost is shaped": {"consult_cost": [0.1, 0.2]},
        "built-in phi": {"consult_cost": 0.1, "phi": FOCAL},
    }.items():
        with pytest.raises(ValueError, match=error):
            defer_loss(u, y, **{"expert": y} | options)


@pytest.mark.parametrize("experts", [1, 3])
@pytest.mark.parametrize("alpha", [1.0, 0.3, 0.0])
def test_deferral(backend, experts, alpha):
    u, y = torch.randn(40, 3 + experts, requires_grad=True), torch.randint(3, (40,))
    answers, y[0] = torch.randint(3, (40, experts)), -100
    right, log_p = answers == y[:, None], u.double().log_softmax(1)
    share = torch.where(right.any(1), alpha, 1.0) * (y >= 0)
    want = (-share * log_p[range(40), y.clamp(min=0)] - (right * log_p[:, 3:]).sum(1)).sum() / 39
    for expert in (answers.squeeze(1), right):
        placed = (t.to(backend.device) for t in (u, y, expert))
        assert_same_with_gradient(defer_loss(*placed, alpha=alpha, backend=backend.name), want, u)
    assert backend.ran("expand")
    if (experts, alpha) == (1, 1):
        assert_near(reject_loss(u, y, ~right[:, 0]), want)


@pytest.mark.parametrize("rows", [5, 5000])
def test_deferral_decisions(rows):
    u = torch.randn(rows, 7)
    decision, expert = predict_deferral(u, experts=3)
    assert torch.equal(decision.rejected, u.argmax(1) >= 4)
    assert torch.equal(decision.label, u[:, :4].argmax(1))
    assert torch.equal(expert, u[:, 4:].argmax(1))
