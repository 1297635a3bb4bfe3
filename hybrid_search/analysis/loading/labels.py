"""Builds short labels that distinguish configurations by the settings in which they differ."""

from collections import Counter
from collections.abc import Sequence

from hybrid_search.analysis.loading.runs import Configuration
from hybrid_search.analysis.tables import format_cell
from hybrid_search.settings.run import is_constructor_argument

_MAX_LABEL_KEYS = 3
_PREFERRED_KEYS = (
    "network.target",
    "optimizer.name",
    "network.hidden",
    "optimizer.lr",
    "algo.sigma2",
)
"""The most informative keys, which are chosen first among keys that distinguish equally well."""


def find_varying_keys(configurations: Sequence[Configuration]) -> list[str]:
    """Return the sorted keys whose value is not the same in all configurations."""
    keys = sorted({key for configuration in configurations for key in configuration})
    return [key for key in keys if _count_distinct(configurations, [key]) > 1]


def _count_distinct(configurations: Sequence[Configuration], keys: Sequence[str]) -> int:
    """Count the configurations that are distinct when only `keys` are compared."""
    return len({tuple(map(configuration.get, keys)) for configuration in configurations})


def _select_label_keys(configurations: Sequence[Configuration]) -> list[str]:
    """Return all varying keys if there are few, or else a greedy subset that distinguishes all."""
    varying_keys = find_varying_keys(configurations)
    if len(varying_keys) <= _MAX_LABEL_KEYS:
        return varying_keys
    candidates = sorted(varying_keys, key=(*_PREFERRED_KEYS, *varying_keys).index)
    distinct_count = _count_distinct(configurations, varying_keys)
    selected_keys: list[str] = []
    while _count_distinct(configurations, selected_keys) < distinct_count:
        best_key = max(
            candidates, key=lambda key: _count_distinct(configurations, [*selected_keys, key])
        )
        selected_keys.append(best_key)
    return selected_keys


def _abbreviate_keys(keys: Sequence[str]) -> dict[str, str]:
    """Shorten `GROUP.name` to `GROUP`, and other keys to their last component if it is unique."""
    leaf_counts = Counter(key.rpartition(".")[2] for key in keys)
    abbreviations = {}
    for key in keys:
        group, _, leaf = key.rpartition(".")
        if leaf == "name":
            abbreviations[key] = group
        elif leaf_counts[leaf] == 1:
            abbreviations[key] = leaf
        else:
            abbreviations[key] = key
    return abbreviations


def round_setting(key: str, value: str) -> str:
    """Round a numeric setting to four significant digits, and return any other unchanged.

    An argument to the user's env or module is never rounded, because it may be a string that only
    looks like a number.
    """
    if is_constructor_argument(key):
        return value
    try:
        number = float(value)
    except ValueError:
        return value
    return format_cell(number)


def create_labels(configurations: Sequence[Configuration]) -> list[str]:
    """Label each configuration with enough `key=value` pairs to distinguish it from the others.

    Values are rounded, unless rounding would give two different configurations the same label.
    """
    keys = _select_label_keys(configurations)
    abbreviations = _abbreviate_keys(keys)
    # A disabled setting is absent from a configuration. An absent argument or wrapper is not null.
    null_values = {
        key: "null" for key in keys if not is_constructor_argument(key) and "wrappers" not in key
    }
    configurations = [null_values | configuration for configuration in configurations]

    def format_label(configuration: Configuration, *, round_values: bool) -> str:
        values = {key: configuration[key] for key in keys if key in configuration}
        if round_values:
            values = {key: round_setting(key, value) for key, value in values.items()}
        return " ".join(f"{abbreviations[key]}={value}" for key, value in values.items())

    labels = [format_label(configuration, round_values=True) for configuration in configurations]
    if len(set(labels)) == _count_distinct(configurations, keys):
        return labels
    return [format_label(configuration, round_values=False) for configuration in configurations]
