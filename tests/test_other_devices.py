"""Off the CPU, no loss or decision reads a value back or mixes devices. Meta tensors show both."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import reject_ops as ro
from reject_ops._core.layer import Layer, PerTensor
from reject_ops._core.objective import CHOW, LossOptions
from reject_ops._kernels import chunks, linear
from reject_ops._ops import losses, sources

META = torch.device("meta")
FOCAL = ro.FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)


def head(x, **options):
    return ro.RejectHead(6, 5, x[0, 0].detach(), device=META, **options)


def few(x, y):
    return ro.WeightedLabels(torch.stack([y, y], 1), x[0, :2].detach())


CALLS = {
    "loss": lambda x, y, **o: ro.reject_loss(x, y, x[:, 0].detach(), weight=x[0, 1:].detach(), **o),
    "in_place": lambda x, y, **o: ro.reject_loss(x * 1, y, 0.2, inplace=True, **o),
    "focal": lambda x, y, **o: ro.reject_loss(x, y, x[0, 0], phi=FOCAL, **o),
    "soft": lambda x, y, **o: ro.reject_loss(x, x[:, 1:], 0.2, **o),
    "defer": lambda x, y, **o: ro.defer_loss(x, y, y, alpha=0.5, **o),
    "linear": lambda x, y, **o: ro.linear_reject_loss(x, x, y, 0.2, logit_scale=x[0, 0], **o),
    "few": lambda x, y, **o: ro.reject_loss(x, few(x, y), 0.2, **o),
    "few_focal": lambda x, y, **o: ro.linear_reject_loss(x, x, few(x, y), 0.2, phi=FOCAL, **o),
    "experts": lambda x, y, **o: ro.linear_defer_loss(
        x, x, y, x[:, :2], consult_cost=[0.1, 0.2], **o
    ),
    "statistics": lambda x, y, **o: ro.linear_row_statistics(x, x, y, tail=2, **o).log_probs(),
    "callable": lambda x, y, **o: ro.linear_reject_loss(
        x, x, y, 0.2, phi=FOCAL.__call__, scratch_bytes=600, **o
    ),
    "gce_head": lambda x, y, **o: head(x, phi="gce", q=x[0, 0].detach(), **o)(x, y),
    "smoothed_head": lambda x, y, **o: head(x, label_smoothing=0.1, weight=x[0, 1:], **o)(x, y),
    "head_decides": lambda x, y, **o: x.sum() * head(x, **o)(x).shifted(x[:, 0]).margin,
    "confidence": lambda x, y, **o: x.sum() * head(x, **o).confidence(x)[0],
    "chow": lambda x, y, **o: x.sum() * ro.chow(x, x[:, 0]).margin,
    "risk": lambda x, y, **o: x.sum() * ro.zero_one_c_risk(ro.predict(x), y, 0.2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_every_entry_point(name, backend):
    x, y = torch.empty(7, 6, device=META, requires_grad=True), torch.empty(7, device=META).long()
    (gradient,) = torch.autograd.grad(CALLS[name](x, y, backend=backend).sum(), x)
    assert gradient.is_meta and gradient.shape == x.shape


@pytest.mark.parametrize("classes", [127, 128, 129])
def test_the_chunk_loop_with_a_gpus_tiling(monkeypatch, classes):
    monkeypatch.setattr(chunks, "GPU_TILING", chunks.GPU_TILING._replace(classes=64))
    with FakeTensorMode(), META:  # which refuses mixed devices in every operator
        x, w, y = torch.empty(50, 8), torch.empty(classes, 8), torch.empty(50).long()
        source = sources.from_layer(x, w, w[:, 0], x[0, 0], 4.0, None)
        task = losses.check_loss(source, y, x[:, 0], x[:, 1], CHOW, LossOptions("gce")).task
        out = linear.forward(Layer(*source.data), task, 1 << 16, PerTensor(True, True, True))
    assert [g.shape for g in out.early] == [(50, 8), (classes, 8), (classes,)]
