"""Check that a change to rounding or to random streams does not change how well PPO learns.

    python -m experiments.learning_check record before runs.csv   # before the change
    python -m experiments.learning_check record after runs.csv    # after it
    python -m experiments.learning_check compare before after runs.csv

Each run adds one row to the CSV file, and runs that the file already has are skipped.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import hybrid_search

SEED_COUNT = 10
TASKS = {
    "CartPole": ["env=cartpole_v1", "stop.max_env_steps=30e3"],
    "Acrobot": ["env=acrobot", "stop.max_env_steps=40e3"],
    "Pendulum": ["env=pendulum", "stop.max_env_steps=100e3"],
    "LunarLander": ["env=lunar_lander", "stop.max_env_steps=100e3"],
}
CURVE_FRACTIONS = (0.25, 0.5, 0.75)
RETURN_COLUMNS = [*(f"return_at_{fraction}" for fraction in CURVE_FRACTIONS), "final_return"]


def train_seed(task: str, seed: int) -> list[float]:
    """Train PPO once, and return the values of `RETURN_COLUMNS`."""
    overrides = [*TASKS[task], f"seed={seed}", "workers=1", "eval.final_episodes=20"]
    with tempfile.TemporaryDirectory() as run_dir:
        result = hybrid_search.train("ppo", overrides=overrides, run_dir=run_dir, quiet=True)
    evaluations = pd.DataFrame(result.metrics).dropna(subset="eval_return")
    env_steps = np.array(CURVE_FRACTIONS) * result.summary["env_steps"]
    curve = np.interp(env_steps, evaluations["env_steps"], evaluations["eval_return"])
    return np.round([*curve, result.summary["final_return"]], 1).tolist()


def record_runs(label: str, path: Path) -> None:
    """Train every task and seed that the file lacks for `label`, and append the results."""
    if not path.exists():
        path.write_text(",".join(["label", "task", "seed", *RETURN_COLUMNS]) + "\n")
    recorded_runs = set(pd.read_csv(path).set_index(["label", "task", "seed"]).index)
    for task in TASKS:
        for seed in range(SEED_COUNT):
            if (label, task, seed) in recorded_runs:
                continue
            returns = train_seed(task, seed)
            with path.open("a") as file:
                csv.writer(file, lineterminator="\n").writerow([label, task, seed, *returns])


def print_comparison(baseline_label: str, label: str, path: Path) -> None:
    """Print both mean curves, and the 95% interval of their difference, paired by seed."""
    runs = pd.read_csv(path).set_index(["label", "task", "seed"]).sort_index()
    for task in TASKS:
        for column in RETURN_COLUMNS:
            baseline_returns = runs.loc[baseline_label, task][column]
            returns = runs.loc[label, task][column]
            differences = returns - baseline_returns
            half_width = stats.t.ppf(0.975, len(differences) - 1) * differences.sem()
            print(
                f"{task} {column}: {baseline_returns.mean():.1f} -> {returns.mean():.1f}, "
                f"difference {differences.mean():.1f} ± {half_width:.1f}"
            )


def main() -> None:
    """Run the command that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    record_parser = commands.add_parser("record")
    compare_parser = commands.add_parser("compare")
    compare_parser.add_argument("baseline_label")
    for command_parser in (record_parser, compare_parser):
        command_parser.add_argument("label")
        command_parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "record":
        record_runs(arguments.label, arguments.path)
    else:
        print_comparison(arguments.baseline_label, arguments.label, arguments.path)


if __name__ == "__main__":
    main()
