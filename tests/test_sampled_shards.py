"""A sharded weight's sampled gradient, on a gloo group over loopback. See sampled_checks.py."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import run


def test_two_ranks_sample_and_decide_as_one_process_would(tmp_path):
    script = Path(__file__).with_name("sampled_checks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def rank(index):
        command = [sys.executable, script, tmp_path / "store", str(index), "2"]
        return run(command, capture_output=True, text=True, env=environment, timeout=150)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(rank, range(2)))
    errors = "\n".join(result.stderr for result in results)
    assert all(r.returncode == 0 and "passed all" in r.stdout for r in results), errors
