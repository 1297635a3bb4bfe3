"""Checks the replay with the whole command, holdout included: python -m experiments.live TASK ...

Each repeat has its own tuning seeds, and its own test seeds, on which its winner and the defaults
are trained again.
"""

import sys
from pathlib import Path

import numpy as np

import hybrid_search
from experiments import curves
from experiments.records import ResultTable
from hybrid_search.analysis.statistics.intervals import compute_mean_interval
from hybrid_search.analysis.tables import to_markdown

RESULTS = ResultTable("tuning_live.csv")
REPEAT_COUNT = 5
TEST_SEED_COUNT = 3
RUN_BUDGET = 24
"""The holdout reserves a third of it, which leaves 16 runs for the search."""


def evaluate_settings(directory: Path, repeat: int, *overrides: str, config: str) -> float:
    """Train on the repeat's test seeds, and return the mean final return."""
    seeds = ",".join(str(2000 + 10 * repeat + index) for index in range(TEST_SEED_COUNT))
    result = hybrid_search.multirun(
        overrides=[*overrides, f"seed={seeds}", "hydra.sweeper.objective=final_return"],
        sweep_dir=directory,
        quiet=True,
        config=config,
    )
    return round(result.rows[0]["objective"], 2)


def record_repeat(task: str, repeat: int) -> None:
    """Run one tuning sweep, test its winner and the defaults, and add the row to `RESULTS`."""
    task_overrides = curves.TASKS[task].split()
    directory = Path(f"results/live/{task}/{repeat}")
    tuning_overrides = [
        f"seed={100 + 10 * repeat}",
        f"hydra.sweeper.sampler.seed={repeat + 1}",
        f"hydra.sweeper.max_env_steps={round(RUN_BUDGET * curves.compute_mean_run_steps(task))}",
    ]
    sweep = hybrid_search.tune(
        overrides=task_overrides + tuning_overrides, sweep_dir=directory / "tune", quiet=True
    )
    winner = sweep.rows[0]
    default_return = evaluate_settings(
        directory / "defaults", repeat, *task_overrides, config="config"
    )
    winner_return = default_return
    if not winner["is_default"]:
        best_config = str(sweep.folder / "best.yaml")
        winner_return = evaluate_settings(directory / "winner", repeat, config=best_config)
    RESULTS.append_row(
        {
            "task": task,
            "repeat": repeat,
            "search_runs": sum(row["seeds"] for row in sweep.rows),
            "holdout_seeds": winner["holdout_seeds"],
            "winner": winner["trial"],
            "winner_return": winner_return,
            "default_return": default_return,
        }
    )


def summarize_task(task: str) -> dict[str, object]:
    rows = RESULTS.find_rows(task=task)
    winner_returns, default_returns, run_counts = (
        np.array([row[column] for row in rows], float)
        for column in ("winner_return", "default_return", "search_runs")
    )
    return {
        "Task": task,
        "Runs in the search": run_counts.mean(),
        "Defaults replaced": f"{sum(row['winner'] != '0' for row in rows)} of {len(rows)}",
        "Defaults": default_returns.mean(),
        "Gain of the winner": compute_mean_interval(winner_returns - default_returns),
    }


def main() -> None:
    for task in sys.argv[1:]:
        for repeat in range(REPEAT_COUNT):
            if not RESULTS.find_rows(task=task, repeat=repeat):
                record_repeat(task, repeat)
    recorded_tasks = [task for task in curves.TASKS if RESULTS.find_rows(task=task)]
    print(to_markdown([summarize_task(task) for task in recorded_tasks]))


if __name__ == "__main__":
    main()
