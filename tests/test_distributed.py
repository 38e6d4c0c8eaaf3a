"""Sharded classes, DDP and FSDP2 on real gloo groups over loopback. See distributed_checks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_rank_matches_one_process(tmp_path, ranks):
    script = Path(__file__).with_name("distributed_checks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    logs = [tmp_path / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, script, tmp_path / "store", str(rank), str(ranks)]
            with log.open("w") as out:
                processes.append(subprocess.Popen(command, stdout=out, stderr=out, env=environment))
        codes = [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    texts = [log.read_text() for log in logs]
    assert codes == [0] * ranks, "\n".join(texts)
    assert all("finished" in text for text in texts)
