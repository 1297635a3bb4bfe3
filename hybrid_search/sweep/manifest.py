"""The definition of a sweep, as its `sweep.json` stores it."""

import dataclasses
import json
import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from hybrid_search._utils.env_interpolation import has_interpolations
from hybrid_search._utils.retry import list_directory
from hybrid_search.analysis.objectives import Objective
from hybrid_search.config.compose import find_explicit_overrides, get_group_choices
from hybrid_search.config.default_rule import AutoChoice
from hybrid_search.config.overrides import ExplicitOverrides, parse_overrides
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.settings.base import flatten_dict, unflatten_dict
from hybrid_search.storage.files import FORMAT_VERSION, PROGRESS_FILE, read_bytes, write_atomically
from hybrid_search.storage.migrations.sweep_recovery import migrate_rebuilt_base_configs
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.storage.sweep_manifest import (
    MANIFEST_FILE,
    MigrationInputs,
    SweepIdentity,
    read_sweep_manifest,
)
from hybrid_search.sweep.identity import ACCEPT_KEY, drop_outputs
from hybrid_search.sweep.space.dimension import Dimension
from hybrid_search.sweep.space.search_space import SEED_KEYS, ConditionalSpace, SearchSpace
from hybrid_search.sweep.storage_url import find_passwords

log = logging.getLogger(__name__)

_STORED_HYDRA_KEYS = ("launcher", "callbacks", "job.env_set", "job.chdir", "output_subdir")
_MANIFEST_PREFIX = b'{\n  "format_version"'
_SWEEP_FILE_PATTERNS = (
    MANIFEST_FILE,
    "study.db",
    "results.csv",
    "best.yaml",
    "spent.json",
    "own_settings.json",
    PROGRESS_FILE,
    "holdout",
    "trial-*",
)
_IDENTITY_KEY_BY_GROUP = {"algo": "algo.name", "env": "env.id"}
"""The groups whose choice can be recognized in a run's settings, and by which setting."""


@dataclass(frozen=True, kw_only=True)
class SweepManifest:
    """Everything that defines a sweep.

    Attributes:
        space: The search space.
        sweeper: The unresolved settings under `hydra.sweeper`.
        hydra: How runs are launched, by dotted key under `hydra`.
        groups: The choice of each config group that is not swept.
        id: Distinguishes this sweep's study from others in a shared Optuna storage.
        identity: The user's code, the working directory and the sweep file.
        seeds: The seeds of every trial, or None until they have been determined.
        objective: The objective, or None until it has been determined.
        inferred_sweeper: If `sweeper` is incomplete, estimates of the settings that it lacks.
        source_format_version: The storage format in which the sweep began, for the migrations.
        notices: The migrations' caveats about the ranking. They are not stored in `sweep.json`.
    """

    space: SearchSpace
    sweeper: dict[str, Any]
    hydra: dict[str, Any]
    groups: dict[str, str]
    id: str
    identity: SweepIdentity = field(default_factory=SweepIdentity)
    seeds: list[int] | None = None
    objective: Objective | None = None
    inferred_sweeper: dict[str, Any] = field(default_factory=dict)
    source_format_version: int = FORMAT_VERSION
    notices: list[str] = field(default_factory=list)

    @classmethod
    def from_config(cls, config: DictConfig, space: SearchSpace) -> Self:
        """Create the manifest of a new sweep from its composed config and its search space."""
        hydra_values: Any = OmegaConf.to_container(config.hydra)
        job_values = hydra_values["job"]
        # Hydra has copied the values of these variables into `env_set`. Store references instead.
        for name in job_values["env_copy"]:
            job_values["env_set"][name] = f"${{oc.env:{name}}}"
        for name, value in job_values.items():
            hydra_values[f"job.{name}"] = value
        sweeper = hydra_values["sweeper"]
        sweeper.pop("_target_", None)
        group_choices = get_group_choices(config.hydra, config)
        return cls(
            space=space,
            sweeper=sweeper,
            hydra={key: hydra_values[key] for key in _STORED_HYDRA_KEYS},
            groups=space.get_shared_group_choices(group_choices),
            id=secrets.token_hex(4),
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Create a manifest from the result of `read_sweep_manifest`."""
        space = SearchSpace(
            dimensions={key: Dimension.from_json(item) for key, item in data["dimensions"].items()},
            swept_groups=data["swept_groups"],
            fixed_overrides=data["fixed_overrides"],
            base_configs=data["base_configs"],
            conditional_spaces=list(map(ConditionalSpace.from_json, data["conditional_spaces"])),
            unused_keys=data["unused_keys"],
            auto_choices={
                name: [AutoChoice(**item) for item in items]
                for name, items in data.get("auto_choices", {}).items()
            },
        )
        return cls(
            space=space,
            sweeper=data["sweeper"],
            hydra=data["hydra"],
            groups=data["groups"],
            id=data["id"],
            identity=SweepIdentity.from_json(data),
            seeds=data["seeds"],
            objective=Objective.from_manifest(data),
            inferred_sweeper=data.get("inferred_sweeper", {}),
            source_format_version=data["source_format_version"],
            notices=data["notices"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `sweep.json`, without passwords and single-use options."""
        assert self.objective is not None
        space = self.space
        storage_url = self.sweeper["storage"]
        if not storage_url or find_passwords(storage_url):
            storage_url = None
        sweeper = self.sweeper | {"storage": storage_url, "retry_failed": False, "dry_run": False}
        return {
            "format_version": FORMAT_VERSION,
            "source_format_version": self.source_format_version,
            **self.objective.to_manifest(),
            "swept": space.keys,
            "seeds": self.seeds,
            "dimensions": {key: dimension.to_json() for key, dimension in space.dimensions.items()},
            "conditional_spaces": [item.to_json() for item in space.conditional_spaces],
            "unused_keys": space.unused_keys,
            "auto_choices": {
                name: [choice._asdict() for choice in choices]
                for name, choices in space.auto_choices.items()
            },
            "swept_groups": space.swept_groups,
            "fixed_overrides": _drop_accept_key(space.fixed_overrides),
            "groups": self.groups,
            "sweeper": sweeper,
            "hydra": self.hydra,
            "id": self.id,
            **self.identity.to_json(),
            "base_configs": {
                name: config if isinstance(config, str) else _drop_accept_key(config)
                for name, config in space.base_configs.items()
            },
        }

    def save(self, directory: Path) -> None:
        """Write `sweep.json` in `directory`."""
        manifest = dataclasses.replace(self, identity=drop_outputs(self.identity))
        write_atomically(directory / MANIFEST_FILE, json.dumps(manifest.to_dict(), indent=2) + "\n")

    def get_explicit_overrides(self, config: DictConfig) -> ExplicitOverrides:
        """Return what the user set in `config`, including through `hydra.sweeper.params`."""
        space = self.space
        explicit = find_explicit_overrides(config.hydra)
        # `self.groups` omits the swept groups, which have no single choice.
        groups = {
            group: choice for group, choice in explicit.groups.items() if group in self.groups
        }
        for key, line in space.fixed_overrides.items():
            if key in self.groups:
                groups[key] = line.partition("=")[2]
        keys = {*explicit.keys, *space.fixed_overrides, *space.dimensions}
        keys -= {*groups, *space.swept_groups}
        if space.seeds:
            keys.add("seed")
        if "hydra/sweeper/sampler" in groups:
            keys.add("hydra.sweeper.sampler")
        return ExplicitOverrides(frozenset(keys), groups)


def is_grid_sweep(sweeper: dict[str, Any]) -> bool:
    """Return whether the settings under `hydra.sweeper` select the grid sampler."""
    return sweeper["sampler"].get("_target_", "").endswith("GridSampler")


def load_manifest(
    directory: Path, command_manifest: SweepManifest | None = None
) -> SweepManifest | None:
    """Load the manifest of the sweep in `directory`.

    Args:
        directory: The sweep directory.
        command_manifest: The manifest of the command that is being run, if any. With it, a missing
            or corrupt `sweep.json` is rebuilt from the command and the stored runs.

    Returns:
        The manifest, or None if there is a command and no run has started in `directory`.

    Raises:
        ConfigError: If the sweep would overwrite a file that no sweep wrote, or the stored sweep
            cannot be continued.
        CorruptFileError: If `sweep.json` is missing or corrupt and there is no command.
    """
    if command_manifest is None:
        inputs = MigrationInputs(_parse_value, partial(_iter_run_configs, directory))
        return SweepManifest.from_dict(read_sweep_manifest(directory, inputs))

    has_runs = any(map(_list_run_paths, list_directory(directory, "trial-*")))
    inputs = MigrationInputs(
        _parse_value,
        partial(_iter_run_configs, directory),
        command_groups=command_manifest.space.swept_groups,
        command_base_configs=command_manifest.space.base_configs,
    )
    try:
        data = read_sweep_manifest(directory, inputs if has_runs else None)
    except CorruptFileError:
        if any(_iter_run_configs(directory)):
            manifest_path = directory / MANIFEST_FILE
            log.warning(f"{manifest_path} is missing or corrupt, so it is rebuilt from the runs.")
            return _rebuild_manifest(directory, command_manifest)
        _check_no_conflicting_files(directory)
        return None
    return SweepManifest.from_dict(data) if has_runs else None


def _drop_accept_key(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != ACCEPT_KEY}


def _parse_value(text: str) -> Any:
    """Parse one value in Hydra's override grammar. Any other text is returned as it is."""
    try:
        (override,) = parse_overrides([f"value={text}"])
    except HydraException:
        return text
    return text if override.is_sweep_override() else override.value()


def _check_no_conflicting_files(directory: Path) -> None:
    """Raise `ConfigError` if a directory without a valid manifest has files that a sweep writes."""
    manifest_path = directory / MANIFEST_FILE
    if manifest_path.is_file():
        prefix = read_bytes(manifest_path)[: len(_MANIFEST_PREFIX)]
        if _MANIFEST_PREFIX.startswith(prefix):
            return  # It is a truncated manifest, so the other files are a sweep's too.
    for pattern in _SWEEP_FILE_PATTERNS:
        for path in directory.glob(pattern):
            raise ConfigError(
                f"{path} belongs to no sweep. Choose another hydra.sweep.dir."
            ) from None


def _list_run_paths(trial_path: Path) -> list[Path]:
    return list_directory(trial_path, "seed-*")


def _iter_run_configs(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield one readable run config per trial, as it was before the run was extended."""
    for trial_path in list_directory(directory, "trial-*"):
        for run_path in _list_run_paths(trial_path):
            run_directory = RunDirectory(run_path)
            try:
                original = next(iter(run_directory.list_archived_results()), run_directory)
                run_config = original.read_config()
            except ConfigError, CorruptFileError:
                continue
            yield run_config
            break


def _rebuild_manifest(directory: Path, command_manifest: SweepManifest) -> SweepManifest:
    """Combine the command's space and seeds with the default values that the runs had."""
    space = command_manifest.space
    base_configs = dict(space.base_configs)
    if all(group in _IDENTITY_KEY_BY_GROUP for group in space.swept_groups):
        identity_keys = [_IDENTITY_KEY_BY_GROUP[group] for group in space.swept_groups]
        run_configs = [flatten_dict(config) for config in _iter_run_configs(directory)]
        for name, base_config in space.base_configs.items():
            if isinstance(base_config, dict):
                base_configs[name] = _rebuild_base_config(base_config, run_configs, identity_keys)
    base_configs = migrate_rebuilt_base_configs(
        base_configs, directory, swept_keys=space.keys, fixed_keys=space.fixed_overrides
    )
    space = dataclasses.replace(space, base_configs=base_configs, auto_choices={})
    return dataclasses.replace(command_manifest, space=space, groups={})


def _rebuild_base_config(
    base_config: dict[str, Any], flat_run_configs: list[dict[str, Any]], identity_keys: list[str]
) -> dict[str, Any]:
    """Take the values of the first run that agrees with `base_config` on `identity_keys`."""
    flat_base_config = flatten_dict(base_config)
    # A run's config has only the resolved values of interpolations, and only its own seed.
    command_values = {
        key: value
        for key, value in flat_base_config.items()
        if has_interpolations(value) or key in SEED_KEYS
    }
    for run_config in flat_run_configs:
        if all(run_config[key] == flat_base_config.get(key) for key in identity_keys):
            return unflatten_dict(run_config | command_values, {"env": {"kwargs": {}}})
    return base_config
