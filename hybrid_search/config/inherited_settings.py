"""Removal of the settings that a user's algorithm inherits from built-in files and does not have.

An algorithm's file may begin with `defaults: [es_ppo]` to take ES-PPO's values for the settings
that the two have in common. The user never gave the others, so they cannot be an error.
"""

import re
from collections.abc import Collection
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf, open_dict

from hybrid_search.algorithms.registry import ALGORITHMS, find_algorithm
from hybrid_search.errors import ConfigError
from hybrid_search.settings.algo import AlgoSettings
from hybrid_search.settings.base import flatten_dict

# Where Hydra merges a group's file that has no `@package` header.
_PACKAGE_WITHOUT_HEADER = re.compile(r"algo|env|network|(algo\.)?preset(\..+)?")
_TOP_LEVEL_KEYS = ("algo", "env", "stop")


def list_user_keys(file_config: Any, package: str | None, config_path: str | None) -> list[str]:
    """Return the dotted keys that one of the user's files sets.

    Args:
        file_config: The content of the file.
        package: The dotted key at which it is merged; empty for the top level.
        config_path: The file's path within its source, for error messages.

    Raises:
        ConfigError: If the file has top-level settings, but would be merged below its group.
    """
    values = OmegaConf.to_container(file_config)
    if not isinstance(values, dict):
        return []
    if _PACKAGE_WITHOUT_HEADER.fullmatch(package or ""):
        for key in _TOP_LEVEL_KEYS:
            if isinstance(values.get(key), dict):
                raise ConfigError(
                    f"the `{key}:` in {config_path}.yaml would become {package}.{key}. "
                    "Add `# @package _global_` as the first line of the file."
                )
    return list(flatten_dict(cast(dict[str, Any], values), f"{package}." if package else ""))


def drop_inapplicable_settings(config: DictConfig, user_keys: Collection[str]) -> None:
    """Remove, in place, each inherited `algo` setting and optimizer that the algorithm lacks.

    Args:
        config: A composed config.
        user_keys: The dotted keys and the groups that the user's files and overrides set. They
            stay in the config, so that validation reports those that have no effect.
    """
    if "algo.name" not in user_keys:
        return
    name = str(OmegaConf.select(config, "algo.name", throw_on_resolution_failure=False))
    try:
        model = find_algorithm(name).Settings
    except ConfigError:
        return  # Validation reports the name.
    if is_builtin_algorithm(name):
        return
    unknown_names = config.algo.keys() - model.model_fields.keys()
    unused_groups = [group for group, used in get_optimizer_usage(model).items() if not used]
    with open_dict(config):
        for setting_name in unknown_names:
            if not _is_set(f"algo.{setting_name!s}", user_keys):
                del config.algo[setting_name]
        for group in unused_groups:
            if not _is_set(group, user_keys):
                config.pop(group, None)


def is_builtin_algorithm(name: str) -> bool:
    """Return whether `name` is the registered name of one of this package's algorithms."""
    return name in ALGORITHMS and ALGORITHMS[name].__module__.startswith("hybrid_search.")


def get_optimizer_usage(model: type[AlgoSettings]) -> dict[str, bool]:
    """Return, for each optimizer group, whether an algorithm with these settings uses it."""
    return {
        "optimizer": model.takes_gradients() or model.needs_strategy,
        "es_optimizer": model.takes_gradients() and model.needs_strategy,
    }


def _is_set(key: str, user_keys: Collection[str]) -> bool:
    return any(f"{user_key}.".startswith(f"{key}.") for user_key in user_keys)
