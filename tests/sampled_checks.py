"""What each rank runs for test_sampled_shards.py."""

import datetime
import itertools
import sys

import oracle
import torch
import torch.distributed as dist
from distributed_checks import assert_same, labels, random, spread
from oracle import assert_near
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from reject_ops import linear_reject_loss
from reject_ops._core.objective import CHOW, LossOptions
from reject_ops._ops import deciding, losses, sources

OPTIONS = [{}, {"phi": "squared"}, {"label_smoothing": 0.2}, {"label_smoothing": 0.2, "softcap": 3}]


def unbiased(mesh):
    """The error of a mean over many rows is that of their noise, which one row shows."""
    for width, options in zip([41, 42, 41, 42], OPTIONS, strict=True):
        x, w, b, y = random(1, 3), random(width, 3), random(width), torch.tensor([30])
        exact = oracle.linear_loss(x, w, y, 0.2, linear_bias=b, **options)
        want, errors = torch.autograd.grad(exact, (x, w, b)), []
        for rows in (1, 2500):
            ws, bs = spread(w, mesh, 0), spread(b, mesh, 0)
            loss = linear_reject_loss(
                x.expand(rows, 3),
                ws,
                y.expand(rows),
                0.2,
                linear_bias=bs,
                gradient_samples=4,
                **options,
            )
            assert_near(loss, exact)
            d_x, d_w, d_b = torch.autograd.grad(loss, (x, ws, bs))
            pairs = zip((d_x, d_w.full_tensor(), d_b.full_tensor()), want, strict=True)
            errors.append(torch.cat([(a - b).flatten() for a, b in pairs]).norm())
        assert 0 < errors[1] < errors[0] * 4 / 50, errors


def small_shards_are_exact(mesh):
    for width in (2, 8):
        x, w, y = random(5, 3), random(width, 3), labels(5, width - 1)
        ws = spread(w, mesh, 0)
        got = linear_reject_loss(x, ws, y, 0.2, gradient_samples=4)
        assert_same(got, [x, ws], oracle.linear_loss(x, w, y, 0.2), [x, w])


def replicas_agree_whatever_their_seeds(mesh):
    grid = init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("data", "classes"))
    x, y = random(5, 3), labels(5, 40)
    w = distribute_tensor(random(41, 3).detach(), grid, [Replicate(), Shard(0)]).requires_grad_()
    torch.manual_seed(dist.get_rank())
    linear_reject_loss(x, w, y, 0.2, gradient_samples=4).backward()
    first = (own := w.grad.to_local()).clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)


def decisions_of_a_step(mesh):
    for width, samples in itertools.product([1, 41], [None, 4]):
        x, w, y, reject = random(5, 3), random(width, 3), labels(5, width), random(5)
        with torch.no_grad():
            x[1] = dist.get_rank()  # an ignored row may differ
        found = []
        for weight in (spread(w, mesh, 0), w):
            source = sources.from_layer(x, weight, None, 1.0, None, None, gradient_samples=samples)
            step = losses.check_loss(source, y, 0.2, reject, CHOW, LossOptions())
            decision = deciding.loss_and_decision(
                step, deciding.check_prediction(source, reject, True)
            )
            found.append(
                (decision, deciding.loss_and_summary(step, deciding.check_summary(source)))
            )
        torch.testing.assert_close(*found, equal_nan=True)


CHECKS = [
    unbiased,
    small_shards_are_exact,
    replicas_agree_whatever_their_seeds,
    decisions_of_a_step,
]

if __name__ == "__main__":
    store, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), ranks, rank)
    whole_mesh = init_device_mesh("cpu", (ranks,))
    for check in CHECKS:
        torch.manual_seed(0)
        check(whole_mesh)
    print("passed all", flush=True)
    dist.barrier()
    dist.destroy_process_group()
