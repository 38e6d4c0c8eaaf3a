"""How AURC and AUGRC stand to areas by trapezoids, which fd-shifts reports."""

import pytest
import torch
from pytest import approx

from reject_ops import Decision, risk_coverage


def curve_of(margin, wrong):
    return risk_coverage(
        Decision(wrong.long(), margin >= 0, margin), torch.zeros_like(wrong).long()
    )


def trapezoids(coverage, heights, at_zero):
    zero = coverage.new_zeros(1)
    return torch.trapezoid(torch.cat([zero + at_zero, heights]), torch.cat([zero, coverage])).item()


@pytest.mark.parametrize("first_is_wrong", [False, True])
def test_aurc_is_a_step_sum_and_augrc_is_not(first_is_wrong):
    wrong = torch.rand(50) < 0.3
    wrong[0] = first_is_wrong
    coverage = torch.arange(1, 51, dtype=torch.float64) / 50
    errors = wrong.cumsum(0) / (50 * coverage)
    curve = curve_of(torch.arange(50.0), wrong)
    assert curve.aurc().item() == approx(errors.mean().item())
    gap = curve.aurc().item() - trapezoids(coverage, errors, errors[0])
    assert gap == approx((errors[-1] - errors[0]).item() / 100) and gap != 0
    assert curve.augrc().item() == approx(trapezoids(coverage, errors * coverage, 0))


def test_ties_can_widen_the_gap():
    wrong = torch.arange(50) >= 25
    curve = curve_of(wrong.float(), wrong)
    assert curve.aurc() == 0.25 and trapezoids(curve.coverage, curve.accepted_error, 0) == 0.125
