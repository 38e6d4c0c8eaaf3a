"""The linear loss and its decisions, against the logits written out in float64."""

import itertools

import oracle
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from oracle import (
    INF,
    NAN,
    PHIS,
    REDUCTIONS,
    assert_near,
    check_linear,
    linear_logits,
    pick,
    seeded_cases,
)

from reject_ops import FromLogProb, linear_predict, linear_reject_loss, predict
from reject_ops._kernels import chunks


def layer(rows=9, features=7, classes=12, dtype=torch.float32):
    x, w = torch.randn(rows, features), torch.randn(classes + 1, features) * 2 / features**0.5
    return x.to(dtype), w.to(dtype), torch.randint(classes, (rows,))


def gradients(backend, x, w, y, upstream=1.0, **options):
    x, w = (t.to(backend.device).requires_grad_() for t in (x.detach(), w.detach()))
    loss = linear_reject_loss(x, w, y.to(backend.device), 0.2, backend=backend.name, **options)
    return torch.autograd.grad(loss.sum() * upstream, (x, w))


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes small layers span several tiles."""
    for name in ("CPU_TILING", "GPU_TILING"):
        tiling = getattr(chunks, name)
        monkeypatch.setattr(
            chunks, name, tiling._replace(classes=8, alignment=min(tiling.alignment, 4))
        )


@pytest.fixture
def multiplies(monkeypatch):
    """The sizes of the matrix products that the chunk loop makes, on rows that it does not pad."""
    monkeypatch.setattr(chunks, "caches_shapes", lambda _: False)
    sizes = []
    for name in ("write_product", "add_product"):
        original = getattr(chunks, name)

        def counting(out, left, right, *bias, product=original):
            sizes.append(left.numel() * right.shape[1])
            product(out, left, right, *bias)

        monkeypatch.setattr(chunks, name, counting)
    return sizes


@seeded_cases(250)
def test_any_shape_and_options(backend, small_tiles, monkeypatch):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", pick(-1, 1 << 15))
    rows, classes, dtype = (
        pick((), (5,), (3, 7)),
        pick(2, 7, 8, 9, 16, 70),
        pick(*oracle.DTYPES[:2]),
    )
    options = {"phi": pick(*PHIS, FromLogProb(lambda p: -p * (1 - p.exp()) ** 2))}
    options |= {"reduction": pick(*REDUCTIONS), "scratch_bytes": pick(None, 1, 3000)}
    options |= {"logit_scale": pick(1.0, 0.5), "softcap": pick(None, 3.0)}
    if options["phi"] == "ce":
        options["label_smoothing"] = pick(0.0, 0.1)
    if pick(False, True):
        options["reject_logit"] = torch.randn(rows, dtype=dtype)
        options["anchored"] = options["phi"] != "least_squares" and pick(False, True)
    width = classes + ("reject_logit" not in options)
    options["linear_bias"] = pick(None, torch.randn(2 * width, dtype=dtype)[::2])
    options["weight"] = pick(None, torch.rand(classes) + 0.1)
    x, w = torch.randn(*rows, 12, dtype=dtype)[..., ::2], torch.randn(6, width, dtype=dtype).t() / 2
    y = torch.randint(classes, rows)
    y.view(-1)[1::3] = pick(0, -100)
    upstream = torch.randn(rows) if options["reduction"] == "none" else pick(1.0, 3.0, 0.0, -1.0)
    check_linear(backend, x, w, y, pick(0.2, torch.rand(rows)), upstream, **options)
    assert backend.ran("expand")


@pytest.fixture(params=[False, True], ids=["older", "newer"])
def any_processor(request, monkeypatch):
    """Each choice of matrix products, whichever this machine would make."""
    for name in ("_HAS_AVX512", "_HAS_BFLOAT16"):
        monkeypatch.setattr(f"reject_ops._kernels.products.{name}", request.param)


@pytest.mark.usefixtures("any_processor")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(300, 64, 4200), (70, 200, 2048)])
def test_full_size_tiles_and_the_fast_products(default_backend, shape, reduction):
    x, w, y = layer(*shape)
    options = {"linear_bias": torch.randn(len(w)), "reduction": reduction, "softcap": 5.0}
    check_linear(default_backend, x, w, y, **options)
    check_linear(default_backend, x, w.t().contiguous().t(), y, scratch_bytes=1 << 23, **options)


@pytest.mark.usefixtures("any_processor")
@pytest.mark.parametrize("phi", PHIS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_half_precision_errs_like_plain_pytorch(
    default_backend, small_tiles, phi, dtype, reduction
):
    x, w, y = layer(40, 16, 70, dtype)
    exact = [t.double().requires_grad_() for t in (x, w)]
    want = torch.autograd.grad(
        oracle.linear_loss(*exact, y, 0.2, phi=phi, reduction=reduction).sum() / 3, exact
    )
    leaves = [t.clone().requires_grad_() for t in (x, w)]
    plain = torch.autograd.grad(
        oracle.loss(F.linear(*leaves), y, 0.2, phi=phi, reduction=reduction).sum() / 3, leaves
    )
    got = gradients(default_backend, x, w, y, 1 / 3, phi=phi, reduction=reduction)
    for ours, theirs, true in zip(got, plain, want, strict=True):
        assert ours.dtype == dtype
        assert (ours.cpu() - true).norm() <= 2 * (theirs - true).norm()


def test_a_thousand_chunks_accumulate_in_float32(default_backend):
    x, w, y = layer(1000, 8, 20, torch.bfloat16)
    x = x.abs()  # sums that grow, which bfloat16 would stall on
    one, many = (gradients(default_backend, x, w, y, scratch_bytes=size)[1] for size in (None, 1))
    assert_near(many, one, tolerance=2**-8)


def test_float16_keeps_what_the_loss_scale_saves(default_backend):
    x, w, y = layer(64, 8, 3000, torch.float16)
    options = {"weight": torch.full((3000,), 1 / 8192), "reduction": "sum"}
    _, _, d_weight = check_linear(
        default_backend, x, w, y, upstream=65536.0, tolerance=2**-8, **options
    )
    assert d_weight.count_nonzero() > 0.999 * d_weight.numel()


@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("few_logits", [-1, 1 << 15])
def test_an_ignored_row_reaches_nothing(backend, monkeypatch, poison, reduction, few_logits):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", few_logits)
    x, w, y = layer()
    reject = torch.randn(9)
    x[2], reject[2], y[2] = poison, poison, -100
    for options in ({}, {"reject_logit": reject}, {"reject_logit": reject, "anchored": True}):
        results = check_linear(backend, x, w, y, reduction=reduction, **options)
        assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_counted_row(default_backend, rows, dtype):
    x, w, _ = layer(rows, dtype=dtype)
    y = torch.full((rows,), -100)
    assert not any(g.any() for g in gradients(default_backend, x, w, y))
    assert linear_reject_loss(x, w, y, 0.2).isnan()
    assert linear_reject_loss(x, w, y, 0.2, reduction="sum") == 0


def test_padding_takes_no_probability_under_softcap(backend, small_tiles):
    x, w, y = layer()
    padded, bias = torch.cat([w, torch.zeros(12, 7)]), torch.tensor([0.0] * 13 + [-INF] * 12)
    options = {"softcap": 2.0, "reject_logit": torch.randn(9)}
    loss, _, d_weight, *_ = check_linear(backend, x, padded, y, linear_bias=bias, **options)
    assert_near(loss, oracle.linear_loss(x, w, y, 0.2, **options))
    assert not d_weight[13:].any()


def test_learnt_scale_cost_and_phi_get_their_gradients(default_backend):
    x, w, y = layer()
    options = {"logit_scale": torch.tensor(1.5), "linear_bias": torch.randn(13), "softcap": 4.0}
    check_linear(default_backend, x, w, y, torch.rand(9), also=["logit_scale", "cost"], **options)
    power = torch.tensor(2.0, requires_grad=True)
    phi = FromLogProb(lambda log_p: (-log_p) ** power)
    got = linear_reject_loss(x, w.requires_grad_(), y, 0.2, phi=phi, backend=default_backend.name)
    want = oracle.linear_loss(x, w, y, 0.2, phi=phi)
    assert_near(*(torch.autograd.grad(loss, power)[0] for loss in (got, want)))


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_only_the_products_that_are_needed(device, multiplies, small_tiles, wanted, reduction):
    x, w, y = (t.to(device) for t in layer())
    tensors = [x, w, torch.randn(13, device=device)]
    leaves = [t.requires_grad_() for t, want in zip(tensors, wanted, strict=True) if want]
    loss = linear_reject_loss(x, w, y, 0.2, linear_bias=tensors[2], reduction=reduction)
    if leaves:
        want = oracle.linear_loss(
            x.cpu(), w.cpu(), y.cpu(), 0.2, linear_bias=tensors[2].cpu(), reduction=reduction
        )
        for pair in zip(*(torch.autograd.grad(v.sum(), leaves) for v in (loss, want)), strict=True):
            assert_near(*pair)
    again = reduction == "none" and any(wanted)
    assert sum(multiplies) == (1 + wanted[0] + wanted[1] + again) * 9 * 7 * 13


def test_no_grad_and_ignored_rows_cost_no_products(multiplies):
    x, w, y = layer()
    y[3:] = -100
    with torch.no_grad():
        linear_reject_loss(x.requires_grad_(), w.requires_grad_(), y, 0.2)
    assert sum(multiplies) == (3 if chunks.CPU_TILING.drops_ignored else 9) * 7 * 13


def test_a_function_of_log_p_takes_three_products(multiplies):
    x, w, y = layer()
    linear_reject_loss(
        x.requires_grad_(), w.requires_grad_(), y, 0.2, phi=FromLogProb(torch.neg)
    ).backward()
    assert sum(multiplies) == 3 * 9 * 7 * 13


def test_backward_can_be_repeated(default_backend):
    x, w, y = (t.to(default_backend.device) for t in layer())
    loss = linear_reject_loss(x, w.requires_grad_(), y, 0.2, backend=default_backend.name)
    first = torch.autograd.grad(loss * 2, w, retain_graph=True)[0].div_(2)
    assert_near(torch.autograd.grad(loss * 3, w)[0] / 3, first)


def test_tied_weights(default_backend):
    _, w, y = layer(dtype=torch.float64)
    device, w = default_backend.device, w.requires_grad_()
    got = linear_reject_loss(
        w[y].to(device), w.to(device), y.to(device), 0.2, backend=default_backend.name
    )
    want = oracle.linear_loss(w[y], w, y, 0.2)
    assert_near(*(torch.autograd.grad(loss, w)[0] for loss in (got, want)))


@pytest.mark.parametrize("biased", [False, True])
def test_autocast_casts_as_linear_does(default_backend, biased):
    device, name = default_backend.device, default_backend.name
    x, w, y = (t.to(device) for t in layer())
    bias = torch.randn(13, device=device) if biased else None
    with torch.autocast(device, torch.bfloat16):
        got = linear_reject_loss(x, w.requires_grad_(), y, 0.2, linear_bias=bias, backend=name)
        want = oracle.loss(F.linear(x, w, bias).cpu(), y.cpu(), 0.2)
    assert got.dtype == torch.float32
    assert_near(got, want)
    assert_near(*(torch.autograd.grad(loss, w)[0] for loss in (got, want)), tolerance=2**-8)


@pytest.mark.parametrize("classes", [1, 8, 16, 70])
@pytest.mark.parametrize("scratch_bytes", [None, 1])
def test_decisions(backend, small_tiles, classes, scratch_bytes):
    x, w, _ = layer(12, 7, classes, torch.float64)
    x, reject = x.view(3, 4, 7), torch.randn(3, 4, dtype=torch.float64)
    z = linear_logits(x, w, None, 0.5, 4.0)
    for options, want in [
        ({}, predict(z, dim=-1)),
        ({"reject_logit": reject}, predict(z, reject_logit=reject, dim=-1)),
        (
            {"reject_logit": reject, "anchored": True},
            predict(z, reject_logit=reject + z.logsumexp(-1), dim=-1),
        ),
    ]:
        backend.launches.clear()
        options = {name: oracle.moved(value, backend.device) for name, value in options.items()}
        options |= {"logit_scale": 0.5, "softcap": 4.0, "scratch_bytes": scratch_bytes}
        got = linear_predict(
            x.to(backend.device), w.to(backend.device), backend=backend.name, **options
        )
        torch.testing.assert_close(got, want, check_device=False)
    assert backend.ran("reduce")


def test_an_ignored_row_does_not_reach_a_learnt_scale(default_backend):
    x, w, y = layer()
    x[0], y[0] = NAN, -100
    results = check_linear(
        default_backend, x, w, y, also=["logit_scale"], logit_scale=torch.tensor(2.0)
    )
    assert results[-1].isfinite()


def test_a_checkpoint_recomputes_once_whatever_the_chunks():
    (x, w, y), calls = layer(), []

    def region(x):
        calls.append(x)
        return linear_reject_loss(
            x.tanh(), w, y, 0.2, phi=FromLogProb(torch.square), scratch_bytes=1
        )

    torch.utils.checkpoint.checkpoint(region, x.requires_grad_(), use_reentrant=False).backward()
    assert len(calls) == 2


def test_autocast_around_a_second_order_backward_changes_nothing():
    x, w, y = layer()
    loss = linear_reject_loss(x, w.requires_grad_(), y, 0.2)
    with torch.autocast("cpu", torch.bfloat16):
        (got,) = torch.autograd.grad(loss, w, create_graph=True)
    assert_near(got, torch.autograd.grad(loss, w)[0])


@pytest.mark.parametrize("few_logits", [-1, 1 << 15])
def test_an_anchored_row_of_huge_logits_equals_a_zero_row(default_backend, monkeypatch, few_logits):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", few_logits)
    device, options = default_backend.device, {"anchored": True, "backend": default_backend.name}
    x, w, y = (t.to(device) for t in (torch.zeros(3, 2), torch.zeros(5, 2), torch.arange(3)))
    options["reject_logit"] = torch.full((3,), -0.3, device=device)
    huge, zero = (
        linear_reject_loss(x, w, y, 0.2, linear_bias=w[:, 0] + level, **options)
        for level in (1e8, 0)
    )
    assert_near(huge, zero)
