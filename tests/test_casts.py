"""Under autocast, a weight large enough for huge pages is cast as any other."""

import pytest
import torch

from reject_ops import linear_reject_loss


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_gets_the_gradient_of_a_plain_cast(create_graph, transposed):
    torch.manual_seed(0)
    hidden, target = torch.randn(3, 128).bfloat16(), torch.arange(3)
    weight = (torch.randn(128, 16385).t() if transposed else torch.randn(16385, 128)) / 8
    weight.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        losses = [linear_reject_loss(hidden, w, target, 0.3) for w in (weight, weight.bfloat16())]
    got, want = (torch.autograd.grad(x, weight, create_graph=create_graph)[0] for x in losses)
    assert torch.equal(*losses) and torch.equal(got, want) and got.requires_grad == create_graph
