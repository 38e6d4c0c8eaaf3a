"""Loads the native modules, and says why where it cannot."""

import importlib
import warnings
from pathlib import Path
from types import ModuleType

import torch

from .._core.torch_internals import constant_when_compiled

modules: dict[str, ModuleType] = {}
_obstacles: dict[tuple[str, int | None], str] = {}
_warned: set[str] = set()


def _load(device_type: str, index: int | None) -> str:
    if device_type not in ("cpu", "cuda"):
        return f"there are no kernels for {device_type} tensors"
    name = f"{__name__.rsplit('.', 2)[0]}._{device_type}"
    try:
        modules[device_type] = importlib.import_module(name)
    except ImportError as error:
        root = Path(__file__).parents[2]
        needs = "a C++ compiler" if device_type == "cpu" else "nvcc on PATH or in CUDA_HOME"
        if (root / "csrc").is_dir():
            return (
                f"{name} cannot be loaded ({error}). Python is importing the source tree at "
                f"{root}, which hides any installed copy: run from another folder, or build in "
                f"place with `pip install -e .` and {needs}"
            )
        return f"{name} cannot be loaded ({error}). Reinstall reject_ops with {needs}"
    if device_type == "cuda" and torch.cuda.is_available():
        with torch.cuda.device(index):
            if reason := modules["cuda"].probe(torch.cuda.current_device()):
                return (
                    f"{name} cannot run on this GPU ({reason}). It needs compute capability 7.5 "
                    "or later, and a build for this GPU by a CUDA release that the driver supports"
                )
    return ""


@constant_when_compiled
def obstacle(device_type: str, index: int | None, warn: bool = False) -> str:
    """Why the kernels cannot run on a device; empty when they can."""
    if (device_type, index) not in _obstacles:
        _obstacles[device_type, index] = _load(device_type, index)
    reason = _obstacles[device_type, index]
    if reason and warn and device_type in ("cpu", "cuda") and device_type not in _warned:
        _warned.add(device_type)
        warnings.warn(f"reject_ops is using its slow reference: {reason}.", stacklevel=2)
    return reason


def obstacle_for(tensor: torch.Tensor, warn: bool = False) -> str:
    if tensor.is_cpu:
        return obstacle("cpu", None, warn)
    return obstacle(tensor.device.type, tensor.device.index, warn)
