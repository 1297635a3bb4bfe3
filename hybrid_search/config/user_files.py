"""Loading of the file that `-cn` names, which may be written like a command line.

In such a file, `algo: ppo` selects a config group, `algo.clip: 0.1` sets a nested key, and
`env.id` selects `env=gym`. Hydra needs each of these in another form.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hybrid_search.config.inherited_settings import is_builtin_algorithm
from hybrid_search.config.overrides import CONFIG_GROUPS, find_implied_choices
from hybrid_search.config.yaml_text import decode_yaml, parse_yaml
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import flatten_dict, format_value, get_by_path
from hybrid_search.storage.migrations.config_files import migrate_config_file

_COMPLETE_CONFIG_KEYS = ("algo", "env", "network", "stop")
_SECTIONS = (*CONFIG_GROUPS, "stop", "eval", "checkpoint", "hydra")


def load_primary_config(path: Path) -> DictConfig:
    """Load a run's or a sweep's config file, and complete its defaults list.

    Raises:
        ConfigError: If the file is not a YAML mapping, or a number in it is ambiguous.
    """
    config = parse_yaml(decode_yaml(path.read_bytes(), str(path)), str(path))
    if not isinstance(config, DictConfig) or not config:
        raise ConfigError(f"{path} holds no settings. It must be a YAML mapping.")
    values: Any = OmegaConf.to_container(config)
    values = migrate_config_file(path, values)
    # A section whose lines are all commented out is null, which would delete its default values.
    values = {
        key: value for key, value in values.items() if value is not None or key not in _SECTIONS
    }
    defaults = values.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise ConfigError(f"{path}: defaults must be a list, such as [config, _self_].")

    is_complete = all(isinstance(values.get(key), Mapping) for key in _COMPLETE_CONFIG_KEYS)
    is_complete = is_complete and "name" in values["algo"]
    if not _get_base_files(defaults):
        defaults = ["launch" if is_complete else "config", *map(_to_group_override, defaults)]
    has_groups = _get_base_files(defaults) != ["launch"]
    choices = _pop_group_choices(values, path) if has_groups else {}
    values = _expand_dotted_keys(values, path)
    if _get_base_files(defaults) == ["config"]:
        choices = _find_implied_choices(values, defaults) | choices
    _add_group_overrides(defaults, choices)

    config = OmegaConf.create({"defaults": defaults, **values})
    if any(OmegaConf.select(config, f"hydra.sweeper.{key}") for key in ("params", "when")):
        config.hydra.setdefault("mode", "MULTIRUN")
    return config


def _get_base_files(defaults: list[Any]) -> list[str]:
    """Return the entries of a defaults list that name a file and no group."""
    return [entry for entry in defaults if isinstance(entry, str) and entry != "_self_"]


def _get_group(entry: Any) -> str | None:
    """Return the group that an entry of a defaults list selects, if it selects one."""
    if not isinstance(entry, Mapping) or len(entry) != 1:
        return None
    return str(next(iter(entry))).rpartition(" ")[2].lstrip("/")


def _to_group_override(entry: Any) -> Any:
    """Turn `algo: ppo` into `override algo: ppo`, because the base file selects every group."""
    group = _get_group(entry)
    if group not in CONFIG_GROUPS:
        return entry
    (choice,) = entry.values()
    return {f"override {group}": choice}


def _pop_group_choices(values: dict[str, Any], path: Path) -> dict[str, str]:
    """Remove and return each top-level string that is given for a group, as in `algo: ppo`."""
    choices = {}
    for group in CONFIG_GROUPS:
        value = values.get(group, {})
        if isinstance(value, Mapping):
            continue
        if not isinstance(value, str) or "," in value:
            raise ConfigError(
                f"{path}: {group} must be one choice or a mapping of settings, but it is "
                f"{format_value(value)}. To sweep several choices, use hydra.sweeper.params."
            )
        choices[group] = values.pop(group)
    return choices


def _expand_dotted_keys(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `values` with each top-level key such as `algo.clip` moved into its mapping."""
    expanded = {key: value for key, value in values.items() if "." not in str(key)}
    for key, value in values.items():
        if key in expanded:
            continue
        *parent_names, name = str(key).split(".")
        node = expanded
        for parent_name in parent_names:
            node = node.setdefault(parent_name, {})
            if not isinstance(node, dict):
                raise ConfigError(f"{path} sets both {key} and {parent_name}={format_value(node)}.")
        if name in node:
            raise ConfigError(f"{path} sets {key} twice. Remove one of them.")
        node[name] = value
    return expanded


def _find_implied_choices(values: dict[str, Any], defaults: list[Any]) -> dict[str, str]:
    """Return the choice that the file's keys imply for each group that it does not select."""
    keys = set(flatten_dict(values))
    params = get_by_path(values, "hydra.sweeper.params")
    if isinstance(params, Mapping):
        keys.update(flatten_dict(params))
    choices = find_implied_choices(keys.union(filter(None, map(_get_group, defaults))))
    algo_name = get_by_path(values, "algo.name")
    is_algo_selected = "algo" in keys or "algo" in map(_get_group, defaults)
    if not is_algo_selected and is_builtin_algorithm(str(algo_name)):
        choices["algo"] = algo_name
    return choices


def _add_group_overrides(defaults: list[Any], choices: Mapping[str, str]) -> None:
    """Append `choices` to a defaults list in place, and `_self_` if the list lacks it."""
    if "_self_" not in defaults:
        defaults.append("_self_")
    # Hydra allows only `_self_` after the first override.
    defaults.extend({f"override {group}": choice} for group, choice in choices.items())
