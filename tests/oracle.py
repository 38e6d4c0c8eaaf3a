"""The formula in float64, written apart from the package, and comparisons with it."""

import contextlib
import functools
import itertools
import math
import random
import subprocess
import sys

import torch
import torch.nn.functional as F

from reject_ops import linear_reject_loss, reject_loss

PHIS = ["ce", "gce", "mae", "squared", "least_squares"]
SOFTMAX_PHIS = PHIS[:4]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
REDUCTIONS = ["mean", "sum", "none"]
INF, NAN = float("inf"), float("nan")


def phi_of(u, j, phi, q, smoothing):
    if callable(phi):
        return phi(u, j)
    if phi in ("squared", "least_squares"):
        scores = u.softmax(-1) if phi == "squared" else u
        return (scores - (torch.arange(u.shape[-1]) == j[:, None]).double()).square().sum(-1)
    log_p = u.log_softmax(-1)
    picked = log_p.gather(-1, j[:, None])[:, 0]
    q = {"ce": 0, "mae": 1, "gce": 0.7 if q is None else q}[phi]
    if q:
        return (1 - (q * picked).exp()) / q
    return -(1 - smoothing) * picked - smoothing * log_p.mean(-1) if smoothing else -picked


def loss(
    input, target, cost, *, phi="ce", q=None, reject_logit=None, dim=1, weight=None,
    ignore_index=-100, reduction="mean", label_smoothing=0.0, anchored=False,
):  # fmt: skip
    u = input.double().movedim(dim if input.dim() > 1 else 0, -1)
    if anchored:
        reject_logit = reject_logit + torch.where(
            (target == ignore_index)[..., None], 0, u
        ).logsumexp(-1)
    if reject_logit is not None:
        u = torch.cat([u, reject_logit.double()[..., None]], -1)
    classes = u.shape[-1] - 1
    counted = target.long() != ignore_index
    y = torch.where(counted, target.long(), 0).flatten()
    u = torch.where(counted[..., None], u, 0).reshape(-1, classes + 1)
    mass = torch.where(counted, 1 - torch.as_tensor(cost, dtype=torch.float64), 0).flatten()
    rejecting = phi_of(u, torch.full_like(y, classes), phi, q, label_smoothing)
    rejecting = torch.where((mass == 0) & rejecting.isinf(), 0, rejecting)
    weights = counted.flatten().double() * (1 if weight is None else weight.double()[y])
    losses = weights * (phi_of(u, y, phi, q, label_smoothing) + mass * rejecting)
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def linear_logits(input, linear_weight, linear_bias=None, logit_scale=1.0, softcap=None):
    bias = None if linear_bias is None else linear_bias.double()
    z = F.linear(input.double(), linear_weight.double(), bias) * logit_scale
    return torch.where(z == -INF, z.detach(), softcap * (z / softcap).tanh()) if softcap else z


def linear_loss(
    input, linear_weight, target, cost, *, linear_bias=None, logit_scale=1.0, softcap=None,
    scratch_bytes=None, **options,
):  # fmt: skip
    input = torch.where((target != options.get("ignore_index", -100))[..., None], input, 0)
    z = linear_logits(input, linear_weight, linear_bias, logit_scale, softcap)
    return loss(z, target, cost, dim=-1, **options)


def head_loss(head, x, y, cost):
    """An anchored head's loss, from its parameters."""
    own = {name: p.cpu().double() for name, p in head.named_parameters()}
    options = head.options()._asdict()
    del options["backend"]
    counted = y != head.ignore_index
    x = torch.where(counted[..., None], x.double(), 0)
    scale = own.get("logit_scale", head.logit_scale)
    z = linear_logits(x, own["linear.weight"], own.get("linear.bias"), scale, head.softcap)
    mass = torch.where(counted, 1 - torch.as_tensor(cost, dtype=torch.float64), 1)
    term = (x @ own["reject.weight"][0] + own["reject.bias"]) / head.in_features**0.5
    if head.phi in ("gce", "mae"):
        q = 1.0 if head.phi == "mae" else 0.7 if head.q is None else float(head.q)
        row = torch.cat([z.log_softmax(-1), (0 * term + mass.log())[..., None]], -1)
        return loss(row / (1 - q if q < 1 else 0.5), y, cost, dim=-1, **options)
    if head.phi != "ce":
        return loss(z, y, cost, reject_logit=term + mass.log(), anchored=True, dim=-1, **options)
    weight = torch.ones(z.shape[-1]).double() if options["weight"] is None else options["weight"]
    z, y, weight = z.reshape(-1, z.shape[-1]), y.flatten(), weight.cpu().double()
    shared = {"weight": weight, "label_smoothing": head.label_smoothing, "reduction": "none"}
    classes, odds = F.cross_entropy(z, y, **shared), (term + mass.log()).flatten()
    total = F.cross_entropy(z.detach() * 0, y, **shared) / math.log(z.shape[-1])
    losses = classes - total * (F.logsigmoid(-odds) + mass.flatten() * F.logsigmoid(odds))
    if head.reduction == "none":
        return losses.view(counted.shape)
    return losses.sum() / (weight[y[counted.flatten()]].sum() if head.reduction == "mean" else 1)


def seeded_cases(count):
    """Runs a test on `count` random cases. Seeding `random` and PyTorch makes each repeatable."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **fixtures):
            for seed in range(count):
                random.seed(seed)
                torch.manual_seed(seed)
                try:
                    test(*args, **fixtures)
                except Exception as error:
                    error.add_note(f"with seed {seed}")
                    raise

        return run

    return decorate


def pick(*values):
    return random.choice(values)


def problem(rows=6, classes=5, dtype=torch.float32, spread=3.0):
    """Logits with a reject column, and targets."""
    return (torch.randn(rows, classes + 1) * spread).to(dtype), torch.randint(classes, (rows,))


def peaked(u, y, probability=0.999):
    """Raises each label's logit until it has that probability."""
    u = u.double().scatter(1, y[:, None], -INF)
    odds = torch.tensor(probability, dtype=torch.float64).logit()
    return u.scatter(1, y[:, None], u.logsumexp(1, keepdim=True) + odds)


def moved(value, device):
    """With its strides and storage offset."""
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    storage = value.new_empty(0).set_(value.untyped_storage()).to(device)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def assert_near(got, want, tolerance=None):
    """In norm: 1e-5 for float32. Half precision: each entry within one rounding, beyond that."""
    assert got.shape == want.shape
    dtype, got, want = got.dtype, got.detach().cpu().double(), want.detach().cpu().double()
    finite = want.isfinite()
    torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
    error, size = (got - want)[finite].abs(), want[finite].abs()
    if dtype.itemsize == 2 and tolerance is None:
        info = torch.finfo(dtype)
        error = (error - info.eps / 2 * size.clamp(min=info.tiny)).clamp(min=0)
    tolerance = tolerance or (1e-9 if dtype == torch.float64 else 1e-5)
    assert error.norm() <= tolerance * size.norm() + 1e-36, (error.norm() / size.norm()).item()


def value_and_gradients(function, arguments, wanted, upstream):
    arguments = dict(arguments)
    leaves = [arguments[name].detach().requires_grad_() for name in wanted]
    value = function(**arguments | dict(zip(wanted, leaves, strict=True)))
    upstream = moved(torch.as_tensor(upstream, dtype=value.dtype), value.device.type)
    return value, *torch.autograd.grad(value, leaves, upstream.expand(value.shape))


def compare(backend, ours, theirs, arguments, wanted, upstream, tolerance=None):
    wanted = [name for name in wanted if isinstance(arguments.get(name), torch.Tensor)]
    placed = {name: moved(value, backend.device) for name, value in arguments.items()}
    got = value_and_gradients(ours, placed | {"backend": backend.name}, wanted, upstream)
    for _ in range(3 if backend.one_read else 0):
        again = value_and_gradients(ours, placed | {"backend": backend.name}, wanted, upstream)
        torch.testing.assert_close(again, got, rtol=0, atol=0, equal_nan=True)
    exact = arguments | {name: arguments[name].double() for name in wanted}
    want = value_and_gradients(theirs, exact, wanted, upstream)
    assert got[0].dtype == torch.promote_types(arguments["input"].dtype, torch.float32)
    assert [g.dtype for g in got[1:]] == [arguments[name].dtype for name in wanted]
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, tolerance)
    return [tensor.detach().cpu() for tensor in got]


def check(backend, input, target, cost=0.2, upstream=1.0, also=(), **options):
    """Compares reject_loss and its gradients with the formula, and returns them."""
    arguments = {"input": input, "target": target, "cost": cost, **options}
    wanted = ["input", "reject_logit", *also]
    results = compare(backend, reject_loss, loss, arguments, wanted, upstream)
    assert backend.ran("expand") or backend.ran("one_read")
    return results


def check_linear(
    backend,
    input,
    linear_weight,
    target,
    cost=0.2,
    upstream=1.0,
    also=(),
    tolerance=None,
    **options,
):
    arguments = {"input": input, "linear_weight": linear_weight, "target": target, "cost": cost}
    wanted = ["input", "linear_weight", "linear_bias", "reject_logit", *also]
    return compare(
        backend, linear_reject_loss, linear_loss, arguments | options, wanted, upstream, tolerance
    )


def run_python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def assert_same_with_gradient(got, want, *leaves, tolerance=None):
    assert_near(got, want, tolerance)
    upstream = torch.randn(want.shape)
    found = (torch.autograd.grad(v, leaves, upstream.to(v), retain_graph=True) for v in (got, want))
    for pair in zip(*found, strict=True):
        assert_near(*pair, tolerance)


def mixed(one_label, labels, weights, reduction="mean"):
    """The loss of weighted labels, (..., M), from `one_label(target)`, which is unreduced."""
    counted = labels != -100
    weights = torch.where(counted, weights, 0)
    losses = sum(
        w * one_label(y) for y, w in zip(labels.unbind(-1), weights.unbind(-1), strict=True)
    )
    if reduction == "none":
        return losses
    return losses.sum() / (counted.any(-1).sum() if reduction == "mean" else 1)


@contextlib.contextmanager
def peak_bytes():
    """Gives a list, which on leaving holds the most that PyTorch allocated on the CPU at once."""
    found = []
    with torch.profiler.profile(profile_memory=True) as profile:
        yield found
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    found.append(max(itertools.accumulate(sizes)))
