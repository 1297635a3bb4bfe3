"""Converts an algorithm's `search_space` to dimensions, for `hydra.sweeper.tune`."""

import math
from typing import Any

from optuna.distributions import FloatDistribution

from hybrid_search.algorithms.base import Around
from hybrid_search.algorithms.registry import find_algorithm
from hybrid_search.config.env_inspector import EnvInspector
from hybrid_search.config.hydra_compat import translate_hydra_errors
from hybrid_search.config.unused_settings import find_unused_settings
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import MISSING, get_by_path
from hybrid_search.sweep.space.dimension import (
    Dimension,
    TrialParams,
    convert_params_to_overrides,
    parse_dimensions,
)
from hybrid_search.sweep.space.search_space import SearchSpace


def create_builtin_dimensions(
    space: SearchSpace, combination: TrialParams, env_inspector: EnvInspector
) -> dict[str, Dimension] | None:
    """Create the dimensions of the algorithm of one group combination.

    Args:
        space: The search space that holds the combination's base config.
        combination: The group combination.
        env_inspector: Finds out whether the env has continuous actions.

    Returns:
        The dimensions of the settings that exist and have an effect in this combination, or None
        if its settings are invalid.
    """
    try:
        values = space.resolve_values(combination)
        settings = parse_run_settings(values | {"seeds": None})
    except ConfigError:
        return None
    specifications = find_algorithm(settings.algo.name).search_space
    excluded_keys = set(find_unused_settings(settings))
    if settings.init_from and not settings.has_teacher:
        excluded_keys.update(key for key in specifications if key.startswith("network."))
    tunes_action_std = "network.initial_std" in specifications.keys() - excluded_keys
    if tunes_action_std and not env_inspector.has_continuous_actions(values):
        excluded_keys.add("network.initial_std")

    default_values = settings.to_dict()
    dimensions: dict[str, Dimension] = {}
    for key, specification in specifications.items():
        default = get_by_path(default_values, key)
        if key in excluded_keys or default is MISSING:
            continue
        if not isinstance(specification, Around):
            with translate_hydra_errors():
                dimensions |= parse_dimensions(convert_params_to_overrides({key: specification}))
        elif dimension := _create_dimension_around(default, specification.factor):
            dimensions[key] = dimension
    return dimensions


def _create_dimension_around(default: Any, factor: float) -> Dimension | None:
    """Span `default / factor` to `default * factor`, if `default` is a positive number.

    An integer is halved and doubled. Only even results are used, as mirrored sampling requires.
    """
    if isinstance(default, int) and default > 0:
        max_exponent = int(math.log2(factor))
        values = [default * 2.0**exponent for exponent in range(-max_exponent, max_exponent + 1)]
        return Dimension.from_values(
            [int(value) for value in values if value == default or value % 2 == 0]
        )
    if isinstance(default, float) and default > 0:
        low = _round_bound(default / factor)
        high = _round_bound(default * factor)
        return Dimension(value_range=FloatDistribution(low, high, log=True))
    return None


def _round_bound(bound: float) -> float:
    """Round to three significant digits."""
    return float(f"{bound:.3g}")
