"""Lets CPU memory pass for Apple's MPS device, which has no float64 and lacks some operators.

Which operators it has is read from the installed PyTorch's own table of kernels.
"""

import contextlib
import functools
import re
import weakref
from pathlib import Path

import torch
import torchgen
from stand_in import StandIn
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
MPS, CPU = torch.device("mps", 0), torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@functools.cache
def _declarations():
    text = (
        Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    ).read_text()
    entries = re.sub("#.*", "", text).split("\n- func: ")[1:]
    return {entry.split("(")[0]: entry for entry in entries}


@functools.cache
def has_kernel(name):
    entry = _declarations()[name]
    if re.search(r"\b(MPS|Composite\w+Autograd\w*)\b[\w, ]*:", entry):
        return True
    delegate = re.search(r"structured_delegate: (\S+)", entry)
    return has_kernel(delegate[1]) if delegate else "dispatch:" not in entry


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Mps(StandIn):
    def __init__(self):
        super().__init__()
        self.placed = weakref.WeakKeyDictionary()  # storage: MPS, or None if it may be either

    def device_of(self, tensor):
        return self.placed.get(tensor.untyped_storage(), CPU)

    def place(self, result, device):
        for tensor in _tensors(result):
            assert device != MPS or tensor.dtype != torch.float64, "MPS has no float64"
            self.placed[tensor.untyped_storage()] = device
        return result

    def run(self, func, args, kwargs):
        inputs = _tensors((args, kwargs))
        if (asked := kwargs.get("device")) and asked.type == "mps":
            return self.place(func(*args, **kwargs | {"device": CPU}), MPS)
        if not inputs:  # PyTorch's derivatives make tensors on the true device of their inputs
            in_backward = torch._C._current_graph_task_id() >= 0
            return self.place(func(*args, **kwargs), None if in_backward else CPU)
        if func is aten.copy_.default and self.device_of(args[0]) is not None:
            return func(*args, **kwargs)
        devices = [self.device_of(tensor) for tensor in inputs]
        if MPS not in devices:
            sized = [d for d, tensor in zip(devices, inputs, strict=True) if tensor.dim()]
            either = None in devices and CPU not in sized
            return self.place(func(*args, **kwargs), None if either else CPU)
        assert has_kernel(func.name().removeprefix("aten::")), f"MPS has no {func}"
        indices = _tensors(args[1]) if func.overloadpacket in _INDEXING else []
        for tensor, device in zip(inputs, devices, strict=True):
            may_stay = not tensor.dim() or any(tensor is index for index in indices)
            assert device != CPU or may_stay, f"{func} mixes devices"
            assert tensor.dtype != torch.float64, f"{func} takes float64 to MPS"
        if (out := kwargs.get("out")) is not None:
            assert out.is_contiguous(), f"{func} may not honour the strides of `out`"
        return self.place(func(*args, **kwargs), MPS)


@contextlib.contextmanager
def as_mps():
    """Within this, `.to("mps")` and `device="mps"` work."""
    mode, true_to, true_numpy, true_as_tensor = Mps(), Tensor.to, Tensor.numpy, torch.as_tensor

    def device_of(tensor):
        return mode.device_of(tensor) or MPS

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type == device_of(tensor).type:
            return true_to(tensor, dtype or tensor.dtype, copy=copy)
        moved = true_to(tensor, dtype or tensor.dtype, copy=True)  # a cast counts as made before
        return mode.place(moved, MPS if device.type == "mps" else CPU)

    def as_tensor(data, dtype=None, device=None):
        tensor = data if isinstance(data, Tensor) else true_as_tensor(data, dtype=dtype)
        return tensor.to(device, dtype)

    def numpy(tensor):
        assert tensor.is_cpu, "NumPy cannot read MPS memory"
        return true_numpy(tensor)

    with mode.unseen() as patch:
        patch.setattr(Tensor, "device", property(device_of))
        patch.setattr(Tensor, "is_cpu", property(lambda tensor: device_of(tensor) == CPU))
        patch.setattr(Tensor, "is_mps", property(lambda tensor: device_of(tensor) == MPS))
        patch.setattr(Tensor, "to", to)
        patch.setattr(Tensor, "cpu", lambda tensor: tensor.to(CPU))
        patch.setattr(
            Tensor, "new_tensor", lambda like, data: as_tensor(data, like.dtype, like.device)
        )
        patch.setattr(Tensor, "numpy", numpy)
        patch.setattr(torch, "as_tensor", as_tensor)
        yield
