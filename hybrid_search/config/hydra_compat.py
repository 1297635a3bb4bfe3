"""The only module that depends on private parts of Hydra and of its Optuna sweeper.

It imports private modules and calls private methods, so any Hydra release may break it.
`tests/config/test_hydra_compat.py` has a contract test for each use.
"""

import copy
import dataclasses
import math
import posixpath
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import hydra._internal.hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.utils import create_config_search_path_from_sources
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from hybrid_search.config.conditional_values import apply_conditional_values
from hybrid_search.config.config_copy import copy_config
from hybrid_search.config.env_ids import find_env_id
from hybrid_search.config.hydra_errors import translate_hydra_errors
from hybrid_search.config.inherited_settings import drop_inapplicable_settings, list_user_keys
from hybrid_search.config.schema_defaults import add_schema_defaults
from hybrid_search.config.yaml_text import decode_yaml, parse_yaml
from hybrid_search.settings.base import format_value
from hybrid_search.settings.run import OPTIMIZER_GROUPS
from hybrid_search.storage.run_directory import RunDirectory

if TYPE_CHECKING:  # A single run never imports Optuna.
    from optuna.distributions import BaseDistribution

CONF_SOURCE = "pkg://hybrid_search_conf"
SWEEPS_SOURCE = "pkg://hybrid_search_sweeps"
DEFAULTS_PROVIDER = "hybrid-search defaults"
"""The provider name of the defaults that this package puts into Hydra's ConfigStore."""

_LIBRARY_PROVIDERS = ("hydra", "optuna_sweeper", "submitit_launcher", DEFAULTS_PROVIDER)
_MAX_CACHE_ENTRIES = 256
_ALGORITHM_KEY_PREFIXES = tuple(f"{group}." for group in ("algo", *OPTIMIZER_GROUPS))
_NO_PAUSE = (math.inf, math.inf)


# Loading configs


@dataclasses.dataclass(kw_only=True)
class _LoadedFile(ConfigResult):
    """A parsed config file or ConfigStore entry.

    Attributes:
        version: A value that is equal for two loads only if their content is equal.
        is_static: Whether merging the file gives the same result in any environment.
    """

    version: object
    is_static: bool


# The second item keeps a ConfigStore entry alive, so that its `id` in the key stays unique.
_loaded_files: dict[Hashable, tuple[_LoadedFile, object]] = {}
# The second item has the keys that the user's files set.
_merged_configs: dict[Hashable, tuple[DictConfig, set[str]]] = {}


def _add_cache_entry[T](cache: dict[Hashable, T], key: Hashable, value: T) -> T:
    """Store and return `value`. A full cache is emptied first."""
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


class _CachingRepository(ConfigRepository):
    """A repository that reads a file on every load, but parses each content once per process.

    It also has a config `env/ID` for each Gymnasium id, which is `env/gym` with that `id`.
    """

    def config_exists(self, config_path: str) -> bool:
        return super().config_exists(config_path) or find_env_id(config_path) is not None

    def load_config(self, config_path: str) -> _LoadedFile | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None:
            env_id = find_env_id(config_path)
            return self._create_env_file(env_id) if env_id else None
        content = _read_content(source, config_path)
        content_key = content if isinstance(content, bytes) else id(content)
        key = (source.full_path(), source.provider, config_path, content_key)
        file, _ = _loaded_files.get(key) or _add_cache_entry(
            _loaded_files, key, (self._parse_file(source, config_path, content), content)
        )
        # Composition modifies both the values and the entries of the defaults list.
        defaults_list = list(map(copy.copy, file.defaults_list or ()))
        if not _is_builtin(file):
            self._move_self_after_builtin_bases(defaults_list, config_path)
        return dataclasses.replace(
            file, config=copy_config(file.config), defaults_list=defaults_list
        )

    def _create_defaults_list(self, config_path: str, defaults: ListConfig) -> list[Any]:
        entries: list[Any] = super()._create_defaults_list(config_path, defaults)
        for entry in entries:
            # Hydra reads `env: ALE/Pong-v5` as a choice of the group `env/ALE`.
            group = getattr(entry, "original_group", None)
            env_id = group and find_env_id(f"{entry.group}/{entry.value}".lstrip("/"))
            if env_id and not self.group_exists(entry.group.lstrip("/")):
                entry.group, entry.value = group, env_id
                entry.normalized_shorthand, entry.original_group = False, None
        return entries

    def _create_env_file(self, env_id: str) -> _LoadedFile:
        file = self.load_config("env/gym")
        assert file is not None
        OmegaConf.update(file.config, "id", env_id)
        return dataclasses.replace(file, version=(file.version, env_id))

    def _parse_file(self, source: ConfigSource, config_path: str, content: object) -> _LoadedFile:
        if source.scheme() == "file":
            result = self._parse_user_file(source, config_path, cast(bytes, content))
        else:
            result = cast(ConfigResult, super().load_config(config_path))
        # OmegaConf resolves an interpolation when it merges another value into it. The built-in
        # ones give strings, which the merge replaces.
        is_static = _is_builtin(result) or "${" not in str(result.config)
        return _LoadedFile(**vars(result), version=object(), is_static=is_static)

    def _parse_user_file(
        self, source: ConfigSource, config_path: str, content: bytes
    ) -> ConfigResult:
        file_name = str(Path(source.path, source._normalize_file_name(config_path)))
        text = decode_yaml(content, file_name)
        config = parse_yaml(text, file_name)
        defaults = self._extract_defaults_list(config_path, config)
        return ConfigResult(
            provider=source.provider,
            path=source.full_path(),
            config=config,
            header=source._get_header_dict(text),
            defaults_list=self._create_defaults_list(config_path, defaults),
        )

    def _move_self_after_builtin_bases(self, entries: list[Any], config_path: str) -> None:
        """Reorder `[_self_, config]` in place, or the base would replace the user's values."""
        for index in range(len(entries) - 1):
            if not entries[index].is_self():
                continue
            directory = posixpath.dirname(config_path)
            later_paths = [getattr(entry, "path", None) for entry in entries[index + 1 :]]
            if any(path and self._is_builtin_path(directory, path) for path in later_paths):
                entries[index], entries[index + 1] = entries[index + 1], entries[index]

    def _is_builtin_path(self, directory: str, path: str) -> bool:
        config_path = posixpath.join(directory, path).lstrip("/")
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        return source is not None and source.full_path() in (CONF_SOURCE, SWEEPS_SOURCE)


def _read_content(source: ConfigSource, config_path: str) -> object:
    """Return the bytes of a config file, or an object that is replaced when the config is."""
    file_name = source._normalize_file_name(config_path)
    match source.scheme():
        case "file":
            return Path(source.path, file_name).read_bytes()
        case "pkg":
            return cast(Any, source)._get_resources().joinpath(file_name).read_bytes()
        case "structured":
            return ConfigStore.instance()._load(file_name)
    return object()  # The source of another Hydra plugin, which is parsed on every load.


def _is_builtin(file: ConfigResult) -> bool:
    return file.provider in _LIBRARY_PROVIDERS or file.path in (CONF_SOURCE, SWEEPS_SOURCE)


class SweepConfigLoader(ConfigLoaderImpl):
    """Hydra's config loader, with a cache of parsed and merged files, and with these additions.

    It applies the `_when_` section of each file. It adds the settings that the files omit and for
    which the schema has a default, so that they can be overridden with or without `+`. And it lets
    a sweep override settings of any algorithm or optimizer: Hydra first applies a sweep's fixed
    overrides to a single config, although they may belong to another of the swept choices. Such
    keys are checked when each job is composed. Finally, it drops the inherited settings that a
    user's algorithm does not have.
    """

    def __init__(self, config_search_path: ConfigSearchPath) -> None:
        """Create a loader that searches `config_search_path`."""
        super().__init__(config_search_path)
        self.repository = _CachingRepository(config_search_path)
        self._user_file_keys: set[str] = set()

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        files = [cast(_LoadedFile, repo.load_config(entry.config_path or "")) for entry in defaults]
        key = tuple(
            (file.version, entry.package, entry.parent, entry.primary)
            for file, entry in zip(files, defaults, strict=True)
        )
        merge_result = _merged_configs.get(key)
        if merge_result is None:
            group_choices = _find_group_choices(defaults)
            user_keys: set[str] = set()
            for file, entry in zip(files, defaults, strict=True):
                # `repo` keeps its copy for this composition only, so it can be edited in place.
                apply_conditional_values(file.config, group_choices)
                if not _is_builtin(file):
                    user_keys.update(list_user_keys(file.config, entry.package, entry.config_path))
            merge_result = (super()._compose_config_from_defaults_list(defaults, repo), user_keys)
            if all(file.is_static for file in files):
                _add_cache_entry(_merged_configs, key, merge_result)
        merged_config, self._user_file_keys = merge_result
        config = copy_config(merged_config)
        add_schema_defaults(config)
        return config

    def _load_configuration_impl(self, **kwargs: Any) -> DictConfig:  # type: ignore[override]
        kwargs["parsed_overrides"] = list(map(_allow_existing_key, kwargs["parsed_overrides"]))
        if kwargs["run_mode"] == RunMode.MULTIRUN:
            kwargs["parsed_overrides"] = list(map(_allow_missing_key, kwargs["parsed_overrides"]))
        config = super()._load_configuration_impl(**kwargs)
        overridden_keys = {override.key_or_group for override in kwargs["parsed_overrides"]}
        drop_inapplicable_settings(config, self._user_file_keys | overridden_keys)
        return config


def _find_group_choices(defaults: list[ResultDefault]) -> dict[str, str]:
    """Return the choice of each group in a defaults list. Hydra records them only afterwards."""
    group_choices = {}
    for default in defaults:
        config_path = default.config_path or ""
        group, _, choice = config_path.rpartition("/")
        if default.override_key == "env":  # A Gymnasium id may contain a slash.
            group, _, choice = config_path.partition("/")
        # A file may be included as the base of another choice, of this group or of another one.
        is_base_in_group = (default.parent or "").rpartition("/")[0] == group
        is_base_elsewhere = default.package not in ("", group.replace("/", "."))
        if not (is_base_in_group or is_base_elsewhere):
            group_choices[group] = choice
    return group_choices


def _allow_existing_key(override: Override) -> Override:
    """Turn `+key=value` into `++key=value`, because the schema's defaults may have added the key.

    A key without a dot is unchanged: it may be a config group, which does not accept `++`.
    """
    if override.type == OverrideType.ADD and "." in override.key_or_group:
        return dataclasses.replace(override, type=OverrideType.FORCE_ADD)
    return override


def _allow_missing_key(override: Override) -> Override:
    """Turn `key=value` into `++key=value` if the key belongs to an algorithm or an optimizer."""
    is_algorithm_key = override.key_or_group.startswith(_ALGORITHM_KEY_PREFIXES)
    if is_algorithm_key and override.type == OverrideType.CHANGE:
        return dataclasses.replace(override, type=OverrideType.FORCE_ADD)
    return override


def install_config_loader() -> None:
    """Make `hydra.main` use `SweepConfigLoader`."""
    hydra._internal.hydra.ConfigLoaderImpl = SweepConfigLoader  # type: ignore[misc]


def create_config_loader(sources: Sequence[str]) -> SweepConfigLoader:
    """Create a loader that searches `sources`, which are `pkg://` or `file://` URIs."""
    return SweepConfigLoader(create_config_search_path_from_sources(sources))


def recreate_config_loader(hydra_node: Any) -> SweepConfigLoader:
    """Create a loader with the search path recorded in the `hydra` node of a composed config."""
    sources = hydra_node.runtime.config_sources
    return create_config_loader([f"{source.schema}://{source.path}" for source in sources])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigFile:
    """One of the files from which a config was composed.

    Attributes:
        config_path: The file's path within its source, such as `algo/ppo`.
        package: The dotted key at which its content is merged; empty for the top level.
        is_primary: Whether it is the file that `--config-name` selects.
        is_builtin: Whether it belongs to this package, to Hydra or to one of Hydra's plugins.
        provider: The name under which its source or its ConfigStore entry was registered.
        source: The URI of its source.
        content: Its values, without the defaults list.
        selected_groups: The config groups that its defaults list selects.
    """

    config_path: str
    package: str
    is_primary: bool
    is_builtin: bool
    provider: str
    source: str
    content: Any
    selected_groups: list[str]


def list_config_files(hydra_node: Any, overrides: Sequence[str]) -> Iterator[ConfigFile]:
    """Yield the files that compose the config of `hydra_node` under `overrides`."""
    loader = recreate_config_loader(hydra_node)
    config_name = hydra_node.job.config_name
    defaults_list = loader.compute_defaults_list(config_name, list(overrides), RunMode.MULTIRUN)
    for default in defaults_list.defaults:
        config_path = default.config_path or ""
        loaded: ConfigResult | None = loader.repository.load_config(config_path)
        if loaded is None:
            continue
        entries = loaded.defaults_list or ()
        yield ConfigFile(
            config_path=config_path,
            package=default.package or "",
            is_primary=default.primary,
            is_builtin=_is_builtin(loaded),
            provider=loaded.provider,
            source=loaded.path,
            content=loaded.config,
            selected_groups=[getattr(entry, "group", "").lstrip("/") for entry in entries],
        )


def apply_parsed_overrides(config: DictConfig, overrides: list[Override]) -> None:
    """Apply overrides of values, not of groups, to `config` in place."""
    ConfigLoaderImpl._apply_overrides_to_config(list(map(_allow_existing_key, overrides)), config)


# Sweeps


@contextmanager
def enter_multirun(config: DictConfig) -> Iterator[HydraContext]:
    """Set up and tear down what Hydra provides to a sweeper, for a sweep outside `hydra.main`.

    Args:
        config: The sweep's config with its `hydra` node. It becomes the global `HydraConfig` until
            the context exits.

    Yields:
        The config loader and the Hydra callbacks of the sweep.
    """
    config.hydra.mode = RunMode.MULTIRUN
    previous_config = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    with translate_hydra_errors():
        callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=None)
    try:
        yield HydraContext(recreate_config_loader(config.hydra), callbacks)
    finally:
        callbacks.on_multirun_end(config=config, config_name=None)
        HydraConfig.instance().cfg = previous_config


def build_job_config(
    sweep_config: DictConfig,
    values: dict[str, Any],
    overrides: Sequence[str],
    pause: Sequence[float] = _NO_PAUSE,
) -> DictConfig:
    """Build the config of one job of a sweep without composing it.

    Args:
        sweep_config: The sweep's config, of which only the `hydra` node is used.
        values: The settings of the job's run.
        overrides: The overrides to record as the job's.
        pause: The rung and the deadline at which the run pauses; see `get_job_pause`.
    """
    config = copy.deepcopy(sweep_config)
    OmegaConf.set_readonly(config.hydra, None)
    with open_dict(config):
        for key in [key for key in config if key != "hydra"]:
            del config[key]
        config.merge_with(values)
        config.hydra.job.num = 0
        config.hydra.job.id = "0"
        config.hydra.sweeper.pause = list(pause)
    config.hydra.overrides.task = list(overrides)
    return config


def get_job_pause(hydra_node: Any) -> tuple[float, float]:
    """Return the rung and the deadline that `build_job_config` stored in a job's `hydra` node."""
    rung, deadline = hydra_node.sweeper.pause
    return rung, deadline


def encode_job_overrides(
    overrides: Sequence[str], subdir: str, pause: Sequence[float]
) -> list[str]:
    """Append a job's directory and pause to its overrides, which are all that a launcher passes.

    The loader that `use_stored_job_configs` installs decodes the result.
    """
    return [
        *overrides,
        f"hydra.sweep.subdir={subdir}",
        f"+hydra.sweeper.pause={format_value(list(pause))}",
    ]


class _StoredJobConfigLoader:
    """Provides `load_sweep_config`, the only method of a config loader that launchers call."""

    def load_sweep_config(self, sweep_config: DictConfig, overrides: list[str]) -> DictConfig:
        *job_overrides, subdir_override, pause_override = overrides
        subdir = subdir_override.partition("=")[2]
        pause_text = pause_override.partition("=")[2].strip("[]")
        pause = [float(number) for number in pause_text.split(",")]
        values = RunDirectory(Path(sweep_config.hydra.sweep.dir, subdir)).read_config()
        config = build_job_config(sweep_config, values, job_overrides, pause)
        config.hydra.sweep.subdir = subdir
        return config


def use_stored_job_configs(hydra_context: HydraContext) -> HydraContext:
    """Return a context in which launchers read each job's settings from its `config.yaml`.

    Hydra's loader would compose the job from the current defaults, which may differ from those of
    a stored sweep. Launch each job with the overrides from `encode_job_overrides`.
    """
    loader = cast(ConfigLoader, _StoredJobConfigLoader())
    return dataclasses.replace(hydra_context, config_loader=loader)


def create_distribution(override: Override) -> BaseDistribution:
    """Create the Optuna distribution of a sweep override, such as `key=interval(0,1)`.

    Raises:
        ValueError: If the override does not describe a valid distribution.
    """
    from hydra_plugins.hydra_optuna_sweeper._impl import create_optuna_distribution_from_override

    return create_optuna_distribution_from_override(override)


def get_grid_choices(distribution: BaseDistribution) -> list[Any]:
    """Return every value of a discrete distribution.

    Raises:
        ValueError: If the distribution is continuous.
    """
    from hydra_plugins.hydra_optuna_sweeper._impl import OptunaSweeperImpl

    return list(OptunaSweeperImpl._to_grid_sampler_choices(distribution))


def is_in_distribution(distribution: BaseDistribution, value: float) -> bool:
    """Return whether a numeric distribution can produce `value`."""
    return distribution._contains(value)
