"""What each rank runs for test_distributed.py. Every check compares with one process."""

import copy
import datetime
import itertools
import sys

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import PHIS, assert_near
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import reject_ops
from reject_ops import (
    FromLogProb,
    RejectHead,
    linear_predict,
    linear_reject_loss,
    predict,
    reject_loss,
)
from reject_ops import torchmetrics as streaming

OPTIONS = [{"phi": phi} for phi in [*PHIS, FromLogProb(torch.square)]] + [{"label_smoothing": 0.1}]
# On 2 or 3 ranks these leave shards uneven, empty, or with the reject column alone.
WIDTHS = [2, 3, 4, 7, 150]


def spread(tensor, mesh, dim):
    return distribute_tensor(
        tensor.detach(), mesh, [Shard(dim)], src_data_rank=None
    ).requires_grad_()


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def labels(rows, classes):
    return torch.randint(classes, (rows,)).index_fill(0, torch.tensor(1), -100)


def assert_same(got, ours, want, theirs, order=1):
    assert_near(got, want)
    found = [
        torch.autograd.grad(v.sum() * 3, x, create_graph=order > 1)
        for v, x in ((got, ours), (want, theirs))
    ]
    whole = [g.full_tensor() if isinstance(g, DTensor) else g for g in found[0]]
    for pair in zip(whole, found[1], strict=True):
        assert_near(*pair)
    if order > 1:
        assert_same(whole[0].square().sum(), ours, found[1][0].square().sum(), theirs)


def logits(mesh):
    for width, options, separate in itertools.product(WIDTHS, OPTIONS, [False, True]):
        u, y, reject = random(5, width), labels(5, width - 1), [random(5)] * separate
        options = options | {"reject_logit": reject[0] if separate else None, "cost": torch.rand(5)}
        sharded = spread(u, mesh, 1)
        got = reject_loss(sharded, y, backend="fused", **options)
        assert_same(got, [sharded, *reject], oracle.loss(u, y, **options), [u, *reject])
    sharded = spread(u, mesh, 1)
    got = reject_ops.defer_loss(sharded, y % 2, torch.zeros(5, 140, dtype=torch.long))
    assert_same(
        got, [sharded], reject_ops.defer_loss(u, y % 2, torch.zeros(5, 140, dtype=torch.long)), [u]
    )


def linear(mesh):
    for width, options in itertools.product(WIDTHS, OPTIONS):
        x, w, b, y = random(5, 3), random(width, 3), random(width), labels(5, width - 1)
        options = options | {"softcap": 4.0, "reduction": "none" if width % 2 else "mean"}
        ws, bs = spread(w, mesh, 0), b if width == 7 else spread(b, mesh, 0)
        got = linear_reject_loss(x, ws, y, 0.2, linear_bias=bs, backend="fused", **options)
        want = oracle.linear_loss(x, w, y, 0.2, linear_bias=b, **options)
        assert_same(got, [x, ws, bs], want, [x, w, b])


def any_loss(mesh):
    def losses(x, w, y, right, target):
        row = reject_ops.linear_row_statistics(x, w, y, tail=3, softcap=4.0)
        deferring = reject_ops.linear_defer_loss(x, w, y, right, phi="squared", consult_cost=0.1)
        mixed = linear_reject_loss(x, w, target, 0.2, phi="gce", softcap=4.0)
        return row.log_probs().square().mean() + deferring + mixed

    for width in (4, 7, 150):
        x, w, y = random(5, 3), random(width, 3), labels(5, width - 3)
        few = torch.stack([labels(5, width - 1) for _ in range(3)], 1)
        rest = y, torch.rand(5, 3), reject_ops.WeightedLabels(few, torch.rand(5, 3))
        ws = spread(w, mesh, 0)
        assert_same(losses(x, ws, *rest), [x, ws], losses(x, w, *rest), [x, w])
        u = random(5, width)
        us = spread(u, mesh, 1)
        assert_same(reject_loss(us, rest[2], 0.2), [us], reject_loss(u, rest[2], 0.2), [u])
    few[0, 2] = width * mesh.get_local_rank()
    with pytest.raises((ValueError, IndexError), match=r"labels differ|target"):
        reject_loss(us, rest[2], 0.2)


def learnt_scale(mesh):
    x, w, b, scale, y = random(5, 3), random(7, 3), random(7), random(), labels(5, 6)
    ws, bs = spread(w, mesh, 0), spread(b, mesh, 0)
    got = linear_reject_loss(x, ws, y, 0.2, linear_bias=bs, logit_scale=scale)
    want = oracle.linear_loss(x, w, y, 0.2, linear_bias=b, logit_scale=scale)
    assert_same(got, [scale, bs], want, [scale, b])


def second_order(mesh):
    x, w, y, cost = (
        random(5, 3),
        random(7, 3),
        labels(5, 6),
        torch.rand(5).double().requires_grad_(),
    )
    ws = spread(w, mesh, 0)
    got, want = linear_reject_loss(x, ws, y, cost), oracle.linear_loss(x, w, y, cost)
    assert_same(got, [x, cost], want, [x, cost], order=2)


def decisions(mesh):
    for width in WIDTHS:
        x, w = random(20, 3).round(), random(width, 3).round()  # with ties
        torch.testing.assert_close(predict(spread(x @ w.t(), mesh, 1)), predict(x @ w.t()))
        torch.testing.assert_close(linear_predict(x, spread(w, mesh, 0)), predict(x @ w.t()))


def collectives(mesh):
    x, y = random(5, 3), labels(5, 9)
    u, w = spread(random(5, 10), mesh, 1), spread(random(10, 3), mesh, 0)
    for loss, in_backward in (
        (lambda: reject_loss(u, y, 0.2), 0),
        (lambda: linear_reject_loss(x, w, y, 0.2), 1),
    ):
        with CommDebugMode() as forward:
            value = loss()
        with CommDebugMode() as backward:
            torch.autograd.grad(value, (u, x, w), allow_unused=True)
        counts = forward.get_total_counts(), backward.get_total_counts()
        assert counts == (2, in_backward), (forward.get_comm_counts(), backward.get_comm_counts())


def sharded_layer(mesh, hooked=False):
    layer = nn.Linear(3, 7, dtype=torch.float64)
    if hooked:
        return parallelize_module(layer, mesh, ColwiseParallel(use_local_output=False))
    layer.weight = nn.Parameter(spread(layer.weight, mesh, 0))
    return layer


def own_batches(mesh):
    """Where the ranks' rows differ, every rank raises, and the group works on afterwards."""
    x, y, rank = random(5, 3), labels(5, 7), dist.get_rank()
    one_row = x.detach().clone()
    one_row[3, 1] += rank == 1
    for hooked in (False, True):
        head = RejectHead.from_linear(sharded_layer(mesh, hooked), 0.2)
        for arguments in ([one_row], [one_row, y], [x[rank:]], [x[rank:], y[rank:]]):
            with pytest.raises(ValueError, match="same rows on every rank"):
                head(*arguments)
        assert_near(head(x * (1 + rank * 1e-9), y), head(x, y), 1e-8)  # as rounding would

    body = fully_shard(Tied().double(), mesh=mesh)
    outside = RejectHead.from_linear(body.head.linear, 0.3)
    with pytest.raises(ValueError, match="inside the module that FSDP wraps"):
        outside(random(4, 6) + rank)


def errors(mesh):
    u, y = spread(random(4, 6), mesh, 1), labels(4, 5)
    for culprits in ([0], range(mesh.size())):
        guilty = dist.get_rank() in culprits
        with pytest.raises(IndexError, match="reject logit"):
            reject_loss(u, y * 0 + 5 if guilty else y, 0.2)
        with pytest.raises(IndexError, match="got -1"):
            linear_reject_loss(
                random(4, 3), spread(random(6, 3), mesh, 0), y * 0 - 1 if guilty else y, 0.2
            )
        with pytest.raises(ValueError, match="cost must be"):
            reject_loss(u, y, torch.full((4,), 2.0 * guilty))
        x, w = random(4, 3), spread(random(6, 3), mesh, 0)
        head = RejectHead.from_linear(sharded_layer(mesh), 0.2)
        for call in (
            lambda cost: reject_loss(u, y, cost),
            lambda cost: linear_reject_loss(x, w, y, cost),  # noqa: B023
            lambda cost: head(x, y, cost),  # noqa: B023
            lambda cost: head(x, cost=cost),  # noqa: B023
        ):
            with pytest.raises(ValueError, match="cost must be" if guilty else "another rank"):
                call(2.0 * guilty)
    with pytest.raises(ValueError, match="ranks' costs"):
        reject_loss(u, y, dist.get_rank() / 10)
    with pytest.raises(ValueError, match="ranks' targets"):
        reject_loss(u, y * 0 + dist.get_rank(), 0.2)
    with pytest.raises(TypeError, match="DTensor is not possible"):
        reject_loss(u, torch.full((4, 5), 0.2), 0.2)
    for placement in (Shard(0), Replicate()):
        with pytest.raises(ValueError, match=r"must be Shard\(1\)"):
            reject_loss(u.redistribute(placements=[placement]), y, 0.2)


def compiled(mesh):
    x, w, y = random(5, 3), random(7, 3), labels(5, 6)
    u = (x @ w.t()).detach().requires_grad_()
    us, ws = spread(u, mesh, 1), spread(w, mesh, 0)
    options = {"fullgraph": True, "backend": "aot_eager"}
    assert_same(
        torch.compile(reject_loss, **options)(us, y, 0.2), [us], oracle.loss(u, y, 0.2), [u]
    )
    got = torch.compile(linear_reject_loss, **options)(x, ws, y, 0.2)
    assert_same(got, [x, ws], oracle.linear_loss(x, w, y, 0.2), [x, w])


def two_dimensional_mesh(mesh):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "classes"))
    u, x, w, y = random(5, 7), random(2, 5, 3), random(7, 3), labels(5, 6)
    us = distribute_tensor(u.detach(), grid, [Replicate(), Shard(1)]).requires_grad_()
    ws = distribute_tensor(w.detach(), grid, [Replicate(), Shard(0)]).requires_grad_()
    assert_same(reject_loss(us, y, 0.2), [us], oracle.loss(u, y, 0.2), [u])
    got, want = linear_reject_loss(x[0], ws, y, 0.2), oracle.linear_loss(x[0], w, y, 0.2)
    assert_same(got, [x, ws], want, [x, w])

    replica = grid.get_local_rank("data")
    for call in (
        lambda: linear_reject_loss(x[replica], ws, y, 0.2),
        lambda: linear_predict(x[replica], ws),
        lambda: linear_predict(x[0, replica:], ws),
        lambda: reject_loss(us, y * 0 + replica, 0.2),
    ):
        with pytest.raises(ValueError, match="same rows on every rank"):
            call()


def tensor_parallel_under_fsdp(mesh):
    """Each pair of ranks has its own batch, and shares the classes."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "classes"))
    alone, x, y = RejectHead(3, 8, 0.3).double(), random(2, 5, 3), torch.randint(8, (2, 5))
    head, replica = copy.deepcopy(alone), grid.get_local_rank("data")
    head.linear.weight = nn.Parameter(spread(head.linear.weight, grid["classes"], 0))
    fully_shard(head, mesh=grid["data"])
    head(x[replica], y[replica]).backward()
    alone(x, y).backward()
    assert_near(head.linear.weight.grad.full_tensor(), alone.linear.weight.grad)
    assert_near(head.linear.bias.grad.full_tensor(), alone.linear.bias.grad)
    torch.testing.assert_close(head(x[replica]), alone(x[replica]))


def tensor_parallel_head(mesh):
    options = {"phi": "gce", "logit_scale": nn.Parameter(torch.tensor(1.5).double())}
    head, x, y = RejectHead(3, 7, 0.4, dtype=torch.float64, **options), random(5, 3), labels(5, 7)
    hooked, bare = copy.deepcopy(head), copy.deepcopy(head)
    parallelize_module(hooked.linear, mesh, ColwiseParallel(use_local_output=False))
    bare.linear.weight = nn.Parameter(spread(head.linear.weight, mesh, 0))
    for twin in (hooked, bare):
        ours, theirs = ([x, h.linear.weight, h.logit_scale] for h in (twin, head))
        assert_same(twin(x, y), ours, head(x, y), theirs)
        torch.testing.assert_close(twin(x), head(x))
        torch.testing.assert_close(twin.confidence(x), head.confidence(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(11, 6), nn.Linear(6, 6)
        output = nn.Linear(6, 11, bias=False)
        output.weight = self.embedding.weight
        self.head = RejectHead.from_linear(output, 0.3, phi="gce")

    def forward(self, tokens, target=None):
        return self.head(self.body(self.embedding(tokens)).tanh(), target)


def data_parallel(mesh):
    def fsdp(model):
        fully_shard(model.body, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    tokens, target = torch.randint(11, (2, mesh.size(), 4))
    for wrap in (nn.parallel.DistributedDataParallel, fsdp):
        alone = Tied().double()
        wrapped = wrap(copy.deepcopy(alone))
        for model, rows in ((alone, slice(None)), (wrapped, dist.get_rank())):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            for _ in range(3):
                optimizer.zero_grad()
                model(tokens[rows], target[rows]).backward()
                optimizer.step()
        for ours, theirs in zip(wrapped.parameters(), alone.parameters(), strict=True):
            assert_near(ours.full_tensor() if isinstance(ours, DTensor) else ours, theirs)
        with torch.no_grad():
            own = tokens[dist.get_rank()]
            torch.testing.assert_close(wrapped(own), alone(own))
    wrapped.reshard()
    with pytest.raises(RuntimeError, match="register_fsdp_forward_method"):
        wrapped.head.confidence(random(2, 6))


def metrics(mesh):
    u, y = torch.randn(50, 4), torch.randint(3, (50,))
    for metric, want in [
        (streaming.ZeroOneCRisk(0.2), reject_ops.zero_one_c_risk(predict(u), y, 0.2)),
        (streaming.AURC(), reject_ops.risk_coverage(predict(u), y).aurc()),
    ]:
        own = slice(dist.get_rank(), None, mesh.size())
        metric.update(predict(u[own]), y[own])
        assert_near(metric.compute().float(), want)


CHECKS = [
    logits,
    linear,
    any_loss,
    learnt_scale,
    second_order,
    decisions,
    collectives,
    errors,
    compiled,
    own_batches,
    tensor_parallel_head,
    data_parallel,
    metrics,
]
ON_FOUR_RANKS = [two_dimensional_mesh, tensor_parallel_under_fsdp]

if __name__ == "__main__":
    store, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), ranks, rank)
    whole_mesh = init_device_mesh("cpu", (ranks,))
    for check in ON_FOUR_RANKS if ranks == 4 else CHECKS:
        torch.manual_seed(0)
        check(whole_mesh)
        print("passed", check.__name__, flush=True)
    dist.barrier()
    print("finished")
    dist.destroy_process_group()
