"""Every way to the same result agrees: bare and hooked, eager and compiled, floats and tensors."""

import contextlib
import copy

import oracle
import pytest
import torch
from conftest import EMULATED
from oracle import INF, NAN, assert_near, pick, seeded_cases
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import FromLogProb, RejectHead, chow, linear_predict, predict
from reject_ops._kernels import chunks
from reject_ops._ops import deciding, sources

FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)


def random_head(classes):
    phi = pick("ce", "ce", "gce", "gce", "mae", "squared", FOCAL)
    options = {"phi": phi, "reduction": pick(*oracle.REDUCTIONS), "softcap": pick(None, 3.0)}
    options["logit_scale"] = pick(1.0, 0.6, nn.Parameter(torch.tensor(pick(1.0, 1.5, -0.5))))
    options["weight"] = pick(None, torch.rand(classes) + 0.1)
    if phi == "ce":
        options["label_smoothing"] = pick(0.0, 0.1, 1.0)
    if phi == "gce":
        options["q"] = pick(None, 0.0, 0.25, 0.875, 1.0)
    head = RejectHead(6, classes, pick(0.125, 0.5), bias=pick(False, True), **options)
    nn.init.normal_(head.reject.weight)
    return head


def hooked(head):
    head.linear.register_forward_hook(lambda *_: None)


def with_tensors(head):
    device = head.reject.weight.device
    for name in ("cost", "q", "logit_scale"):
        if isinstance(value := getattr(head, name), float):
            setattr(head, name, torch.tensor(value, device=device))


def in_pieces(head):
    head.scratch_bytes = 1


def by_reference(head):
    head.backend = "reference"


def compiled(head):
    torch.compiler.reset()
    head.compile(fullgraph=True, backend="aot_eager")


def run(head, x, y, upstream):
    x = x.detach().requires_grad_() * 1  # FlopCounterMode cannot follow a leaf
    loss = head(x, y)
    return loss, *torch.autograd.grad(loss, [x, *head.parameters()], upstream.to(loss))


def check_routes(device, changes, mode=contextlib.nullcontext):
    rows, classes = pick((7,), (3, 5)), pick(2, 9, 70, 600)
    head, x, y = random_head(classes), torch.randn(*rows, 6) * 2, torch.randint(classes, rows)
    y.view(-1)[::3] = pick(0, -100)
    upstream = torch.randn(rows if head.reduction == "none" else ())
    exact = copy.deepcopy(head).double()
    exact.forward = lambda x, y: oracle.head_loss(exact, x, y, head.cost)
    want, decision = run(exact, x.double(), y, upstream), head(x)

    head, x, y = head.to(device), x.to(device), y.to(device)
    for change in changes:
        change(head)
    with mode():
        got, again = run(head, x, y, upstream), head(x)
    assert_near(got[0], want[0])
    assert_near(*(torch.cat([g.flatten() for g in found[1:]]) for found in (got, want)))
    torch.testing.assert_close(again, decision, check_device=False)


@seeded_cases(200)
def test_eager_heads(device, monkeypatch):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", pick(-1, 1 << 15))
    for name in ("CPU_TILING", "GPU_TILING"):
        monkeypatch.setattr(chunks, name, getattr(chunks, name)._replace(classes=pick(64, 2048)))
    changes = [c for c in (hooked, with_tensors, in_pieces, by_reference) if pick(0, 0, 1)]
    check_routes(device, changes, pick(contextlib.nullcontext, lambda: FlopCounterMode(display=0)))


@pytest.mark.skipif(EMULATED, reason="the compiler is slow under sanitizers")
@seeded_cases(12)
def test_compiled_heads(device):
    check_routes(device, [c for c in (hooked, with_tensors) if pick(0, 1)] + [compiled])


@pytest.mark.parametrize("change", [in_pieces, hooked])
@pytest.mark.parametrize("option", [{"logit_scale": -1.0}, {"logit_scale": INF}, {"softcap": 0.0}])
def test_a_bad_scale_or_cap_raises_behind_any_layer(change, option):
    change(head := RejectHead(4, 3, 0.2, **option))
    for arguments in ([torch.randn(2, 4)], [torch.randn(2, 4), torch.arange(2)]):
        with pytest.raises(ValueError, match="must be positive"):
            head(*arguments)


@pytest.mark.parametrize("change", [in_pieces, hooked])
def test_a_tensor_scale_rounds_no_half_precision_logit(device, change):
    change(head := RejectHead(16, 50, 0.5, logit_scale=0.7, device=device).bfloat16())
    nn.init.constant_(head.linear.bias, -100)
    x = torch.randn(300, 16, device=device).bfloat16() * 3
    want = head(x)
    with_tensors(head)
    torch.testing.assert_close(head(x), want)
    assert torch.equal(want.label, head.linear(x).argmax(1))


def broken_rows(rows, width):
    u = torch.randn(rows, width).mul(4).round()
    for row in u:
        for _ in range(pick(0, 1, 2, 3)):
            row[torch.randint(width, ())] = pick(INF, -INF, NAN)
    u[0] = pick(-INF, NAN, INF)
    return u


@seeded_cases(60)
def test_decisions_on_broken_rows(backend, monkeypatch):
    u, anchored = broken_rows(20, pick(1, 2, 5, 130, 2100, 33000)), pick(False, True)
    reject = broken_rows(2, 20)[1]
    margin = reject - (u.double().log_softmax(1) if anchored else u).amax(1)
    want = (u.nan_to_num(-INF, INF, -INF).argmax(1), ~(margin < 0), margin.float())
    u = pick(u, u.t().contiguous().t()).to(backend.device)
    options = {"reject_logit": reject.to(backend.device), "anchored": anchored}
    layer = (u.new_zeros(1, 1), u.new_zeros(u.shape[1], 1))
    for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
        with mode:
            source = sources.from_logits(u, 1)
            call = deciding.check_prediction(source, **options, backend=backend.name)
            got = tuple(deciding.decide(call))
        torch.testing.assert_close(got, want, equal_nan=True, check_device=False)
    for i in range(4):
        options["reject_logit"] = reject[i : i + 1].to(backend.device)
        got = linear_predict(*layer, linear_bias=u[i], backend=backend.name, **options)
        row = tuple(field[i : i + 1] for field in want)
        torch.testing.assert_close(tuple(got), row, equal_nan=True, check_device=False)


def test_more_classes_than_float32_can_count(monkeypatch):
    u = torch.randn(5, 9)
    want = predict(u)
    monkeypatch.setattr(deciding, "MOST_INDEXED", 4)
    torch.testing.assert_close(predict(u), want, check_dtype=False)


@pytest.mark.parametrize("cost", [0.1, 0.2, 0.3, 0.999])
def test_chow_decides_alike_within_a_rounding_of_its_threshold(device, cost):
    best = torch.tensor(1 - cost, device=device)
    best = torch.stack([best.nextafter(best * 0), best, best.nextafter(best * 2)])
    probs = torch.stack([best, best * 0], 1)
    for given in (cost, torch.tensor(cost, dtype=torch.float64)):
        for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
            with mode:
                assert chow(probs, given).rejected.tolist() == [True, True, False]


@seeded_cases(60)
def test_the_summary_of_logits_and_of_a_layer(backend):
    rows, width = pick(1, 5, 40), pick(1, 2, 7, 130, 2100, 33000)
    x, w, bias = torch.randn(rows, 3) * pick(1, 30), torch.randn(width, 3), torch.zeros(width)
    bias[1 :: pick(2, 10**6)] = -INF
    x, w = x.mul(4).round() / 4, w.mul(4).round() / 4  # exact products, with ties
    u = (x @ w.t() + bias).double()
    best, label = u.max(1)
    rest = u.scatter(1, label[:, None], -INF)
    surprise = best[:, None] - u + (rest.logsumexp(1) - best).exp().log1p()[:, None]
    want = [
        best,
        best - rest.logsumexp(1),
        best - rest.amax(1),
        (u.softmax(1) * surprise).nan_to_num(0).sum(1),
    ]
    x, w, bias, u = (t.to(backend.device).float() for t in (x, w, bias, u))
    for source in (
        sources.from_logits(pick(u, u.t().contiguous().t()), 1),
        sources.from_layer(x, w, bias, 1.0, None, None),
    ):
        got = deciding.summarise(deciding.check_summary(source, backend.name))
        assert torch.equal(got.label.cpu(), label)
        for pair in zip([got.best, got.log_odds, got.gap, got.entropy()], want, strict=True):
            assert_near(*pair)
