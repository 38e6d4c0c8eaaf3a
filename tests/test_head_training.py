"""What a head's loss teaches its classes, under each Φ and behind any kind of layer."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import REDUCTIONS, assert_near
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import FromLogProb, RejectHead, chow, ramp, zero_one_c_risk


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("soft", [False, True])
def test_an_anchored_ce_head_trains_its_classes_as_cross_entropy(
    device, smoothing, reduction, soft
):
    x, y = torch.randn(30, 8, device=device), torch.randint(5, (30,), device=device)
    y = torch.randn(30, 5, device=device).softmax(1) if soft else y.where(y != 1, -100)
    weights, costs = [None, torch.rand(5, device=device)], [0.2, 1.0, torch.rand(30, device=device)]
    for weight, cost in itertools.product(weights, costs):
        options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
        head = RejectHead(8, 5, 0.5, device=device, **options)
        losses = head(x, y, cost), F.cross_entropy(head.linear(x), y, **options)
        got, want = (
            torch.autograd.grad(v.sum(), head.linear.weight, retain_graph=True)[0] for v in losses
        )
        assert_near(got, want)
        # The reject layer starts at its optimum.
        assert torch.autograd.grad(losses[0].sum(), head.reject.bias)[0].abs() < 1e-5


def trained(classes, features, spread, steps, rate, ramped=False, **options):
    """The risk, and the mean confidence less the accuracy, on Gaussian classes at a cost of 0.2."""
    torch.manual_seed(1)
    means = torch.randn(classes, features) * spread

    def sample(rows):
        y = torch.randint(classes, (rows,))
        return means[y] + torch.randn(rows, features), y

    head = RejectHead(features, classes, 0.2, **options)
    optimizer = torch.optim.Adam(head.parameters(), lr=rate)
    for step in range(steps):
        if ramped:
            head.q = ramp(step, steps / 2, 0.0, 0.7)
        optimizer.zero_grad()
        head(*sample(256)).backward()
        optimizer.step()
    x, y = sample(20000)
    confidence, label = head.confidence(x)
    return zero_one_c_risk(head(x), y, 0.2), confidence.mean() - (label == y).float().mean()


FOCAL = FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)


@pytest.mark.parametrize("phi", ["gce", "mae", "squared", FOCAL])
def test_a_default_head_is_about_as_good_as_the_ce_head(phi):
    (risk, excess), (best, _) = (trained(10, 16, 0.5, 300, 0.02, phi=p) for p in (phi, "ce"))
    assert risk < best + (0.003 if phi == "gce" else 0.01) < 0.18
    assert abs(excess) < (0.1 if phi in ("mae", FOCAL) else 0.03)


def test_one_line_ramps_gce_in_on_many_classes():
    risk, _ = trained(1000, 32, 0.85, 600, 0.03, ramped=True, phi="gce")
    assert risk < trained(1000, 32, 0.85, 600, 0.03)[0] + 0.015 < 0.14


def test_gce_keeps_the_gradient_of_a_confident_row(default_backend):
    options = {"phi": "gce", "backend": default_backend.name}
    head = RejectHead(1, 3, 0.2, device=default_backend.device, **options)
    head.linear.load_state_dict({"weight": torch.zeros(3, 1), "bias": torch.tensor([9.0, 0, -1])})
    x, y = torch.zeros(1, 1, device=default_backend.device), torch.zeros(1).long()
    (got,) = torch.autograd.grad(head(x, y.to(x.device)), head.linear.bias)
    (want,) = torch.autograd.grad(head.double()(x.double(), y.to(x.device)), head.linear.bias)
    # The gradient is of second order in 1 - p here, so its error is measured against 1 - p.
    assert (got - want).abs().max() < 1e-5 * (1 - head.linear.bias.softmax(0)[0])


class Int8(nn.Module):
    """Holds its weight as integers, as quantisers do."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = nn.Parameter(linear.weight.mul(100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype) / 100)


class Doubled(torch.Tensor):
    """A weight that only `F.linear` knows how to read, inside a plain `nn.Linear`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].as_subclass(torch.Tensor) * 2, *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def subclassed(linear):
    linear.weight = nn.Parameter(linear.weight.detach().as_subclass(Doubled), requires_grad=False)
    return linear


def dynamic(linear):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(linear))[0]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("quantise", [Int8, subclassed, dynamic])
def test_a_quantised_layer_is_called(quantise):
    layer, x, y = quantise(nn.Linear(8, 5)), torch.randn(30, 8) * 3, torch.randint(5, (30,))
    head = RejectHead.from_linear(layer, 0.5)
    torch.testing.assert_close(head(x), chow(layer(x).softmax(1), 0.5))
    reject_term = -torch.tensor(2 / 3).log() - 0.5 * torch.tensor(1 / 3).log()
    assert_near(head(x, y), F.cross_entropy(layer(x), y) + reject_term)


@pytest.mark.parametrize("kind", ["new", "calibrated", "hooked", "linear", "compiled", "sampled"])
def test_a_step_returns_the_decisions_of_its_own_pass(device, kind):
    options = {"anchored": kind != "linear", "gradient_samples": 8 if kind == "sampled" else None}
    head = RejectHead(8, 50, 0.7, device=device, **options)
    x = torch.randn(4, 100, 8, device=device) * 5
    y = head.linear(x).argmax(-1).where(x[..., 0] > -5, 0).where(x[..., 1] > -5, -100)
    if kind in ("calibrated", "compiled"):
        head.calibrate(x, y, coverage=0.5)
    if kind == "hooked":
        head.linear.register_forward_hook(lambda *_: None)
    step = torch.compile(head, fullgraph=True, backend="aot_eager") if kind == "compiled" else head
    with FlopCounterMode(display=False) if kind == "new" else contextlib.nullcontext() as counter:
        loss, decision = step(x, y, return_decision=True)
    assert kind != "new" or counter.get_total_flops() < 2.1 * 2 * 400 * 8 * 50
    assert_near(loss, head(x, y))
    assert loss.requires_grad and not decision.margin.requires_grad
    assert decision.rejected[y < 0].all()
    for got, want in zip(decision, head(x), strict=True):
        torch.testing.assert_close(got[y >= 0], want[y >= 0])


def test_a_head_samples_its_gradient_when_asked():
    head, x, y = RejectHead(8, 500, 0.2, gradient_samples=4), torch.randn(3, 8), torch.arange(3)
    head(x, y).backward()
    assert 3 < head.linear.weight.grad.any(1).sum() <= 3 * (4 + 2)
    with pytest.raises(ValueError, match="gradient_samples"):
        RejectHead(8, 500, 0.2, gradient_samples=0)
