"""A batch of EnvPool's equivalents of Gymnasium envs, with a seed for each episode."""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.envs.batch import EnvBatch, EpisodeEnd
from hybrid_search.envs.descriptor import FALLBACK_TIME_LIMIT, EnvDescriptor
from hybrid_search.envs.observations import create_batch_observation_writer
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.errors import ConfigError

_SEEDS_PER_ENV = 8


class _PoolGroup(NamedTuple):
    """The envs of the batch whose current episodes run in the same pool."""

    pool: Any
    env_indices: np.ndarray
    instance_ids: np.ndarray


class EnvPoolBatch(EnvBatch):
    """A batch whose episodes run in EnvPool instances, each of which is used for one episode.

    EnvPool seeds an instance only when it builds the pool. An env's seed increases by 1 from one
    episode to the next, so each new pool holds unused instances for the next few seeds of every
    env. The envs move to the newest pool as their episodes end.
    """

    def __init__(
        self, descriptor: EnvDescriptor, num_envs: int, step_counter: StepCounter, thread_count: int
    ) -> None:
        """Allocate the buffers for `num_envs` envs that EnvPool steps on `thread_count` threads."""
        super().__init__(descriptor, num_envs, step_counter)
        self._thread_count = min(thread_count, num_envs)
        self._write_observations = create_batch_observation_writer(
            descriptor.observation_space,
            descriptor.observation_layout,
            observation_offset=None,
            inputs=self.inputs,
        )
        # The first pool has only one seed for each env, since an evaluation may need no more.
        self._seeds_per_env = 1
        self._newest_pool: Any = None
        # The newest pool's unused instance for each pair of env index and seed.
        self._unused_instance_ids: dict[tuple[int, int], int] = {}
        self._pool_by_env: dict[int, Any] = {}
        self._instance_ids = np.zeros(num_envs, np.int32)
        self._grouped_env_indices: list[int] = []
        self._groups: list[_PoolGroup] = []

    def _build_pool(self, seeds: np.ndarray) -> None:
        import envpool

        instance_keys = [
            (env_index, seed + increment)
            for env_index, seed in enumerate(seeds.tolist())
            for increment in range(self._seeds_per_env)
        ]
        with warnings.catch_warnings(action="ignore"):  # EnvPool warns about its spaces' precision.
            self._newest_pool = envpool.make_gymnasium(
                self.descriptor.id,
                num_envs=len(instance_keys),
                num_threads=self._thread_count,
                seed=[seed for _, seed in instance_keys],
                max_episode_steps=self.descriptor.time_limit or FALLBACK_TIME_LIMIT,
            )
            pool_shape = self._newest_pool.observation_space.shape
        expected_shape = self.descriptor.observation_space.shape
        if pool_shape != expected_shape:
            raise ConfigError(
                f"EnvPool's {self.descriptor.id} has observations of shape {pool_shape}, but "
                f"Gymnasium's has {expected_shape}. Use env.backend=gymnasium."
            )
        self._unused_instance_ids = {key: index for index, key in enumerate(instance_keys)}
        self._seeds_per_env = _SEEDS_PER_ENV

    def reset(self, env_indices: list[int], seeds: np.ndarray) -> None:
        """Move the envs `env_indices` to unused instances, building a new pool if necessary."""
        instance_keys = [(env_index, int(seeds[env_index])) for env_index in env_indices]
        if not all(key in self._unused_instance_ids for key in instance_keys):
            self._build_pool(seeds)
        self._instance_ids[env_indices] = [
            self._unused_instance_ids.pop(key) for key in instance_keys
        ]
        self._pool_by_env.update(dict.fromkeys(env_indices, self._newest_pool))
        observations, _ = self._newest_pool.reset(self._instance_ids[env_indices])
        self._write_observations(env_indices, observations)
        self._grouped_env_indices = []

    def step(self, env_indices: list[int], actions: np.ndarray) -> list[EpisodeEnd]:
        """Step the envs `env_indices`, with one call for each pool that they run in."""
        if env_indices != self._grouped_env_indices:
            self._group_by_pool(env_indices)
        self._step_counter.count += len(env_indices)
        episode_ends = []
        action_shape = self.descriptor.action_space.shape or ()
        for group in self._groups:
            group_actions = actions[group.env_indices].reshape(-1, *action_shape)
            observations, rewards, terminated, truncated, _ = group.pool.step(
                group_actions, group.instance_ids
            )
            self.rewards[group.env_indices] = rewards
            self._write_observations(group.env_indices, observations)
            (done_indices,) = (terminated | truncated).nonzero()
            for index in done_indices:
                env_index = int(group.env_indices[index])
                episode_ends.append(EpisodeEnd(env_index, bool(terminated[index]), {}))
        return episode_ends

    def _group_by_pool(self, env_indices: list[int]) -> None:
        indices_by_pool = defaultdict(list)
        for env_index in env_indices:
            indices_by_pool[id(self._pool_by_env[env_index])].append(env_index)
        self._groups = [
            _PoolGroup(
                pool=self._pool_by_env[indices[0]],
                env_indices=np.array(indices),
                instance_ids=self._instance_ids[indices],
            )
            for indices in indices_by_pool.values()
        ]
        self._grouped_env_indices = list(env_indices)

    def close(self) -> None:
        """Drop all references to the pools, which ends their threads."""
        self._newest_pool = None
        self._pool_by_env = {}
        self._groups = []
        self._unused_instance_ids = {}
