"""Decisions that cost little: from a training step's own pass, and for a few rows."""

import contextlib

import oracle
import pytest
import torch
from conftest import EMULATED
from oracle import INF, NAN, assert_near, pick, seeded_cases
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import FromLogProb, RejectHead, linear_predict, predict
from reject_ops._core.objective import CHOW, UNANCHORED, LossOptions
from reject_ops._kernels import chunks
from reject_ops._ops import deciding, losses, sources
from reject_ops._ops.class_layer import ClassLayer


def step(layer, x, y, reject, options, temperature=1.0, summary=False, together=True):
    """The loss and a decision or a summary, as a head would ask for them."""
    anchored = options.phi != "least_squares"
    with layer.source(x) as source:
        call = losses.check_loss(source, y, 0.3, reject, CHOW if anchored else UNANCHORED, options)
        heated = source.heated(temperature)
        if summary:
            other = deciding.check_summary(heated, options.backend)
        else:
            other = deciding.check_prediction(heated, reject, anchored, options.backend)
    if together:
        return (deciding.loss_and_summary if summary else deciding.loss_and_decision)(call, other)
    return losses.loss(call), (deciding.summarise if summary else deciding.decide)(other)


def assert_as_apart(function, layer, x, y, *arguments):
    found = []
    for run, together in ((function, True), (step, False)):
        torch.manual_seed(0)
        loss, rows = run(layer, x, y, *arguments, together=together)
        found.append(((loss, *torch.autograd.grad(3 * loss.sum(), (x, layer.module.weight))), rows))
    (ours, got), (theirs, want) = found
    torch.testing.assert_close(ours, theirs)
    counted = torch.ones_like(got.label).bool() if y.is_floating_point() else y != -100
    torch.testing.assert_close([t[counted] for t in got], [t[counted] for t in want])
    assert not any(t.requires_grad for t in got) and not got.label[~counted].any()
    assert got[2][~counted].isnan().all()  # the margin, or the log odds


@seeded_cases(80)
def test_a_step_decides_as_a_second_call_would(device, monkeypatch):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", pick(-1, -1, 1 << 15))
    monkeypatch.setattr(chunks, "CPU_TILING", chunks.CPU_TILING._replace(classes=64))
    rows, classes, like = (
        pick((), (7,), (3, 5)),
        pick(9, 150),
        {"device": device, "dtype": torch.float64},
    )
    linear = nn.Linear(6, classes, pick(False, True), **like)
    if pick(0, 0, 0, 1):
        linear.register_forward_hook(lambda *_: None)
    layer = ClassLayer(
        linear, 6, classes, pick(1.0, 2.0), pick(None, 3.0), pick(None, 1), pick(None, 8)
    )
    x, y = (
        torch.randn(*rows, 6, **like, requires_grad=True),
        torch.randint(classes, rows, device=device),
    )
    y.view(-1)[1::3] = pick(0, -100)
    y = pick(y, y, y, torch.rand(*rows, classes, **like).softmax(-1))
    phi, backend = pick(*oracle.PHIS, FromLogProb(torch.square)), pick("auto", "auto", "reference")
    options = LossOptions(phi, reduction=pick(*oracle.REDUCTIONS), backend=backend)
    temperature = pick(1.0, 0.7, torch.tensor(1.5))
    assert_as_apart(
        step, layer, x, y, torch.randn(rows, **like), options, temperature, pick(False, True)
    )


@pytest.mark.parametrize("summary", [False, True])
@pytest.mark.parametrize("route", ["exact", "none", "sampled", "held", "reference"])
def test_deciding_takes_no_further_product(summary, route, monkeypatch):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", 1 << 15 if route == "held" else -1)
    layer = ClassLayer(nn.Linear(6, 64), 6, 64, 1.0, None, None, 8 if route == "sampled" else None)
    options = LossOptions(
        reduction="none" if route == "none" else "mean",
        backend="reference" if route == "reference" else "auto",
    )
    x, y, counts = torch.randn(16, 6), torch.arange(16), []
    for together in (True, False):
        with FlopCounterMode(display=False) as counter:
            step(layer, x, y, torch.zeros(16), options, 1.0, summary, together)
        counts.append(counter.get_total_flops())
    assert counts[1] - counts[0] == 2 * 16 * 6 * 64


@pytest.mark.skipif(EMULATED, reason="the compiler is slow under sanitizers")
@pytest.mark.parametrize(
    ("samples", "reduction", "summary"),
    [(None, "mean", False), (None, "none", True), (8, "mean", True)],
)
def test_a_compiled_step_decides_too(device, samples, reduction, summary):
    torch.compiler.reset()
    layer = ClassLayer(nn.Linear(6, 50, device=device), 6, 50, 1.0, None, None, samples)
    x, y = torch.randn(9, 6, device=device, requires_grad=True), torch.arange(9, device=device)
    y[1] = -100
    compiled, options = (
        torch.compile(step, fullgraph=True, backend="aot_eager"),
        LossOptions(reduction=reduction),
    )
    assert_as_apart(compiled, layer, x, y, x[:, 0].detach(), options, torch.tensor(1.5), summary)


@seeded_cases(60)
def test_a_few_rows_stream_the_weight(backend):
    rows, features, width = pick(*range(1, 10)), pick(1, 7, 16, 37), pick(2, 95, 97, 2100)
    dtype = pick(*oracle.DTYPES)
    # Logits that every dtype holds exactly, from operands with gaps between their rows.
    x, w = (torch.randint(-2, 3, (n, features + 3)).to(dtype)[:, :features] for n in (rows, width))
    bias = pick(None, torch.randint(-2, 3, (2 * width,)).to(dtype)[::2])
    u, reject = oracle.linear_logits(x, w, bias), torch.randn(rows)
    x, w, bias, on_device = (oracle.moved(t, backend.device) for t in (x, w, bias, reject))
    options = {"linear_bias": bias, "backend": backend.name, "scratch_bytes": pick(None, 1)}
    backend.launches.clear()
    with pick(contextlib.nullcontext, lambda: FlopCounterMode(display=False))():
        got = linear_predict(x, w, reject_logit=on_device, anchored=True, **options)
    streams = backend.name == "fused" and rows <= 8 and chunks.tiling_for(x).cpu_kernels
    assert ("multiply" in backend.launches) == streams
    assert torch.equal(got.label.cpu(), u.argmax(1))
    assert_near(got.margin, reject + u.logsumexp(1) - u.amax(1))


@pytest.mark.skipif(EMULATED, reason="the kernel is the CPU's")
@pytest.mark.parametrize("default_backend", ["fused"], indirect=True)
def test_one_token_takes_one_tile(default_backend, monkeypatch):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", 1 << 15)
    head, x = RejectHead(40, 30_000, 0.3), torch.randn(1, 40)
    want = head.linear(x).argmax(1)
    assert head(x).label == want and default_backend.launches == ["multiply", "reduce"]
    source = sources.from_layer(x, head.linear.weight, head.linear.bias, 1.0, None, None)
    assert deciding.summarise(deciding.check_summary(source)).label == want
    assert default_backend.launches[2:] == ["multiply", "reduce", "reduce"]


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_broken_logit_decides_alike_in_one_tile_and_in_several(device, poison, rows):
    x, w, bias = (torch.randn(s, device=device) for s in ((rows, 2), (4200, 2), (4200,)))
    bias[3000] = poison
    want = predict(nn.functional.linear(x, w, bias))
    torch.testing.assert_close(linear_predict(x, w, linear_bias=bias), want, equal_nan=True)
