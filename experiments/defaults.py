"""Compares the defaults for small and medium budgets with PPO, in env steps and in CPU seconds.

    python -m experiments.defaults [NAME ...]
    python -m experiments.defaults table

Each name is a variant or a task, and restricts the runs to those that have it. Runs that
`defaults.csv` holds are skipped. `table` prints the recorded results and trains nothing.
"""

import functools
import itertools
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

import hybrid_search
from experiments.records import ResultTable, Row
from hybrid_search.analysis.statistics.intervals import compute_mean_interval
from hybrid_search.analysis.tables import to_markdown
from hybrid_search.storage.run_directory import RunDirectory

RESULTS = ResultTable("defaults.csv")
SEEDS = range(5)
"""The defaults were tuned on seeds from 100."""
OVERRIDES_BY_VARIANT = {
    "default": [],
    "ppo": ["algo=ppo"],
    "unscaled_ppo": ["algo=ppo", "budget_size=large"],
}
RUN_OVERRIDES = ["workers=1", "eval.every_steps=1e9", "eval.episodes=1", "eval.final_episodes=20"]
WARMUP_OVERRIDES = ["env=Pendulum-v1", "stop.max_env_steps=1100", "eval.final_episodes=1"]


class Task(NamedTuple):
    """An env with a training budget, and the decimal places with which its returns are printed."""

    env_id: str
    max_env_steps: float
    decimal_places: int = 0


TASKS = {
    "pendulum_5k": Task("Pendulum-v1", 5e3),
    "pendulum_20k": Task("Pendulum-v1", 20e3),
    "pendulum_60k": Task("Pendulum-v1", 60e3),
    "heating_12k": Task("examples.heating.heating:Heating-v0", 12e3, 1),
    "half_cheetah_20k": Task("HalfCheetah-v5", 20e3),
    "cartpole_10k": Task("CartPole-v1", 10e3),
    # These two were kept out of tuning.
    "reacher_10k": Task("Reacher-v5", 10e3, 1),
    "inventory_10k": Task("experiments.inventory:Inventory-v0", 10e3, 1),
}


@functools.cache
def warm_up_process() -> None:
    """Import torch and load the kernels of both learners, so that no run's time includes that."""
    for algorithm in ("ppo", "sac"):
        with tempfile.TemporaryDirectory() as run_dir:
            overrides = [*RUN_OVERRIDES, *WARMUP_OVERRIDES]
            hybrid_search.train(algorithm, overrides=overrides, run_dir=run_dir, quiet=True)


def train_seed(task: str, variant: str, seed: int) -> list[Row]:
    """Train one run, and return its row."""
    warm_up_process()
    overrides = [f"stop.max_env_steps={TASKS[task].max_env_steps}", f"seed={seed}"]
    overrides += [*RUN_OVERRIDES, *OVERRIDES_BY_VARIANT[variant]]
    with tempfile.TemporaryDirectory() as run_dir:
        start_seconds = time.process_time()
        result = hybrid_search.train(None, TASKS[task].env_id, overrides, run_dir, quiet=True)
        cpu_seconds = time.process_time() - start_seconds
        algorithm = RunDirectory(run_dir).read_config()["algo"]["name"]
    return [
        {
            "task": task,
            "variant": variant,
            "seed": seed,
            "algorithm": algorithm,
            "env_steps": result.summary["env_steps"],
            "cpu_seconds": round(cpu_seconds, 1),
            "final_return": round(result.summary["final_return"], 2),
        }
    ]


def format_cell(task: str, variant: str) -> str:
    """Return the mean return with its interval, and the median CPU time."""
    rows = RESULTS.find_rows(task=task, variant=variant)
    if not rows:
        return ""
    returns = np.array([float(row["final_return"]) for row in rows])
    cpu_seconds = np.median([float(row["cpu_seconds"]) for row in rows])
    interval_text = compute_mean_interval(returns).format_fixed(TASKS[task].decimal_places)
    return f"{interval_text}, {cpu_seconds:.1f} s"


def format_table() -> str:
    """Return the recorded results as a Markdown table."""
    rows = []
    for task in TASKS:
        algorithms = {row["algorithm"] for row in RESULTS.find_rows(task=task, variant="default")}
        cells = {variant: format_cell(task, variant) for variant in OVERRIDES_BY_VARIANT}
        rows.append({"Task": task, "Chosen": ", ".join(sorted(algorithms))} | cells)
    return to_markdown(rows)


def main(names: list[str]) -> None:
    valid_names = [*OVERRIDES_BY_VARIANT, *TASKS]
    for name in names:
        if name not in valid_names:
            sys.exit(f"{name} is not one of {', '.join(valid_names)}.")
    tasks = [name for name in TASKS if name in names] or list(TASKS)
    variants = [name for name in OVERRIDES_BY_VARIANT if name in names]
    keys = [
        {"task": task, "variant": variant, "seed": seed}
        for task, variant, seed in itertools.product(tasks, variants or OVERRIDES_BY_VARIANT, SEEDS)
    ]
    RESULTS.run_missing(train_seed, keys)


if __name__ == "__main__":
    if sys.argv[1:] == ["table"]:
        print(format_table())
    else:
        main(sys.argv[1:])
