"""Fails when a private PyTorch name that the package uses is renamed or changes its meaning."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from reject_ops._core import torch_internals as internals


def test_private_names_are_in_one_file():
    sources = Path(internals.__file__).parents[1].rglob("*.py")
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|ops\.mkldnn")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "torch_internals.py"
    ]


def test_transforms_are_seen():
    seen = []
    torch.func.vmap(
        lambda x: seen.append((internals.is_transformed(), internals.has_storage(x))) or x
    )(torch.ones(2))
    assert seen == [(True, False)]
    with forward_ad.dual_level():
        assert internals.is_transformed()
    assert not internals.is_transformed() and internals.has_storage(torch.ones(2))


def test_dispatch_modes_are_seen():
    with FlopCounterMode(display=False):
        assert internals.dispatch_modes()
    assert not internals.dispatch_modes()


def test_aliases_are_seen():
    base = torch.ones(4)
    view = base[1:]
    assert internals.base_of(view) is base is internals.base_of(base)
    assert internals.has_aliases(base) and not internals.has_aliases(view)
    alias = base.detach()
    assert internals.has_aliases(view) and not internals.has_aliases(alias.clone())


def test_fake_tensors_are_seen():
    assert not internals.is_fake(torch.ones(1))
    with torch._subclasses.FakeTensorMode():
        assert internals.is_fake(torch.ones(1))


def test_a_function_applied_bare_is_recorded():
    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 3 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(internals.bare_apply(Triple)(x), x)[0] == 3


def test_a_retained_graph_is_seen():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(internals.graph_is_retained()))
    (x * 2).backward(retain_graph=True)
    (x * 2).backward()
    assert seen == [True, False]


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()
    assert not internals.has_saved_tensor_hooks()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_current_cuda_stream_is_found():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream(stream.device.index) == stream.cuda_stream


def test_the_assertion_raises():
    with pytest.raises(RuntimeError, match="message"):
        internals.assert_async(torch.tensor(False), "message")


def test_a_constant_function_is_marked_as_pytorch_marks_it():
    ours, theirs = (
        internals.constant_when_compiled(lambda: 0),
        torch.compiler.assume_constant_result(lambda: 0),
    )
    assert vars(ours) == vars(theirs) != {}


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_seen(kind):
    module = torch.nn.Identity()
    assert not internals.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert internals.has_hooks(module)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_onednn_multiplies_in_full_precision():
    x, w, b = torch.randn(50, 60), torch.randn(60, 70).t(), torch.randn(70)
    want = torch.nn.functional.linear(x.double(), w.double(), b.double())
    assert (internals.onednn_linear(x, w, b) - want).norm() < 1e-6 * want.norm()
