"""Runs SAC on the MuJoCo tasks, and records each run's return against steps and seconds.

    python -m experiments.sac [NAME ...] [KEY=VALUE ...]
    python -m experiments.sac table

Each name is a task or a seed, and restricts the runs to those that have it. The overrides apply to
every run and identify its variant, as in `device=cuda` or `algo=erl`. Runs that `sac.csv` holds are
skipped. `table` prints the recorded results and trains nothing.
"""

import hashlib
import itertools
import sys
import time

import numpy as np

import hybrid_search
from experiments import suite
from experiments.records import ResultTable, Row
from hybrid_search.analysis.tables import to_markdown
from hybrid_search.errors import DivergenceError

RESULTS = ResultTable("sac.csv")
TUNING_TASKS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5"]
HELD_OUT_TASKS = ["Humanoid-v5", "Pusher-v5"]
TASKS = TUNING_TASKS + HELD_OUT_TASKS
FIRST_TUNING_SEED = 100
MAX_ENV_STEPS = 200_000
CURVE_STEPS = (25_000, 50_000, 100_000, 150_000)
CURVE_EPISODE_COUNT = 3


def train_seed(overrides: str, task: str, seed: str) -> list[Row]:
    """Train one run on one core, and return its row. A diverged run gets a random return."""
    arguments = [f"env.id={task}", f"seed={seed}", f"stop.max_env_steps={MAX_ENV_STEPS}"]
    arguments += ["workers=1", f"eval.every_steps={CURVE_STEPS[0]}"]
    arguments += [f"eval.episodes={CURVE_EPISODE_COUNT}"]
    arguments += [f"eval.final_episodes={suite.EPISODE_COUNT}"]
    variant_name = hashlib.sha256(overrides.encode()).hexdigest()[:8]
    start_time = time.process_time()
    try:
        result = hybrid_search.train(
            overrides=["algo=sac", *arguments, *overrides.split()],
            run_dir=f"results/sac/{task}/{variant_name}/seed-{seed}",
            quiet=True,
        )
        summary, metrics = result.summary, result.metrics
    except DivergenceError:
        summary, metrics = {"final_return": suite.compute_random_return(task)}, []
    row: Row = {"overrides": overrides, "task": task, "seed": seed}
    for key in ("env_steps", "final_return", "train_seconds"):
        row[key] = round(summary[key], 1) if key in summary else ""
    row["cpu_seconds"] = round(time.process_time() - start_time, 1)
    evaluations = [metric_row for metric_row in metrics if "eval_return" in metric_row]
    for steps in CURVE_STEPS:
        later_returns = [
            round(evaluation["eval_return"], 1)
            for evaluation in evaluations
            if evaluation["env_steps"] >= steps
        ]
        row[f"return_at_{steps}"] = later_returns[0] if later_returns else ""
    return [row]


def format_column(rows: list[dict[str, str]], column: str) -> str:
    """Return the mean of a column, rounded to a whole number, or nothing if it has no values."""
    values = [float(row[column]) for row in rows if row[column]]
    return f"{np.mean(values):,.0f}" if values else ""


def format_table(*, is_tuning: bool) -> str:
    """Return the results on the tuning seeds or on the others, beside PPO's after 1M steps."""
    rows = [
        row for row in RESULTS.find_rows() if (int(row["seed"]) >= FIRST_TUNING_SEED) == is_tuning
    ]
    table = []
    for task, overrides in itertools.product(TASKS, sorted({row["overrides"] for row in rows})):
        runs = [row for row in rows if (row["task"], row["overrides"]) == (task, overrides)]
        if not runs:
            continue
        final_returns = np.array([float(run["final_return"]) for run in runs])
        table.append(
            {"Task": task, "Overrides": overrides}
            | {f"{steps:,}": format_column(runs, f"return_at_{steps}") for steps in CURVE_STEPS}
            | {
                "Final": suite.format_mean(final_returns),
                "CPU seconds": format_column(runs, "cpu_seconds"),
                "PPO after 1M": suite.format_mean(suite.read_returns("ppo", task)),
            }
        )
    return to_markdown(table) if table else ""


def main(arguments: list[str]) -> None:
    overrides = " ".join(argument for argument in arguments if "=" in argument)
    names = [argument for argument in arguments if "=" not in argument]
    for name in names:
        if name not in TASKS and not name.isdigit():
            sys.exit(f"{name} is neither a seed nor one of {', '.join(TASKS)}.")
    seeds = [name for name in names if name.isdigit()] or suite.DEFAULT_SEEDS
    tasks = [name for name in names if name in TASKS] or TASKS
    keys = [
        {"overrides": overrides, "task": task, "seed": seed}
        for seed, task in itertools.product(seeds, tasks)
    ]
    RESULTS.run_missing(train_seed, keys)


if __name__ == "__main__":
    if sys.argv[1:] == ["table"]:
        print(format_table(is_tuning=True), format_table(is_tuning=False), sep="\n")
    else:
        main(sys.argv[1:])
