"""Rejection of renamed and removed settings, and of Stable-Baselines3's names, in user input.

A user's algorithm may declare a setting with the former name of a built-in algorithm's setting.
A key under `algo` can therefore be rejected only after the algorithm is known.
"""

from collections.abc import Collection, Iterable

from hybrid_search.algorithms.registry import find_algorithm
from hybrid_search.config.sb3_names import check_not_sb3_name
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import Settings
from hybrid_search.storage.migrations.renames import REMOVED_PRESETS, check_key_is_current


def check_keys_are_current(keys: Iterable[str], algo_model: type[Settings] | None = None) -> None:
    """Check that no key is a renamed or removed setting, or a name of Stable-Baselines3's.

    Args:
        keys: Dotted keys.
        algo_model: The settings class of the run's algorithm, whose fields are all accepted.

    Raises:
        ConfigError: If a key was renamed or removed. The message gives the new name, if any.
    """
    field_names = algo_model.model_fields if algo_model else ()
    declared_keys = {f"algo.{name}" for name in field_names}
    for key in keys:
        # The keys below a declared field belong to its value.
        if ".".join(key.split(".")[:2]) not in declared_keys:
            _check_key(key)


def _check_key(key: str) -> None:
    check_key_is_current(key)
    check_not_sb3_name(key)


def check_non_algo_keys_are_current(keys: Iterable[str]) -> None:
    """Check the keys outside `algo`, which do not depend on the algorithm.

    Raises:
        ConfigError: If such a key was renamed or removed.
    """
    check_keys_are_current(key for key in keys if not key.startswith("algo."))


def check_sweep_keys_are_current(keys: Iterable[str], algo_names: Collection[str]) -> None:
    """Check the keys of a sweep, whose trials have the `algo.name` values in `algo_names`.

    Raises:
        ConfigError: If a key was renamed or removed, and none of the algorithms declares it.
    """
    for key in keys:
        try:
            _check_key(key)
        except ConfigError:
            field_name = key.removeprefix("algo.").partition(".")[0]
            algo_models = (find_algorithm(name).Settings for name in algo_names)
            if not any(field_name in model.model_fields for model in algo_models):
                raise


def is_removed_preset(algo: str, preset: str) -> bool:
    """Return whether an earlier release had `preset` for the algorithm `algo`."""
    return (algo, preset) in REMOVED_PRESETS
