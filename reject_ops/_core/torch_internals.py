"""Every private PyTorch name that the package uses. tests/test_torch_internals.py pins each."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from .dtypes import moved

_F = TypeVar("_F", bound=Callable[..., Any])

dispatch_modes = torch._C._len_torch_dispatch_stack
is_tracing = torch.jit.is_tracing  # type: ignore[attr-defined]
has_storage = torch._C._has_storage


def current_stream(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without building a Stream."""
    return torch._C._cuda_getCurrentRawStream(device)


def has_saved_tensor_hooks() -> bool:
    """Whether a checkpoint or an offloader is managing what forward keeps for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its preparations for torch.func, a tenth of a small loss's time."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def graph_is_retained() -> bool:
    """Whether the running backward pass may be repeated."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_aliases(tensor: Tensor) -> bool:
    """Whether any tensor but this one and its base shares its memory."""
    storage = tensor.untyped_storage()  # which counts as a user too
    return torch._C._storage_Use_Count(storage._cdata) > 2 + (tensor._base is not None)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def register_tuples(named: Any, plain: Any) -> None:
    """Lets torch.export save `named` under its own name, and `plain` as a built-in tuple."""
    name = f"reject_ops.{named.__name__}"
    pytree._register_namedtuple(named, serialized_type_name=name)
    pytree.register_pytree_node(
        plain,
        lambda value: (list(value), None),
        lambda fields, _: plain(*fields),
        flatten_with_keys_fn=pytree.SUPPORTED_NODES[tuple].flatten_with_keys_fn,
    )
    pytree.SUPPORTED_SERIALIZED_TYPES[plain] = pytree.SUPPORTED_SERIALIZED_TYPES[tuple]


def constant_when_compiled(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Traced directly, PyTorch 2.11 answers True under any torch.compile."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def _can_assert(device_type: str) -> bool:
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_assert_async.msg", key)


def assert_async(condition: Tensor, message: str) -> None:
    """Without waiting for the device, if it has that kernel. MPS has it from PyTorch 2.13."""
    stays = condition.is_cuda or condition.is_meta or _can_assert(condition.device.type)
    torch._assert_async(condition if stays else condition.cpu(), message)


class KeepsBufferDtypes(torch.nn.Module):
    """Its own buffers follow `.to(device)` but not `.bfloat16()`, which would round 0.999 to 1."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            if (new := getattr(self, name)).dtype != old.dtype:
                setattr(self, name, moved(old, new.device))
        return self


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether hooks were registered on this module itself."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """left @ right.T + bias through oneDNN, which `torch.mm` does not use for float32."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
