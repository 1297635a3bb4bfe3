"""Episode infos from a vector env, whose `info` holds an array under each key."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

import numpy as np

from hybrid_search._utils.info_keys import NONFINITE_SUFFIX
from hybrid_search.envs.arrays import to_numpy
from hybrid_search.envs.info import (
    MAX_MAGNITUDE,
    EpisodeInfo,
    InfoStatistics,
    extract_episode_info,
    to_scalar,
)

_INITIAL_STATISTICS = np.array(astuple(InfoStatistics()))


class VectorInfoAccumulator:
    """Reduces the scalars in the `info` of each sub-env over its current episode."""

    def __init__(self, num_envs: int, *, is_same_step: bool) -> None:
        """Start empty. With `is_same_step`, `final_info` describes an episode's end."""
        self._num_envs = num_envs
        self._is_same_step = is_same_step
        # By key, the fields of each sub-env's `InfoStatistics`, of shape `[4, num_envs]`.
        self._statistics: dict[str, np.ndarray] = {}

    def clear(self) -> None:
        """Discard the statistics of all sub-envs."""
        self._statistics = {}

    def add_step(
        self, info: Any, is_transition: np.ndarray, done: np.ndarray
    ) -> dict[int, EpisodeInfo]:
        """Add the `info` of one step, and return the infos of the episodes that it ends.

        Args:
            info: The `info` that the vector env's `step` returned.
            is_transition: False where `info` belongs to an autoreset, of shape `[num_envs]`.
            done: Whether each sub-env's episode ended.

        Returns:
            The episode infos by env index. It is empty for an env that has reported nothing.
        """
        if not (info or self._statistics):
            return {}
        if not isinstance(info, Mapping):
            info = {}
        if self._is_same_step and "final_info" in info:
            self._add_columns(info, ~done)
            columns = self._add_columns(info["final_info"], done)
        else:
            columns = self._add_columns(info, is_transition)

        episode_infos = {}
        for env_index in done.nonzero()[0].tolist():
            last_values = {
                key: values[env_index] for key, values, is_valid in columns if is_valid[env_index]
            }
            statistics_by_key = {}
            for key, fields in self._statistics.items():
                statistics = InfoStatistics(*fields[:, env_index].tolist())
                if statistics.count:
                    statistics_by_key[key] = statistics
                    fields[:, env_index] = _INITIAL_STATISTICS
            episode_infos[env_index] = extract_episode_info(last_values, statistics_by_key)
        return episode_infos

    def _add_columns(
        self, info: Any, is_selected: np.ndarray
    ) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Add the values of the selected sub-envs. Return each key, its values and their mask."""
        columns = []
        for key, values in self._iter_columns(info):
            is_reported = is_selected
            has_value = info.get(f"_{key}")
            if has_value is not None:
                is_reported = is_selected & to_numpy(has_value).astype(bool, copy=False)
            is_finite = np.abs(values) < MAX_MAGNITUDE
            is_valid = is_reported & is_finite
            if not is_finite.all() and to_numpy(info[key]).dtype.kind == "f":
                flags = {f"{key}{NONFINITE_SUFFIX}": np.ones(self._num_envs)}
                self._add_columns(flags, is_reported & ~is_finite)
            if key not in self._statistics:
                if not is_valid.any():
                    continue
                self._statistics[key] = np.tile(_INITIAL_STATISTICS[:, None], self._num_envs)
            totals, counts, minima, maxima = self._statistics[key]
            np.add(totals, values, out=totals, where=is_valid)
            counts += is_valid
            np.minimum(minima, values, out=minima, where=is_valid)
            np.maximum(maxima, values, out=maxima, where=is_valid)
            columns.append((key, values, is_valid))
        return columns

    def _iter_columns(self, info: Any) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the keys with one value per sub-env, and the values as float64 or NaN."""
        if not isinstance(info, Mapping):
            return
        for key, values in info.items():
            if getattr(values, "shape", None) != (self._num_envs,) or str(key).startswith("_"):
                continue
            array = to_numpy(values)
            if array.dtype.kind in "biuf":
                yield key, array.astype(float, copy=False)
            elif array.dtype == object:  # Gymnasium collects NumPy's booleans in such an array.
                yield key, np.array([to_scalar(value) for value in array])
