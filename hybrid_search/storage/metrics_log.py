"""Reading and appending to `metrics.jsonl`, which has one JSON object per iteration."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from hybrid_search._utils.retry import path_exists
from hybrid_search.errors import CorruptFileError
from hybrid_search.storage.files import (
    read_bytes,
    read_with_retry,
    translate_write_errors,
)

MetricsRow = dict[str, Any]
"""One iteration's metrics, by name."""

_ROW_PREFIX = b'{"iteration"'
_FIRST_ROW_PREFIXES = (b'{"iteration":0,', b'{"iteration":1,')  # Cloning is iteration 0.
_TAIL_BYTE_COUNT = 2**20
_FLUSH_INTERVAL_SECONDS = 1


def is_metrics_log(path: Path) -> bool:
    """Return whether a file is empty or starts as a run's metrics log does."""
    content = read_bytes(path)
    return any(prefix.startswith(content[: len(prefix)]) for prefix in _FIRST_ROW_PREFIXES)


def read_rows(
    path: Path, byte_count: int | None, required_key: str, min_row_count: int
) -> list[MetricsRow]:
    """Parse the complete lines of a metrics log. See `RunDirectory.read_metrics`."""
    quoted_key = f'"{required_key}"'.encode()
    try:
        content = read_bytes(path) if path_exists(path) else b""
        lines = content[:byte_count].split(b"\n")[:-1]
        if len(content) < (byte_count or 0) or len(lines) < min_row_count:
            raise ValueError("it has fewer rows than the run has iterations")
        if not all(line.startswith(_ROW_PREFIX) for line in lines):
            raise ValueError("it has a line that is not a row")
        matching_lines = (line for line in lines if quoted_key in line)
        return from_json(b"[" + b",".join(matching_lines) + b"]")
    except (ValueError, OSError) as error:
        raise CorruptFileError(
            f"{path} is corrupt ({error}). Restore it, or start in a new directory."
        ) from None


def read_last_row(path: Path, required_key: str) -> MetricsRow | None:
    """Return the last complete row that has `required_key`, reading only the end of the file."""
    quoted_key = f'"{required_key}"'.encode()

    def read_tail() -> bytes:
        with path.open("rb") as file:
            file_size = file.seek(0, os.SEEK_END)
            file.seek(max(0, file_size - _TAIL_BYTE_COUNT))
            return file.read()

    with suppress(OSError, ValueError):
        for line in reversed(read_with_retry(path, read_tail).split(b"\n")[:-1]):
            if line.startswith(_ROW_PREFIX) and quoted_key in line:
                return from_json(line)
    return None


class MetricsWriter:
    """Appends rows to a metrics log, and flushes them about once a second.

    Args:
        path: The metrics log.
        byte_count: The size of the log at the last checkpoint. Later rows are removed, because the
            resumed run writes them again.
    """

    def __init__(self, path: Path, byte_count: int) -> None:
        self._path = path
        self._pending_lines: list[bytes] = []
        self._last_flush_time = time.monotonic()
        with translate_write_errors(path), path.open("ab") as file:
            file.truncate(byte_count)

    def write(self, row: MetricsRow) -> None:
        """Append one iteration's metrics."""
        self._pending_lines.append(to_json(row) + b"\n")
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self, *, durable: bool = False) -> int:
        """Write the pending rows, sync them to disk if `durable`, and return the file's size."""
        content = b"".join(self._pending_lines)
        self._pending_lines = []
        self._last_flush_time = time.monotonic()
        with translate_write_errors(self._path), self._path.open("ab") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            return file.tell()
