"""The gradient made in forward is used only when it is right, and held only once."""

import pytest
import torch
from conftest import EMULATED
from oracle import assert_near, loss, problem
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import reject_loss

pytestmark = pytest.mark.skipif(EMULATED, reason="CUDA reads twice")


@pytest.fixture
def taught():
    """Logits, targets and their gradient, once an upstream gradient of 1 is expected."""
    u, y = problem(40, 300)
    (want,) = torch.autograd.grad(loss(exact := u.double().requires_grad_(), y, 0.2), exact)
    u.requires_grad_()
    for _ in range(2):
        torch.autograd.grad(reject_loss(u, y, 0.2), u)
    return u, y, want


def test_any_run_of_upstream_gradients_is_followed(taught):
    u, y, want = taught
    for upstream in [1, 3, 3, 3, 0, 0, 0, -1, 1, 1, 1, 65536, 1, *[torch.nan] * 3, 1]:
        assert_near(torch.autograd.grad(reject_loss(u, y, 0.2) * upstream, u)[0], want * upstream)


def test_the_gradient_made_in_forward_is_the_one_returned(taught):
    u, y, _ = taught
    value = reject_loss(u, y, 0.2)
    value.grad_fn.guess.gradients[0].fill_(7)
    assert (torch.autograd.grad(value, u)[0] == 7).all()


def test_a_retained_graph_gives_fresh_gradients(taught):
    u, y, want = taught
    value = reject_loss(u, y, 0.2)
    (first,) = torch.autograd.grad(value, u, retain_graph=True)
    first.mul_(2)
    assert_near(torch.autograd.grad(value, u)[0], want)
    assert_near(first, 2 * want)


def test_of_many_losses_only_one_holds_a_gradient(taught):
    u, y, want = taught
    values = [reject_loss(u, y, 0.2) for _ in range(3)]
    assert [value.grad_fn.guess is not None for value in values] == [True, False, False]
    assert_near(torch.autograd.grad(sum(values), u)[0], 3 * want)


def test_a_checkpoint_holds_no_gradient(taught):
    u, y, want = taught
    value = checkpoint(reject_loss, u, y, 0.2, use_reentrant=False)
    assert value.grad_fn.guess is None
    assert_near(torch.autograd.grad(value, u)[0], want)


def test_a_watched_or_differentiated_backward_is_right(taught):
    u, y, want = taught
    value = reject_loss(u, y, 0.2)
    with FlopCounterMode(display=False):
        assert_near(torch.autograd.grad(value, u)[0], want)
    torch.autograd.grad(reject_loss(u, y, 0.2), u)
    (gradient,) = torch.autograd.grad(reject_loss(u, y, 0.2), u, create_graph=True)
    assert gradient.requires_grad
    assert_near(gradient, want)


def test_rows_with_their_own_upstream_follow_a_run_of_sums(taught):
    u, y, want = taught
    for _ in range(3):
        torch.autograd.grad(reject_loss(u, y, 0.2, reduction="none").sum(), u)
    upstream = torch.arange(40.0)
    losses = reject_loss(u, y, 0.2, reduction="none")
    (gradient,) = torch.autograd.grad(losses, u, upstream)
    assert_near(gradient, want * 40 * upstream[:, None])
