"""The runner for envs that Python steps: Gymnasium instances and EnvPool."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import override

import numpy as np

from hybrid_search.envs.batch import EnvBatch, GymnasiumBatch
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.envpool_batch import EnvPoolBatch
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.envs.probe import MAX_EPISODE_STEPS
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.runners.base import EnvRunner
from hybrid_search.rollouts.runners.python_sampler import PythonEnvSampler, add_hidden_state
from hybrid_search.rollouts.transitions import TransitionRecorder
from hybrid_search.rollouts.types import EndlessEpisodeError, EpisodeOptions, EpisodeResults
from hybrid_search.rollouts.validation import check_finite, check_finite_observations

_EPISODE_BATCH_ID = None
"""The key of the envs that run whole episodes. A sampler's envs have the sampler's ID."""


class _EpisodeLoop:
    """Runs a list of episodes on parallel envs. Each env starts the next one when its own ends."""

    def __init__(
        self,
        envs: EnvBatch,
        env_count: int,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> None:
        """Assign the first `env_count` episodes to the first `env_count` of `envs`."""
        self._envs = envs
        self._members = members
        self._seeds = seeds
        self._truncate_at = options.truncate_at
        statistic_count = (
            envs.descriptor.observation_layout.stats_dim if options.record_moments else 0
        )
        self._results = EpisodeResults.allocate(len(seeds), statistic_count)
        self._next_episode_index = env_count

        used_inputs = envs.inputs.map_arrays(lambda array: array[:env_count])
        self._inputs = add_hidden_state(used_inputs, policy.architecture.gru_hidden_size)
        self._cpu_policy = CpuPolicy(policy, self._inputs)
        self._rewards = envs.rewards[:env_count]
        self._recorder = None
        if options.record_transitions:
            self._recorder = TransitionRecorder(envs.descriptor, self._inputs)

        # These describe the current episode of each env.
        self._episode_indices = list(range(env_count))
        self._start_steps = [0] * env_count
        self._env_members = members[:env_count].copy()
        self._env_seeds = seeds[:env_count].copy()
        self._running_returns = np.zeros(env_count)
        self._running_moments = np.zeros((env_count, 2, statistic_count))

    def run_episodes(self) -> EpisodeResults:
        """Step the envs until every episode has ended or has `options.truncate_at` steps."""
        envs = self._envs
        recorder = self._recorder
        truncate_at = self._truncate_at
        env_count = len(self._env_members)
        env_actions = np.zeros((env_count, envs.descriptor.action_layout.size))
        episode_infos: list[EpisodeInfo] = [{} for _ in self._seeds]
        # The envs iterate over a list, and the kernel takes an array.
        active_envs = list(range(env_count))
        active_env_array = np.arange(env_count)
        step = 0
        next_truncation_step = truncate_at
        envs.reset(active_envs, self._env_seeds)
        while active_envs:
            if recorder:
                recorder.record_inputs()
            self._cpu_policy.act_deterministic(
                self._env_members, active_env_array, self._running_moments, env_actions
            )
            episode_ends = envs.step(active_envs, env_actions)
            if recorder:
                recorder.record_step(env_actions, self._rewards)
            self._running_returns += self._rewards
            step += 1
            if not episode_ends and step != next_truncation_step:
                continue
            for end in episode_ends:
                episode_infos[self._episode_indices[end.env_index]] = end.episode_info
            done_envs = {end.env_index for end in episode_ends}
            done_envs.update(
                env_index
                for env_index in active_envs
                if step - self._start_steps[env_index] == truncate_at
            )
            terminated_envs = [end.env_index for end in episode_ends if end.terminated]
            for env_index in sorted(done_envs):
                self._finish_episode(env_index, step, is_terminated=env_index in terminated_envs)
                if self._next_episode_index < len(self._seeds):
                    self._start_next_episode(env_index, step)
                else:
                    active_envs.remove(env_index)
                    active_env_array = np.array(active_envs, np.int64)
            if truncate_at and active_envs:
                earliest_start = min(self._start_steps[env_index] for env_index in active_envs)
                next_truncation_step = earliest_start + truncate_at
        check_finite(self._results.returns, "a reward")
        segments = recorder.build_segments() if recorder else ()
        return self._results._replace(episode_infos=episode_infos, segments=segments)

    def _finish_episode(self, env_index: int, step: int, *, is_terminated: bool) -> None:
        """Record the results of an env's episode, and clear its accumulators and hidden state."""
        descriptor = self._envs.descriptor
        episode_length = step - self._start_steps[env_index]
        if episode_length == MAX_EPISODE_STEPS and descriptor.time_limit is None:
            raise EndlessEpisodeError(descriptor.id)
        check_finite_observations(PolicyInput._make(array[env_index] for array in self._inputs))

        episode_index = self._episode_indices[env_index]
        self._results.returns[episode_index] = self._running_returns[env_index]
        self._results.lengths[episode_index] = episode_length
        self._results.observation_moments[episode_index] = self._running_moments[env_index]
        if self._recorder:
            self._recorder.finish_episode(episode_index, env_index, is_terminated=is_terminated)

        self._running_returns[env_index] = 0
        self._running_moments[env_index] = 0
        self._rewards[env_index] = 0
        self._inputs.hidden_state[env_index] = 0

    def _start_next_episode(self, env_index: int, step: int) -> None:
        episode_index = self._next_episode_index
        self._next_episode_index += 1
        self._episode_indices[env_index] = episode_index
        self._start_steps[env_index] = step
        self._env_members[env_index] = self._members[episode_index]
        self._env_seeds[env_index] = self._seeds[episode_index]
        self._envs.reset([env_index], self._env_seeds)


class PythonEnvRunner(EnvRunner):
    """Alternates between a call to the policy and a step of a batch of env instances."""

    def __init__(
        self,
        descriptor: EnvDescriptor,
        parallel_env_count: int,
        thread_count: int,
        step_counter: StepCounter,
    ) -> None:
        """Create a runner without env instances. See `EnvRunner` for the arguments."""
        super().__init__(descriptor, parallel_env_count, thread_count, step_counter)
        self._env_batches: dict[Hashable, EnvBatch] = {}

    def _acquire_env_batch(self, batch_id: Hashable, env_count: int) -> EnvBatch:
        """Return the envs for `batch_id`. Gymnasium instances are reused, and an EnvPool is not."""
        if self._descriptor.backend == "envpool":
            self._env_batches[batch_id] = EnvPoolBatch(
                self._descriptor, env_count, self._step_counter, self._thread_count
            )
        elif batch_id not in self._env_batches:
            self._env_batches[batch_id] = GymnasiumBatch(
                self._descriptor, env_count, self._step_counter, self._env_updates
            )
        return self._env_batches[batch_id]

    @override
    def create_sampler(
        self, sampler_id: Hashable, members: np.ndarray, seeds: np.ndarray, hidden_size: int
    ) -> None:
        envs = self._acquire_env_batch(sampler_id, len(members))
        self._samplers[sampler_id] = PythonEnvSampler(envs, members, seeds, hidden_size)

    @override
    def close_sampler(self, sampler_id: Hashable) -> None:
        super().close_sampler(sampler_id)
        self._env_batches.pop(sampler_id).close()

    @override
    def run_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        descriptor = self._descriptor
        env_count = min(len(seeds), self._parallel_env_count)
        # A Gymnasium batch is reused, so it must be large enough for any later call.
        batch_size = env_count if descriptor.backend == "envpool" else self._parallel_env_count
        envs = self._acquire_env_batch(_EPISODE_BATCH_ID, batch_size)
        for env_index in range(env_count):
            envs.advance_updates(env_index, len(envs.env_updates))
        return _EpisodeLoop(envs, env_count, policy, members, seeds, options).run_episodes()

    @override
    def has_state_leak(self) -> bool:
        return any(envs.has_state_leak() for envs in self._env_batches.values())

    @override
    def close(self) -> None:
        with ExitStack() as stack:
            for envs in self._env_batches.values():
                stack.callback(envs.close)
