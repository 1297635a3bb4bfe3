"""The directory that the relative paths of a stored run or sweep refer to."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import TypedDict


class StoredWorkingDirectory(TypedDict):
    """The working directory, as `run.json` and `sweep.json` store it.

    Attributes:
        absolute: Its absolute path, which remains valid if only the output directory is moved.
        relative: Its path from the output directory, which remains valid if the project is moved.
    """

    absolute: str
    relative: str


def describe_working_directory(output_directory: Path) -> StoredWorkingDirectory:
    """Return the current working directory in the form in which `output_directory` stores it."""
    working_directory = Path.cwd()
    return StoredWorkingDirectory(
        absolute=str(working_directory),
        relative=os.path.relpath(working_directory, output_directory.resolve()),
    )


def locate_working_directory(
    stored: StoredWorkingDirectory | None, output_directory: Path, file_names: Collection[str]
) -> Path | None:
    """Find a stored working directory, which may have been moved or copied.

    Args:
        stored: What `output_directory` has stored, if anything.
        output_directory: The run or sweep directory.
        file_names: The files that the experiment used. The candidate that has most of them wins.

    Returns:
        The directory, or None if `stored` is None.
    """
    if stored is None:
        return None
    current_directory = Path.cwd()
    moved_directory = (output_directory.resolve() / stored["relative"]).resolve()
    candidates = [Path(stored["absolute"]), moved_directory, current_directory]
    if moved_directory == current_directory:  # In a copy of the project, the copy's files apply.
        candidates.insert(0, current_directory)

    def count_files(directory: Path) -> int:
        return sum((directory / name).exists() for name in file_names)

    return max(filter(Path.is_dir, candidates), key=count_files)


@contextmanager
def enter_working_directory(directory: Path | None) -> Iterator[None]:
    """Resolve relative paths and imports against `directory` in the block, unless it is None."""
    if directory is None or directory == Path.cwd():
        yield
        return
    sys.path.insert(0, str(directory))
    try:
        with chdir(directory):
            yield
    finally:
        with suppress(ValueError):
            sys.path.remove(str(directory))
