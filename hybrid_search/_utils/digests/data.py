"""Digests of the data files that an env reads."""

import functools
import hashlib
import itertools
import os
import re
from pathlib import Path

from hybrid_search._utils.digests.syntax import compute_digest
from hybrid_search._utils.retry import retry_transient_errors

_BLOCK_BYTES = 2**20
_MAX_BLOCK_COUNT = 256
"""Of a larger file, only the size and this many evenly spaced blocks are hashed."""
_MAX_DIRECTORY_FILES = 1000
"""Of a larger directory, only this many files are hashed, besides the names of all."""
_NON_INPUT_NAME = re.compile(
    r"(?<![a-z])(log(s|file|dir)?|out(put|file|dir)?s?|save|record(ing)?|videos?|cache|marker"
    r"|password|secret|token|credentials?|key(file)?)(?![a-z])",
    re.IGNORECASE,
)
"""Matches the name of an argument that holds an output or a secret."""
_INPUT_DIRECTORY_NAME = re.compile(r"data|input|asset|level|map|scenario", re.IGNORECASE)


def find_data_path(argument_name: str, value: str) -> Path | None:
    """Return the input file or directory that an argument names, if it names one.

    Many words happen to be the name of a directory, so one counts only if `argument_name` says that
    it holds data.
    """
    if not value.isprintable() or not value or _NON_INPUT_NAME.search(argument_name):
        return None
    path = Path(os.path.expanduser(value))  # noqa: PTH111  (`Path.expanduser` can raise.)
    if not os.access(path, os.R_OK):
        return None
    if path.is_file():
        return path
    is_input_directory = _INPUT_DIRECTORY_NAME.search(argument_name) and path.is_dir()
    # The working directory and its parents also contain the runs.
    return path if is_input_directory and not Path.cwd().is_relative_to(path.resolve()) else None


def compute_data_digest(path: Path) -> str:
    """Hash the content of a file, or the names and contents of a directory's visible files."""
    if not path.is_dir():
        return retry_transient_errors(lambda: _compute_file_digest(path))
    names = sorted(
        child.relative_to(path).as_posix()
        for child in path.rglob("*")
        if child.is_file() and not _is_hidden(child.relative_to(path))
    )
    hashed_names = itertools.islice(names, _MAX_DIRECTORY_FILES)
    return compute_digest(
        ascii([names, [compute_data_digest(path / name) for name in hashed_names]])
    )


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.parts)


def _compute_file_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size <= _BLOCK_BYTES:
        return compute_digest(path.read_bytes())
    return _compute_large_file_digest(path.absolute(), status.st_size, status.st_ctime_ns)


@functools.cache
def _compute_large_file_digest(path: Path, byte_count: int, _change_time: int) -> str:
    """Hash a file once for each size and change time."""
    stride = max(_BLOCK_BYTES, byte_count // _MAX_BLOCK_COUNT)
    content_hash = hashlib.sha256(str(byte_count).encode())
    with path.open("rb") as file:
        for offset in range(0, byte_count, stride):
            file.seek(offset)
            content_hash.update(file.read(_BLOCK_BYTES))
    return compute_digest(content_hash.digest())
