"""The run that `init_from` names, and the settings that a new run inherits from it."""

from collections.abc import Mapping
from typing import Any

from hybrid_search.settings.network import SHAPE_KEYS
from hybrid_search.settings.run import to_absolute_path
from hybrid_search.storage.policy_location import PolicyLocation, locate_policy


def locate_source_run(init_from: str, *, best: bool = True) -> PolicyLocation:
    """Interpret `init_from`, which is a run directory or a policy file, and `init_from_best`."""
    return locate_policy(to_absolute_path(init_from), best=best)


def get_inherited_settings(
    network: Mapping[str, Any], *, normalize_observations: bool
) -> dict[str, Any]:
    """Return, by dotted key, the settings that must match for a policy to act as it did.

    Args:
        network: The values of a run's `network` group.
        normalize_observations: Whether that run normalizes observations.
    """
    inherited = {f"network.{key}": network.get(key) for key in SHAPE_KEYS}
    inherited["algo.normalize_observations"] = normalize_observations
    return inherited
