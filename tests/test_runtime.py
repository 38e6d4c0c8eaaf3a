"""Import, threads, memory, streams, and a missing native module."""

import concurrent.futures
import gc
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from oracle import assert_near, problem, run_python
from torch.profiler import profile

import reject_ops
from reject_ops import linear_reject_loss, reject_loss
from reject_ops._kernels import native

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def step(u, y, loss=reject_loss):
    u = u.detach().requires_grad_()
    return torch.autograd.grad(loss(u, y, 0.2, backend="fused"), u)[0]


def linear(u, y, cost, **options):
    return linear_reject_loss(u, torch.eye(u.shape[1], device=u.device), y, cost, **options)


@needs_linux
def test_import_starts_no_thread_and_leaves_cuda_alone():
    result = run_python("""
import os, sys, torch
threads = len(os.listdir("/proc/self/task"))
import reject_ops
assert len(os.listdir("/proc/self/task")) == threads and not torch.cuda.is_initialized()
assert not {"reject_ops._cuda", "torch._dynamo"} & set(sys.modules)
if not os.fork():
    reject_ops.reject_loss(torch.zeros(99, 9999), torch.zeros(99).long(), 0.2, backend="fused")
    os._exit(0)
assert os.wait()[1] == 0
""")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("state", ["missing", "broken", "checkout"])
def test_without_the_native_module_the_reference_runs_after_one_warning(tmp_path, state):
    source = Path(reject_ops.__file__).parent
    shutil.copytree(source, tmp_path / "reject_ops", ignore=shutil.ignore_patterns("*.so"))
    if state == "broken":
        (tmp_path / "reject_ops" / "_cpu.so").write_text("not a library")
    if state == "checkout":
        (tmp_path / "csrc").mkdir()
    result = run_python(
        """
import sys, torch, warnings
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import reject_ops
warnings.simplefilter("always")
u, y = torch.zeros(2, 4), torch.zeros(2).long()
print([round(reject_ops.reject_loss(u, y, 1.0).item(), 3) for _ in range(2)])
reject_ops.reject_loss(u, y, 1.0, backend="fused")
""",
        cwd=tmp_path,
    )
    assert result.stdout == "[1.386, 1.386]\n"
    assert result.stderr.count("slow reference") == 1
    assert ("pip install -e ." if state == "checkout" else "Reinstall") in result.stderr
    assert "backend='fused' is not possible" in result.stderr


def test_the_self_check_passes():
    result = run_python("import sys, reject_ops.__main__ as check; sys.exit(check.main())")
    assert result.returncode == 0 and ": ok" in result.stdout, result.stdout + result.stderr


def test_calls_from_several_threads_are_right():
    problems = [problem(50, 700 + i) for i in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda p: step(*p), problems * 4))
    assert all(torch.equal(got, step(*p)) for got, p in zip(results, problems * 4, strict=True))


def test_the_kernels_release_the_gil(monkeypatch):
    """With no switching on a timer, this thread runs during a launch only if the kernel lets it."""
    u, y = torch.zeros(1, 10**6).expand(300, -1), torch.zeros(300, dtype=torch.long)
    inside, seen, launch = [], [], native.launch

    def watched(*args):
        inside.append(True)
        result = launch(*args)
        inside.clear()
        return result

    monkeypatch.setattr(native, "launch", watched)
    worker, interval = (
        threading.Thread(target=reject_loss, args=(u, y, 0.2)),
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1000)
    try:
        worker.start()
        while worker.is_alive():
            seen += inside
            worker.join(1e-4)
    finally:
        sys.setswitchinterval(interval)
    assert seen


def test_the_floating_point_mode_is_restored():
    step(*problem(100, 1000))
    assert torch.full((10**5,), 1e-38).mul(0.01).all()


@needs_linux
def test_a_hundred_thousand_steps_leak_nothing():
    u, y = problem()

    def resident_pages_after(steps):
        for i in range(steps):
            step(u, y, reject_loss if i % 10 else linear)
        return int(Path("/proc/self/statm").read_text().split()[1])

    gc.collect()
    gc.disable()  # a cycle would hold the logits until the next collection
    try:
        before = resident_pages_after(2000)
        assert resident_pages_after(100_000) - before < 100
    finally:
        gc.enable()


def test_only_the_gradient_is_as_large_as_the_logits():
    u, y = torch.randn(4, 9, 3001)[:, :-1].requires_grad_(), torch.randint(3000, (4, 8))

    def large_allocations(run):
        with profile(profile_memory=True) as trace:
            result = run()
        return result, sum(event.self_cpu_memory_usage > u.nbytes // 8 for event in trace.events())

    loss, in_forward = large_allocations(lambda: reject_loss(u, y, 0.2, dim=-1))
    assert (in_forward, large_allocations(lambda: torch.autograd.grad(loss, u))[1]) == (0, 1)


@needs_gpu
@pytest.mark.parametrize(
    ("loss", "classes"), [(reject_loss, 3000), (reject_loss, 50000), (linear, 3000)]
)
def test_a_cuda_graph_replays_with_other_rows_ignored(loss, classes):
    u, y = (t.cuda() for t in problem(600, classes))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(u, y, loss)
    with torch.cuda.graph(graph):
        gradient = step(u, y, loss)
    y[::3] = -100
    graph.replay()
    assert_near(gradient, step(u, y, loss))


@needs_gpu
def test_the_kernels_run_on_the_tensors_device_and_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    u, y = problem(600, 3000)
    source, target, side = u.to(device), y.to(device), torch.cuda.Stream(device)
    late, busy = torch.zeros_like(source), torch.ones(8192, 8192, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(side), torch.cuda.device(0):
        busy @ busy  # on any other stream the loss would now read zeros
        gradient = step(late.copy_(source), target)
    side.synchronize()
    assert_near(gradient, step(u, y))
