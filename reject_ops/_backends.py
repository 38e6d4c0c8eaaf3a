"""Loads the native modules and chooses how a call runs."""

import importlib
import warnings
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from . import _torch_internals as internals
from ._arguments import check_backend

# DIRECT calls the kernels from Python. OPERATOR reaches them through torch.ops, where compilers,
# dispatch modes and tensor subclasses see the call. REFERENCE is plain PyTorch.
DIRECT, OPERATOR, REFERENCE = range(3)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

modules: dict[str, ModuleType] = {}
_problems: dict[tuple[str, int | None], str] = {}
_warned: set[str] = set()


def _load(device_type: str, index: int | None) -> str:
    if device_type not in ("cpu", "cuda"):
        return f"there are no kernels for {device_type} tensors"
    name = f"{__package__}._{device_type}"
    try:
        modules[device_type] = importlib.import_module(name)
    except ImportError as error:
        root = Path(__file__).parent.parent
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
                    f"{name} cannot run on this GPU ({reason}). It needs compute capability 8.0 "
                    "or later, and a build for this GPU by a CUDA release that the driver supports"
                )
    return ""


@internals.constant_when_compiled
def problem(device_type: str, index: int | None, warn: bool = False) -> str:
    """Why the kernels cannot run on a device; empty when they can."""
    if (device_type, index) not in _problems:
        _problems[device_type, index] = _load(device_type, index)
    reason = _problems[device_type, index]
    if reason and warn and device_type in ("cpu", "cuda") and device_type not in _warned:
        _warned.add(device_type)
        warnings.warn(f"reject_ops is using its slow reference: {reason}.", stacklevel=4)
    return reason


def are_plain(*values: object) -> bool:
    """Whether these tensors' memory holds their values, and nothing watches operator calls."""
    for value in values:
        if type(value) in _PLAIN_TYPES:
            if value.is_neg() or value.is_meta:  # type: ignore[attr-defined]
                return False
        elif value is not None and type(value) is not float:
            return False
    return not internals.dispatch_modes()


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor's values: nothing traces it or must wait for it."""
    return (
        not (torch.compiler.is_compiling() or internals.is_transformed() or internals.is_tracing())
        and are_plain(tensor)
        and tensor.is_cpu
    )


def choose(backend: str, logits: Tensor, *others: object, unfused: str = "") -> int:
    """How to run a call on these tensors. `unfused` is a reason that rules the kernels out."""
    if backend != "auto":
        if backend == "reference":
            return REFERENCE
        check_backend(backend)
    if unfused:
        reason = unfused
    elif internals.is_transformed():
        reason = "torch.func transforms and forward-mode derivatives use the reference"
    elif internals.is_exporting() or internals.is_tracing():
        reason = "exported programs use the reference, so that they load without reject_ops"
    elif logits.is_cpu:
        reason = problem("cpu", None, backend == "auto")
    elif logits.is_meta:
        return OPERATOR
    else:
        reason = problem(logits.device.type, logits.device.index, backend == "auto")
    if reason:
        if backend == "fused":
            raise RuntimeError(f"backend='fused' is not possible here: {reason}")
        return REFERENCE
    if torch.compiler.is_dynamo_compiling() or not are_plain(logits, *others):
        return OPERATOR
    return DIRECT
