"""`python -m reject_ops`: shows which backends loaded, checks each, and times it briefly."""

import statistics
import sys
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from . import __version__, reject_loss
from ._core.objective import PHIS
from ._kernels import loading, native

TOLERANCE = 1e-5


def worst_error(device: str) -> float:
    """Of the float32 kernels' losses and gradients against the float64 reference, in norm."""
    errors = []
    for shape in ((70, 11), (9, 1001), (2, 40001), (2, 21, 5, 7)):
        logits = torch.randn(shape, device=device).mul(3).requires_grad_()
        target = torch.randint(shape[1] - 1, (shape[0], *shape[2:]), device=device)
        for phi in (*PHIS, "mae"):
            results = []
            for backend, u in (("fused", logits), ("reference", logits.double())):
                loss = reject_loss(u, target, 0.2, phi=phi, backend=backend)
                results.append((loss.detach(), *torch.autograd.grad(loss, u)))
            errors += [
                (got - want).norm() / want.norm() for got, want in zip(*results, strict=True)
            ]
    return torch.stack(errors).max().item()


def compare_speed(device: str, rows: int = 256, width: int = 32001) -> str:
    logits = torch.randn(rows, width, device=device, requires_grad=True)
    target = torch.randint(width - 1, (rows,), device=device)

    def plain() -> Tensor:
        log_p = logits.log_softmax(1)
        return F.nll_loss(log_p, target) - 0.8 * log_p[:, -1].mean()

    def milliseconds(loss: Callable[[], Tensor]) -> float:
        def step() -> float:  # reading an entry waits for a GPU
            return torch.autograd.grad(loss(), logits)[0][0, 0].item()

        timeit.timeit(step, number=10)  # the first steps touch memory that is new to the process
        return 1e3 * statistics.median(timeit.repeat(step, number=1, repeat=15))

    ours, eager = milliseconds(lambda: reject_loss(logits, target, 0.2)), milliseconds(plain)
    return (
        f"{rows} x {width} forward + backward: {ours:.2f} ms, eager PyTorch {eager:.2f} ms "
        f"({eager / ours:.1f}x)"
    )


def main() -> int:
    print(f"reject_ops {__version__}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    failed = False
    for device in ("cpu", "cuda"):
        reason = loading.obstacle(device, None)
        if device == "cuda" and not torch.cuda.is_available():
            print(f"cuda: {'not built' if reason else 'built'}; PyTorch sees no GPU")
            continue
        if reason:
            print(f"{device}: the reference runs, since {reason}")
            failed = True
            continue
        names = loading.modules["cpu"].instruction_sets() if device == "cpu" else ["kernels"]
        for index in reversed(range(len(names))):  # ends on the best, which is the default
            native.instruction_set = index
            error = worst_error(device)
            failed |= not error <= TOLERANCE
            verdict = "ok" if error <= TOLERANCE else "WRONG"
            print(f"{device} {names[index]}: {verdict}, within {error:.0e} of the reference")
        if device == "cpu" and not loading.modules["cpu"].threaded:
            print("cpu: built without OpenMP, so it uses one thread")
        print(f"{device} {names[0]}, {compare_speed(device)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
