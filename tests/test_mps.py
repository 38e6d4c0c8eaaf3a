"""Everything gives the CPU's result on a device without float64: MPS, or else its stand-in."""

import contextlib
import dataclasses

import pytest
import torch
from mps_stand_in import as_mps
from torch.utils._pytree import tree_leaves

import reject_ops as ro
from reject_ops import metrics
from reject_ops import torchmetrics as streaming
from reject_ops.__main__ import _check_device

K, D, N = 5, 6, 120
FOCAL = ro.FromLogProb(lambda log_p: -log_p * (1 - log_p.exp()) ** 2)
mps = contextlib.nullcontext if torch.backends.mps.is_available() else as_mps


@dataclasses.dataclass
class Data:
    x: torch.Tensor  # (N, D)
    w: torch.Tensor  # (K + 1, D)
    y: torch.Tensor  # drawn from the classes' softmax, with some rows ignored
    cost: torch.Tensor  # (N,)

    @staticmethod
    def on(device, dtype=torch.float32):
        torch.manual_seed(0)
        x, w = torch.randn(N, D), torch.randn(K + 1, D)
        y = (x @ w[:K].t()).softmax(1).multinomial(1)[:, 0]
        y[::7] = -100
        x, w = (t.to(device, dtype).requires_grad_() for t in (x, w))
        return Data(x, w, y.to(device), torch.rand(N).to(device))

    @property
    def u(self):
        return self.x @ self.w.t()

    @property
    def z(self):
        return self.u.detach()[:, :K]

    def head(self, **options):
        head = ro.RejectHead(D, K, 0.2, bias=False, **options)
        head.linear.weight.data = self.w.detach()[:K].cpu().clone()
        return head.to(self.x.device)


def same_as_on_the_cpu(call, dtype=torch.float32, **tolerances):
    def results(device):
        found = tree_leaves(call(Data.on(device, dtype)))
        return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in found]

    want = results("cpu")
    with mps():
        got = results("mps")
    tolerances = tolerances or {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(got, want, equal_nan=True, check_dtype=False, **tolerances)


def linear(d, **options):
    return ro.linear_reject_loss(d.x, d.w, d.y, d.cost, scratch_bytes=1 << 15, **options)


def few(d):
    return ro.WeightedLabels(torch.stack([d.y, d.y.roll(1)], 1), d.cost[:2])


LOSSES = {
    **{
        phi: lambda d, phi=phi: ro.reject_loss(d.u, d.y, d.cost, phi=phi, weight=d.cost[:K])
        for phi in ("ce", "gce", "mae", "squared", "least_squares")
    },
    "in_place": lambda d: ro.reject_loss(d.u, d.y, 0.2, inplace=True, label_smoothing=0.1),
    "focal": lambda d: ro.reject_loss(d.u, d.y, 0.2, phi=FOCAL, reduction="none"),
    "soft": lambda d: ro.reject_loss(d.u, d.z.softmax(1), 0.2),
    "defer": lambda d: ro.defer_loss(d.u, d.y, d.z.argmin(1), alpha=0.5),
    "module": lambda d: ro.RejectLoss(torch.tensor(0.2).double()).to(d.x.device, d.x.dtype)(
        d.u, d.y
    ),
    "array_cost": lambda d: ro.reject_loss(d.u, d.y, d.cost.cpu().double().numpy()),
    "float64_cost": lambda d: ro.reject_loss(d.u, d.y, torch.tensor(0.2).double().requires_grad_()),
    "linear": lambda d: linear(d, linear_bias=d.w[:, 0], softcap=4.0),
    "linear_rows": lambda d: linear(d, phi="gce", reduction="none", logit_scale=d.cost[0]),
    "labels": lambda d: ro.linear_reject_loss(d.x, d.w, few(d), d.cost, phi="gce"),
    "label_rows": lambda d: ro.linear_reject_loss(d.x, d.w, few(d), d.cost, reduction="none"),
    "callable": lambda d: linear(d, phi=FOCAL.__call__, reduction="none"),
    "experts": lambda d: ro.linear_defer_loss(d.x, d.w, d.y, d.cost, consult_cost=[0.1]),
    "head": lambda d: d.w.sum() * d.head(label_smoothing=0.1)(d.x, d.y),
    "deciding_head": lambda d: d.w.sum() * d.head(phi="gce")(d.x, d.y, return_decision=True)[0],
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    def step(d):
        loss = LOSSES[name](d)
        return loss, torch.autograd.grad(loss.sum(), (d.x, d.w))

    same_as_on_the_cpu(step)


def test_float16_gradients_do_not_overflow_in_their_product():
    def step(d):
        loss = ro.linear_reject_loss(d.x.abs(), d.w, d.y, 0.2)
        return torch.autograd.grad(loss, d.w)

    same_as_on_the_cpu(step, torch.float16, rtol=2e-3, atol=1e-3)


def test_the_sampled_gradient():
    def step(d):  # so many samples keep every class that is not masked
        w = torch.cat([d.w[:K], d.w.new_zeros(2000, D), d.w[K:]]) / 8
        bias = w.new_zeros(len(w))
        bias[K:-1] = -torch.inf
        loss = ro.linear_reject_loss(d.x, w, d.y, 0.2, linear_bias=bias, gradient_samples=1000)
        return torch.autograd.grad(loss, (d.x, d.w))

    same_as_on_the_cpu(step)


def test_decisions():
    same_as_on_the_cpu(
        lambda d: (
            ro.predict(d.u).shifted(d.cost),
            ro.chow(d.z.softmax(1), d.cost),
            ro.linear_predict(d.x, d.w),
            d.head()(d.x, cost=d.cost),
            d.head(anchored=False)(d.x),
            d.head().confidence(d.x),
        )
    )


def test_metrics():
    def measure(d):
        decision = ro.predict(d.u)
        curve = metrics.risk_coverage(decision, d.y)
        return (
            ro.zero_one_c_risk(decision, d.y, d.cost),
            metrics.class_coverage(decision, d.y, K),
            (curve, curve.aurc(), curve.augrc(), curve.auroc()),
            dataclasses.astuple(metrics.report(decision, d.y, d.cost, groups=d.y.abs()))[:6],
            vars(metrics.class_report(decision, d.y)),
        )

    same_as_on_the_cpu(measure)


def test_streaming_metrics():
    def measure(d):
        kept = [streaming.RiskStandardError(0.2), streaming.ClassCoverage(K), streaming.AURC()]
        kept += [streaming.AcceptedError(), streaming.ZeroOneCRisk(0.2)]
        for metric in kept:
            for rows in (slice(50), slice(50, N)):
                metric.to(d.x.device).update(ro.predict(d.u[rows]), d.y[rows])
        return [metric.compute() for metric in kept]

    same_as_on_the_cpu(measure)


FITTED = {"rtol": 0.02, "atol": 0.02}  # the searches stop within a tolerance


def test_a_temperature_and_offsets():
    def fit(d):
        decision = ro.predict(d.u)
        goals = {"cost": d.cost}, {"cost": 0.2}, {"coverage": 0.5}, {"accepted_error": 0.5}
        offsets = [ro.fit_offset(decision, d.y, **goal) for goal in goals]
        return ro.fit_temperature(3 * d.z, d.y), offsets

    same_as_on_the_cpu(fit, **FITTED)


def test_rejectors():
    def fit(d):
        rejector = ro.Rejector(coverage=0.7).fit(d.z, d.y, features=d.x, groups=d.y.abs())
        arrays = d.z.cpu().double().numpy(), d.y.cpu().numpy()
        of_arrays = ro.Rejector(0.2).to(d.x.device).fit(*arrays)
        confidence, label = d.z.softmax(1).max(1)
        seen = d.x, confidence, label.cpu().numpy()
        correctness = ro.CorrectnessRejector(D).to(d.x.device).fit(*seen, d.y)
        return rejector(d.z, features=d.x), of_arrays(arrays[0]), correctness(*seen, d.cost)

    same_as_on_the_cpu(fit, **FITTED)


def test_a_head_is_calibrated_there_and_its_fit_moves_both_ways():
    def fit(d):
        head, on_cpu, moved = d.head(), d.head().cpu(), d.head()
        head.calibrate(d.x, d.y, coverage=0.7)
        head.offset = 0.25
        on_cpu.load_state_dict(head.state_dict())
        moved.load_state_dict(on_cpu.state_dict())
        return head.temperature, head(d.x), on_cpu(d.x.cpu()), moved(d.x, cost=0.1)

    same_as_on_the_cpu(fit, **FITTED)


def test_the_self_check_covers_it(capsys):
    with mps():
        assert _check_device("mps")
    assert capsys.readouterr().out.count(": ok") == 3


def test_a_bad_target_is_named():
    with mps(), pytest.raises(RuntimeError, match="target must be in"):
        d = Data.on("mps")
        ro.reject_loss(d.u, d.y + K, 0.2).item()


@pytest.mark.parametrize(
    "call",
    [
        torch.Tensor.double,
        lambda x: x.numpy(),
        torch.Tensor.to_mkldnn,
        lambda x: x + torch.ones(2, 2),
    ],
)
def test_the_stand_in_refuses_what_mps_does(call):
    with as_mps(), pytest.raises(AssertionError):
        call(torch.ones(2, 2).to("mps"))
