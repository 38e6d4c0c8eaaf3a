"""How often an error target breaks on new data, and what it costs in coverage.

    python benchmarks/promise.py rows|classes|groups [--save]

A row of rank s, uniform in [0, 1], is wrong with a known chance, so the true error of a threshold
is an integral. `rows` sets MAPIE beside the others if it is installed.
"""

import argparse
import importlib.util
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import RESULTS, Report
from scipy import special
from tqdm import trange

from reject_ops import Decision, Rejector, fit_offset

LIMIT, MISS = 0.05, 0.05
GRID = (np.arange(2000) + 0.5) / 2000


class Curve(NamedTuple):
    """The chance of an error is floor + height × s^power."""

    floor: float
    height: float
    power: float

    def __str__(self) -> str:
        return f"{self.floor} + {self.height} s^{self.power}"

    def chance(self, s: Any) -> Any:
        return self.floor + self.height * s**self.power

    def breaks(self, coverage: float) -> bool:
        error = self.floor + self.height * coverage**self.power / (self.power + 1)
        return coverage > 0 and error > LIMIT


CURVES = [
    Curve(0.005, 0.6, 3),
    Curve(0.025, 0.5, 6),
    Curve(0.002, 0.3, 8),
    Curve(0.01, 0.3, 2),
    Curve(0.02, 0.04, 1),
    Curve(0, 0.3, 1),
    Curve(0.051, 0, 0),  # no threshold is safe, by a hair
]


def offset_fit(s: Any, wrong: Any, **options: Any) -> float:
    """Each method returns the coverage of its threshold."""
    decision = Decision(np.zeros(len(s), int), s >= 0, s)
    return max(-fit_offset(decision, wrong, accepted_error=LIMIT, **options), 0)


def logit_of(s: Any) -> Any:
    return 8 * (1 - s) + 0.1


def rejector_fit(s: Any, wrong: Any) -> float:
    rejector = Rejector(accepted_error=LIMIT).fit(logit_of(s), ~wrong)
    return 1 - float(rejector(logit_of(GRID)).rejected.double().mean())


def binary_search(s: Any, wrong: Any) -> float:
    """Geifman and El-Yaniv (2017), keeping the last threshold that passed."""
    order, steps = s.argsort(), math.ceil(math.log2(len(s)))
    errors, low, high = wrong[order].cumsum(), 0, len(s)
    for _ in range(steps):
        middle = (low + high + 1) // 2
        passed = special.bdtr(errors[middle - 1], middle, LIMIT) <= MISS / steps
        low, high = (middle, high) if passed else (low, middle)
    return s[order[low - 1]] if low else 0.0


def mapie(s: Any, wrong: Any) -> float:
    """Precision control of "the answer is right", with its default thresholds and correction."""
    from mapie.risk_control import BinaryClassificationController

    controller = BinaryClassificationController(
        lambda x: np.stack([x, 1 - x], 1), "precision", 1 - LIMIT, 1 - MISS
    )
    best = controller.calibrate(s, ~wrong).best_predict_param
    return 0.0 if best is None else 1 - best


def summary(outcomes: list[tuple[float, bool]]) -> dict[str, float]:
    coverage, broken = np.mean(outcomes, 0)
    return {"coverage": float(coverage), "broken": float(broken)}


def rows(trials: int) -> Iterator[dict[str, Any]]:
    methods: dict[str, Callable[[Any, Any], float]] = {
        "fit_offset": offset_fit,
        "Rejector": rejector_fit,
        "confidence_level=None": lambda s, wrong: offset_fit(s, wrong, confidence_level=None),
        "binary search": binary_search,
    } | ({"MAPIE": mapie} if importlib.util.find_spec("mapie") else {})
    for curve in CURVES:
        for name, method in methods.items():
            random, outcomes = np.random.default_rng(0), []
            for _ in trange(trials, leave=False, delay=2):
                s = random.random(1000)
                coverage = min(method(s, random.random(1000) < curve.chance(s)), 1)
                outcomes.append((coverage, curve.breaks(coverage)))
            yield {"curve": str(curve), "method": name, **summary(outcomes)}


def classes(trials: int) -> Iterator[dict[str, Any]]:
    """7,000 rows, whose predicted class picks one of the curves. It breaks if any class does."""

    def logits(label: Any, s: Any) -> Any:
        return np.eye(len(CURVES))[label] * logit_of(s)[:, None]

    count = len(CURVES)
    grid = logits(np.arange(count).repeat(len(GRID)), np.tile(GRID, count))
    for per_class in (True, False):
        random, outcomes = np.random.default_rng(0), []
        for _ in trange(trials, leave=False, delay=2):
            label, s = random.integers(count, size=7000), random.random(7000)
            wrong = random.random(7000) < label.choose([curve.chance(s) for curve in CURVES])
            rejector = Rejector(accepted_error=LIMIT, per_class=per_class)
            rejector.fit(logits(label, s), (label + wrong) % count)
            answered = ~rejector(grid).rejected.view(count, -1).numpy()
            excess = answered * (np.stack([curve.chance(GRID) for curve in CURVES]) - LIMIT)
            outcomes.append((answered.mean(), excess.sum(1).max() > 0))
        yield {"per_class": per_class, **summary(outcomes)}


def groups(trials: int) -> Iterator[dict[str, Any]]:
    """300 groups of 30 rows on average, whose errors depend on each other in one of three ways."""
    random = np.random.default_rng(0)
    for curve in (CURVES[0], CURVES[-1]):
        for kind in ("a factor a group", "one draw a group", "a few all wrong"):
            outcomes: dict[bool, list[tuple[float, bool]]] = {True: [], False: []}
            for _ in trange(trials, leave=False, delay=2):
                ids = np.arange(300).repeat(random.geometric(1 / 30, 300))
                s, shared = random.random(len(ids)), random.random(300)[ids]
                chance, own = curve.chance(s), random.random(len(ids))
                rare = curve.floor / 3
                wrong = {
                    "a factor a group": own < chance + (2 * shared - 1) * chance.clip(max=0.3),
                    "one draw a group": shared < chance,
                    "a few all wrong": (shared < rare) | (own < (chance - rare) / (1 - rare)),
                }[kind]
                for grouped, found in outcomes.items():
                    coverage = min(offset_fit(s, wrong, groups=ids if grouped else None), 1)
                    found.append((coverage, curve.breaks(coverage)))
            for grouped, found in outcomes.items():
                yield {"curve": str(curve), "kind": kind, "groups": grouped, **summary(found)}


def main() -> None:
    parts = {part.__name__: part for part in (rows, classes, groups)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--save", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # of targets that a trial's rows cannot support
    report = Report(RESULTS / f"promise_{args.part}.json" if args.save else None)
    for row in parts[args.part](args.trials):
        report.add(trials=args.trials, **row)


if __name__ == "__main__":
    main()
