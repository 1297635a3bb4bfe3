"""Bounded retries of an operation that a transient error of the machine has interrupted."""

import os
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from hybrid_search.errors import StorageError, is_transient_error

RETRY_DELAYS_SECONDS = (0.1, 0.5, 2.0, 5.0)


def retry_transient_errors[T](function: Callable[[], T]) -> T:
    """Call `function`, and again after each of `RETRY_DELAYS_SECONDS` if its error is transient.

    Any other error, and the error of the last call, propagates unchanged.
    """
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            return function()
        except Exception as error:
            if not is_transient_error(error):
                raise
        time.sleep(delay_seconds)
    return function()


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. `Path.exists` returns False after a transient error too.

    Raises:
        StorageError: If a transient error persists.
    """
    return _query_path(os.stat, path) is not None


def list_directory(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted entries that match `pattern`. `Path.glob` ignores transient errors.

    Raises:
        StorageError: If a transient error persists.
    """
    names = _query_path(os.listdir, directory) or []
    return [directory / name for name in sorted(names) if fnmatchcase(name, pattern)]


def _query_path[T](query: Callable[[Path], T], path: Path) -> T | None:
    """Return `query(path)`, or None after an error that is not transient."""
    try:
        return retry_transient_errors(lambda: query(path))
    except OSError as error:
        if is_transient_error(error):
            raise StorageError(
                f"cannot read {path}: {error.strerror}. Rerun when the file system is available."
            ) from error
        return None
