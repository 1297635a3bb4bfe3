"""The runner for compiled envs. One kernel runs the env and the policy, without calling Python."""

import itertools
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, override

import numpy as np

from hybrid_search._kernels import rollout as rollout_kernels
from hybrid_search._kernels.dynamics import EnvDynamics
from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.envs.probe import MAX_EPISODE_STEPS
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.runners.base import EnvRunner
from hybrid_search.rollouts.sharding import ThreadSharder, split_action_logs
from hybrid_search.rollouts.transitions import create_segment
from hybrid_search.rollouts.types import (
    EndlessEpisodeError,
    EpisodeOptions,
    EpisodeResults,
    Rollout,
    SamplerState,
    Segment,
)
from hybrid_search.rollouts.validation import check_finite, raise_non_finite_action


class CompiledEnvSampler:
    """A `RolloutSampler` for a compiled env, whose state is an array that can be saved directly."""

    def __init__(
        self,
        descriptor: EnvDescriptor,
        dynamics: EnvDynamics,
        sharder: ThreadSharder,
        members: np.ndarray,
        seeds: np.ndarray,
        step_counter: StepCounter,
    ) -> None:
        """Allocate the env states. The first rollout resets them.

        Args:
            descriptor: The env.
            dynamics: The env's compiled functions.
            sharder: Splits each rollout over threads.
            members: The member that acts in each env, `[envs]`.
            seeds: The seed of each env's first episode, `[envs]`.
            step_counter: The counter to which the envs' steps are added.
        """
        env_count = len(members)
        self._dynamics = dynamics
        self._sharder = sharder
        self._step_counter = step_counter
        self._time_limit = descriptor.time_limit or MAX_EPISODE_STEPS
        self._inputs = PolicyInput.create_empty(env_count, descriptor.observation_layout, 0)
        self._envs = rollout_kernels.EnvBatch(
            members=members,
            seeds=seeds.copy(),
            episode_lengths=np.zeros(env_count, np.int64),
            env_states=np.zeros((env_count, dynamics.layout.row_size)),
        )
        self._persistent_env_states = self._envs.env_states[:, : dynamics.layout.checkpoint_size]
        self.has_restored_episodes = True

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step every env `horizon` times. See `RolloutSampler.collect_rollout`."""
        horizon = noise.shape[1]
        rollout = Rollout.allocate(
            policy.architecture.action,
            self._inputs,
            horizon,
            max_truncations=horizon // self._time_limit + 1,
        )
        buffers = rollout_kernels.RolloutBuffers(
            observations=rollout.inputs.features,
            final_observations=rollout.final_observations.features,
            dist_params=rollout.dist_params,
            actions=rollout.actions,
            rewards=rollout.rewards,
            done_flags=rollout.done_flags,
        )

        def collect_shard(shard: slice) -> int | None:
            return rollout_kernels.collect_rollout(
                self._dynamics,
                policy.mlp,
                self._envs.select_envs(shard),
                noise[shard],
                buffers.select_envs(shard),
                time_limit=self._time_limit,
            )

        truncation_counts = self._sharder.map_shards(collect_shard, len(self._envs.members))
        self._step_counter.count += rollout.rewards.size
        check_finite(buffers.observations, "an observation")
        check_finite(buffers.final_observations, "an observation")
        max_truncations = 0
        for truncation_count in truncation_counts:
            if truncation_count is None:
                raise_non_finite_action(buffers.observations)
            max_truncations = max(max_truncations, truncation_count)
        check_finite(rollout.rewards, "a reward")
        final_observations = rollout.final_observations.map_arrays(
            lambda array: array[:, :max_truncations]
        )
        return rollout._replace(final_observations=final_observations)

    def state_dict(self) -> SamplerState:
        """Return each env's current seed, env state and episode length."""
        return {
            "seeds": self._envs.seeds.copy(),
            "env_states": self._persistent_env_states.copy(),
            "episode_lengths": self._envs.episode_lengths.copy(),
        }

    def load_state_dict(self, state: SamplerState) -> None:
        """Restore the episodes in progress, and set `has_restored_episodes`.

        Args:
            state: The output of `state_dict`, or the state of a `PythonEnvSampler` on the same
                env. The latter has no `env_states`, so its episodes are replayed.
        """
        self._envs.seeds[:] = state["seeds"]
        if "env_states" not in state:
            self.has_restored_episodes = self._replay_episodes(state)
        elif state["env_states"].shape != self._persistent_env_states.shape:
            self.has_restored_episodes = False
        else:
            self._persistent_env_states[:] = state["env_states"]
            self._envs.episode_lengths[:] = state["episode_lengths"]
            self.has_restored_episodes = True

    def _replay_episodes(self, state: SamplerState) -> bool:
        """Replay each env's logged actions, and return whether all reach the stored observation."""
        observations = self._inputs.features
        for env_index, actions in enumerate(split_action_logs(state)):
            self._dynamics.replay_episode(
                self._envs.env_states[env_index],
                self._envs.seeds[env_index],
                actions.astype(float),
                observations[env_index],
            )
            self._step_counter.count += len(actions)
        is_restored = (observations == state["features"]).all(axis=1)
        # The kernel resets an env whose episode length is zero.
        self._envs.episode_lengths[:] = np.where(is_restored, state["episode_lengths"], 0)
        return bool(is_restored.all())


class CompiledEnvRunner(EnvRunner):
    """Runs a compiled env with an MLP policy, on several threads if the work is large enough."""

    def __init__(
        self,
        descriptor: EnvDescriptor,
        parallel_env_count: int,
        thread_count: int,
        step_counter: StepCounter,
    ) -> None:
        """Compile the env, or load it from the cache. See `EnvRunner` for the arguments."""
        super().__init__(descriptor, parallel_env_count, thread_count, step_counter)
        create_env = descriptor.compiled_factory or descriptor.factory
        env: Any = create_env()
        with env:
            offset = descriptor.observation_offset
            self._dynamics: EnvDynamics = env.unwrapped.compile_dynamics(offset)
        self._create_thread_pool()

    def _create_thread_pool(self) -> None:
        self._thread_pool = ThreadPoolExecutor(self._thread_count)
        self._episode_sharder = ThreadSharder(self._thread_pool, self._thread_count)

    @override
    def warm_up(self, policy: PolicyParams) -> None:
        no_indices = np.zeros(0, np.int64)
        self.run_episodes(policy, no_indices, no_indices, EpisodeOptions())
        sampler = self._build_sampler(no_indices, no_indices)
        sampler.collect_rollout(policy, noise=np.zeros((0, 0, 1), np.float32))

    def _build_sampler(self, members: np.ndarray, seeds: np.ndarray) -> CompiledEnvSampler:
        sharder = ThreadSharder(self._thread_pool, self._thread_count)
        return CompiledEnvSampler(
            self._descriptor, self._dynamics, sharder, members, seeds, self._step_counter
        )

    @override
    def create_sampler(
        self, sampler_id: Hashable, members: np.ndarray, seeds: np.ndarray, hidden_size: int
    ) -> None:
        self._samplers[sampler_id] = self._build_sampler(members, seeds)

    @override
    def run_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        descriptor = self._descriptor
        time_limit = descriptor.time_limit or MAX_EPISODE_STEPS
        if options.truncate_at:
            time_limit = min(time_limit, options.truncate_at)
        statistic_count = descriptor.observation_layout.feature_dim if options.record_moments else 0
        results = EpisodeResults.allocate(len(seeds), statistic_count)
        buffers = rollout_kernels.EpisodeBuffers(
            returns=results.returns, lengths=results.lengths, moments=results.observation_moments
        )

        def run_shard(
            shard: slice, transitions: rollout_kernels.TransitionBuffers | None = None
        ) -> None:
            status = rollout_kernels.run_episodes(
                self._dynamics,
                policy.mlp,
                members[shard],
                seeds[shard],
                buffers.select_episodes(shard),
                time_limit=time_limit,
                transitions=transitions,
            )
            if not status.is_finite:
                check_finite(results.returns[shard], "a reward")
                raise_non_finite_action(status.observations)

        def record_shard(shard: slice) -> list[Segment]:
            # An episode's buffers have room for `time_limit` steps, so few are allocated at a time.
            segments = []
            for start in range(shard.start, shard.stop, rollout_kernels.EPISODE_BATCH_SIZE):
                batch = slice(start, min(start + rollout_kernels.EPISODE_BATCH_SIZE, shard.stop))
                transitions = rollout_kernels.TransitionBuffers.allocate(
                    policy.mlp, batch.stop - batch.start, time_limit
                )
                run_shard(batch, transitions)
                segments += self._create_segments(transitions, results.lengths[batch])
            return segments

        if options.record_transitions:
            shard_segments = self._episode_sharder.map_shards(record_shard, len(seeds))
            results = results._replace(segments=list(itertools.chain(*shard_segments)))
        else:
            self._episode_sharder.map_shards(run_shard, len(seeds))
        self._step_counter.count += int(results.lengths.sum())
        if not descriptor.time_limit and (results.lengths == MAX_EPISODE_STEPS).any():
            raise EndlessEpisodeError(descriptor.id)
        return results

    def _create_segments(
        self, transitions: rollout_kernels.TransitionBuffers, lengths: np.ndarray
    ) -> list[Segment]:
        """Copy the first `lengths[i]` steps of each episode `i`."""
        descriptor = self._descriptor
        transform = ActionTransform.from_space(descriptor.action_space)
        segments = []
        for index, length in enumerate(lengths.tolist()):
            inputs = PolicyInput.create_empty(length + 1, descriptor.observation_layout, 0)
            inputs.features[:] = transitions.observations[index, : length + 1]
            segment = create_segment(
                transform,
                inputs,
                transitions.env_actions[index, :length],
                transitions.rewards[index, :length],
                is_terminated=bool(transitions.is_terminated[index]),
            )
            segments.append(segment)
        return segments

    @override
    def close(self) -> None:
        self._thread_pool.shutdown()
        self._create_thread_pool()
