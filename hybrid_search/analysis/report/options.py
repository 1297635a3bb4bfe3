"""The options of a report: which configurations it compares, their names, and the metric."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from hybrid_search.analysis.loading.choices import (
    check_choices,
    create_unknown_choice_error,
    is_match,
)
from hybrid_search.analysis.loading.results import CORRUPT_STATE, METRIC_COLUMNS
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.report.curves import BANDS
from hybrid_search.errors import ConfigError
from hybrid_search.storage.migrations.renames import check_objective_is_current

AXIS_COLUMNS = {"steps": "env_steps", "seconds": "seconds", "iterations": "iteration"}
"""For each value of `--axis`, the column of `load_curves` that it plots."""

SCORE_COLUMNS = ("score", "scored_steps")
"""The columns that `ReportOptions.select_runs` adds."""

_COST_METRICS = ("env_steps", "total_env_steps", "seconds")
_TARGET_COST_COLUMNS = {"steps_to_target": "env_steps", "seconds_to_target": "seconds"}
_MINIMIZED_METRICS = (*_TARGET_COST_COLUMNS, "volatility", *_COST_METRICS)
_AUC_METRICS = ("return_auc", "early_return")
_DEFAULT_BASELINE = "ppo"


def get_info_columns(results: pd.DataFrame) -> list[str]:
    """Return the names of the `info.*` columns of a results table."""
    return [str(column) for column in results if str(column).startswith(INFO_PREFIX)]


def format_metric_name(metric: str) -> str:
    """Return a metric's name as it appears in the report's sentences and headings."""
    if metric.startswith(INFO_PREFIX):
        return metric.removeprefix(INFO_PREFIX)
    if metric == "common_step_return":
        return "return at equal steps"
    return metric.replace("_", " ").replace("auc", "AUC")


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """The arguments of `write_report` that select and present runs, which documents them."""

    show: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    baseline: str | None = None
    metric: str = "final_return"
    lower_is_better: bool = False
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    axes: Sequence[str] = ("steps", "seconds")
    plots: Sequence[str] = ()
    band: str = "ci"
    columns: Sequence[str] = ()
    wrap_functions: bool = False
    env_factory: Callable[..., Any] | None = None
    robustness_labels: Sequence[str] = ()
    """The policies of the robustness tables, which can be renamed too."""

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes higher values of the metric better."""
        return -1 if self.lower_is_better or self.metric in _MINIMIZED_METRICS else 1

    @property
    def baseline_name(self) -> str:
        """The display name of the preferred baseline."""
        return self.get_display_name(self.baseline or _DEFAULT_BASELINE)

    def select_runs(self, results: pd.DataFrame, function_names: Sequence[str]) -> pd.DataFrame:
        """Filter, order and rename the configurations of a results table.

        Args:
            results: The output of `load_results`.
            function_names: The names of the function baselines, which can be renamed too.

        Returns:
            The selected rows without corrupt and duplicate runs, with two new columns: `score`, the
            value by which runs are compared, and `scored_steps`, the training steps on which that
            value depends. It is NaN where they do not matter or are unknown.

        Raises:
            ConfigError: If an option is invalid for these runs.
        """
        runs = results[(results["state"] != CORRUPT_STATE) & ~results["is_repeat"]]
        labels = runs["configuration"].unique().tolist()
        self._validate_options(runs, [*labels, *function_names])

        label_positions = {label: index for index, label in enumerate(self._select_labels(labels))}
        run_positions = runs["configuration"].map(label_positions)
        runs = runs.loc[run_positions.dropna().sort_values(kind="stable").index]
        runs = self._rename_configurations(runs, function_names)
        if self.baseline:
            names = runs["configuration"].unique().tolist()
            if self.baseline_name not in names:
                raise create_unknown_choice_error("configuration", self.baseline, names)
        return runs.assign(score=self._compute_scores(runs), scored_steps=self._count_steps(runs))

    def _count_steps(self, runs: pd.DataFrame) -> pd.Series:
        if self.metric in _AUC_METRICS:
            return runs[["allowed_steps", "auc_steps"]].min(axis="columns")
        if self.metric in (*_COST_METRICS, "common_step_return"):
            return pd.Series(np.nan, runs.index)
        return runs["allowed_steps"]

    def get_display_name(self, label: str) -> str:
        """Return the name under which a configuration or function is shown."""
        return self.rename.get(label, label)

    def _validate_options(self, runs: pd.DataFrame, labels: Sequence[str]) -> None:
        check_objective_is_current(self.metric)
        check_choices("metric", [self.metric], [*METRIC_COLUMNS, *get_info_columns(runs)])
        check_choices("axis", self.axes, AXIS_COLUMNS)
        check_choices("band", [self.band], BANDS)
        check_choices("configuration", self.rename, [*labels, *self.robustness_labels])
        check_choices("task", self.ranges, runs["task"].unique().tolist())
        for task, (worst, best) in self.ranges.items():
            if not (np.isfinite([worst, best]).all() and self.sign * (best - worst) > 0):
                raise ConfigError(
                    f"the range of {task} is {worst} to {best}, but it must be finite and run "
                    "from a worse score to a better one."
                )

    def _select_labels(self, labels: Sequence[str]) -> list[str]:
        """Return the labels that match `show`, in its order. Display names match too."""
        if not self.show:
            return list(labels)
        selected_labels = []
        for pattern in self.show:
            matches = [
                label
                for label in labels
                if is_match(label, pattern) or is_match(self.get_display_name(label), pattern)
            ]
            if not matches:
                raise create_unknown_choice_error("configuration", pattern, labels)
            selected_labels += matches
        return list(dict.fromkeys(selected_labels))

    def _rename_configurations(
        self, runs: pd.DataFrame, function_names: Sequence[str]
    ) -> pd.DataFrame:
        display_names = runs["configuration"].map(self.get_display_name)
        label_counts = runs.groupby(["task", display_names])["configuration"].nunique()
        collisions = label_counts[label_counts > 1].index
        if len(collisions):
            task, name = collisions[0]
            raise ConfigError(
                f"two configurations of {task} would both be called {name!r}. "
                "Choose another name with --rename."
            )
        all_names = Counter([*display_names.unique(), *map(self.get_display_name, function_names)])
        for name, count in all_names.items():
            if count > 1:
                raise ConfigError(
                    f"a function and another row would both be called {name!r}. "
                    "Choose another name with --rename."
                )
        return runs.assign(configuration=display_names)

    def _compute_scores(self, runs: pd.DataFrame) -> pd.Series:
        """Return the metric, with the task's worst value for runs that failed or missed the target.

        Among times to target, the total cost of a run that missed is a candidate for the worst.
        """
        scores = runs[self.metric]
        maximized_scores = self.sign * scores
        is_finished = runs["state"] == "finished"
        is_penalized = runs["state"] == "failed"
        if self.metric in _TARGET_COST_COLUMNS:
            is_penalized |= is_finished & runs["target"].notna()
            total_costs = runs[_TARGET_COST_COLUMNS[self.metric]].where(is_penalized)
            maximized_scores = maximized_scores.fillna(-total_costs)
            is_penalized &= scores.isna()
        else:
            scores = scores.where(is_finished)
        worst_scores = self.sign * maximized_scores.groupby(runs["task"]).transform("min")
        return scores.mask(is_penalized, worst_scores)
