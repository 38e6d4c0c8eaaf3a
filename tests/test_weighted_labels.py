"""Targets of a few labels a row."""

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
    pick,
    seeded_cases,
)
from torch import nn

from reject_ops import (
    FromLogProb,
    RejectHead,
    RejectLoss,
    WeightedLabels,
    linear_defer_loss,
    linear_reject_loss,
    linear_row_statistics,
    reject_loss,
)
from reject_ops._kernels import chunks

FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)
HINGE = nn.MultiMarginLoss(reduction="none")


def target_of(rows, classes, count):
    """With repeats, padding whose weight is NaN, and an ignored first row."""
    labels, weights = torch.randint(classes, (*rows, count)), torch.rand(*rows, count)
    labels[torch.rand(labels.shape) < 0.2] = -100
    labels.view(-1, count)[0] = -100
    return labels, weights.masked_fill(labels == -100, NAN)


def options_for(phi, rows, classes):
    options = {"phi": phi, "weight": pick(None, torch.rand(classes))}
    if phi == "ce":
        options["label_smoothing"] = pick(0.0, 0.2)
    if pick(True, False):
        options["reject_logit"] = torch.randn(rows, requires_grad=True)
        options["anchored"] = phi != "least_squares" and pick(True, False)
    return options


@pytest.mark.parametrize("phi", [*PHIS, FOCAL, HINGE])
@seeded_cases(8)
def test_on_logits(default_backend, phi):
    backend = "auto" if phi is HINGE else default_backend.name
    options, reduction = options_for(phi, (4, 3), 9), pick(*REDUCTIONS)
    u = torch.randn(4, 9 + ("reject_logit" not in options), 3).to(pick(*oracle.DTYPES))
    u[0, :, 0], (labels, weights) = NAN, target_of((4, 3), 9, pick(1, 2, 12))
    cost = torch.rand(4, 3)
    leaves = [u.requires_grad_(), *pick([], [weights.requires_grad_], [cost.requires_grad_])]
    leaves = [leaf() if callable(leaf) else leaf for leaf in leaves]
    leaves += [options["reject_logit"]] if "reject_logit" in options else []

    def one_label(y):
        return oracle.loss(wide, y, cost, reduction="none", **options)

    wide = u.double()
    want = oracle.mixed(one_label, labels, weights, reduction)
    placed = {
        k: v.to(default_backend.device) if torch.is_tensor(v) else v for k, v in options.items()
    }
    u_, labels_, weights_, cost_ = (
        t.to(default_backend.device) for t in (u, labels.mT, weights.mT, cost)
    )
    target = WeightedLabels(labels_, weights_)
    got = reject_loss(u_, target, cost_, reduction=reduction, backend=backend, **placed)
    assert_near(got, want, 1e-5)
    upstream = torch.randn(want.shape)
    exact = torch.autograd.grad(want, [wide, *leaves[1:]], upstream.double())
    for pair in zip(torch.autograd.grad(got, leaves, upstream.to(got)), exact, strict=True):
        assert_near(*pair, 1e-5 if u.dtype == torch.float64 else None)


@pytest.mark.parametrize("phi", [*PHIS, FOCAL, HINGE])
@seeded_cases(8)
def test_through_a_layer(monkeypatch, device, phi):
    monkeypatch.setattr(chunks, "CPU_TILING", chunks.CPU_TILING._replace(classes=4))
    options, reduction = options_for(phi, (4, 5), 9), pick(*REDUCTIONS)
    width = 9 + ("reject_logit" not in options)
    x, w, b = (torch.randn(*shape) for shape in ((4, 5, 6), (width, 6), (width,)))
    x[0, 0], (labels, weights) = NAN, target_of((4, 5), 9, pick(1, 2, 12))
    leaves = [t.requires_grad_() for t in (x, w, b)]
    options |= {"linear_bias": b, "softcap": pick(None, 3.0), "logit_scale": 0.5}
    if pick(True, False):
        options["logit_scale"] = torch.tensor(0.5, requires_grad=True)
        leaves.append(options["logit_scale"])

    def one_label(y):
        return oracle.linear_loss(x, w, y, 0.2, reduction="none", **options)

    want = oracle.mixed(one_label, labels, weights, reduction)
    placed = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    x_, w_, *target = (t.to(device) for t in (x, w, labels, weights))
    got = linear_reject_loss(
        x_, w_, tuple(target), 0.2, reduction=reduction, scratch_bytes=3000, **placed
    )
    assert_near(got, want)
    upstream = torch.randn(want.shape)
    found = (torch.autograd.grad(value, leaves, upstream.to(value)) for value in (got, want))
    assert_near(*(torch.cat([g.flatten() for g in gradients]) for gradients in found))


@pytest.mark.parametrize(
    "options",
    [
        *({"phi": phi} for phi in PHIS),
        {"label_smoothing": 0.1},
        {"label_smoothing": 0.1, "weight": torch.arange(9.0)},
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("total", [1.0, 0.4])
def test_a_head_gives_the_loss_of_the_probabilities(options, reduction, total):
    head = RejectHead(6, 9, 0.2, reduction=reduction, scratch_bytes=3000, **options)
    x, labels, weights = (
        torch.randn(20, 6),
        torch.randint(9, (20, 2)),
        torch.tensor([0.7, 0.3]) * total,
    )
    probs = (F.one_hot(labels, 9) * weights[:, None]).sum(1)
    nn.init.normal_(head.reject.weight)
    got, decision = head(x.requires_grad_(), WeightedLabels(labels, weights), return_decision=True)
    assert_same_with_gradient(got, head(x, probs), head.linear.weight, x)
    assert torch.equal(decision.label, head(x).label)


@pytest.mark.parametrize("phi", [*oracle.SOFTMAX_PHIS, FromLogProb(lambda x: x * (x - 1))])
def test_peaked_rows_and_masked_labels_of_weight_zero(default_backend, phi):
    u, y = oracle.problem(6, 50)
    u[:, 0], y = -INF, y.clamp(min=1)
    u = oracle.peaked(u, y).float().requires_grad_()
    target = torch.stack([0 * y, y, y], 1), torch.tensor([0, 0.5, 0.5])
    target = WeightedLabels(*(t.to(default_backend.device) for t in target))
    got = RejectLoss(1.0, phi=phi, backend=default_backend.name)(
        u.to(default_backend.device), target
    )
    assert_same_with_gradient(got, oracle.loss(u, y, 1.0, phi=phi), u)


@pytest.mark.parametrize("phi", ["ce", FOCAL])
def test_nothing_as_large_as_the_logits_is_made_in_place(phi):
    u = torch.randn(64, 20001, requires_grad=True)
    logits, target = u * 1, WeightedLabels(torch.randint(20000, (64, 4)), torch.tensor(0.25))
    with oracle.peak_bytes() as peak:
        torch.autograd.grad(reject_loss(logits, target, 0.2, phi=phi, inplace=True), logits)
    assert peak[0] < u.nbytes / 10


@pytest.mark.parametrize("phi", ["squared", FOCAL])
def test_second_derivatives_and_compiling(phi):
    x, w = (torch.randn(*shape).double().requires_grad_() for shape in ((4, 2), (5, 2)))
    target = WeightedLabels(*target_of((4,), 4, 3))

    def losses(x, w):
        on_logits = reject_loss(x @ w.t(), target, 0.2, phi=phi)
        return on_logits + linear_reject_loss(x, w, target, 0.3, phi=phi, scratch_bytes=500)

    assert torch.autograd.gradgradcheck(losses, (x, w), fast_mode=True)
    compiled = torch.compile(losses, fullgraph=True, backend="aot_eager")
    assert_same_with_gradient(compiled(x, w), losses(x, w), x, w)


@pytest.mark.parametrize("phi", ["ce", FOCAL, HINGE])
@pytest.mark.parametrize("layer", [False, True])
def test_bad_targets_are_named(phi, layer):
    u, labels, weights = torch.randn(4, 6), torch.randint(5, (4, 2)), torch.tensor([0.9, 0.1])
    beyond = labels.clone()
    beyond[2, 1] = 5
    for error, message, target in [
        (IndexError, "last column", (beyond, weights)),
        (IndexError, "got -1", (labels.masked_fill(beyond == 5, -1), weights)),
        (ValueError, "probabilities", (labels, weights.log())),
        (TypeError, "Labels come first", u.softmax(1).topk(2)),
        (ValueError, r"must be \(4, M\)", (labels[:, 0], weights)),
        (ValueError, "must broadcast", (labels, torch.ones(4))),
        (TypeError, "weights must be a tensor", (labels, 0.5)),
    ]:
        with pytest.raises(error, match=message):
            if layer:
                linear_reject_loss(u, torch.eye(6), target, 0.2, phi=phi)
            else:
                reject_loss(u, target, 0.2, phi=phi)


@pytest.mark.parametrize("kind", ["labels", "experts", "statistics"])
@pytest.mark.parametrize("tiling", ["CPU_TILING", "GPU_TILING"])
def test_a_sampled_gradient_that_keeps_every_class_is_exact(monkeypatch, device, kind, tiling):
    """All but 8 classes are masked, and the rows are flat, so 60 samples keep the rest."""
    monkeypatch.setattr(chunks, "CPU_TILING", getattr(chunks, tiling)._replace(classes=64))
    x, w = torch.randn(20, 4, device=device), torch.randn(130, 4, device=device) / 10
    bias = torch.zeros(130, device=device)
    bias[8:-3] = -INF
    labels, weights = (t.to(device) for t in target_of((20,), 8, 3))
    right, leaves = torch.rand(20, 3, device=device), [t.requires_grad_() for t in (x, w, bias)]

    def loss(samples):
        options = {"linear_bias": bias, "gradient_samples": samples, "softcap": 3.0}
        if kind == "labels":
            return linear_reject_loss(x, w, (labels, weights), 0.2, phi="gce", **options)
        if kind == "experts":
            return linear_defer_loss(x, w, labels[:, 0], right, consult_cost=0.1, **options)
        return linear_row_statistics(x, w, labels[:, 0], tail=3, **options).log_probs()

    assert_same_with_gradient(loss(60), loss(None), *leaves)
    rough = torch.autograd.grad(loss(2).sum(), w)[0] - torch.autograd.grad(loss(None).sum(), w)[0]
    assert rough.abs().max() > 1e-4


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("compiler", "reduction"), [("aot_eager", "mean"), ("eager", "sum")])
def test_a_compiled_head_runs_a_soft_target_as_one_operator(device, dense, compiler, reduction):
    options = {"anchored": False, "reduction": reduction, "weight": torch.rand(9), "softcap": 3.0}
    head = RejectHead(6, 9, 0.2, phi="gce", scratch_bytes=3000, **options).to(device)
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (20, 45):
        x, cost = torch.randn(rows, 6, device=device), torch.rand(rows, device=device)
        target = WeightedLabels(*(t.to(device) for t in target_of((rows,), 9, 3)))
        if dense:
            target = torch.rand(rows, 9, device=device).double()
        else:
            x[0] = NAN
        leaves = [x.requires_grad_(), *head.parameters()]
        with torch._dynamo.config.patch(error_on_recompile=rows > 20):
            values = [f(x, target, cost) for f in (compiled, head)]
        assert_near(*values)
        order = compiler == "eager"
        found = [torch.autograd.grad(3 * v, leaves, create_graph=order) for v in values]
        if order:
            found = [(*g, *torch.autograd.grad(g[0].square().sum(), x)) for g in found]
        for pair in zip(*found, strict=True):
            assert_near(*pair)


def test_a_vector_of_weights_has_one_for_each_label():
    u, labels = torch.randn(3, 6, 2, 2), torch.randint(5, (3, 2, 2, 2))
    weights = torch.tensor([0.9, 0.1])
    want = oracle.mixed(
        lambda y: oracle.loss(u, y, 0.2, reduction="none"), labels.movedim(1, -1), weights
    )
    assert_near(reject_loss(u, WeightedLabels(labels, weights), 0.2), want)
