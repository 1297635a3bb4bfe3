"""The files of a run directory, which are the only record of a run."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml

from hybrid_search._utils.retry import list_directory, path_exists
from hybrid_search._utils.state import StateDict
from hybrid_search._utils.working_directory import locate_working_directory
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.storage import blobs, metrics_log
from hybrid_search.storage.checkpoint import (
    assemble_checkpoint,
    get_blob_digests,
    serialize_checkpoint,
)
from hybrid_search.storage.code_version import CodeVersion
from hybrid_search.storage.files import (
    FORMAT_VERSION,
    read_bytes,
    read_json,
    read_safetensors,
    translate_write_errors,
    write_atomically,
)
from hybrid_search.storage.locking import is_locked
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.migrations import run_v1, run_v2
from hybrid_search.storage.migrations.settings import find_dropped_settings, migrate_settings

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONFIG_HEADER = "# The settings of this directory's run, written by hybrid-search.\n"
_ARCHIVE_SUFFIX = "-steps"
_REQUIRED_CONFIG_KEYS = {
    "algo": "name",
    "env": "id",
    "stop": "max_env_steps",
    "eval": "episodes",
    "tracker": "name",
}
"""One key of each group. `tracker` is the last group in the file, so a truncated file lacks it."""
_REQUIRED_METADATA_KEYS = ("groups", "settings", "envs")
_REQUIRED_SUMMARY_KEYS = (
    "seed",
    "reward_threshold",
    "final_return",
    "final_return_std",
    "iterations",
    "env_steps",
    "train_seconds",
)


class _YamlDumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Also quotes strings such as `1e3`, which Hydra reads as numbers though YAML 1.1 does not."""


_YamlDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def to_yaml(values: dict[str, Any]) -> str:
    """Serialize settings as YAML that both PyYAML and Hydra read back unchanged."""
    return yaml.dump(values, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True)


class RunDirectory:
    """Reads and writes the files of one run. Every read returns data in the current format.

    Args:
        path: The directory, which need not exist yet.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config_path = self.path / "config.yaml"
        self.metadata_path = self.path / "run.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.previous_checkpoint_path = self.path / "checkpoint.previous.safetensors"
        self.blob_directory = self.path / "checkpoint-blobs"
        self.policy_path = self.path / "policy.safetensors"
        self.best_policy_path = self.path / "best.safetensors"
        self.curve_path = self.path / "curve.png"
        self.summary_path = self.path / "summary.json"
        """The summary is written last, so a run is finished if and only if it exists."""
        self.failure_path = self.path / "failure.txt"
        self.archive_path = self.path / "earlier"
        self.wandb_id_path = self.path / "wandb-id.txt"
        self.video_path = self.path / "episode.mp4"
        self.best_video_path = self.path / "best-episode.mp4"

    @property
    def _output_paths(self) -> tuple[Path, ...]:
        """The files that training produces for a finished run."""
        return (
            self.metrics_path,
            self.checkpoint_path,
            self.policy_path,
            self.best_policy_path,
            self.curve_path,
            self.summary_path,
        )

    def find_conflicting_file(self) -> Path | None:
        """Return a file that no run wrote and that a run here would overwrite, if there is one."""
        candidate_paths = [*self._output_paths, self.previous_checkpoint_path]
        if not path_exists(self.config_path):
            candidate_paths = [self.metadata_path, *candidate_paths, self.failure_path]
        elif path_exists(self.checkpoint_path) or path_exists(self.previous_checkpoint_path):
            return None
        elif not self._is_config_generated():
            return self.config_path
        elif path_exists(self.metrics_path):
            # The user may have copied a run's config.yaml into a directory with other files.
            return None if metrics_log.is_metrics_log(self.metrics_path) else self.metrics_path
        return next((path for path in candidate_paths if path_exists(path)), None)

    def _is_config_generated(self) -> bool:
        """Return whether a run, as opposed to the user, wrote `config.yaml`."""
        content = read_bytes(self.config_path)
        if content.startswith(_CONFIG_HEADER.encode()) or path_exists(self.metadata_path):
            return True
        with suppress(ConfigError, CorruptFileError):
            return run_v2.is_generated_config(content, self._parse_config())
        return False

    def _parse_config(self) -> dict[str, Any]:
        """Return the content of `config.yaml` as it is stored."""
        try:
            values = yaml.load(read_bytes(self.config_path), _YAML_LOADER)
        except OSError as error:
            raise ConfigError(
                f"{self.path} is not a run directory: {self.config_path.name}: {error.strerror}."
            ) from None
        except yaml.YAMLError as error:
            reason = " ".join(str(error).split())
            raise CorruptFileError(f"{self.config_path} is corrupt: {reason}") from None
        is_run_config = isinstance(values, dict) and "seed" in values
        for group, key in _REQUIRED_CONFIG_KEYS.items():
            if is_run_config and isinstance(values.get(group), dict) and key in values[group]:
                continue
            if path_exists(self.metrics_path):
                raise CorruptFileError(f"{self.config_path} is corrupt: it has no {group}.{key}.")
            raise ConfigError(
                f"{self.path} is not a run directory: its config.yaml holds no run's settings."
            )
        return values

    def read_config(self) -> dict[str, Any]:
        """Return the run's settings as a nested dict.

        Raises:
            ConfigError: If this is not a run directory.
            CorruptFileError: If `config.yaml` is truncated or cannot be parsed.
        """
        return migrate_settings(self._parse_config())

    def read_removed_settings(self) -> dict[str, Any]:
        """Return, by dotted key, the run's non-null settings that no longer exist.

        Continuing a run rewrites `config.yaml` without them, so `run.json` then records them.
        """
        removed_settings = find_dropped_settings(self._parse_config())
        if removed_settings or not self.read_metadata():
            return removed_settings
        metadata = read_json(self.metadata_path, _REQUIRED_METADATA_KEYS, remedy="")
        return metadata.get("removed_settings") or find_dropped_settings(metadata["settings"])

    def write_config(self, values: dict[str, Any]) -> None:
        """Write the run's settings to `config.yaml`."""
        write_atomically(self.config_path, _CONFIG_HEADER + to_yaml(values))

    def read_metadata(self) -> dict[str, Any]:
        """Return the content of `run.json`, or `{}` if there is none."""
        if not path_exists(self.metadata_path):
            return {}
        remedy = "Delete it to continue without its checks."
        metadata = read_json(self.metadata_path, _REQUIRED_METADATA_KEYS, remedy)
        return metadata | {"settings": migrate_settings(metadata["settings"])}

    def write_metadata(self, metadata: dict[str, Any]) -> None:
        """Write `run.json`."""
        content = json.dumps({"format_version": FORMAT_VERSION, **metadata})
        write_atomically(self.metadata_path, content)

    def read_code_version(self) -> CodeVersion:
        """Return the version of the user's code with which the run has trained."""
        return CodeVersion.from_json(self.read_metadata().get("code"))

    def write_code_version(self, version: CodeVersion) -> None:
        """Replace the version of the user's code in `run.json`."""
        self.write_metadata(self.read_metadata() | {"code": version.to_json()})

    def find_working_directory(self) -> Path | None:
        """Return the directory that the run's relative paths refer to, if it has stored one."""
        try:
            stored = self.read_metadata().get("working_directory")
        except CorruptFileError:  # A policy remains usable without `run.json`.
            return None
        return locate_working_directory(stored, self.path, self.read_code_version().digests)

    def read_summary(self) -> dict[str, Any] | None:
        """Return the content of `summary.json`, or None if the run has not finished."""
        if not path_exists(self.summary_path):
            return None
        remedy = "Delete it and resume the run to rebuild it."
        return run_v1.migrate_summary(read_json(self.summary_path, _REQUIRED_SUMMARY_KEYS, remedy))

    def archive_result(self) -> None:
        """Copy a finished run to `earlier/<env_steps>-steps`, before the run is extended."""
        summary = self.read_summary()
        if not summary:
            return
        destination = self.archive_path / f"{summary['env_steps']}{_ARCHIVE_SUFFIX}"
        if path_exists(destination):
            return
        temporary_directory = self.archive_path / ".partial"
        with translate_write_errors(destination):
            shutil.rmtree(temporary_directory, ignore_errors=True)
            for path in (self.config_path, self.metadata_path, *self._output_paths):
                if path_exists(path):
                    write_atomically(temporary_directory / path.name, read_bytes(path))
            blobs.copy_blobs(
                self.blob_directory,
                temporary_directory / self.blob_directory.name,
                self._read_blob_digests(self.checkpoint_path),
            )
            temporary_directory.replace(destination)

    def list_archived_results(self) -> list[Self]:
        """Return the run directories that `archive_result` created, oldest first."""
        steps_and_paths = []
        for path in list_directory(self.archive_path, f"*{_ARCHIVE_SUFFIX}"):
            env_steps = path.name.removesuffix(_ARCHIVE_SUFFIX)
            if env_steps.isdecimal():
                steps_and_paths.append((int(env_steps), path))
        return [type(self)(path) for _, path in sorted(steps_and_paths)]

    def read_metrics(
        self,
        byte_count: int | None = None,
        *,
        required_key: str = "iteration",
        min_row_count: int = 0,
    ) -> list[MetricsRow]:
        """Return the complete rows of `metrics.jsonl`. The run may still be writing to it.

        Args:
            byte_count: Read only this many bytes from the start of the file.
            required_key: Return only the rows that have this metric.
            min_row_count: The number of rows that the file must have, before that filter.

        Raises:
            CorruptFileError: If the file is shorter than required, or has an invalid line.
        """
        rows = metrics_log.read_rows(self.metrics_path, byte_count, required_key, min_row_count)
        return run_v1.migrate_metrics(rows, self.path)

    def read_last_row(self, required_key: str = "iteration") -> MetricsRow | None:
        """Return the last complete row of `metrics.jsonl` that has `required_key`, if any."""
        return metrics_log.read_last_row(self.metrics_path, required_key)

    def get_state(self) -> str:
        """Return `finished`, `running`, `failed` or `stopped`.

        A `stopped` run was paused, interrupted or killed, and can be resumed.
        """
        if path_exists(self.summary_path):
            return "finished"
        if is_locked(self.path):
            return "running"
        return "failed" if self.read_failure() else "stopped"

    def read_failure(self) -> str | None:
        """Return the content of `failure.txt`, or None if the run has not failed."""
        if not path_exists(self.failure_path) or path_exists(self.summary_path):
            return None
        report = read_bytes(self.failure_path).decode("utf-8", "replace").strip()
        return run_v1.migrate_failure(report or "no cause was recorded")

    def write_checkpoint(self, state: StateDict) -> None:
        """Write a checkpoint, and keep the one that it replaces as the previous checkpoint.

        Its new blobs are written first. Those that neither checkpoint needs are deleted last.
        """
        content, needed_blobs = serialize_checkpoint(state)
        blobs.write_blobs(self.blob_directory, needed_blobs)
        write_atomically(self.checkpoint_path, content, backup_path=self.previous_checkpoint_path)
        unused_digests = blobs.list_blob_digests(self.blob_directory)
        unused_digests -= {blob.digest for blob in needed_blobs}
        if unused_digests:
            unused_digests -= self._read_blob_digests(self.previous_checkpoint_path)
            blobs.delete_blobs(self.blob_directory, unused_digests)

    @staticmethod
    def _read_blob_digests(checkpoint_path: Path) -> set[str]:
        """Return the digests of a checkpoint's blobs. A missing or corrupt checkpoint has none."""
        try:
            _, values = read_safetensors(checkpoint_path, remedy="")
        except CorruptFileError:
            return set()
        return get_blob_digests(values)

    def read_checkpoint(self) -> StateDict | None:
        """Return the state dict of the latest checkpoint, or None if there is no checkpoint.

        Raises:
            CorruptFileError: If the checkpoint cannot be parsed, its checksum does not match, or
                one of its blobs is missing.
        """
        candidate_paths = (self.checkpoint_path, self.previous_checkpoint_path)
        paths = [path for path in candidate_paths if path_exists(path)]
        if not paths:
            return None
        restart_point = "the previous checkpoint" if len(paths) > 1 else "the beginning"
        remedy = f"Delete it and rerun to continue from {restart_point}."
        arrays, values = read_safetensors(paths[0], remedy)
        self._check_blobs_exist(paths, get_blob_digests(values))
        if values["format_version"] == FORMAT_VERSION:
            return assemble_checkpoint(arrays, values, self.blob_directory)
        return run_v2.migrate_checkpoint(arrays, values, self._parse_config, self.read_summary)

    def _check_blobs_exist(self, checkpoint_paths: list[Path], digests: set[str]) -> None:
        """Raise `CorruptFileError` if a blob of the first of `checkpoint_paths` is missing."""
        stored_digests = blobs.list_blob_digests(self.blob_directory) if digests else set()
        if digests <= stored_digests:
            return
        latest_path, *older_paths = checkpoint_paths
        if any(self._read_blob_digests(path) <= stored_digests for path in older_paths):
            remedy = f"delete {latest_path.name} and rerun to continue from the previous checkpoint"
        else:
            names = " and ".join(path.name for path in checkpoint_paths)
            remedy = f"delete {names} and rerun to start from the beginning"
        missing_path = blobs.get_blob_path(self.blob_directory, min(digests - stored_digests))
        raise CorruptFileError(
            f"{latest_path} needs {missing_path}, which is missing. Restore that file, or {remedy}."
        )
