"""Atomic writes and validated reads, so that a kill or a full disk never corrupts a file."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hybrid_search._utils.retry import path_exists, retry_transient_errors
from hybrid_search.errors import CorruptFileError, StorageError

FORMAT_VERSION = 3
PROGRESS_FILE = "progress.json"
"""The file in a sweep directory that holds the latest state of its progress bar."""

_MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
"""The errors that mean that a path is not a file, as opposed to a file that cannot be read."""

_HEADER_KEY = "hybrid_search"
_HEADER_SIZE_BYTES = 8
"""A safetensors file starts with the size of its JSON header, as a little-endian integer."""


def read_with_retry[T](path: Path, read_file: Callable[[], T]) -> T:
    """Return `read_file()`, and retry it after a transient error such as a stale NFS handle.

    Raises:
        OSError: If `path` is not a file.
        StorageError: If `path` cannot be read. That says nothing about its content, so the error is
            never a `CorruptFileError`.
    """
    try:
        return retry_transient_errors(read_file)
    except _MISSING_FILE_ERRORS:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot read {path}: {error.strerror}. Fix the cause and rerun to continue."
        ) from error


def read_bytes(path: Path) -> bytes:
    """Return the content of a file. It retries and raises as `read_with_retry` does."""
    return read_with_retry(path, path.read_bytes)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` raised while writing `path` into a `StorageError` that names it."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror}. What was saved before is intact; "
            "fix the cause and rerun to continue."
        ) from error


def write_atomically(path: Path, content: bytes | str, *, backup_path: Path | None = None) -> None:
    """Write to a temporary file, sync it and rename it to `path`.

    Args:
        path: The file to create or replace. Missing parent directories are created.
        content: The file's content. A string is encoded as UTF-8.
        backup_path: Where to move the file that is replaced, if anywhere.

    Raises:
        StorageError: If the file cannot be written.
    """
    if isinstance(content, str):
        content = content.encode()
    temporary_path = path.with_name(f".{path.name}.partial")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if backup_path and path_exists(path):
                path.replace(backup_path)
            temporary_path.replace(path)
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def read_json(path: Path, required_keys: Iterable[str], remedy: str) -> dict[str, Any]:
    """Read a JSON object that this package wrote.

    Args:
        path: The file to read.
        required_keys: The keys that the object must have besides `format_version`.
        remedy: A sentence for the error message that tells the user how to recover.

    Raises:
        CorruptFileError: If the file is missing, cannot be parsed or lacks a key.
        StorageError: If the file cannot be read, or a later release wrote it.
    """
    try:
        values = json.loads(read_bytes(path))
    except (ValueError, OSError) as error:
        raise CorruptFileError(f"{path} is corrupt ({error}). {remedy}") from None
    if not (isinstance(values, dict) and isinstance(values.get("format_version"), int)):
        raise CorruptFileError(f"{path} is corrupt (it has no format_version). {remedy}")
    check_format_version(values, path)
    for key in required_keys:
        if key not in values:
            raise CorruptFileError(f"{path} is corrupt (it has no {key}). {remedy}")
    return values


def check_format_version(values: dict[str, Any], path: Path) -> None:
    """Raise a `StorageError` if the `values` read from `path` come from a later release."""
    if values["format_version"] > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {values['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade hybrid-search."
        )


def _compute_checksum(arrays: dict[str, np.ndarray], json_text: str) -> str:
    """Return the CRC-32 of the header text and of every array's name, dtype, shape and data."""
    checksum = zlib.crc32(json_text.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"


def serialize_safetensors(arrays: dict[str, np.ndarray], values: dict[str, Any]) -> bytes:
    """Return a safetensors file with JSON in its header, so that one rename replaces both.

    Args:
        arrays: The arrays, by name.
        values: JSON values. `format_version` is added to them.
    """
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    json_text = json.dumps({"format_version": FORMAT_VERSION, **values})
    # safetensors writes several header entries in random order, and identical runs must give
    # identical files, so the checksum and the JSON are joined into one entry.
    header = {_HEADER_KEY: f"{_compute_checksum(arrays, json_text)} {json_text}"}
    return safetensors.numpy.save(arrays, header)


def read_safetensors(path: Path, remedy: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read a file that `serialize_safetensors` produced, and verify its checksum.

    Args:
        path: The file to read.
        remedy: A sentence for the error message that tells the user how to recover.

    Returns:
        The arrays by name, and the JSON values.

    Raises:
        CorruptFileError: If the file cannot be parsed or its checksum does not match.
        StorageError: If the file cannot be read, or a later release wrote it.
    """
    try:
        # `safetensors.safe_open` would hide the errno of a failed read.
        content = read_bytes(path)
        arrays = dict(sorted(safetensors.numpy.load(content).items()))
    except (safetensors.SafetensorError, OSError) as error:
        raise CorruptFileError(f"{path} is corrupt ({error}). {remedy}") from None
    header_end = _HEADER_SIZE_BYTES + int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
    header = json.loads(content[_HEADER_SIZE_BYTES:header_end]).get("__metadata__") or {}
    checksum, _, json_text = header.get(_HEADER_KEY, "").partition(" ")
    if checksum != _compute_checksum(arrays, json_text):
        raise CorruptFileError(f"{path} is corrupt (its checksum does not match). {remedy}")
    values = json.loads(json_text)
    check_format_version(values, path)
    return arrays, values
