"""RejectHead.calibrate: the whole recipe, in one call."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from test_head import bayes_layer, gaussians
from test_rejector import regret
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

from reject_ops import CorrectnessRejector, RejectHead, Rejector, accepted_error


def problem(rows=4000, sharpness=3.0, cost=0.2, **options):
    means = torch.randn(10, 8)
    head = RejectHead.from_linear(bayes_layer(means, sharpness), cost, **options)
    return head, *gaussians(rows, means)


def chance_of(head, x, sharpness=3.0):
    return (head.linear(x) / sharpness).softmax(1).amax(1)


def test_a_fit_at_one_cost_does_not_spoil_another():
    for _ in range(20):
        head, x, y = problem(2000, sharpness=1.0)
        head.calibrate(x, y, 0.5)
        assert regret(head(x, cost=0.02), chance_of(head, x, 1.0), 0.02) < 2e-4


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("cost", [0.0, 0.2, 1.0])
def test_any_head_is_calibrated_for_any_cost(device, anchored, cost):
    head, x, y = (part.to(device) for part in problem(cost=cost, anchored=anchored))
    head.calibrate(x, y)
    chance = chance_of(head, x)
    assert (head.confidence(x)[0] - chance).abs().mean() < 0.01
    assert regret(head(x), chance, cost) < 3e-4 and regret(head(x, cost=0.1), chance, 0.1) < 3e-4


def test_decisions_follow_the_goal_and_otherwise_the_heads_cost():
    head, x, y = problem()
    for goal in ({"accepted_error": 0.02}, {"coverage": 0.3}, {"cost": 0.05}):
        head.cost = 0.2
        head.calibrate(x, y, **goal)
        before, head.cost = head(x), 0.5
        torch.testing.assert_close(head(x), before)
        assert accepted_error(before, y) <= 0.02 and not before.rejected.all()
    torch.testing.assert_close(before, head(x, cost=0.05))
    for cost in (None, torch.rand(4000)):
        head.calibrate(x, y, cost)
        torch.testing.assert_close(head(x), head(x, cost=0.5))
    with pytest.raises(ValueError, match="only one of"):
        head.calibrate(x, y, cost=0.05, accepted_error=0.01)


def test_a_confident_model_meets_its_coverage():
    means = torch.randn(10, 32) * 1.5
    head, (x, y) = RejectHead.from_linear(bayes_layer(means), 0.2), gaussians(4000, means)
    head.calibrate(x, y, coverage=0.5)
    assert head(x).rejected.sum() == 2000


def test_it_fits_as_a_rejector_does_on_the_logits_and_hidden_states():
    head, x, y = problem(6000)
    y = torch.where(x[:, 0] > 1.5, y.roll(1), y)
    options = {"accepted_error": 0.2, "per_class": True, "confidence_level": None}
    head.calibrate(x, y, **options)
    want = Rejector(**options).fit(head.linear(x), y, features=x)(head.linear(x), features=x)
    torch.testing.assert_close(head(x).margin, want.margin, atol=0.02, rtol=0.01)


def test_a_learnt_reject_logit_takes_part():
    head, x, y = problem(anchored=False)
    hard = x[:, 0].sin() * x[:, 1] > 0.3  # which no linear feature finds
    head.reject.register_forward_hook(
        lambda _, h, z: z + 60 * (h[0][:, :1].sin() * h[0][:, 1:2] > 0.3)
    )
    head.calibrate(x, torch.where(hard, y.roll(1), y))
    assert head(x).rejected[hard].all() and not head(x).rejected.all()


def test_ignored_rows_are_as_if_absent():
    head, x, y = problem()
    twin, kept = copy.deepcopy(head), torch.rand(4000) > 0.3
    twin.calibrate(x[kept], y[kept])
    x[~kept], y[~kept] = torch.nan, -100
    head.calibrate(x.view(40, 100, 8), y.view(40, 100))
    torch.testing.assert_close(head.state_dict(), twin.state_dict())
    got, want = (
        CorrectnessRejector(8).fit(x[rows], *head.confidence(x[rows]), y[rows])
        for rows in (slice(None), kept)
    )
    torch.testing.assert_close(got.state_dict(), want.state_dict())


def test_it_takes_under_three_passes_and_never_sees_all_the_logits(monkeypatch):
    monkeypatch.setattr("reject_ops._fitting.recipe._HELD_LOGITS", 1000)
    head, x, y = problem(12_000)
    with FlopCounterMode(display=False) as one_pass:
        head.confidence(x)
    monkeypatch.setattr("reject_ops._fitting.regression._FEWEST_ROWS", 10**9)  # the small fit
    with FlopCounterMode(display=False) as whole:
        head.calibrate(x, y)
    assert 1 < whole.get_total_flops() / one_pass.get_total_flops() < 3
    sizes = []
    head.linear.register_forward_hook(lambda _, __, z: sizes.append(len(z)))
    head.calibrate(x, y)
    assert max(sizes) <= 1024 and sum(sizes) < 1.1 * len(x)


def test_a_temperature_changes_no_label_of_a_compiled_bfloat16_head():
    head, x, y = problem(1000)
    head.linear.bias.data -= 100
    head, x = head.bfloat16(), x.bfloat16()
    before = head(x).label
    head.calibrate(x, y)
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    assert torch.equal(head(x).label, before) and torch.equal(compiled(x).label, before)


@pytest.mark.parametrize("anchored", [True, False])
def test_one_graph_serves_before_and_after_every_fit(anchored):
    """A whole graph also shows that no value is read back from the device."""
    torch.compiler.reset()
    (head, x, y), graphs = problem(1000, anchored=anchored), []
    compiled = torch.compile(head, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(x), head(x))
    for goal in ({}, {"coverage": 0.5}, {"accepted_error": 0.2}, {"cost": 0.1}):
        head.calibrate(x, y, **goal)
        torch.testing.assert_close(compiled(x), head(x))
    assert len(graphs) == 1
    torch.testing.assert_close(compiled(x, cost=0.4), head(x, cost=0.4))
    head.reset_parameters()
    if not anchored:
        # A bare backend that raises midway would leave gradients switched off.
        with torch.no_grad(), pytest.raises(ValueError, match="cost does not apply"):
            compiled(x, cost=0.4)


def test_nothing_that_is_stored_needs_float64():
    head, x, y = problem(100)
    head.calibrate(x, y)
    assert {value.dtype for value in head.state_dict().values()} == {torch.float32}
    assert head.to("meta")(x.to("meta")).margin.dtype == torch.float32


def sharded_classes(mesh):
    head, x, y = problem()
    hooked, bare = copy.deepcopy(head), copy.deepcopy(head)
    parallelize_module(hooked.linear, mesh, ColwiseParallel(use_local_output=False))
    bare.linear.weight = nn.Parameter(distribute_tensor(head.linear.weight.data, mesh, [Shard(0)]))
    for twin in (head, hooked, bare):
        twin.calibrate(x, y, accepted_error=0.1)
        torch.testing.assert_close(twin(x), head(x), atol=1e-2, rtol=1e-2)
    with pytest.raises(ValueError, match="ranks' inputs"):
        bare.calibrate(x + dist.get_rank(), y)
    with pytest.raises(ValueError, match=r"coverage must be|another rank"):
        bare.calibrate(x, y, coverage=2.0 * dist.get_rank())


def under_fsdp(mesh):
    head, x, y = problem(cost=torch.tensor(0.999))
    policy, alone = MixedPrecisionPolicy(param_dtype=torch.bfloat16), copy.deepcopy(head).bfloat16()
    alone.calibrate(x := x.bfloat16(), y, coverage=0.5)
    own = fully_shard(copy.deepcopy(head), mesh=mesh, mp_policy=policy)
    register_fsdp_forward_method(own, "calibrate")
    own.calibrate(x, y, coverage=0.5)

    root = fully_shard(nn.Sequential(head), mesh=mesh, mp_policy=policy)
    with pytest.raises(RuntimeError, match=r"first call unshard\(\)"):
        head.calibrate(x, y)
    root.unshard()
    head.calibrate(x, y, coverage=0.5)
    root.reshard()
    with torch.no_grad():
        torch.testing.assert_close((root(x), own(x)), (alone(x), alone(x)))
    assert head.cost == own.cost == torch.tensor(0.999)


def on_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for check in (sharded_classes, under_fsdp):
        torch.manual_seed(0)
        check(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_calibrate_as_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store",), nprocs=2)
