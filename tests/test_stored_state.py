"""Format 1 of each module's state_dict. These must load, and mean the same, in every release."""

import math

import pytest
import torch
from torch import tensor

from reject_ops import CorrectnessRejector, RejectHead, RejectLoss


def test_reject_head():
    head = RejectHead(4, 2, 0.5)
    head.load_state_dict(
        {
            "_extra_state": tensor([2.0, -0.25], dtype=torch.float64),
            "linear.weight": torch.eye(2, 4),
            "linear.bias": tensor([0.0, 1.0]),
            "reject.weight": torch.ones(1, 4),
            "reject.bias": tensor([-2.0]),
        }
    )
    label, _, margin = head(tensor([3.0, 0, 0, 0]))
    assert label == 0
    assert margin == pytest.approx(
        math.log(1 + math.exp(-1)) + math.log(0.5) + 0.5 - 0.25, abs=1e-6
    )


def test_reject_loss():
    loss = RejectLoss(tensor(0.0), weight=torch.ones(2), reduction="sum")
    loss.load_state_dict({"cost": tensor(0.5), "class_weight": tensor([1.0, 2.0])})
    assert loss(torch.zeros(1, 3), tensor([1])) == pytest.approx(3 * math.log(3))


def test_correctness_rejector():
    rejector = CorrectnessRejector(1)
    rejector.load_state_dict({"weight": tensor([2.0, -1.0, 3.0]), "bias": tensor(-3.0)})
    margin = rejector(tensor([1.0]), tensor(0.5), tensor(0), 0.5).margin
    assert margin == pytest.approx(math.log(0.5) - math.log(1 / 3))


def test_modules_built_for_half_precision_load_without_rounding():
    """As `from_pretrained(dtype=torch.bfloat16)` builds them."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        loss, rejector = RejectLoss(tensor(0.5)), CorrectnessRejector(1)
    finally:
        torch.set_default_dtype(torch.float32)
    loss.load_state_dict({"cost": tensor(0.999)})
    rejector.load_state_dict({"weight": torch.full((3,), 0.999), "bias": tensor(0.999)})
    assert loss.cost == rejector.bias == rejector.weight[2] == tensor(0.999)
