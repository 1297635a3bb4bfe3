"""The tables with one row for each configuration and one column for each chosen quantity."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hybrid_search.analysis.loading.choices import expand_patterns
from hybrid_search.analysis.loading.logs import MetricLogs
from hybrid_search.analysis.loading.results import METRIC_COLUMNS, RESULT_COLUMNS
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.report.options import (
    SCORE_COLUMNS,
    format_metric_name,
    get_info_columns,
)
from hybrid_search.analysis.statistics.intervals import (
    compute_interquartile_mean,
    compute_mean_interval,
)
from hybrid_search.analysis.tables import Estimate, Table, format_cell
from hybrid_search.settings.base import format_value

DEFAULT_COLUMNS = (
    "finished",
    "final_return",
    "iqm",
    "earlier_steps",
    "env_steps",
    "total_env_steps",
    "seconds",
    "solved",
    "reached_target",
    "steps_to_target",
    "seconds_to_target",
)
TRAINING_COLUMNS = ("return_auc", "early_return", "best_evaluation", "volatility", "auc_steps")

_BUILT_IN_COLUMNS = tuple(dict.fromkeys((*DEFAULT_COLUMNS, *TRAINING_COLUMNS, *METRIC_COLUMNS)))
_STEP_COLUMNS = ("earlier_steps", "env_steps", "total_env_steps", "auc_steps")
_MEDIAN_COLUMNS = ("steps_to_target", "seconds_to_target")
_TARGET_COLUMNS = ("solved", "reached_target", *_MEDIAN_COLUMNS)


def estimate_mean(values: pd.Series) -> Estimate | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    valid_values = values.dropna().to_numpy(float)
    return compute_mean_interval(valid_values) if len(valid_values) else None


def format_column_header(column: str) -> str:
    """Capitalise a built-in column's name. Any other keeps the spelling of its key."""
    if column not in _BUILT_IN_COLUMNS:
        return column.removeprefix(INFO_PREFIX)
    if column == "iqm":
        return "IQM"
    name = format_metric_name(column)
    return f"Median {name}" if column in _MEDIAN_COLUMNS else name[0].upper() + name[1:]


def _is_setting(column: str, runs: pd.DataFrame) -> bool:
    is_result = column in (*RESULT_COLUMNS, *SCORE_COLUMNS) or column.startswith(INFO_PREFIX)
    return column in runs and not is_result


def select_columns(patterns: Sequence[str], runs: pd.DataFrame, logs: MetricLogs) -> list[str]:
    """Expand the values of `--column` to results, `info` values, logged metrics and settings.

    Raises:
        ConfigError: If a pattern matches none of them.
    """
    settings = [str(column) for column in runs if _is_setting(str(column), runs)]
    logged_metrics = logs.list_metrics(runs["path"])
    choices = [*_BUILT_IN_COLUMNS, *get_info_columns(runs), *logged_metrics, *settings]
    return expand_patterns("column", patterns, dict.fromkeys(choices))


def _summarize_target(runs: pd.DataFrame, column: str) -> str | float | None:
    if runs["target"].isna().all():
        return None
    if column == "solved":
        ended_count = runs["state"].isin(["finished", "failed"]).sum()
        return f"{runs['solved'].sum()} of {ended_count}"
    if column == "reached_target":
        return f"{runs['steps_to_target'].count()} of {len(runs)}"
    # A run that never reached the target counts as slower than all that did.
    median = float(np.median(runs[column].fillna(np.inf)))
    return median if np.isfinite(median) else None


def _format_setting(values: pd.Series) -> str:
    """Return the distinct values, as text because a column's precision would hide small ones."""
    texts = (
        format_cell(value) if isinstance(value, float) else format_value(value)
        for value in values.dropna().tolist()
    )
    return ", ".join(dict.fromkeys(texts))


def _summarize_runs(runs: pd.DataFrame, column: str, logs: MetricLogs) -> Any:
    """Return the cell of one configuration's runs, or None if they lack the quantity."""
    finished_runs = runs[runs["state"] == "finished"]
    if column == "finished":
        return f"{len(finished_runs)} of {len(runs)}"
    if column in _TARGET_COLUMNS:
        return _summarize_target(runs, column)
    if _is_setting(column, runs):
        return _format_setting(runs[column]) or None
    if finished_runs.empty:
        return None
    if column == "iqm":
        return float(compute_interquartile_mean(finished_runs["final_return"].to_numpy()))
    if column not in _BUILT_IN_COLUMNS and not column.startswith(INFO_PREFIX):
        curves = (logs.read_curve(path, column) for path in finished_runs["path"])
        return estimate_mean(pd.Series([curve[-1, -1] for curve in curves if len(curve)]))
    estimate = estimate_mean(finished_runs[column])
    if estimate and column in _STEP_COLUMNS:
        return round(estimate.value)
    return float(estimate.value) if estimate and column == "seconds" else estimate


def _summarize_function(results: pd.DataFrame, column: str) -> Any:
    if column == "iqm":
        return float(compute_interquartile_mean(results["final_return"].to_numpy()))
    return estimate_mean(results[column]) if column in results else None


def create_summary_table(
    groups: Mapping[str, pd.DataFrame],
    function_results: Mapping[str, pd.DataFrame],
    columns: Sequence[str],
    logs: MetricLogs,
) -> Table:
    """Return a row for each function baseline and configuration, without empty rows or columns.

    Args:
        groups: The rows of `load_results` for each configuration.
        function_results: The `results` of each function baseline.
        columns: The names that `select_columns` returns.
        logs: The runs' logs. A logged metric is represented by its last value in each run.
    """
    cells_by_name = {
        name: {column: _summarize_function(results, column) for column in columns}
        for name, results in function_results.items()
    }
    for name, runs in groups.items():
        cells_by_name[name] = {column: _summarize_runs(runs, column, logs) for column in columns}

    columns_by_header: dict[str, str] = {}
    for column in columns:
        if any(cells[column] is not None for cells in cells_by_name.values()):
            header = format_column_header(column)
            # An `info` key can have the name of a logged metric.
            columns_by_header[f"{column} (2)" if header in columns_by_header else header] = column
    return [
        {"Configuration": name} | {header: cells[key] for header, key in columns_by_header.items()}
        for name, cells in cells_by_name.items()
        if any(cell is not None for cell in cells.values())
    ]
