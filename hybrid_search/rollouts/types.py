"""The records that running a policy produces, and the protocol of a rollout sampler."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from hybrid_search._kernels.constants import RUNNING, TERMINATED, TRUNCATED
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.errors import HybridSearchError
from hybrid_search.rollouts.policy_params import PolicyParams

__all__ = [
    "RUNNING",
    "TERMINATED",
    "TRUNCATED",
    "EndlessEpisodeError",
    "EpisodeOptions",
    "EpisodeResults",
    "Rollout",
    "RolloutSampler",
    "SamplerState",
    "Segment",
]

type SamplerState = dict[str, np.ndarray]
"""The state dict of a `RolloutSampler`, which is flat and contains only arrays."""


class EndlessEpisodeError(HybridSearchError):
    """An env without a time limit did not end an episode within `MAX_EPISODE_STEPS` steps."""


class Rollout(NamedTuple):
    """A fixed number of transitions from each env, sampled with exploration noise.

    Attributes:
        inputs: The raw policy inputs, `[envs, horizon + 1, ...]`. The last step is the input that
            follows the rollout, for bootstrapping.
        final_observations: The last input of each truncated episode, `[envs, truncations, ...]`,
            padded with zeros.
        dist_params: The parameters of the action distribution before any action mask,
            `[envs, horizon, head_size]`.
        actions: The actions as sampled, before they were scaled and clipped for the env,
            `[envs, horizon, action_size]`.
        rewards: The rewards, `[envs, horizon]`.
        done_flags: `RUNNING`, `TERMINATED` or `TRUNCATED` after each step, `[envs, horizon]`.
        episode_infos: The numeric `info` entries of the episodes that ended.
        discarded_steps: The number of steps that envs took beyond their horizon, which happens
            only on a vector env.
        episode_returns: The returns of the episodes that ended, if discarded steps make it
            impossible to compute them from `rewards`. Otherwise None.
    """

    inputs: PolicyInput
    final_observations: PolicyInput
    dist_params: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    done_flags: np.ndarray
    episode_infos: list[EpisodeInfo]
    discarded_steps: int = 0
    episode_returns: list[float] | None = None

    @classmethod
    def allocate(
        cls,
        action_layout: ActionLayout,
        inputs: PolicyInput,
        horizon: int,
        max_truncations: int = 0,
    ) -> Self:
        """Create a rollout that is filled with zeros.

        Args:
            action_layout: The layout of the env's actions.
            inputs: One row for each env. Only its shapes and dtypes are used.
            horizon: The number of steps of each env.
            max_truncations: The capacity of `final_observations` for each env.

        Returns:
            The rollout.
        """
        shape = (len(inputs.features), horizon)
        return cls(
            inputs=inputs.create_time_buffer(horizon + 1),
            final_observations=inputs.create_time_buffer(max_truncations),
            dist_params=np.zeros((*shape, action_layout.head_size), np.float32),
            actions=np.zeros((*shape, action_layout.size), np.float32),
            rewards=np.zeros(shape),
            done_flags=np.zeros(shape, np.int8),
            episode_infos=[],
        )

    @classmethod
    def concatenate(cls, shards: Sequence[Self]) -> Self:
        """Concatenate rollouts along the env axis.

        A vector env's rollout is never split, so several shards have no `discarded_steps` or
        `episode_returns` to merge.
        """
        if len(shards) == 1:
            return shards[0]
        max_truncations = max(shard.final_observations.features.shape[1] for shard in shards)

        def pad_truncations(array: np.ndarray) -> np.ndarray:
            return np.pad(array, ((0, 0), (0, max_truncations - array.shape[1]), (0, 0)))

        return cls(
            inputs=_concatenate_inputs([shard.inputs for shard in shards]),
            final_observations=_concatenate_inputs(
                [shard.final_observations.map_arrays(pad_truncations) for shard in shards]
            ),
            dist_params=np.concatenate([shard.dist_params for shard in shards]),
            actions=np.concatenate([shard.actions for shard in shards]),
            rewards=np.concatenate([shard.rewards for shard in shards]),
            done_flags=np.concatenate([shard.done_flags for shard in shards]),
            episode_infos=[info for shard in shards for info in shard.episode_infos],
        )

    def with_final_observations(self, final_inputs: Sequence[Sequence[PolicyInput]]) -> Self:
        """Return a copy whose `final_observations` are set from lists of single rows.

        Args:
            final_inputs: For each env, the last input of each of its truncated episodes.
        """
        max_truncations = max(map(len, final_inputs))
        first_step_inputs = self.inputs.map_arrays(lambda array: array[:, 0])
        padded_inputs = first_step_inputs.create_time_buffer(max_truncations)
        for env_index, env_final_inputs in enumerate(final_inputs):
            for truncation_index, final_input in enumerate(env_final_inputs):
                for buffer, row in zip(padded_inputs, final_input, strict=True):
                    buffer[env_index, truncation_index] = row
        return self._replace(final_observations=padded_inputs)

    def with_pixels(self, pixels: np.ndarray) -> Self:
        """Return a copy whose `inputs.pixels` is `pixels`."""
        return self._replace(inputs=self.inputs._replace(pixels=pixels))


def _concatenate_inputs(shards: Sequence[PolicyInput]) -> PolicyInput:
    return PolicyInput._make(np.concatenate(arrays) for arrays in zip(*shards, strict=True))


class Segment(NamedTuple):
    """An episode or a part of one, with `T` steps, of which there is at least one.

    Attributes:
        inputs: The raw observations, `[T + 1, ...]`. After a termination the last one is not used.
        actions: The actions in the network's units, `[T, action_size]`. Those from -1 to 1 span a
            `Box` with finite bounds.
        rewards: The env's rewards, `[T]`.
        is_terminated: Whether the last step terminated the episode. It is False at a time limit.
    """

    inputs: PolicyInput
    actions: np.ndarray
    rewards: np.ndarray
    is_terminated: bool


class EpisodeOptions(NamedTuple):
    """How a runner runs whole episodes.

    Attributes:
        record_moments: Whether to sum the observations and their squares.
        record_transitions: Whether to keep every observation, action and reward.
        truncate_at: The length at which episodes are truncated, or None.
    """

    record_moments: bool = False
    record_transitions: bool = False
    truncate_at: int | None = None


class EpisodeResults(NamedTuple):
    """The results of whole episodes that were run with deterministic actions.

    Attributes:
        returns: The undiscounted returns, `[episodes]`.
        lengths: The numbers of steps, `[episodes]`.
        observation_moments: The sums of the observations and of their squares,
            `[episodes, 2, stats_dim]`. The last axis is empty unless they were requested.
        episode_infos: The numeric `info` entries of the episodes, in the same order. An entry
            may be empty, and a compiled env has none.
        segments: The transitions of each episode, in the same order, if they were requested.
    """

    returns: np.ndarray
    lengths: np.ndarray
    observation_moments: np.ndarray
    episode_infos: Sequence[EpisodeInfo] = ()
    segments: Sequence[Segment] = ()

    @classmethod
    def allocate(cls, episode_count: int, statistic_count: int) -> Self:
        """Create zero-filled results with `statistic_count` columns of observation moments."""
        return cls(
            returns=np.zeros(episode_count),
            lengths=np.zeros(episode_count, np.int64),
            observation_moments=np.zeros((episode_count, 2, statistic_count)),
        )

    @classmethod
    def concatenate(cls, shards: Sequence[Self]) -> Self:
        """Concatenate results along the episode axis."""
        return cls(
            returns=np.concatenate([shard.returns for shard in shards]),
            lengths=np.concatenate([shard.lengths for shard in shards]),
            observation_moments=np.concatenate([shard.observation_moments for shard in shards]),
            episode_infos=[info for shard in shards for info in shard.episode_infos],
            segments=[segment for shard in shards for segment in shard.segments],
        )


class RolloutSampler(Protocol):
    """A set of envs whose episodes continue from one rollout to the next.

    Attributes:
        has_restored_episodes: False if the last `load_state_dict` could not restore an episode in
            progress and started a new one instead.
    """

    has_restored_episodes: bool

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step every env `horizon` times.

        Args:
            policy: The parameters of all members.
            noise: The output of `sample_exploration_noise`, `[envs, horizon, head_size]`.

        Returns:
            The transitions.

        Raises:
            DivergenceError: If an observation, a reward or the policy's output is not finite.
        """

    def state_dict(self) -> SamplerState:
        """Return the arrays from which the episodes in progress can be restored."""

    def load_state_dict(self, state: SamplerState) -> None:
        """Restore the episodes in progress, and set `has_restored_episodes`."""
