import dataclasses
import os

import pytest
import torch
import torch._functorch.config

import reject_ops
from reject_ops._kernels import chunks, loading, native
from reject_ops._ops import deciding, one_read

# Set by native/check.py: a folder of sanitized modules, and "1" to send CPU tensors to its _cuda.
if folder := os.environ.get("REJECT_OPS_TEST_MODULES"):
    reject_ops.__path__.insert(0, folder)
EMULATED = os.environ.get("REJECT_OPS_TEST_EMULATE_CUDA") == "1"

if reason := loading.obstacle("cpu", None):
    pytest.exit(f"the kernels under test were not built: {reason}", returncode=1)
INSTRUCTION_SETS = ["emulated-cuda"] if EMULATED else loading.modules["cpu"].instruction_sets()
if EMULATED:
    assert not loading.obstacle("cuda", None)
    native.launch = lambda kernel, like, *args: native.launch_on_stream(kernel, like, 0, *args)
    one_read.applies = lambda _: False
    deciding.decides_natively = lambda *_: False
    chunks.CPU_TILING = chunks.GPU_TILING._replace(classes=2048)

if "PYTEST_XDIST_WORKER" in os.environ:  # idle OpenMP threads spin, which starves other workers
    torch.set_num_threads(1)

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
ONE_READ = [] if EMULATED else [f"{INSTRUCTION_SETS[0]}-one-read"]


@dataclasses.dataclass
class Backend:
    name: str  # for `backend=`
    device: str
    launches: list  # of the kernels so far
    one_read: bool  # `check` repeats each call until forward makes the gradient

    def ran(self, *kernels):
        """Whether exactly the fused backends launched these kernels."""
        if self.name == "reference":
            return not self.launches
        return set(kernels) <= set(self.launches)


def make_backend(which, monkeypatch):
    launches, launch = [], native.launch
    monkeypatch.setattr(native, "launch", lambda *args: launches.append(args[0]) or launch(*args))
    if which in INSTRUCTION_SETS:
        monkeypatch.setattr(native, "instruction_set", INSTRUCTION_SETS.index(which))
    name = "reference" if which == "reference" else "fused"
    return Backend(
        name, "cuda" if which.startswith("cuda") else "cpu", launches, "one-read" in which
    )


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, CUDA, *ONE_READ])
def backend(request, monkeypatch):
    """The reference, and every set of kernels that this machine runs."""
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=["reference", INSTRUCTION_SETS[0], CUDA])
def default_backend(request, monkeypatch):
    """For what does not depend on the instruction set."""
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture
def compiled_as_large(monkeypatch):
    """Small logits take the route of large ones, which PyTorch's cache would not tell apart."""
    monkeypatch.setattr("reject_ops._ops.logits._MOST_SCALED", 0)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_is_expected_from_other_tests(monkeypatch):
    monkeypatch.setattr(one_read, "expectation", one_read.Expectation())


@pytest.fixture(autouse=True)
def small_layers_take_the_chunk_loop(monkeypatch):
    monkeypatch.setattr("reject_ops._ops.routes._FEW_LOGITS", -1)
