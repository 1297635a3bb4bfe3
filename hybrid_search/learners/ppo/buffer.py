"""The rollout buffer: the transitions that PPO trains on, and a history of them for reuse."""

import math
from typing import NamedTuple, Self

import numpy as np

from hybrid_search._kernels.constants import TRUNCATED
from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.networks.layout import Architecture
from hybrid_search.rollouts.types import Rollout

_POLICY_INPUT_FIELDS = ("inputs", "final_inputs")
_ARRAY_FIELDS = ("actions", "rewards", "done_flags", "behaviour_log_prob")


class Transitions(NamedTuple):
    """The steps of one or more rollouts. Each member's envs are consecutive along the first axis.

    Attributes:
        inputs: `[envs, horizon + 1, ...]` raw observations, action masks and hidden states. The
            last step is the state at the end of the rollout.
        final_inputs: `[envs, truncations, ...]`: the same at the end of each truncated episode.
            Entries beyond an env's number of truncations are padding.
        actions: `[envs, horizon, action_size]`, as sampled.
        rewards: `[envs, horizon]`.
        done_flags: `[envs, horizon]`: `RUNNING`, `TERMINATED` or `TRUNCATED`.
        behaviour_log_prob: `[envs, horizon]`: the log-probability of each action under the policy
            that sampled it.
    """

    inputs: PolicyInput
    final_inputs: PolicyInput
    actions: np.ndarray
    rewards: np.ndarray
    done_flags: np.ndarray
    behaviour_log_prob: np.ndarray

    @classmethod
    def from_rollout(cls, rollout: Rollout, behaviour_log_prob: np.ndarray) -> Self:
        """Return the transitions of one rollout, which share its arrays."""
        return cls(
            inputs=rollout.inputs,
            final_inputs=rollout.final_observations,
            actions=rollout.actions,
            rewards=rollout.rewards,
            done_flags=rollout.done_flags,
            behaviour_log_prob=behaviour_log_prob,
        )

    def list_arrays(self) -> list[np.ndarray]:
        """Return the arrays of all fields, in a fixed order."""
        return [*self.inputs, *self.final_inputs, *(getattr(self, name) for name in _ARRAY_FIELDS)]


class RolloutHistoryBuffer:
    """Stores the most recent rollouts of all members, for `algo.reuse_rollouts`.

    A member trains on its newest rollout, then on those of the following members, and then on
    those of earlier iterations in the same order. Until enough iterations have passed, the first
    iteration's rollouts fill the missing ones.

    Args:
        architecture: The sizes of an observation, an action and a hidden state.
        rollout_count: The number of rollouts that each member trains on.
        member_count: The number of members.
        num_envs: The envs per member.
        horizon: The steps per env in a rollout.
    """

    def __init__(
        self,
        architecture: Architecture,
        *,
        rollout_count: int,
        member_count: int,
        num_envs: int,
        horizon: int,
    ) -> None:
        self._iteration_count = math.ceil(rollout_count / member_count)
        self._is_filled = False
        row_count = self._iteration_count * member_count * num_envs
        action_layout = architecture.action
        input_rows = PolicyInput.create_empty(
            row_count,
            architecture.observation,
            action_layout.mask_size,
            architecture.gru_hidden_size,
        )
        # The rows are ordered by iteration, newest first, then by member and then by env.
        self._storage = Transitions(
            inputs=input_rows.create_time_buffer(horizon + 1),
            final_inputs=input_rows.create_time_buffer(horizon),
            actions=np.zeros((row_count, horizon, action_layout.size), np.float32),
            rewards=np.zeros((row_count, horizon)),
            done_flags=np.zeros((row_count, horizon), np.int8),
            behaviour_log_prob=np.zeros((row_count, horizon), np.float32),
        )

        iteration_offsets, member_offsets = np.divmod(np.arange(rollout_count), member_count)
        source_members = (np.arange(member_count)[:, None] + member_offsets) % member_count
        rollout_indices = iteration_offsets * member_count + source_members
        self._training_rows = (rollout_indices[..., None] * num_envs + np.arange(num_envs)).ravel()

    def add_transitions(self, transitions: Transitions) -> None:
        """Store one iteration's rollouts of all members, and drop the oldest iteration's."""
        env_count = len(transitions.rewards)
        written_count = 1 if self._is_filled else self._iteration_count
        for stored, new in zip(self._storage.list_arrays(), transitions.list_arrays(), strict=True):
            by_iteration = stored.reshape(self._iteration_count, env_count, *stored.shape[1:])
            by_iteration[1:] = by_iteration[:-1]
            by_iteration[:written_count, :, : new.shape[1]] = new
        self._is_filled = True

    def get_transitions(self) -> Transitions:
        """Return copies of what the members train on: `rollout_count * num_envs` rows for each."""
        storage = self._storage
        rows = self._training_rows
        max_truncations = (storage.done_flags == TRUNCATED).sum(1).max()
        return Transitions(
            inputs=storage.inputs.map_arrays(lambda array: array[rows]),
            final_inputs=storage.final_inputs.map_arrays(
                lambda array: array[rows, :max_truncations]
            ),
            actions=storage.actions[rows],
            rewards=storage.rewards[rows],
            done_flags=storage.done_flags[rows],
            behaviour_log_prob=storage.behaviour_log_prob[rows],
        )

    def state_dict(self) -> StateDict:
        """Return the stored rollouts, which are not copied."""
        state: StateDict = {"is_filled": self._is_filled}
        for name in _POLICY_INPUT_FIELDS:
            state[name] = getattr(self._storage, name)._asdict()
        for name in _ARRAY_FIELDS:
            state[name] = getattr(self._storage, name)
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        for name in _ARRAY_FIELDS:
            load_array(state, name, getattr(self._storage, name))
        for name in _POLICY_INPUT_FIELDS:
            for key, array in getattr(self._storage, name)._asdict().items():
                load_array(state[name], key, array)
        self._is_filled = state["is_filled"]
