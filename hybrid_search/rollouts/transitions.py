"""Records the transitions of whole episodes, for an off-policy learner."""

from typing import Any, NamedTuple

import numpy as np

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.arrays import to_numpy
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.rollouts.types import Segment
from hybrid_search.rollouts.validation import check_finite_observations


def create_segment(
    transform: ActionTransform,
    inputs: PolicyInput,
    env_actions: np.ndarray,
    rewards: np.ndarray,
    *,
    is_terminated: bool,
) -> Segment:
    """Create the segment of an episode with `T` steps. It shares only `inputs` with the caller.

    Args:
        transform: The map from the network's units to the env's.
        inputs: The raw observations, `[T + 1, ...]`.
        env_actions: The actions that the env received, `[T, action_size]`.
        rewards: The rewards, `[T]`.
        is_terminated: Whether the last step terminated the episode.

    Raises:
        DivergenceError: If an observation is not finite.
    """
    check_finite_observations(inputs)
    # A component whose bounds are equal has the scale 0, and gets the action 0.
    actions = (env_actions - transform.offset) / np.where(transform.scale, transform.scale, 1)
    return Segment(inputs, actions.astype(np.float32), rewards.astype(float), is_terminated)


def _copy_to_numpy(array: Any) -> np.ndarray:
    return to_numpy(array).copy()


class _FinishedEpisode(NamedTuple):
    """Where an episode is in the recorder's logs, and how it ended."""

    env_index: int
    steps: slice
    final_input: PolicyInput
    is_terminated: bool


class TransitionRecorder:
    """Logs envs that step in lockstep, and splits the logs into episodes.

    Args:
        descriptor: The env.
        inputs: The live inputs of the policy, with one row per env. They may be tensors.
    """

    def __init__(self, descriptor: EnvDescriptor, inputs: PolicyInput) -> None:
        self._transform = ActionTransform.from_space(descriptor.action_space)
        self._inputs = inputs
        self._input_log: list[PolicyInput] = []
        self._action_log: list[np.ndarray] = []
        self._reward_log: list[np.ndarray] = []
        self._start_steps = [0] * len(inputs.features)
        self._episodes: dict[int, _FinishedEpisode] = {}

    def record_inputs(self) -> None:
        """Log the current inputs, before the policy advances their hidden state."""
        self._input_log.append(self._inputs.map_arrays(_copy_to_numpy))

    def record_step(self, env_actions: Any, rewards: np.ndarray) -> None:
        """Log the `[envs, action_size]` actions and the `[envs]` rewards of one step."""
        self._action_log.append(_copy_to_numpy(env_actions))
        self._reward_log.append(rewards.copy())

    def finish_episode(
        self,
        episode_index: int,
        env_index: int,
        *,
        is_terminated: bool,
        final_input: PolicyInput | None = None,
    ) -> None:
        """End an env's episode at the last logged step.

        Args:
            episode_index: The episode's index in the result of `build_segments`.
            env_index: The env that ran it.
            is_terminated: Whether that step terminated the episode.
            final_input: The input after that step. By default it is the env's current one.
        """
        if final_input is None:
            final_input = self._inputs.map_arrays(lambda array: _copy_to_numpy(array[env_index]))
        steps = slice(self._start_steps[env_index], len(self._reward_log))
        self._start_steps[env_index] = steps.stop
        self._episodes[episode_index] = _FinishedEpisode(
            env_index, steps, final_input, is_terminated
        )

    def build_segments(self) -> list[Segment]:
        """Return the finished episodes in the order of their indices."""
        inputs = PolicyInput._make(map(np.array, zip(*self._input_log, strict=True)))
        env_actions = np.array(self._action_log)
        rewards = np.array(self._reward_log)
        segments = []
        for _, episode in sorted(self._episodes.items()):
            rows = (episode.steps, episode.env_index)
            episode_inputs = PolicyInput._make(
                np.concatenate([array[rows], final_row[None]])
                for array, final_row in zip(inputs, episode.final_input, strict=True)
            )
            segment = create_segment(
                self._transform,
                episode_inputs,
                env_actions[rows],
                rewards[rows],
                is_terminated=episode.is_terminated,
            )
            segments.append(segment)
        return segments
