"""Loads run directories as pandas DataFrames, which are also the input of the report."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hybrid_search.analysis.loading.choices import create_unknown_choice_error
from hybrid_search.analysis.loading.discovery import find_run_directories, find_sweep_directory
from hybrid_search.analysis.loading.groups import Task, group_runs
from hybrid_search.analysis.loading.logs import COUNTER_COLUMNS, MetricLogs
from hybrid_search.analysis.loading.runs import Run, summarize_failure
from hybrid_search.analysis.objectives import Objective
from hybrid_search.analysis.step_counts import (
    count_total_steps,
    get_allowed_steps,
    get_step_budget,
    has_more_steps,
)
from hybrid_search.errors import ConfigError, StorageError
from hybrid_search.storage.sweep_manifest import read_sweep_manifest

type StrPath = str | os.PathLike[str]

METRIC_COLUMNS = (
    "final_return",
    "best_return",
    "common_step_return",
    "return_auc",
    "early_return",
    "best_evaluation",
    "volatility",
    "steps_to_target",
    "seconds_to_target",
    "env_steps",
    "total_env_steps",
    "seconds",
)
"""The columns of `load_results` by which configurations can be compared, besides `info.*`."""

CORRUPT_STATE = "damaged"
"""The documented `state` of a run whose files cannot be read."""

_STEP_COLUMNS = ("earlier_steps", "allowed_steps", "common_steps", "auc_steps")
RESULT_COLUMNS = (
    "task",
    "configuration",
    "seed",
    "method",
    "state",
    *METRIC_COLUMNS,
    "solved",
    "target",
    *_STEP_COLUMNS,
    "failure",
    "path",
    "sweep",
    "trial",
    "is_holdout",
    "is_repeat",
)
_EARLY_BUDGET_FRACTION = 0.25


class _LabelledRun(NamedTuple):
    """A run with its task, and the columns that identify it in both DataFrames."""

    run: Run
    task: Task
    id_columns: dict[str, Any]


def _read_objective_steps(sweep_path: Path | None) -> int | None:
    """Return the steps over which a sweep scores its runs, if its objective uses any."""
    if sweep_path is None:
        return None
    try:
        objective = Objective.from_manifest(read_sweep_manifest(sweep_path))
    except StorageError:
        return None
    return None if objective.is_final else objective.steps


def _find_common_steps(task: Task) -> int:
    """Return the largest step count that every finished run of a task was allowed to take."""
    runs = [run for group in task.groups for run in group.runs if run.summary]
    longest_steps = max((run.summary["env_steps"] for run in runs if run.summary), default=0)
    return min(filter(None, map(get_allowed_steps, runs)), default=longest_steps)


def _get_return_at(run: Run, env_steps: int) -> float | None:
    """Return the latest measured return of a finished run that had at most `env_steps` steps."""
    assert run.summary is not None
    if not has_more_steps(run.summary["env_steps"], env_steps):
        return run.summary["final_return"]
    evaluation_count = sum(not has_more_steps(steps, env_steps) for steps in run.env_steps)
    return run.eval_returns[evaluation_count - 1] if evaluation_count else run.untrained_return


def _compute_metric_columns(run: Run, auc_steps: float, common_steps: int) -> dict[str, Any]:
    """Return the run's results by column. Those that it does not have yet are omitted."""
    row: dict[str, Any] = {"target": run.target_return, "solved": run.is_solved}
    crossing = run.find_target_crossing()
    if crossing:
        row["steps_to_target"] = crossing.env_steps
        row["seconds_to_target"] = crossing.seconds

    summary = run.summary
    if not summary:
        if len(run.eval_returns):
            row["env_steps"] = run.env_steps[-1]
            row["seconds"] = run.seconds[-1]
        return row

    row |= {
        "final_return": summary["final_return"],
        "best_return": summary["best_return"],
        "env_steps": summary["env_steps"],
        "total_env_steps": count_total_steps(summary),
        "allowed_steps": get_allowed_steps(run),
        "common_steps": common_steps,
        "common_step_return": _get_return_at(run, common_steps),
        "auc_steps": auc_steps,
        "seconds": summary["train_seconds"],
        "best_evaluation": run.eval_returns.max(),
        "return_auc": run.compute_return_auc(auc_steps),
        "early_return": run.compute_return_auc(auc_steps * _EARLY_BUDGET_FRACTION),
    }
    if len(run.eval_returns) > 1:
        row["volatility"] = np.abs(np.diff(run.eval_returns)).mean()
    if summary["init_from"]:
        row["earlier_steps"] = summary["init_from"]["env_steps"]
    return row | {f"info.{name}": value for name, value in summary["info"].items()}


def _get_status_columns(run: Run) -> dict[str, Any]:
    """Return the columns with the run's algorithm, state and position in a sweep."""
    row = {
        "method": run.algorithm,
        "state": run.state,
        "is_holdout": run.is_holdout,
        "failure": summarize_failure(run.failure) if run.failure else None,
    }
    sweep_path = find_sweep_directory(run.path)
    if sweep_path:
        row |= {"sweep": str(sweep_path), "trial": run.trial_name}
    return row


def _create_unreadable_row(path: Path, error_message: str) -> dict[str, Any]:
    return {
        "path": str(path),
        "state": CORRUPT_STATE,
        "failure": error_message,
        "solved": False,
        "is_holdout": False,
        "is_repeat": False,
    }


class RunCollection:
    """All runs under some directories, grouped for comparison.

    Args:
        directories: Run directories, or directories that contain them at any depth.

    Attributes:
        runs: The runs that could be read.
        load_errors: The error message for each run directory that could not be read.
        tasks: The runs, grouped by task and configuration.

    Raises:
        ConfigError: If a directory contains no runs, or no run can be read.
    """

    def __init__(self, directories: Sequence[StrPath]) -> None:
        if not directories:
            raise ConfigError("no directory was passed. Pass at least one that contains runs.")
        self.runs: list[Run] = []
        self.load_errors: dict[Path, str] = {}
        for path in find_run_directories(map(Path, directories)):
            try:
                self.runs.append(Run.load(path))
            except (ConfigError, StorageError) as error:
                self.load_errors[path] = str(error)
        if not self.runs:
            first_error = next(iter(self.load_errors.values()))
            raise ConfigError(f"no run could be read. {first_error}")
        self.tasks: list[Task] = group_runs(self.runs)

    def _iter_labelled_runs(self) -> Iterator[_LabelledRun]:
        for task in self.tasks:
            for group in task.groups:
                for run in group.runs + group.duplicates:
                    id_columns = {
                        "task": task.name,
                        "configuration": group.label,
                        "seed": run.seed,
                        "path": str(run.path),
                        "is_repeat": any(run is duplicate for duplicate in group.duplicates),
                    }
                    yield _LabelledRun(run, task, id_columns)

    def _find_auc_steps(self) -> dict[Path, int]:
        """Return the steps that the `return_auc` of each finished run covers, by its path.

        They are those of its sweep's objective, or else its step budget, so that the value does not
        depend on what else is loaded. A run with neither uses the longest such run of its task.
        """
        read_objective_steps = cache(_read_objective_steps)
        auc_steps = {}
        for task in self.tasks:
            unbudgeted_steps = {}
            for run in (run for group in task.groups for run in group.runs + group.duplicates):
                if not run.summary:
                    continue
                steps = read_objective_steps(find_sweep_directory(run.path)) or get_step_budget(run)
                if steps:
                    auc_steps[run.path] = steps
                else:
                    unbudgeted_steps[run.path] = run.summary["env_steps"]
            auc_steps |= dict.fromkeys(unbudgeted_steps, max(unbudgeted_steps.values(), default=1))
        return auc_steps

    @cached_property
    def results(self) -> pd.DataFrame:
        """One row for each run, including unreadable ones. See `load_results`."""
        common_steps = {task.name: _find_common_steps(task) for task in self.tasks}
        auc_steps = self._find_auc_steps()
        result_rows = []
        setting_rows = []
        for run, task, id_columns in self._iter_labelled_runs():
            metric_columns = _compute_metric_columns(
                run, auc_steps.get(run.path, 0), common_steps[task.name]
            )
            result_rows.append(id_columns | _get_status_columns(run) | metric_columns)
            setting_rows.append(
                {key: value for key, value in run.settings.items() if key != "seed"}
            )
        for path, error_message in self.load_errors.items():
            result_rows.append(_create_unreadable_row(path, error_message))

        table = pd.DataFrame(result_rows)
        info_columns = sorted(set(table) - set(RESULT_COLUMNS))
        table = table.reindex(columns=[*RESULT_COLUMNS, *info_columns])
        float_dtypes = dict.fromkeys((*METRIC_COLUMNS, "target", *_STEP_COLUMNS), float)
        return table.astype(float_dtypes | {"seed": "Int64"}).join(pd.DataFrame(setting_rows))

    def read_curves(self, metrics: Sequence[str] = ("eval_return",)) -> pd.DataFrame:
        """Return one row for each run, metric and iteration. See `load_curves`."""
        id_rows = []
        curves = []
        for labelled_run in self._iter_labelled_runs():
            logs = MetricLogs([labelled_run.run])  # Only one run's log is in memory at a time.
            for metric in metrics:
                id_rows.append(labelled_run.id_columns | {"metric": metric})
                curves.append(logs.read_curve(labelled_run.id_columns["path"], metric))
        point_counts = [len(curve) for curve in curves]
        table = pd.DataFrame(id_rows).take(np.repeat(range(len(id_rows)), point_counts))
        table[[*COUNTER_COLUMNS, "value"]] = np.concatenate(curves)

        known_metrics = {"eval_return", *table["metric"].unique()}
        for metric in metrics:
            if metric not in known_metrics:
                logged_metrics = MetricLogs(self.runs).list_metrics(row["path"] for row in id_rows)
                raise create_unknown_choice_error("logged metric", metric, logged_metrics)
        return table.astype({"iteration": np.int64, "env_steps": np.int64}).reset_index(drop=True)


def load_results(*directories: StrPath) -> pd.DataFrame:
    """Load the results of all runs under the directories.

    Args:
        *directories: Run directories, or directories that contain them at any depth.

    Returns:
        One row for each run, with its results, its state, and a column for each setting.
        docs/guides/reports.md lists the columns.

    Raises:
        ConfigError: If a directory contains no runs, or no run can be read.
    """
    return RunCollection(directories).results


def load_curves(
    *directories: StrPath, metrics: str | Sequence[str] = "eval_return"
) -> pd.DataFrame:
    """Load the learning curves of all runs under the directories.

    Args:
        *directories: Run directories, or directories that contain them at any depth.
        metrics: One or more keys of `metrics.jsonl`.

    Returns:
        One row for each run, metric and iteration that logged it. The column `path` joins it to
        the output of `load_results`.

    Raises:
        ConfigError: If a directory contains no runs, or no run has logged one of the metrics.
    """
    metric_names = [metrics] if isinstance(metrics, str) else metrics
    return RunCollection(directories).read_curves(metric_names)
