"""Evaluates function policies on the runs' final episodes, and compares the runs with them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hybrid_search._utils.info_keys import SUM_SUFFIX
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.report.comparison import TaskComparison
from hybrid_search.analysis.report.options import (
    ReportOptions,
    format_metric_name,
    get_info_columns,
)
from hybrid_search.analysis.report.sources import FunctionSource
from hybrid_search.analysis.report.summary_table import estimate_mean, format_column_header
from hybrid_search.analysis.statistics.intervals import compute_mean_interval
from hybrid_search.analysis.tables import Table, get_decimal_count
from hybrid_search.errors import HybridSearchError
from hybrid_search.storage.run_directory import RunDirectory

_RETURN_COLUMN = "final_return"
_REPLAY_TOLERANCE = 1e-3


def _fill_missing_sums(frame: pd.DataFrame, info_columns: Sequence[str]) -> pd.DataFrame:
    """Replace a missing sum by 0, which is the sum of an event that did not occur."""
    sum_columns = [key for key in (*frame, *info_columns) if str(key).endswith(SUM_SUFFIX)]
    columns = list(dict.fromkeys([*frame, *sum_columns]))
    return frame.reindex(columns=columns).fillna(dict.fromkeys(sum_columns, 0.0))


def _evaluate_episodes(
    function: FunctionSource | None, runs: pd.DataFrame, options: ReportOptions
) -> dict[str, pd.DataFrame]:
    """Return, by path, a row for each final episode of a run, with the columns of `load_results`.

    Args:
        function: The policy to evaluate, or None for each run's last policy.
        runs: Finished runs.
        options: The report's options.
    """
    from hybrid_search.analysis.final_episodes import evaluate_on_final_episodes

    results = evaluate_on_final_episodes(
        function,
        [Path(path) for path in runs["path"]],
        wrap_functions=options.wrap_functions,
        env_factory=options.env_factory,
    )
    frames = {}
    for path, result in zip(runs["path"], results, strict=True):
        infos = pd.DataFrame(list(result.episode_infos), range(len(result.returns)))
        frame = _fill_missing_sums(infos.add_prefix(INFO_PREFIX), get_info_columns(runs))
        frames[path] = frame.assign(**{_RETURN_COLUMN: result.returns})
    return frames


def _average_episodes(
    episodes_by_path: Mapping[str, pd.DataFrame], runs: pd.DataFrame
) -> pd.DataFrame:
    """Return the means of `_evaluate_episodes`, with the index of `runs`."""
    means = pd.DataFrame([episodes.mean() for episodes in episodes_by_path.values()], runs.index)
    return _fill_missing_sums(means, ())


def _is_stored_return_reproduced(run: pd.DataFrame, options: ReportOptions) -> bool:
    """Return whether the single run in `run` still has its final return in today's env."""
    (episodes,) = _evaluate_episodes(None, run, options).values()
    current_return = episodes[_RETURN_COLUMN].mean()
    stored_return = run[_RETURN_COLUMN].item()
    return math.isclose(current_return, stored_return, rel_tol=_REPLAY_TOLERANCE, abs_tol=1e-6)


def _lacks_wrappers(function: FunctionSource, runs: pd.DataFrame, options: ReportOptions) -> bool:
    """Return whether a run has `env.wrappers` that the function does not get."""
    from hybrid_search.rollouts.function_policy import get_function_name

    name = get_function_name(function)
    configs = (RunDirectory(path).read_config() for path in runs["path"])
    return not options.wrap_functions and any(
        config["env"]["wrappers"] and config.get("init_from") != name for config in configs
    )


class _PairedDifferences(NamedTuple):
    """A configuration's results minus a function's, with a row for each of its `unit`."""

    values: pd.DataFrame
    unit: str


class FunctionBaseline:
    """A function policy's results on the final episodes of one task's finished runs.

    Args:
        name: The display name.
        function: The function, or its `module:function` reference.
        task: The task, which must have a finished run.
        options: The report's options.

    Attributes:
        name: The display name.
        results: The mean `final_return` and `info.NAME` values, with one row for each distinct set
            of final episodes. Runs with the same seed and episode count share such a set.
        warnings: A sentence for each way in which the function's env differs from the runs'.

    Raises:
        HybridSearchError: If the function cannot be loaded, or fails in the task's env.
    """

    def __init__(
        self, name: str, function: FunctionSource, task: TaskComparison, options: ReportOptions
    ) -> None:
        self.name = name
        self._task = task
        self._options = options
        finished_runs = task.runs[task.runs["state"] == "finished"]
        self._episodes = _evaluate_episodes(function, finished_runs, options)
        self._means = _average_episodes(self._episodes, finished_runs)
        self.warnings: list[str] = []
        self._run_results = _fill_missing_sums(finished_runs, get_info_columns(self._means))
        if not _is_stored_return_reproduced(finished_runs.iloc[:1], options):
            run_episodes = _evaluate_episodes(None, finished_runs, options)
            self._run_results = _average_episodes(run_episodes, finished_runs)
            self.warnings.append(
                "The env has changed since training, or is not deterministic. The differences "
                f"from {name} therefore use new evaluations of the runs. The curves and the "
                f"summary show the stored results, which may not be comparable with {name}."
            )
        if _lacks_wrappers(function, finished_runs, options):
            self.warnings.append(
                f"{name} ran without the runs' env.wrappers. If one of them changes the reward or "
                "the length of an episode, pass --wrap-functions."
            )
        episode_counts = [len(episodes) for episodes in self._episodes.values()]
        is_repeat = finished_runs[["seed"]].assign(episode_count=episode_counts).duplicated()
        self.results = self._means[~is_repeat]

        has_metric = options.metric in self.results
        self._compared_column = options.metric if has_metric else _RETURN_COLUMN
        self._sign = options.sign if has_metric else 1
        self._differences = {
            name: self._compute_differences(runs) for name, runs in task.groups.items()
        }

    def _compute_differences(self, runs: pd.DataFrame) -> _PairedDifferences:
        """Pair a configuration's results by seed or, if it has a single run, by episode."""
        ended_runs = runs[runs["state"].isin(["finished", "failed"])]
        is_failed = ended_runs["state"] == "failed"
        if len(ended_runs) == 1 and not is_failed.any():
            # A summary has only means, so the run's own final episodes are repeated.
            ((path, episodes),) = _evaluate_episodes(None, ended_runs, self._options).items()
            return _PairedDifferences(episodes - self._episodes[path], "episodes")

        run_results = self._run_results.reindex(index=ended_runs.index, columns=self._means.columns)
        differences = run_results - self._means.reindex(ended_runs.index)
        column = self._compared_column
        worst_result = self._sign * (self._sign * self._task.runs[column]).min()
        differences.loc[is_failed, column] = worst_result - self.results[column].mean()
        return _PairedDifferences(differences, "seeds")

    def create_difference_table(self, info_columns: Sequence[str]) -> Table:
        """Return each configuration's paired differences in the return and in `info_columns`."""
        columns = dict.fromkeys([self._compared_column, _RETURN_COLUMN, *info_columns])
        rows = []
        for name in self._task.table_order:
            values, unit = self._differences[name]
            if len(values):
                cells = {
                    format_column_header(column): estimate_mean(values[column])
                    for column in columns
                    if column in values
                }
                pairs = f"{len(values)} {unit if len(values) > 1 else unit.removesuffix('s')}"
                rows.append({"Configuration": name, "Pairs": pairs, **cells})
        return rows

    def format_conclusion(self) -> str:
        """State by how much the best configuration is better or worse than the function."""
        best_name = self._task.best_name
        column = self._compared_column
        if best_name is None or self._differences[best_name].values[column].isna().all():
            return ""
        gains = self._sign * self._differences[best_name].values[column].dropna().to_numpy()
        is_better = gains.mean() >= 0
        margin = compute_mean_interval(gains if is_better else -gains)
        margin_text = margin.format_fixed(get_decimal_count(self.results[column]))
        text = (
            f"On the same episodes, {best_name} is {margin_text} "
            f"{'better' if is_better else 'worse'} than {self.name} in {format_metric_name(column)}"
        )
        return f"{text}, and that interval includes 0." if margin.low <= 0 else f"{text}."


class TaskBaselines(NamedTuple):
    """The function baselines of one task, and the warnings about them."""

    functions: list[FunctionBaseline]
    warnings: list[str]


def evaluate_functions(
    functions: Mapping[str, FunctionSource],
    tasks: Mapping[str, TaskComparison],
    options: ReportOptions,
) -> dict[str, TaskBaselines]:
    """Evaluate each function on each task. A function need not suit all of the tasks' envs.

    Raises:
        HybridSearchError: If a function fails on every task that has a finished run.
    """
    baselines = {task_name: TaskBaselines([], []) for task_name in tasks}
    for label, function in functions.items():
        name = options.get_display_name(label)
        errors = []
        has_succeeded = False
        for task_name, task in tasks.items():
            task_baselines = baselines[task_name]
            if not (task.runs["state"] == "finished").any():
                task_baselines.warnings.append(f"{name} is omitted until a run has finished.")
                continue
            try:
                task_baselines.functions.append(FunctionBaseline(name, function, task, options))
                task_baselines.warnings.extend(task_baselines.functions[-1].warnings)
                has_succeeded = True
            except HybridSearchError as error:
                task_baselines.warnings.append(f"{name} is omitted, because it failed: {error}")
                errors.append(error)
        if errors and not has_succeeded:
            raise errors[0]
    return baselines
