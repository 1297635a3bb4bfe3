"""The files of a run's blobs, such as the chunks of a replay buffer.

A file is named after the digest of its content and written once, so a checkpoint writes only the
blobs that are new.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from hybrid_search._utils.retry import list_directory, path_exists
from hybrid_search._utils.state import Blob
from hybrid_search.errors import CorruptFileError
from hybrid_search.storage.files import (
    read_bytes,
    read_safetensors,
    serialize_safetensors,
    translate_write_errors,
    write_atomically,
)

_SUFFIX = ".safetensors"
_ARRAY_NAME = "array"


def get_blob_path(directory: Path, digest: str) -> Path:
    """Return the path of the blob with that digest."""
    return directory / f"{digest}{_SUFFIX}"


def list_blob_digests(directory: Path) -> set[str]:
    """Return the digests of the blobs in `directory`, which need not exist."""
    return {path.stem for path in list_directory(directory, f"*{_SUFFIX}")}


def write_blobs(directory: Path, blobs: Iterable[Blob]) -> None:
    """Write each blob that `directory` does not have yet."""
    for blob in blobs:
        path = get_blob_path(directory, blob.digest)
        if not path_exists(path):
            write_atomically(path, serialize_safetensors({_ARRAY_NAME: blob.read_array()}, {}))


def copy_blobs(source: Path, destination: Path, digests: set[str]) -> None:
    """Give the directory `destination` those of these blobs that `source` has.

    Blobs never change, so the copies are hard links if the file system has them.
    """
    for digest in digests & list_blob_digests(source):
        source_path = get_blob_path(source, digest)
        destination_path = get_blob_path(destination, digest)
        destination.mkdir(parents=True, exist_ok=True)
        try:
            destination_path.hardlink_to(source_path)
        except OSError:
            write_atomically(destination_path, read_bytes(source_path))


def delete_blobs(directory: Path, digests: Iterable[str]) -> None:
    """Delete the blobs with these digests."""
    with translate_write_errors(directory):
        for digest in digests:
            get_blob_path(directory, digest).unlink(missing_ok=True)


class StoredBlob(Blob):
    """A blob that is read from its file on each request."""

    def __init__(self, directory: Path, digest: str) -> None:
        self._path = get_blob_path(directory, digest)
        self.digest = digest

    def read_array(self) -> np.ndarray:
        """Read the file.

        Raises:
            CorruptFileError: If it is corrupt. It is then renamed, because `write_blobs` would
                otherwise take it for a valid copy.
        """
        remedy = "Restore it from a backup, or rerun to see from where the run can continue."
        try:
            arrays, _ = read_safetensors(self._path, remedy)
        except CorruptFileError:
            with suppress(OSError):
                self._path.replace(self._path.with_suffix(".corrupt"))
            raise
        return arrays[_ARRAY_NAME]
