"""The chunk loop as a GPU runs it, on a stand-in that checks each matrix product."""

import itertools

import pytest
import torch
from cuda_stand_in import as_cuda
from oracle import assert_near, check_linear, linear_loss, value_and_gradients

from reject_ops import linear_predict, linear_reject_loss
from reject_ops._kernels import chunks
from reject_ops._kernels.products import add_product, write_product
from reject_ops._selfcheck import routes

AMPERE, TURING = (8, 0), (7, 5)
GPUS = pytest.mark.parametrize(
    ("dtype", "capability"),
    [
        (torch.float32, AMPERE),
        (torch.float16, TURING),
        (torch.bfloat16, AMPERE),
        (torch.bfloat16, TURING),
    ],
)
ONE_ROW, FEW_ROWS, ALL_ROWS = 1, 1 << 14, 1 << 30  # a chunk's, as scratch_bytes


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(chunks, "GPU_TILING", chunks.GPU_TILING._replace(classes=64))


def layer(rows, features, width, dtype):
    """Whole numbers over 4, so that half precision holds the logits exactly."""
    x, w, b = (
        torch.randint(-3, 4, shape).div(4).to(dtype)
        for shape in ((rows, features), (width, features), (width,))
    )
    y = torch.randint(width - 1, (rows,))
    y[2::5] = -100
    return {"input": x, "linear_weight": w, "linear_bias": b, "target": y, "cost": 0.2}


def tolerance_for(dtype):
    """Two roundings: of the logits' gradient, and of each result."""
    return max(torch.finfo(dtype).eps, 1e-5)


def step(arguments, capability=AMPERE, **options):
    """Compares a step with the formula, and returns its products."""
    arguments = arguments | options
    wanted = [n for n in ("input", "linear_weight", "linear_bias") if arguments[n] is not None]
    with as_cuda(capability) as products:
        got = value_and_gradients(linear_reject_loss, arguments, wanted, 1.0)
    exact = arguments | {name: arguments[name].double() for name in wanted}
    tolerance = tolerance_for(arguments["input"].dtype)
    for ours, theirs in zip(got, value_and_gradients(linear_loss, exact, wanted, 1.0), strict=True):
        assert_near(ours, theirs, tolerance)
    return products


@GPUS
@pytest.mark.parametrize("width", [2, 63, 64, 65, 66, 127, 128, 129, 193])
def test_widths_around_the_alignment(dtype, capability, width):
    for reduction, options in (("mean", {}), ("none", {"linear_bias": None})):
        arguments = layer(40, 8, width, dtype) | options
        products = step(arguments, capability, reduction=reduction, scratch_bytes=FEW_ROWS // 2)
        assert all(40 not in product.shape and not product.copies for product in products)
        assert all(p.aligned for p in products if any(size % 64 == 0 for size in p.shape))


WEIGHTS = {
    "dense": lambda w: w,
    "transposed": lambda w: w.t().contiguous().t(),
    "padded": lambda w: torch.cat([w[:, :1], w], 1)[:, 1:],
    "strided": lambda w: w.repeat_interleave(2, 1)[:, ::2],
}


@GPUS
@pytest.mark.parametrize("layout", WEIGHTS)
def test_chunks_of_one_row_and_layers_of_one_feature(dtype, capability, layout):
    for features, scratch, bias in itertools.product((1, 8), (ONE_ROW, ALL_ROWS), (True, False)):
        arguments = layer(3, features, 129, dtype) | ({} if bias else {"linear_bias": None})
        arguments["linear_weight"] = WEIGHTS[layout](arguments["linear_weight"])
        products = step(arguments, capability, scratch_bytes=scratch)
        assert products[0].shape[:2] == (1 if scratch == ONE_ROW else 3, features)


@GPUS
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_chunks_of_whole_rows(dtype, capability, reduction):
    def phi(u, j):
        return torch.nn.functional.cross_entropy(u, j, reduction="none")

    for width, scratch_bytes in itertools.product((64, 129), (ONE_ROW, FEW_ROWS)):
        options = {"phi": phi, "reduction": reduction, "scratch_bytes": scratch_bytes}
        assert step(layer(7, 8, width, dtype), capability, **options)


def test_deciding_one_row_whose_stride_is_arbitrary():
    x, w, b = torch.randn(8, 1).t(), torch.randn(129, 8), torch.randn(129)
    with as_cuda() as products:
        decision = linear_predict(x, w, linear_bias=b)
    assert products and decision.label == (x @ w.t() + b)[0, :-1].argmax()


@GPUS
def test_gradients_are_summed_in_float32(dtype, capability):
    products = step(layer(40, 8, 128, dtype), capability, scratch_bytes=FEW_ROWS)
    gradients = [product for product in products if product.shape[2] == 8]
    assert len(gradients) > 4 and {product.out_dtype for product in gradients} == {torch.float32}
    widened = dtype == torch.bfloat16 and capability == TURING
    assert {product.dtype for product in gradients} == {torch.float32 if widened else dtype}


@pytest.fixture
def float16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.usefixtures("float16_accumulation")
def test_float16_accumulation_applies_to_the_logits_alone():
    products = step(layer(40, 8, 128, torch.float16), scratch_bytes=FEW_ROWS)
    assert {(p.out_dtype, p.float16_sums) for p in products} == {
        (torch.float16, True),
        (torch.float32, False),
    }
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


@pytest.mark.usefixtures("float16_accumulation")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_same_edges_on_a_true_device(default_backend, dtype):
    for width, features, scratch in itertools.product((65, 128), (1, 8), (ONE_ROW, FEW_ROWS)):
        arguments = layer(20, features, width, dtype) | {"scratch_bytes": scratch}
        check_linear(default_backend, **arguments, tolerance=tolerance_for(dtype))


@pytest.mark.parametrize("name", ["linear loss", "sampled gradient", "head", "decisions"])
def test_the_self_check_passes_on_the_oldest_gpu(monkeypatch, name):
    monkeypatch.undo()  # to the true tiling
    with as_cuda(TURING) as products:
        errors = list(routes.CUDA_CHECKS[name]("cpu"))
    assert products and max(errors) <= 1


@GPUS
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("tile", [slice(64, 128), slice(128, 193), slice(192, 193)])
def test_a_tile_may_be_a_slice_of_wider_rows(dtype, capability, rows, tile):
    x, w, b, *_ = layer(rows, 8, 193, dtype).values()
    for bias in (b[tile], None):
        buffer = torch.full((rows, 256), torch.nan, dtype=dtype)
        logits, d_x, d_w = buffer[:, tile], torch.empty(x.shape), torch.empty(w[tile].shape)
        with as_cuda(capability) as products:
            write_product(logits, x, w[tile].t(), bias)
            for product in (write_product, add_product):
                product(d_x, logits, w[tile])
                product(d_w, logits.t(), x)
        assert not any(product.copies for product in products)
        assert torch.equal(logits, torch.nn.functional.linear(x, w[tile], bias))
        assert buffer.isnan().sum() == buffer.numel() - logits.numel()
        assert torch.equal(d_x, 2 * logits.float() @ w[tile].float())
        assert torch.equal(d_w, 2 * logits.float().t() @ x.float())
