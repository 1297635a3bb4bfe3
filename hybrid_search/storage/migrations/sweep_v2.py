"""Converts a `sweep.json` from format 2 to format 3.

Format 3 renames the manifest's own keys, and the settings wherever they occur: in dimensions,
conditions, fixed overrides, base configs and interpolations.

`algo.keep_progress` became two settings. A dimension over it stays one dimension, named
`algo.keep_optimizer_state`, and `algo.apply_mean_update` follows it through an interpolation in the
base config. The trials therefore keep their settings and their number.

A dimension over a removed setting keeps its name. A sweep that varies such a setting, or fixes it
at a value other than null, can be reported but not continued. The exception is a fixed setting of
the genetic search, which every sweep of the default algorithm has: it continues with a warning.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import MISSING, flatten_dict, get_by_path
from hybrid_search.storage.migrations.renames import (
    GENETIC_SEARCH_KEY,
    REMOVED_KEYS,
    RENAMED_KEYS,
    RENAMED_OBJECTIVES,
)
from hybrid_search.storage.migrations.settings import get_removed_settings, migrate_settings

logger = logging.getLogger(__name__)

_SPLIT_KEY = "algo.keep_progress"
_OPTIMIZER_STATE_KEY = "algo.keep_optimizer_state"
_MEAN_UPDATE_KEY = "algo.apply_mean_update"
_OPTIMIZER_STATE_INTERPOLATION = f"${{{_OPTIMIZER_STATE_KEY}}}"
_NULLABLE_BOOLEAN_KEYS = (_SPLIT_KEY, "algo.scale_noise", "env.use_masks")
"""The booleans for which format 2 accepted null as false."""
_DOTTED_KEY = re.compile(r"(?<![\w.])\w+(\.\w+)+")
_INTERPOLATION = re.compile(r"\$\{[^{}]*\}")


def migrate_choice_key(old_key: str, choice_key: Any) -> Any:
    """Return the format-3 choice key of one value of the swept setting `old_key`."""
    if old_key in _NULLABLE_BOOLEAN_KEYS and choice_key in (None, "null"):
        return False
    return choice_key


def migrate_header(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the format-3 objective, swept keys and seeds of a manifest of format 1 or 2."""
    return {
        "format_version": 3,
        # Format 2 set `backdates` in a sweep that began in format 1, which has no such key.
        "source_format_version": 1 if manifest.get("backdates", True) else 2,
        "objective": RENAMED_OBJECTIVES.get(manifest["objective"], manifest["objective"]),
        "objective_steps": manifest["objective_steps"],
        "minimizes": manifest.get("minimizes", False),
        "swept": [RENAMED_KEYS.get(key, key) for key in manifest["swept"]],
        "seeds": manifest["seeds"],
    }


def migrate_format_2_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return a manifest of format 2 in format 3."""
    base_configs = {
        name: base_config if isinstance(base_config, str) else migrate_settings(base_config)
        for name, base_config in manifest["bases"].items()
    }
    renamer = _KeyRenamer(list(base_configs.values()))
    migrated = migrate_header(manifest) | {
        "swept": [renamer.rename_key(key) for key in manifest["swept"]],
        "dimensions": renamer.rename_dimensions(manifest["values"]),
        "conditional_spaces": [
            {
                "conditions": renamer.rename_dimensions(case["when"]),
                "dimensions": renamer.rename_dimensions(case["axes"]),
                "is_builtin": case["is_shipped"],
            }
            for case in manifest["cases"]
        ],
        "unused_keys": {
            name: sorted(map(renamer.rename_key, keys)) for name, keys in manifest["unused"].items()
        },
        "swept_groups": manifest["swept_groups"],
        "fixed_overrides": {
            renamer.rename_key(key): renamer.rename_override(line)
            for key, line in manifest["fixed"].items()
            if key not in REMOVED_KEYS
        },
        "groups": manifest["groups"],
        "sweeper": renamer.rename_sweeper_settings(manifest["sweeper"]),
        "hydra": manifest["hydra"],
        "id": manifest["id"],
        "base_configs": renamer.rename_interpolations(base_configs),
    }
    _add_mean_update(migrated, manifest["bases"])
    return migrated


def check_no_removed_settings(
    directory: Path, stored_configs: Iterable[Any], swept_keys: Collection[str] = ()
) -> None:
    """Check that new runs of a sweep would be comparable with its stored runs.

    Args:
        directory: The sweep directory, for the error message.
        stored_configs: The sweep's base configs or run configs, before their migration.
        swept_keys: The swept keys, before their migration.

    Raises:
        ConfigError: If a removed setting is swept, or is not null in one of `stored_configs`.
            A fixed setting of the genetic search only causes a warning.
    """
    has_genetic_search = False
    for config in stored_configs:
        for key, value in get_removed_settings(get_by_path(config, "algo")).items():
            if value is None and key not in swept_keys:
                continue
            if key == GENETIC_SEARCH_KEY and key not in swept_keys:
                has_genetic_search = True
                continue
            usage = f"over {key}" if key in swept_keys else f"with {key}={value}"
            raise ConfigError(
                f"{directory} holds a sweep {usage}, which was removed: {REMOVED_KEYS[key]}. "
                "New runs would not be comparable with the stored ones, so the sweep can be "
                "reported but not continued. Choose a new hydra.sweep.dir."
            )
    if has_genetic_search:
        logger.warning(
            f"The stored runs in {directory} had a genetic search ({GENETIC_SEARCH_KEY}), which "
            "was removed. New runs have none, so their returns can differ for that reason alone."
        )


def restore_mean_update(
    base_config: dict[str, Any],
    stored_configs: Iterable[Any],
    swept_keys: Collection[str],
    fixed_keys: Collection[str],
) -> dict[str, Any]:
    """Make `algo.apply_mean_update` follow a swept `algo.keep_optimizer_state`, if the runs do.

    Args:
        base_config: A base config in format 3.
        stored_configs: The sweep's run configs, before their migration.
        swept_keys: The keys that the sweep's command sweeps.
        fixed_keys: The keys that it fixes.

    Returns:
        A copy of `base_config` with the interpolation, or `base_config` if it does not apply.
    """
    if _OPTIMIZER_STATE_KEY not in swept_keys or _MEAN_UPDATE_KEY in (*swept_keys, *fixed_keys):
        return base_config
    algo = base_config["algo"]
    configs = [
        config for config in stored_configs if get_by_path(config, "algo.name") == algo["name"]
    ]
    flags = set()
    for config in map(migrate_settings, configs):
        flag = get_by_path(config, _OPTIMIZER_STATE_KEY)
        if flag != get_by_path(config, _MEAN_UPDATE_KEY):
            return base_config
        flags.add(flag)
    has_split_key = any(
        _SPLIT_KEY in flatten_dict(config) and _has_mean_update(config) for config in configs
    )
    # In format 3, runs that all have one value of both settings do not show that they are linked.
    if not has_split_key and flags != {False, True}:
        return base_config
    return base_config | {"algo": algo | {"apply_mean_update": _OPTIMIZER_STATE_INTERPOLATION}}


def list_format_2_spellings(overrides: Sequence[str]) -> list[list[str]]:
    """Return the ways in which the same override lines could be written in format 2.

    A sweep's default directory is named after a hash of these lines.
    """
    old_keys = {new_key: old_key for old_key, new_key in RENAMED_KEYS.items()}
    values_by_key = {_get_key(line): line.partition("=")[2] for line in overrides}
    mean_update = values_by_key.get(_MEAN_UPDATE_KEY, "").strip("'\"").lower()
    optimizer_state = values_by_key.get(_OPTIMIZER_STATE_KEY)
    # One value for both settings is what `keep_progress` meant. Two lists are a larger grid.
    has_split_key = (
        optimizer_state is not None
        and "," not in mean_update
        and mean_update in (optimizer_state.lower(), _OPTIMIZER_STATE_INTERPOLATION)
    )
    lines = [
        _replace_override_keys(line, old_keys)
        for line in overrides
        if not (has_split_key and _get_key(line) == _MEAN_UPDATE_KEY)
    ]
    lines_with_null = [
        line.replace("false", "null") if _get_key(line) in _NULLABLE_BOOLEAN_KEYS else line
        for line in lines
    ]
    return [lines, lines_with_null]


class _KeyRenamer:
    """Renames the settings that one manifest mentions."""

    def __init__(self, migrated_base_configs: Sequence[dict[str, Any] | str]) -> None:
        # An old key that survives in a base config is a setting of the user's own algorithm.
        self._new_keys = {
            old_key: new_key
            for old_key, new_key in RENAMED_KEYS.items()
            if all(get_by_path(config, old_key) is MISSING for config in migrated_base_configs)
        }

    def rename_key(self, key: str) -> str:
        return self._new_keys.get(key, key)

    def rename_override(self, line: str) -> str:
        """Migrate a `key=value` line, or one term of a condition."""
        if _get_key(line) in _NULLABLE_BOOLEAN_KEYS:
            line = line.replace("null", "false")
        return _replace_override_keys(line, self._new_keys)

    def rename_interpolations(self, value: Any) -> Any:
        """Migrate the keys inside every `${...}` in nested lists and dicts."""
        if isinstance(value, dict):
            return {key: self.rename_interpolations(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.rename_interpolations(item) for item in value]
        if isinstance(value, str):
            return _replace_interpolated_keys(value, self._new_keys)
        return value

    def rename_dimensions(self, dimensions: Mapping[str, Any]) -> dict[str, Any]:
        """Migrate a mapping from swept keys to their lists of values or their ranges."""
        renamed = {}
        for key, values in dimensions.items():
            if key in _NULLABLE_BOOLEAN_KEYS:
                values = list(dict.fromkeys(migrate_choice_key(key, value) for value in values))
            renamed[self.rename_key(key)] = self.rename_interpolations(values)
        return renamed

    def rename_sweeper_settings(self, sweeper: Mapping[str, Any]) -> dict[str, Any]:
        """Migrate the objective, `params` and `when` under `hydra.sweeper`."""
        renamed = dict(sweeper)
        renamed["objective"] = RENAMED_OBJECTIVES.get(sweeper["objective"], sweeper["objective"])
        if sweeper.get("params"):
            renamed["params"] = self._rename_params(sweeper["params"])
        if sweeper.get("when"):
            renamed["when"] = {
                " ".join(map(self.rename_override, condition.split())): self._rename_params(params)
                for condition, params in sweeper["when"].items()
            }
        return self.rename_interpolations(renamed)

    def _rename_params(self, params: Mapping[str, Any] | None) -> dict[str, Any]:
        # The values only record what the user wrote: the space is read from the dimensions.
        return {
            _replace_keys(key, self._new_keys): value
            for key, value in flatten_dict(params or {}).items()
        }


def _add_mean_update(migrated: dict[str, Any], old_base_configs: Mapping[str, Any]) -> None:
    """Make `algo.apply_mean_update` follow a swept or fixed `algo.keep_progress`, in place."""
    affected_names = [name for name, config in old_base_configs.items() if _has_mean_update(config)]
    if _OPTIMIZER_STATE_KEY in migrated["swept"]:
        for name in affected_names:
            algo = migrated["base_configs"][name]["algo"]
            algo["apply_mean_update"] = _OPTIMIZER_STATE_INTERPOLATION

    fixed_line = migrated["fixed_overrides"].get(_OPTIMIZER_STATE_KEY)
    if fixed_line is None or not affected_names:
        return
    migrated["fixed_overrides"][_MEAN_UPDATE_KEY] = fixed_line.replace(
        _OPTIMIZER_STATE_KEY, _MEAN_UPDATE_KEY, 1
    )
    unused_keys = migrated["unused_keys"]
    for name in old_base_configs:
        if name not in affected_names:
            unused_keys[name] = sorted([*unused_keys.get(name, ()), _MEAN_UPDATE_KEY])


def _has_mean_update(old_base_config: dict[str, Any] | str) -> bool:
    """Return whether `algo.keep_progress=true` turns on `apply_mean_update` in this config."""
    if get_by_path(old_base_config, "algo.ppo_iterations") is MISSING:
        return False
    assert isinstance(old_base_config, dict)
    algo = old_base_config["algo"] | {"keep_progress": True}
    return bool(migrate_settings({"algo": algo})["algo"].get("apply_mean_update"))


def _get_key(line: str) -> str:
    return line.partition("=")[0].lstrip("+~")


def _replace_keys(text: str, replacements: Mapping[str, str]) -> str:
    """Replace each complete dotted key in `text` that `replacements` has."""
    return _DOTTED_KEY.sub(lambda match: replacements.get(match[0], match[0]), text)


def _replace_interpolated_keys(text: str, replacements: Mapping[str, str]) -> str:
    return _INTERPOLATION.sub(lambda match: _replace_keys(match[0], replacements), text)


def _replace_override_keys(line: str, replacements: Mapping[str, str]) -> str:
    """Replace the key of a `key=value` line, and the keys that its value interpolates."""
    key, separator, value = line.partition("=")
    new_value = _replace_interpolated_keys(value, replacements)
    return _replace_keys(key, replacements) + separator + new_value
