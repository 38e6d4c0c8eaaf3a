"""One model's training and scoring, as a unit of work for a process."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from methods import Score, after_cross_entropy, end_to_end
from tasks import fashion, gaussians

from reject_ops import chow


class Job(NamedTuple):
    folder: Path
    size: int | None  # of the Gaussian training set; None for Fashion-MNIST
    length: int  # epochs of Fashion-MNIST, or steps
    seed: int
    method: str | None  # None for the CE model and the rules fitted to it
    costs: list[float]


def run(job: Job) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into them
    task = (
        gaussians(job.size, job.seed, job.length) if job.size else fashion(job.folder, job.length)
    )
    torch.manual_seed(job.seed)
    if job.method:
        scores = end_to_end(task, job.method, *job.costs)
    else:
        scores = after_cross_entropy(task, job.costs)
        for cost in job.costs if task.posterior is not None else []:
            risk = task.test_risk(chow(task.posterior, cost), cost)
            scores.append(Score("Bayes", cost, risk, risk))
    return [{"size": job.size, "seed": job.seed, **score._asdict()} for score in scores]
