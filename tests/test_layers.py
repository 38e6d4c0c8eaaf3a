"""Imports go one way: from what users import, through _ops and _kernels, to _core."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import reject_ops

ROOT = Path(reject_ops.__file__).parent
DEPTHS = {"_ops": 1, "_kernels": 2, "_core": 3}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
}


def imported(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(name, module.rpartition(".")[0])
            yield from MODULES.keys() & {source, *(f"{source}.{a.name}" for a in node.names)}


def test_imports_go_down_and_make_no_cycle():
    graph = {module: set(imported(module)) for module in MODULES}
    assert "reject_ops._core.table" in graph["reject_ops._kernels.native"]
    for module, others in graph.items():
        depth = DEPTHS.get(module.split(".")[1], 0)
        assert all(DEPTHS.get(other.split(".")[1], 0) >= depth for other in others), module
    graphlib.TopologicalSorter(graph).prepare()
