"""Decisions, and what is fitted for them on validation data."""

import contextlib
import math

import pytest
import torch
from conftest import make_backend
from oracle import INF, NAN, pick, seeded_cases
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import (
    CorrectnessRejector,
    RejectHead,
    accepted_error,
    chow,
    fit_offset,
    fit_temperature,
    predict,
    predict_proba,
    ramp,
    zero_one_c_risk,
)
from reject_ops._core.decision import decide


@pytest.mark.parametrize("copies", [1, 3000])
@pytest.mark.parametrize("separate", [False, True])
def test_ties_and_nan_reject(device, copies, separate):
    rows = [[1, 2, 0], [1, 0, 3], [2, 1, 2], [0, NAN, -1], [0, 1, NAN], [0, INF, 1], [0, 1, -INF]]
    u = torch.tensor(rows, device=device).repeat(copies, 1)
    label, rejected, margin = predict(u[:, :2], reject_logit=u[:, 2]) if separate else predict(u)
    assert label[:3].tolist() == [1, 0, 0] and label.max() == 1
    assert rejected[:7].tolist() == [False, True, True, True, True, False, False]
    want = torch.tensor([-2, 2, 0, NAN, NAN, -INF, -INF], device=device)
    torch.testing.assert_close(margin[:7], want, equal_nan=True)


def test_chow_answers_only_above_one_minus_the_cost():
    probs = torch.tensor([[0.8, 0.2], [0.19, 0.81], [0.5, 0.5]])
    assert chow(probs, 0.2).rejected.tolist() == [True, False, True]
    assert chow(probs, torch.tensor([1.0, 0.0, 0.6])).rejected.tolist() == [False, True, False]
    with pytest.raises(ValueError, match="probs must be"):
        chow(probs * 5, 0.2)


def test_probabilities_that_cannot_be_recovered_raise():
    for options in ({"phi": "mae"}, {"phi": "gce", "q": 1.0}):
        with pytest.raises(ValueError, match="can be recovered for"):
            predict_proba(torch.randn(2, 3), **options)
    assert predict_proba(-torch.ones(1, 3), phi="least_squares").tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("temperature", [0.2, 1.0, 8.0])
def test_the_temperature_is_found(temperature):
    logits = torch.randn(20000, 6) * 2
    logits[:, 0] = -INF
    y = logits.softmax(1).multinomial(1)[:, 0]
    logits[0], y[0] = NAN, -100
    with torch.inference_mode():
        assert fit_temperature(logits * temperature, y.clone()) == pytest.approx(
            temperature, rel=0.05
        )


def test_separable_data_gives_a_finite_temperature():
    assert 0 < fit_temperature(torch.eye(3), torch.arange(3)) < 0.2


@pytest.mark.filterwarnings("ignore:.*cannot support")
@seeded_cases(150)
def test_offsets_are_the_best_that_any_threshold_gives():
    rows, level = pick(1, 2, 3, 5, 20), pick(0.0, 0.2, 0.5, 1.0)
    margin = torch.tensor([pick(-INF, -3, 0, 1, 1 + 2**-23, 2.5, INF, NAN) for _ in range(rows)])
    wrong = torch.rand(rows) < 0.4
    y, decision = wrong.long(), decide(wrong.long() * 0, margin.float())
    every = [decision.shifted(-t) for t in (-INF, -3, 0, 1, 1 + 2**-23, 2.5, 3)]

    def fitted(**goal):
        return decision.shifted(fit_offset(decision, y, **goal))

    def answered(d):
        return int((~d.rejected).sum())

    cost = torch.rand(len(y)) * level
    best = min(zero_one_c_risk(d, y, cost) for d in every)
    assert zero_one_c_risk(fitted(cost=cost), y, cost) == pytest.approx(best.item(), abs=1e-6)
    within = [answered(d) for d in every if not accepted_error(d, y) > level]
    assert answered(fitted(accepted_error=level, confidence_level=None)) == max(within)
    if enough := [answered(d) for d in every if answered(d) / len(y) >= level]:
        assert answered(fitted(coverage=level)) == min(enough)
    else:
        with pytest.raises(ValueError, match="out of reach"):
            fitted(coverage=level)


def test_an_offset_needs_one_goal_and_some_rows():
    decision, y = predict(torch.randn(4, 3)), torch.zeros(4, dtype=torch.long)
    with pytest.raises(ValueError, match="only one of"):
        fit_offset(decision, y, 0.2, coverage=0.5)
    with pytest.raises(ValueError, match="at least one row"):
        fit_offset(decision, y - 100, 0.2)


def test_ramp():
    assert [ramp(step, 4, 1.0, 0.2) for step in (0, 2, 4, 9)] == pytest.approx([1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize("signal", [0.0, 2.0])
def test_the_rejector_uses_the_hidden_state_only_where_it_helps(signal):
    hidden, confidence, label = (
        torch.randn(8000, 50) + 3,
        torch.rand(8000),
        torch.zeros(8000).long(),
    )
    chance = (confidence.logit() + signal * (hidden[:, 0] - 3)).sigmoid()
    y = (torch.rand(8000) > chance).long()
    rejector = CorrectnessRejector(50)
    before = rejector(hidden, confidence, label, 0.3)
    assert torch.equal(before.rejected, confidence <= 0.7)
    with torch.inference_mode():
        rejector.fit(hidden[:2000].clone(), confidence[:2000].clone(), label[:2000], y[:2000])
    after = rejector(hidden, confidence, label, 0.3)
    best = (1 - chance).clamp(max=0.3)
    old, new = ((torch.where(d.rejected, 0.3, 1 - chance) - best).mean() for d in (before, after))
    assert new < (old / 10 if signal else 5e-4)


@pytest.mark.parametrize("cost", [0.0, 0.4, 1.0])
def test_chow_is_the_same_for_a_float_and_a_tensor_cost(cost):
    probs = torch.randn(50, 4).mul(2).softmax(1)
    probs[0], probs[1, 2], probs[2] = 0, torch.nan, torch.tensor([0, 0, 1.0, 0])
    torch.testing.assert_close(chow(probs, cost), chow(probs, torch.tensor(cost)), equal_nan=True)


@pytest.mark.parametrize("shape", [(9,), (70, 9), (3, 3001), (2, 9, 5, 7), (0, 9)])
def test_probabilities_are_the_same_with_and_without_a_gradient(device, monkeypatch, shape):
    backend = make_backend(device, monkeypatch)
    monkeypatch.setattr("reject_ops._ops.softmax._LEAST_LOGITS", 0)
    u = torch.randn(shape, device=device) * 5
    u.view(-1)[1:2], u.view(-1)[20:21], u.view(-1)[40:41] = -torch.inf, torch.nan, torch.inf
    got, want = predict_proba(u), predict_proba(u.clone().requires_grad_())
    assert want.requires_grad and got.is_contiguous()
    assert backend.ran("reduce", "expand") == (device == "cpu")
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("anchored", [False, True])
@pytest.mark.parametrize("row", [[-torch.inf] * 2, [1.0, torch.nan], [torch.inf, 1.0]])
def test_a_broken_row_is_decided_alike_on_every_route(device, row, anchored):
    u, reject = (
        torch.tensor([row, row], device=device),
        torch.tensor([0, -torch.inf], device=device),
    )
    want = reject - (u.log_softmax(1) if anchored else u).amax(1)
    for mode in (contextlib.nullcontext(), FlopCounterMode(display=False)):
        with mode:
            got = predict(u, reject_logit=reject, anchored=anchored)
        torch.testing.assert_close(got.margin, want, equal_nan=True)
        assert torch.equal(got.rejected, ~(want < 0))


def test_scores_in_the_wrong_form_are_refused_with_the_fix():
    z, y = torch.randn(40), torch.randint(2, (40,))
    head = RejectHead(1, 1, 0.2)
    for call in (
        lambda: fit_temperature(z, y),
        lambda: fit_temperature(z[:, None], y),
        lambda: head.calibrate(z[:, None], y),
        lambda: head.confidence(z[:, None]),
        lambda: head(z[:, None]),
    ):
        with pytest.raises(ValueError, match=r"one score a row.*\[0, z\]"):
            call()
    with pytest.raises(ValueError, match="pass their log"):
        fit_temperature(torch.randn(40, 2).softmax(1), y)
    with pytest.raises(ValueError, match="For logits, pass"):
        CorrectnessRejector(1)(z[:, None], z * 3, y, 0.2)


@pytest.mark.parametrize("scale", [1e-6, 0.001, 1000.0])
def test_a_temperature_far_from_one_is_found(scale):
    logits = torch.randn(20000, 6) * 2
    y = logits.softmax(1).multinomial(1)[:, 0]
    assert fit_temperature((logits * scale).numpy(), y.numpy()) == pytest.approx(scale, rel=0.03)


def test_a_handful_of_errors_sets_the_temperature():
    logits, y = torch.tensor([0.0, 4.0]).expand(200_000, 2), (torch.arange(200_000) >= 13).long()
    want = 4 / math.log((200_000 - 13) / 13)
    assert fit_temperature(logits, y) == pytest.approx(want, rel=1e-3)


def test_a_true_class_of_probability_zero_is_left_out_of_the_temperature():
    logits = torch.randn(2000, 4) * 2
    y = (logits / 2).softmax(1).multinomial(1)[:, 0]
    logits[0, y[0]], logits[1] = -INF, torch.eye(4)[y[1]].log()
    want = fit_temperature(logits[2:], y[2:])
    assert fit_temperature(logits, y) == pytest.approx(want, rel=1e-3)


def test_the_old_call_of_the_correctness_rejector_names_the_new_one():
    with pytest.raises(TypeError, match="not label == target"):
        CorrectnessRejector(2).fit(torch.randn(9, 2), torch.rand(9), torch.rand(9) < 0.5)


def test_numpy_arrays_serve_as_tensors():
    u = torch.randn(30, 4)
    for function in (predict, predict_proba, lambda x: chow(x, 0.5)):
        torch.testing.assert_close(
            function(u.softmax(1).numpy()[::-1]), function(u.softmax(1).flip(0))
        )


def test_each_row_may_have_its_own_offset():
    decision = decide(torch.tensor([0, 1, 1]), torch.tensor([-1.0, -1.0, -3.0]))
    offsets = torch.tensor([0.5, 2.0])[decision.label]
    for given in (offsets, offsets.numpy()):
        assert decision.shifted(given).rejected.tolist() == [False, True, False]
    with pytest.raises(ValueError, match="offset is shaped"):
        decision.shifted(offsets[:, None])
