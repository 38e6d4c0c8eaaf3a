"""`inplace=True` writes the gradient over the logits where that is safe, and is never wrong."""

import oracle
import pytest
import torch
from conftest import EMULATED
from oracle import PHIS, assert_near, pick, problem, seeded_cases
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from reject_ops import FromLogProb, RejectLoss, reject_loss


def expected(z, y, loss=oracle.loss):
    exact = z.detach().cpu().double().requires_grad_()
    return torch.autograd.grad(loss(exact, y.cpu(), 0.2), exact)[0]


@pytest.fixture
def leaf(device):
    z, y = problem(8, 40)
    return z.to(device).requires_grad_(), y.to(device)


@seeded_cases(150)
def test_it_gives_the_same_bits_in_the_logits_own_memory(backend):
    width, pixels = pick(2, 3, 7, 11, 13, 17, 40, 97, 300, 1031, 33001), pick((), (), (5,))
    z = torch.randn(pick(1, 3, 37) if width < 2000 else 2, width + 3, *pixels) * 3
    z = z.to(backend.device, pick(*oracle.DTYPES)).requires_grad_()
    y = torch.randint(width - 1, (len(z), *pixels), device=backend.device)
    y.view(-1)[1::3] = pick(0, -100)
    options = {"phi": pick(*PHIS, FromLogProb(torch.square)), "backend": backend.name}
    options["reduction"] = pick(*oracle.REDUCTIONS)
    if pick(False, True):
        options["reject_logit"] = torch.randn(y.shape, device=backend.device)
    lay_out = pick(
        lambda: z[:, :width].clone(memory_format=torch.contiguous_format),
        lambda: z.clone()[:, 1 : width + 1],
        lambda: (
            z[:, :width]
            .transpose(0, 1)
            .clone(memory_format=torch.contiguous_format)
            .transpose(0, 1)
        ),
    )
    upstream = torch.randn(y.shape if options["reduction"] == "none" else (), device=z.device)
    found = []
    for inplace in (False, True):
        u = lay_out()
        before = u.detach().clone()
        loss = reject_loss(u, y, 0.2, inplace=inplace, **options)
        assert torch.equal(u, before)
        found += torch.autograd.grad(loss, u, upstream.to(loss.dtype))
        assert (found[-1].data_ptr() == u.data_ptr()) == (inplace and backend.name == "fused")
        assert inplace or torch.equal(u, before)
    if u.is_contiguous():
        assert torch.equal(*found)
    else:  # a fresh gradient has other strides, so other code may round it
        assert_near(*found, tolerance=max(2 * torch.finfo(z.dtype).eps, 1e-5))


def test_a_training_loop_stays_in_place(leaf):
    (z, y), loss = leaf, RejectLoss(0.2, inplace=True)
    for upstream in (1, 1, 1, 3, 0):
        u = z * 1
        (gradient,) = torch.autograd.grad(loss(u, y) * upstream, u)
        assert gradient.data_ptr() == u.data_ptr()
        assert_near(gradient, expected(z, y) * upstream)


@pytest.mark.parametrize(
    "make", [lambda z: z, lambda z: z[:], lambda z: (z[:1] * 1).expand(8, -1)], ids=range(3)
)
def test_leaves_and_overlapping_views_are_left_alone(leaf, make):
    z, y = leaf
    u = make(z)
    before = u.detach().clone()
    (gradient,) = torch.autograd.grad(reject_loss(u, y, 0.2, inplace=True), u)
    assert_near(gradient, expected(before, y))
    assert torch.equal(u, before)


def test_a_retained_graph_and_second_derivatives(leaf):
    z, y = leaf
    loss = reject_loss(z * 1, y, 0.2, inplace=True)
    for retain in (True, True, False):
        assert_near(torch.autograd.grad(loss, z, retain_graph=retain)[0], expected(z, y))
    second = []
    for inplace in (False, True):
        loss = reject_loss(z * 1, y, 0.2, inplace=inplace)
        (first,) = torch.autograd.grad(loss, z, create_graph=True)
        second += torch.autograd.grad(first.square().sum(), z)
    assert torch.equal(*second)


@pytest.mark.parametrize("other", ["tanh", "square", "itself"])
def test_another_use_of_the_logits_raises_as_usual(leaf, other):
    z, y = leaf
    u = z.tanh() if other == "tanh" else z * 1
    extra = {"tanh": 0, "square": u.square().sum(), "itself": reject_loss(u, y, 0.2, inplace=True)}
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (extra[other] + reject_loss(u, y, 0.2, inplace=True)).backward()


def test_logits_that_autograd_cannot_watch_are_spared(leaf):
    z, y = leaf
    want = expected(z, y, lambda z, *rest: oracle.loss(z.tanh(), *rest))

    def loss(z):
        return reject_loss(z.tanh(), y, 0.2, inplace=True)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
        hooked, u = loss(z), z.tanh()
    outside = reject_loss(u, y, 0.2, inplace=True)
    for value in (hooked, outside, checkpoint(loss, z, use_reentrant=False)):
        assert_near(torch.autograd.grad(value, z)[0], want)


@pytest.mark.skipif(EMULATED, reason="the compiler is slow under sanitizers")
def test_the_compiler_reuses_dead_logits(device, compiled_as_large):
    torch.compiler.reset()
    layer = torch.nn.Linear(8, 101, bias=False, device=device)
    x, y = torch.randn(37, 8, device=device), torch.randint(100, (37,), device=device)
    y[0] = -100

    def step(loss):
        return torch.autograd.grad(3 * loss(x, inplace=True), layer.weight)[0]

    def loss(x, inplace):
        return reject_loss(layer(x), y, 0.2, phi="squared", inplace=inplace)

    got, sources = run_and_get_code(step, torch.compile(loss, fullgraph=True))
    assert_near(got, step(loss))
    assert "empty_strided" not in "".join(
        line for line in sources[1].splitlines() if "((37, 101)" in line
    )
    assert "reject_ops.expand" not in sources[1]
