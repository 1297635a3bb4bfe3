"""Whether, and with which settings, a command continues the run that a directory holds."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hybrid_search._utils.env_interpolation import resolve_interpolations
from hybrid_search._utils.retry import path_exists
from hybrid_search._utils.state import StateDict
from hybrid_search.config.overrides import ExplicitOverrides
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.settings.base import flatten_dict, format_value
from hybrid_search.settings.run import RunSettings, get_identity_values, is_operational_key
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.stopping import StopRule

logger = logging.getLogger(__name__)

_MAX_LOGGED_VALUES = 6
_MOST_SIGNIFICANT_KEYS = ("algo.name", "env.id")
_MISSING = object()


def diff_configs(old_values: dict[str, Any], new_values: dict[str, Any]) -> list[str]:
    """Return the dotted keys that make two configs different runs, the most significant first."""
    old_identity = get_identity_values(old_values)
    keys = _find_changed_keys(old_identity, get_identity_values(new_values))
    if keys:
        # A stored config may hold the value of an environment variable that the new one refers to.
        with suppress(ConfigError):
            resolved_identity = get_identity_values(resolve_interpolations(new_values))
            keys &= _find_changed_keys(old_identity, resolved_identity)
    return sorted(keys, key=lambda key: (key not in _MOST_SIGNIFICANT_KEYS, key))


def _find_changed_keys(old_values: dict[str, Any], new_values: dict[str, Any]) -> set[str]:
    """Return the keys whose values differ between two flat dicts."""
    changed_keys = set()
    for key in old_values | new_values:
        old_value = old_values.get(key, _MISSING)
        new_value = new_values.get(key, _MISSING)
        # Comparing the representations makes NaN equal to NaN.
        if old_value != new_value and repr(old_value) != repr(new_value):
            changed_keys.add(key)
    return changed_keys


def format_change(key: str, old_values: dict[str, Any], new_values: dict[str, Any]) -> str:
    """Return `key=OLD, not NEW` for an error message."""
    old_text = format_value(flatten_dict(old_values).get(key, "unset"))
    new_text = format_value(flatten_dict(new_values).get(key, "unset"))
    return f"{key}={old_text}, not {new_text}"


def _is_budget_key(key: str) -> bool:
    return key.startswith("stop.")


def merge_stored_values(
    values: dict[str, Any],
    stored_values: dict[str, Any],
    explicit: ExplicitOverrides,
    stored_groups: Mapping[str, str],
) -> dict[str, Any]:
    """Return `values` with the stored value in place of each default.

    Args:
        values: The values that the current command composed.
        stored_values: The values of the stored run.
        explicit: What the user set in the current command. Those values, and operational settings
            such as `workers`, are taken from `values`.
        stored_groups: The group choices that the stored run began with.
    """
    for key in diff_configs(stored_values, values):
        if key.endswith(".name") and explicit.covers(key, stored_groups):
            # Another algorithm or optimizer has other keys. The caller rejects the change.
            return values

    def merge_level(stored: dict[str, Any], current: dict[str, Any], prefix: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for name in stored | current:
            key = f"{prefix}{name}"
            stored_value = stored.get(name, {})
            current_value = current.get(name, {})
            if is_operational_key(key) or explicit.covers(key, stored_groups):
                if name in current:
                    merged[name] = current_value
            elif isinstance(stored_value, dict) and isinstance(current_value, dict):
                children = merge_level(stored_value, current_value, f"{key}.")
                if children or name in stored:
                    merged[name] = children
            elif name in stored:
                merged[name] = stored_value
        return merged

    return copy.deepcopy(merge_level(stored_values, values, ""))


def get_retained_values(merged_values: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, the stored values by which `merged_values` differs from `values`."""
    flat_values = flatten_dict(merged_values)
    changed_keys = diff_configs(merged_values, values)
    return {key: flat_values[key] for key in changed_keys if key in flat_values}


def log_retained_values(retained_values: Mapping[str, Any]) -> None:
    """Warn that these stored values take precedence over the current defaults."""
    if not retained_values:
        return
    assignments = [f"{key}={format_value(value)}" for key, value in retained_values.items()]
    text = ", ".join(assignments[:_MAX_LOGGED_VALUES])
    if len(assignments) > _MAX_LOGGED_VALUES:
        text += f" and {len(assignments) - _MAX_LOGGED_VALUES} more"
    logger.warning(f"Keeping the stored {text}.")


def resolve_resumed_values(
    values: dict[str, Any], run_directory: RunDirectory, explicit: ExplicitOverrides
) -> dict[str, Any]:
    """Return the values with which a command continues a stored run, and log the retained ones."""
    stored_groups = run_directory.read_metadata().get("groups", {})
    merged_values = merge_stored_values(
        values, run_directory.read_config(), explicit, stored_groups
    )
    log_retained_values(get_retained_values(merged_values, values))
    return merged_values


def check_no_conflicting_files(run_directory: RunDirectory) -> None:
    """Raise `ConfigError` if a run here would overwrite a file that no run wrote."""
    conflicting_file = run_directory.find_conflicting_file()
    if conflicting_file:
        raise ConfigError(
            f"{run_directory.path} holds a {conflicting_file.name} that belongs to no run. "
            "Choose another directory."
        )


def check_checkpoint_settings(
    checkpoint: StateDict, values: dict[str, Any], run_directory: RunDirectory
) -> None:
    """Raise `ConfigError` if the checkpoint was trained with other `values`, the budget aside."""
    trained_values = checkpoint["settings"]
    if not trained_values:
        return
    for key in diff_configs(trained_values, values):
        if not _is_budget_key(key):
            raise ConfigError(
                f"{run_directory.checkpoint_path} was trained with "
                f"{format_change(key, trained_values, values)}. Undo the change to "
                f"{run_directory.config_path.name}, or choose another directory."
            )


def find_archived_result(
    values: dict[str, Any], run_directory: RunDirectory
) -> RunDirectory | None:
    """Return the result that the run reached with exactly these values before it was extended."""
    for archived in run_directory.list_archived_results():
        with suppress(ConfigError, CorruptFileError):
            if not diff_configs(archived.read_config(), values):
                return archived
    return None


def find_finished_run(settings: RunSettings, run_directory: RunDirectory) -> RunDirectory | None:
    """Find the existing result of `settings`.

    Returns:
        `run_directory` or one of its archived results, or None if there is training left to do.

    Raises:
        ConfigError: If `settings` cannot continue the run in `run_directory`.
    """
    check_no_conflicting_files(run_directory)
    if not path_exists(run_directory.config_path):
        return None
    stored_values = run_directory.read_config()
    values = settings.to_dict()
    changed_keys = diff_configs(stored_values, values)
    for key in changed_keys:
        if not _is_budget_key(key):
            raise ConfigError(
                f"{run_directory.path} holds a run with "
                f"{format_change(key, stored_values, values)}. "
                "Only its budget can change; otherwise choose another directory."
            )
    if changed_keys:
        checkpoint = run_directory.read_checkpoint()
        if checkpoint is None:
            return None
        rows = run_directory.read_metrics(checkpoint["metrics_size"])
        stop_index = _find_stop_index(settings.stop, rows)
        if stop_index is None and not checkpoint["stop_request"]:
            return None
        is_past_budget = bool(rows) and rows[-1]["env_steps"] > settings.stop.step_limit
        if is_past_budget or (stop_index is not None and stop_index < len(rows) - 1):
            archived = find_archived_result(values, run_directory)
            if archived:
                return archived
            raise ConfigError(
                f"{run_directory.path} holds a run with "
                f"{format_change(changed_keys[0], stored_values, values)}, and is past that, at "
                f"{rows[-1]['iteration']:,} iterations and {rows[-1]['env_steps']:,} env steps. "
                "Give a budget that it has not passed."
            )
    return run_directory if run_directory.read_summary() else None


def _find_stop_index(settings: StopSettings, rows: list[MetricsRow]) -> int | None:
    """Return the index of the first row after which `settings` would have stopped the run."""
    rule = StopRule(settings)
    for index, metrics in enumerate(rows):
        rule.update(metrics)
        if rule.reason:
            return index
    return None
