"""Splitting episodes, envs and sampler states into shards for threads, processes and clusters."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hybrid_search.rollouts.types import SamplerState

MAX_SHARD_SIZE = 64
"""The maximum number of episodes in one request to a worker, for an env that Python steps."""

MIN_SECONDS_PER_THREAD = 5e-4
"""The expected duration of a shard below which another thread costs more than it saves."""

_PER_STEP_KEYS = frozenset({"actions", "action_update_counts"})


def split_evenly(item_count: int, shard_count: int) -> list[slice]:
    """Split `range(item_count)` into `shard_count` slices whose sizes differ by at most one."""
    boundaries = [item_count * index // shard_count for index in range(shard_count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


def split_into_batches(item_count: int, batch_size: int) -> list[slice]:
    """Split `range(item_count)` into slices of `batch_size` items. The last may be smaller."""
    return [
        slice(start, min(item_count, start + batch_size))
        for start in range(0, item_count, batch_size)
    ]


def get_guided_shard_size(remaining_count: int, worker_count: int) -> int:
    """Return the size of the next shard of episodes under guided self-scheduling.

    The shards shrink as the work runs out, so that all workers finish at about the same time
    however much the episode lengths vary.

    Args:
        remaining_count: The number of episodes that are not yet assigned.
        worker_count: The number of workers.
    """
    return min(MAX_SHARD_SIZE, math.ceil(remaining_count / (2 * worker_count)))


def split_guided(episode_count: int, worker_count: int) -> list[slice]:
    """Split `range(episode_count)` into shrinking slices, as `get_guided_shard_size` sizes them."""
    shards = []
    start = 0
    while start < episode_count:
        stop = start + get_guided_shard_size(episode_count - start, worker_count)
        shards.append(slice(start, stop))
        start = stop
    return shards


class EpisodeShard(NamedTuple):
    """Consecutive episodes, for a worker that receives only the members that run them.

    Attributes:
        selected_members: The sorted indices of those members in the whole population.
        members: For each episode, an index into `selected_members`.
        seeds: For each episode, its env seed.
    """

    selected_members: np.ndarray
    members: np.ndarray
    seeds: np.ndarray


def create_episode_shard(members: np.ndarray, seeds: np.ndarray, episodes: slice) -> EpisodeShard:
    """Select `episodes` from the per-episode `members` and `seeds`, and renumber their members."""
    selected_members, renumbered_members = np.unique(members[episodes], return_inverse=True)
    return EpisodeShard(
        selected_members=selected_members, members=renumbered_members, seeds=seeds[episodes]
    )


class EnvShard(NamedTuple):
    """Consecutive envs of a sampler, for a worker that receives only the members that own them.

    Attributes:
        env_slice: The indices of the envs in the whole sampler.
        member_slice: The indices of those members in the whole population.
        members: For each env, its member's index relative to `member_slice.start`.
        seeds: For each env, the seed of its first episode.
    """

    env_slice: slice
    member_slice: slice
    members: np.ndarray
    seeds: np.ndarray


def split_envs(members: np.ndarray, seeds: np.ndarray, shard_count: int) -> list[EnvShard]:
    """Split a sampler's envs evenly.

    Args:
        members: The member of each env, in ascending order.
        seeds: The first seed of each env.
        shard_count: The number of shards, at most the number of envs.

    Returns:
        The shards, in env order.
    """
    shards = []
    for env_slice in split_evenly(len(members), shard_count):
        shard_members = members[env_slice]
        first_member = shard_members[0]
        shards.append(
            EnvShard(
                env_slice=env_slice,
                member_slice=slice(first_member, shard_members[-1] + 1),
                members=shard_members - first_member,
                seeds=seeds[env_slice],
            )
        )
    return shards


def split_sampler_state(state: SamplerState, shards: Sequence[EnvShard]) -> list[SamplerState]:
    """Split a sampler's state into the states of its shards.

    Every array has one row for each env, except those in `_PER_STEP_KEYS`, which concatenate the
    envs' logs. A vector env's state has another layout, but it always has a single shard.
    """
    if len(shards) == 1:
        return [state]
    shard_states = [
        {key: array[shard.env_slice] for key, array in state.items()} for shard in shards
    ]
    if "actions" in state:
        log_offsets = np.concatenate([[0], np.cumsum(state["episode_lengths"])])
        for shard_state, shard in zip(shard_states, shards, strict=True):
            start = log_offsets[shard.env_slice.start]
            stop = log_offsets[shard.env_slice.stop]
            shard_state |= {key: state[key][start:stop] for key in _PER_STEP_KEYS & state.keys()}
    return shard_states


def merge_sampler_states(shard_states: Sequence[SamplerState]) -> SamplerState:
    """Concatenate the states of a sampler's shards. It is the inverse of `split_sampler_state`."""
    return {
        key: np.concatenate([shard_state[key] for shard_state in shard_states])
        for key in shard_states[0]
    }


def split_action_logs(state: SamplerState) -> list[np.ndarray]:
    """Return each env's actions since its last reset, `[steps, action_size]`, from a state."""
    return split_by_env(state["actions"], state["episode_lengths"])


def split_by_env(step_values: np.ndarray, episode_lengths: np.ndarray) -> list[np.ndarray]:
    """Split an array that has one row for each step of the envs' current episodes."""
    return np.split(step_values, np.cumsum(episode_lengths)[:-1])


class ThreadSharder:
    """Splits a repeated job over as many threads as the duration of its last run justifies."""

    def __init__(self, thread_pool: ThreadPoolExecutor, max_thread_count: int) -> None:
        """Use the calling thread and up to `max_thread_count - 1` threads of `thread_pool`."""
        self._thread_pool = thread_pool
        self._max_thread_count = max_thread_count
        self._seconds_per_row = 0.0

    def map_shards[Result](
        self, process_shard: Callable[[slice], Result], row_count: int
    ) -> list[Result]:
        """Call `process_shard` concurrently on slices that together cover `range(row_count)`.

        Args:
            process_shard: The job. It must release the GIL to gain from threads.
            row_count: The number of independent rows, such as envs or episodes.

        Returns:
            The result for each slice, in order. There is always at least one.
        """
        useful_thread_count = int(row_count * self._seconds_per_row / MIN_SECONDS_PER_THREAD)
        thread_count = max(1, min(self._max_thread_count, row_count, useful_thread_count))
        caller_shard, *pool_shards = split_evenly(row_count, thread_count)
        futures = [self._thread_pool.submit(process_shard, shard) for shard in pool_shards]
        start_time = time.perf_counter()
        caller_result = process_shard(caller_shard)
        self._seconds_per_row = (time.perf_counter() - start_time) / max(1, caller_shard.stop)
        return [caller_result, *(future.result() for future in futures)]
