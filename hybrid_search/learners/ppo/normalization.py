"""Reward normalization for PPO, as in SB3's `VecNormalize`."""

import numpy as np

from hybrid_search._kernels.gae import accumulate_returns, create_running_returns
from hybrid_search.learners.ppo.buffer import Transitions
from hybrid_search.networks.layout import Architecture
from hybrid_search.runtime.normalization import RunningMeanStd


def normalize_rewards(
    transitions: Transitions,
    reward_stats: RunningMeanStd,
    architecture: Architecture,
    member_count: int,
    gamma: float,
) -> Transitions:
    """Divide the rewards by the standard deviation of the discounted return.

    `reward_stats` has no variance before the run's second iteration. An MLP then trains on raw
    rewards. In any other network, one update on raw returns would saturate the layers that the
    critic shares with the actor, so each member's rewards are scaled by its own transitions.

    Args:
        transitions: The transitions of all members. They are not modified.
        reward_stats: The running statistics of the discounted return.
        architecture: The network.
        member_count: The number of members.
        gamma: The discount factor.

    Returns:
        The transitions with normalized rewards.
    """
    if architecture.is_mlp or reward_stats.has_variance:
        return transitions._replace(rewards=_scale_rewards(transitions.rewards, reward_stats))

    member_rewards = np.split(transitions.rewards, member_count)
    member_done_flags = np.split(transitions.done_flags, member_count)
    scaled_rewards = [
        _scale_rewards(rewards, compute_return_stats(rewards, done_flags, gamma))
        for rewards, done_flags in zip(member_rewards, member_done_flags, strict=True)
    ]
    return transitions._replace(rewards=np.concatenate(scaled_rewards))


def _scale_rewards(rewards: np.ndarray, reward_stats: RunningMeanStd) -> np.ndarray:
    _, inv_std = reward_stats.scaling
    return rewards * inv_std


def compute_return_stats(
    rewards: np.ndarray, done_flags: np.ndarray, gamma: float
) -> RunningMeanStd:
    """Return the statistics of the discounted return over `[envs, horizon]` steps alone."""
    running_returns = create_running_returns(len(rewards))
    _, _, discounted_sum, discounted_square_sum = accumulate_returns(
        rewards, done_flags, gamma, running_returns
    )
    return_stats = RunningMeanStd(1)
    return_stats.update(rewards.size, discounted_sum, discounted_square_sum)
    return_stats.commit()
    return return_stats
