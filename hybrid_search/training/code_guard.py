"""Compares the user's current code and data with the version that a run or sweep has stored."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_search._utils.working_directory import enter_working_directory
from hybrid_search.errors import CorruptFileError
from hybrid_search.storage.code_version import (
    CodeChangedError,
    CodeVersion,
    format_sources,
    is_inline_source,
)
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.user_code import UserCode, find_references, read_user_code

logger = logging.getLogger(__name__)


def check_same_code(stored: CodeVersion, current: CodeVersion, directory: Path, kind: str) -> None:
    """Check that the results in a directory come from the current version of the user's code.

    Args:
        stored: The version that `directory` has stored.
        current: The current version.
        directory: The run or sweep directory.
        kind: `run` or `sweep`, for the message.

    Raises:
        CodeChangedError: If a source has changed.
    """
    changed_sources = stored.find_changes(current)
    if not changed_sources:
        return
    is_env_changed = not stored.env_sources.isdisjoint(changed_sources)
    raise CodeChangedError(
        f"{directory} holds a {kind} {'on another env' if is_env_changed else 'of other code'}: "
        f"{format_sources(changed_sources)} changed after it started. Undo the change, or choose "
        "another directory. If the change cannot affect results, add accept_code_change=true."
    )


class CodeGuard:
    """Keeps one run from continuing, or from joining its sweep, with another version of the code.

    Args:
        run_directory: The run.
        values: The run's nested settings, with secrets unresolved.
        env_factory: The user's env factory, if any.
        accept_change: Whether the user has declared any change harmless.
        sweep_code: The version of the sweep that has submitted the run, if any.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        values: Mapping[str, Any],
        env_factory: Callable | None,
        *,
        accept_change: bool,
        sweep_code: SweepCode | None,
    ) -> None:
        self._run_directory = run_directory
        self._references = find_references(values)
        self._env_factory = env_factory
        self._accept_change = accept_change
        self._sweep_code = sweep_code
        self._data_sources: set[str] = set()

    def check_sweep_modules(self) -> None:
        """Check the modules before they are imported, so that a faulty edit fails no trial."""
        if self._sweep_code and not self._accept_change:
            modules = UserCode(self._references, self._env_factory).module_version
            check_same_code(self._sweep_code.version, modules, self._sweep_code.directory, "sweep")

    def check_sweep_data(self) -> None:
        """Check the data files again after training, since the final episodes may read them."""
        if self._sweep_code and self._data_sources and not self._accept_change:
            current = UserCode(self._references, self._env_factory).version
            data = current.filter_sources(self._data_sources.__contains__)
            check_same_code(self._sweep_code.version, data, self._sweep_code.directory, "sweep")

    def check_finished_run(self, result_directory: RunDirectory) -> CodeVersion:
        """Check a result that is about to be reused, and return the version to store with it."""
        stored = result_directory.read_code_version()
        if not stored.digests or self._sweep_code:
            return stored
        current = UserCode(self._references, self._env_factory).version
        if not self._accept_change:
            check_same_code(stored, current, self._run_directory.path, "run")
        return stored.merge(current.filter_sources(stored.digests.__contains__))

    def verify_version(self, env_state: Collection[str], *, has_progress: bool) -> CodeVersion:
        """Check the code with which the run is about to train.

        Args:
            env_state: `RunEnvs.modified_state`, which is not part of the identity.
            has_progress: Whether the run continues from a checkpoint.

        Returns:
            The version to store with the run.

        Raises:
            CodeChangedError: If the code differs from that of the checkpoint or of the sweep, or if
                this process has imported an earlier version of it.
        """
        user_code = UserCode(self._references, self._env_factory)
        current = user_code.version.filter_sources(
            lambda source: user_code.get_location(source) not in env_state
        )
        if self._sweep_code:
            current = self._adopt_sweep_version(current, user_code, self._sweep_code)
        self._data_sources = user_code.data_paths.keys() & current.digests.keys()
        stored = self._run_directory.read_code_version() if has_progress else CodeVersion()
        stale_modules = user_code.find_stale_modules()
        if not self._accept_change:
            check_same_code(stored, current, self._run_directory.path, "run")
            if stale_modules:
                raise CodeChangedError(
                    f"{format_sources(stale_modules)} changed after this process imported it, so "
                    "the run would train with the earlier version. Reload it with "
                    "importlib.reload, or restart Python."
                )
        return stored.merge(current)

    def _adopt_sweep_version(
        self, current: CodeVersion, user_code: UserCode, sweep_code: SweepCode
    ) -> CodeVersion:
        """Check `current` against the sweep's version, and add the changes that it has accepted."""
        sweep_version = sweep_code.version
        # A worker receives inline definitions without their source, so the sweep's digests apply.
        # A data file that the sweep does not list has been written since, by a run.
        files = current.filter_sources(
            lambda source: (
                not is_inline_source(source)
                and (source in sweep_version.digests or source not in user_code.data_paths)
            )
        )
        if not self._accept_change:
            check_same_code(sweep_version, files, sweep_code.directory, "sweep")
        return files.merge(sweep_version.filter_sources(current.digests.__contains__))


class SweepCode(NamedTuple):
    """A sweep's directory, and the version of the code that it has stored."""

    directory: Path
    version: CodeVersion


@contextmanager
def enter_run_context(
    run_directory: RunDirectory, *, warn_if_changed: bool = False
) -> Iterator[None]:
    """Resolve relative paths and imports as a stored run did, within the block.

    Args:
        run_directory: The run. Its path must be absolute.
        warn_if_changed: Whether to log a warning if the env's code or data differs from the run's.
    """
    with enter_working_directory(run_directory.find_working_directory()):
        stored = CodeVersion()
        if warn_if_changed:
            with suppress(CorruptFileError):  # A policy remains usable without `run.json`.
                stored = run_directory.read_code_version()
        if stored.env_sources:
            current = read_user_code(run_directory.read_config()).version
            changed_sources = sorted(stored.env_sources.intersection(stored.find_changes(current)))
            if changed_sources:
                logger.warning(
                    f"The env differs from the one that the policy was trained in: "
                    f"{format_sources(changed_sources)} changed."
                )
        yield
