"""Generalized advantage estimation (GAE) and running returns: recursions over a rollout's steps."""

import numpy as np

from hybrid_search._kernels.constants import RUNNING, TERMINATED, TRUNCATED
from hybrid_search._kernels.jit import kernel

# The columns of `running_returns`.
_UNDISCOUNTED = 0
_DISCOUNTED = 1


@kernel
def compute_gae(
    rewards: np.ndarray,
    done_flags: np.ndarray,
    values: np.ndarray,
    gamma: float,
    gae_lambda: float,
    importance_weights: np.ndarray,
    advantages: np.ndarray,
) -> None:
    """Compute GAE advantages (Schulman et al., 2016, equation 16).

        δ_t = r_t + γ V(s_{t+1}) − V(s_t)       (the TD error)
        A_t = δ_t + γ λ c_{t+1} A_{t+1}

    The importance weight c is 1 for on-policy steps. For steps of another policy it cuts the trace,
    as in V-trace (Espeholt et al., 2018). A truncated episode and the end of the rollout are
    bootstrapped. A terminated episode is not.

    Args:
        rewards: `[envs, horizon]`, float64.
        done_flags: `[envs, horizon]`, int8: `RUNNING`, `TERMINATED` or `TRUNCATED`.
        values: `[envs, horizon + 1 + truncations]`, float32. A row holds the value of each step's
            observation, then that of the observation at the end of the rollout, and then that of
            each truncated episode's final observation.
        gamma: The discount factor γ.
        gae_lambda: The trace decay λ.
        importance_weights: `[envs, horizon]`, float64, at most 1.
        advantages: `[envs, horizon]`, float64. It receives the result.
    """
    env_count, horizon = rewards.shape
    for env_index in range(env_count):
        final_value_index = horizon
        for step in range(horizon):
            if done_flags[env_index, step] == TRUNCATED:
                final_value_index += 1

        trace = 0.0
        for step in range(horizon - 1, -1, -1):
            next_value = values[env_index, step + 1]
            if done_flags[env_index, step] == TERMINATED:
                next_value = 0.0
                trace = 0.0
            elif done_flags[env_index, step] == TRUNCATED:
                next_value = values[env_index, final_value_index]
                trace = 0.0
                final_value_index -= 1
            td_error = rewards[env_index, step] + gamma * next_value - values[env_index, step]
            advantage = td_error + gamma * gae_lambda * trace
            advantages[env_index, step] = advantage
            trace = advantage * importance_weights[env_index, step]


def create_running_returns(env_count: int) -> np.ndarray:
    """Return the state of `accumulate_returns` for envs whose episodes have just started."""
    return np.zeros((env_count, 2))


@kernel
def accumulate_returns(
    rewards: np.ndarray, done_flags: np.ndarray, gamma: float, running_returns: np.ndarray
) -> tuple[float, int, float, float]:
    """Add a rollout's rewards to the running return of each env's current episode.

    Args:
        rewards: `[envs, horizon]`, float64.
        done_flags: `[envs, horizon]`, int8.
        gamma: The discount factor of the discounted return, G ← γ G + r.
        running_returns: `[envs, 2]`, float64: each env's undiscounted and discounted return. It is
            updated in place, and is reset to 0 where an episode ends.

    Returns:
        The sum of the finished episodes' undiscounted returns, the number of those episodes, the
        sum of G over all steps, and the sum of G² over all steps.
    """
    return_sum = 0.0
    episode_count = 0
    discounted_sum = 0.0
    discounted_square_sum = 0.0
    for env_index in range(rewards.shape[0]):
        for step in range(rewards.shape[1]):
            reward = rewards[env_index, step]
            discounted_return = gamma * running_returns[env_index, _DISCOUNTED] + reward
            running_returns[env_index, _UNDISCOUNTED] += reward
            running_returns[env_index, _DISCOUNTED] = discounted_return
            discounted_sum += discounted_return
            discounted_square_sum += discounted_return**2
            if done_flags[env_index, step] != RUNNING:
                return_sum += running_returns[env_index, _UNDISCOUNTED]
                episode_count += 1
                running_returns[env_index, _UNDISCOUNTED] = 0.0
                running_returns[env_index, _DISCOUNTED] = 0.0
    return return_sum, episode_count, discounted_sum, discounted_square_sum


def precompile_gae_kernels() -> None:
    """Compile this module's kernels, or load them from the cache, by running them on no steps."""
    float64_array = np.zeros((0, 0))
    done_flags = np.zeros((0, 0), np.int8)
    values = np.zeros((0, 0), np.float32)
    compute_gae(float64_array, done_flags, values, 1.0, 1.0, float64_array, float64_array)
    accumulate_returns(float64_array, done_flags, 1.0, float64_array)
