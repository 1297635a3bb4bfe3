"""Merges a command into a stored sweep, for a repeated command and `hybrid-search resume` alike."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hybrid_search.config.overrides import ExplicitOverrides
from hybrid_search.settings.base import format_value
from hybrid_search.sweep.manifest import SweepManifest, is_grid_sweep
from hybrid_search.sweep.space.dimension import Dimension
from hybrid_search.sweep.space.extend import SpaceExtender, raise_sweep_conflict, sets_seeds
from hybrid_search.sweep.space.search_space import SearchSpace
from hybrid_search.training.resume import log_retained_values

_PERSISTENT_SETTINGS = (
    "objective",
    "direction",
    "constraints",
    "objective_steps",
    "holdout_seeds",
    "n_trials",
    "pruner",
    "sampler",
    "timeout",
    "max_env_steps",
    "halving",
    "rungs",
)
"""The sweeper's settings that keep their stored values unless the command sets them."""
_UNLOGGED_SETTINGS = ("sampler", "objective_steps")


def merge_manifests(
    stored: SweepManifest,
    command: SweepManifest,
    *,
    explicit: ExplicitOverrides,
    rebuild_space: Callable[[dict[str, Dimension]], SearchSpace],
    directory: Path,
) -> SweepManifest:
    """Return the sweep that results from running `command` on the `stored` sweep.

    It has the trials of both. Stored values replace the command's defaults.

    Args:
        stored: The manifest in `directory`.
        command: The manifest that the command defines by itself.
        explicit: What the command sets explicitly.
        rebuild_space: Returns the command's search space for the merged dimensions, with a base
            config for each of their group combinations.
        directory: The sweep directory, for error messages.

    Raises:
        ConfigError: If the command contradicts the stored sweep.
    """
    extender = SpaceExtender(stored.space, stored.groups, directory)
    dimensions = extender.merge_dimensions(command.space)
    merged = extender.merge_space(rebuild_space(dimensions), explicit)
    sweeper = _merge_sweeper_settings(stored.sweeper, command.sweeper, explicit, directory)
    retained_sweeper_values = {
        f"hydra.sweeper.{key}": sweeper[key]
        for key in _PERSISTENT_SETTINGS
        if sweeper[key] != command.sweeper[key] and key not in _UNLOGGED_SETTINGS
    }
    log_retained_values(merged.retained_values | retained_sweeper_values)
    return dataclasses.replace(
        command,
        space=merged.space,
        sweeper=sweeper,
        groups={
            group: choice for group, choice in stored.groups.items() if group not in dimensions
        },
        id=stored.id,
        seeds=None if sets_seeds(explicit) else stored.seeds,
        source_format_version=stored.source_format_version,
        notices=stored.notices,
    )


def _merge_sweeper_settings(
    stored: dict[str, Any], command: dict[str, Any], explicit: ExplicitOverrides, directory: Path
) -> dict[str, Any]:
    """Merge the settings under `hydra.sweeper`. The kind of sampler and `tune` cannot change."""
    sweeper = dict(command)
    for key in _PERSISTENT_SETTINGS:
        if key in stored and not explicit.overlaps(f"hydra.sweeper.{key}"):
            sweeper[key] = stored[key]
    if "sampler" in stored and explicit.keys.isdisjoint({"hydra", "hydra.sweeper.sampler"}):
        # The command's default sampler may be of another kind, so only its explicit keys apply.
        sweeper["sampler"] = stored["sampler"] | {
            key: value
            for key, value in command["sampler"].items()
            if explicit.overlaps(f"hydra.sweeper.sampler.{key}")
        }
    if is_grid_sweep(sweeper) != is_grid_sweep(stored):
        stored_kind = "a grid" if is_grid_sweep(stored) else "a sampler, not a grid"
        raise_sweep_conflict(directory, stored_kind)
    stored_tune = stored.get("tune", False)
    if command["tune"] != stored_tune:
        raise_sweep_conflict(directory, f"hydra.sweeper.tune={format_value(stored_tune)}")
    return sweeper
