"""The HTML with which `Result` and `SweepResult` are displayed in a notebook."""

import base64
import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hybrid_search.analysis.tables import Table, format_cells, format_return
from hybrid_search.storage.run_directory import RunDirectory

_MAX_TRIAL_ROWS = 5


def _render_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _render_table(table: Table) -> str:
    header, *body = format_cells(table)
    rows = [_render_row(header, "th"), *(_render_row(cells, "td") for cells in body)]
    return f"<table>{''.join(rows)}</table>"


def _render_learning_curve(run_path: Path) -> str:
    """Embed the run's `curve.png`, or return an empty string if it cannot be read."""
    try:
        image = RunDirectory(run_path).curve_path.read_bytes()
    except OSError:
        return ""
    encoded_image = base64.b64encode(image).decode()
    return f'<img alt="learning curve" width="600" src="data:image/png;base64,{encoded_image}">'


def render_run_html(summary: Mapping[str, Any], run_path: Path) -> str:
    """Return a run's main results and learning curve as HTML.

    Args:
        summary: The contents of the run's `summary.json`.
        run_path: The run directory.
    """
    row = {
        f"{key} (mean ± standard deviation)": format_return(summary[key], summary[f"{key}_std"])
        for key in ("final_return", "best_return")
    }
    keys = ("env_steps", "total_env_steps", "train_seconds", "stop_reason")
    row |= {key: summary[key] for key in keys if key in summary}
    row |= {f"info.{name}": value for name, value in summary["info"].items()}
    row["directory"] = str(run_path)
    return _render_table([row]) + _render_learning_curve(run_path)


def render_sweep_html(
    rows: Table, verdict: str | None, best_run_path: Path | None, sweep_path: Path
) -> str:
    """Return a sweep's best trials and the winner's learning curve as HTML.

    Args:
        rows: The rows of `results.csv`, best first.
        verdict: The outcome of the holdout comparison with the defaults, if there was one.
        best_run_path: The directory of the winner's best run, if one has finished.
        sweep_path: The sweep directory.
    """
    warning = rows[0].get("warning") if rows else None
    caption = f"{warning or ''} {verdict or ''} The best of {len(rows)} trials in {sweep_path}:"
    best_rows = [
        {column: cell for column, cell in row.items() if cell is not None}
        for row in rows[:_MAX_TRIAL_ROWS]
    ]
    fragments = [f"<p>{html.escape(caption.strip())}</p>"]
    if best_rows:
        fragments.append(_render_table(best_rows))
    if best_run_path:
        fragments.append(_render_learning_curve(best_run_path))
    return "".join(fragments)
