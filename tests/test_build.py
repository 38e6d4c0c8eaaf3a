"""What the build says where it cannot go on."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("cmake"), reason="no CMake")
def test_without_a_compiler_the_build_names_the_way_out(tmp_path):
    result = subprocess.run(
        ["cmake", "-S", Path(__file__).parents[1] / "csrc", "-B", tmp_path],
        env=os.environ | {"CXX": str(tmp_path / "missing")},
        capture_output=True,
        text=True,
    )
    assert result.returncode and "REJECT_OPS_NATIVE=off" in result.stderr
