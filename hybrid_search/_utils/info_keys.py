"""The names of an episode's `info` metrics. This module is fast to import, unlike `envs`."""

from collections.abc import Collection

SUM_SUFFIX = "_sum"
NONFINITE_SUFFIX = "_nonfinite"
"""A step at which `NAME` is NaN or infinite reports `NAME_nonfinite=1` in its place."""
DETAIL_SUFFIXES = ("_mean", "_min", "_max")
"""The reductions that default tables and charts omit, unlike the last value and the sum."""


def split_info_key(key: str, keys: Collection[str]) -> tuple[str, str]:
    """Return the env's own key that a metric is derived from, and the suffix of the reduction.

    Args:
        key: The metric's name, with any prefix, such as `cost_max` or `info.cost_max`.
        keys: All metrics of the same episodes. They tell a reduction from a key that the env itself
            spells that way, because only the env's own keys have a sum.

    Returns:
        `("cost", "_max")` for `cost_max`, and `("cost", "")` for the value at the last step.
    """
    if key + SUM_SUFFIX not in keys:
        for suffix in (SUM_SUFFIX, *DETAIL_SUFFIXES):
            name = key.removesuffix(suffix)
            if name != key and name + SUM_SUFFIX in keys:
                return name, suffix
    return key, ""


def select_main_info_keys(keys: Collection[str]) -> list[str]:
    """Return the last values and the sums among `keys`, in their original order."""
    return [key for key in keys if split_info_key(key, keys)[1] not in DETAIL_SUFFIXES]
