"""The kernels run on PyTorch's threads, and bring no OpenMP runtime of their own."""

import re
import sys
from pathlib import Path

import pytest
import torch
from oracle import run_python

from reject_ops._kernels import loading


def test_the_module_links_no_openmp_and_finds_pytorchs():
    module = loading.modules["cpu"]
    assert not re.search(rb"lib[gi]?omp5?\.(so|dylib)", Path(module.__file__).read_bytes())
    assert module.threaded == torch.backends.openmp.is_available()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_start_the_threads_that_pytorch_then_uses():
    result = run_python("""
import os, numpy, torch, reject_ops
u, y = torch.from_numpy(numpy.zeros((999, 999), "f")), torch.zeros(999).long()
torch.set_num_threads(3)
counts = []
for step in (lambda: None, lambda: reject_ops.reject_loss(u, y, 0.2, backend="fused"), u.sin):
    step()
    counts.append(len(os.listdir("/proc/self/task")))
print(*numpy.diff(counts))
""")
    assert result.stdout == "2 0\n", result.stdout + result.stderr
