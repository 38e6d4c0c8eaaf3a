"""Any shape, stride, storage offset and dtype gives what clean input gives."""

import random

import pytest
import torch
from oracle import DTYPES, PHIS, REDUCTIONS, assert_near, check, moved, pick, problem, seeded_cases

from reject_ops import predict, reject_loss
from reject_ops._core.table import Columns
from reject_ops._ops import routes
from reject_ops._ops.packing import pack_columns

# Where a vector, a pack, a block, a thread group or a part ends, on some backend.
BOUNDARIES = [2, 4, 8, 16, 32, 64, 96, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768]


@pytest.mark.parametrize("dtype", DTYPES)
def test_widths_around_every_boundary(backend, dtype):
    options = [{"phi": phi} for phi in PHIS] + [{"label_smoothing": 0.1}]
    widths = [edge + step for edge in BOUNDARIES for step in (-1, 0, 1)]
    for index, classes in enumerate(widths):
        u, y = problem(3, classes, dtype)
        y[0], y[1] = 0, classes - 1
        check(backend, u, y, **options[index % 6])
        check(backend, u[:, :-1].clone(), y, reject_logit=u[:, -1], **options[(index + 3) % 6])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [5, 70, 1030])
def test_every_storage_offset(backend, dtype, classes):
    u, y = problem(8, classes, dtype)
    for offset in range(16 // dtype.itemsize + 1):
        check(backend, torch.cat([u.new_zeros(offset), u.flatten()])[offset:].view_as(u), y)


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 255, 257, 511, 512, 513, 1100])
@pytest.mark.parametrize("classes", [1, 3, 20])
def test_row_counts_around_every_boundary(backend, rows, classes):
    u, y = problem(rows, classes)
    check(backend, u, y)
    check(backend, u.t().contiguous().t(), y, reduction="none")


def random_layout():
    """Logits that are permuted, sliced or expanded, and their class dimension."""
    rows = [pick(1, 2, 3, 5, 18) for _ in range(pick(0, 1, 1, 2, 2, 3))]
    dim = random.randint(0, len(rows))
    width = pick(
        random.randint(3, 20), random.randint(3, 100), pick(150, 1100) if len(rows) < 3 else 3
    )
    shape = [*rows[:dim], width, *rows[dim:]]
    steps, margins = [pick(1, 1, 1, 1, 2, 0) for _ in shape], [pick(0, 0, 1, 3) for _ in shape]
    order = random.sample(range(len(shape)), len(shape))
    stored = [max(size * step, 1) + m for size, step, m in zip(shape, steps, margins, strict=True)]
    u = (torch.randn([stored[d] for d in order]) * 3).to(pick(*DTYPES))
    u = u.permute([order.index(d) for d in range(len(shape))])
    u = u[tuple(slice(m, None, step or 1) for step, m in zip(steps, margins, strict=True))]
    return u.expand(shape), dim


@seeded_cases(400)
def test_any_layout_and_options(backend):
    u, dim = random_layout()
    rows = u.select(dim, 0).shape
    options = {"phi": pick(*PHIS), "dim": dim - u.dim(), "reduction": pick(*REDUCTIONS)}
    options["reject_logit"] = pick(None, torch.randn(rows).to(u.dtype))
    if options["reject_logit"] is not None and options["phi"] != "least_squares":
        options["anchored"] = pick(False, True)
    classes = u.shape[dim] - (options["reject_logit"] is None)
    options["weight"] = pick(None, torch.rand(2 * classes)[::2] + 0.1)
    if options["phi"] == "ce":
        options["label_smoothing"] = pick(0.0, 0.2)
    if options["phi"] == "gce":
        options["q"] = pick(None, 0.0, 0.05, 1.0)
    y = torch.randint(classes, rows)
    y.view(-1)[1::3] = pick(0, -100)
    cost = pick(0.0, 0.3, 1.0, torch.rand(rows), torch.rand(rows[-1:]))
    upstream = torch.randn(rows) if options["reduction"] == "none" else -1.5
    check(backend, u, y, cost, upstream, **options)


@seeded_cases(150)
def test_decisions_on_any_layout(backend, monkeypatch):
    if backend.name == "reference":
        monkeypatch.setattr("reject_ops._ops.routes._engine", lambda *_: routes.REFERENCE)
    u, dim = random_layout()
    decision = predict(moved(u, backend.device), dim=dim - u.dim())
    best, label = u.double().narrow(dim, 0, u.shape[dim] - 1).max(dim)
    assert torch.equal(decision.label.cpu(), label)
    assert torch.equal(decision.rejected.cpu(), u.select(dim, -1) >= best)
    assert_near(decision.margin, u.select(dim, -1) - best)

    offset = torch.randn(best.shape)
    options = {"reject_logit": offset.to(backend.device), "anchored": True, "dim": dim - u.dim()}
    margin = predict(moved(u, backend.device), **options).margin
    assert_near(margin.cpu(), offset - u.double().log_softmax(dim).amax(dim))
    assert backend.ran("reduce") or backend.ran("decide")


@pytest.mark.parametrize("shape", [(3, 70000), (40, 3000)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_first_of_tied_classes_is_the_label(backend, shape, transposed):
    u = torch.randn(shape).mul(8).clamp(max=24).round()
    u = u.t().contiguous().t() if transposed else u
    assert torch.equal(predict(moved(u, backend.device)).label.cpu(), u[:, :-1].argmax(1))


@pytest.mark.parametrize("options", [{"phi": phi} for phi in PHIS] + [{"label_smoothing": 0.1}])
def test_long_rows(backend, options):
    check(backend, *problem(1, 10**6), **options)
    check(backend, torch.randn(2, 2100, 9), torch.randint(2099, (2, 9)), **options)


def test_channels_last_and_many_dimensions(backend):
    u, y = torch.randn(2, 6, 5, 7), torch.randint(5, (2, 5, 7))
    check(backend, u.contiguous(memory_format=torch.channels_last), y)
    u = torch.randn(3, 4, 3, 3, 3, 3, 3)[1:, :, 1:, 1:, 1:, 1:, 1:].transpose(0, 4)
    check(backend, u, torch.randint(3, u[:, 0].shape))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8])
def test_targets_of_any_integer_type_and_stride(backend, dtype):
    u, _ = problem(4, 200)
    y = torch.tensor([156, 0, 3, 0, 199, 0, 7, 0], dtype=dtype)[::2]  # 156 is -100 as a byte
    assert check(backend, u, y)[1][0].any()


def test_a_lazily_negated_view(default_backend):
    u, y = problem()
    negated = torch.complex(u, u).conj().imag
    assert negated.is_neg()
    got = reject_loss(
        negated.to(default_backend.device),
        y.to(default_backend.device),
        0.2,
        backend=default_backend.name,
    )
    assert_near(got, check(default_backend, -u, y)[0])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2**31 // 32001 + 2, 2**32 // 32001 + 2])
def test_the_last_of_billions_of_logits(device, rows):
    u = torch.zeros(rows, 32001, dtype=torch.bfloat16, device=device)
    y = torch.randint(32000, (rows,), device=device)
    u[-1].normal_()
    last = u[-1:].clone().requires_grad_()
    results = []
    for logits in (u.requires_grad_(), last):
        losses = reject_loss(logits, y[-len(logits) :], 0.2, reduction="none", backend="fused")
        results.append((losses[-1], torch.autograd.grad(losses.sum(), logits)[0][-1].clone()))
    torch.testing.assert_close(*results, atol=0, rtol=2**-7)


@pytest.mark.parametrize("rows", [1, 3, 40, 600])
@pytest.mark.parametrize("strides", [(1, 1), (1, 600), (7, 1)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_empty_shard(backend, rows, strides, dtype):
    u = torch.empty_strided((rows, 0), strides, dtype=dtype, device=backend.device).requires_grad_()
    y = torch.zeros(rows, dtype=torch.long, device=backend.device)
    table = torch.ops.reject_ops.statistics(
        u, y, False, *pack_columns(Columns(1, 0, "none", -100, first_class=5))
    )
    assert not table[1:].any()
    assert torch.autograd.grad(table.sum(), u)[0].shape == u.shape


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "uint32", "uint64"])
def test_targets_of_any_integer_type(dtype):
    u, y = torch.randn(6, 5), torch.randint(4, (6,))
    assert torch.equal(reject_loss(u, y.to(getattr(torch, dtype)), 0.2), reject_loss(u, y, 0.2))
