"""Reads the `sweep.json` of a sweep directory, in the current format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hybrid_search._utils.working_directory import StoredWorkingDirectory
from hybrid_search.errors import CorruptFileError
from hybrid_search.storage.code_version import CodeVersion
from hybrid_search.storage.files import read_json
from hybrid_search.storage.migrations.sweep_v1 import MigrationInputs, migrate_manifest

__all__ = [
    "MANIFEST_FILE",
    "MigrationInputs",
    "SweepIdentity",
    "read_sweep_identity",
    "read_sweep_manifest",
]

MANIFEST_FILE = "sweep.json"

_REQUIRED_KEYS = ("objective", "objective_steps", "swept", "seeds")


@dataclass(frozen=True, kw_only=True)
class SweepIdentity:
    """What identifies a sweep besides its settings. An attribute is None if it is unknown.

    Attributes:
        code: The version of the user's code and data.
        working_directory: The directory that relative paths refer to.
        config_file: The sweep file: a path relative to that directory, or a built-in name.
    """

    code: CodeVersion | None = None
    working_directory: StoredWorkingDirectory | None = None
    config_file: str | None = None

    @classmethod
    def from_json(cls, manifest: dict[str, Any]) -> Self:
        """Take the identity from the content of `sweep.json`."""
        return cls(
            code=CodeVersion.from_json(manifest["code"]) if manifest.get("code") else None,
            working_directory=manifest.get("working_directory"),
            config_file=manifest.get("config_file"),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the entries of `sweep.json` that hold the identity."""
        return {
            "code": self.code.to_json() if self.code else None,
            "working_directory": self.working_directory,
            "config_file": self.config_file,
        }


def read_sweep_identity(directory: Path) -> SweepIdentity:
    """Read only the identity of a sweep. It is unknown if `sweep.json` is missing or corrupt."""
    try:
        return SweepIdentity.from_json(read_json(directory / MANIFEST_FILE, (), remedy=""))
    except CorruptFileError:
        return SweepIdentity()


def read_sweep_manifest(directory: Path, inputs: MigrationInputs | None = None) -> dict[str, Any]:
    """Read a sweep's manifest, and migrate it if it has an earlier format.

    Args:
        directory: The sweep directory.
        inputs: What a migration needs to reconstruct the search space of a sweep that is to be
            continued. Without them, only the objective, the swept keys, the seeds and the notices
            are guaranteed to be present.

    Returns:
        The manifest as plain data.

    Raises:
        CorruptFileError: If the file is missing or corrupt.
        StorageError: If a later release wrote it.
        ConfigError: If the search space cannot be reconstructed from `inputs`, or has a setting
            that can no longer be trained.
    """
    remedy = "Run the sweep's command to write it again."
    manifest = read_json(directory / MANIFEST_FILE, _REQUIRED_KEYS, remedy)
    return migrate_manifest(manifest, directory, inputs)


def is_noisy_gp_sweep(sweeper: Mapping[str, Any]) -> bool:
    """Return whether the settings under `hydra.sweeper` select the sampler `noisy_gp`."""
    return sweeper.get("sampler", {}).get("name") == "noisy_gp"
