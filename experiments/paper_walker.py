"""Runs the paper's hybrids on BipedalWalker, and prints their table.

    python -m experiments.paper_walker MILLION_STEPS ALGORITHM ...

Runs that `paper_walker.csv` holds are skipped, and an interrupted run is resumed.
"""

import sys

import numpy as np

import hybrid_search
from experiments.records import ResultTable, Row
from hybrid_search.analysis.statistics.intervals import (
    compute_difference_interval,
    compute_mean_interval,
)
from hybrid_search.analysis.tables import to_markdown

RESULTS = ResultTable("paper_walker.csv")
SEEDS = range(3)
METRICS = ("final_return", "early_return", "best_evaluation", "volatility")


def train_seed(millions: int, algorithm: str, seed: int) -> list[Row]:
    """Train one run for `millions` million steps, and return its row."""
    overrides = ["preset=paper", "env.backend=envpool", "workers=1"]
    overrides += [f"seed={seed}", f"stop.max_env_steps={millions}e6"]
    run_dir = f"results/paper/hybrids_{millions}M/{algorithm}/seed-{seed}"
    hybrid_search.train(algorithm, "bipedal_walker", overrides, run_dir, quiet=True)
    result = hybrid_search.load_results(run_dir).iloc[0]
    values = {name: f"{round(result[name], 1):.10g}" for name in ("env_steps", *METRICS)}
    return [{"millions": millions, "algorithm": algorithm, "seed": seed} | values]


def read_values(millions: int, algorithm: str, metric: str) -> np.ndarray:
    """Return a metric's recorded value for each seed."""
    rows = RESULTS.find_rows(millions=millions, algorithm=algorithm)
    return np.array([float(row[metric]) for row in rows])


def format_table(millions: int, algorithms: list[str]) -> str:
    """Return each algorithm's means, and their differences from those of the first algorithm."""
    baseline = algorithms[0]
    mean_rows = []
    difference_rows = []
    for algorithm in algorithms:
        mean_row = {"Algorithm": algorithm}
        difference_row = {"Algorithm": f"{algorithm} minus {baseline}"}
        for metric in METRICS:
            values = read_values(millions, algorithm, metric)
            difference = compute_difference_interval(
                values, read_values(millions, baseline, metric)
            )
            mean_row[metric] = compute_mean_interval(values).format_fixed(0)
            difference_row[metric] = difference.format_fixed(0)
        mean_rows.append(mean_row)
        if algorithm != baseline:
            difference_rows.append(difference_row)
    return to_markdown(mean_rows + difference_rows)


def main(millions: int, algorithms: list[str]) -> None:
    keys = [
        {"algorithm": algorithm, "seed": seed, "millions": millions}
        for seed in SEEDS
        for algorithm in algorithms
    ]
    RESULTS.run_missing(train_seed, keys)
    print(format_table(millions, algorithms))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
