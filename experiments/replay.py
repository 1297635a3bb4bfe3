"""Compares tuners on the recorded tables: python -m experiments.replay [OPTION] [TASK ...]

Each repeat splits the seeds into tuning seeds and test seeds, which score the winner. The repeats
cycle through all such splits, so that every seed is a test seed equally often.
"""

import argparse
import itertools
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import optuna
import pandas as pd
from scipy import stats

from experiments import curves
from experiments.tuners import (
    DEFAULT_TRIAL_INDEX,
    TUNING_SEED_COUNT,
    CurveTable,
    Tuner,
    run_package_search,
    run_random_search,
    run_zoo_search,
)
from hybrid_search.analysis import ranking, score_model
from hybrid_search.analysis.statistics.gaussian_process import GaussianBelief
from hybrid_search.analysis.tables import Estimate, to_markdown

SEED_SPLITS = list(itertools.combinations(range(curves.SEED_COUNT), TUNING_SEED_COUNT))
RUN_BUDGETS = (8, 16, 32)
BASELINE_RUN_BUDGET = 16
HALVING_OVERRIDES = ("hydra/sweeper/sampler=patient_tpe", "hydra.sweeper.halving=true")

load_table = cache(CurveTable)


class Search(NamedTuple):
    """A tuner, with overrides of its plan and a patch of the package's code."""

    tuner: Tuner = run_package_search
    overrides: Sequence[str] = ()
    code_patch: AbstractContextManager = nullcontext()


BASELINES = {
    "random search, defaults first": Search(partial(run_random_search, defaults_first=True)),
    "RL Zoo's search, defaults first": Search(
        partial(run_zoo_search, defaults_first=True, startup_trial_count=5)
    ),
    "TPE with halving": Search(overrides=HALVING_OVERRIDES),
}
ABLATIONS = {
    "no preference for the defaults": Search(
        code_patch=patch.multiple(score_model, _DEFAULTS_BONUS=0, _DISTANCE_PENALTY=0)
    ),
    "no learned trend": Search(code_patch=patch.object(score_model, "_TREND_SLOPES", {})),
    "ranked by observed means": Search(
        code_patch=patch.object(
            ranking,
            "predict_scores",
            lambda trials: {trial.number: fmean(trial.scores.values()) for trial in trials},
        )
    ),
    "ranked without risk aversion": Search(
        code_patch=patch.object(score_model, "_RISK_AVERSION", 0)
    ),
    "random candidates, not the knowledge gradient": Search(
        code_patch=patch.object(
            GaussianBelief, "compute_knowledge_gradients", lambda self: np.arange(len(self.mean))
        )
    ),
    "no further seeds": Search(overrides=("seeds=1",)),
}


def select_best_trial(table: CurveTable, max_steps: float, seeds: Sequence[int], _: int) -> int:
    """Return the best trial on all tuning seeds, whatever that costs."""
    return int(table.final_returns[:, seeds].mean(axis=1).argmax())


def evaluate_search(task: str, search: Search, run_budget: int, repeat_count: int) -> np.ndarray:
    """Return how far each repeat's winner is above the defaults, on that repeat's test seeds."""
    table = load_table(task, *search.overrides)
    gains = []
    for repeat, split in zip(range(repeat_count), itertools.cycle(SEED_SPLITS)):
        tuning_seeds = np.random.default_rng([1, repeat]).permutation(split)
        with search.code_patch:
            winner = search.tuner(table, run_budget * table.mean_run_steps, tuning_seeds, repeat)
        test_returns = np.delete(table.final_returns, split, axis=1).mean(axis=1)
        gains.append(test_returns[winner] - test_returns[DEFAULT_TRIAL_INDEX])
    return np.array(gains)


def bootstrap_mean(values: np.ndarray) -> Estimate:
    """Return the mean over repeats, with its 95% percentile bootstrap interval."""
    result = stats.bootstrap((values,), np.mean, n_resamples=2000, method="percentile", rng=0)
    return Estimate(values.mean(), result.confidence_interval.low, result.confidence_interval.high)


def compute_available_gain(task: str) -> float:
    """Return the gain of an exhaustive search."""
    return evaluate_search(task, Search(select_best_trial), 0, len(SEED_SPLITS)).mean()


def has_clear_gain(task: str) -> bool:
    """Return whether that gain exceeds two standard errors of the defaults' mean."""
    default_returns = load_table(task).final_returns[DEFAULT_TRIAL_INDEX]
    return compute_available_gain(task) > 2 * stats.sem(default_returns)


def build_row(
    name: str, search: Search, run_budget: int, tasks: Sequence[str], repeat_count: int
) -> dict[str, object]:
    """Return a search's gain on each task, and the mean percentage of the clear gains."""
    gains = {task: evaluate_search(task, search, run_budget, repeat_count) for task in tasks}
    row = {"Search": name, "Runs": run_budget}
    row |= {task: bootstrap_mean(values) for task, values in gains.items()}
    for title, is_held_out in (("design", False), ("held out", True)):
        percentages = [
            100 * gains[task] / compute_available_gain(task)
            for task in filter(has_clear_gain, tasks)
            if (task in curves.HELD_OUT_TASKS) == is_held_out
        ]
        if percentages:
            row[f"% of the clear gains, {title}"] = bootstrap_mean(np.mean(percentages, axis=0))
    return row


def describe_task(task: str) -> dict[str, object]:
    returns = load_table(task).final_returns
    means = returns.mean(axis=1)
    return {
        "Task": task,
        "Held out": task in curves.HELD_OUT_TASKS,
        "Defaults": means[DEFAULT_TRIAL_INDEX],
        "Their standard error": stats.sem(returns[DEFAULT_TRIAL_INDEX]),
        "Gain of an exhaustive search": compute_available_gain(task),
        "Gain in hindsight": means.max() - means[DEFAULT_TRIAL_INDEX],
        "Clear gain": has_clear_gain(task),
    }


def fit_trend(tasks: Sequence[str]) -> list[dict[str, object]]:
    """Regress the standardized ranks of the runs on the offsets, and average over PPO's tasks."""
    slopes_by_task = []
    for table in map(load_table, tasks):
        if table.plan.reference_settings.algo.name != "ppo":
            continue
        offsets = pd.DataFrame(map(table.plan.compute_offsets, table.params)).fillna(0)
        features = offsets.assign(level=1, squared_distance=offsets.pow(2).sum(axis=1))
        ranks = stats.zscore(stats.rankdata(table.final_returns)).reshape(len(offsets), -1)
        slopes, *_ = np.linalg.lstsq(features, ranks.mean(axis=1))
        slopes_by_task.append(pd.Series(slopes, features.columns)[offsets.columns])
    mean_slopes = pd.DataFrame(slopes_by_task).mean()
    return [{"Setting": key, "Slope": round(slope, 1)} for key, slope in mean_slopes.items()]


def main() -> None:
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=list(curves.TASKS))
    parser.add_argument("--repeats", type=int, default=3 * len(SEED_SPLITS))
    parser.add_argument("--ablations", action="store_true")
    parser.add_argument("--trend", action="store_true", help="fit the prior on the design tasks")
    args = parser.parse_args()
    if args.trend:
        design_tasks = [task for task in args.tasks if task not in curves.HELD_OUT_TASKS]
        print(to_markdown(fit_trend(design_tasks)))
        return
    others = ABLATIONS if args.ablations else BASELINES
    own_budgets = [BASELINE_RUN_BUDGET] if args.ablations else RUN_BUDGETS
    searches = [(name, search, BASELINE_RUN_BUDGET) for name, search in others.items()]
    searches += [("noisy_gp", Search(), run_budget) for run_budget in own_budgets]
    print(to_markdown([describe_task(task) for task in args.tasks]), end="\n\n")
    print(to_markdown([build_row(*search, args.tasks, args.repeats) for search in searches]))


if __name__ == "__main__":
    main()
