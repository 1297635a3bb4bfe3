"""The tasks that a cluster's workers run.

Each task contains everything that its result depends on, so any worker can run it, and can run it
again after a failure.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.rollouts.noise_seeds import PerturbationSlice, compute_checksum
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.runners.base import EnvRunner
from hybrid_search.rollouts.types import (
    EndlessEpisodeError,
    EpisodeOptions,
    EpisodeResults,
    Rollout,
    SamplerState,
)


def create_shared_policy(policy: PolicyParams) -> PolicyParams:
    """Return the policy to share among a batch's tasks.

    A single member acts in every task, so its parameters are included. Otherwise the result has no
    members, and each task carries the parameters that it needs.
    """
    shared_member_count = 1 if len(policy.params) == 1 else 0
    return policy.select_members(slice(shared_member_count))


class ShardKey(NamedTuple):
    """Identifies the envs `start:stop` of a sampler."""

    sampler_id: int
    start: int
    stop: int


@dataclass
class RunnerCache:
    """A worker's runner, and the versions of the state that it holds.

    Attributes:
        runner: The env runner.
        step_counter: The runner's steps that no task has reported yet.
        env_generation: The number of `recreate_envs` calls that its instances reflect.
        shard_versions: The state version of each open sampler shard. None marks a shard whose
            state is invalid, because a task failed or a check stepped its envs.
    """

    runner: EnvRunner
    step_counter: StepCounter
    env_generation: int = 0
    shard_versions: dict[ShardKey, int | None] = field(default_factory=dict)

    def close_shard(self, shard_key: ShardKey) -> None:
        """Close a shard's sampler."""
        del self.shard_versions[shard_key]
        self.runner.close_sampler(shard_key)

    def close_stale_shards(self, sampler_id: int, current_version: int) -> None:
        """Close the sampler's shards whose state is invalid or older than `current_version`."""
        for shard_key, version in list(self.shard_versions.items()):
            is_stale = version is None or version < current_version
            if shard_key.sampler_id == sampler_id and is_stale:
                self.close_shard(shard_key)


@dataclass(frozen=True, kw_only=True)
class EpisodeTask:
    """Runs a shard of whole episodes.

    Attributes:
        params: The members' parameters; or how to regenerate them around the shared policy's
            parameters; or None to use the shared policy as it is.
        checksum: The expected checksum of regenerated parameters.
        members: For each episode, an index into those parameters.
        seeds: For each episode, its env seed.
        options: What to record, and where to truncate.
        env_generation: The runner recreates its env instances if it has another generation.
    """

    params: np.ndarray | PerturbationSlice | None
    checksum: int | None
    members: np.ndarray
    seeds: np.ndarray
    options: EpisodeOptions
    env_generation: int

    def run(self, cache: RunnerCache, shared_policy: PolicyParams) -> EpisodeResults | None:
        """Return the results, or None if this CPU regenerates different parameters."""
        if self.params is None:
            params = shared_policy.params
        elif isinstance(self.params, PerturbationSlice):
            params = self.params.regenerate_candidates(shared_policy.params)
            if compute_checksum(params) != self.checksum:
                return None
        else:
            params = self.params
        if cache.env_generation != self.env_generation:
            cache.env_generation = self.env_generation
            cache.runner.close()
        return cache.runner.run_episodes(
            shared_policy.with_params(params), self.members, self.seeds, self.options
        )


class RolloutTaskResult(NamedTuple):
    """The result of a `RolloutTask`.

    Attributes:
        has_restored_episodes: False if a replay failed, so that a new episode was started.
        rollout: The transitions, or None if the task had no noise.
        state: The shard's state of the next version.
    """

    has_restored_episodes: bool
    rollout: Rollout | None
    state: SamplerState


@dataclass(frozen=True, kw_only=True)
class RolloutTask:
    """Advances a shard of a sampler from one state version to the next.

    Attributes:
        shard_key: The shard.
        version: The version of `state`. A runner that is at this version skips the replay.
        members: For each env, an index into the parameters.
        seeds: For each env, the seed of its first episode.
        hidden_size: The size of the policy's hidden state, or 0.
        state: The shard's state, or None before its first task.
        params: The members' parameters, or None to use the shared policy as it is.
        noise: The exploration noise, or None to restore the state without collecting a rollout.
    """

    shard_key: ShardKey
    version: int
    members: np.ndarray
    seeds: np.ndarray
    hidden_size: int
    state: SamplerState | None
    params: np.ndarray | None
    noise: np.ndarray | None

    def run(self, cache: RunnerCache, shared_policy: PolicyParams) -> RolloutTaskResult:
        """Restore the shard if the runner does not hold it, and collect its rollout."""
        cache.close_stale_shards(self.shard_key.sampler_id, self.version)
        has_restored_episodes = True
        if cache.shard_versions.get(self.shard_key) != self.version:
            has_restored_episodes = self._restore_shard(cache)

        # The state remains marked as invalid if the rollout raises an exception.
        cache.shard_versions[self.shard_key] = None
        rollout = None
        if self.noise is not None:
            policy = shared_policy
            if self.params is not None:
                policy = shared_policy.with_params(self.params)
            rollout = cache.runner.collect_rollout(self.shard_key, policy, self.noise)
        cache.shard_versions[self.shard_key] = self.version + 1
        return RolloutTaskResult(
            has_restored_episodes=has_restored_episodes,
            rollout=rollout,
            state=cache.runner.get_sampler_state(self.shard_key),
        )

    def _restore_shard(self, cache: RunnerCache) -> bool:
        """Recreate the shard's sampler, and return whether all of its episodes were restored."""
        if self.shard_key in cache.shard_versions:
            cache.close_shard(self.shard_key)
        cache.runner.create_sampler(self.shard_key, self.members, self.seeds, self.hidden_size)
        cache.shard_versions[self.shard_key] = None
        if self.state is None:
            return True
        return cache.runner.load_sampler_state(self.shard_key, self.state)


@dataclass(frozen=True)
class CountedTask:
    """Runs another task, and reports the steps of the worker's runner with its result.

    Attributes:
        task: The other task.
        env_updates: The executor's whole log of env updates, since any worker may be new.
    """

    task: Any
    env_updates: Sequence[str] = ()

    def run(self, cache: RunnerCache, shared_data: Any) -> tuple[Any, int]:
        """Return the task's result, or its `EndlessEpisodeError`, and the unreported steps."""
        cache.runner.replace_env_updates(0, self.env_updates)
        try:
            result = self.task.run(cache, shared_data)
        except EndlessEpisodeError as error:  # The run continues, so these steps must be reported.
            result = error
        return result, cache.step_counter.pop_count()


class WarmUpTask:
    """Compiles or loads the kernels on a worker."""

    def run(self, cache: RunnerCache, shared_policy: PolicyParams) -> None:
        """Warm up the runner for `shared_policy`."""
        cache.runner.warm_up(shared_policy)


class StateLeakTask:
    """Checks a worker's env instances for state that persists between episodes."""

    def run(self, cache: RunnerCache, shared_policy: None) -> bool:
        """Return whether there is a leak. The check steps the envs and invalidates all shards."""
        cache.shard_versions = dict.fromkeys(cache.shard_versions)
        return cache.runner.has_state_leak()
