"""The files that `eval --out` writes, and that the report reads."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hybrid_search._utils.info_keys import SUM_SUFFIX
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.report.plot_style import render_figure, use_report_style
from hybrid_search.analysis.report.robustness_figure import draw_robustness
from hybrid_search.analysis.robustness_table import (
    STATISTIC_COLUMNS,
    CellResult,
    create_id_columns,
)
from hybrid_search.analysis.tables import to_csv, unescape_formula
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.storage.files import write_atomically

_TABLE_FILE = "robustness.csv"
_EPISODES_FILE = "episodes.csv"
_METRICS_FILE = "robustness_metrics.json"
_FIGURE_FILES = {"png": "robustness.png", "pdf": "robustness.pdf"}
_HEADER_PREFIX = b"policy,condition,"
_TEXT_COLUMNS = ("policy", "condition", "baseline", "wrappers", "error")
_REQUIRED_COLUMNS = (*_TEXT_COLUMNS, *STATISTIC_COLUMNS, "runs", "episodes", "seed")


def _is_generated_table(path: Path) -> bool:
    """Return whether `path` starts with the header of a `robustness.csv` that `eval` wrote."""
    try:
        with path.open("rb") as file:
            header = file.readline()
    except OSError:
        return False
    return header.startswith(_HEADER_PREFIX) and b",worst_decile,difference," in header


def check_output_directory(directory: Path) -> None:
    """Check that the files can be written, and would replace only an earlier evaluation's.

    Raises:
        ConfigError: If `directory` is not writable, or holds another file with one of the names.
    """
    candidates = (directory, *directory.absolute().parents)
    ancestor = next(path for path in candidates if os.path.lexists(path))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        raise ConfigError(f"out={directory}: {ancestor} is not a writable directory.")
    if _is_generated_table(directory / _TABLE_FILE):
        return
    for name in (_TABLE_FILE, _EPISODES_FILE, _METRICS_FILE, *_FIGURE_FILES.values()):
        if (directory / name).exists():
            raise ConfigError(
                f"out={directory} would overwrite {name}, which is not from an evaluation. "
                "Move that file, or choose another directory."
            )


def _iter_episode_rows(cells: Sequence[CellResult], seed: int) -> Iterator[dict[str, Any]]:
    for cell, id_columns in zip(cells, create_id_columns(cells), strict=True):
        if not isinstance(cell.result, list):
            continue
        env_seeds = sample_final_seeds(seed, len(cell.result)).tolist()
        run_columns = id_columns | {"run": cell.run_path}
        for index, episode in enumerate(cell.result):
            yield {
                **run_columns,
                "episode": index,
                "env_seed": env_seeds[index],
                "episode_return": episode.episode_return,
                "length": episode.length,
                **{INFO_PREFIX + key: value for key, value in episode.info.items()},
            }


def write_robustness_files(
    directory: Path, table: pd.DataFrame, cells: Sequence[CellResult], metrics: Sequence[str]
) -> None:
    """Write the table, its episodes, and its figure with the `info` panels for `metrics`."""
    table_rows: Any = table.astype(object).where(table.notna(), None).to_dict("records")
    write_atomically(directory / _TABLE_FILE, to_csv(table_rows))
    write_atomically(directory / _METRICS_FILE, json.dumps(list(metrics)))
    sum_columns = [
        key for key in table.columns if key.startswith(INFO_PREFIX) and key.endswith(SUM_SUFFIX)
    ]
    episode_rows = [
        row | {key: row.get(key, 0.0) for key in sum_columns}
        for row in _iter_episode_rows(cells, int(table["seed"][0]))
    ]
    write_atomically(directory / _EPISODES_FILE, to_csv(episode_rows))
    with use_report_style():
        images = render_figure(draw_robustness(table, metrics))
    for extension, name in _FIGURE_FILES.items():
        write_atomically(directory / name, images[extension])


def find_robustness_tables(roots: Iterable[Path]) -> list[Path]:
    """Return each `robustness.csv` that `eval` wrote at or under the roots, without duplicates."""
    paths = [path for root in roots for path in sorted(root.rglob(_TABLE_FILE))]
    return list({path.resolve(): path for path in paths if _is_generated_table(path)}.values())


def load_chosen_metrics(directory: Path) -> list[str]:
    """Return the `metrics` of the evaluation in `directory`, or none if they cannot be read."""
    try:
        return list(map(str, json.loads((directory / _METRICS_FILE).read_bytes())))
    except OSError, ValueError, TypeError:
        return []


def load_robustness_table(path: Path) -> pd.DataFrame:
    """Read a `robustness.csv` into the DataFrame that `evaluate` returned.

    Raises:
        CorruptFileError: If the file cannot be parsed, or lacks a column or rows.
    """
    dtypes: Any = dict.fromkeys(_TEXT_COLUMNS, "str") | dict.fromkeys(STATISTIC_COLUMNS, float)
    try:
        table = pd.read_csv(
            path,
            dtype=dtypes | {"episodes": "Int64"},
            keep_default_na=False,
            na_values=[""],
        )
    except (OSError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}") from None
    if table.empty or not set(_REQUIRED_COLUMNS) <= set(table.columns):
        raise CorruptFileError(f"{path} is corrupt: it lacks columns or rows. Run eval again.")
    for column in _TEXT_COLUMNS:
        table[column] = table[column].map(unescape_formula, na_action="ignore").astype("str")
    return table
