"""Losses and gradients against float64, where fused losses tend to go wrong."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import (
    DTYPES,
    INF,
    NAN,
    PHIS,
    REDUCTIONS,
    SOFTMAX_PHIS,
    assert_near,
    check,
    peaked,
    problem,
)

from reject_ops import RejectLoss, reject_loss

every_phi = pytest.mark.parametrize("phi", PHIS)
softmax_phi = pytest.mark.parametrize("phi", SOFTMAX_PHIS)
narrow_and_wide = pytest.mark.parametrize("classes", [10, 2500])


@every_phi
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_formula(backend, phi, dtype):
    for classes in (1, 10, 300, 2500):
        check(backend, *problem(19, classes, dtype), phi=phi)


@softmax_phi
@narrow_and_wide
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_peaked_rows_keep_their_digits(backend, phi, classes, dtype):
    u, y = problem(8, classes)
    for cost in (0.2, 0.999, 1.0):
        check(backend, peaked(u, y).to(dtype), y, cost, phi=phi)
    check(backend, peaked(u, torch.full_like(y, classes)).to(dtype), y, phi=phi)


def test_least_squares_keeps_its_digits_near_a_perfect_fit(backend):
    u, y = problem(8, 100, spread=1e-4)
    check(backend, u + F.one_hot(y, 101), y, 1.0, phi="least_squares")


@every_phi
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradients_follow_the_upstream(backend, phi, reduction):
    u, y = problem(4)
    for upstream in [3.0, 0.0, -1.0] + ([[0.0, 1, 2, -3]] if reduction == "none" else []):
        check(
            backend,
            u[:, :-1],
            y,
            0.2,
            upstream,
            phi=phi,
            reduction=reduction,
            reject_logit=u[:, -1],
        )


def test_no_input_is_changed(backend):
    u, y = (t.to(backend.device) for t in problem())
    z, cost = u.requires_grad_(), torch.rand(6, device=backend.device)
    u = z.tanh()
    copies = [t.clone() for t in (u, y, cost)]
    loss = reject_loss(u, y, cost, backend=backend.name)
    first, second = (torch.autograd.grad(loss + u.sum(), z, retain_graph=True)[0] for _ in "12")
    assert torch.equal(first, second)
    assert all(map(torch.equal, (u, y, cost), copies))


@pytest.mark.parametrize("rows", [0, 5])
@every_phi
def test_no_counted_row_is_as_cross_entropy(backend, rows, phi):
    u, y = problem(rows)[0].to(backend.device).requires_grad_(), torch.full((rows,), -100)
    y = y.to(backend.device)
    for reduction in REDUCTIONS:
        loss = reject_loss(u, y, 0.2, phi=phi, reduction=reduction, backend=backend.name)
        torch.testing.assert_close(loss, F.cross_entropy(u, y, reduction=reduction), equal_nan=True)
        assert torch.equal(torch.autograd.grad(loss.sum(), u)[0], torch.zeros_like(u))


@every_phi
@narrow_and_wide
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_an_ignored_row_reaches_nothing(backend, phi, classes, poison):
    u, y = problem(20, classes)
    cost = torch.rand(20)
    u[1], y[1], cost[1] = poison, -100, poison
    for logits in (u, u.t().contiguous().t()):
        loss, gradient = check(backend, logits, y, cost, phi=phi)
        assert loss.isfinite() and not gradient[1].any()
    assert check(backend, u[:, :-1], y, cost, phi=phi, reject_logit=u[:, -1])[2][1] == 0


@softmax_phi
@pytest.mark.parametrize("classes", [10, 2500, 40000])
@pytest.mark.parametrize("mask", [-INF, torch.finfo().min])
def test_masked_classes_take_no_part(backend, phi, classes, mask):
    u, y = problem(4, classes)
    y[:] = classes - 1
    u[:, : classes - 3] = mask
    loss, gradient = check(backend, u, y, phi=phi)
    assert loss.isfinite() and not gradient[:, : classes - 3].any()


@pytest.mark.parametrize(
    "options", [{"phi": phi} for phi in SOFTMAX_PHIS] + [{"label_smoothing": 0.1}]
)
@narrow_and_wide
def test_a_huge_constant_row_equals_a_zero_row(backend, options, classes):
    u, y = torch.zeros(3, classes + 1), torch.tensor([0, 1, 2])
    for huge, zero in zip(*(check(backend, u + c, y, **options) for c in (1e8, 0)), strict=True):
        assert_near(huge, zero)


@pytest.mark.parametrize("options", [{"phi": "gce"}, {"phi": "mae"}])
@pytest.mark.parametrize("logit", [200, -200])
def test_extreme_label_logits_stay_finite(backend, options, logit):
    u, y = problem()
    loss, gradient = check(backend, u.scatter(1, y[:, None], logit), y, **options)
    assert loss.isfinite() and gradient.isfinite().all()


def test_gce_tends_to_cross_entropy(backend):
    u, y = problem()
    check(backend, u, y, phi="gce", q=1e-6)
    for q in (0, 1e-30, 1e-300):
        loss = reject_loss(
            u.to(backend.device), y.to(backend.device), 0.2, phi="gce", q=q, backend=backend.name
        )
        assert_near(loss, check(backend, u, y)[0])


@softmax_phi
def test_a_term_of_weight_zero_is_left_out(backend, phi):
    u, y = problem()
    u[:, -1] = -INF
    for cost in (1.0, torch.ones(6)):
        loss, gradient = check(backend, u, y, cost, phi=phi)
        assert loss.isfinite() and gradient.isfinite().all()


@pytest.mark.parametrize("phi", ["gce", "mae"])
def test_an_unlikely_label_has_a_small_gradient_not_zero(backend, phi):
    _, gradient = check(backend, torch.tensor([[-18.0, 0, -30]]), torch.tensor([0]), 1.0, phi=phi)
    assert gradient[0, 0] < 0


@pytest.mark.parametrize(
    ("phi", "label"), [(phi, 0) for phi in SOFTMAX_PHIS] + [(phi, 5) for phi in PHIS[:3]]
)
def test_many_small_logits_count_beside_a_large_one(backend, phi, label):
    u, y = torch.full((8, 70001), -17.0), torch.full((8,), label)
    u[:, 0] = 0
    check(backend, u, y, phi=phi)
    check(backend, u.t().contiguous().t(), y, phi=phi)


def test_a_confidently_wrong_brier_row_errs_no_more_than_plain_pytorch(backend):
    """The top class's gradient is p - Σ p², a difference of numbers near 1 in any float32 form."""
    u, y = problem(256, 100)[0], torch.zeros(256, dtype=torch.long)
    u = peaked(u, y + 1).float().requires_grad_()
    exact = u.detach().double().requires_grad_()
    (want,) = torch.autograd.grad(oracle.loss(exact, y, 1.0, phi="squared"), exact)
    (plain,) = torch.autograd.grad((u.softmax(1) - F.one_hot(y, 101)).square().sum(1).mean(), u)
    loss = reject_loss(
        u.to(backend.device), y.to(backend.device), 1.0, phi="squared", backend=backend.name
    )
    assert (torch.autograd.grad(loss, u)[0] - want).norm() <= 2 * (plain - want).norm()


@softmax_phi
@pytest.mark.parametrize("slope", [0.001, 0.011, 0.1, -0.1])
def test_a_maximum_that_keeps_moving(backend, phi, slope):
    u = (torch.arange(6000.0) - 6000 * (slope > 0)).mul(slope).repeat(2, 1)
    check(backend, u, torch.tensor([3, 5990]), phi=phi)


@every_phi
@narrow_and_wide
@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nan_and_inf_in_a_counted_row_come_out(backend, phi, classes, poison, dtype):
    u, y = problem(4, classes, dtype)[0], torch.full((4,), 2, device=backend.device)
    u[0, 2] = u[1, classes * 3 // 5] = u[2, -1] = poison
    u = u.to(backend.device).requires_grad_()
    losses = reject_loss(u, y, 0.2, phi=phi, reduction="none", backend=backend.name)
    (gradient,) = torch.autograd.grad(losses.sum(), u)
    broken = losses.isinf() if (phi, poison) == ("least_squares", INF) else losses.isnan()
    assert broken.tolist() == (~gradient.isfinite().all(1)).tolist() == [True, True, True, False]


def test_float16_takes_the_loss_scale_before_rounding(backend):
    """With this divisor, as for 8192 rows, every unscaled entry but two a row would underflow."""
    u, y = problem(8, 32000, torch.float16, spread=1.0)
    weight = torch.full((32000,), 1 / 8192)
    _, gradient = check(backend, u, y, upstream=65536.0, weight=weight, reduction="sum")
    assert gradient.count_nonzero() == gradient.numel()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_converts_exactly(backend, dtype):
    """Least squares at cost 1 has the gradient 2 u, so an upstream of 1/2 gives u back."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[(values.abs() >= torch.finfo().tiny) | (values == 0) | values.isnan()]
    u = F.pad(values, (1, 1))[None].to(backend.device).requires_grad_()
    y = torch.zeros(1, dtype=torch.long, device=backend.device)
    loss = reject_loss(u, y, 1.0, phi="least_squares", backend=backend.name)
    (gradient,) = torch.autograd.grad(loss / 2, u)
    keep = ~(values.abs() > 1e38)  # the reference doubles before it halves
    torch.testing.assert_close(
        gradient.cpu()[0, 1:-1][keep], values[keep], rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("upstream_bits", [0x3FC00000, 0x3F812345, 0x7FFFFFFF, -1])  # 1.5 has ties
def test_gradients_round_to_nearest_even_and_keep_any_nan(backend, dtype, upstream_bits):
    u = torch.randn(1, 5000).to(backend.device, dtype).requires_grad_()
    y = torch.zeros(1, dtype=torch.long, device=backend.device)
    upstream = torch.tensor(upstream_bits).int().view(torch.float32).to(backend.device)
    loss = reject_loss(u, y, 1.0, phi="least_squares", backend=backend.name)
    (gradient,) = torch.autograd.grad(loss, u, upstream)
    want = (2 * upstream * u.detach().float()).to(dtype)
    torch.testing.assert_close(gradient[0, 1:-1], want[0, 1:-1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3000, 11), (70, 3001), (1, 200001), (2, 1100, 40)])
def test_results_are_bit_identical_on_any_number_of_threads(backend, shape):
    if backend.name == "reference":
        pytest.skip("PyTorch's sums depend on the number of threads")
    u = torch.randn(shape, device=backend.device, requires_grad=True)
    y = torch.randint(shape[1] - 1, (shape[0], *shape[2:]), device=backend.device)
    results, before = [], torch.get_num_threads()
    try:
        for threads in [1, 2, 5] + [2] * 7:
            torch.set_num_threads(threads)
            loss = reject_loss(u, y, 0.2, phi="squared", backend="fused")
            results.append(torch.cat([loss[None], torch.autograd.grad(loss, u)[0].flatten()]))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@every_phi
def test_cost_and_weight_get_their_gradients(backend, phi):
    u, y = problem()
    y[0] = -100
    for cost in (torch.tensor(0.3), torch.tensor([0, 0.1, 0.2, 0.5, 0.9, 1])):
        check(backend, u, y, cost, also=["cost", "weight"], phi=phi, weight=torch.rand(5))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(7,), (9, 7), (3, 7, 4, 2)])
def test_cost_one_is_cross_entropy(backend, reduction, shape):
    u = torch.randn(shape, device=backend.device)
    y = torch.randint(6, (shape[0], *shape[2:]) if len(shape) > 1 else (), device=backend.device)
    weight = torch.rand(7, device=backend.device)
    for ours, theirs in [
        ({"weight": weight[:-1]}, {"weight": weight}),
        ({"label_smoothing": 0.1}, {"label_smoothing": 0.1}),
        ({"label_smoothing": 1.0}, {"label_smoothing": 1.0}),
        ({"ignore_index": 2}, {"ignore_index": 2}),
    ]:
        loss = reject_loss(u, y, 1.0, reduction=reduction, backend=backend.name, **ours)
        assert_near(loss, F.cross_entropy(u, y, reduction=reduction, **theirs))


def test_the_module_is_the_function(device):
    u, y = (t.to(device) for t in problem())
    weight, cost = torch.rand(5), torch.rand(6, device=device)
    module = RejectLoss(0.3, phi="gce", q=0.4, weight=weight, reduction="none").to(device)
    options = {"phi": "gce", "q": 0.4, "weight": weight.to(device), "reduction": "none"}
    assert torch.equal(module(u, y), reject_loss(u, y, 0.3, **options))
    assert_near(module(u[:, :-1], y, cost, u[:, -1]), reject_loss(u, y, cost, **options))


def test_the_cost_has_its_gradient_at_a_reject_logit_of_minus_infinity(backend):
    u, y = problem()
    u[:, -1] = -INF
    gradient = check(backend, u, y, torch.tensor(1.0), also=["cost"], phi="gce")[-1]
    assert gradient.item() == pytest.approx(-1 / 0.7)


def test_casting_a_module_does_not_round_its_cost():
    cost = torch.tensor(0.999)
    assert torch.equal(RejectLoss(cost).bfloat16().cost, cost)
    assert RejectLoss(cost).to("meta", torch.float16).cost.is_meta


@pytest.mark.parametrize("phi", ["gce", "mae"])
def test_an_anchored_gradient_is_small_and_right_on_an_unlikely_label(backend, phi):
    u, y = problem(classes=6)
    u = u.scatter(1, y[:, None], -9.0)
    check(backend, u, y, phi=phi, reject_logit=torch.randn(6), anchored=True)


@pytest.mark.parametrize("phi", SOFTMAX_PHIS)
def test_an_anchored_offset_that_overflowed_shows(backend, phi):
    u, y = (t.to(backend.device) for t in problem())
    offset = torch.full_like(u[:, 0], INF, requires_grad=True)
    loss = reject_loss(u, y, 0.2, phi=phi, reject_logit=offset, anchored=True, backend=backend.name)
    assert loss.isnan() and torch.autograd.grad(loss, offset)[0].isnan().all()
