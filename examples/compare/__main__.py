"""Compares every Φ with the baselines, on Fashion-MNIST and on 1000 Gaussian classes.

python examples/compare --fashion FOLDER [--download]

Each problem and seed is saved as it ends, and a later run with the same --out skips it.
"""

import argparse
import functools
import itertools
import multiprocessing
from pathlib import Path

import torch
from jobs import run
from problems import GAUSSIAN_SIZES, PROBLEMS
from results import plot_excess_risk, print_tables
from tasks import FASHION_FILES, download_fashion
from tqdm import tqdm


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--fashion", type=Path, required=True, help="folder of the four .gz files")
    parser.add_argument("--download", action="store_true", help="fetch them into that folder")
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build/compare"))
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error(f"a spread needs at least 2 seeds, got {args.seeds}")
    if args.download:
        download_fashion(args.fashion)
    if missing := [name for name in FASHION_FILES if not (args.fashion / name).exists()]:
        parser.error(f"{args.fashion} lacks {missing}; add --download to fetch them")
    args.out.mkdir(parents=True, exist_ok=True)

    jobs = list(itertools.product(range(args.seeds), args.problems))
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as pool:
        done = pool.imap(functools.partial(run, args.fashion, args.out), jobs)
        rows = list(itertools.chain(*tqdm(done, "problems and seeds", len(jobs))))

    print_tables(rows)
    if all(f"gaussians-{size}" in args.problems for size in GAUSSIAN_SIZES):
        plot_excess_risk(rows, args.out / "excess_risk.png")
    print(f"\nThe results, with each chosen learning rate and ramp, are in {args.out}")


if __name__ == "__main__":
    main()
