"""Tables and a plot of the saved scores."""

import collections
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from methods import CHOW, ONE_VS_ALL, PHIS, RECIPE, THRESHOLD
from problems import COST, GAUSSIAN_SIZES

Risks = dict[str, dict[str, list[float]]]  # by method and problem: one for each seed, in %


def _risks(rows: list[dict]) -> Risks:
    risks: Risks = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        risks[row["method"]][row["problem"]].append(100 * row["test"])
    return risks


def _print_table(title: str, risks: Risks) -> None:
    problems = list(risks[RECIPE])
    print(f"\n{title}\n\n| Method | {' | '.join(problems)} |\n{'|---' * (len(problems) + 1)}|")
    for method, found in risks.items():
        cells = [
            f"{statistics.mean(found[p]):.2f} ± {statistics.stdev(found[p]):.2f}"
            if p in found
            else ""
            for p in problems
        ]
        print(f"| {method} | {' | '.join(cells)} |")


def print_tables(rows: list[dict]) -> None:
    risks = _risks(rows)
    _print_table("Test risk in %: the mean ± standard deviation over seeds", risks)
    differences = {
        method: {
            problem: [a - b for a, b in zip(values, risks[THRESHOLD][problem], strict=True)]
            for problem, values in found.items()
        }
        for method, found in risks.items()
    }
    _print_table(f"The same, less that of '{THRESHOLD}' on the same seed", differences)


def plot_excess_risk(rows: list[dict], path: Path) -> None:
    risks = _risks(rows)

    def means(method: str) -> list[float]:
        return [statistics.mean(risks[method][f"gaussians-{size}"]) for size in GAUSSIAN_SIZES]

    bayes = means("Bayes")[0]  # every size has the same test set
    figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
    for method in [CHOW, THRESHOLD, RECIPE, *(f"{phi} + offset" for phi in [*PHIS, ONE_VS_ALL])]:
        excess = [risk - bayes for risk in means(method)]
        ax.semilogx(GAUSSIAN_SIZES, excess, ".--" if "+" in method else "o-", label=method)
    ax.set(xlabel="training examples", ylabel="zero-one-c risk above Bayes, in points", ylim=0)
    ax.set_title(f"1000 Gaussian classes, c = {COST}, Bayes risk {bayes:.1f}%")
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)
