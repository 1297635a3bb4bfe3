"""Steps one env, and labels each observation with the teacher's action."""

from typing import Any, NamedTuple

import numpy as np

from hybrid_search.envs.actions import ActionLayout, ActionTransform
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.instance import AnyEnvInstance
from hybrid_search.envs.observations import PolicyInput, create_observation_writer
from hybrid_search.rollouts.episode_seeds import TRAINING_SEED_RANGE
from hybrid_search.rollouts.function_policy import FunctionPolicy
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise
from hybrid_search.rollouts.types import RUNNING, TERMINATED, TRUNCATED
from hybrid_search.rollouts.validation import check_finite, check_finite_observations


class Demonstrations(NamedTuple):
    """Consecutive steps of one env, with the teacher's action for each.

    Attributes:
        inputs: `[steps, ...]` raw observations and action masks, without hidden states.
        labels: `[steps, action_size]`: the teacher's flat actions in the network's units.
        is_label_valid: `[steps]`: False where the action mask forbids the teacher's action.
        rewards: `[steps]`: the rewards of the actions that were taken.
        done_flags: `[steps]`: `RUNNING`, `TERMINATED` or `TRUNCATED`.
    """

    inputs: PolicyInput
    labels: np.ndarray
    is_label_valid: np.ndarray
    rewards: np.ndarray
    done_flags: np.ndarray


def _is_action_allowed(layout: ActionLayout, action: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether a flat mask allows a flat action in the network's units."""
    if not layout.is_masked:
        return True
    first_columns = np.cumsum(layout.category_sizes) - layout.category_sizes
    return bool(mask[first_columns + action[: len(first_columns)].astype(int)].all())


class DemonstrationCollector:
    """Aggregates DAgger's dataset. An episode continues from one round to the next.

    Episodes run one after another in a single env, so a teacher may keep state within an episode.

    Args:
        env: The env instance, which the caller closes.
        descriptor: The description of that env.
        teacher: The policy that labels the observations.
        capacity: The steps of all rounds.
        hidden_size: The size of the student's hidden state, or 0.
        rng: The source of the episode seeds and of the exploration noise.
    """

    def __init__(
        self,
        env: AnyEnvInstance,
        descriptor: EnvDescriptor,
        teacher: FunctionPolicy,
        *,
        capacity: int,
        hidden_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._env = env
        self._teacher = teacher
        self._rng = rng
        self._action_layout = descriptor.action_layout
        self._action_transform = ActionTransform.from_space(descriptor.action_space)
        layout = descriptor.observation_layout
        mask_size = self._action_layout.mask_size
        self._inputs = PolicyInput.create_empty(1, layout, mask_size, hidden_size)
        self._write_observation = create_observation_writer(
            descriptor.observation_space, layout, descriptor.observation_offset, self._inputs
        )
        self._storage = Demonstrations(
            inputs=PolicyInput.create_empty(capacity, layout, mask_size),
            labels=np.zeros((capacity, self._action_layout.size), np.float32),
            is_label_valid=np.zeros(capacity, bool),
            rewards=np.zeros(capacity),
            done_flags=np.full(capacity, RUNNING, np.int8),
        )
        self._step_count = 0
        self._start_episode()

    def collect_steps(
        self, step_count: int, student: PolicyParams, *, is_teacher_acting: bool
    ) -> Demonstrations:
        """Take `step_count` more steps, and return views of all steps so far.

        Args:
            step_count: The number of new steps.
            student: The clone. It samples its actions if the algorithm will.
            is_teacher_acting: Whether the env gets the teacher's action, where the mask allows it.

        Raises:
            DivergenceError: If an observation or a reward is not finite.
        """
        storage = self._storage
        cpu_policy = CpuPolicy(student, self._inputs)
        end = self._step_count + step_count
        for step in range(self._step_count, end):
            env_action = self._compute_student_action(
                cpu_policy, is_stochastic=student.architecture.is_stochastic
            )
            teacher_action = self._record_label(step)
            if is_teacher_acting and storage.is_label_valid[step]:
                env_action = teacher_action
            self._step_env(step, env_action)
        self._step_count = end
        check_finite(storage.rewards, "a reward")
        inputs, *arrays = storage
        return Demonstrations(
            inputs.map_arrays(lambda array: array[:end]), *(array[:end] for array in arrays)
        )

    def _compute_student_action(self, cpu_policy: CpuPolicy, *, is_stochastic: bool) -> np.ndarray:
        """Return the student's flat action in env units, and advance its hidden state."""
        layout = self._action_layout
        members = np.zeros(1, np.int64)
        env_actions = np.zeros((1, layout.size))
        if is_stochastic:
            noise = sample_exploration_noise(layout, (1, 1), self._rng)
            actions = np.empty((1, 1, layout.size), np.float32)
            cpu_policy.sample_actions(members, 0, noise, np.empty_like(noise), actions, env_actions)
        else:
            cpu_policy.act_deterministic(
                members, cpu_policy.env_indices, cpu_policy.empty_moments, env_actions
            )
        return env_actions[0]

    def _record_label(self, step: int) -> np.ndarray:
        """Store the current input and its label. Return the teacher's flat action in env units."""
        storage = self._storage
        storage.inputs.features[step] = self._inputs.features[0]
        storage.inputs.pixels[step] = self._inputs.pixels[0]
        storage.inputs.masks[step] = self._inputs.masks[0]
        env_action = self._teacher.compute_flat_action(self._observation, self._mask)
        offset, scale, _, _ = self._action_transform
        # A component whose bounds are equal has the scale 0, and any label suits it.
        storage.labels[step] = (env_action - offset) / np.where(scale, scale, 1)
        storage.is_label_valid[step] = _is_action_allowed(
            self._action_layout, storage.labels[step], self._inputs.masks[0]
        )
        return env_action

    def _step_env(self, step: int, env_action: np.ndarray) -> None:
        observation, mask, reward, terminated, episode_info = self._env.step(env_action)
        self._storage.rewards[step] = reward
        if episode_info is None:
            self._set_observation(observation, mask)
        else:
            self._storage.done_flags[step] = TERMINATED if terminated else TRUNCATED
            self._start_episode()

    def _start_episode(self) -> None:
        self._teacher.reset()
        self._inputs.hidden_state[:] = 0
        self._set_observation(*self._env.reset(int(self._rng.integers(*TRAINING_SEED_RANGE))))

    def _set_observation(self, observation: Any, mask: np.ndarray | None) -> None:
        self._observation = observation
        self._mask = mask
        self._write_observation(0, observation)
        check_finite_observations(self._inputs)
        if mask is not None:
            self._inputs.masks[0] = mask
