"""The rollout sampler for a Dask cluster."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
from hybrid_search.rollouts.executors.dask.dispatch import Job
from hybrid_search.rollouts.executors.dask.tasks import (
    RolloutTask,
    RolloutTaskResult,
    ShardKey,
    create_shared_policy,
)
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.sharding import merge_sampler_states, split_envs, split_sampler_state
from hybrid_search.rollouts.types import Rollout, SamplerState


class DaskSampler:
    """A `RolloutSampler` whose envs are split evenly over a cluster's threads.

    It keeps the state of every env in the training process, so that any worker can take over any
    shard, and the number of shards can change between rollouts.
    """

    def __init__(
        self,
        cluster: ClusterConnection,
        run_jobs: Callable[[PolicyParams | None, list[Job]], list[Any]],
        *,
        sampler_id: int,
        max_shard_count: int,
        members: np.ndarray,
        seeds: np.ndarray,
        hidden_size: int,
    ) -> None:
        """Store the arguments. The workers create the envs when they get their first task.

        Args:
            cluster: The connection to the cluster.
            run_jobs: Runs jobs on the executor's env, given the policy that they share.
            sampler_id: An ID that is unique among the executor's samplers.
            max_shard_count: The maximum number of shards.
            members: The member that acts in each env, `[envs]`, in ascending order.
            seeds: The seed of each env's first episode, `[envs]`.
            hidden_size: The size of the policy's hidden state, or 0.
        """
        self._cluster = cluster
        self._run_jobs = run_jobs
        self._sampler_id = sampler_id
        self._max_shard_count = max_shard_count
        self._members = members
        self._seeds = seeds
        self._hidden_size = hidden_size
        self._state: SamplerState | None = None
        self._state_version = 0
        self.has_restored_episodes = True

    def _run_rollout_tasks(
        self, policy: PolicyParams | None = None, noise: np.ndarray | None = None
    ) -> list[RolloutTaskResult]:
        """Advance all shards by one version. Without arguments, no env takes a new step."""
        shard_count = min(self._max_shard_count, self._cluster.get_thread_count())
        shards = split_envs(self._members, self._seeds, shard_count)
        shard_states: Sequence[SamplerState | None] = [None] * len(shards)
        if self._state is not None:
            shard_states = split_sampler_state(self._state, shards)

        jobs = []
        for shard, shard_state in zip(shards, shard_states, strict=True):
            shard_params = None
            if policy is not None and len(policy.params) > 1:
                shard_params = policy.select_members(shard.member_slice).params
            shard_key = ShardKey(self._sampler_id, shard.env_slice.start, shard.env_slice.stop)
            task = RolloutTask(
                shard_key=shard_key,
                version=self._state_version,
                members=shard.members,
                seeds=shard.seeds,
                hidden_size=self._hidden_size,
                state=shard_state,
                params=shard_params,
                noise=None if noise is None else noise[shard.env_slice],
            )
            jobs.append(Job(task, affinity_key=str(shard_key)))

        shared_policy = None if policy is None else create_shared_policy(policy)
        results = self._run_jobs(shared_policy, jobs)
        self._state = merge_sampler_states([result.state for result in results])
        self._state_version += 1
        return results

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step every env `horizon` times. See `RolloutSampler.collect_rollout`."""
        rollouts = []
        for result in self._run_rollout_tasks(policy, noise):
            assert result.rollout is not None
            rollouts.append(result.rollout)
        return Rollout.concatenate(rollouts)

    def state_dict(self) -> SamplerState:
        """Return the merged state of all shards. Later rollouts do not modify its arrays."""
        if self._state is None:
            self._run_rollout_tasks()
        assert self._state is not None
        return self._state

    def load_state_dict(self, state: SamplerState) -> None:
        """Restore the episodes in progress on the workers, and set `has_restored_episodes`."""
        self._state = state
        self._state_version += 1
        results = self._run_rollout_tasks()
        self.has_restored_episodes = all(result.has_restored_episodes for result in results)
