"""One problem at one seed, as a unit of work for a process."""

import json
from pathlib import Path

import torch
from methods import scores
from problems import PROBLEMS

from reject_ops import chow


def run(fashion: Path, out: Path, job: tuple[int, str]) -> list[dict]:
    seed, name = job
    if not (path := out / f"{name}-{seed}.json").exists():
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # Adam's moments for dead units decay into them
        torch.manual_seed(seed)
        problem = PROBLEMS[name](fashion, seed)
        rows = [score._asdict() for score in scores(problem, seed)]
        if (posterior := problem.task.posterior) is not None:
            risk = problem.task.test_risk(chow(posterior, problem.costs.test), problem.costs.test)
            rows.append({"method": "Bayes", "test": risk})
        path.write_text(json.dumps(rows))
    return [{"problem": name, "seed": seed, **row} for row in json.loads(path.read_text())]
