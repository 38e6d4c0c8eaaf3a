"""Derivatives of every order, and the operators as PyTorch's own checks see them."""

import pytest
import torch
from oracle import PHIS, REDUCTIONS, assert_near, problem
from torch.autograd import gradcheck, gradgradcheck

from reject_ops import linear_reject_loss, reject_loss, row_statistics
from reject_ops._core.objective import Objective
from reject_ops._core.table import Columns
from reject_ops._kernels.native import Task
from reject_ops._ops.packing import pack_columns, pack_task

ops = torch.ops.reject_ops


def leaves(device, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def check_both_orders(function, inputs):
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("options", [{"phi": phi} for phi in PHIS] + [{"label_smoothing": 0.2}])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradcheck(default_backend, options, reduction):
    device = default_backend.device
    y, weight = torch.tensor([0, -100, 2], device=device), torch.rand(3, device=device) + 0.1
    options = options | {"reduction": reduction, "backend": default_backend.name, "weight": weight}
    check_both_orders(lambda u: reject_loss(u, y, 0.2, **options), leaves(device, (3, 4)))
    check_both_orders(  # the reject logit depends on the others, and the cost is learnt
        lambda u, r, c: (
            reject_loss(u, y, 0.2, reject_logit=r + u.sum(1), **options)
            + reject_loss(u, y, c.sigmoid(), reject_logit=r, **options)
        ),
        leaves(device, (3, 3), (3,), (3,)),
    )
    options |= {"softcap": 3.0, "logit_scale": 0.7, "scratch_bytes": 1}
    check_both_orders(
        lambda x, w, b: linear_reject_loss(x, w, y, 0.2, linear_bias=b, **options),
        leaves(device, (3, 2), (4, 2), (4,)),
    )
    anchored = options.get("phi") != "least_squares"
    check_both_orders(
        lambda x, w, r, c: (
            linear_reject_loss(x, w, y, 0.2, reject_logit=r, anchored=anchored, **options)
            + linear_reject_loss(x, w, y, c.sigmoid(), reject_logit=r, anchored=anchored, **options)
        ),
        leaves(device, (3, 2), (3, 2), (3,), ()),
    )
    assert default_backend.ran("forward", "reduce", "expand")


def test_second_derivatives_are_finite_on_masked_and_peaked_rows(default_backend):
    u = torch.tensor([[200.0, -torch.inf, 0, 1], [-200, 0, -torch.inf, 0]])
    u, y = (
        u.to(default_backend.device).requires_grad_(),
        torch.tensor([0, 0], device=default_backend.device),
    )
    for phi in PHIS[:4]:
        loss = reject_loss(u, y, 0.2, phi=phi, backend=default_backend.name)
        (gradient,) = torch.autograd.grad(loss, u, create_graph=True)
        assert torch.autograd.grad(gradient.square().sum(), u)[0].isfinite().all()


@pytest.mark.parametrize("changed", [0, 1])
def test_changing_an_input_before_backward_raises(changed):
    tensors = problem()
    loss = reject_loss(tensors[0].requires_grad_(), tensors[1], 0.2)
    tensors[changed].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_loss_can_be_changed_in_place():
    u, y = problem()
    for function in (reject_loss, lambda u, *args: linear_reject_loss(u, torch.eye(6), *args)):
        loss = function(u.requires_grad_(), y, 0.2)
        loss /= 4
        assert_near(
            torch.autograd.grad(loss, u)[0] * 4, torch.autograd.grad(function(u, y, 0.2), u)[0]
        )


def test_saved_tensors_may_come_back_with_other_strides():
    u, y = problem()

    def restride(t):
        return torch.stack([t, t], -1)[..., 0]

    for loss in (lambda: reject_loss(u, y, 0.2), lambda: row_statistics(u, y).logsumexp().sum()):
        u.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, restride):
            hooked = loss()
        assert_near(torch.autograd.grad(hooked, u)[0], torch.autograd.grad(loss(), u)[0])


def operator_calls(device, dtype=torch.float32, reduction="mean"):
    u, y = (t.to(device) for t in problem(4, 5, dtype))
    x, w = u[:, :3].clone(), torch.randn(6, 3, dtype=dtype, device=device)
    table, columns = torch.randn(5, 4, device=device), Columns(1, 1, "none", -100)
    task = pack_task(Task(y, None, columns, Objective("gce", 0.2, 0.7, None, -100, reduction, 0.0)))
    logits, early = u.t().contiguous().t(), [reduction != "none"] * 2 + [False]
    columns, layer = pack_columns(columns), (x, w, None, 1 << 20)
    learnt = (x.clone().requires_grad_(), w.clone().requires_grad_(), None, 1 << 20)
    return {
        "loss": (logits, *task),
        **({"loss_and_gradients": (logits, *task)} if device == "cpu" else {}),
        "reduce": (logits, y, *columns),
        "expand": (logits, y, table, table[0], None, *columns),
        "linear_loss": (*layer, early, *task),
        "linear_reduce": (*layer, y, *columns),
        "linear_expand": (*layer, [True, True, False], y, table, None, None, *columns),
        "differentiable_loss": (logits.clone().requires_grad_(), False, *task),
        "statistics": (logits.clone().requires_grad_(), y, False, *columns),
        "differentiable_linear_loss": (*learnt, *task),
        "linear_statistics": (*learnt, y, *columns),
        "require": (y, "target", 5),
        "forbid": (y < 0, "message"),
    }


@pytest.mark.parametrize("name", operator_calls("cpu"))
@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float32, "mean"), (torch.bfloat16, "none")]
)
def test_opcheck(device, name, dtype, reduction):
    if (arguments := operator_calls(device, dtype, reduction).get(name)) is None:
        pytest.skip("for the CPU alone")
    assert set(torch.library.opcheck(getattr(ops, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", list(operator_calls("cpu"))[:-2])
def test_operators_check_what_the_kernels_trust(name):
    good = operator_calls("cpu")[name]
    tensors = [i for i, value in enumerate(good) if isinstance(value, torch.Tensor) and value.dim()]
    for i in tensors:
        for bad in (good[i].detach()[..., :1], good[i].detach().short()):
            if name in ("reduce", "expand", "statistics") and i == 0 and bad.is_floating_point():
                continue  # a shard may hold the reject column alone
            with pytest.raises((ValueError, TypeError, IndexError, RuntimeError)):
                getattr(ops, name)(*good[:i], bad, *good[i + 1 :])


def test_expand_refuses_to_be_differentiated():
    u, *rest = operator_calls("cpu")["expand"]
    with pytest.raises(RuntimeError, match="no derivative"):
        ops.expand(u.requires_grad_(), *rest)
