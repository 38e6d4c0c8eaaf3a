"""Every entry point under everything that PyTorch can do to it, against float64."""

import copy
import io
import pickle

import oracle
import pytest
import torch
from oracle import assert_near
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import RejectHead, RejectLoss, linear_reject_loss, reject_loss

OPTIONS = {"phi": "gce", "q": 0.5}


class Entry(nn.Module):
    """One way in, as a module of (x, y). `exact` is the same through the oracle."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.module = kind, RejectLoss(0.2, **OPTIONS)
        self.head = RejectHead(4, 3, 0.2, **OPTIONS, dtype=torch.float64)
        nn.init.normal_(self.head.reject.weight)
        self.weight = nn.Parameter(torch.randn(4, 4, dtype=torch.float64))

    def forward(self, x, y):
        if self.kind == "function":
            return reject_loss(x, y, 0.2, **OPTIONS)
        if self.kind == "linear":
            return linear_reject_loss(x, self.weight.to(x.dtype), y, 0.2, **OPTIONS)
        return self.module(x, y) if self.kind == "module" else self.head(x, y)

    def exact(self, x, y):
        if self.kind in ("function", "module"):
            return oracle.loss(x, y, 0.2, **OPTIONS)
        if self.kind == "linear":
            return oracle.linear_loss(x, self.weight.cpu(), y, 0.2, **OPTIONS)
        return oracle.head_loss(self.head, x, y, 0.2)


@pytest.fixture(params=["function", "module", "linear", "head"])
def entry(request, device):
    torch.compiler.reset()
    return Entry(request.param).to(device)


@pytest.fixture
def batch(device):
    return torch.randn(5, 4, dtype=torch.float64, device=device), torch.tensor(
        [0, 2, -100, 1, 2], device=device
    )


def gradient(f, x, y):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x, y), x)[0]


def double_backward(f, x, y):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(f(x, y), x, create_graph=True)
    return torch.autograd.grad(first.square().sum() + x.sum(), x)[0]


def dual(f, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), y)).tangent


def dual_upstream(f, x, y):
    x = x.detach().requires_grad_()
    loss = f(x, y)
    with forward_ad.dual_level():
        upstream = forward_ad.make_dual(loss.detach(), torch.ones_like(loss))
        return forward_ad.unpack_dual(torch.autograd.grad(loss, x, upstream)[0]).tangent


def per_sample(f, x, y):
    return func.vmap(func.grad(f))(x[:, None], y.clamp(min=0)[:, None])


FUNCTIONAL = {
    "grad": lambda f, x, y: func.grad(f)(x, y),
    "vmap": lambda f, x, y: func.vmap(lambda x: f(x, y))(torch.stack([x, 2 * x])),
    "jvp": lambda f, x, y: func.jvp(lambda x: f(x, y), (x,), (x.cos(),))[1],
    "hessian": lambda f, x, y: func.hessian(f)(x, y),
    "per_sample": per_sample,
    "dual": dual,
}
OTHERS = {
    "double_backward": double_backward,
    "dual_upstream": dual_upstream,
    "batched_upstream": lambda f, x, y: torch.autograd.functional.jacobian(
        lambda x: f(x, y), x, vectorize=True
    ),
    "checkpoint": lambda f, x, y: gradient(lambda *a: checkpoint(f, *a, use_reentrant=False), x, y),
}


def expected(transform, entry, batch):
    return transform(entry.exact, *(t.cpu() for t in batch))


@pytest.mark.parametrize("name", FUNCTIONAL | OTHERS)
def test_eager(entry, batch, name):
    transform = (FUNCTIONAL | OTHERS)[name]
    assert_near(transform(entry, *batch), expected(transform, entry, batch))


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_inside_compile(entry, batch, name):
    transform = FUNCTIONAL[name]
    compiled = torch.compile(
        lambda x, y: transform(entry, x, y), fullgraph=True, backend="aot_eager"
    )
    assert_near(compiled(*batch), expected(transform, entry, batch))


@pytest.mark.parametrize("name", FUNCTIONAL | OTHERS)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_around_compile_is_right_or_raises(request, entry, batch, name, compiler):
    """AOTAutograd cannot differentiate a compiled graph twice, or forward; it says so."""
    if torch.__version__ < "2.13" and request.node.name.endswith("[head-cpu-eager-jvp]"):
        request.applymarker(pytest.mark.xfail(reason="an assertion inside Dynamo fails"))
    transform = (FUNCTIONAL | OTHERS)[name]
    compiled = torch.compile(entry, backend=compiler)
    gradient(compiled, *batch)
    try:
        got = transform(compiled, *batch)
    except RuntimeError as error:
        assert compiler == "aot_eager" or name in FUNCTIONAL, error
        assert any(word in str(error) for word in ("support", "implement", "create_graph")), error
    else:
        assert_near(got, expected(transform, entry, batch))


def test_checkpoint_inside_compile(entry, batch):
    step = torch.compile(
        lambda *a: checkpoint(entry, *a, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_near(gradient(step, *batch), expected(gradient, entry, batch))


@pytest.mark.parametrize("strict", [False, True])
def test_export_then_backward(entry, batch, strict):
    rows = torch.export.Dim("rows")
    program = torch.export.export(
        entry, batch, dynamic_shapes=({0: rows}, {0: rows}), strict=strict
    )
    assert not any("reject_ops" in str(node.target) for node in program.graph.nodes)
    fewer = [t[:4] for t in batch]
    assert_near(gradient(program.module(), *fewer), expected(gradient, entry, fewer))
    if batch[0].is_cpu:
        with pytest.raises(RuntimeError, match="target must be"):
            program.module()(batch[0], batch[1] * 0 + 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_with_a_grad_scaler(entry, batch, device, compiled):
    want = expected(gradient, entry, batch)
    entry.float()
    step = torch.compile(entry, fullgraph=True, backend="aot_eager") if compiled else entry
    x = nn.Parameter(batch[0].float())
    optimizer, scaler = torch.optim.SGD([x], lr=1), torch.amp.GradScaler(device, init_scale=1024)
    for poison in (1, torch.inf):
        before, x.grad = x.detach().clone(), None
        with torch.autocast(device, torch.float16):
            loss = step(x.half() * poison, batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_near(before - x, want * (poison == 1), tolerance=2**-8)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("compiled", [False, True])
def test_inference_mode(entry, batch, compiled):
    step = torch.compile(entry, fullgraph=True, backend="aot_eager") if compiled else entry
    with torch.inference_mode():
        loss = step(*(t.clone() for t in batch))
    assert_near(loss, entry.exact(*(t.cpu() for t in batch)))


def test_meta_and_fake_tensors(entry, batch):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = gradient(entry, *map(mode.from_tensor, batch))
    meta = gradient(entry.to("meta"), *(t.to("meta") for t in batch))
    assert (fake.shape, fake.dtype) == (meta.shape, meta.dtype) == ((5, 4), torch.float64)


def test_pickle_and_deepcopy(entry, batch):
    stream = io.BytesIO()
    torch.save(entry, stream)
    stream.seek(0)
    for twin in (
        copy.deepcopy(entry),
        pickle.loads(pickle.dumps(entry)),
        torch.load(stream, weights_only=False),
    ):
        assert torch.equal(twin(*batch), entry(*batch))


def test_a_tensor_subclass(batch):
    class Tagged(torch.Tensor):
        pass

    loss = gradient(
        lambda x, y: reject_loss(x.as_subclass(Tagged), y, 0.2, backend="fused"), *batch
    )
    assert_near(loss, gradient(lambda x, y: reject_loss(x, y, 0.2), *batch))


def test_fused_says_why_it_cannot_run(batch):
    with pytest.raises(RuntimeError, match=r"torch\.func transforms"):
        func.grad(lambda x: reject_loss(x, batch[1], 0.2, backend="fused"))(batch[0])


def test_a_bad_target_raises_under_vmap():
    with pytest.raises(IndexError, match="reject logit"):
        func.vmap(lambda u, y: reject_loss(u, y, 0.2))(torch.randn(2, 4), torch.tensor([0, 3]))


def test_a_checkpoint_may_be_recomputed_outside_a_dispatch_mode(entry, batch):
    def counted(*arguments):
        with FlopCounterMode(display=False):
            return checkpoint(entry, *arguments, use_reentrant=False)

    assert_near(gradient(counted, *batch), expected(gradient, entry, batch))
