"""Scalar metrics from the `info` dicts of an episode: their last values and their reductions."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid_search._utils.info_keys import (
    DETAIL_SUFFIXES,
    NONFINITE_SUFFIX,
    SUM_SUFFIX,
    select_main_info_keys,
    split_info_key,
)

MAX_INFO_KEYS = 64
"""The maximum number of last values and sums, both per episode and per run.

Each sum is accompanied by a mean, a minimum and a maximum, which do not count.
"""

MAX_MAGNITUDE = 1e300
"""A value of this magnitude counts as infinite, because its sums could overflow."""

_KEY_PATTERN = re.compile(r"[\w./ -]{1,64}")
_NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)

type EpisodeInfo = dict[str, float]
"""`NAME` is the value at an episode's last step. `NAME_sum`, `NAME_mean`, `NAME_min` and `NAME_max`
reduce the values of the steps that report it."""


@dataclass(slots=True)
class InfoStatistics:
    """The running reductions of one `info` key over the steps of an episode that report it."""

    total: float = 0.0
    count: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf


def _add_detail_keys(main_keys: Iterable[str], keys: Collection[str]) -> list[str]:
    """Return `main_keys`, with each sum followed by its mean, minimum and maximum from `keys`."""
    selected_keys = []
    for key in main_keys:
        selected_keys.append(key)
        if key.endswith(SUM_SUFFIX):
            name = key.removesuffix(SUM_SUFFIX)
            selected_keys += [name + suffix for suffix in DETAIL_SUFFIXES if name + suffix in keys]
    return selected_keys


def _select_keys(keys: Collection[str]) -> list[str]:
    """Return the keys within `MAX_INFO_KEYS`: `is_success`, then the others alphabetically.

    The reductions follow their value.
    """

    def get_sort_key(key: str) -> tuple[bool, str, str]:
        name, suffix = split_info_key(key, keys)
        return name != "is_success", name, suffix

    main_keys = sorted(select_main_info_keys(keys), key=get_sort_key)
    return _add_detail_keys(main_keys[:MAX_INFO_KEYS], keys)


def to_scalar(value: Any) -> float:
    """Convert a number, a boolean or an array of one of them. Anything else becomes NaN."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, _NUMBER_TYPES):
        return math.nan
    try:
        return float(value)
    except OverflowError:  # An integer may be a hash or a bitboard.
        return math.nan


def add_step_info(statistics_by_key: dict[Any, InfoStatistics], info: Any) -> None:
    """Add the finite scalars of one step's `info` to the statistics. It runs at every env step."""
    if type(info) is not dict and not isinstance(info, Mapping):  # The first test is faster.
        return
    for key, value in info.items():
        scalar = float(value) if isinstance(value, float) else to_scalar(value)
        if -MAX_MAGNITUDE < scalar < MAX_MAGNITUDE:
            statistics = statistics_by_key.get(key)
            if statistics is None:
                statistics = statistics_by_key[key] = InfoStatistics()
            statistics.total += scalar
            statistics.count += 1.0
            # The comparisons are faster than calls of `min` and `max`.
            if scalar < statistics.minimum:
                statistics.minimum = scalar
            if scalar > statistics.maximum:
                statistics.maximum = scalar
        elif _is_float(value):
            add_step_info(statistics_by_key, {f"{key}{NONFINITE_SUFFIX}": 1.0})


def _is_float(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1 and value.dtype.kind == "f"
    return isinstance(value, (float, np.floating))


def _is_valid_metric(key: Any, value: float) -> bool:
    return abs(value) < MAX_MAGNITUDE and isinstance(key, str) and bool(_KEY_PATTERN.fullmatch(key))


def extract_episode_info(
    last_info: Any, statistics_by_key: Mapping[Any, InfoStatistics]
) -> EpisodeInfo:
    """Combine the finite numbers and booleans of an episode's last `info` with their reductions.

    Args:
        last_info: The `info` of the last step. Anything other than a mapping counts as empty.
        statistics_by_key: The statistics of each key that the episode has reported. If the env
            itself reports a key such as `NAME_sum`, that takes precedence over the reduction.

    Returns:
        The entries within `MAX_INFO_KEYS`, each with a key that is valid as a metric name.
    """
    scalars = {}
    for key, statistics in statistics_by_key.items():
        if _is_valid_metric(key, statistics.total):
            scalars[f"{key}_sum"] = statistics.total
            scalars[f"{key}_mean"] = statistics.total / statistics.count
            scalars[f"{key}_min"] = statistics.minimum
            scalars[f"{key}_max"] = statistics.maximum
    if last_info and isinstance(last_info, Mapping):
        for key, value in last_info.items():
            scalar = to_scalar(value)
            if _is_valid_metric(key, scalar):
                scalars[key] = scalar
    if len(scalars) <= MAX_INFO_KEYS:
        return scalars
    return {key: scalars[key] for key in _select_keys(scalars)}


def average_episode_infos(episode_infos: Iterable[EpisodeInfo]) -> EpisodeInfo:
    """Average each sum over all episodes, and every other key over the episodes that have it.

    The sum of a key that an episode never reports, such as that of a rare event, is 0. The result
    does not depend on the order of the episodes.
    """
    values_by_key = defaultdict(list)
    episode_count = 0
    for episode_info in episode_infos:
        episode_count += 1
        for key, value in episode_info.items():
            values_by_key[key].append(value)
    means = {}
    for key in _select_keys(values_by_key):
        values = values_by_key[key]
        divisor = episode_count if key.endswith(SUM_SUFFIX) else len(values)
        means[key] = math.fsum(values) / divisor
    return means


class InfoAggregator:
    """Turns episode infos into metrics, with a limit on the distinct keys of a whole run.

    The limit exists because each key becomes a chart in a tracker.

    Attributes:
        names: The last values and sums that have been admitted so far, at most `MAX_INFO_KEYS`.
    """

    def __init__(self) -> None:
        """Start with no admitted keys."""
        self.names: list[str] = []

    def compute_metrics(
        self, prefix: str, episode_infos: Iterable[EpisodeInfo], *, is_detailed: bool = False
    ) -> EpisodeInfo:
        """Average the episode infos, and admit new keys while the limit allows it.

        Args:
            prefix: The start of each metric's name.
            episode_infos: One info for each episode.
            is_detailed: Whether to add each key's mean, minimum and maximum over an episode. That
                suits evaluations, which are far fewer than iterations.

        Returns:
            The mean of each admitted key, under the name `{prefix}/{key}`.
        """
        means = average_episode_infos(episode_infos)
        main_names = select_main_info_keys(means)
        new_names = [name for name in main_names if name not in self.names]
        self.names += new_names[: MAX_INFO_KEYS - len(self.names)]
        names = [name for name in main_names if name in self.names]
        if is_detailed:
            names = _add_detail_keys(names, means)
        return {f"{prefix}/{name}": means[name] for name in names}
