"""`hybrid-search status`: the progress of a run or a sweep. It never writes a file."""

import json
import math
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from hybrid_search.analysis.loading.discovery import (
    create_no_runs_error,
    find_run_directories,
    find_sweep_directory,
    is_sweep_directory,
)
from hybrid_search.analysis.loading.runs import Run, summarize_failure
from hybrid_search.analysis.loading.sweep_files import read_result_rows
from hybrid_search.analysis.objectives import Objective
from hybrid_search.analysis.step_counts import compute_mean_steps, describe_unequal_steps
from hybrid_search.analysis.sweep_usage import read_sweep_usage
from hybrid_search.analysis.tables import format_cell, format_return, to_text
from hybrid_search.errors import ConfigError, StorageError
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.files import PROGRESS_FILE, read_bytes
from hybrid_search.storage.locking import is_locked
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.storage.sweep_manifest import MANIFEST_FILE, read_sweep_manifest

_MAX_LISTED_LINES = 8
_UNEQUAL_SEEDS_NOTICE = (
    "Unequal seeds: each mean covers all seeds of its trial, so the means need not fall with the "
    "rank."
)
_MAX_LISTED_TRIALS = 5
_MAX_SWEPT_COLUMNS = 4
"""With more swept settings, the table is transposed to have one column for each trial."""
_RUN_STATES = ("running", "failed", "stopped", "finished")
_INDENT = "  "

type _ResultRows = Sequence[Mapping[str, str]]


def format_status(root: Path) -> str:
    """Describe the progress of the runs under a directory, whether or not they are running.

    Args:
        root: A run directory, a sweep directory, or a directory that contains several of either.

    Raises:
        ConfigError: If `root` is not a directory, or contains neither a run nor a sweep manifest.
    """
    run_paths = find_run_directories([root], allow_empty=True)
    run_states = {path: RunDirectory(path).get_state() for path in run_paths}
    if is_sweep_directory(root):
        lines = _format_sweep(root, run_states)
    elif root in run_states:
        lines = [_format_run_line(root, str(root), run_states[root])]
        if run_states[root] == "stopped" and not find_sweep_directory(root):
            lines.append(_format_resume_hint(root))
    elif run_states:
        lines = [
            _format_sweep_line(path.parent) for path in sorted(root.glob(f"*/{MANIFEST_FILE}"))
        ]
        lines += _format_runs(root, run_states, _RUN_STATES)
    else:
        raise create_no_runs_error(root)
    return "\n".join(lines)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(max(0, seconds))))


def _format_resume_hint(path: Path) -> str:
    return f"continue it with: hybrid-search resume {shlex.quote(str(path))}"


def _format_truncated_list(lines: Sequence[str], total_count: int) -> list[str]:
    """Indent the lines, and append how many of `total_count` are omitted."""
    lines = list(lines)
    if total_count > len(lines):
        lines.append(f"... and {total_count - len(lines):,} more")
    return [_INDENT + line for line in lines]


def _format_run_progress(directory: RunDirectory, state: str) -> str:
    summary = directory.read_summary()
    if summary:
        return (
            f"final return {format_return(summary['final_return'])} after "
            f"{summary['env_steps']:,} steps and {_format_duration(summary['train_seconds'])}"
        )
    if state == "failed":
        return summarize_failure(directory.read_failure() or "")
    last_row = directory.read_last_row()
    if not last_row:
        return "no iteration has ended"

    stop = StopSettings(**directory.read_config()["stop"])
    progress = stop.compute_progress(
        last_row["iteration"], last_row["env_steps"], last_row["seconds"]
    )
    parts = [f"{min(progress, 1):.0%}"] if progress else []
    parts.append(f"{last_row['env_steps']:,} steps")
    last_eval_row = directory.read_last_row("eval_return")
    if last_eval_row:
        parts.append(f"return {format_return(last_eval_row['eval_return'])}")
    if state == "stopped" and find_sweep_directory(directory.path):
        parts.append("its sweep decides whether it continues")
    elif progress >= 1:
        parts.append("only the final episodes are left")
    elif progress:
        time_left = _format_duration(last_row["seconds"] * (1 - progress) / progress)
        can_stop_early = stop.target_return is not None
        parts.append(f"at most {time_left} left" if can_stop_early else f"{time_left} left")
    return ", ".join(parts)


def _format_run_line(path: Path, display_name: str, state: str) -> str:
    try:
        return f"{display_name}: {state}, {_format_run_progress(RunDirectory(path), state)}"
    except (ConfigError, StorageError, ValueError) as error:
        return f"{display_name}: corrupt, {str(error).splitlines()[0]}"


def _read_final_return(path: Path) -> float:
    """Return a finished run's final return, or -inf if its summary is unreadable."""
    try:
        summary = RunDirectory(path).read_summary()
    except StorageError:
        return -math.inf
    return summary["final_return"] if summary else -math.inf


def _format_runs(
    root: Path, run_states: Mapping[Path, str], listed_states: Sequence[str]
) -> list[str]:
    """Count the runs by state, and list the first few in each of `listed_states`."""
    counts = Counter(run_states.values())
    count_text = ", ".join(f"{counts[state]:,} {state}" for state in _RUN_STATES if counts[state])
    lines = [f"runs: {count_text or 'none yet'}"]
    for state in listed_states:
        paths = [path for path, run_state in run_states.items() if run_state == state]
        if state == "finished":
            paths.sort(key=_read_final_return, reverse=True)
        run_lines = [
            _format_run_line(path, str(path.relative_to(root)), state)
            for path in paths[:_MAX_LISTED_LINES]
        ]
        lines += _format_truncated_list(run_lines, len(paths))
    return lines


def _read_sweep_progress(sweep_path: Path) -> dict[str, Any]:
    """Return the contents of `progress.json`, or a substitute if the file cannot be read."""
    try:
        return json.loads(read_bytes(sweep_path / PROGRESS_FILE))
    except OSError, ValueError:
        # A sweep that keeps no progress file writes `results.csv` only when it ends.
        return {"has_ended": (sweep_path / "results.csv").exists()}


def _format_sweep_line(sweep_path: Path) -> str:
    is_running = is_locked(sweep_path)
    progress = _read_sweep_progress(sweep_path)
    has_ended = progress.get("has_ended")
    if has_ended and not is_running:
        return f"{sweep_path}: finished"
    parts = ["running" if is_running else "stopped"]
    if "done" in progress and not has_ended:
        parts.append(f"{min(progress['done'], 1):.0%}")
        if progress["seconds_left"] is not None:
            elapsed_seconds = time.time() - progress["at"] if is_running else 0
            parts.append(
                f"about {_format_duration(progress['seconds_left'] - elapsed_seconds)} left"
            )
    if not is_running:
        parts.append(_format_resume_hint(sweep_path))
    return f"{sweep_path}: {', '.join(parts)}"


def _round_csv_cell(text: str) -> str:
    """Round a decimal number, and return any other text unchanged."""
    try:
        return format_cell(float(text)) if "." in text else text
    except ValueError:
        return text


def _format_best_trials(sweep_path: Path, rows: _ResultRows) -> list[str]:
    """Tabulate the best trials that have a score, without empty columns."""
    manifest = read_sweep_manifest(sweep_path)
    objective = Objective.from_manifest(manifest)
    headers = {key: key for key in ("trial", *manifest["swept"], "seeds")}
    headers |= {"objective": objective.name, **objective.get_column_titles()}
    headers |= {
        "is_pareto_optimal": "Pareto-optimal",
        "holdout_objective": "on unseen seeds",
        "holdout_is_feasible": "feasible on them",
    }
    best_rows = [row for row in rows if row.get("objective")][:_MAX_LISTED_TRIALS]
    if not best_rows:
        return []
    if len({row["holdout_seeds"] for row in best_rows if row.get("holdout_objective")}) > 1:
        del headers["holdout_objective"]  # Means over different seeds are not comparable.
    columns = [column for column in headers if any(row.get(column) for row in best_rows)]
    table = [
        {headers[column]: _round_csv_cell(row[column] or "") for column in columns}
        for row in best_rows
    ]
    if len(set(columns).intersection(manifest["swept"])) > _MAX_SWEPT_COLUMNS:
        table = [
            {"trial": title} | {row["trial"]: row[title] for row in table}
            for title in table[0]
            if title != "trial"
        ]
    lines = to_text(table).splitlines()
    steps_by_name = {
        f"trial {row['trial']}": _read_scored_steps(sweep_path, row["trial"], objective)
        for row in best_rows
    }
    if steps_notice := describe_unequal_steps(steps_by_name):
        lines.append(steps_notice)
    if len({row["seeds"] for row in best_rows}) > 1:
        lines.append(_UNEQUAL_SEEDS_NOTICE)
    if objective.constraints:
        lines.append(f"constraints: {', '.join(map(str, objective.constraints))}")
    if warning := rows[0].get("warning"):
        lines.append(warning)
    return [_INDENT + line for line in lines]


def _read_scored_steps(sweep_path: Path, trial_number: str, objective: Objective) -> float | None:
    """Return the mean of `Objective.count_scored_steps` over a trial's readable, finished runs."""
    step_counts = []
    for summary_path in sweep_path.glob(f"trial-{trial_number.zfill(4)}/seed-*/summary.json"):
        with suppress(ConfigError, StorageError):
            step_counts.append(objective.count_scored_steps(Run.load(summary_path.parent)))
    return compute_mean_steps(step_counts)


def _format_trial_failures(rows: _ResultRows) -> list[str]:
    failures = [
        f"trial {row['trial']} {row['state']}: {row[column]}"
        for row in rows
        for column in ("reason", "holdout_reason")
        if row.get(column)
    ]
    return _format_truncated_list(failures[:_MAX_LISTED_LINES], len(failures))


def _format_sweep(sweep_path: Path, run_states: Mapping[Path, str]) -> list[str]:
    rows = read_result_rows(sweep_path)
    state_counts = Counter(row.get("state") for row in rows)
    count_text = ", ".join(f"{count:,} {state}" for state, count in state_counts.items())
    # A failure that has not reached `results.csv` yet is listed from its run directory.
    listed_states = ("running",) if state_counts["failed"] else ("running", "failed")
    total_steps = read_sweep_usage(sweep_path).get("total_env_steps")
    return [
        _format_sweep_line(sweep_path),
        f"trials: {count_text or 'none yet'}",
        *_format_best_trials(sweep_path, rows),
        *_format_trial_failures(rows),
        *_format_runs(sweep_path, run_states, listed_states),
        *([f"env steps: {total_steps:,}"] if total_steps else []),
    ]
