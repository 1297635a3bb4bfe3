"""The statistics of policies × conditions, as a DataFrame and as tables to display."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from hybrid_search._utils.info_keys import SUM_SUFFIX, select_main_info_keys
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.statistics.intervals import compute_t_interval
from hybrid_search.analysis.tables import Estimate, Table, format_numeric_columns, to_text
from hybrid_search.envs.fingerprint import compute_digest
from hybrid_search.envs.info import average_episode_infos
from hybrid_search.errors import HybridSearchError

if TYPE_CHECKING:  # The report imports this module, and may have no episodes to run.
    from hybrid_search.analysis.playback_jobs import PlaybackResult

TABLE_CAPTION = (
    "All policies ran on the same episodes. Brackets are 95% intervals, which include the "
    "variation between runs where a policy has several. The worst decile is the mean of the "
    "lowest 10% of returns. Differences are paired by episode."
)

_WORST_FRACTION = 0.1
STATISTIC_COLUMNS = (
    "mean_return",
    "return_low",
    "return_high",
    "worst_decile",
    "difference",
    "difference_low",
    "difference_high",
)


class CellResult(NamedTuple):
    """The result of one policy in one condition.

    Attributes:
        label: The label that the policy shares with the other seeds of its configuration.
        run_path: The directory of the policy's run, if it has one.
        condition: The settings that define the condition, by dotted key.
        env_values: The `env` group of the policy's env.
        result: The episodes, or the error.
    """

    label: str
    run_path: Path | None
    condition: Mapping[str, Any]
    env_values: Mapping[str, Any]
    result: PlaybackResult


def create_id_columns(cells: Sequence[CellResult]) -> list[dict[str, Any]]:
    """Return each cell's `policy`, its `condition` label and the settings of that condition."""
    keys = list(dict.fromkeys(key for cell in cells for key in cell.condition))
    varying_keys = [
        key for key in keys if len({repr(cell.condition.get(key)) for cell in cells}) > 1
    ]
    rows = []
    for cell in cells:
        settings = [
            f"{key.removeprefix('env.').removeprefix('kwargs.')}={cell.condition[key]}"
            for key in varying_keys or keys
            if key in cell.condition
        ]
        values = {key: cell.condition.get(key) for key in keys}
        condition = " ".join(settings) or cell.env_values["id"]
        rows.append({"policy": cell.label, "condition": condition, **values})
    return rows


def _compute_interval(episode_values: np.ndarray, *return_matrices: np.ndarray) -> Estimate:
    """Return the mean of `episode_values`, `[episodes]`, with a 95% t interval.

    Episodes and training runs are independent sources of variance. The interval adds that of the
    runs in each `[runs, episodes]` matrix, with Satterthwaite's degrees of freedom.
    """
    mean = episode_values.mean()
    if len(episode_values) == 1:
        return Estimate(mean, math.nan, math.nan)
    samples = [
        episode_values,
        *(returns.mean(1) for returns in return_matrices if len(returns) > 1),
    ]
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return Estimate(mean, mean, mean)
    degrees_of_freedom = 1 / ((variances / variances.sum()) ** 2 / (sizes - 1)).sum()
    return compute_t_interval(mean, variances.sum(), degrees_of_freedom)


def _get_returns(cells: Sequence[CellResult]) -> np.ndarray | None:
    """Return `[runs, episodes]` returns, or None if a run has failed, which would bias the rest."""
    results = [cell.result for cell in cells if isinstance(cell.result, list)]
    if not cells or len(results) < len(cells):
        return None
    return np.array([[episode.episode_return for episode in result] for result in results])


def _summarize_row(
    cells: Sequence[CellResult], baseline_cells: Sequence[CellResult]
) -> dict[str, Any]:
    returns = _get_returns(cells)
    if returns is None:
        errors = (cell.result for cell in cells if isinstance(cell.result, HybridSearchError))
        return {"error": str(next(errors))}
    row: dict[str, Any] = {"episodes": returns.shape[1]}
    mean = _compute_interval(returns.mean(0), returns)
    row |= {"mean_return": mean.value, "return_low": mean.low, "return_high": mean.high}
    worst_count = math.ceil(returns.size * _WORST_FRACTION - 1e-9)
    row["worst_decile"] = np.sort(returns, axis=None)[:worst_count].mean()

    baseline_returns = None if baseline_cells is cells else _get_returns(baseline_cells)
    if baseline_returns is not None:
        differences = returns.mean(0) - baseline_returns.mean(0)
        value, low, high = _compute_interval(differences, returns, baseline_returns)
        row |= {"difference": value, "difference_low": low, "difference_high": high}
    info_means = average_episode_infos(
        episode.info for cell in cells if isinstance(cell.result, list) for episode in cell.result
    )
    return row | {INFO_PREFIX + key: mean for key, mean in info_means.items()}


def _format_wrappers(env_values: Mapping[str, Any]) -> str:
    """Name the wrappers. Their arguments may be secrets, so they appear only as a digest."""
    names = []
    for wrapper in env_values["wrappers"]:
        name = wrapper if isinstance(wrapper, str) else wrapper["name"]
        if not isinstance(wrapper, str) and wrapper.get("kwargs"):
            name += f"#{compute_digest(repr(sorted(wrapper['kwargs'].items())))[:4]}"
        names.append(name)
    return " ".join(names) or "none"


def summarize_cells(cells: Sequence[CellResult], baseline: str, seed: int) -> pd.DataFrame:
    """Return one row for each label in each condition, in which that label's runs are pooled."""
    id_rows = create_id_columns(cells)
    cells_by_key: dict[tuple[str, str], list[CellResult]] = defaultdict(list)
    id_rows_by_key = {}
    for cell, id_row in zip(cells, id_rows, strict=True):
        key = (cell.label, repr(cell.condition))
        cells_by_key[key].append(cell)
        id_rows_by_key[key] = id_row

    rows = [
        {
            **id_rows_by_key[label, condition],
            "baseline": baseline,
            "runs": len(row_cells),
            "seed": seed,
            "wrappers": _format_wrappers(row_cells[0].env_values),
            **_summarize_row(row_cells, cells_by_key.get((baseline, condition), ())),
        }
        for (label, condition), row_cells in cells_by_key.items()
    ]
    info_columns = dict.fromkeys(key for row in rows for key in row if key.startswith(INFO_PREFIX))
    zero_sums = {key: 0.0 for key in info_columns if key.endswith(SUM_SUFFIX)}
    rows = [row if "error" in row else zero_sums | row for row in rows]
    last_columns = ["baseline", "runs", "episodes", "seed", "wrappers", "error"]
    columns = [*id_rows[0], *STATISTIC_COLUMNS, *info_columns, *last_columns]
    return pd.DataFrame(rows, columns=columns).astype({"episodes": "Int64", "error": "str"})


def select_info_columns(table: pd.DataFrame, metrics: Sequence[str] = ()) -> list[str]:
    """Return the columns of those `metrics` that exist, or else of the last values and sums."""
    info_columns = [column for column in table.columns if column.startswith(INFO_PREFIX)]
    requested_columns = [INFO_PREFIX + name.removeprefix(INFO_PREFIX) for name in metrics]
    known_columns = [column for column in requested_columns if column in info_columns]
    return known_columns or select_main_info_keys(info_columns)


def _get_estimate(row: Mapping[Any, Any], column: str, prefix: str) -> Estimate | None:
    if pd.isna(row[column]):
        return None
    return Estimate(row[column], row[f"{prefix}_low"], row[f"{prefix}_high"])


def to_display_tables(table: pd.DataFrame, metrics: Sequence[str] = ()) -> list[Table]:
    """Return a table of the returns and, if there are any, one of `info` metrics and of errors."""
    info_columns = select_info_columns(table, metrics)
    return_rows = []
    info_rows = []
    error_rows = []
    has_several_runs = table["runs"].max() > 1
    has_different_wrappers = table["wrappers"].nunique() > 1
    for row in table.to_dict("records"):
        id_cells = {"Condition": row["condition"], "Policy": row["policy"]}
        if pd.notna(row["error"]):
            error_rows.append(id_cells | {"Error": row["error"]})
            continue
        difference = _get_estimate(row, "difference", "difference")
        return_rows.append(
            {
                **id_cells,
                "Runs": row["runs"] if has_several_runs else None,
                "Mean return": _get_estimate(row, "mean_return", "return"),
                "Worst decile": row["worst_decile"],
                f"Difference from {row['baseline']}": difference,
                "Wrappers": row["wrappers"] if has_different_wrappers else None,
            }
        )
        info_cells = {
            column.removeprefix(INFO_PREFIX): None if pd.isna(row[column]) else row[column]
            for column in info_columns
        }
        if info_cells:
            info_rows.append(id_cells | info_cells)
    return [rows for rows in (return_rows, info_rows, error_rows) if rows]


def format_table(table: pd.DataFrame, metrics: Sequence[str], caption_width: int) -> str:
    """Return the display tables as aligned text, followed by their caption."""
    blocks = [to_text(format_numeric_columns(rows)) for rows in to_display_tables(table, metrics)]
    caption = f"{table['episodes'].max():,} episodes, with --seed {table['seed'][0]}. "
    return "\n\n".join([*blocks, textwrap.fill(caption + TABLE_CAPTION, caption_width)])
