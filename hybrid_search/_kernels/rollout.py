"""Fused loops in which an MLP policy and a compiled env alternate with no Python between steps.

`collect_rollout` and `run_episodes` allocate their own scratch memory, and their kernels release
the GIL. Threads can therefore call them concurrently on disjoint slices of the same arrays.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uintp

from hybrid_search._kernels.constants import TERMINATED, TRUNCATED
from hybrid_search._kernels.dynamics import EnvDynamics
from hybrid_search._kernels.env_entry_points import (
    RESULT_REWARD,
    RESULT_SIZE,
    RESULT_TERMINATED,
    call_reset,
    call_step,
)
from hybrid_search._kernels.inference import (
    accumulate_moments,
    add_exploration_noise,
    compute_dist_params,
    select_action,
)
from hybrid_search._kernels.jit import device_function, inline_function, kernel
from hybrid_search._kernels.mlp_params import INPUT_SIZE, OFFSET, OUTPUT_SIZE, MlpParams
from hybrid_search._kernels.simd import SIMD_WIDTH, get_address, masked_load, masked_store

EPISODE_BATCH_SIZE = 8
"""The number of episodes that `run_episodes` interleaves.

It is large enough for the CPU to overlap their arithmetic, and small enough for the L1 cache.
"""

_NO_MASK = np.zeros(0, bool)
_NOT_FINITE = -1


class EnvBatch(NamedTuple):
    """Envs whose episodes continue from one rollout to the next.

    Attributes:
        members: int64 `[envs]` index of the member that acts in each env.
        seeds: int64 `[envs]` seed of each current episode. The next episode's seed is 1 greater.
        episode_lengths: int64 `[envs]` steps taken in each current episode. 0 means that the env
            must be reset.
        env_states: float64 `[envs, EnvStateLayout.row_size]`.
    """

    members: np.ndarray
    seeds: np.ndarray
    episode_lengths: np.ndarray
    env_states: np.ndarray

    def select_envs(self, envs: slice) -> EnvBatch:
        """Return views of the rows `envs`."""
        return EnvBatch._make(array[envs] for array in self)


class RolloutBuffers(NamedTuple):
    """The arrays that `collect_rollout` fills.

    Attributes:
        observations: float32 `[envs, horizon + 1, features]` raw observations.
        final_observations: float32 `[envs, horizon // time_limit + 1, features]` last observation
            of each truncated episode, in order.
        dist_params: float32 `[envs, horizon, dist_params]` outputs of the policy.
        actions: float32 `[envs, horizon, action_size]` samples, before scaling and clipping.
        rewards: float64 `[envs, horizon]`.
        done_flags: int8 `[envs, horizon]`. It must be filled with `RUNNING` beforehand.
    """

    observations: np.ndarray
    final_observations: np.ndarray
    dist_params: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    done_flags: np.ndarray

    def select_envs(self, envs: slice) -> RolloutBuffers:
        """Return views of the rows `envs`."""
        return RolloutBuffers._make(array[envs] for array in self)


class EpisodeBuffers(NamedTuple):
    """The sums that `run_episodes` accumulates. They must be zero beforehand.

    Attributes:
        returns: float64 `[episodes]`.
        lengths: int64 `[episodes]`.
        moments: float64 `[episodes, 2, features]` sums of the observations and of their squares. If
            the last axis is empty, they are not computed.
    """

    returns: np.ndarray
    lengths: np.ndarray
    moments: np.ndarray

    def select_episodes(self, episodes: slice) -> EpisodeBuffers:
        """Return views of the rows `episodes`."""
        return EpisodeBuffers._make(array[episodes] for array in self)


class TransitionBuffers(NamedTuple):
    """The arrays in which `run_episodes` records every step.

    Attributes:
        observations: float32 `[episodes, time_limit + 1, features]` raw observations.
        env_actions: float64 `[episodes, time_limit, action_size]` actions in the env's units.
        rewards: float64 `[episodes, time_limit]`.
        is_terminated: bool `[episodes]`: whether the last step terminated the episode.
    """

    observations: np.ndarray
    env_actions: np.ndarray
    rewards: np.ndarray
    is_terminated: np.ndarray

    @classmethod
    def allocate(cls, mlp: MlpParams, episode_count: int, time_limit: int) -> TransitionBuffers:
        """Create uninitialized buffers for the observations and actions of `mlp`."""
        feature_count = mlp.scaling.shape[1]
        action_size = mlp.action_map.shape[1]
        return cls(
            observations=np.empty((episode_count, time_limit + 1, feature_count), np.float32),
            env_actions=np.empty((episode_count, time_limit, action_size)),
            rewards=np.empty((episode_count, time_limit)),
            is_terminated=np.empty(episode_count, bool),
        )


_NO_TRANSITIONS = TransitionBuffers(
    observations=np.zeros((0, 0, 0), np.float32),
    env_actions=np.zeros((0, 0, 0)),
    rewards=np.zeros((0, 0)),
    is_terminated=np.zeros(0, bool),
)


class EpisodeStatus(NamedTuple):
    """The outcome of `run_episodes`.

    Attributes:
        is_finite: False if it stopped at a non-finite observation, policy output or return.
        observations: The latest observations of the interleaved episodes, to diagnose a failure.
    """

    is_finite: bool
    observations: np.ndarray


def collect_rollout(
    dynamics: EnvDynamics,
    mlp: MlpParams,
    envs: EnvBatch,
    noise: np.ndarray,
    buffers: RolloutBuffers,
    *,
    time_limit: int,
) -> int | None:
    """Step each env `horizon` times with sampled actions, and reset it when an episode ends.

    Args:
        dynamics: The compiled env.
        mlp: The population's actors.
        envs: The envs, which are updated in place.
        noise: float32 `[envs, horizon, dist_params]` exploration noise.
        buffers: Receives the transitions.
        time_limit: The number of steps after which an episode is truncated.

    Returns:
        The largest number of truncated episodes in any env, or None if it stopped at an observation
        or a policy output that is not finite.

    Raises:
        EnvError: If the env's functions raise an exception.
    """
    action_size = mlp.action_map.shape[1]
    padded_mlp = mlp.create_padded(1)
    env_action = np.zeros(action_size)
    result = np.zeros(RESULT_SIZE)
    padded_members = np.zeros(1, np.int64)
    scratch = mlp.create_scratch()
    try:
        max_truncation_count = _collect_rollout(
            dynamics.reset_address,
            dynamics.step_address,
            mlp,
            padded_mlp,
            time_limit,
            envs,
            noise,
            buffers,
            env_action,
            result,
            padded_members,
            _NO_MASK,
            scratch,
        )
    except Exception as error:
        raise dynamics.create_env_error(error) from None
    return None if max_truncation_count == _NOT_FINITE else max_truncation_count


def run_episodes(
    dynamics: EnvDynamics,
    mlp: MlpParams,
    members: np.ndarray,
    seeds: np.ndarray,
    buffers: EpisodeBuffers,
    *,
    time_limit: int,
    transitions: TransitionBuffers | None = None,
) -> EpisodeStatus:
    """Run one episode with deterministic actions for each seed.

    Args:
        dynamics: The compiled env.
        mlp: The population's actors.
        members: int64 `[episodes]` index of the member that acts in each episode.
        seeds: int64 `[episodes]`.
        buffers: Receives the results.
        time_limit: The number of steps after which an episode is truncated.
        transitions: Receives every step. None records nothing.

    Returns:
        Whether every value was finite, and the observations that explain it if one was not.

    Raises:
        EnvError: If the env's functions raise an exception.
    """
    env_count = max(1, min(EPISODE_BATCH_SIZE, len(seeds)))
    feature_count = mlp.scaling.shape[1]
    action_size = mlp.action_map.shape[1]
    padded_mlp = mlp.create_padded(env_count)
    env_states = np.zeros((env_count, dynamics.layout.row_size))
    env_actions = np.zeros((env_count, action_size))
    results = np.zeros((env_count, RESULT_SIZE))
    observations = np.zeros((env_count, feature_count), np.float32)
    episode_indices = np.zeros(env_count, np.int64)
    padded_members = np.arange(env_count, dtype=np.int64)
    scratch = mlp.create_scratch(env_count)
    try:
        is_finite = _run_episodes(
            dynamics.reset_address,
            dynamics.step_address,
            mlp,
            padded_mlp,
            time_limit,
            members,
            seeds,
            buffers,
            transitions or _NO_TRANSITIONS,
            env_states,
            env_actions,
            results,
            observations,
            episode_indices,
            padded_members,
            _NO_MASK,
            scratch,
        )
    except Exception as error:
        raise dynamics.create_env_error(error) from None
    return EpisodeStatus(is_finite, observations)


@inline_function
def _copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] = source[index]


@device_function
def _copy_floats(
    source: int, source_start: int, target: int, target_start: int, count: int
) -> None:
    """Copy `count` float32 values between the arrays at the addresses `source` and `target`."""
    for index in range(0, count, SIMD_WIDTH):
        vector = masked_load(source, source_start + index, SIMD_WIDTH, count - index)
        masked_store(target, target_start + index, vector, count - index)


@device_function
def _copy_member_padded(
    mlp: MlpParams, member: int, padded_mlp: MlpParams, padded_member: int
) -> None:
    """Copy a member's layers to a row of `padded_mlp`."""
    source = get_address(mlp.params[member])
    target = get_address(padded_mlp.params[padded_member])
    for layer in range(len(mlp.layers)):
        offset = mlp.layers[layer, OFFSET]
        input_size = mlp.layers[layer, INPUT_SIZE]
        output_size = mlp.layers[layer, OUTPUT_SIZE]
        padded_offset = padded_mlp.layers[layer, OFFSET]
        padded_input_size = padded_mlp.layers[layer, INPUT_SIZE]
        padded_output_size = padded_mlp.layers[layer, OUTPUT_SIZE]
        for row in range(input_size):
            row_offset = offset + row * output_size
            padded_row_offset = padded_offset + row * padded_output_size
            _copy_floats(source, row_offset, target, padded_row_offset, output_size)

        bias_offset = offset + input_size * output_size
        padded_bias_offset = padded_offset + padded_input_size * padded_output_size
        _copy_floats(source, bias_offset, target, padded_bias_offset, output_size)


@kernel
def _collect_rollout(
    reset_address: int,
    step_address: int,
    mlp: MlpParams,
    padded_mlp: MlpParams,
    time_limit: int,
    envs: EnvBatch,
    noise: np.ndarray,
    buffers: RolloutBuffers,
    env_action: np.ndarray,
    result: np.ndarray,
    padded_members: np.ndarray,
    no_mask: np.ndarray,
    scratch: np.ndarray,
) -> int:
    """Run one env at a time, with its member in row 0 of `padded_mlp`. `padded_members` is [0]."""
    members = envs.members
    seeds = envs.seeds
    episode_lengths = envs.episode_lengths
    horizon = noise.shape[1]
    max_truncation_count = 0
    for env_index in range(len(members)):
        if env_index == 0 or members[env_index] != members[env_index - 1]:
            _copy_member_padded(mlp, members[env_index], padded_mlp, 0)
        env_state_address = get_address(envs.env_states[env_index])
        observations = buffers.observations[env_index]
        is_new_episode = episode_lengths[env_index] == 0
        call_reset(
            reset_address,
            seeds[env_index],
            is_new_episode,
            env_state_address,
            get_address(observations),
        )
        truncation_count = 0
        for step in range(horizon):
            output = scratch[0, 0]
            observation = observations[step : step + 1]
            if not compute_dist_params(padded_mlp, padded_members, observation, scratch, True):
                return _NOT_FINITE
            if not add_exploration_noise(
                mlp,
                members[env_index],
                scratch,
                noise[env_index, step],
                buffers.dist_params[env_index, step],
            ):
                return _NOT_FINITE
            select_action(mlp, output, no_mask, buffers.actions[env_index, step], env_action)

            next_observation = observations[step + 1]
            call_step(
                step_address,
                1,
                env_state_address,
                get_address(env_action),
                get_address(next_observation),
                get_address(result),
            )
            buffers.rewards[env_index, step] = result[RESULT_REWARD]
            episode_lengths[env_index] += 1
            if result[RESULT_TERMINATED]:
                buffers.done_flags[env_index, step] = TERMINATED
            elif episode_lengths[env_index] == time_limit:
                buffers.done_flags[env_index, step] = TRUNCATED
                _copy_row(next_observation, buffers.final_observations[env_index, truncation_count])
                truncation_count += 1
            else:
                continue

            episode_lengths[env_index] = 0
            seeds[env_index] += 1
            call_reset(
                reset_address, seeds[env_index], 1, env_state_address, get_address(next_observation)
            )
        max_truncation_count = max(max_truncation_count, truncation_count)
    return max_truncation_count


@kernel
def _run_episodes(
    reset_address: int,
    step_address: int,
    mlp: MlpParams,
    padded_mlp: MlpParams,
    time_limit: int,
    members: np.ndarray,
    seeds: np.ndarray,
    buffers: EpisodeBuffers,
    transitions: TransitionBuffers,
    env_states: np.ndarray,
    env_actions: np.ndarray,
    results: np.ndarray,
    observations: np.ndarray,
    episode_indices: np.ndarray,
    padded_members: np.ndarray,
    no_mask: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Step a batch of envs in lockstep. An env starts the next episode as soon as its own ends.

    The active envs are the first `active_count` rows. `episode_indices` maps each to its episode,
    and `padded_members` maps it to its row of `padded_mlp`.
    """
    returns = buffers.returns
    lengths = buffers.lengths
    moments = buffers.moments
    is_recording = len(transitions.is_terminated) > 0
    active_count = 0
    next_episode = 0
    while active_count or next_episode < len(seeds):
        while active_count < len(episode_indices) and next_episode < len(seeds):
            episode_indices[active_count] = next_episode
            padded_member = padded_members[active_count]
            _copy_member_padded(mlp, members[next_episode], padded_mlp, padded_member)
            call_reset(
                reset_address,
                seeds[next_episode],
                1,
                get_address(env_states[active_count]),
                get_address(observations[active_count]),
            )
            if is_recording:
                _copy_row(observations[active_count], transitions.observations[next_episode, 0])
            active_count += 1
            next_episode += 1

        if moments.shape[2]:
            for env_index in range(active_count):
                accumulate_moments(observations[env_index], moments[episode_indices[env_index]])
        if not compute_dist_params(
            padded_mlp, padded_members[:active_count], observations, scratch, False
        ):
            return False
        for env_index in range(active_count):
            output = scratch[0, env_index]
            unused_action = scratch[1, 0]
            select_action(mlp, output, no_mask, unused_action, env_actions[env_index])
            if is_recording:
                index = episode_indices[env_index]
                _copy_row(env_actions[env_index], transitions.env_actions[index, lengths[index]])
        call_step(
            step_address,
            active_count,
            get_address(env_states),
            get_address(env_actions),
            get_address(observations),
            get_address(results),
        )

        # The last active env moves into the row of a finished one, so iterate backwards.
        for signed_row in range(active_count - 1, -1, -1):
            row = uintp(signed_row)  # An unsigned index needs no check for being negative.
            episode = uintp(episode_indices[row])
            if is_recording:
                step = lengths[episode]
                _copy_row(observations[row], transitions.observations[episode, step + 1])
                transitions.rewards[episode, step] = results[row, RESULT_REWARD]
                transitions.is_terminated[episode] = results[row, RESULT_TERMINATED] != 0
            returns[episode] += results[row, RESULT_REWARD]
            lengths[episode] += 1
            if results[row, RESULT_TERMINATED] or lengths[episode] == time_limit:
                if not math.isfinite(returns[episode]):
                    return False
                active_count -= 1
                episode_indices[row] = episode_indices[active_count]
                free_padded_member = padded_members[row]
                padded_members[row] = padded_members[active_count]
                padded_members[active_count] = free_padded_member
                _copy_row(env_states[active_count], env_states[row])
                _copy_row(observations[active_count], observations[row])
    return True
