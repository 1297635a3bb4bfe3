"""The trial and run directories, which are the source of truth for a sweep's results.

Every run is checked against the settings that it should have before its results are used.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid_search._utils.retry import list_directory, path_exists, retry_transient_errors
from hybrid_search.analysis.constraints import Constraint
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.envs.fingerprint import compute_digest
from hybrid_search.errors import ConfigError, CorruptFileError, DirectoryLockedError
from hybrid_search.storage.files import translate_write_errors, write_atomically
from hybrid_search.storage.locking import lock_directory
from hybrid_search.storage.migrations.sweep_trials import has_resolved_secrets
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.resume import diff_configs, find_archived_result, format_change

logger = logging.getLogger(__name__)

_QUARANTINE_DIRECTORY = "set-aside"
_PRUNED_MARKER = "pruned"


def format_trial_name(number: int) -> str:
    """Return the name of the directory of the trial with `number`."""
    return f"trial-{number:04d}"


def format_holdout_subdir(number: int) -> str:
    """Return the directory of a trial's holdout runs, relative to the sweep directory."""
    return f"holdout/{format_trial_name(number)}"


def format_run_name(seed: int) -> str:
    """Return the name of the directory of a trial's run with `seed`."""
    return f"seed-{seed}"


def has_runs(sweep_directory: Path) -> bool:
    """Return whether any run has been started in `sweep_directory`."""
    trial_paths = list_directory(sweep_directory, "trial-*")
    return any(list_directory(path, "seed-*") for path in trial_paths)


def quarantine_path(sweep_directory: Path, path: Path, cause: object) -> None:
    """Move a file or directory of a sweep into `set-aside/`, so that no data is ever deleted.

    Args:
        sweep_directory: The directory that contains `path`.
        path: The file or directory to move.
        cause: An error or a message. Its first sentence is logged.
    """
    base = sweep_directory / _QUARANTINE_DIRECTORY / path.relative_to(sweep_directory)
    candidates = (base.with_name(f"{base.name}.{index}") for index in itertools.count(1))
    destination = next(candidate for candidate in candidates if not path_exists(candidate))
    with translate_write_errors(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.replace(destination)
    first_sentence = str(cause).partition(". ")[0].rstrip(".")
    logger.warning(f"Moved {path} to {destination}: {first_sentence}.")


def read_verified_config(run_directory: RunDirectory) -> dict[str, Any]:
    """Read a run's config, and check that it was not edited after the run finished.

    An edited config would attribute the run's scores to other settings.

    Raises:
        ConfigError: If the directory has no run config.
        CorruptFileError: If the config is corrupt, or differs from the one in the run's metadata.
    """
    config = run_directory.read_config()
    trained_config = None
    if path_exists(run_directory.summary_path):
        with suppress(CorruptFileError):
            trained_config = run_directory.read_metadata().get("settings")
    if trained_config and (changed_keys := diff_configs(trained_config, config)):
        raise CorruptFileError(
            f"{changed_keys[0]} in its {run_directory.config_path.name} differs from the value "
            "that the run was trained with"
        )
    return config


@dataclass(frozen=True, kw_only=True)
class RunOutcome:
    """How a run ended. If both attributes are None, the run still has to be trained.

    Attributes:
        finished_run: The run, if it has finished.
        failure: The run's failure report, if it has failed.
    """

    finished_run: Run | None = None
    failure: str | None = None


class TrialStore:
    """Loads the runs in a sweep directory, and records which trials are pruned.

    Args:
        sweep_directory: The directory that contains the trial directories.
        constraints: The sweep's constraints. A decision to prune holds only under the same ones.
    """

    def __init__(self, sweep_directory: Path, constraints: Sequence[Constraint] = ()) -> None:
        self._sweep_directory = sweep_directory
        self._pruned_marker = _PRUNED_MARKER
        if constraints:
            self._pruned_marker += f"-{compute_digest(','.join(map(str, constraints)))}"

    def is_pruned(self, number: int) -> bool:
        """Return whether a pruner has stopped the trial with `number`."""
        return path_exists(self._get_pruned_marker(number))

    def mark_pruned(self, number: int) -> None:
        """Record that a pruner has stopped the trial with `number`."""
        write_atomically(self._get_pruned_marker(number), "The pruner stopped this trial.\n")

    def load_outcome(self, run_directory: RunDirectory, config: dict[str, Any]) -> RunOutcome:
        """Load the outcome of the run with the settings `config`.

        Whatever is corrupt or has other settings is quarantined first: single files if that is
        enough, and otherwise the whole run directory.
        """
        return retry_transient_errors(lambda: self._load_or_quarantine(run_directory, config))

    def _load_or_quarantine(
        self, run_directory: RunDirectory, config: dict[str, Any]
    ) -> RunOutcome:
        if not path_exists(run_directory.path):
            return RunOutcome()
        is_finished = path_exists(run_directory.summary_path)
        try:
            # A job left by a killed sweep may still be training, and its files must not be moved.
            with nullcontext() if is_finished else lock_directory(run_directory.path):
                return self._verify_and_load(run_directory, config)
        except DirectoryLockedError:
            return RunOutcome(finished_run=_load_archived_run(run_directory, config))
        except (ConfigError, CorruptFileError) as error:
            quarantine_path(self._sweep_directory, run_directory.path, error)
            return RunOutcome()

    def _get_pruned_marker(self, number: int) -> Path:
        return self._sweep_directory / format_trial_name(number) / self._pruned_marker

    def _verify_and_load(self, run_directory: RunDirectory, config: dict[str, Any]) -> RunOutcome:
        """Load the outcome, and raise an error if the whole directory is unusable."""
        if conflicting_file := run_directory.find_conflicting_file():
            raise ConfigError(f"its {conflicting_file.name} was not written by a run")
        if not path_exists(run_directory.config_path):
            return RunOutcome()
        stored_config = read_verified_config(run_directory)
        if changed_keys := diff_configs(stored_config, config):
            if archived_run := _load_archived_run(run_directory, config):
                return RunOutcome(finished_run=archived_run)
            change = format_change(changed_keys[0], stored_config, config)
            raise ConfigError(f"it contains a run with {change}")
        if has_resolved_secrets(stored_config, config):
            run_directory.write_config(config)
        self._read_or_quarantine(run_directory.metadata_path, run_directory.read_metadata)
        if self._read_or_quarantine(run_directory.summary_path, run_directory.read_summary):
            return RunOutcome(finished_run=Run.load(run_directory.path))
        if failure := run_directory.read_failure():
            return RunOutcome(failure=failure)
        self._verify_checkpoint(run_directory, config)
        return RunOutcome()

    def _verify_checkpoint(self, run_directory: RunDirectory, config: dict[str, Any]) -> None:
        """Quarantine corrupt checkpoints, and check the newest intact one against the run."""
        for path in (run_directory.checkpoint_path, run_directory.previous_checkpoint_path):
            if not path_exists(path):
                continue
            checkpoint = self._read_or_quarantine(path, run_directory.read_checkpoint)
            if checkpoint is None:
                continue
            if changed_keys := diff_configs(checkpoint["settings"] or config, config):
                raise ConfigError(f"its checkpoint has a different {changed_keys[0]}")
            # This raises an error if the log lacks rows that the checkpoint covers.
            run_directory.read_metrics(checkpoint["metrics_size"], required_key="eval_return")
            return

    def _read_or_quarantine[T](self, path: Path, read_file: Callable[[], T]) -> T | None:
        """Return `read_file()`, or quarantine `path` and return None if it is corrupt."""
        try:
            return read_file()
        except CorruptFileError as error:
            quarantine_path(self._sweep_directory, path, error)
            return None


def _load_archived_run(run_directory: RunDirectory, config: dict[str, Any]) -> Run | None:
    """Load the result that the run had with `config`, if the user has extended it since."""
    archived_directory = find_archived_result(config, run_directory)
    return Run.load(archived_directory.path) if archived_directory else None
