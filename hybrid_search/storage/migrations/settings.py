"""Converts a run's settings from format 1 or 2 to format 3.

A setting that a stored run lacks has a default in the schema that means the earlier behaviour.
"""

import logging
from collections.abc import Mapping
from typing import Any

from hybrid_search.settings.base import Settings, get_default_values
from hybrid_search.settings.env import EnvSettings
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.migrations.renames import GENETIC_SEARCH_KEY, REMOVED_KEYS, RENAMES

logger = logging.getLogger(__name__)

_FORMAT_1_ADAPTIVE_SETTINGS = ("first_gamma", "gamma_half_life", "racer_steps", "scale_by_layer")
_PERTURB_SETTING_NAMES = {"population", "shared_seeds", "sigma2", "mirrored"}
_SCHEMA_BY_GROUP: dict[str, type[Settings]] = {
    "env": EnvSettings,
    "network": NetworkSettings,
    "stop": StopSettings,
}


def rename_group_keys(group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of one config group, such as `network`, under their current names."""
    new_names = {}
    for rename in RENAMES:
        rename_group, _, old_name = rename.old_key.partition(".")
        new_name = rename.new_key.partition(".")[2]
        is_builtin = rename.sibling_name is None or rename.sibling_name in values
        if rename_group == group and is_builtin and new_name not in values:
            new_names[old_name] = new_name
    return {new_names.get(name, name): value for name, value in values.items()}


def get_removed_settings(algo: Any) -> dict[str, Any]:
    """Return the removed settings in a stored `algo` group by dotted key, null ones included.

    A setting of the same name in a user-defined algorithm without PPO's settings is not removed.
    """
    if not isinstance(algo, Mapping) or "gae_lambda" not in algo or "reuse_rollouts" in algo:
        return {}
    is_adaptive_ppo = "roll_back" in algo
    keys = [key for key in REMOVED_KEYS if is_adaptive_ppo or key != GENETIC_SEARCH_KEY]
    return {key: algo.get(key.removeprefix("algo.")) for key in keys}


def warn_about_removed_settings(algo: Any) -> None:
    """Log a warning for each removed setting that is not null in a stored `algo` group."""
    for key, value in get_removed_settings(algo).items():
        if value is not None:
            logger.warning(
                f"The stored run has {key}={value}, which was removed. In any further training, "
                f"{REMOVED_KEYS[key]}."
            )


def _drop_removed_settings(algo: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `algo` group without the settings that no longer exist."""
    removed_names = [key.removeprefix("algo.") for key in get_removed_settings(algo)]
    if algo.get("name") == "adaptive_ppo":
        removed_names += _FORMAT_1_ADAPTIVE_SETTINGS
    return {name: value for name, value in algo.items() if name not in removed_names}


def find_dropped_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, the non-null settings that `migrate_settings` drops from `values`."""
    algo = values.get("algo")
    if _is_format_3(values) or not isinstance(algo, Mapping):
        return {}
    dropped_names = algo.keys() - _drop_removed_settings(algo).keys()
    return {f"algo.{name}": algo[name] for name in sorted(dropped_names) if algo[name] is not None}


def _is_format_3(values: Mapping[str, Any]) -> bool:
    stop = values.get("stop")
    return isinstance(stop, Mapping) and "target_streak" in stop


def _add_format_1_flags(algo: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `algo` group with the flags that format 2 added, switched off."""
    flags: dict[str, Any] = {}
    if algo.keys() >= _PERTURB_SETTING_NAMES:
        flags["scale_noise"] = None
        if algo.keys() >= {"gae_lambda", "ppo_iterations"}:
            flags["keep_progress"] = None
    return {**algo, **{name: value for name, value in flags.items() if name not in algo}}


def _migrate_algo(algo: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `algo` group of format 2 in format 3. In format 2, a null flag meant off."""
    migrated = rename_group_keys("algo", _drop_removed_settings(algo))
    if "scale_noise" in algo and algo["scale_noise"] is None:
        migrated["scale_noise"] = False
    if "keep_progress" in algo and "keep_progress" not in migrated:
        # It switched on both of its successors. MAX-PPO has no mean to update.
        keep_progress = algo["keep_progress"] or False
        migrated["keep_optimizer_state"] = keep_progress
        migrated["apply_mean_update"] = algo.get("name") != "max_ppo" and keep_progress
    return migrated


def _add_default_flags(values: Mapping[str, Any], schema: type[Settings]) -> dict[str, Any]:
    """Return a group with the flags that it lacks. Unlike null, false does not equal absence."""
    absent_flags = {
        name: default
        for name, default in get_default_values(schema).items()
        if isinstance(default, bool) and name not in values
    }
    return {**values, **absent_flags}


def migrate_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's nested settings in format 3. Settings in format 3 come back unchanged."""
    if _is_format_3(values):
        return dict(values)
    is_format_1 = "init_from" not in values
    migrated = dict(values)
    for group, group_values in values.items():
        if not isinstance(group_values, Mapping):
            continue
        if group == "algo":
            algo = _add_format_1_flags(group_values) if is_format_1 else group_values
            migrated[group] = _migrate_algo(algo)
        else:
            migrated[group] = rename_group_keys(group, group_values)
        if group == "env" and group_values.get("use_masks") is None:
            migrated[group]["use_masks"] = False
        if group in _SCHEMA_BY_GROUP:
            migrated[group] = _add_default_flags(migrated[group], _SCHEMA_BY_GROUP[group])
    return migrated
