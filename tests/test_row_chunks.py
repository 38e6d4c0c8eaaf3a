"""What needs whole rows runs through a layer by chunks of them: any Φ, and called layers."""

import copy
import platform

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import NAN, REDUCTIONS, assert_near, assert_same_with_gradient, pick, seeded_cases
from torch import nn
from torch.utils.checkpoint import checkpoint

from reject_ops import RejectHead, WeightedLabels, linear_reject_loss, reject_loss
from reject_ops._kernels import chunks
from reject_ops._kernels.heap import Heap
from reject_ops._kernels.loading import modules


def cross_entropy(u, y):
    return F.cross_entropy(u, y, reduction="none")


class Heated(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, u, y):
        return cross_entropy(u / self.temperature, y)


class Adapted(nn.Module):
    def __init__(self, features=6, classes=30, before=None):
        super().__init__()
        self.in_features, self.out_features, self.calls = features, classes, []
        self.base, self.before = nn.Linear(features, classes), before or nn.Identity()
        self.down, self.up = nn.Linear(features, 2, False), nn.Linear(2, classes, False)
        self.base.requires_grad_(False)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            self.calls.append(x.shape)
        return self.base(x) + self.up(self.down(self.before(x)))


class Centred(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x - x.mean(self.dim, keepdim=True)


def layer(rows=40, features=6, width=31, dtype=torch.float32):
    shapes = (rows, features), (width, features), (width,)
    tensors = [torch.randn(*shape).to(dtype).requires_grad_() for shape in shapes]
    return *tensors, torch.randint(width - 1, (rows,))


@pytest.fixture
def products(monkeypatch):
    """The rows of each product that makes logits."""
    rows, write = [], chunks.write_logits
    monkeypatch.setattr(
        chunks, "write_logits", lambda out, *a: rows.append(len(out)) or write(out, *a)
    )
    monkeypatch.setattr("reject_ops._kernels.products._has_onednn", lambda: False)
    return rows


@pytest.mark.parametrize("tiling", ["CPU_TILING", "GPU_TILING"])
@seeded_cases(25)
def test_a_callable_with_every_option(monkeypatch, device, tiling):
    monkeypatch.setattr(chunks, "CPU_TILING", getattr(chunks, tiling)._replace(classes=64))
    rows, width, separate = pick(1, 7, 40), pick(2, 31, 150), pick(True, False)
    x, w, b, y = layer(rows, width=width)
    with torch.no_grad():
        x[1::3], y[1::3] = NAN, -100
    cost, weight = torch.rand(rows), torch.rand(width - 1 + separate)
    options = {"phi": pick(cross_entropy, Heated()), "linear_bias": b, "weight": weight}
    options |= {"reduction": pick(*REDUCTIONS), "softcap": pick(None, 3.0)}
    leaves = [x, w, b, *getattr(options["phi"], "parameters", list)()]
    leaves += [t.requires_grad_() for t in pick([], [], [cost], [weight])]
    if separate:
        options |= {
            "reject_logit": torch.randn(rows, requires_grad=True),
            "anchored": pick(True, False),
        }
        leaves.append(options["reject_logit"])
    want = oracle.linear_loss(x, w, y, cost, **options)
    placed = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    arguments = (t.to(device) for t in (x, w, y, cost))
    got = linear_reject_loss(
        *arguments, scratch_bytes=pick(1, 30000, None), backend="fused", **placed
    )
    assert_near(got, want)
    upstream = torch.randn(want.shape)
    ours = torch.autograd.grad(got, leaves, upstream.to(got))
    exact = torch.autograd.grad(want, leaves, upstream.double())
    assert_near(*(torch.cat([g.flatten() for g in found]) for found in (ours, exact)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [0, 5])
def test_no_counted_row(reduction, rows):
    x, w, _, y = layer(rows)
    loss = linear_reject_loss(x, w, y * 0 - 100, 0.2, phi=cross_entropy, reduction=reduction)
    assert loss.isnan().all() if reduction == "mean" else not loss.any()
    assert not any(g.any() for g in torch.autograd.grad(loss.sum(), [x, w]))


def test_a_closure_over_a_result_or_a_parameter_used_late_gets_its_gradient():
    x, w, _, y = layer()
    y[:-1], y[-1], bonus = 0, 3, torch.tensor(2.0, requires_grad=True)
    temperature = x.square().mean()

    def late(u, j):
        return cross_entropy(u, j) + (bonus * (j == 3) if (j == 3).any() else 0)

    for phi, leaf in ((lambda u, j: cross_entropy(u / temperature, j), x), (late, bonus)):
        got = linear_reject_loss(x, w, y, 0.2, phi=phi, scratch_bytes=9000)
        assert_same_with_gradient(got, oracle.linear_loss(x, w, y, 0.2, phi=phi), leaf, w)


@pytest.mark.parametrize(
    ("options", "passes"),
    [({}, 1), ({"reduction": "none"}, 2), ({"phi": Heated()}, 2)],
)
def test_the_logits_are_made_once_where_the_gradients_can_be_early(products, options, passes):
    x, w, _, y = layer()
    y[:10], options = -100, {"phi": cross_entropy, "scratch_bytes": 9000} | options
    linear_reject_loss(x, w, y, 0.2, **options).sum().backward()
    assert sum(products) == 30 * passes and max(products) < 30


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_chunks_are_summed_in_float32_under_the_loss_scale(reduction, dtype):
    x, w, b, y = layer(200, dtype=dtype)
    found = []
    for scratch_bytes in (None, 2000):
        options = {"phi": cross_entropy, "reduction": reduction, "scratch_bytes": scratch_bytes}
        options["weight"] = torch.full((30,), 1e-7)
        loss = linear_reject_loss(x, w, y, 0.2, linear_bias=b, **options).sum()
        found.append(torch.autograd.grad(loss * 2**20, [w, b]))
    exact = oracle.linear_loss(x, w, y, 0.2, linear_bias=b, **options).sum()
    for whole, chunked, want in zip(
        *found, torch.autograd.grad(exact * 2**20, [w, b]), strict=True
    ):
        assert_near(chunked, whole, torch.finfo(dtype).eps / 2)  # a product may be rounded once
        assert_near(chunked, want, 2e-2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_checkpoints_and_compiling(reduction):
    x, w, b, y = layer(6, 2, 4, torch.float64)
    y[0] = -100

    def loss(x, w, b):
        options = {"phi": cross_entropy, "reduction": reduction, "scratch_bytes": 1000}
        return linear_reject_loss(x, w, y, 0.2, linear_bias=b, **options)

    assert torch.autograd.gradcheck(loss, (x, w, b), check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, (x, w, b), fast_mode=True)
    for wrapped in (
        lambda *a: checkpoint(loss, *a, use_reentrant=False),
        torch.compile(loss, fullgraph=True, backend="aot_eager"),
    ):
        assert_same_with_gradient(wrapped(x, w, b), loss(x, w, b), x, w, b)


def test_a_random_phi_has_the_gradient_of_its_value_or_raises():
    x, w, _, y = layer(dtype=torch.float64)

    def loss(x, reduction):
        torch.manual_seed(1)
        options = {"reduction": reduction, "scratch_bytes": 9000}
        phi = lambda u, j: cross_entropy(F.dropout(u), j)  # noqa: E731
        return linear_reject_loss(x, w, y, 0.2, phi=phi, **options).sum()

    for reduction in ("sum", "none"):
        assert torch.autograd.gradcheck(lambda x, r=reduction: loss(x, r), x, fast_mode=True)
    with pytest.raises(ValueError, match="random numbers"):
        torch.autograd.grad(loss(x, "sum"), x, create_graph=True)


def test_a_phi_that_changes_before_backward_raises():
    (x, _, _, y), head = layer(), RejectHead(6, 30, 0.2, phi=Heated(), scratch_bytes=9000)
    other = {"phi.temperature": torch.tensor(3.0, requires_grad=True)}
    with pytest.raises(ValueError, match="must not change before backward"):
        torch.func.functional_call(head, other, (x, y)).backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_phi_may_edit_its_logits(reduction):
    def margin(u, j):
        u[torch.arange(len(u)), j] -= 0.5
        return cross_entropy(u, j)

    x, w, _, y = layer()
    u, options = F.linear(x, w), {"phi": margin, "reduction": reduction}
    want = oracle.loss(u, y, 0.2, phi=lambda u, j: margin(u.clone(), j), reduction=reduction)
    assert_same_with_gradient(reject_loss(u, y, 0.2, **options), want, w)
    assert_same_with_gradient(
        linear_reject_loss(x, w, y, 0.2, scratch_bytes=9000, **options), want, w
    )
    assert torch.equal(u, F.linear(x, w))


def test_backward_calls_a_layer_with_the_switches_that_forward_had():
    linear = Adapted(before=nn.Dropout()).eval()
    head = RejectHead.from_linear(linear, 0.2, reduction="none", scratch_bytes=9000)
    (x, _, _, y), held = layer(), whole_head(head)
    got = head(x, y)
    head.train()
    assert_same_with_gradient(got, held(x, y), x)
    assert linear.before.training


def test_phi_may_be_compiled_alone():
    (x, w, _, y), phi = layer(), torch.compile(cross_entropy, backend="aot_eager")
    got = linear_reject_loss(x, w, y, 0.2, phi=phi, scratch_bytes=20000)
    assert_near(*(torch.autograd.grad(v, w)[0] for v in (got, oracle.linear_loss(x, w, y, 0.2))))


def test_a_cost_may_move_before_backward():
    (x, w, _, y), cost = layer(), torch.tensor(0.2)
    got = linear_reject_loss(x, w, y, cost, phi=cross_entropy, reduction="none", scratch_bytes=9000)
    cost.fill_(0.9)
    assert_same_with_gradient(got, oracle.linear_loss(x, w, y, 0.2, reduction="none"), x)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_weight_changed_before_backward_raises(reduction):
    x, w, _, y = layer()
    loss = linear_reject_loss(
        x, w, y, 0.2, phi=cross_entropy, reduction=reduction, scratch_bytes=9000
    )
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.sum().backward()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="trims glibc's heap")
def test_the_heap_is_trimmed_once_the_process_has_grown():
    resident, heap = modules["cpu"].resident_bytes, Heap(16 << 20)
    modules["cpu"].trim_heap()
    heap.mark = start = resident()
    blocks = [torch.ones(16 << 10) for _ in range(1024)]  # 64 MiB, too small to be mapped apart
    del blocks[::2]
    assert resident() > start + (56 << 20)
    heap.trim()
    assert resident() < start + (48 << 20)


TARGETS = {
    "labels": lambda y, classes: y,
    "probabilities": lambda y, classes: F.one_hot(y, classes).float(),
    "weighted": lambda y, classes: WeightedLabels(torch.stack([y, y], -1), torch.tensor(0.5)),
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("adapted", "phi", "target"),
    [
        (False, cross_entropy, "labels"),
        (False, Heated(), "labels"),
        (False, "ce", "probabilities"),
        (False, "gce", "weighted"),
        (True, "ce", "labels"),
        (True, cross_entropy, "labels"),
    ],
)
def test_memory_stays_within_the_scratch(adapted, phi, target, reduction):
    linear = Adapted(4, 4000) if adapted else nn.Linear(4, 4000)
    head = RejectHead.from_linear(linear, 0.2, phi=phi, reduction=reduction, scratch_bytes=4 << 20)
    x, y = (
        torch.randn(400, 4, requires_grad=True),
        TARGETS[target](torch.randint(4000, (400,)), 4000),
    )
    with oracle.peak_bytes() as peak:
        head(x, y).sum().backward()
        head(x)
    assert peak[0] < head.scratch_bytes + 2 * sum(p.nbytes for p in head.parameters())


def whole_head(head):
    """With a hook, which has its layer called once."""
    held = copy.deepcopy(head)
    held.linear.register_forward_hook(lambda *_: None)
    return held


def step(head, x, y):
    loss, decision = head(x, y, return_decision=True)
    leaves = [x, *(p for p in head.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(loss, leaves, torch.full_like(loss, 3))
    return loss, decision.margin, head(x).margin, torch.cat([g.flatten() for g in gradients])


@seeded_cases(20)
def test_an_adapted_layer_is_called_by_chunks_with_the_same_results(device):
    kind = pick(*TARGETS)
    phi = pick("ce", "gce", "squared", *([] if kind == "probabilities" else [cross_entropy]))
    options = {"phi": phi, "reduction": pick(*REDUCTIONS), "softcap": pick(None, 3.0)}
    options["logit_scale"] = pick(0.5, nn.Parameter(torch.tensor(0.5)))
    head = RejectHead.from_linear(Adapted(), 0.2, scratch_bytes=9000, **options).to(device)
    x, y = torch.randn(4, 10, 6, device=device), torch.randint(30, (4, 10), device=device)
    if kind != "probabilities":
        x[0, 0], y[0, 0] = NAN, -100
    x, y, held = x.requires_grad_(), TARGETS[kind](y, 30), whole_head(head)
    for got, want in zip(step(head, x, y), step(held, x, y), strict=True):
        assert_near(got, want)
    assert max(shape[:-1].numel() for shape in head.linear.calls) < 20
    assert set(held.linear.calls) == {x.shape}


def test_an_adapters_hooks_on_parameters_run_once_and_its_dropout_is_replayed():
    head = RejectHead.from_linear(Adapted(before=nn.Dropout()), 0.2, scratch_bytes=9000).double()
    (x, _, _, y), seen = layer(dtype=torch.float64), []
    head.linear.up.weight.register_hook(seen.append)

    def loss(x):
        torch.manual_seed(1)
        return head(x, y).sum()

    for head.reduction in ("mean", "none"):
        seen.clear()
        loss(x).backward()
        assert len(seen) == 1 and max(head.linear.calls)[0] < 40
        assert torch.autograd.gradcheck(loss, x, fast_mode=True)


@pytest.mark.parametrize(
    ("before", "shape"),
    [(nn.BatchNorm1d(6), (40, 6)), (Centred(0), (40, 6)), (Centred(1), (4, 10, 6))],
)
def test_a_layer_that_mixes_rows_or_keeps_state_gets_one_call(before, shape):
    head = RejectHead.from_linear(Adapted(before=before), 0.2, scratch_bytes=9000)
    held, x, y = (
        whole_head(head),
        torch.randn(shape, requires_grad=True),
        torch.randint(30, shape[:-1]),
    )
    assert all(map(torch.equal, step(head, x, y), step(held, x, y)))
    assert all(map(torch.equal, head.buffers(), held.buffers()))
    for refused, reason in ((head, "other rows"), (held, "hooks")):
        refused.backend = "fused"
        with pytest.raises(RuntimeError, match=f"must be held.*{reason}"):
            refused(x[:2], y[:2])


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_layer_keeps_the_whole_batchs_scale():
    linear = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 30)))[0]
    head = RejectHead.from_linear(linear, 0.2, scratch_bytes=9000, backend="fused")
    x = torch.randn(100, 6) * torch.linspace(0.1, 3, 100)[:, None]
    confidence, label = linear(x).softmax(1).max(1)
    assert_near(head.confidence(x)[0], confidence)
    assert_near(
        head(x, label),
        reject_loss(
            linear(x), label, 0.2, reject_logit=torch.full((100,), 0.8).log(), anchored=True
        ),
    )


def test_an_adapted_layer_compiles_and_calibrates_by_chunks():
    head, (x, _, _, y) = RejectHead.from_linear(Adapted(), 0.2, scratch_bytes=12000), layer()
    graphs, held = [], whole_head(head)
    compiled = torch.compile(head, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_same_with_gradient(compiled(x, y), head(x, y), x, head.linear.up.weight)
    assert ("checkpoint" in graphs[0].code) == (torch.__version__ >= "2.13")
    x, y = torch.randn(600, 6), torch.randint(30, (600,))
    for each in (head, held):
        torch.manual_seed(1)
        each.calibrate(x, y)
    assert_near(head(x).margin, held(x).margin, 1e-3)
