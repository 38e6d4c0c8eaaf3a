"""Where Φ runs on the table, Inductor's backward leaves intact what expand reads."""

import torch
from oracle import assert_near

from reject_ops import FromLogProb, linear_reject_loss, reject_loss

PHI = FromLogProb(torch.neg)


def losses(x, w, y, cost):
    u = x @ w.t()
    soft = reject_loss(u * 2, u[:, 1:].detach().softmax(1), 0.2)
    soft += linear_reject_loss(x, w, u[:, 1:].detach().softmax(1), 0.2)
    soft += linear_reject_loss(x.tanh(), w, y, 0.2, phi=PHI.__call__, scratch_bytes=40200)
    return linear_reject_loss(x, w, y, 0.2, phi=PHI) + reject_loss(u, y, cost) + soft


def test_the_compiled_gradient_is_the_eager_one(device):
    x, w = (torch.randn(rows, 7, device=device, requires_grad=True) for rows in (9, 201))
    y, cost = torch.randint(200, (9,), device=device), torch.rand(9, device=device).requires_grad_()
    y[0] = -100
    values = (f(x, w, y, cost) for f in (torch.compile(losses, fullgraph=True), losses))
    for pair in zip(*(torch.autograd.grad(value, (x, w, cost)) for value in values), strict=True):
        assert_near(*pair)
