"""The kernels for soft targets: probabilities, and a few weighted labels a row."""

import os

import oracle
import pytest
import torch
import torch.nn.functional as F
from conftest import CUDA, EMULATED, INSTRUCTION_SETS, ONE_READ, make_backend
from oracle import DTYPES, INF, NAN, PHIS, REDUCTIONS, assert_near, pick, seeded_cases

from reject_ops import RejectHead, WeightedLabels, linear_reject_loss, reject_loss
from reject_ops._core.objective import Objective
from reject_ops._core.table import Columns
from reject_ops._kernels.native import Task
from reject_ops._ops import packing

on_the_host = pytest.mark.skipif(EMULATED, reason="CUDA asserts instead, and reads twice")
KINDS = ["probabilities", "labels"]


@pytest.fixture(params=[*INSTRUCTION_SETS, CUDA, *ONE_READ])
def kernels(request, monkeypatch):
    return make_backend(request.param, monkeypatch)


def ours(input, target, cost, shares=None, **options):
    target = target if shares is None else WeightedLabels(target, shares)
    return reject_loss(input, target, cost, **options)


def formula(
    input, target, cost, shares=None, *, phi="ce", q=None, reject_logit=None, anchored=False,
    weight=None, reduction="mean", label_smoothing=0.0,
):  # fmt: skip
    """In float64 from Φ at every entry, for classes along dimension 1."""
    u, target = input.double().movedim(1, -1), target.movedim(1, -1)
    counted = torch.ones(u.shape[:-1], dtype=torch.bool)
    if shares is not None:
        real = target != -100
        counted, shares = real.any(-1), torch.where(real, shares.movedim(1, -1), 0).double()
        u = torch.where(counted[..., None], u, 0)
    if reject_logit is not None:
        reject = torch.where(counted, reject_logit, 0) + (u.logsumexp(-1) if anchored else 0)
        u = torch.cat([u, reject[..., None]], -1)
    if shares is not None:
        target = torch.zeros_like(u[..., 1:]).scatter_add(-1, target * real, shares)
    t = target.double() * (1 if weight is None else weight.double())
    mass = torch.where(counted, 1 - torch.as_tensor(cost, dtype=torch.float64), 0)
    t = torch.cat([t, (mass * t.sum(-1))[..., None]], -1)
    if label_smoothing:
        t = (1 - label_smoothing) * t + label_smoothing * t.mean(-1, keepdim=True)
    q = {"gce": 0.7 if q is None else float(q), "mae": 1}.get(phi, 0)
    if phi in ("squared", "least_squares"):
        scores = u.softmax(-1) if phi == "squared" else u
        terms = scores.square().sum(-1, keepdim=True) + 1 - 2 * scores
    else:
        log_p = torch.where((t == 0) & (u == -INF), 0, u.log_softmax(-1))
        terms = (1 - (q * log_p).exp()) / q if q else -log_p
    losses = (t * terms).sum(-1)
    if reduction == "none":
        return losses
    return losses.sum() / (counted.sum() if reduction == "mean" else 1)


def check(backend, input, target, cost=0.2, upstream=1.0, wanted=("input",), **options):
    """`target` is probabilities, or labels and their weights."""
    target, shares = target if isinstance(target, tuple) else (target, None)
    arguments = {"input": input, "target": target, "cost": cost, "shares": shares, **options}
    results = oracle.compare(backend, ours, formula, arguments, [*wanted, "reject_logit"], upstream)
    assert backend.ran("soft_forward")
    return results


def target_for(kind, shape, classes, count=3):
    """For logits of `shape`. Labels repeat, and are padded with weights of NaN."""
    if kind == "probabilities":
        return torch.randn(shape[0], classes, *shape[2:]).mul(2).softmax(1)
    labels = torch.randint(classes, (shape[0], count, *shape[2:]))
    labels[:, -1] = torch.where(torch.rand(labels[:, 0].shape) < 0.3, labels[:, 0], labels[:, -1])
    padding = torch.rand(labels.shape) < 0.2
    padding.movedim(1, -1)[(0,) * (len(shape) - 1)] = False
    return labels.masked_fill(padding, -100), torch.rand(labels.shape).masked_fill(padding, NAN)


def relaid(x):
    """The same values, with other strides or at an odd address."""
    wide = torch.cat([x[:, :1], x, x], 1)
    spread = x.repeat_interleave(2, 1)[:, ::2]
    moved = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return pick(x, wide[:, 1 : 1 + x.shape[1]], spread, moved, x.mT.contiguous().mT)


@pytest.mark.parametrize("kind", KINDS)
@seeded_cases(60)
def test_random_options_match_the_formula(kernels, kind):
    phi, dtype, reduction = pick(*PHIS, "ce"), pick(*DTYPES), pick(*REDUCTIONS)
    classes, rest = pick(1, 2, 7, 17, 40, 97, 600), pick((), (), (), (5,), (2, 9))
    rows = (pick(1, 3, 3 if rest else 43), *rest)
    options = {"phi": phi, "reduction": reduction, "weight": pick(None, torch.rand(classes))}
    if phi == "ce":
        options["label_smoothing"] = pick(0.0, 0.2, 1.0)
    if phi == "gce":
        options["q"] = pick(0.0, 1e-6, 0.3, torch.tensor(0.5))
    if pick(True, False):
        options["reject_logit"] = torch.randn(rows).to(torch.promote_types(dtype, torch.float32))
        options["anchored"] = phi != "least_squares" and classes > 1 and pick(True, False)
    shape = (rows[0], classes + ("reject_logit" not in options), *rest)
    u, target = torch.randn(shape).mul(pick(1, 4)).to(dtype), target_for(kind, shape, classes)
    wanted = ["input"]
    if kind == "probabilities":
        target = relaid(target.to(pick(dtype, torch.float32, torch.bfloat16)))
        wanted = pick(["input"], ["input", "target"], ["target"])
    else:
        u.movedim(1, -1)[(target[0] == -100).all(1)] = NAN
    upstream = torch.randn(rows) if reduction == "none" else 48.0
    check(kernels, relaid(u), target, pick(0.25, torch.rand(rows)), upstream, wanted, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape", [(3, 70001), (1, 33001), (1, 2101, 9), (1100, 4), (70, 35), (2, 3, 600)]
)
def test_rows_in_parts_and_in_many_tiles(kernels, kind, shape):
    u = torch.randn(shape) + torch.linspace(0, 9, shape[1]).view(-1, *[1] * (len(shape) - 2))
    target = target_for(kind, shape, shape[1] - 1, count=70)
    for options in ({"phi": "squared"}, {"phi": "gce"}, {"label_smoothing": 0.1}):
        check(kernels, u, target, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_boundary_of_a_row(kernels, dtype):
    for classes in (*range(1, 19), *range(63, 74), *range(95, 105), 511, 512, 513, 1024):
        u, phi = torch.randn(3, classes + 1).to(dtype), pick("ce", "least_squares")
        t = target_for("probabilities", u.shape, classes).to(pick(dtype, torch.float32))
        check(kernels, u, t, phi=phi, wanted=["input", "target"])


@pytest.mark.parametrize("classes", [9, 300])
@pytest.mark.parametrize("phi", oracle.SOFTMAX_PHIS)
def test_peaked_rows_keep_their_digits(kernels, classes, phi):
    u, y = oracle.problem(6, classes)
    u, other = oracle.peaked(u, y, 1 - 1e-4).float(), (y + 1) % classes
    for labels, weights in (([y, y], [0.5, 0.5]), ([other, y], [1e-5, 1]), ([other, y], [1, 0])):
        few = torch.stack(labels, 1), torch.tensor(weights).float().expand(6, 2)
        check(kernels, u, few, 1.0, phi=phi)
        check(kernels, u, torch.zeros(6, classes).scatter_add(1, *few), 1.0, phi=phi)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("phi", PHIS)
def test_classes_that_tie_for_the_largest_logit(kernels, kind, phi):
    for classes in (5, 1200):
        u = torch.randint(2, (4, classes + 1)).float()
        check(kernels, u, target_for(kind, u.shape, classes), phi=phi)


@pytest.mark.parametrize("classes", [8, 1100])
@pytest.mark.parametrize("phi", oracle.SOFTMAX_PHIS)
def test_a_masked_class_counts_only_if_it_has_a_share(kernels, classes, phi):
    u, labels = torch.randn(3, classes + 1), torch.tensor([0, classes - 1]).expand(3, 2)
    u[:, : classes // 2], u[2, :classes] = -INF, -INF
    weights = torch.tensor([[0, 1], [0.5, 0.5], [0, 0]])
    dense = torch.zeros(3, classes).scatter(1, labels, weights)
    for target in ((labels, weights), dense):
        losses, _ = check(kernels, u, target, phi=phi, reduction="none")
        assert losses.isinf().tolist() == [False, phi == "ce", False]
    t = dense[:1].to(kernels.device).requires_grad_()
    reject_loss(u[:1].to(kernels.device), t, 0.2, phi=phi, backend="fused").backward()
    assert t.grad.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_logit_spoils_its_own_row_alone(kernels, kind, bad):
    for classes in (6, 200):
        u, target = torch.randn(4, classes + 1), target_for(kind, (4,), classes)
        u[0, 2] = bad
        u, target = u.to(kernels.device), on(kernels.device, target)
        losses = reject_loss(u, target, 0.2, reduction="none", backend="fused")
        assert losses.isnan().tolist() == [True, False, False, False]


def on(device, target):
    return tuple(x.to(device) for x in target) if isinstance(target, tuple) else target.to(device)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_and_many_dimensions(kernels, kind):
    shape = (2, 4, 2, 1, 3, 2, 2)
    u = torch.randn(shape[::-1]).permute(*range(6, -1, -1))
    wanted = ["input", "target"] if kind == "probabilities" else ["input"]
    check(kernels, u, target_for(kind, shape, 3), wanted=wanted)
    none = torch.zeros(0, 3) if kind == KINDS[0] else (torch.zeros(0, 2).long(), torch.zeros(0, 2))
    assert check(kernels, torch.zeros(0, 4), none)[0].isnan()
    padding = torch.full((2, 2), -100), torch.ones(2, 2)
    assert not check(kernels, torch.randn(2, 4), padding, reduction="sum")[1].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [5, 150])
@pytest.mark.parametrize(
    "options", [{"phi": "gce"}, {"phi": "mae"}, {"phi": "squared"}, {"label_smoothing": 0.2}]
)
def test_a_head_with_a_scale_and_a_cap(kernels, kind, classes, options):
    head = RejectHead(4, classes, 0.2, logit_scale=1.5, softcap=3.0, **options)
    torch.nn.init.normal_(head.reject.weight)
    head, x = head.to(kernels.device), torch.randn(9, 4, device=kernels.device) * 4
    target, results = on(kernels.device, target_for(kind, (9,), classes)), []
    leaves = [x.requires_grad_(), *head.reject.parameters()]
    leaves += [target.requires_grad_()] if kind == "probabilities" else []
    for head.backend, dtype in (("auto", torch.float32), ("reference", torch.float64)):
        value = head.to(dtype)(x.to(dtype), target)
        results.append((value, *torch.autograd.grad(value, leaves, allow_unused=True)))
    for got, want in zip(*results, strict=True):
        assert_near(got, want)
    assert kernels.ran("soft_forward")


@pytest.mark.parametrize("kind", KINDS)
def test_the_reject_column_is_scaled_and_capped_too(kernels, kind):
    u, target = torch.randn(5, 131, requires_grad=True), target_for(kind, (5,), 130)
    options = {"logit_scale": 2.0, "softcap": 3.0}
    placed = (on(kernels.device, x) for x in (u, torch.eye(131), target))
    got = linear_reject_loss(*placed, 0.2, **options)
    parts = (target[0], 0.2, target[1]) if kind == "labels" else (target, 0.2)
    want = formula(oracle.linear_logits(u, torch.eye(131), **options), *parts)
    oracle.assert_same_with_gradient(got, want, u)
    assert kernels.ran("soft_forward")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(20, 12), (5, 1031), (2, 20, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_place_gives_the_same_bits(kernels, kind, shape, dtype):
    leaf = torch.randn(shape, device=kernels.device).to(dtype).requires_grad_()
    target, results = on(kernels.device, target_for(kind, shape, shape[1] - 1)), []
    leaves = [leaf, target.requires_grad_()] if kind == "probabilities" else [leaf]
    for inplace in (False, True):
        u = leaf * 1
        value = reject_loss(u, target, 0.2, phi="gce", inplace=inplace, backend="fused")
        results.append(torch.autograd.grad(value, leaves))
        assert torch.equal(u, results[-1][0]) == inplace
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_the_host
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3000, 11), (70, 1001), (2, 70001), (3, 70001)])
def test_any_thread_count_gives_the_same_bits(kind, shape):
    u, target = torch.randn(shape, requires_grad=True), target_for(kind, shape, shape[1] - 1)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 2):
            torch.set_num_threads(threads)
            value = reject_loss(u, target, 0.2)
            results.append((value, *torch.autograd.grad(value, u)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@on_the_host
@pytest.mark.parametrize("kind", KINDS)
def test_an_upstream_gradient_that_was_not_expected_is_still_applied(kind):
    u, target = torch.randn(4, 200, requires_grad=True), target_for(kind, (4,), 199)
    found = [
        torch.autograd.grad(reject_loss(u, target, 0.2), u, torch.tensor(upstream))[0]
        for upstream in (1.0, 1.0, 1.0, 4.0)
    ]
    assert torch.equal(found[3], 4 * found[0])


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_and_batched_backward(kind):
    u, r = (torch.randn(*s, dtype=torch.float64, requires_grad=True) for s in ((3, 4), (3,)))
    target = target_for(kind, (3,), 4)
    inputs = (u, r, target.double().requires_grad_()) if kind == "probabilities" else (u, r)

    def loss(u, r, target=target):
        return reject_loss(u, target, 0.2, reject_logit=r, reduction="none", backend="fused")

    assert torch.autograd.gradcheck(loss, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)


@pytest.mark.skipif(EMULATED, reason="the compiler is slow under sanitizers")
@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_graph_runs_the_kernels(device, monkeypatch, kind):
    torch.compiler.reset()
    backend, results = make_backend(device, monkeypatch), []
    u, r = torch.randn(6, 5, 3, device=device), torch.randn(6, 3, device=device)
    target = on(device, target_for(kind, u.shape, 5))
    leaves = [x.requires_grad_() for x in (u, r, *[target] * (kind == "probabilities"))]

    def loss(u, r, target):
        return reject_loss(u, target, 0.2, reject_logit=r, backend="fused")

    for function in (torch.compile(loss, fullgraph=True, backend="aot_eager"), loss):
        value = function(u, r, target)
        results.append((value, *torch.autograd.grad(value, leaves)))
        assert backend.ran("soft_forward", "soft_expand")
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_meta_tensors(kind):
    u = torch.empty(6, 5, 3, device="meta", dtype=torch.bfloat16, requires_grad=True)
    target = on("meta", target_for(kind, u.shape, 4))
    value = reject_loss(u, target, 0.2, reduction="none", backend="fused")
    (gradient,) = torch.autograd.grad(value.sum(), u)
    assert (value.shape, value.dtype, gradient.shape) == ((6, 3), torch.float32, u.shape)


@on_the_host
@pytest.mark.parametrize("kind", KINDS)
def test_the_operators_keep_their_contracts_and_check_their_arguments(kind):
    u, target, ops = torch.randn(6, 5), target_for(kind, (6,), 4), torch.ops.reject_ops
    target, shares = (target[0], target[1].nan_to_num()) if kind == "labels" else (target, None)
    objective = Objective("ce", 0.2, 0.0, None, -100, "mean", 0.0)
    task = (shares, *packing.pack_task(Task(target, None, Columns(1, 1, "none", -100), objective)))
    loss, table, divisor, slots = ops.soft_loss(u, *task)
    rest = (loss, divisor, True, shares is None, *task)
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(ops.soft_loss.default, (u, *task), **checks)
    torch.library.opcheck(ops.soft_expand.default, (u, table, slots, *rest), **checks)
    with pytest.raises(ValueError, match="target must be"):
        ops.soft_loss(u[1:], *task)
    with pytest.raises(ValueError, match="table must be"):
        ops.soft_expand(u, table[1:], slots, *rest)


@on_the_host
@pytest.mark.parametrize("shape", [(9, 6), (3, 600), (1, 40000), (2, 6, 9)])
def test_values_out_of_range_are_named(kernels, shape):
    u, classes = torch.randn(shape), shape[1] - 1
    labels, weights = target_for("labels", shape, classes)
    dense = target_for("probabilities", shape, classes)

    def changed(x, value):
        x = x.clone()
        x.view(-1)[0] = value
        return x

    cases = [
        (ValueError, "target must hold probabilities", changed(dense, 1.02), 0.2),
        (ValueError, "target must hold probabilities", changed(dense, -0.02).flip(0, 1), 0.2),
        (ValueError, "weights must hold probabilities", (labels, changed(weights, 1.02)), 0.2),
        (ValueError, "weights must hold probabilities", (labels, changed(weights, -0.02)), 0.2),
        (IndexError, "reject logit", (changed(labels, classes), weights), 0.2),
        (IndexError, "target must be in", (changed(labels, -1), weights), 0.2),
        (ValueError, "cost must be", dense, torch.full(u[:, 0].shape, 2.0)),
        (ValueError, "cost must be", (labels, weights), torch.tensor(-1.0)),
    ]
    for error, message, target, cost in cases if kernels.device == "cpu" else ():
        with pytest.raises(error, match=message):
            reject_loss(u, target, cost, backend="fused")
    check(kernels, u, changed(dense, -0.005))
    check(kernels, u, (labels, changed(weights, 1.005)))


@pytest.mark.skipif(not (EMULATED or torch.cuda.is_available()), reason="no GPU")
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("torch.full((1, 5), 2.0)", "target must hold probabilities"),
        ("torch.tensor([[0, 5]]), torch.ones(1, 2)", "reject logit"),
        ("torch.tensor([[0, 1]]), -torch.ones(1, 2)", "weights must hold probabilities"),
    ],
)
def test_cuda_asserts_with_a_message(target, message):
    result = oracle.run_python(
        f"""
import conftest, torch, reject_ops
with torch.device("cpu" if conftest.EMULATED else "cuda"):
    print(reject_ops.reject_loss(torch.randn(1, 6), ({target}), 0.2, backend="fused"))
""",
        cwd=os.path.dirname(__file__),
    )
    assert result.returncode != 0 and message in result.stderr + result.stdout


@on_the_host
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_gradient_is_as_large_as_half_precision_logits(kind):
    u = torch.randn(64, 1001).bfloat16().requires_grad_()
    target = F.one_hot(torch.arange(64), 1000).float()
    target = target if kind == "probabilities" else target_for(kind, u.shape, 1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        reject_loss(u, target, 0.2).backward()
    assert sum(event.self_cpu_memory_usage >= u.nbytes / 2 for event in profile.events()) == 1
