"""Converts a `sweep.json` from format 1, by way of format 2, to format 3.

Format 1 has one mapping, `identity`, that stores every value as a string, so it does not record
whether `7` was a number. It also omits the operational settings. Both are recovered from the
sweep's runs and from its command.
"""

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid_search._utils.env_interpolation import has_interpolations
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import flatten_dict, format_value, unflatten_dict
from hybrid_search.settings.run import is_operational_key
from hybrid_search.storage.migrations.renames import migrate_key
from hybrid_search.storage.migrations.sweep_v2 import (
    check_no_removed_settings,
    migrate_format_2_manifest,
    migrate_header,
)

FORMAT_1_ID = "format-1"
"""The id of every sweep that began in format 1, which had no ids."""

_RETURN_AUC_NOTICE = (
    "This sweep began in release 0.1.0, so return_auc counts each run's first evaluation for the "
    "steps before it, which favours long iterations. A sweep in a new hydra.sweep.dir does not."
)
_NON_SETTING_PREFIXES = ("seeds", "hydra", "the swept ")
_CONFIG_GROUPS = ("algo", "env", "preset", "network", "optimizer", "es_optimizer", "tracker")
_DISTRIBUTION = re.compile(r"(?P<name>(Int|Float)Distribution)\((?P<arguments>.*)\)")
_DISTRIBUTION_ARGUMENT = re.compile(r"(\w+)=([^,]+)")


@dataclass(frozen=True)
class MigrationInputs:
    """What the migration of a search space needs from the packages above `storage`.

    Attributes:
        parse_value: Parses a value in Hydra's override grammar.
        load_run_configs: Returns the migrated config of one run of each trial.
        command_groups: The config groups that the sweep's command sweeps, if it is being run.
        command_base_configs: That command's base configs, by name of group combination.
    """

    parse_value: Callable[[str], Any]
    load_run_configs: Callable[[], Iterable[dict[str, Any]]]
    command_groups: Sequence[str] | None = None
    command_base_configs: Mapping[str, dict[str, Any] | str] | None = None


def migrate_manifest(
    manifest: dict[str, Any], directory: Path, inputs: MigrationInputs | None
) -> dict[str, Any]:
    """Return a manifest of any format in format 3.

    Args:
        manifest: The contents of `sweep.json`.
        directory: The sweep directory.
        inputs: They are given if the sweep is to be continued. Without them, a manifest of format
            1 is converted without its search space.

    Returns:
        The manifest, with the added key `notices`: the caveats to show with the sweep's ranking.

    Raises:
        ConfigError: If there are `inputs` and the sweep uses a removed setting, or a manifest of
            format 1 has neither runs nor a command to complete it.
    """
    migrated = _convert_to_format_3(manifest, directory, inputs)
    notices = []
    if migrated.get("source_format_version") == 1 and migrated["objective"] == "return_auc":
        notices.append(_RETURN_AUC_NOTICE)
    return migrated | {"notices": notices}


def _convert_to_format_3(
    manifest: dict[str, Any], directory: Path, inputs: MigrationInputs | None
) -> dict[str, Any]:
    if manifest["format_version"] == 2:
        if inputs is not None:
            check_no_removed_settings(directory, manifest["bases"].values(), manifest["swept"])
        return migrate_format_2_manifest(manifest)
    if manifest["format_version"] != 1:
        return manifest
    if inputs is None:
        return migrate_header(manifest)
    if inputs.command_base_configs is None and not any(directory.glob("trial-*/seed-*")):
        raise ConfigError(f"{directory} holds no runs yet. Run the sweep's command again.")
    converted = _convert_to_format_2(manifest, inputs)
    check_no_removed_settings(directory, converted["bases"].values(), converted["swept"])
    migrated = migrate_format_2_manifest(converted)
    _restore_interpolations(migrated["base_configs"], inputs.command_base_configs or {})
    migrated["inferred_sweeper"] = _infer_sweeper_settings(manifest, directory)
    return migrated


def _convert_to_format_2(manifest: dict[str, Any], inputs: MigrationInputs) -> dict[str, Any]:
    """Return the manifest in format 2, with only the sweeper's settings that format 1 stored."""
    identity = manifest["identity"]
    dimensions = {
        key: _parse_dimension(identity[f"the swept {key}"], inputs) for key in manifest["swept"]
    }
    if inputs.command_groups is None:
        swept_groups = sorted(key for key in dimensions if key in _CONFIG_GROUPS or "@" in key)
    else:
        swept_groups = sorted(key for key in dimensions if key in inputs.command_groups)
    sampler_name = "GridSampler" if _is_grid(manifest) else "TPESampler"
    sweeper = {
        "objective": manifest["objective"],
        "sampler": {"_target_": f"optuna.samplers.{sampler_name}"},
    }
    if manifest["objective"] != "final_return":
        sweeper["objective_steps"] = manifest["objective_steps"]
    return manifest | {
        "values": dimensions,
        "cases": [],
        "unused": {},
        "swept_groups": swept_groups,
        "fixed": {},
        "groups": {},
        "sweeper": sweeper,
        "hydra": {},
        "id": FORMAT_1_ID,
        "bases": _rebuild_base_configs(manifest, dimensions, swept_groups, inputs),
    }


def _is_grid(manifest: dict[str, Any]) -> bool:
    return manifest["identity"]["hydra/sweeper/sampler"] == "grid"


def _parse_dimension(text: str, inputs: MigrationInputs) -> list[Any] | dict[str, Any]:
    """Convert a list of values, or the `repr` of an Optuna distribution, to its JSON form."""
    match = _DISTRIBUTION.fullmatch(text)
    if match is None:
        return inputs.parse_value(text)
    arguments = _DISTRIBUTION_ARGUMENT.findall(match["arguments"])
    attributes = {name: ast.literal_eval(value) for name, value in arguments}
    return {"name": match["name"], "attributes": attributes}


def _get_first_value(dimension: list[Any] | dict[str, Any]) -> Any:
    return dimension[0] if isinstance(dimension, list) else dimension["attributes"]["low"]


def _rebuild_base_configs(
    manifest: dict[str, Any],
    dimensions: dict[str, Any],
    swept_groups: list[str],
    inputs: MigrationInputs,
) -> dict[str, dict[str, Any] | str]:
    """Return the base config of each group combination."""
    command_configs = inputs.command_base_configs or {}
    example_values = [
        (key, value)
        for config in (*inputs.load_run_configs(), *command_configs.values())
        if isinstance(config, dict)
        for key, value in flatten_dict(config).items()
    ]
    typed_values = {(key, _format_stored_value(value)): value for key, value in example_values}
    shared_values = {key: value for key, value in example_values if is_operational_key(key)}
    shared_values["seed"] = min(manifest["seeds"])
    # `identity` omits the swept settings, but their presence shows which algorithm this is.
    swept_algo_values = {
        key: _get_first_value(dimension)
        for key, dimension in dimensions.items()
        if key.startswith("algo.")
    }

    base_configs = {}
    for choices in itertools.product(*(dimensions[group] for group in swept_groups)):
        combination = dict(zip(swept_groups, choices, strict=True))
        name = _format_combination(combination)
        texts = _get_setting_texts(manifest["identity"], dimensions, combination)
        if not texts:
            base_configs[name] = command_configs.get(name, f"{name} is not a valid combination.")
            continue
        flat_values = dict(swept_algo_values)
        for key, text in texts.items():
            lookup_key = (migrate_key(key), text)
            if lookup_key in typed_values:
                flat_values[key] = typed_values[lookup_key]
            else:
                flat_values[key] = _guess_value(text, inputs)
        flat_values.update(shared_values)
        if "preset" in combination:
            flat_values["preset"] = combination["preset"]
        base_configs[name] = unflatten_dict(flat_values, {"env": {"kwargs": {}}})
    return base_configs


def _format_combination(combination: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}={value if isinstance(value, str | int | float) else format_value(value)}"
        for key, value in sorted(combination.items())
    )


def _get_setting_texts(
    identity: Mapping[str, str], dimensions: Mapping[str, Any], combination: Mapping[str, Any]
) -> dict[str, str]:
    """Return the entries `KEY (for SCOPE)` of `identity` that belong to one group combination."""
    # A scope also names every other swept key without a dot, at its first value.
    undotted_values = {
        key: _get_first_value(dimension) for key, dimension in dimensions.items() if "." not in key
    }
    expected_scope = _format_combination(undotted_values | dict(combination))
    texts = {}
    for entry, text in identity.items():
        key, _, scope = entry.removesuffix(")").partition(" (for ")
        if scope == expected_scope and not key.startswith(_NON_SETTING_PREFIXES):
            texts[key] = text
    return texts


def _format_stored_value(value: Any) -> str:
    """Format a value as `identity` does: integers as floats, and strings without quotes."""
    return format_value(float(value) if type(value) is int else value, quote_strings=False)


def _guess_value(text: str, inputs: MigrationInputs) -> Any:
    value = inputs.parse_value(text)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _restore_interpolations(
    base_configs: dict[str, Any], command_configs: Mapping[str, dict[str, Any] | str]
) -> None:
    """Replace resolved values by the command's interpolations, which may be secrets, in place."""
    for name, base_config in base_configs.items():
        command_config = command_configs.get(name)
        if isinstance(base_config, dict) and isinstance(command_config, dict):
            interpolations = {
                key: value
                for key, value in flatten_dict(command_config).items()
                if has_interpolations(value)
            }
            unflatten_dict(interpolations, base_config)


def _infer_sweeper_settings(manifest: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Estimate, from the directory's contents, the sweeper's settings that format 1 lacks."""
    has_holdout = any(directory.glob("holdout/*"))
    settings = {"holdout_seeds": len(manifest["seeds"]) if has_holdout else 0}
    if not _is_grid(manifest):
        settings["n_trials"] = len(list(directory.glob("trial-*")))
    return settings
