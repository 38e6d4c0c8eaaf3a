"""Exported programs are saved, then loaded and run without this package, and in ONNX Runtime."""

import onnxruntime
import pytest
import torch
from oracle import NAN, run_python
from torch import nn
from torch.utils._pytree import tree_leaves

import reject_ops as ro


class Program(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.call = CALLS[name]
        self.head = ro.RejectHead(6, 5, 0.6, softcap=4.0)
        self.gce = ro.RejectHead(6, 5, 0.6, phi="gce")
        self.fitted = ro.RejectHead(6, 5, 0.6)
        self.fitted.calibrate(torch.randn(200, 6), torch.randint(5, (200,)), coverage=0.5)

    def forward(self, x, y):
        return self.call(self, x, y)


CALLS = {
    "heads": lambda m, x, y: (m.head(x), m.fitted(x), m.head(x).rejected, m.fitted.confidence(x)),
    "losses": lambda m, x, y: (
        m.head(x, y),
        m.gce(x, y),
        ro.reject_loss(x, y, 0.2, phi="squared", reduction="none"),
        ro.reject_loss(x, x[:, 1:].softmax(1), 0.2),
        ro.defer_loss(x, y, y * 0, alpha=0.5),
    ),
    "statistics": lambda m, x, y: (ro.row_statistics(x), ro.row_statistics(x, y, tail=1)),
    "decisions": lambda m, x, y: (
        ro.predict(x).shifted(0.5),
        ro.chow(x.softmax(1), 0.6),
        ro.predict_deferral(x, 2),
        ro.linear_predict(x, m.head.linear.weight),
        ro.predict_proba(x),
    ),
}


def batch(rows):
    return torch.randn(rows, 6) * 2, torch.randint(5, (rows,)).index_fill(0, torch.tensor(1), -100)


def exported(name, strict=False):
    model, rows = Program(name).eval(), torch.export.Dim("rows")
    shapes = ({0: rows}, {0: rows})
    program = torch.export.export(model, batch(7), dynamic_shapes=shapes, strict=strict)
    x, y = batch(12)
    x[1, 0] = 0 if name == "statistics" else NAN  # whose `shift` is left open on such a row
    with torch.no_grad():
        return program, (x, y), tree_leaves(model(x, y))


@pytest.mark.parametrize("strict", [False, True])
def test_saved_programs_run_without_the_package(tmp_path, strict):
    for name in CALLS:
        program, inputs, want = exported(name, strict)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save((inputs, want), tmp_path / f"{name}.pt")
    result = run_python(
        f"""
import sys, torch
sys.modules["reject_ops"] = None
for name in {list(CALLS)}:
    inputs, want = torch.load(name + ".pt")
    got = torch.export.load(name + ".pt2").module()(*inputs)
    torch.testing.assert_close(torch.utils._pytree.tree_leaves(got), want, equal_nan=True)
""",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", CALLS)
def test_onnx_runtime(tmp_path, name):
    program, (x, y), want = exported(name)
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {given.name: {"x": x, "y": y}[given.name].numpy() for given in session.get_inputs()}
    got = [torch.as_tensor(value) for value in session.run(None, feed)]
    sound = torch.arange(12) != 1  # ONNX leaves a maximum over NaN open, but it must still reject
    for ours, theirs in zip(got, want, strict=True):
        rows = sound if theirs.dim() and theirs.dtype != torch.bool else ...
        torch.testing.assert_close(ours[rows], theirs[rows], equal_nan=True)
