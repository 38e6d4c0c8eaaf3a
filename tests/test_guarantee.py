"""An error target holds on new data, in simulations whose true error is known."""

import math
import re

import numpy as np
import pytest
import torch
from scipy import stats

from reject_ops import Decision, RejectHead, Rejector, fit_offset, report
from reject_ops._core.decision import decide
from reject_ops._fitting.evidence import Evidence

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot support")


def ranked(s):
    return decide(torch.zeros_like(s, dtype=torch.long), s)


def coverage_of(s, wrong, **options):
    """Margins are uniform in [0, 1], so a threshold is its own coverage."""
    return min(max(-fit_offset(ranked(s), wrong, accepted_error=0.05, **options), 0), 1)


def cubic(rows):
    s = torch.rand(rows)
    return s, torch.rand(rows) < 0.005 + 0.6 * s**3


CUBIC_LIMIT = 0.3 ** (1 / 3)  # the coverage at which its true error is 5%


@pytest.mark.parametrize("rows", [300, 1000, 10_000])
def test_the_target_holds_at_the_confidence_level(rows):
    samples = [cubic(rows) for _ in range(300 if rows < 10_000 else 100)]
    safe, bare = (
        np.array([coverage_of(*sample, confidence_level=level) for sample in samples])
        for level in (0.95, None)
    )
    assert (safe > CUBIC_LIMIT).mean() <= 0.05 and (bare > CUBIC_LIMIT).mean() > 0.4
    assert safe.mean() > {300: 0.15, 1000: 0.5, 10_000: 0.6}[rows]


def test_a_target_missed_by_a_hair_is_seldom_passed():
    passed = [coverage_of(torch.rand(1000), torch.rand(1000) < 0.051) > 0 for _ in range(600)]
    assert np.mean(passed) <= 0.05


def test_a_few_errors_among_the_surest_rows_do_not_end_the_search():
    s = torch.arange(1000) / 1000
    assert coverage_of(s, s < 0.008) > 0.99


def test_59_right_answers_are_the_fewest_that_prove_5_percent():
    right = torch.zeros(59, dtype=torch.bool)
    assert coverage_of(torch.rand(59), right) > 0 == coverage_of(torch.rand(58), right[1:])
    for count, enough in ((59, True), (58, False)):
        groups = torch.arange(count).repeat(20)
        assert (coverage_of(groups * 0 + 0.5, groups < 0, groups=groups) > 0) == enough


@pytest.mark.parametrize("rare", [0.051, 0.02])
def test_the_target_holds_where_whole_groups_go_wrong(rare):
    groups, passed = torch.arange(100).repeat(30), []
    for _ in range(200):
        s, own = torch.rand(3000), torch.rand(3000) < (0.051 - rare) / (1 - rare)
        wrong = (torch.rand(100) < rare)[groups] | own
        passed.append([coverage_of(s, wrong, groups=ids) > 0 for ids in (groups, None)])
    grouped, naive = np.mean(passed, 0)
    assert grouped <= 0.05 < naive / 2


def test_groups_of_one_row_are_independent_rows():
    s, wrong = cubic(2000)
    assert coverage_of(s, wrong, groups=torch.randperm(2000)) == coverage_of(s, wrong)
    evidence = Evidence.of(wrong.numpy(), None, np.array([2000]))
    assert evidence.p_values(0.16) == pytest.approx(stats.binom.cdf(int(wrong.sum()), 2000, 0.16))


def test_groups_may_be_names_or_one_for_each_sequence():
    s, wrong = (x.view(500, 8) for x in cubic(4000))
    ids = torch.arange(500)[:, None]
    names = np.char.add("text ", ids.expand(500, 8).numpy().astype(str))
    assert coverage_of(s, wrong, groups=ids) == coverage_of(s, wrong, groups=names) > 0.4
    with pytest.raises(ValueError, match="groups is shaped"):
        coverage_of(s, wrong, groups=ids[:, 0])
    with pytest.raises(ValueError, match="groups applies only"):
        fit_offset(ranked(s), wrong, 0.2, groups=ids)


@pytest.mark.parametrize("level", [0.95, None])
def test_a_target_out_of_reach_says_so_and_answers_nothing(level):
    with pytest.warns(UserWarning, match="every row will be rejected") as caught:
        offset = fit_offset(
            ranked(torch.rand(500)),
            torch.ones(500).long(),
            accepted_error=0.05,
            confidence_level=level,
        )
    assert caught[0].filename == __file__
    assert ranked(torch.tensor([-math.inf, -1e30, 0])).shifted(offset).rejected.all()


def test_the_rows_that_a_warning_asks_for_are_about_enough():
    def attempt(rows):
        return coverage_of(torch.full((rows,), 0.5), torch.arange(rows) % 25 == 0)

    with pytest.warns(UserWarning, match="roughly") as caught:
        attempt(200)
    rows = int(re.search(r"roughly ([\d,]+) rows", str(caught[0].message))[1].replace(",", ""))
    assert attempt(rows) > 0 == attempt(rows // 4)


@pytest.mark.parametrize("level", [0, 1, 95, "high"])
def test_a_bad_confidence_level_is_named(level):
    with pytest.raises(ValueError, match="confidence_level must be"):
        Rejector(accepted_error=0.05, confidence_level=level)


def test_half_precision_margins_meet_the_goal():
    s, wrong = cubic(5000)
    decision = Decision(wrong.long() * 0, s > 0, (s + 3).bfloat16())
    for coverage in torch.linspace(0.1, 0.9, 17).tolist():
        shifted = decision.shifted(fit_offset(decision, wrong, coverage=coverage))
        assert coverage <= (~shifted.rejected).double().mean() < coverage + 0.03


def test_the_target_holds_for_every_class_at_once():
    floors, grid = torch.tensor([0.0, 0.051, 0.051, 0.051]), torch.linspace(0, 1, 200)

    def logits(label, s):
        return torch.eye(4)[label] * (8 - 7 * s[:, None])

    broken, answered = [], []
    for _ in range(60):
        label, s = torch.randint(4, (2000,)), torch.rand(2000)
        target = (label + (torch.rand(2000) < floors[label])) % 4
        rejector = Rejector(accepted_error=0.05, per_class=True).fit(logits(label, s), target)
        rejected = rejector(logits(torch.arange(4).repeat(200), grid.repeat_interleave(4))).rejected
        broken.append(not rejected.view(200, 4)[:, 1:].all())
        answered.append(1 - rejected[::4].float().mean())
    assert np.mean(broken) <= 0.05 and np.mean(answered) > 0.95
    with pytest.warns(UserWarning, match=r"3 of the 4 classes, such as \[1, 2, 3\]") as caught:
        rejector.fit(logits(label, s), (label + (label > 0)) % 4)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("grouped", [False, True])
def test_the_rows_that_prove_the_target_did_not_fit_the_score(grouped):
    """Features that can memorise the errors would pass any test on the rows that they had seen."""
    wrong, features = torch.rand(400) < 0.2, torch.randn(400, 300)
    copies = torch.arange(400).repeat(4 if grouped else 1)
    rejector = Rejector(accepted_error=0.05).fit(
        torch.full((len(copies),), 2.0),
        ~wrong[copies],
        features=features[copies],
        groups=copies if grouped else None,
    )
    assert rejector(torch.full((400,), 2.0), features=features).rejected.all()


@pytest.mark.parametrize("rows", [1500, 6000])
def test_a_calibrated_head_keeps_the_target_on_new_rows(rows):
    head, broken = RejectHead(8, 5, 0.5), []
    head.linear.weight.data *= 12
    new = torch.randn(20_000, 8)
    chance = (head.linear(new) / 2).softmax(1).amax(1)
    for _ in range(20):
        x = torch.randn(rows, 8)
        head.calibrate(x, (head.linear(x) / 2).softmax(1).multinomial(1)[:, 0], accepted_error=0.1)
        answered = ~head(new).rejected
        broken.append(1 - chance[answered].mean() > 0.1)
        assert answered.float().mean() > 0.2
    assert np.mean(broken) <= 0.05


def test_the_interval_is_clopper_and_pearsons_and_widens_with_groups():
    wrong, decision = torch.arange(200) < 20, ranked(-torch.ones(200))
    want = stats.binomtest(20, 200).proportion_ci(0.9)
    got = report(decision, wrong, 0.2, confidence_level=0.9).accepted_error_interval
    assert got == pytest.approx(tuple(want))
    grouped = report(decision, wrong, 0.2, groups=torch.arange(200) // 10)
    assert grouped.accepted_error_interval == pytest.approx(
        tuple(stats.binomtest(2, 20).proportion_ci())
    )
    assert report(decision.shifted(9), wrong, 0.2).accepted_error_interval == (0, 1)
