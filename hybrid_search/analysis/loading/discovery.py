"""Finds run directories, and the sweep to which a run belongs."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from hybrid_search._utils.retry import path_exists
from hybrid_search.errors import ConfigError
from hybrid_search.storage.sweep_manifest import MANIFEST_FILE

DEFAULT_TRIAL_NAME = "trial-0000"
"""The directory of the trial with the default settings, in a sweep with `tune=true`."""

_RUN_OUTPUT_FILES = frozenset({"metrics.jsonl", "failure.txt", "summary.json"})
_EXCLUDED_DIRECTORIES = frozenset({"wandb", "set-aside"})
_ARCHIVE_DIRECTORY = "earlier"


def _is_run_directory(file_names: Collection[str]) -> bool:
    return "config.yaml" in file_names and not _RUN_OUTPUT_FILES.isdisjoint(file_names)


def _search_directory_tree(root: Path) -> list[Path]:
    """Return the run directories under `root`, except hidden, quarantined and archived ones."""
    run_paths = []
    for directory, subdirectory_names, file_names in os.walk(root):
        excluded_names = _EXCLUDED_DIRECTORIES
        if _is_run_directory(file_names):
            run_paths.append(Path(directory))
            excluded_names |= {_ARCHIVE_DIRECTORY}
        subdirectory_names[:] = sorted(
            name
            for name in subdirectory_names
            if name not in excluded_names and not name.startswith(".")
        )
    return run_paths


def create_no_runs_error(root: Path) -> ConfigError:
    """Return the error for a directory tree that contains no run."""
    return ConfigError(f"{root} contains no runs. Pass a run directory or one of its parents.")


def find_run_directories(roots: Iterable[Path], *, allow_empty: bool = False) -> list[Path]:
    """Return every run directory at or under the roots, without duplicates.

    Args:
        roots: The directories to search.
        allow_empty: Accept a root that contains no run.

    Raises:
        ConfigError: If a root is not a directory, or contains no run and `allow_empty` is False.
    """
    paths_by_real_path: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise ConfigError(f"{root} is not a directory.")
        run_paths = _search_directory_tree(root)
        if not (run_paths or allow_empty):
            raise create_no_runs_error(root)
        paths_by_real_path |= {path.resolve(): path for path in run_paths}
    return list(paths_by_real_path.values())


def is_holdout_run(run_path: Path) -> bool:
    """Return whether the path has the form `holdout/TRIAL/SEED`."""
    return run_path.absolute().parent.parent.name == "holdout"


def is_sweep_directory(path: Path) -> bool:
    """Return whether the directory contains a sweep manifest."""
    return path_exists(path / MANIFEST_FILE)


def find_sweep_directory(run_path: Path) -> Path | None:
    """Return the directory of the sweep that contains a run, or None if there is none."""
    parent_index = 2 if is_holdout_run(run_path) else 1
    if len(run_path.parents) <= parent_index:
        run_path = run_path.absolute()
    if len(run_path.parents) <= parent_index:
        return None
    sweep_path = run_path.parents[parent_index]
    return sweep_path if is_sweep_directory(sweep_path) else None
