"""Trains an output layer whose 20,000 classes are spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/sharded_classes.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

from reject_ops import linear_predict, linear_reject_loss, report

CLASSES, FEATURES, COST = 20_000, 64, 0.3

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

# Ranks share the rows and split the classes, so every rank must draw the same batches.
torch.manual_seed(0)
means = torch.randn(CLASSES, FEATURES, device=device)


def batch(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    target = torch.randint(CLASSES, (rows,), device=device)
    return means[target] + torch.randn(rows, FEATURES, device=device), target


def layer(rows: int) -> dict:
    """An anchored reject logit with no learnt term, which is Chow's rule."""
    return {"reject_logit": torch.full((rows,), 1 - COST, device=device).log(), "anchored": True}


weight = zeros(CLASSES, FEATURES, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
optimizer = torch.optim.Adam([weight], lr=0.05)
for step in range(200):
    hidden, target = batch(2048)
    loss = linear_reject_loss(hidden, weight, target, COST, reduction="sum", **layer(2048))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item() / 2048:.3f}", flush=True)

hidden, target = batch(4096)
decision = linear_predict(hidden, weight, **layer(4096))
if dist.get_rank() == 0:
    print(report(decision, target, COST))
dist.destroy_process_group()
