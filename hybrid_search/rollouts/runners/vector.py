"""The runner for vector envs, whose sub-envs cannot be stepped or seeded individually."""

import logging
from collections.abc import Hashable
from contextlib import ExitStack
from typing import override

import numpy as np

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.arrays import to_numpy
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.probe import MAX_EPISODE_STEPS
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.vector_batch import VectorBatch
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.runners.base import EnvRunner
from hybrid_search.rollouts.runners.vector_sampler import VectorEnvSampler, create_vector_policy
from hybrid_search.rollouts.sharding import split_into_batches
from hybrid_search.rollouts.transitions import TransitionRecorder
from hybrid_search.rollouts.types import EndlessEpisodeError, EpisodeOptions, EpisodeResults
from hybrid_search.rollouts.validation import check_finite

logger = logging.getLogger(__name__)

# The limits on the sub-envs for whole episodes, if the env's size is not fixed.
MAX_PARALLEL_ENVS = 1024
MAX_PARALLEL_ENVS_ON_GPU = 16_384


def get_episode_batch_size(descriptor: EnvDescriptor) -> int:
    """Return the maximum number of episodes that the vector env runs at once."""
    if descriptor.fixed_num_envs:
        return descriptor.fixed_num_envs
    if descriptor.is_gpu_resident and not descriptor.observation_layout.images:
        return MAX_PARALLEL_ENVS_ON_GPU
    return MAX_PARALLEL_ENVS


class VectorEnvRunner(EnvRunner):
    """Runs a vector env, with the policy on the CPU or on the env's GPU.

    Whole episodes run in batches of one episode for each sub-env. Letting a sub-env start another
    episode as soon as it finishes would bias the sample toward short episodes.
    """

    def __init__(
        self,
        descriptor: EnvDescriptor,
        parallel_env_count: int,
        thread_count: int,
        step_counter: StepCounter,
    ) -> None:
        """Create a runner without env instances. See `EnvRunner` for the arguments."""
        super().__init__(descriptor, parallel_env_count, thread_count, step_counter)
        self._sampler_envs: dict[Hashable, VectorBatch] = {}
        self._episode_envs_by_size: dict[int, VectorBatch] = {}

    def _create_envs(self, env_count: int, hidden_size: int) -> VectorBatch:
        return VectorBatch(
            self._descriptor,
            env_count,
            hidden_size,
            self._step_counter,
            self._thread_count,
            self._env_updates,
        )

    @override
    def create_sampler(
        self, sampler_id: Hashable, members: np.ndarray, seeds: np.ndarray, hidden_size: int
    ) -> None:
        envs = self._create_envs(len(members), hidden_size)
        self._sampler_envs[sampler_id] = envs
        self._samplers[sampler_id] = VectorEnvSampler(self._descriptor, envs, members, seeds)
        unused_env_count = envs.row_count - len(members)
        if unused_env_count > 0:
            logger.warning(
                f"{unused_env_count} of the vector env's sub-envs are stepped but not used. Make "
                f"algo.num_envs a multiple of {self._descriptor.fixed_num_envs}, or give the "
                "env's factory a `num_envs` argument."
            )

    @override
    def close_sampler(self, sampler_id: Hashable) -> None:
        super().close_sampler(sampler_id)
        self._sampler_envs.pop(sampler_id).close()

    @override
    def run_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        batches = split_into_batches(len(seeds), get_episode_batch_size(self._descriptor))
        batch_results = [
            self._run_episode_batch(policy, members[batch], seeds[batch], options)
            for batch in batches
        ]
        return EpisodeResults.concatenate(batch_results)

    def _acquire_episode_envs(self, episode_count: int, hidden_size: int) -> VectorBatch:
        """Return a cached vector env that has at least `episode_count` sub-envs."""
        env_count = self._descriptor.fixed_num_envs or episode_count
        if env_count not in self._episode_envs_by_size:
            self._episode_envs_by_size[env_count] = self._create_envs(env_count, hidden_size)
        return self._episode_envs_by_size[env_count]

    def _run_episode_batch(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        """Run one episode in each of the first `len(seeds)` sub-envs."""
        descriptor = self._descriptor
        envs = self._acquire_episode_envs(len(seeds), policy.architecture.gru_hidden_size)
        statistic_count = descriptor.observation_layout.stats_dim if options.record_moments else 0
        recorder = (
            TransitionRecorder(descriptor, envs.inputs) if options.record_transitions else None
        )
        results = EpisodeResults.allocate(len(seeds), statistic_count)
        episode_infos: list[EpisodeInfo] = [{} for _ in seeds]
        running_moments = envs.to_device(np.zeros((envs.row_count, 2, statistic_count)))
        transform = ActionTransform.from_space(descriptor.action_space)
        default_action = transform.offset.clip(transform.low, transform.high)
        env_actions = envs.to_device(np.tile(default_action, (envs.row_count, 1)))
        env_members = np.resize(members, envs.row_count)
        vector_policy = create_vector_policy(policy, envs, env_members)
        is_masked = descriptor.action_layout.is_masked

        active_envs = np.arange(len(seeds))
        envs.advance_updates(len(envs.env_updates))
        envs.reset(seeds)
        for step in range(1, MAX_EPISODE_STEPS + 1):
            if recorder:
                recorder.record_inputs()
            # A finished sub-env repeats its last action, unless a mask could forbid that action.
            acting_envs = vector_policy.env_indices if is_masked else active_envs
            vector_policy.act_deterministic(env_members, acting_envs, running_moments, env_actions)
            batch_step = envs.step(env_actions, keep_final_inputs=options.record_transitions)
            if recorder:
                recorder.record_step(env_actions, batch_step.rewards)
            results.returns[active_envs] += batch_step.rewards[active_envs]
            is_done = batch_step.done[active_envs] | (step == options.truncate_at)
            if not is_done.any():
                continue
            done_envs = active_envs[is_done]
            active_envs = active_envs[~is_done]
            results.lengths[done_envs] = step
            results.observation_moments[done_envs] = to_numpy(running_moments[done_envs])
            for env_index in done_envs.tolist():
                episode_infos[env_index] = batch_step.episode_infos.get(env_index, {})
                if recorder:
                    recorder.finish_episode(
                        episode_index=env_index,
                        env_index=env_index,
                        is_terminated=bool(batch_step.terminated[env_index]),
                        final_input=batch_step.final_inputs.get(env_index),
                    )
            if not len(active_envs):
                check_finite(results.returns, "a reward")
                segments = recorder.build_segments() if recorder else ()
                return results._replace(episode_infos=episode_infos, segments=segments)
        raise EndlessEpisodeError(descriptor.id)

    @override
    def close(self) -> None:
        with ExitStack() as stack:
            for env_batches in (self._sampler_envs, self._episode_envs_by_size):
                while env_batches:
                    _, envs = env_batches.popitem()
                    stack.callback(envs.close)
