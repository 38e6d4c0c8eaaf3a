"""RejectHead: wrapping, deciding, training, calibrating and saving."""

import io

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import NAN, assert_near
from torch import nn

from reject_ops import RejectHead, chow, fit_temperature, predict, zero_one_c_risk


def gaussians(rows, means):
    y = torch.randint(len(means), (rows,))
    return means[y] + torch.randn(rows, means.shape[1]), y


def bayes_layer(means, sharpness=1.0):
    linear = nn.Linear(means.shape[1], len(means))
    linear.load_state_dict(
        {"weight": sharpness * means, "bias": -sharpness * means.square().sum(1) / 2}
    )
    return linear


def test_wrapping_keeps_the_layer_tied_and_decides_as_chow(device):
    embedding, linear = nn.Embedding(50, 8, device=device), nn.Linear(8, 50, bias=False)
    linear.weight = embedding.weight
    head, x = RejectHead.from_linear(linear, 0.4), torch.randn(3, 40, 8, device=device)
    assert head.linear is linear and linear.weight is embedding.weight
    for cost in (None, 0.7, torch.rand(3, 40, device=device)):
        want = chow(linear(x).softmax(-1), 0.4 if cost is None else cost, dim=-1)
        torch.testing.assert_close(head(x, cost=cost), want)
        assert 0 < want.rejected.sum() < 120
    torch.testing.assert_close(head.confidence(x), tuple(linear(x).softmax(-1).max(-1)))


@pytest.mark.parametrize("phi", oracle.PHIS)
def test_a_linear_head_is_a_layer_with_one_more_row(device, phi):
    head = RejectHead(8, 5, 0.2, anchored=False, phi=phi, device=device)
    nn.init.normal_(head.reject.weight)
    x, y = torch.randn(30, 8, device=device), torch.randint(5, (30,), device=device)
    logits = torch.cat([head.linear(x), head.reject(x)], 1)
    assert_near(head(x, y), oracle.loss(logits.cpu(), y.cpu(), 0.2, phi=phi))
    torch.testing.assert_close(head(x), predict(logits))
    with pytest.raises(ValueError, match="cost does not apply"):
        head(x, cost=0.5)


def test_training_leaves_a_wrapped_model_no_worse_than_chow():
    means = torch.randn(100, 32) * 0.6
    head = RejectHead.from_linear(bayes_layer(means).requires_grad_(False), 0.2)
    x, y = gaussians(20000, means)
    before = zero_one_c_risk(head(x), y, 0.2)
    optimizer = torch.optim.Adam(head.reject.parameters(), lr=1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        head(*gaussians(256, means)).backward()
        optimizer.step()
    assert zero_one_c_risk(head(x), y, 0.2) <= before + 1e-3


@pytest.mark.parametrize("cost", [0.2, 1.0, torch.tensor([0.1, NAN, 0.3, 1.0])])
def test_an_ignored_row_reaches_no_parameter(cost):
    head, x, y = RejectHead(8, 5, 0.2), torch.randn(4, 8), torch.tensor([0, -100, 1, 2])
    x[1] = NAN
    head(x.requires_grad_(), y, cost).backward()
    assert all(t.grad.isfinite().all() for t in (x, *head.parameters()))


class Lora(nn.Linear):
    def __init__(self, features, classes):
        super().__init__(features, classes)
        self.low_rank = nn.Parameter(torch.randn(classes, features))

    def forward(self, x):
        return super().forward(x) + F.linear(x, self.low_rank)


def hooked(features, classes):
    linear = nn.Linear(features, classes)
    linear.register_forward_hook(lambda module, inputs, output: output.flip(-1))
    return linear


def parametrized(features, classes):
    return nn.utils.parametrizations.weight_norm(nn.Linear(features, classes))


@pytest.mark.parametrize("make", [Lora, hooked, parametrized])
def test_adapters_and_hooks_take_part(make):
    linear, x, y = make(8, 5), torch.randn(30, 8), torch.randint(5, (30,))
    head = RejectHead.from_linear(linear, 0.5, softcap=4.0, logit_scale=2.0)
    z = 4 * (linear(x) / 2).tanh()
    want = oracle.loss(z, y, 0.5, reject_logit=z.logsumexp(1) + torch.tensor(0.5).log())
    parameters = list(linear.parameters())
    for pair in zip(*(torch.autograd.grad(v, parameters) for v in (head(x, y), want)), strict=True):
        assert_near(*pair)
    torch.testing.assert_close(head(x), chow(z.softmax(1), 0.5))
    head.calibrate(x, y)
    assert head.temperature > 1  # the labels are noise


def test_calibration_undoes_overconfidence_and_is_stored():
    means = torch.randn(20, 8)
    head, (x, y) = RejectHead.from_linear(bayes_layer(means, 3.0), 0.2), gaussians(5000, means)
    before, loss = zero_one_c_risk(head(x), y, 0.2), head(x, y)
    with torch.inference_mode():
        head.calibrate(x.clone(), y.clone())
    assert head.temperature == pytest.approx(3.0, rel=0.1)
    assert head.temperature == pytest.approx(fit_temperature(head.linear(x), y), rel=1e-2)
    assert zero_one_c_risk(head(x), y, 0.2) < 0.9 * before
    assert torch.equal(head(x, y), loss)
    assert all(p.requires_grad and p.grad is None for p in head.parameters())

    head.calibrate(x, y, coverage=0.5)
    stream, twin = io.BytesIO(), RejectHead(8, 20, 0.2)
    torch.save(head.state_dict(), stream)
    twin.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    assert int(twin(x).rejected.sum()) == 2500
    assert (twin.bfloat16().temperature, twin.offset) == (head.temperature, head.offset)


def test_a_failed_calibration_changes_nothing():
    head, x, y = RejectHead(8, 5, 0.2), torch.randn(30, 8), torch.randint(5, (30,))
    with pytest.raises(ValueError, match="coverage"):
        head.calibrate(x, y, coverage=2.0)
    assert (head.temperature, head.offset) == (1, 0) and head.linear.weight.requires_grad


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"phi": "gce"}])
def test_a_cost_of_one_is_finite(options):
    cost = torch.tensor([1.0, 0.5], requires_grad=True)
    loss = RejectHead(8, 5, 1.0, **options)(torch.randn(2, 8), torch.tensor([0, 1]), cost)
    assert loss.isfinite() and torch.autograd.grad(loss, cost)[0].isfinite().all()


def test_float16_calibrates_as_float32_on_many_rows():
    head, x = RejectHead(8, 5, 0.2), torch.randn(200_000, 8) * 200
    nn.init.normal_(head.linear.weight, std=0.005)
    y = (head.linear(x) / 2.5).softmax(1).multinomial(1)[:, 0]
    head.half().calibrate(x.half(), y)
    assert head.temperature == pytest.approx(2.5, rel=0.01)


def test_huge_logits_behind_a_hook_keep_the_anchored_offset():
    x, y, linear = torch.randn(30, 8), torch.randint(5, (30,)), torch.nn.Linear(8, 5)
    head, results = RejectHead.from_linear(linear, 0.2), []
    for level in (0.0, 1e8):
        with linear.register_forward_hook(lambda _, __, z, level=level: z * 0 + level):
            results.append((head(x, y), head(x).margin))
    torch.testing.assert_close(*results)
