"""Metrics on a worked example, and their streaming forms."""

import matplotlib.figure
import pytest
import torch
from pytest import approx
from sklearn.metrics import roc_auc_score
from torchmetrics import MetricCollection

import reject_ops
from reject_ops import Decision, predict, report, risk_coverage, zero_one_c_risk
from reject_ops import torchmetrics as streaming
from reject_ops._core.decision import decide

# Right; right and wrong, tied; wrong and rejected; ignored.
DECISION = decide(torch.tensor([0, 1, 1, 0, 0]), torch.tensor([-3.0, -1, -1, 2, 0]))
TARGET = torch.tensor([0, 1, 0, 1, -100])


def test_the_worked_example(device):
    decision, target = Decision(*(t.to(device) for t in DECISION)), TARGET.to(device)
    assert zero_one_c_risk(decision, target, 0.2).item() == approx(0.3)
    cost = torch.tensor([0, 0, 0, 0.6, torch.nan], device=device)
    assert zero_one_c_risk(decision, target, cost).item() == approx(0.4)
    assert reject_ops.reject_rate(decision, target).item() == approx(1 / 4)
    assert reject_ops.accepted_error(decision, target).item() == approx(1 / 3)
    coverage = reject_ops.class_coverage(decision, target, 3)
    assert coverage.tolist() == approx([1, 0.5, torch.nan], nan_ok=True)
    summary = report(decision, target, 0.2)
    assert summary.standard_error == approx(torch.tensor([0, 0, 1, 0.2]).std().item() / 2)
    assert (summary.always_reject, summary.never_reject, summary.collapse) == (0.2, 0.5, None)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 2, 3, 1, 0]])
def test_tied_margins_enter_the_curve_together(order):
    curve = risk_coverage(Decision(*(t[order] for t in DECISION)), TARGET[order])
    assert curve.coverage.tolist() == [0.25, 0.75, 1]
    assert curve.accepted_error.tolist() == approx([0, 1 / 3, 1 / 2])
    assert curve.aurc() == approx((0 + 1 / 3 + 1 / 3 + 1 / 2) / 4)
    assert curve.augrc() == approx(0.5 * 0.125 + 0.25 * 0.375)


def test_no_rows_give_nan():
    assert zero_one_c_risk(DECISION, TARGET * 0 - 100, 0.2).isnan()
    assert risk_coverage(DECISION, TARGET * 0 - 100).aurc().isnan()


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="must be a Decision"):
        zero_one_c_risk(torch.zeros(5, 3), TARGET, 0.2)
    with pytest.raises(IndexError, match="got -1"):
        zero_one_c_risk(DECISION, TARGET - 1 + 101 * (TARGET < 0), 0.2)
    with pytest.raises(ValueError, match="cost must be"):
        zero_one_c_risk(DECISION, TARGET, torch.tensor(2.0))


def test_a_report_names_a_collapse():
    y, margin = torch.arange(400) % 4, torch.linspace(-1, 1, 400)
    assert "rejects nearly everything" in str(report(decide(y, margin + 2), y, 0.2))
    assert "lost classes" in report(decide(y.clamp(max=2), margin), y, 0.2).collapse
    assert "worse than never" in report(decide(y, margin), y, 0.2).collapse


def test_the_plot_draws_the_curve():
    ax = risk_coverage(DECISION, TARGET).plot(matplotlib.figure.Figure().subplots(), label="ours")
    assert list(ax.lines[0].get_xdata()) == [0.25, 0.75, 1]


def test_streaming_matches_all_at_once():
    u, y = torch.randn(300, 4).bfloat16(), torch.randint(3, (300,))
    y[::7] = -100
    decision = predict(u)
    whole, curve = report(decision, y, 0.2), risk_coverage(decision, y)
    for metric, want in [
        (streaming.ZeroOneCRisk(0.2), whole.risk),
        (streaming.RiskStandardError(0.2), whole.standard_error),
        (streaming.RejectRate(), whole.reject_rate),
        (streaming.AcceptedError(), whole.accepted_error),
        (streaming.ClassCoverage(3), reject_ops.class_coverage(decision, y, 3)),
        (streaming.AURC(), curve.aurc()),
        (streaming.AUGRC(), curve.augrc()),
    ]:
        for logits, target in zip(u.split(70), y.split(70), strict=True):
            metric(predict(logits), target)
        torch.testing.assert_close(metric.compute().float(), torch.as_tensor(want).float())


@pytest.mark.parametrize("first_target", [0, -100])
def test_each_metric_of_a_collection_is_as_if_alone(first_target):
    def metrics():
        return {
            "cheap": streaming.ZeroOneCRisk(0.05),
            "dear": streaming.ZeroOneCRisk(0.4),
            "error": streaming.RiskStandardError(0.4),
            "rate": streaming.RejectRate(),
            "wrong": streaming.AcceptedError(),
            "classes": streaming.ClassCoverage(2),
            "aurc": streaming.AURC(),
        }

    together, alone = MetricCollection(metrics()), metrics()
    first = decide(torch.zeros(2).long(), -torch.ones(2)), torch.full((2,), first_target)
    for batch in (first, (DECISION, TARGET)):
        for metric in (together, *alone.values()):
            metric.update(*batch)
    torch.testing.assert_close(together.compute(), {k: m.compute() for k, m in alone.items()})
    assert ["dear", "error"] in together.compute_groups.values()  # equal updates are still shared


def test_a_collection_keeps_apart_metrics_that_ignore_different_rows():
    together = MetricCollection({str(i): streaming.AURC(ignore_index=i) for i in (1, -100)})
    for target in (TARGET * 0, TARGET.clamp(min=0)):
        together.update(DECISION, target)
    assert together.compute()["1"] != together.compute()["-100"]


def test_a_streamed_curve_of_one_point_has_its_areas():
    metric = streaming.RiskCoverageCurve()
    metric.update(decide(torch.tensor([0, 1]), torch.zeros(2)), torch.tensor([0, 0]))
    curve = metric.compute()
    assert (curve.aurc(), curve.augrc()) == (0.5, 0.25)
    curve.plot(matplotlib.figure.Figure().subplots())


def test_auroc_is_that_of_the_margin_as_a_detector_of_errors():
    margin = torch.randn(500).round()
    wrong = torch.rand(500) < margin.sigmoid()
    decision, metric = decide(wrong.long() * 0, margin), streaming.ErrorAUROC()
    want = roc_auc_score(wrong, margin)
    assert reject_ops.error_auroc(decision, wrong) == approx(want) == metric(decision, wrong)
    for target in (wrong.long() * 0, wrong.long() * 0 + 1, wrong.long() * 0 - 100):
        assert reject_ops.error_auroc(decision, target).isnan()


def test_the_table_by_class():
    table = reject_ops.class_report(DECISION, TARGET)
    assert (table.classes.tolist(), table.rows.tolist()) == ([0, 1], [2, 2])
    assert (table.coverage.tolist(), table.accepted_error.tolist()) == ([0.5, 1], [0, 0.5])
    assert table.accepted_error_interval[0].tolist() == approx([0, 0.975])
    assert "50.00%     0.00% (0.00% to 97.50%)" in str(table)
    assert reject_ops.class_report(DECISION, TARGET, by="true").coverage.tolist() == [1, 0.5]


def test_metrics_take_numpy_arrays():
    arrays, cost = (Decision(*(t.numpy() for t in DECISION)), TARGET.numpy()), torch.rand(5)
    assert report(*arrays, cost.numpy()) == report(DECISION, TARGET, cost)
    assert zero_one_c_risk(*arrays, 0.2) == zero_one_c_risk(DECISION, TARGET, 0.2)
    assert risk_coverage(*arrays).aurc() == risk_coverage(DECISION, TARGET).aurc()
