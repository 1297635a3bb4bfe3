"""Records learning curves over an algorithm's search space: python -m experiments.curves TASK ...

Each task's table comes from a sweep of the defaults and of random trials, all trained to the end on
several seeds.
"""

import csv
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hybrid_search
from hybrid_search.analysis.tables import to_csv
from hybrid_search.config.compose import compose_config
from hybrid_search.config.hydra_compat import enter_multirun
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.results.run_status import get_evaluation_curve
from hybrid_search.sweep.results.store import format_run_name, format_trial_name

TABLE_DIRECTORY = Path(__file__).with_name("curves")
SEED_COUNT = 6
TRIAL_COUNT = 60
TASKS = {
    "heating": "algo=ppo env.id=examples.heating.heating:Heating-v0 stop.max_env_steps=12e3",
    "inventory": "algo=ppo env.id=experiments.inventory:Inventory-v0 stop.max_env_steps=10e3",
    "cartpole_ppo": "algo=ppo env=cartpole_v1 stop.max_env_steps=10e3",
    "cartpole_es": "algo=es env=cartpole_v1 stop.max_env_steps=60e3",
    "pendulum": "algo=ppo env.id=Pendulum-v1 env.backend=envpool stop.max_env_steps=20e3",
    "reacher": "algo=ppo env.id=Reacher-v5 stop.max_env_steps=10e3",
    "acrobot": "algo=ppo env.id=Acrobot-v1 env.backend=envpool stop.max_env_steps=16e3",
}
# The searches start from the values for large budgets, which leave a tuner room to improve.
TASKS = {name: f"{overrides} budget_size=large" for name, overrides in TASKS.items()}
HELD_OUT_TASKS = ("reacher", "acrobot")
"""The tasks that were not used to design the search."""


class LearningCurve(NamedTuple):
    """The record of one run.

    Attributes:
        progress: The fraction of the budget at each evaluation, from the untrained policy's on.
        returns: The return of each evaluation.
        steps: The env steps of training and of these evaluations.
        final_steps: The env steps of the final episodes.
        final_return: The final return, or None if the run failed.
    """

    progress: np.ndarray
    returns: np.ndarray
    steps: int
    final_steps: int
    final_return: float | None

    @property
    def total_steps(self) -> int:
        return self.steps + self.final_steps


class RecordedTrial(NamedTuple):
    """A trial's first CSV row, which has its parameters as text, and its curve for each seed."""

    row: dict[str, str]
    curves: list[LearningCurve]


def get_task_overrides(task: str) -> list[str]:
    return [*TASKS[task].split(), "hydra.sweeper.holdout_seeds=0"]


def create_tuning_plan(task: str, *overrides: str) -> SweepPlan:
    """Return the plan of `-cn tune` for a task, without starting the sweep."""
    install_defaults()
    config = compose_config(
        [*get_task_overrides(task), *overrides], is_multirun=True, config_name="tune"
    )
    with enter_multirun(config) as hydra_context:
        return plan_sweep(config, hydra_context.config_loader, list(config.hydra.overrides.task))


def read_curve_columns(run_directory: RunDirectory, stop: StopSettings) -> dict[str, object]:
    """Return the columns that describe one finished or failed run."""
    metrics = run_directory.read_metrics(required_key="eval_return")
    summary = run_directory.read_summary()
    curve = get_evaluation_curve(metrics, stop, "eval_return")
    train_steps = metrics[-1]["env_steps"] if metrics else 0
    return {
        "steps": train_steps + (summary["eval_steps"] if summary else 0),
        "final_steps": summary["final_steps"] if summary else 0,
        "final_return": round(summary["final_return"], 3) if summary else None,
        "curve": " ".join(
            f"{progress:.3g}:{value:.4g}"
            for progress, value in zip(curve.progress, curve.values, strict=True)
        ),
    }


def record_table(task: str) -> None:
    """Train the task's trials, and write their curves to its CSV file."""
    overrides = [
        *get_task_overrides(task),
        f"seeds={SEED_COUNT}",
        "hydra/sweeper/sampler=random",
        f"hydra.sweeper.n_trials={TRIAL_COUNT}",
    ]
    sweep = hybrid_search.tune(overrides=overrides, sweep_dir=f"results/curves/{task}")
    plan = create_tuning_plan(task)
    rows = []
    for trial_row in sorted(sweep.rows, key=lambda row: row["trial"]):
        params = {key: trial_row[key] for key in plan.space.keys}
        trial_path = sweep.folder / format_trial_name(trial_row["trial"])
        for seed in range(SEED_COUNT):
            run_directory = RunDirectory(trial_path / format_run_name(seed))
            curve_columns = read_curve_columns(run_directory, plan.reference_settings.stop)
            rows.append({"trial": trial_row["trial"], "seed": seed} | params | curve_columns)
    TABLE_DIRECTORY.mkdir(exist_ok=True)
    (TABLE_DIRECTORY / f"{task}.csv").write_text(to_csv(rows), newline="")


def parse_curve(row: dict[str, str]) -> LearningCurve:
    progress, returns = np.array([point.split(":") for point in row["curve"].split()], float).T
    return LearningCurve(
        progress=progress,
        returns=returns,
        steps=int(row["steps"]),
        final_steps=int(row["final_steps"]),
        final_return=float(row["final_return"]) if row["final_return"] else None,
    )


def load_table(task: str) -> list[RecordedTrial]:
    """Load the task's trials. The first has the default settings."""
    with (TABLE_DIRECTORY / f"{task}.csv").open(newline="") as file:
        return [
            RecordedTrial(row=rows[0], curves=[parse_curve(row) for row in rows])
            for rows in itertools.batched(csv.DictReader(file), SEED_COUNT, strict=True)
        ]


def compute_mean_run_steps(task: str) -> float:
    """Return the mean cost of a whole run, which is the unit of every tuner's budget."""
    run_steps = [curve.total_steps for trial in load_table(task) for curve in trial.curves]
    return float(np.mean(run_steps))


def main() -> None:
    for task in sys.argv[1:] or TASKS:
        record_table(task)


if __name__ == "__main__":
    main()
