"""Losses of the user's own, probability targets and row statistics."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import (
    INF,
    NAN,
    PHIS,
    REDUCTIONS,
    assert_near,
    assert_same_with_gradient,
    check,
    problem,
)
from torch import nn

from reject_ops import (
    FromLogProb,
    linear_reject_loss,
    linear_row_statistics,
    reject_loss,
    row_statistics,
)
from reject_ops._kernels import chunks

FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_function_of_log_p_runs_fused(backend, dtype, reduction):
    u, y = problem(6, 300, dtype)
    u[0], y[0] = NAN, -100
    check(backend, u, y, torch.rand(6), phi=FOCAL, reduction=reduction, weight=torch.rand(300))
    check(backend, u[:, :-1], y, phi=FOCAL, reduction=reduction, reject_logit=u[:, -1])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_any_callable(reduction):
    u, y = torch.randn(3, 6, 4), torch.randint(5, (3, 4))
    u[0, :, 0], y[0, 0] = NAN, -100
    options = {
        "phi": nn.MultiMarginLoss(reduction="none"),
        "reduction": reduction,
        "weight": torch.rand(5),
    }
    want = oracle.loss(u.requires_grad_(), y, 0.2, **options)
    assert_same_with_gradient(reject_loss(u, y, 0.2, **options), want, u)
    assert_same_with_gradient(linear_reject_loss(u.mT, torch.eye(6), y, 0.2, **options), want, u)


def test_a_callable_that_cannot_work_is_named():
    u, y = problem()
    with pytest.raises(ValueError, match="reduction='none'"):
        reject_loss(u, y, 0.2, phi=nn.MultiMarginLoss())
    with pytest.raises(TypeError, match="pass an instance"):
        reject_loss(u, y, 0.2, phi=nn.MultiMarginLoss)
    with pytest.raises(ValueError, match="elementwise"):
        reject_loss(u, y, 0.2, phi=FromLogProb(torch.mean))
    with pytest.raises(RuntimeError, match="whole rows"):
        reject_loss(u, y, 0.2, phi=nn.MultiMarginLoss(reduction="none"), backend="fused")


@pytest.mark.parametrize(
    "options", [{"phi": phi} for phi in [*PHIS, FOCAL]] + [{"label_smoothing": 0.1}]
)
def test_probability_targets_give_the_expected_loss(options):
    u, probs = (
        torch.randn(3, 6, 4, requires_grad=True),
        torch.rand(3, 5, 4).softmax(1).requires_grad_(),
    )
    cost, options = torch.rand(3, 4), options | {"weight": torch.rand(5), "reduction": "none"}
    each = [oracle.loss(u, torch.full((3, 4), k), cost, **options) for k in range(5)]
    want = (torch.stack(each, 1) * probs).sum(1)
    assert_same_with_gradient(reject_loss(u, probs, cost, **options), want, u, probs)
    assert_same_with_gradient(
        linear_reject_loss(u.mT, torch.eye(6), probs.mT, cost, **options), want, u
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_probability_targets_reduce_as_cross_entropy(reduction):
    u, probs, weight = torch.randn(7, 6), torch.rand(7, 5).softmax(1), torch.rand(6)
    want = F.cross_entropy(u, F.pad(probs, (0, 1)), weight, reduction=reduction)
    assert_near(reject_loss(u, probs, 1.0, weight=weight[:-1], reduction=reduction), want)


@pytest.mark.parametrize("phi", oracle.SOFTMAX_PHIS)
def test_probability_targets_pass_over_masked_classes(phi):
    u, y = problem()
    u[:, 0], y = -INF, y.clamp(min=1)
    got = reject_loss(u.requires_grad_(), F.one_hot(y, 5).float(), 0.2, phi=phi)
    assert_same_with_gradient(got, oracle.loss(u, y, 0.2, phi=phi), u)


@pytest.mark.parametrize("tail", [0, 1, 3])
def test_row_statistics(backend, tail):
    u, y = torch.randn(4, 70, 5, requires_grad=True), torch.randint(67, (4, 5))
    placed, options = u.to(backend.device), {"tail": tail, "backend": backend.name}
    z_loss = row_statistics(placed, **options).logsumexp().square()
    assert_same_with_gradient(z_loss, u.double().logsumexp(1).square(), u)

    row, log_p = (
        row_statistics(placed, y.to(backend.device), moment="sum", **options),
        u.double().log_softmax(1),
    )
    want = torch.cat([log_p.gather(1, y[:, None]), log_p[:, 70 - tail :]], 1)
    assert_same_with_gradient(row.log_probs().movedim(0, 1), want, u)
    assert_same_with_gradient(
        row.extra / (70 - tail) + row.shift - row.logsumexp(), log_p[:, : 70 - tail].mean(1), u
    )
    assert backend.ran("reduce", "expand")


@pytest.mark.parametrize("tail", [0, 1, 3, 20])
@pytest.mark.parametrize("moment", [None, "exp_squared", "sum"])
def test_row_statistics_of_a_layer(default_backend, monkeypatch, tail, moment):
    monkeypatch.setattr(chunks, "CPU_TILING", chunks.CPU_TILING._replace(classes=8))
    x, w, b = (torch.randn(*shape, requires_grad=True) for shape in ((3, 7, 5), (33, 5), (33,)))
    y, scale = torch.randint(33 - tail, (3, 7)), torch.tensor(0.7, requires_grad=True)
    y[0, 0] = -100

    def loss(row):
        extra = row.extra * (2 * row.shift).exp() if moment == "exp_squared" else row.extra
        extra = extra + (33 - tail) * row.shift if moment == "sum" else extra
        return row.log_probs().sum(0) + row.logsumexp().square() + extra / 10

    options = {"tail": tail, "moment": moment}
    z = oracle.linear_logits(x, w, b, scale, 2.0)
    want = loss(row_statistics(z, y, dim=-1, backend="reference", **options))
    x_, w_, b_, y_ = (t.to(default_backend.device) for t in (x, w, b, y))
    options |= {"linear_bias": b_, "logit_scale": scale, "softcap": 2.0, "scratch_bytes": 4000}
    got = loss(linear_row_statistics(x_, w_, y_, backend=default_backend.name, **options))
    assert_same_with_gradient(got, want, x, w, b)
    assert_same_with_gradient(got.sum(), want.sum(), scale)  # mixed signs could cancel in it
    assert default_backend.ran("reduce", "expand")


def test_the_logsumexp_of_a_layer_needs_no_target():
    x, w = torch.randn(6, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    want = oracle.linear_logits(x, w).logsumexp(1)
    assert_same_with_gradient(linear_row_statistics(x, w).logsumexp(), want, x, w)
