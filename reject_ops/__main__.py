"""`python -m reject_ops`: checks and times each backend, and prints a summary for a bug report."""

import platform
import sys
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from . import __version__
from ._kernels import loading, native
from ._selfcheck import routes, speed, without_kernels


def _passes(name: str, check: Callable[[str], Iterator[Tensor]], device: str) -> bool:
    try:
        worst = torch.stack(list(check(device))).max().item()
    except Exception as error:  # the other checks may still tell something
        print(f"  {name}: FAILED with {error!r}")
        return False
    print(f"  {name}: {'ok' if worst <= 1 else 'WRONG'}, at {worst:.2g} of the error allowed")
    return worst <= 1


def _check_reference(device: str, reason: str) -> bool:
    print(f"{device}: the reference runs, since {reason}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "reject_ops is using its slow reference")
        return all([_passes(*check, device) for check in without_kernels.CHECKS.items()])


def _check_device(device: str) -> bool:
    if reason := loading.obstacle(device, None):
        return _check_reference(device, reason) and device not in ("cpu", "cuda")
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        print(f"cuda: {torch.cuda.get_device_name()} ({major}.{minor}), CUDA {torch.version.cuda}")
        results = [_passes(*check, device) for check in routes.CUDA_CHECKS.items()]
    else:
        module, results = loading.modules["cpu"], []
        threads = torch.get_num_threads() if module.threaded else "1, since PyTorch has no OpenMP"
        print(f"cpu: {module.instruction_sets()[0]}; threads: {threads}")
        for index, name in reversed(list(enumerate(module.instruction_sets()))):
            native.instruction_set = index  # ends on the best, which is the default
            checks = {f"{name} kernels": routes.logits} if index else routes.CHECKS
            results += [_passes(*check, device) for check in checks.items()]
    if all(results):
        for line in speed.timings(device):
            print(f"  {line}")
    return all(results)


def main() -> int:
    """1 if a check fails, or if the CPU or a CUDA GPU lacks its kernels."""
    print(f"reject_ops {__version__}, PyTorch {torch.__version__}", end=", ")
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    torch.manual_seed(0)
    passed = _check_device("cpu")
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        passed &= _check_device(accelerator.type)
    else:
        built = "not built" if loading.obstacle("cuda", None) else "built"
        print(f"cuda: {built}; PyTorch sees no GPU")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
