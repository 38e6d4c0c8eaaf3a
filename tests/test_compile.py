"""Whole training steps under torch.compile."""

import functools
import re

import oracle
import pytest
import torch
from conftest import Backend
from oracle import assert_near, pick, problem, seeded_cases
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.utils.flop_counter import FlopCounterMode

import reject_ops
from reject_ops import FromLogProb, RejectHead, RejectLoss, linear_reject_loss, reject_loss
from reject_ops._ops.operators import REVISION


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.body, self.out = kind, nn.Linear(8, 16), nn.Linear(16, 101)
        self.loss, self.head = RejectLoss(0.5, phi="gce"), RejectHead(16, 100, 0.5, phi="gce")

    def forward(self, x, y, cost, q):
        hidden = self.body(x).tanh()
        if self.kind == "function":
            return reject_loss(self.out(hidden), y, cost, phi="gce", q=q)
        if self.kind == "linear":
            layer = {"linear_bias": self.out.bias, "softcap": 5.0, "phi": "gce", "q": q}
            return linear_reject_loss(hidden, self.out.weight, y, cost, **layer)
        return (
            self.loss(self.out(hidden), y, cost)
            if self.kind == "module"
            else self.head(hidden, y, cost)
        )


def step(model, *arguments):
    model.zero_grad()
    loss = model(*arguments)
    (3 * loss).backward()
    return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def batch(rows, device):
    y = torch.randint(100, (rows,), device=device)
    y[: rows % 3] = -100
    return torch.randn(rows, 8, device=device), y


KINDS = ["function", "module", "linear", "head"]


@pytest.mark.parametrize("kind", KINDS)
def test_inductor_runs_the_kernels_and_copies_no_logits(device, kind, compiled_as_large):
    model, arguments = Model(kind).to(device), (*batch(37, device), 0.2, 0.6)
    got, sources = run_and_get_code(step, torch.compile(model, fullgraph=True), *arguments)
    for pair in zip(got, step(model, *arguments), strict=True):
        assert_near(*pair)
    code, fused = "\n".join(sources), kind in ("linear", "head")
    calls = re.findall(r"= torch\.ops\.reject_ops\.(loss|expand|linear_\w+)", code)
    assert calls == (["linear_loss"] if fused else ["loss", "expand"])
    assert len(re.findall(r"empty_strided_\w+\(\(37, 10[01]\)", code)) == (0 if fused else 1)


def test_a_small_loss_is_one_operator():
    u, y = problem()
    loss = torch.compile(reject_loss, fullgraph=True)
    _, sources = run_and_get_code(lambda: loss(u.requires_grad_(), y, 0.2).backward())
    assert re.findall(r"= torch\.ops\.reject_ops\.(\w+)", "".join(sources)) == [
        "loss_and_gradients"
    ]


@seeded_cases(30)
def test_random_options_match_the_formula(device, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("reject_ops._ops.logits._MOST_SCALED", pick(0, 1 << 18))
    pixels, dtype = pick((), (4,)), pick(*oracle.DTYPES)
    u, y = (torch.randn(5, 9, *pixels) * 3).to(dtype), torch.randint(8, (5, *pixels))
    y[1] = pick(0, -100)
    options = {"phi": pick(*oracle.PHIS), "reduction": pick(*oracle.REDUCTIONS)}
    options["cost"] = pick(0.2, torch.tensor(0.3), torch.rand(y.shape))
    if pick(False, True):
        options["reject_logit"] = torch.randn(y.shape).to(dtype)
        options["anchored"] = options["phi"] != "least_squares" and pick(False, True)
    options["weight"] = pick(None, torch.rand(8 + ("reject_logit" in options)) + 0.1)
    upstream = torch.randn(y.shape) if options["reduction"] == "none" else pick(3.0, 0.0, 100.0)
    compiled = torch.compile(reject_loss, fullgraph=True, backend="aot_eager")
    oracle.compare(
        Backend("fused", device, [], False),
        functools.partial(compiled, inplace=pick(False, True)),
        oracle.loss,
        {"input": u, "target": y, **options},
        ["input", "reject_logit"],
        upstream,
    )


@pytest.mark.parametrize("kind", KINDS)
@torch._dynamo.config.patch(only_allow_pt2_compliant_ops=True)
def test_only_compliant_operators_are_used(kind):
    model, arguments = Model(kind), (*batch(9, "cpu"), torch.rand(9), 0.6)
    got = step(torch.compile(model, fullgraph=True, backend="aot_eager"), *arguments)
    torch.testing.assert_close(got, step(model, *arguments))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("learnt_cost", [False, True])
def test_compiled_autograd_after_an_eager_forward(device, kind, learnt_cost):
    cost = torch.tensor(0.2, device=device, requires_grad=True) if learnt_cost else 0.2
    model, arguments = Model(kind).to(device), (*batch(10, device), cost, 0.6)
    for _ in range(3):  # after which forward makes the gradient
        want = step(model, *arguments)
    with compiled_autograd._enable(torch.compile(fullgraph=True, backend="aot_eager")):
        got = [step(model, *arguments) for _ in range(2)]
    torch.testing.assert_close(got, [want] * 2)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_the_linear_loss_counts_its_flops(reduction, products):
    x, w = torch.randn(9, 7, requires_grad=True), torch.randn(13, 7, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        linear_reject_loss(x, w, torch.arange(9), 0.2, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == products * 2 * 9 * 7 * 13


def test_the_graph_that_caches_are_keyed_on_names_the_source_revision():
    """Or a cached backward formula could outlive its source."""
    counter = CompileCounterWithBackend("eager")
    torch.compile(reject_loss, backend=counter)(*problem(), 0.2)
    assert f"revision = {REVISION}" in counter.graphs[0].code


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_changing_rows_cost_and_q(device, kind):
    model = Model(kind).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for i in range(12):
        model.loss.q = model.head.q = q = 0.06 * i + 0.03
        arguments = (*batch(20 + i, device), 0.9 - 0.07 * i, q)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = step(compiled, *arguments)
        for pair in zip(got, step(model, *arguments), strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_changing_cost_does_not_recompile_by_default(backend):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(reject_loss, fullgraph=True, backend=counter)
    u, y = problem()
    for i in range(12):
        options = {"cost": i / 11, "phi": "gce", "q": 1 - i / 11, "backend": backend}
        assert_near(compiled(u, y, **options), reject_loss(u, y, **options))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_bad_values_raise_when_compiled(backend):
    compiled = torch.compile(reject_loss, fullgraph=True, backend="aot_eager")
    u, y = problem()
    with pytest.raises(IndexError, match="reject logit"):
        compiled(u, y * 0 + 5, 0.2, backend=backend)
    with pytest.raises(ValueError, match="cost must be"):
        compiled(u, y, 1.5, backend=backend)


FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)
CALLS = {
    "transposed": lambda u, y: reject_loss(
        u.t(), y, u[0].detach().sigmoid(), dim=0, reduction="none"
    ),
    "separate": lambda u, y: reject_loss(
        u.bfloat16(), y, 0.2, reject_logit=u[:, 0], label_smoothing=0.1
    ),
    "focal": lambda u, y: reject_loss(u, y, 0.2, phi=FOCAL),
    "linear_focal": lambda u, y: linear_reject_loss(u, u.cos(), y, 0.2, phi=FOCAL),
    "linear_none": lambda u, y: linear_reject_loss(u, u.cos(), y, 0.2, reduction="none"),
    "soft": lambda u, y: reject_loss(u, u[:, 1:].softmax(1), 0.2),
    "defer": lambda u, y: reject_ops.defer_loss(u, y, y * 0),
    "z_loss": lambda u, y: reject_ops.row_statistics(u).logsumexp().square(),
    "risk": lambda u, y: u.sum() * reject_ops.zero_one_c_risk(reject_ops.predict(u), y, 0.2),
    "decide": lambda u, y: u * reject_ops.linear_predict(u, u.cos()).margin,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_other_entry_points_make_one_graph(device, name):
    u, y = (t.to(device) for t in problem())
    call, results = CALLS[name], []
    for function in (torch.compile(call, fullgraph=True, backend="aot_eager"), call):
        value = function(u.requires_grad_(), y)
        results.append((value, *torch.autograd.grad(value.sum(), u)))
    torch.testing.assert_close(*results)


def test_calibrating_again_and_again_does_not_keep_recompiling():
    head, x = RejectHead(8, 5, 0.5), torch.randn(30, 8)
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    for i in range(12):
        head.temperature, head.offset = 1.1 + i / 7, 0.01 + i / 9
        torch.testing.assert_close(compiled(x), head(x))
