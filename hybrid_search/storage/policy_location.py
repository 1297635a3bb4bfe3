"""Which of a run's policy files a path refers to."""

import os
from pathlib import Path
from typing import NamedTuple

from hybrid_search._utils.imports import is_function_reference
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory

LAST_POLICY_MARKER = "prefer_last_policy"
"""A file that makes a run directory refer to its last policy. A sweep with constraints or two
objectives writes it, because `best.safetensors` is selected by the return alone."""


class PolicyLocation(NamedTuple):
    """A policy file and its run.

    Attributes:
        path: The policy file, which may not exist.
        directory: Its run. For a file that was saved or copied under another name, this has the
            path of the file, and so contains none of a run's files.
        is_best: Whether the file is the run's `best.safetensors`.
    """

    path: Path
    directory: RunDirectory
    is_best: bool


def locate_policy(path: str | os.PathLike[str], *, best: bool = True) -> PolicyLocation:
    """Find the policy file that `path` refers to.

    Args:
        path: A run directory or a policy file.
        best: Whether a directory refers to its best policy, as opposed to its last. If it has no
            `best.safetensors`, the last policy is the best that is available. With
            `LAST_POLICY_MARKER`, it always refers to the last.

    Raises:
        ConfigError: If `path` is a `module:function` reference.
    """
    if is_function_reference(path):
        raise ConfigError(
            f"{path} is a function, which has no network to load or export. Clone it into one "
            f"with `hybrid-search train init_from={path}`, and give that run's directory."
        )
    path = Path(path)
    directory = RunDirectory(path.parent)
    if path in (directory.policy_path, directory.best_policy_path):
        best = path == directory.best_policy_path
    else:
        directory = RunDirectory(path)
        if path.is_file():
            return PolicyLocation(path, directory, is_best=False)
        best = best and not (path / LAST_POLICY_MARKER).exists()
    if best and directory.best_policy_path.exists():
        return PolicyLocation(directory.best_policy_path, directory, is_best=True)
    return PolicyLocation(directory.policy_path, directory, is_best=False)
