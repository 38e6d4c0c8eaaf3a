"""`gradient_samples`: the exact loss, and an unbiased gradient from one matrix product."""

import contextlib
import itertools

import oracle
import pytest
import torch
from conftest import EMULATED
from oracle import INF, NAN, REDUCTIONS, SOFTMAX_PHIS, assert_near, pick, seeded_cases
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import FromLogProb, RejectHead, linear_reject_loss
from reject_ops._core import reference, sampling
from reject_ops._core.layer import Layer, PerTensor
from reject_ops._core.objective import CHOW
from reject_ops._core.sampling import CERTAIN, Chances, Picks, Sampling
from reject_ops._core.table import Columns
from reject_ops._kernels import chunks, cpu_only, sampled
from reject_ops._ops import losses, sources
from reject_ops._ops.packing import pack_columns

FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)
ops = torch.ops.reject_ops


@pytest.fixture
def kernels(backend, monkeypatch):
    """Each set of kernels. The reference's turn goes to the PyTorch forms, as on a GPU."""
    if backend.one_read:
        pytest.skip("the same kernels")
    if backend.name == "reference":
        backend.name = "fused"
        monkeypatch.setattr(chunks, "CPU_TILING", chunks.GPU_TILING._replace(classes=2048))
    return backend


def assert_sampled(kernels):
    """By the CPU's kernels where they apply, and by PyTorch's forms elsewhere."""
    own = {"sample", "gather", "scatter"}
    on_cpu = kernels.device == "cpu" and chunks.CPU_TILING.cpu_kernels
    assert own & set(kernels.launches) == (own if on_cpu else set())


def with_tiles(monkeypatch, classes):
    for name in ("CPU_TILING", "GPU_TILING"):
        tiling = getattr(chunks, name)
        small = tiling._replace(classes=classes, alignment=min(tiling.alignment, 4))
        monkeypatch.setattr(chunks, name, small)


def layer(rows=9, features=7, classes=200, dtype=torch.float32):
    x, w = torch.randn(rows, features), torch.randn(classes + 1, features) * 2 / features**0.5
    return x.to(dtype), w.to(dtype), torch.randint(classes, (rows,))


def gradients(x, w, y, samples=16, seed=0, loss=linear_reject_loss, **options):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    torch.manual_seed(seed)
    return torch.autograd.grad(
        loss(x, w, y, 0.2, gradient_samples=samples, **options).sum(), (x, w)
    )


def same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def random_options(rows, classes, dtype):
    options = {"phi": pick("ce", *SOFTMAX_PHIS, FOCAL), "reduction": pick(*REDUCTIONS)}
    options |= {"logit_scale": pick(1.0, 0.5, torch.tensor(-0.8)), "softcap": pick(None, 3.0)}
    options["weight"] = pick(None, torch.rand(classes) + 0.1)
    if options["phi"] == "ce":
        options["label_smoothing"] = pick(0.0, 0.3)
    if pick(False, True):
        options |= {"reject_logit": torch.randn(rows, dtype=dtype), "anchored": pick(False, True)}
    return options


@seeded_cases(60)
def test_it_is_exact_once_every_class_is_kept(kernels, monkeypatch):
    # So many samples would otherwise take the exact route.
    monkeypatch.setattr(
        "reject_ops._ops.routes._samples", lambda source, _: source.gradient_samples
    )
    with_tiles(monkeypatch, pick(8, 2048))
    rows, classes = pick((), (5,), (3, 4)), pick(2, 8, 9, 70)
    dtype, features = pick(*oracle.DTYPES[:2]), pick(3, 19)
    options = random_options(rows, classes, dtype)
    width = classes + ("reject_logit" not in options)
    options["linear_bias"] = pick(None, torch.randn(2 * width, dtype=dtype)[::2] / 4)
    options["scratch_bytes"] = pick(None, 1)
    x = torch.randn(*rows, 2 * features, dtype=dtype)[..., ::2]
    w = torch.randn(features, width, dtype=dtype).t() / features
    y = torch.randint(classes, rows)
    y.view(-1)[1::3] = pick(0, -100)
    upstream = torch.randn(rows) if options["reduction"] == "none" else pick(1.0, 3.0, 0.0, -1.0)
    arguments = {"input": x, "linear_weight": w, "target": y, "cost": torch.rand(rows), **options}
    oracle.compare(
        kernels,
        lambda **given: linear_reject_loss(**given, gradient_samples=4000),
        oracle.linear_loss,
        arguments,
        ["input", "linear_weight", "linear_bias", "reject_logit", "cost"],
        upstream,
    )
    assert_sampled(kernels)


STARTS = 4096


def spread_draws(monkeypatch):
    """Evenly spaced starts in place of random ones: a mean over them is the expectation, nearly."""
    monkeypatch.setattr(
        sampling,
        "draw",
        lambda like: (
            ((torch.arange(len(like)) % STARTS + 0.5) * CERTAIN / STARTS).long().to(like.device)
        ),
    )


@seeded_cases(24)
def test_the_mean_over_all_draws_is_the_exact_gradient(kernels, monkeypatch):
    spread_draws(monkeypatch)
    with_tiles(monkeypatch, pick(16, 2048))
    classes, options = 30, random_options((1,), 30, torch.float32)
    x, w, y = layer(1, 5, classes)
    w = w[: classes + ("reject_logit" not in options)] / 2
    arguments = {"input": x, "linear_weight": w, "target": y, "cost": 0.2, **options}
    arguments |= {"linear_bias": torch.zeros(len(w)), "reduction": "mean"}

    def repeated(**given):
        for name in {"input", "target", "reject_logit"} & set(given):
            given[name] = given[name].expand(STARTS, *given[name].shape[1:])
        return linear_reject_loss(**given, gradient_samples=8)

    wanted = ["input", "linear_weight", "linear_bias", "reject_logit"]
    # Each class's share of the starts is within 1 / STARTS of its chance.
    oracle.compare(kernels, repeated, oracle.linear_loss, arguments, wanted, 3.0, 8 / STARTS)
    assert_sampled(kernels)


@pytest.mark.parametrize("options", [{}, {"phi": "gce"}, {"phi": "mae"}, {"label_smoothing": 0.2}])
def test_an_anchored_heads_gradient_is_unbiased(kernels, monkeypatch, options):
    spread_draws(monkeypatch)
    head, x, y = RejectHead(5, 30, 0.25, **options), torch.randn(1, 5) * 2, torch.tensor([3])
    want = torch.autograd.grad(oracle.head_loss(head, x, y, 0.25), [*head.linear.parameters()])
    head.to(kernels.device)
    x, y = (t.to(kernels.device).repeat_interleave(STARTS, 0) for t in (x, y))
    with head._class_layer()._replace(gradient_samples=8).source(x) as source:
        reject = torch.full_like(x[:, 0], 0.75).log()
        call = losses.check_loss(source, y, 0.25, reject, CHOW, head.options())
    got = torch.autograd.grad(losses.loss(call), [*head.linear.parameters()])
    assert call.route.samples == 8
    for pair in zip(got, want, strict=True):
        assert_near(*pair, tolerance=8 / STARTS)


def test_a_layers_statistics_are_sampled_too(kernels, monkeypatch):
    spread_draws(monkeypatch)
    x, w, _ = (t.to(kernels.device) for t in layer(1, 5, 30))
    rows = x.requires_grad_().expand(STARTS, 5)
    source = sources.from_layer(rows, w.requires_grad_(), None, 1.0, None, None, gradient_samples=8)
    row = losses.statistics(losses.check_statistics(source, None, 0, None, -100, "fused"))
    values = row.logsumexp().mean(), (x @ w.t()).logsumexp(1).sum()
    for pair in zip(*(torch.autograd.grad(value, (x, w)) for value in values), strict=True):
        assert_near(*pair, tolerance=8 / STARTS)
    assert_sampled(kernels)


def test_the_error_falls_with_the_samples_and_averages_out(device):
    x, w, y = (t.to(device) for t in layer(16, 8, 2000))
    exact, variances = torch.cat(gradients(x, w, y, None)), []
    for samples in (4, 16, 64, 256):
        draws = torch.stack([torch.cat(gradients(x, w, y, samples, seed)) for seed in range(32)])
        variances.append((draws - exact).square().sum() / 32)
        assert (draws.mean(0) - exact).square().sum() < 2 * variances[-1] / 32
    assert all(0 < later < earlier / 3 for earlier, later in itertools.pairwise(variances))


@pytest.mark.skipif(EMULATED, reason="the kernel is the CPU's")
@seeded_cases(40)
def test_the_kernel_picks_as_the_pytorch_form_does(backend):
    if backend.device != "cpu" or backend.name == "reference" or backend.one_read:
        pytest.skip("no such kernel")
    width, samples, dtype = pick(2, 63, 64, 65, 700), pick(1, 20, 600), pick(*oracle.DTYPES)
    u, y = (torch.randn(12, width) * pick(0, 1, 8)).to(dtype), torch.randint(width + 6, (12,))
    u[1, ::2], u[2], u[3, 0], u[4, -1], y[5] = -INF, -INF, NAN, INF, -100
    columns = Columns(1, 0, pick("none", "sum"), -100, 3, pick(1.0, 0.7), pick(0.0, 5.0))
    target, draws = pick(y, None), sampling.draw(u)
    softmax = sampling.softmax_of(reference.reduce(u, target, columns), target, width, columns)
    chances = Chances.of(softmax, width, columns, samples)
    found, cut = [], pick(1, width // 2)
    for sample in (cpu_only.sample, sampling.sample):
        picks, position = Picks.unwritten(u, 12, width, 0, samples).emptied(width), draws.clone()
        for start, tile in ((0, u[:, :cut]), (cut, u[:, cut:])):
            sample(
                tile,
                target,
                columns._replace(first_class=3 + start),
                chances,
                position,
                picks,
                start,
            )
        found.append((picks, position))
    (ours, our_end), (theirs, their_end) = found
    assert backend.ran("sample") and (their_end // CERTAIN <= theirs.drawn).all()
    assert ((our_end - their_end).abs() <= 2e-6 * their_end + width).all()
    # The two exponentials differ in their last bits, which may move a point to the next class.
    agree = ours.columns == theirs.columns
    assert (~agree).sum() <= 2
    same_bits(ours.values[agree], theirs.values[agree])


@pytest.mark.parametrize("draw", [0, CERTAIN - 1])
def test_a_flat_row_fills_its_slots_and_no_more(kernels, monkeypatch, draw):
    monkeypatch.setattr(sampling, "draw", lambda like: like.new_full((1,), draw, dtype=torch.int64))
    x, w, y = (t.to(kernels.device) for t in layer(1, 3, 50_000))
    _, d_weight = gradients(x, w * 0, y, 1000)
    assert 1001 <= d_weight[:, 0].count_nonzero() <= 1002  # with the label and the reject row
    assert d_weight.sum(0).norm() < 2.1e-3 * x.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_half_precision_only_rounds_the_float32_estimate(kernels, dtype, smoothing):
    x, w, y = (t.to(kernels.device) for t in layer(20, 19))
    x, w = x.round().clamp(-2, 2), w.mul(4).round() / 4  # logits that every dtype holds exactly
    want = gradients(x, w, y, label_smoothing=smoothing)
    got = gradients(x.to(dtype), w.to(dtype), y, label_smoothing=smoothing)
    with torch.autocast(kernels.device, dtype):
        same_bits(gradients(x, w, y, label_smoothing=smoothing), tuple(g.float() for g in got))
    for pair in zip(got, want, strict=True):
        assert_near(*pair, tolerance=torch.finfo(dtype).eps)
    assert_sampled(kernels)


def test_float16_keeps_what_the_loss_scale_saves(kernels):
    x, w, y = (t.to(kernels.device) for t in layer(dtype=torch.float16))

    def scaled(*arguments, **options):
        tiny = torch.full((200,), 2.0**-24, device=x.device)
        return linear_reject_loss(*arguments, **options, weight=tiny) * 2.0**24

    same_bits(*(gradients(x, w, y, reduction="sum", loss=f) for f in (scaled, linear_reject_loss)))


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "softcap": 4.0}, {"label_smoothing": 0.1}]
)
def test_an_ignored_row_reaches_nothing(kernels, options):
    x, w, y = (t.to(kernels.device) for t in layer())
    y[2] = -100
    want = gradients(x, w, y, **options)
    x[2] = NAN
    same_bits(gradients(x, w, y, **options), want)
    assert not want[0][2].any()
    for rows in (0, 9):
        assert not any(g.any() for g in gradients(x[:rows], w, y[:rows] * 0 - 100, **options))


@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_broken_row_shows_in_both_gradients(kernels, poison):
    x, w, y = (t.to(kernels.device) for t in layer())
    x[2, 0] = poison
    d_hidden, d_weight = gradients(x, w, y)
    assert d_hidden.isnan().any(1).tolist() == [row == 2 for row in range(9)]
    assert d_weight.isnan().any()


def test_masked_classes_get_nothing_and_a_level_changes_nothing(kernels):
    x, w, y = (t.to(kernels.device) for t in layer(classes=100))
    bias = torch.zeros(101, device=x.device).index_fill(0, torch.arange(50, 100).to(y), -INF)
    for softcap in (None, 3.0):
        d_hidden, d_weight = gradients(x, w, y % 50, linear_bias=bias, softcap=softcap)
        assert d_hidden.isfinite().all() and not d_weight[50:100].any()
    assert_near(*(gradients(x, w * 0, y % 50, linear_bias=bias + level)[1] for level in (1e8, 0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_seed_gives_the_same_bits_on_any_number_of_threads(dtype):
    x, w, y = layer(100, 40, 5000, dtype)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(gradients(x, w, y, 64, label_smoothing=0.1))
    finally:
        torch.set_num_threads(before)
    same_bits(found[1:], found[:-1])
    assert not torch.equal(gradients(x, w, y, 64, seed=1, label_smoothing=0.1)[0], found[0][0])


def test_chunks_and_tiles_change_no_pick(kernels, monkeypatch):
    x, w, y = (t.to(kernels.device) for t in layer(dtype=torch.float64))
    y[::4] = -100
    want = gradients(x, w, y)
    with_tiles(monkeypatch, 8)  # which leaves the reject row alone in the last
    for pair in zip(gradients(x, w, y, scratch_bytes=1), want, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_step_takes_one_product_and_makes_only_what_is_wanted(default_backend, frozen, reduction):
    x, w, y = (t.to(default_backend.device) for t in layer())
    want = gradients(x, w, y, reduction=reduction)[1 - frozen]
    leaf = (x, w)[1 - frozen].requires_grad_()
    torch.manual_seed(0)
    with FlopCounterMode(display=False) as counter:
        linear_reject_loss(x, w, y, 0.2, gradient_samples=16, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == 2 * 9 * 7 * (201 + Picks.slots(201, 1, 16))
    same_bits(leaf.grad, want)


def test_the_logits_are_made_once(monkeypatch):
    products, write = [], chunks.write_product
    monkeypatch.setattr(chunks, "write_product", lambda *args: products.append(write(*args)))
    monkeypatch.setattr(chunks, "add_product", None)
    x, w, y = layer(classes=191)
    gradients(x, w, y, reduction="none")
    assert len(products) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_alike_for_what_follows_the_loss(device, reentrant):
    x, w, y = (t.to(device) for t in layer())

    def region(x):
        rows = linear_reject_loss(x.tanh(), w, y, 0.2, gradient_samples=16, reduction="none")
        return nn.functional.dropout(rows).sum()

    found = []
    for run in (region, lambda x: checkpoint(region, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        (loss := run(leaf := x.clone().requires_grad_())).backward()
        found.append((loss, leaf.grad))
    same_bits(*found)


def test_backward_can_be_repeated_and_saved_tensors_restrided(device):
    x, w, y = (t.to(device) for t in layer())
    want = gradients(x, w, y)
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda t: torch.stack([t, t], -1)[..., 0]
    ):
        loss = linear_reject_loss(
            x.requires_grad_(), w.requires_grad_(), y, 0.2, gradient_samples=16
        )
    for _ in range(2):
        same_bits(torch.autograd.grad(loss, (x, w), retain_graph=True), want)


@pytest.mark.parametrize(
    "options",
    [
        {"phi": "least_squares"},
        {"samples": 201},
        {"backend": "reference"},
        {"phi": nn.MultiMarginLoss(reduction="none")},
    ],
)
def test_what_cannot_be_sampled_is_exact(options):
    x, w, y = layer()
    same_bits(gradients(x, w, y, **options), gradients(x, w, y, **options | {"samples": None}))


def test_second_derivatives_and_transforms_are_exact():
    x, w, y = layer(dtype=torch.float64)

    def ours(x):
        return linear_reject_loss(x, w, y, 0.2, gradient_samples=4)

    def theirs(x):
        return oracle.linear_loss(x, w, y, 0.2)

    assert_near(*(torch.autograd.functional.hvp(f, x, x)[1] for f in (ours, theirs)))
    assert_near(*(torch.func.grad(f)(x) for f in (ours, theirs)))


@pytest.mark.parametrize(
    ("samples", "error"),
    [
        (0, ValueError),
        (-1, ValueError),
        (16.0, TypeError),
        (True, TypeError),
        ("16", TypeError),
        (torch.tensor(16), TypeError),
    ],
)
def test_a_bad_number_of_samples_is_named(samples, error):
    x, w, y = layer()
    with pytest.raises(error, match="gradient_samples must be"):
        linear_reject_loss(x, w, y, 0.2, gradient_samples=samples)
    head = RejectHead(7, 200, 0.2)
    head.linear.register_forward_hook(lambda *_: None)
    with (
        pytest.raises(error, match="gradient_samples must be"),
        head._class_layer()._replace(gradient_samples=samples).source(x),
    ):
        pass


@pytest.mark.parametrize("label", [-1, 200, 201, 2**32])
def test_a_bad_target_raises(label):
    x, w, y = layer()
    with pytest.raises(IndexError, match="target must be"):
        gradients(x, w, y * 0 + label)


@pytest.mark.skipif(EMULATED, reason="the compiler is slow under sanitizers")
def test_one_compiled_graph_serves_any_rows_and_draws_afresh(device):
    torch.compiler.reset()
    compiled = torch.compile(linear_reject_loss, fullgraph=True, dynamic=True)
    for rows in (9, 12):
        x, w, y = (t.to(device) for t in layer(rows))
        y[0] = -100
        stance = (
            torch.compiler.set_stance("fail_on_recompile")
            if rows == 12
            else contextlib.nullcontext()
        )
        with stance:
            draws = torch.stack(
                [torch.cat(gradients(x, w, y, 16, seed % 32, compiled)) for seed in range(33)]
            )
        same_bits(draws[0], draws[32])
        errors = draws[:32] - torch.cat(gradients(x, w, y, None))
        assert 0 < errors.mean(0).square().sum() < 2 * errors.square().sum() / 32**2


@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_the_pytorch_form_reads_no_value(softcap):
    """Meta tensors have none, so a GPU need not be waited for."""
    x, w, y = (t.to("meta") for t in layer())
    tensors, columns = Layer(x, w, w[:, 0]), Columns(1, 1, "sum", -100, softcap=softcap)
    rule = Sampling(16, sampling.draw(x))
    table, softmax, picks = sampled.reduce(tensors, y, columns, 1 << 16, rule, watch=None)
    wanted = PerTensor(True, True, True)
    found = sampled.expand(tensors, y, columns, 16, softmax, picks, table, wanted)
    assert [g.shape for g in found] == [t.shape for t in tensors]


def operator_calls():
    x, w, y = layer(4, 3, 20)
    columns, draws = pack_columns(Columns(1, 1, "none", -100)), sampling.draw(x)
    table, softmax, picked, logits = ops.sampled_reduce(x, w, None, 1 << 20, y, 5, draws, *columns)
    learnt = (x.clone().requires_grad_(), w.clone().requires_grad_(), None, 1 << 20)
    return {
        "sampled_reduce": (x, w, None, 1 << 20, y, 5, draws, *columns),
        "sampled_expand": (
            x,
            w,
            None,
            [True, True, False],
            picked,
            logits,
            y,
            5,
            softmax,
            table,
            *columns,
        ),
        "sampled_statistics": (*learnt, y, 5, draws, *columns),
    }


@pytest.mark.parametrize("name", ["sampled_reduce", "sampled_expand", "sampled_statistics"])
def test_the_operators_are_sound_and_check_what_the_kernels_trust(name):
    operator, good = getattr(ops, name).default, operator_calls()[name]
    assert set(torch.library.opcheck(operator, good).values()) == {"SUCCESS"}
    for i, value in enumerate(good):
        if isinstance(value, torch.Tensor):
            for bad in (value.detach()[..., :1], value.detach().short()):
                with pytest.raises((ValueError, TypeError)):
                    operator(*good[:i], bad, *good[i + 1 :])


@pytest.mark.skipif(EMULATED, reason="the kernel is the CPU's")
def test_picks_outside_the_layer_are_passed_over():
    x, w, bias, wanted, picked, *rest = operator_calls()["sampled_expand"]
    wild = torch.tensor([-1, 21, -(2**31), 2**31 - 1]).int()[torch.randint(4, picked.shape)]
    assert not any(g.any() for g in ops.sampled_expand(x, w, bias, wanted, wild, *rest))
