"""Which matrix products the linear loss issues, on processors and devices other than this one."""

import itertools
import random

import pytest
import torch
from conftest import EMULATED
from oracle import check_linear
from torch.profiler import profile

from reject_ops import RejectHead, linear_reject_loss
from reject_ops._kernels import chunks, products


@pytest.fixture
def with_onednn(monkeypatch):
    for name in ("_HAS_AVX512", "_HAS_BFLOAT16"):
        monkeypatch.setattr(products, name, True)


@pytest.mark.skipif(EMULATED, reason="a GPU keeps nothing for a shape")
@pytest.mark.usefixtures("with_onednn")
@pytest.mark.parametrize("few_logits", [-1, 1 << 15])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_changing_lengths_and_padding_meet_few_shapes(monkeypatch, dtype, few_logits):
    """oneDNN keeps memory for every shape that it meets."""
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", few_logits)
    random.seed(0)
    head = RejectHead(3, 5, 0.2, dtype=dtype)
    with profile(record_shapes=True) as trace:
        for _ in range(100):
            y = torch.randint(5, (random.randint(1, 256),))
            y[random.randint(1, len(y)) :] = -100
            head(torch.randn(len(y), 3, dtype=dtype), y).backward()
    calls = [e for e in trace.events() if e.name in ("aten::mm", "aten::addmm")]
    sizes = {size for call in calls for shape in call.input_shapes for size in shape}
    assert 256 in sizes and sizes <= {3, 5, 1, 2, 4, 8, 16, *range(32, 257, 32)}


@pytest.mark.usefixtures("with_onednn")
def test_bfloat16_is_widened_without_onednn(monkeypatch):
    operand = torch.ones(1, dtype=torch.bfloat16)
    assert products.is_widened(operand) != torch.backends.mkldnn.is_available()
    with torch.backends.mkldnn.flags(enabled=False):
        assert products.is_widened(operand)


@pytest.mark.parametrize("classes", [63, 64, 127, 128, 129, 256])
def test_the_gpus_tiling_has_no_tile_of_one_class(default_backend, monkeypatch, classes):
    tiling, widths = chunks.GPU_TILING._replace(classes=128), []
    monkeypatch.setattr(chunks, "tiling_for", lambda _: tiling)
    tiles = chunks._tiles
    monkeypatch.setattr(chunks, "_tiles", lambda *args: widths.extend(tiles(*args)) or tiles(*args))
    x, w, y = torch.randn(40, 8), torch.randn(classes + 1, 8), torch.randint(classes, (40,))
    y[::5] = -100
    check_linear(default_backend, x, w, y, scratch_bytes=1 << 15)
    assert widths or default_backend.name == "reference"
    assert all(tile.stop - tile.start >= 64 and tile.start % 64 == 0 for tile in widths)


@pytest.mark.parametrize("options", [{}, {"phi": "squared"}, {"reduction": "none", "softcap": 3.0}])
def test_without_kernels_the_linear_loss_still_works_in_chunks(monkeypatch, options):
    monkeypatch.setattr("reject_ops._kernels.loading._obstacles", {("cpu", None): "none built"})
    monkeypatch.setattr("reject_ops._kernels.loading._warned", {"cpu"})
    x, w = torch.randn(200, 4, requires_grad=True), torch.randn(3001, 4, requires_grad=True)
    y = torch.randint(3000, (200,))
    with profile(profile_memory=True) as trace:
        loss = linear_reject_loss(x, w, y, 0.2, scratch_bytes=1 << 21, **options)
        got = torch.autograd.grad(loss.sum(), (x, w))
    assert max(event.self_cpu_memory_usage for event in trace.events()) < 1 << 19
    want = linear_reject_loss(x, w, y, 0.2, backend="reference", **options)
    torch.testing.assert_close(got, torch.autograd.grad(want.sum(), (x, w)), rtol=1e-4, atol=1e-4)


def peak_bytes(step):
    with profile(profile_memory=True) as trace:
        step()
    events = trace.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_scratch_bytes_bounds_what_a_step_holds(dtype, reduction):
    x, w = (torch.randn(rows, 8).to(dtype).requires_grad_() for rows in (1000, 5001))
    y, options = torch.randint(5000, (1000,)), {"reduction": reduction, "scratch_bytes": 1 << 22}
    peak = peak_bytes(lambda: linear_reject_loss(x, w, y, 0.2, **options).sum().backward())
    gradients_and_accumulator = 3 * 4 * (x.numel() + w.numel())
    assert 1 << 19 < peak < (1 << 22) + gradients_and_accumulator
