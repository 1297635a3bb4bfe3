"""Composition of configs from YAML files and overrides, also outside a Hydra app."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hybrid_search._utils.env_interpolation import KeyPath, resolve_except_secrets
from hybrid_search.algorithms.registry import find_algorithm, load_plugins
from hybrid_search.config import hydra_compat
from hybrid_search.config.conditional_values import apply_conditional_values
from hybrid_search.config.config_copy import copy_config
from hybrid_search.config.hydra_compat import CONF_SOURCE, SWEEPS_SOURCE
from hybrid_search.config.hydra_errors import translate_hydra_errors
from hybrid_search.config.inherited_settings import list_user_keys
from hybrid_search.config.overrides import (
    ExplicitOverrides,
    complete_overrides,
    get_override_key,
    parse_overrides,
)
from hybrid_search.errors import ConfigError
from hybrid_search.settings.callbacks import TARGET_KEY

CONFIGS_WITH_IMPLIED_GROUPS = ("config", "tune", "tune-from-file")
"""The primary configs in which a key such as `env.id` or `network.target` selects its group."""

_TEXT_ANNOTATION = re.compile(r"\b(str|Any)\b")


def get_config_sources() -> list[str]:
    """Return Hydra's search path: the built-in configs, `./conf`, and those of plugins."""
    directories = [Path.cwd() / "conf", *load_plugins()]
    return [CONF_SOURCE, *(f"file://{path}" for path in directories if path.is_dir())]


def compose_config(
    overrides: Sequence[str],
    *,
    is_multirun: bool = False,
    config_name: str = "config",
    extra_sources: Sequence[str] = (),
) -> DictConfig:
    """Compose a config. Unlike `hydra.compose`, this also works inside another Hydra app.

    Args:
        overrides: The overrides as the user wrote them.
        is_multirun: Whether to compose the config of a sweep, whose overrides may list values.
        config_name: The name of the primary config.
        extra_sources: URIs to search after the standard sources.

    Returns:
        The config, including its `hydra` node.

    Raises:
        ConfigError: If the config cannot be composed.
    """
    setup_globals()
    run_mode = RunMode.MULTIRUN if is_multirun else RunMode.RUN
    imply_groups = config_name in CONFIGS_WITH_IMPLIED_GROUPS
    with translate_hydra_errors():
        sources = [*get_config_sources(), SWEEPS_SOURCE, *extra_sources]
        loader = hydra_compat.create_config_loader(sources)
        completed = complete_overrides(overrides, imply_groups=imply_groups)
        return loader.load_configuration(config_name, completed, run_mode, from_shell=False)


def recompose_config(hydra_node: Any, prepended_overrides: Sequence[str]) -> DictConfig:
    """Compose the config of `hydra_node` again, with more overrides before the user's."""
    overrides = [*prepended_overrides, *get_task_overrides(hydra_node)]
    with translate_hydra_errors():
        loader = hydra_compat.recreate_config_loader(hydra_node)
        config_name = hydra_node.job.config_name
        return loader.load_configuration(config_name, overrides, RunMode.RUN, from_shell=False)


def apply_overrides(config: DictConfig | dict[str, Any], overrides: Sequence[str]) -> DictConfig:
    """Return a copy of a composed config with overrides of values, not of groups, applied.

    Raises:
        ConfigError: If an override names an unknown key or lists several values.
    """
    result = copy_config(config) if isinstance(config, DictConfig) else OmegaConf.create(config)
    OmegaConf.set_struct(result, value=True)
    with translate_hydra_errors():
        parsed_overrides = parse_overrides(overrides)
        for override in parsed_overrides:
            if override.is_sweep_override():
                raise ConfigError(f"{override.input_line} lists several values. Give one.")
        hydra_compat.apply_parsed_overrides(result, parsed_overrides)
    return result


def drop_hydra_node(config: DictConfig) -> DictConfig:
    """Return a copy of `config` without its `hydra` node."""
    task_config = copy_config(config)
    OmegaConf.set_readonly(task_config, None)
    OmegaConf.set_struct(task_config, None)
    task_config.pop("hydra", None)
    return task_config


def resolve_task_values(config: DictConfig) -> dict[str, Any]:
    """Return the run's settings as a dict, with every interpolation but secrets resolved."""
    task_config = drop_hydra_node(config) if "hydra" in config else config
    with translate_hydra_errors():
        return resolve_except_secrets(task_config, _can_hold_secret)


def _can_hold_secret(values: Mapping[str, Any], key_path: KeyPath) -> bool:
    """Return whether a setting is free text. Numbers and choices identify a run and are stored."""
    group = key_path[0]
    if group == "env":
        return any(str(key).endswith("kwargs") for key in key_path)
    if group == "callbacks":
        return key_path[-1] != TARGET_KEY
    if group not in ("algo", "tracker") or len(key_path) == 1:
        return False
    field_name = key_path[1]
    if field_name == "name":
        return False
    if group == "tracker":
        return field_name != "video"
    algorithm = find_algorithm(str(values["algo"].get("name")))
    field = algorithm.Settings.model_fields.get(field_name)
    return bool(field and _TEXT_ANNOTATION.search(repr(field.annotation)))


def resolve_evaluation_env(
    stored_values: dict[str, Any], overrides: Sequence[str]
) -> dict[str, Any]:
    """Return the `env` settings in which to evaluate a stored run's policy.

    Args:
        stored_values: The settings of the stored run.
        overrides: Overrides of `env.*`. They take precedence over `env.eval_kwargs`.

    Raises:
        ConfigError: If an override cannot affect the evaluation.
    """
    completed = complete_overrides(overrides, imply_groups=False)
    for override in overrides:
        key = get_override_key(override)
        if not key.startswith("env.") or key.startswith(("env.train_", "env.backend")):
            raise ConfigError(
                f"{override} would have no effect on a trained policy. Only the evaluation env "
                "can change, as with env.id, env.kwargs or env.wrappers."
            )
    stored_env = stored_values["env"]
    merged_kwargs = stored_env["kwargs"] | stored_env.get("eval_kwargs", {})
    merged_env = stored_env | {"kwargs": merged_kwargs, "eval_kwargs": {}}
    config = apply_overrides(stored_values | {"env": merged_env}, completed)
    return resolve_task_values(config)["env"]


def get_task_overrides(hydra_node: Any) -> list[str]:
    """Return the overrides of a composed config that are not Hydra's, without resolving them."""
    overrides: Any = OmegaConf.to_container(hydra_node.overrides.task)
    return overrides


def get_group_choices(hydra_node: Any, config: DictConfig) -> dict[str, str]:
    """Return the choice of each config group. A preset's default algorithm is given by name."""
    choices = {group: str(choice) for group, choice in hydra_node.runtime.choices.items()}
    if choices.pop("algo/default", None):
        choices["algo"] = config.algo.name
    return choices


def find_explicit_overrides(
    hydra_node: Any, *, include_group_files: bool = True
) -> ExplicitOverrides:
    """Find the settings of a composed config that do not come from built-in YAML files.

    Args:
        hydra_node: The `hydra` node of the composed config.
        include_group_files: Whether the values in a user's file for a config group, such as an
            algorithm's, are explicit. If False, they count as defaults.
    """
    recorded: Any = OmegaConf.to_container(hydra_node.overrides)
    overrides = recorded["hydra"] + recorded["task"]
    keys = set(map(get_override_key, overrides))
    files = set()
    choices = dict(hydra_node.runtime.choices)
    is_default_config = hydra_node.job.config_name == "config"
    with translate_hydra_errors():
        for file in hydra_compat.list_config_files(hydra_node, overrides):
            is_user_file = not file.is_builtin
            is_group_file = "/" in file.config_path
            if is_user_file and (include_group_files or not is_group_file):
                apply_conditional_values(file.content, choices)
                if file_keys := list_user_keys(file.content, file.package, file.config_path):
                    keys.update(file_keys)
                    files.add(file.config_path)
            if is_user_file:
                keys.update(file.selected_groups)
            elif file.is_primary and not is_default_config:
                # Naming a built-in sweep file also selects the groups that it lists. Its sampler
                # is only a default, so that a stored sweep keeps its own.
                keys.update(set(file.selected_groups) - {"hydra/sweeper/sampler"})
    groups = {group: str(choice) for group, choice in choices.items() if group in keys}
    return ExplicitOverrides(frozenset(keys - groups.keys() - {""}), groups, frozenset(files))
