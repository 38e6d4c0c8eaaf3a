"""The docs' snippets and the quickstart run as written."""

import os
import re
import sys
from pathlib import Path

import pytest
from oracle import run_python

ROOT = Path(__file__).parent.parent
SNIPPETS = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets(page, tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | ONE_RANK | loopback | {"MPLBACKEND": "agg"}
    result = run_python(SNIPPETS[page], cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr


def test_the_quickstart_beats_both_trivial_rules(tmp_path):
    result = run_python((ROOT / "examples" / "quickstart.py").read_text("utf-8"), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    figures = {name: float(v) for name, v in re.findall(r"([a-z ]+?) +([\d.]+)%", result.stdout)}
    assert figures["risk"] < min(figures["always reject"], figures["never reject"])
    assert 0 < figures["reject rate"] < 50 and figures["accepted error"] < figures["never reject"]
