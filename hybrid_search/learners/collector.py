"""Collects rollouts with the stochastic policy, and tracks the returns of their episodes."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hybrid_search._kernels.gae import accumulate_returns, create_running_returns
from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.envs.observations import ObservationLayout, PolicyInput, compute_image_moments
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise
from hybrid_search.rollouts.types import Rollout
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.normalization import RunningMeanStd

MAX_SAMPLED_IMAGES = 64
"""Per rollout. All pixels of a channel share one mean and variance, so few are enough."""


class CollectorOutput(NamedTuple):
    """A rollout, and a summary of the episodes that ended in it.

    Attributes:
        rollout: `[members * num_envs, horizon, ...]`, with the first member's envs first.
        policy_params: The policy that acted, with its observation scaling.
        return_sum: The sum of the undiscounted returns of the episodes that ended.
        episode_count: The number of those episodes.
    """

    rollout: Rollout
    policy_params: PolicyParams
    return_sum: float
    episode_count: int


def update_observation_stats(
    observation_stats: RunningMeanStd, layout: ObservationLayout, inputs: PolicyInput
) -> None:
    """Add a rollout's observations to the running statistics.

    Args:
        observation_stats: The statistics of the features, followed by those of each image.
        layout: The parts of an observation.
        inputs: The rollout's `[envs, horizon + 1, ...]` raw inputs. The features of the last step
            are left out, because the next rollout starts with them.
    """
    step_features = inputs.features[:, :-1]
    step_count = math.prod(step_features.shape[:2])
    features = step_features.astype(float).reshape(step_count, layout.feature_dim)
    sums = features.sum(0)
    square_sums = (features * features).sum(0)
    if layout.images:
        pixels = inputs.pixels.reshape(-1, layout.pixel_count)
        sampled_pixels = pixels[:: math.ceil(len(pixels) / MAX_SAMPLED_IMAGES)]
        image_moments = [compute_image_moments(layout, row) for row in sampled_pixels]
        image_sums, image_square_sums = step_count * np.mean(image_moments, axis=0)
        sums = np.concatenate([sums, image_sums])
        square_sums = np.concatenate([square_sums, image_square_sums])
    observation_stats.update(step_count, sums, square_sums)


class RolloutCollector:
    """Steps the envs of all members. Their episodes continue from one rollout to the next.

    The constructor draws the envs' seeds from `context.rng`.

    Args:
        context: The run's envs, counters and random streams.
        member_count: The number of policies.
        num_envs: The envs of each member.
        horizon: The steps per env in a whole rollout.
        reward_stats: The statistics that the discounted returns update, if any.
    """

    def __init__(
        self,
        context: RunContext,
        member_count: int,
        num_envs: int,
        horizon: int,
        reward_stats: RunningMeanStd | None = None,
    ) -> None:
        self._context = context
        self._sampler = context.create_rollout_sampler(member_count, num_envs, horizon)
        self._reward_stats = reward_stats
        self._env_count = member_count * num_envs
        self._running_returns = create_running_returns(self._env_count)

    @property
    def has_restored_episodes(self) -> bool:
        """False if `load_state_dict` had to replace an unfinished episode by a new one."""
        return self._sampler.has_restored_episodes

    def collect_rollout(
        self, params: Tensor, horizon: int, gamma: float, *, update_obs_stats: bool
    ) -> CollectorOutput:
        """Collect the next rollout, and count its steps.

        Args:
            params: The members' policies, `[members, P]`.
            horizon: The steps per env.
            gamma: The discount factor of the returns in `reward_stats`.
            update_obs_stats: Whether the observations update the observation statistics.
        """
        context = self._context
        architecture = context.architecture
        policy_params = context.get_policy_params(params)
        noise = sample_exploration_noise(
            architecture.action, (self._env_count, horizon), context.rng.numpy
        )
        rollout = self._sampler.collect_rollout(policy_params, noise)
        context.counters.env_steps += rollout.rewards.size
        # The number of discarded steps cannot be planned, so under a limit they count as overhead.
        if context.stop.allow_overshoot:
            context.counters.env_steps += rollout.discarded_steps
        context.metrics.episode_infos.extend(rollout.episode_infos)
        if update_obs_stats and context.observation_stats is not None:
            update_observation_stats(
                context.observation_stats, architecture.observation, rollout.inputs
            )

        return_sum, episode_count, discounted_sum, discounted_square_sum = accumulate_returns(
            rollout.rewards, rollout.done_flags, gamma, self._running_returns
        )
        if rollout.episode_returns is not None:
            # The sampler discarded steps, so the rollout's rewards do not add up to the returns.
            return_sum = sum(rollout.episode_returns)
            episode_count = len(rollout.episode_returns)
        if self._reward_stats is not None:
            self._reward_stats.update(rollout.rewards.size, discounted_sum, discounted_square_sum)
        return CollectorOutput(rollout, policy_params, return_sum, episode_count)

    def state_dict(self) -> StateDict:
        """Return the state of the unfinished episodes."""
        return {"running_returns": self._running_returns, "sampler": self._sampler.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        load_array(state, "running_returns", self._running_returns)
        self._sampler.load_state_dict(state.get("sampler", {}))
