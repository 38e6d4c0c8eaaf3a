"""Rejector: any classifier's scores in, decisions that meet a goal out."""

import numpy as np
import onnxruntime
import pytest
import torch
from oracle import INF, NAN, run_python

from reject_ops import Rejector, chow, report, zero_one_c_risk


def drawn(logits):
    return logits.softmax(-1).reshape(-1, logits.shape[-1]).multinomial(1).view(logits.shape[:-1])


def problem(rows=4000, classes=5):
    logits = torch.randn(rows, classes) * 3
    return logits, drawn(logits)


def regret(decision, chance, cost):
    """Against Bayes's rule, where the best class is right with a known chance."""
    return (torch.where(decision.rejected, cost, 1 - chance) - (1 - chance).clamp(max=cost)).mean()


@pytest.mark.parametrize("scale", [0.001, 1.0, 4.0, 1000.0])
def test_one_fit_is_right_at_every_cost(device, scale):
    logits, y = (x.to(device) for x in problem())
    rejector, chance = Rejector(0.2).fit(logits * scale, y), logits.softmax(1).amax(1)
    assert regret(rejector(logits * scale), chance, 0.2) < 3e-4
    for cost in (0.0, 0.02, 0.5, 1.0):
        decision = rejector(logits * scale, cost=cost)
        assert regret(decision, chance, cost) < 3e-4
        torch.testing.assert_close(decision, rejector(logits * scale, cost=chance * 0 + cost))


def test_it_falls_back_on_the_confidence_where_nothing_else_helps():
    logits, y = problem()
    features = torch.randn(4000, 20)
    decision = Rejector(0.2).fit(logits, y, features=features)(logits, features=features)
    assert torch.equal(decision.rejected, chow(logits.softmax(1), 0.2).rejected)


@pytest.mark.parametrize("signal", ["class", "gap", "entropy", "feature"])
def test_it_learns_what_tells_of_errors(signal):
    logits, features = torch.randn(20_000, 6) * 2, torch.randn(20_000, 3) * 1e3 + 1e4
    p, label = logits.softmax(1), logits.argmax(1)
    top = logits.topk(2).values
    odds = {
        "class": p.amax(1).logit() + 2 * (label % 2),
        "gap": 3 * (top[:, 0] - top[:, 1]) - 1,
        "entropy": 6 + 5 * (p * p.log()).sum(1),
        "feature": p.amax(1).logit() + (features[:, 1] - 1e4) / 500,
    }[signal]
    y = (label + (torch.rand(20_000) > odds.sigmoid())) % 6
    rejector = Rejector(0.3).fit(logits[:6000], y[:6000], features=features[:6000])
    ours, plain = (
        regret(d, odds.sigmoid(), 0.3) for d in (rejector(logits, features=features), chow(p, 0.3))
    )
    assert ours < plain / 8


def test_every_form_of_binary_scores_gives_the_same_decisions():
    z = torch.randn(2000, dtype=torch.float64) * 3
    y, pair = torch.rand(2000) < (z / 2).sigmoid(), torch.stack([0 * z, z], 1)
    want = Rejector(0.2).fit(pair, y.long())(pair)
    assert torch.equal(want.label, (z > 0).long()) and 0 < want.rejected.sum() < 2000
    forms = [(z, False), (z[:, None], False), (z.sigmoid(), True), (pair.softmax(1), True)]
    for scores, probabilities in forms:
        rejector = Rejector(0.2, probabilities=probabilities).fit(scores.numpy(), y.numpy())
        torch.testing.assert_close(rejector(scores.numpy()), want, atol=1e-4, rtol=1e-4)
        assert rejector(scores[0] if scores.dim() == 1 else scores[:1]).label == want.label[0]


def test_a_forests_votes_are_fitted():
    logits, y = problem()
    votes = torch.distributions.Multinomial(10, logits=logits * 1.5).sample() / 10
    assert (votes[torch.arange(4000), y] == 0).any() and (votes == 1).any()
    decision = Rejector(0.1, probabilities=True).fit(votes, y)(votes)
    assert decision.margin.isfinite().all()
    assert zero_one_c_risk(decision, y, 0.1) <= zero_one_c_risk(chow(votes, 0.1), y, 0.1)


def test_ignored_rows_are_as_if_absent():
    logits, y = problem()
    features, kept = torch.randn(4000), torch.rand(4000) > 0.3
    want = Rejector(accepted_error=0.1).fit(logits[kept], y[kept], features=features[kept])
    logits[~kept], features[~kept], y[~kept] = NAN, NAN, -100
    got = Rejector(accepted_error=0.1).fit(
        logits.view(40, 100, 5), y.view(40, 100), features=features.view(40, 100)
    )
    torch.testing.assert_close(got.state_dict(), want.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_coverage_goal_is_met(dtype):
    logits, y = problem()
    decision = Rejector(coverage=0.6).fit(logits.to(dtype), y)(logits.to(dtype))
    assert 2400 <= (~decision.rejected).sum() <= 2402


def test_a_broken_row_is_rejected_and_a_masked_class_is_not():
    logits, y = problem()
    rejector = Rejector(0.5).fit(logits, y, features=y + torch.randn(4000))
    rows = torch.tensor([[9, 0, 0, 0, value] for value in (NAN, INF, -INF, 0, 0, 0)])
    features = torch.tensor([0, 0, 0, NAN, INF, -INF])
    assert rejector(rows, features=features).rejected.tolist() == [1, 1, 0, 1, 1, 1]
    assert rejector(rows[:0], features=features[:0]).margin.shape == (0,)


def test_a_fit_is_repeatable_and_leaves_the_generator_alone():
    logits, y = problem()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        first = Rejector(accepted_error=0.1).fit(logits * 2, y)
    second = Rejector(accepted_error=0.1).fit(logits.requires_grad_() * 2, y)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert report(first.fit(logits, y)(logits), y, 0.2).accepted_error < 0.1


@pytest.mark.parametrize("rows", [1, 2, 50])
def test_a_handful_of_right_answers_gives_a_finite_fit(rows):
    logits, _ = problem(rows)
    assert Rejector(0.2).fit(logits, logits.argmax(1))(logits).margin.isfinite().all()


def test_bad_input_is_named_and_changes_nothing():
    logits, y = problem(100)
    rejector = Rejector(0.2).fit(logits, y)
    before = rejector(logits)
    for error, message, call in [
        (ValueError, "probabilities=True", lambda: rejector.fit(logits.softmax(1), y)),
        (ValueError, "probabilities=True", lambda: rejector.fit(logits[:, 0].sigmoid(), y % 2)),
        (ValueError, "For logits", lambda: Rejector(probabilities=True).fit(logits, y)),
        (ValueError, "For logits", lambda: Rejector(probabilities=True).fit(logits[:, 0], y % 2)),
        (IndexError, "got 5", lambda: rejector.fit(logits, y * 0 + 5)),
        (ValueError, "classes last", lambda: rejector.fit(logits.t(), y)),
        (ValueError, "at least one row", lambda: rejector.fit(logits, y * 0 - 100)),
        (ValueError, "finite", lambda: rejector.fit(logits * NAN, y)),
        (ValueError, "features of row 0", lambda: rejector.fit(logits, y, features=logits * NAN)),
        (ValueError, "features is shaped", lambda: rejector.fit(logits, y, features=logits[1:])),
        (ValueError, "the fit saw", lambda: rejector(logits[:, 1:])),
        (ValueError, "the fit saw", lambda: rejector(logits, features=logits)),
        (ValueError, "holds probabilities", lambda: rejector(logits.softmax(1))),
        (ValueError, "cost must be", lambda: rejector(logits, cost=2.0)),
        (ValueError, "not fitted", lambda: Rejector(0.2)(logits)),
        (ValueError, "not fitted", lambda: Rejector(0.2, num_classes=5)(logits)),
        (ValueError, "needs a cost", lambda: Rejector().fit(logits, y)(logits)),
        (ValueError, "only one", lambda: Rejector(0.2, accepted_error=0.1)),
        (ValueError, "per_class applies", lambda: Rejector(0.2, per_class=True)),
        (TypeError, "must be a tensor", lambda: rejector(logits.tolist())),
    ]:
        with pytest.raises(error, match=message):
            call()
    torch.testing.assert_close(rejector(logits), before)


def test_pytorchs_default_device_and_dtype_play_no_part():
    logits, y = problem()
    ours, theirs = (Rejector(accepted_error=0.2, per_class=True) for _ in range(2))
    theirs.fit(logits, y)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            ours.fit(logits, y)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(ours(logits).margin, theirs(logits).margin)


def test_a_long_fit_shows_progress(monkeypatch, capsys):
    Rejector().fit(*problem(100))
    assert not capsys.readouterr().err
    monkeypatch.setattr("reject_ops._fitting.progress._DELAY", 0)
    Rejector().fit(*problem(100))
    assert "reading the validation rows" in capsys.readouterr().err


def test_it_compiles_exports_and_runs_without_the_package(tmp_path):
    logits, y = problem()
    p, features = (logits * 2).softmax(1), torch.randn(4000, 2) + (logits.argmax(1) == y)[:, None]
    rejector = Rejector(accepted_error=0.1, per_class=True, probabilities=True).eval()
    rejector.fit(p, y, features=features)
    p[0, 0], rows = NAN, {0: torch.export.Dim("rows")}
    want = rejector(p, features=features)
    compiled = torch.compile(rejector, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(p, features=features), want, equal_nan=True)

    program = torch.export.export(
        rejector, (p[:9],), {"features": features[:9]}, dynamic_shapes=(rows, rows)
    )
    torch.export.save(program, tmp_path / "rejector.pt2")
    torch.save((p, features, tuple(want)), tmp_path / "data.pt")
    code = """
import sys, torch
sys.modules["reject_ops"] = None
p, features, want = torch.load("data.pt")
got = torch.export.load("rejector.pt2").module()(p, features=features)
torch.testing.assert_close(got, want, equal_nan=True)
"""
    result = run_python(code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr

    torch.onnx.export(program, f=tmp_path / "rejector.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "rejector.onnx")
    _, rejected, _ = session.run(None, {"input": p.numpy(), "features": features.numpy()})
    assert np.array_equal(rejected, want.rejected)


def test_importing_the_package_leaves_scipy_for_later():
    assert not run_python("import sys, reject_ops; assert 'scipy' not in sys.modules").returncode


def test_the_top_probabilities_alone_are_not_taken_for_certainty():
    p = torch.randn(200, 5).softmax(1)
    rejector = Rejector(0.3, probabilities=True).fit(p, p.multinomial(1)[:, 0])
    with pytest.raises(ValueError, match="top few alone"):
        rejector(torch.tensor([[0.1, 0, 0, 0, 0]]))


def test_a_binary_fit_on_logits_refuses_a_batch_of_probabilities():
    z = torch.randn(200) * 3
    rejector = Rejector(0.3).fit(z, torch.rand(200) < z.sigmoid())
    assert rejector(torch.rand(20)).label.all()
    with pytest.raises(ValueError, match="holds probabilities"):
        rejector(z.sigmoid())


def test_a_goal_is_never_changed_or_dropped_silently():
    z, y = torch.randn(200, 5), torch.randint(5, (200,))
    fitted, loaded = Rejector(coverage=0.5).fit(z, y), Rejector()
    with pytest.raises(AttributeError, match="part of its fit"):
        fitted.cost = 0.4
    loaded.load_state_dict(fitted.state_dict())
    with pytest.raises(ValueError, match="build a Rejector with it"):
        loaded.fit(z, y)
    assert torch.equal(loaded(z).margin, fitted(z).margin)
