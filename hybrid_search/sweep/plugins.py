"""The Hydra plugins and OmegaConf resolvers that `run.py` installs.

They are not registered as entry points, so other Hydra apps are not affected.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from hydra_plugins.hydra_optuna_sweeper.config import Direction, OptunaSweeperConf, TPESamplerConfig
from omegaconf import DictConfig, ListConfig, OmegaConf

from hybrid_search._utils.console import suspend_gc_for_imports
from hybrid_search._utils.processes import start_fork_server
from hybrid_search.config.compose import get_config_sources
from hybrid_search.config.hydra_compat import DEFAULTS_PROVIDER, install_config_loader
from hybrid_search.config.overrides import CONFIG_GROUPS
from hybrid_search.config.user_files import load_primary_config
from hybrid_search.settings.run import is_operational_key
from hybrid_search.storage.migrations.sweep_v2 import list_format_2_spellings
from hybrid_search.storage.sweep_manifest import read_sweep_identity

_CONFIG_PACKAGE = "hybrid_search_conf"
_SWEEPS_PACKAGE = "hybrid_search_sweeps"
_SWEEP_ROOT = Path("multirun")
"""The parent of the default sweep directories, as in `conf/launch.yaml`."""
_USER_CONFIG_SUFFIX = "-from-file"
_SECRET_OVERRIDE = re.compile(r"\+*(env\.\w*(kwargs|wrappers)|algo\.(?!.*oc\.decode)).*oc\.env")
_DIGEST_LENGTH = 8

_config_paths: dict[str, Path] = {}
"""By config name, each file that `store_config_file` has stored."""


class SearchPath(SearchPathPlugin):
    """Adds the user's `conf/` directories and the built-in sweeps to Hydra's search path.

    Attributes:
        config_file_sources: The directory of the file that `store_config_file` has stored last.
    """

    config_file_sources: ClassVar[list[str]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Append the sources. The built-in `conf/` is already on the path, as the main source."""
        for source in [*get_config_sources(), f"pkg://{_SWEEPS_PACKAGE}"]:
            if source != f"pkg://{_CONFIG_PACKAGE}":
                search_path.append("hybrid-search", source)
        for source in self.config_file_sources:
            search_path.append("config file", source)


class ResumableSweeper(Sweeper):
    """The Hydra sweeper that `hydra/sweeper=resumable` selects."""

    def __init__(self, **_settings: Any) -> None:
        """Ignore the settings, which `sweep` reads from the complete config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        """Keep what Hydra provides for `sweep`."""
        self._config = config
        self._hydra_context = hydra_context

    def sweep(self, arguments: list[str]) -> None:
        """Run the sweep whose task overrides are `arguments`."""
        prepare_workers()
        with suspend_gc_for_imports():
            from hybrid_search.sweep.commands import run_command_line_sweep

        run_command_line_sweep(self._config, self._hydra_context, arguments)


def prepare_workers() -> None:
    """Start the workers' fork server, so that it imports torch while the sweep is being planned."""
    start_fork_server("hybrid_search.sweep.execution.preload")


def install_plugins() -> None:
    """Install this package's config loader, plugins and defaults in Hydra."""
    install_config_loader()
    Plugins.instance().register(SearchPath)
    Plugins.instance().register(ResumableSweeper)
    # Hydra's Optuna sweeper minimizes by default, which would pick the worst return.
    _store_default("hydra/sweeper", "optuna", OptunaSweeperConf(direction=Direction.maximize))
    install_defaults()


def install_defaults() -> None:
    """Register the resolvers and configs that `conf/` needs. It is safe in another Hydra app."""
    # Without the cache, each job of a launcher would name the sweep after its own overrides.
    OmegaConf.register_resolver("sweep_name", _resolve_sweep_name, replace=True, use_cache=True)
    OmegaConf.register_resolver("job_name", _resolve_job_name, replace=True)
    OmegaConf.register_resolver("config_groups", _format_config_groups, replace=True)
    # Hydra turns off both of these Optuna defaults. With the constant liar, concurrent trials
    # explore different regions. `experiments/multivariate_tpe.py` measures `multivariate`.
    tpe_config = TPESamplerConfig(constant_liar=True, multivariate=True)
    _store_default("hydra/sweeper/sampler", "tpe", tpe_config)


def store_config_file(name: str, directory: Path | None) -> str:
    """Make the user's config file available to Hydra.

    Args:
        name: The file's path, with or without its extension.
        directory: What `name` is relative to. None tries the working directory, then `sweeps/`.

    Returns:
        The config name under which Hydra finds the file, or `name` if there is no such file.

    Raises:
        ConfigError: If the file is not a YAML mapping.
    """
    SearchPath.config_file_sources = []
    path = _find_config_file(name, directory)
    if path is None:
        return name
    config = load_primary_config(path)
    config_name = path.stem + _USER_CONFIG_SUFFIX
    ConfigStore.instance().store(config_name, config, provider=str(path), replace=True)
    _config_paths[config_name] = path.absolute()
    SearchPath.config_file_sources = get_config_file_sources(config_name)
    return config_name


def get_config_file_sources(config_name: str) -> list[str]:
    """Return the URI of the directory of the user's file with this config name, if there is one."""
    path = _config_paths.get(config_name)
    return [f"file://{path.parent}"] if path else []


def get_config_file(config_name: str) -> str:
    """Return the user's file relative to the working directory, or else the built-in name."""
    path = _config_paths.get(config_name)
    return os.path.relpath(path) if path else config_name


def has_default_directory(config: DictConfig) -> bool:
    """Return whether the sweep directory is derived from the command, and not given by the user."""
    sweep_values: Any = OmegaConf.to_container(config.hydra.sweep)
    return str(sweep_values["dir"]).startswith(f"{_SWEEP_ROOT}/${{sweep_name:")


def _find_config_file(name: str, directory: Path | None) -> Path | None:
    for parent in [directory] if directory else [Path(), Path("sweeps")]:
        for extension in ("", ".yaml", ".yml"):
            path = parent / f"{name}{extension}"
            if path.is_file():
                return path
    return None


def _store_default(group: str, name: str, node: Any) -> None:
    ConfigStore.instance().store(name, node, group=group, provider=DEFAULTS_PROVIDER, replace=True)


def _resolve_sweep_name(config_name: str, overrides: ListConfig) -> str:
    """Return the name of a command's default sweep directory.

    If an earlier release has stored the same sweep under another name, that directory is used.
    """
    stem = config_name.removesuffix(_USER_CONFIG_SUFFIX)
    prefix = "sweep" if stem == "config" else stem
    lines = _read_override_lines(overrides)
    for spelling in [lines, *list_format_2_spellings(lines)]:
        name = _append_digest(prefix, spelling)
        if (_SWEEP_ROOT / name).is_dir():
            return name
        name = _append_digest(stem.replace("config", "sweep"), spelling)
        if _is_renamed_directory(_SWEEP_ROOT / name, config_name):
            return name
    return _append_digest(prefix, lines)


def _is_renamed_directory(directory: Path, config_name: str) -> bool:
    """Return whether `directory`, named with `sweep` in place of `config`, is this file's sweep."""
    path = _config_paths.get(config_name)
    if path is None or not directory.is_dir():
        return False
    if stored_file := read_sweep_identity(directory).config_file:
        return stored_file == get_config_file(config_name)
    return not path.with_stem(path.stem.replace("config", "sweep")).exists()


def _resolve_job_name(overrides: ListConfig) -> str:
    return _append_digest("job", _read_override_lines(overrides))


def _read_override_lines(overrides: ListConfig) -> list[str]:
    """Return the overrides with their interpolations resolved, unless one may hold a secret."""
    unresolved_lines: Any = OmegaConf.to_container(overrides)
    if any(_SECRET_OVERRIDE.match(line) for line in unresolved_lines):
        return unresolved_lines
    return list(overrides)


def _append_digest(prefix: str, overrides: Sequence[str]) -> str:
    """Append a hash of the overrides that affect results, if there are any."""
    lines = sorted(
        line for line in overrides if not is_operational_key(line.partition("=")[0].lstrip("+"))
    )
    if not lines:
        return prefix
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    return f"{prefix}_{digest[:_DIGEST_LENGTH]}"


def _format_config_groups() -> str:
    """List the choices of each group and the built-in sweeps, for `--help`."""
    directories = {group: resources.files(_CONFIG_PACKAGE) / group for group in CONFIG_GROUPS}
    directories["-cn"] = resources.files(_SWEEPS_PACKAGE)
    lines = []
    for label, directory in directories.items():
        file_names = [file.name for file in directory.iterdir() if file.name.endswith(".yaml")]
        choices = sorted(file_name.removesuffix(".yaml") for file_name in file_names)
        lines.append(f"{label}: {', '.join(choices)}")
    return "\n".join(lines)
