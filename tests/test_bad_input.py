"""Each mistake gets a typed error that names the argument, the value and what is allowed."""

import os

import pytest
import torch
from conftest import EMULATED
from oracle import NAN, problem, run_python

from reject_ops import (
    FromLogProb,
    RejectHead,
    RejectLoss,
    chow,
    linear_reject_loss,
    predict,
    reject_loss,
)

on_the_host = pytest.mark.skipif(EMULATED, reason="CUDA asserts instead")


def through_a_layer(input, target, cost, **options):
    weight = torch.eye(6, device=input.device) if isinstance(input, torch.Tensor) else None
    return linear_reject_loss(input, weight, target, cost, **options)


@pytest.fixture(params=[reject_loss, through_a_layer])
def loss(request):
    return request.param


@on_the_host
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "fused"},
        {"backend": "reference"},
        {"phi": FromLogProb(torch.neg)},
        {"weight": torch.ones(5)},
    ],
)
@pytest.mark.parametrize("bad", [-1, 5, 6, 2**32, -(2**63)])
def test_a_target_out_of_range(loss, options, bad):
    u, y = problem()
    y[3] = bad
    with pytest.raises(IndexError, match=rf"target must be in \[0, 4\].*got {bad}") as error:
        loss(u.requires_grad_(), y, 0.2, **options)
    assert ("reject logit" in str(error.value)) == (bad == 5)


@on_the_host
@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("bad", [-0.5, 1.5, NAN])
def test_a_cost_or_q_out_of_range(loss, backend, bad):
    u, y = problem()
    for cost in (bad, torch.tensor(bad), torch.tensor([0, 0, 0, 0, 0, bad])):
        with pytest.raises(ValueError, match=rf"cost must be in \[0, 1\], got {bad}"):
            loss(u, y, cost, backend=backend)
    for q in (bad, torch.tensor(bad)):
        with pytest.raises(ValueError, match=rf"q must be in \[0, 1\], got {bad}"):
            loss(u, y, 0.2, phi="gce", q=q, backend=backend)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.ones(6, 6, dtype=torch.long)}, TypeError, "input must be float32.*int64"),
        ({"input": torch.eye(6).to_sparse()}, TypeError, "input must be a dense"),
        ({"input": [[1.0]]}, TypeError, "input must be a tensor, got list"),
        ({"target": [0] * 6}, TypeError, "target must be a tensor, got list"),
        ({"target": torch.zeros(6)}, TypeError, "integer class indices, or probabilities"),
        ({"target": torch.zeros(6, dtype=torch.bool)}, TypeError, "target.*torch.bool"),
        ({"target": torch.zeros(5, dtype=torch.long)}, ValueError, r"target is shaped \(5,\)"),
        (
            {"target": torch.zeros(6, dtype=torch.long, device="meta")},
            ValueError,
            "target is on meta",
        ),
        ({"cost": torch.zeros(6, device="meta")}, ValueError, "cost is on meta"),
        ({"cost": torch.zeros(6, 1)}, ValueError, r"cost is shaped \(6, 1\).*broadcast"),
        ({"cost": None}, TypeError, "cost must be a number"),
        ({"phi": "hinge"}, ValueError, "phi must be 'ce'.*'hinge'"),
        ({"reduction": "average"}, ValueError, "reduction must be 'mean'.*'average'"),
        ({"backend": "triton"}, ValueError, "backend must be 'auto'.*'triton'"),
        ({"q": 0.5}, ValueError, "q applies only to phi='gce'"),
        ({"phi": "gce", "q": torch.ones((), requires_grad=True)}, ValueError, "no gradient"),
        ({"phi": "mae", "label_smoothing": 0.1}, ValueError, "label_smoothing applies only"),
        ({"label_smoothing": 2}, ValueError, r"label_smoothing must be in \[0, 1\], got 2"),
        ({"weight": torch.ones(6)}, ValueError, r"weight is shaped \(6,\); it must be \(5,\)"),
        ({"reject_logit": torch.ones(6, 1)}, ValueError, r"reject_logit is shaped \(6, 1\)"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_a_bad_argument(loss, change, error, message):
    u, y = problem()
    with pytest.raises(error, match=message):
        loss(**{"input": u, "target": y, "cost": 0.2} | change)


def test_a_bad_class_dimension():
    y = torch.zeros(2, 3, dtype=torch.long)
    with pytest.raises(ValueError, match="dim=-1"):
        reject_loss(torch.randn(2, 3, 6), y, 0.2)
    with pytest.raises(ValueError, match="dim=3 is not"):
        reject_loss(torch.randn(2, 3, 6), y, 0.2, dim=3)
    with pytest.raises(ValueError, match="at least 1 class"):
        reject_loss(torch.randn(2, 1, 3), y, 0.2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.ones(6, 3)}, ValueError, r"linear_weight is shaped \(6, 3\)"),
        ({"linear_weight": torch.eye(6).double()}, TypeError, "linear_weight is torch.float64"),
        ({"linear_bias": torch.ones(5)}, ValueError, r"linear_bias is shaped \(5,\)"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"logit_scale": NAN}, ValueError, "logit_scale must be positive"),
        ({"scratch_bytes": 0}, ValueError, "scratch_bytes must be positive"),
        ({"anchored": True}, ValueError, "anchored needs a reject_logit"),
    ],
)
def test_a_bad_layer(change, error, message):
    u, y = problem()
    with pytest.raises(error, match=message):
        linear_reject_loss(**{"input": u, "linear_weight": u, "target": y, "cost": 0.2} | change)


@pytest.mark.parametrize(
    "make", [RejectLoss, lambda *args, **options: RejectHead(2, 3, *args, **options)]
)
def test_modules_check_their_options_when_built(make):
    with pytest.raises(ValueError, match="cost must be"):
        make(2.0)
    with pytest.raises(ValueError, match="q applies"):
        make(0.2, q=0.5)
    with pytest.raises(TypeError, match="smoothing"):
        make(0.2, smoothing=0.5)


@pytest.mark.skipif(not (EMULATED or torch.cuda.is_available()), reason="no GPU")
@pytest.mark.parametrize(
    ("target", "cost", "message"),
    [(5, 0, "reject logit"), (2**32, 0, "target must"), (0, 2, "cost must")],
)
def test_cuda_asserts_with_a_message(target, cost, message):
    result = run_python(
        f"""
import conftest, torch, reject_ops
with torch.device("cpu" if conftest.EMULATED else "cuda"):
    u, y, cost = torch.randn(1, 6), torch.tensor([{target}]), torch.tensor([{cost}])
    print(reject_ops.reject_loss(u, y, cost, weight=torch.ones(5), backend="fused"))
""",
        cwd=os.path.dirname(__file__),
    )
    assert result.returncode != 0 and message in result.stderr + result.stdout


@on_the_host
@pytest.mark.parametrize("cost", [0.2, torch.tensor(0.2)])
@pytest.mark.parametrize(
    ("probs", "message"),
    [
        (torch.tensor([[0.9], [0.1]]), r"one column.*\[1 - p, p\]"),
        (torch.tensor([0.9, 0.1, 0.6]), r"vector of probs.*\[1 - p, p\]"),
        (torch.tensor([0.1, 0.2]), r"vector of probs.*\[1 - p, p\]"),
        (torch.tensor([[3.0, -1]]), "For logits.*softmax"),
        (torch.tensor([[0.5, -0.9]]), "For logits.*softmax"),
        (torch.tensor([[-0.1, -2.4]]), "For logits.*softmax"),
        (torch.tensor([[0.9, 0.8, 0.1]]), "summing to at most 1"),
    ],
)
def test_chow_refuses_what_is_not_a_distribution(probs, message, cost):
    with pytest.raises(ValueError, match=message):
        chow(probs, cost)


def test_chow_takes_one_row_and_rounded_or_truncated_ones():
    assert not chow(torch.tensor([0.1, 0.9]), 0.2).rejected
    assert not chow(torch.tensor([[0.1, 0.91], [0.0, 0.85]]).bfloat16(), 0.2).rejected.any()


def test_a_binary_models_one_logit_is_refused():
    for call in (predict, lambda u: reject_loss(u, torch.zeros(4).long(), 0.2)):
        with pytest.raises(ValueError, match="binary model needs one logit for each"):
            call(torch.randn(4, 1))


@on_the_host
def test_logits_are_refused_as_probability_targets(loss):
    with pytest.raises(ValueError, match=r"must hold probabilities.*softmax"):
        loss(problem()[0], torch.randn(6, 5), 0.2)
