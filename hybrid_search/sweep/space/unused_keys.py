"""Finds the swept and fixed keys that have no effect in some group combinations."""

import dataclasses

from hybrid_search.config.renamed_settings import check_sweep_keys_are_current
from hybrid_search.config.unused_settings import find_unused_settings
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import get_by_path
from hybrid_search.sweep.space.base_configs import is_unknown_setting
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.space.search_space import SearchSpace


def check_no_renamed_keys(space: SearchSpace, keys: set[str]) -> None:
    """Raise `ConfigError` if one of `keys` or a swept key of `space` was renamed or removed."""
    algo_names = [
        str(get_by_path(base_config, "algo.name"))
        for base_config in space.base_configs.values()
        if isinstance(base_config, dict)
    ]
    if algo_names:
        check_sweep_keys_are_current(sorted(keys.union(space.keys)), algo_names)


def add_unused_keys(space: SearchSpace, keys: set[str]) -> SearchSpace:
    """Exclude each of `keys` from the group combinations in which it has no effect.

    A key that has no effect in any combination is not excluded, so that validation rejects it.

    Args:
        space: The search space.
        keys: The swept and fixed keys to examine.

    Returns:
        A copy of `space` with these keys added to `unused_keys`.

    Raises:
        ConfigError: If no group combination has a setting with one of the keys, or if a key of the
            space was renamed or removed.
    """
    check_no_renamed_keys(space, keys)
    combinations = {
        space.get_combination_name(combination): combination
        for combination in space.iter_group_combinations()
        if combination and isinstance(space.get_base_config(combination), dict)
    }
    if not combinations or not keys:
        return space
    unconditional_space = dataclasses.replace(space, conditional_spaces=[])
    unknown_keys = {
        name: _find_unknown_keys(unconditional_space, combination, keys)
        for name, combination in combinations.items()
    }
    if unknown_everywhere := keys.intersection(*unknown_keys.values()):
        key = min(unknown_everywhere)
        raise ConfigError(
            f"{space.fixed_overrides.get(key, key)} would have no effect: none of the selected "
            "algorithms has such a setting. Remove it or check its spelling."
        )

    ineffective_keys = {}
    for name, combination in combinations.items():
        disabled_keys = _find_disabled_keys(
            unconditional_space, combination, keys, unknown_keys[name]
        )
        ineffective_keys[name] = unknown_keys[name] | disabled_keys
    ineffective_everywhere = keys.intersection(*ineffective_keys.values())
    unused_keys = {}
    for name in combinations:
        added_keys = ineffective_keys[name] - ineffective_everywhere
        if all_keys := added_keys.union(space.unused_keys.get(name, ())):
            unused_keys[name] = sorted(all_keys)
    return dataclasses.replace(space, unused_keys=unused_keys)


def _find_unknown_keys(space: SearchSpace, combination: TrialParams, keys: set[str]) -> set[str]:
    """Return those of `keys` that the combination's algorithm and optimizers do not declare."""
    values: object
    try:
        # A stored base config may omit a setting that has a default in the schema.
        values = parse_run_settings(space.resolve_values(combination) | {"seeds": None}).to_dict()
    except ConfigError:
        values = space.get_base_config(combination)
    return {key for key in keys if is_unknown_setting(values, key)}


def _find_disabled_keys(
    space: SearchSpace, combination: TrialParams, keys: set[str], unknown_keys: set[str]
) -> set[str]:
    """Return those of `keys` that have no effect at both ends of the dimensions."""
    disabled_keys = set(keys)
    for endpoint_index in (0, -1):
        params = {
            key: dimension.get_endpoints()[endpoint_index]
            for key, dimension in space.dimensions.items()
            if key not in unknown_keys
        }
        params.update(combination)
        try:
            settings = parse_run_settings(space.resolve_values(params) | {"seeds": None})
        except ConfigError:
            return set()
        disabled_keys.intersection_update(find_unused_settings(settings, keys))
    return disabled_keys
