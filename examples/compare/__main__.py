"""Compares every Φ with the baselines, on Fashion-MNIST and on 1000 Gaussian classes.

python examples/compare --fashion FOLDER [--download]
"""

import argparse
import collections
import csv
import itertools
import multiprocessing
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from jobs import Job, run
from methods import LOSSES, ONE_VS_ALL, RECIPE
from tasks import FASHION_FILES, download_fashion
from tqdm import tqdm

FASHION_COSTS = [0.05, 0.1, 0.2, 0.3]
GAUSSIAN_COST, GAUSSIAN_SIZES = 0.2, [10_000, 30_000, 100_000, 1_000_000]
PLOTTED = ["Chow", "Chow, calibrated", RECIPE, *LOSSES, ONE_VS_ALL]


def grouped(
    rows: list[dict[str, Any]], column: str, value: str
) -> dict[str, dict[Any, list[float]]]:
    groups: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        groups[row["method"]][row[column]].append(100 * row[value])
    return groups


def print_table(title: str, rows: list[dict[str, Any]], column: str) -> None:
    """Test risk in %, mean ± deviation over seeds, ranked by the validation risk."""
    tests = grouped(rows, column, "test")
    validation = {
        method: statistics.mean(itertools.chain(*cells.values()))
        for method, cells in grouped(rows, column, "validation").items()
    }
    keys = sorted({row[column] for row in rows})
    print(
        f"\n{title}\n\n| method | validation | " + " | ".join(f"{column} {k}" for k in keys) + " |"
    )
    print("|---" * (len(keys) + 2) + "|")
    for method in sorted(validation, key=validation.__getitem__):
        cells = [tests[method][key] for key in keys]
        risks = " | ".join(f"{statistics.mean(c):.2f} ± {statistics.pstdev(c):.2f}" for c in cells)
        print(f"| {method} | {validation[method]:.2f} | {risks} |")


def plot_excess_risk(rows: list[dict[str, Any]], path: Path) -> None:
    risks = grouped(rows, "size", "test")
    bayes = statistics.mean(risks["Bayes"][GAUSSIAN_SIZES[0]])
    figure, ax = plt.subplots(figsize=(9, 4.5), layout="constrained")
    for index, method in enumerate(PLOTTED):
        excess = [statistics.mean(risks[method][size]) - bayes for size in GAUSSIAN_SIZES]
        ax.loglog(GAUSSIAN_SIZES, excess, "o-" if index < 3 else ".--", label=method)
    ax.set(xlabel="training examples", ylabel="zero-one-c risk above Bayes, in points")
    ax.set_title(f"1000 Gaussian classes, c = {GAUSSIAN_COST}, Bayes risk {bayes:.1f}%")
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--fashion", type=Path, required=True, help="folder of the four .gz files")
    parser.add_argument("--download", action="store_true", help="fetch them into that folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=40, help="on Fashion-MNIST")
    parser.add_argument("--steps", type=int, default=2000, help="on the Gaussians")
    parser.add_argument("--out", type=Path, default=Path("build/compare"))
    args = parser.parse_args()
    if args.download:
        download_fashion(args.fashion)
    if missing := [name for name in FASHION_FILES if not (args.fashion / name).exists()]:
        parser.error(f"{args.fashion} lacks {missing}; add --download to fetch them")
    args.out.mkdir(parents=True, exist_ok=True)

    jobs = []
    for seed, size in itertools.product(range(args.seeds), [None, *GAUSSIAN_SIZES]):
        costs, length = ([GAUSSIAN_COST], args.steps) if size else (FASHION_COSTS, args.epochs)
        runs = [(None, costs)] + [(m, [c]) for m in [*LOSSES, ONE_VS_ALL] for c in costs]
        jobs += [Job(args.fashion, size, length, seed, *choice) for choice in runs]
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as pool:
        rows = list(itertools.chain(*tqdm(pool.imap(run, jobs), "models", len(jobs))))

    with (args.out / "risks.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    gaussian = [row for row in rows if row["size"]]
    print_table("Fashion-MNIST", [row for row in rows if not row["size"]], "cost")
    print_table(f"1000 Gaussian classes at cost {GAUSSIAN_COST}", gaussian, "size")
    plot_excess_risk(gaussian, args.out / "excess_risk.png")
    print(f"\nWrote risks.csv and excess_risk.png to {args.out}")


if __name__ == "__main__":
    main()
