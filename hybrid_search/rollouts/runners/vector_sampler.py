"""The rollout sampler for a vector env, whose sub-envs cannot be stepped or seeded individually."""

from typing import Any

import numpy as np

from hybrid_search.envs.arrays import cast_array, to_numpy
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.envs.vector_batch import BatchStep, VectorBatch
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.types import RUNNING, TERMINATED, TRUNCATED, Rollout, SamplerState
from hybrid_search.rollouts.validation import check_finite, check_finite_observations

MIN_STEPS_BETWEEN_RESEEDS = 2000
MIN_EPISODES_BETWEEN_RESEEDS = 4


def create_vector_policy(policy: PolicyParams, envs: VectorBatch, members: np.ndarray) -> Any:
    """Return a `TensorPolicy` if `envs` keeps its inputs as tensors, and otherwise a `CpuPolicy`.

    Args:
        policy: The parameters of all members.
        envs: The vector env whose inputs the result reads.
        members: The member that acts in each sub-env, `[envs.row_count]`.
    """
    if envs.has_tensors:
        from hybrid_search.rollouts.tensor_inference import TensorPolicy  # It imports torch.

        return TensorPolicy(policy, envs.inputs, members)
    return CpuPolicy(policy, envs.inputs)


class _RolloutRecorder:
    """Fills a rollout from sub-envs that advance at different rates.

    Attributes:
        transition_counts: The transitions that each sub-env has made, `[envs.row_count]`.
        incomplete_envs: The recorded envs that have fewer than `horizon` transitions.
    """

    def __init__(self, envs: VectorBatch, rollout: Rollout) -> None:
        self._rollout = rollout
        self._env_count, self._horizon = rollout.rewards.shape
        self.transition_counts = np.zeros(envs.row_count, np.intp)
        self.incomplete_envs = np.arange(self._env_count)
        self._final_inputs: list[list[PolicyInput]] = [[] for _ in range(self._env_count)]

        # These stay on the env's device, which may be a GPU, until the rollout is complete.
        self._inputs = rollout.inputs.map_arrays(envs.to_device)
        self._dist_params = envs.to_device(rollout.dist_params)
        self._actions = envs.to_device(rollout.actions)
        self._recorded_fields = [
            (buffer, current_values)
            for buffer, current_values in zip(self._inputs, envs.inputs, strict=True)
            if current_values.shape[1]
        ]

    def record_inputs(self) -> None:
        """Record the current inputs, and remove the envs that this completes."""
        env_indices = self.incomplete_envs
        steps = self.transition_counts[env_indices]
        for buffer, current_values in self._recorded_fields:
            buffer[env_indices, steps] = current_values[env_indices]
        self.incomplete_envs = env_indices[steps < self._horizon]

    def record_step(self, batch_step: BatchStep, dist_params: Any, actions: Any) -> None:
        """Record a step of the vector env, given the policy's `[row_count, 1, ...]` outputs."""
        rollout = self._rollout
        env_indices = self.incomplete_envs[batch_step.is_transition[self.incomplete_envs]]
        steps = self.transition_counts[env_indices]
        self._dist_params[env_indices, steps] = dist_params[env_indices, 0]
        self._actions[env_indices, steps] = actions[env_indices, 0]
        rollout.rewards[env_indices, steps] = batch_step.rewards[env_indices]
        rollout.done_flags[env_indices, steps] = np.where(
            batch_step.terminated[env_indices], TERMINATED, RUNNING
        )
        for env_index, final_input in batch_step.final_inputs.items():
            step = self.transition_counts[env_index]
            if env_index < self._env_count and step < self._horizon:
                check_finite_observations(final_input)
                rollout.done_flags[env_index, step] = TRUNCATED
                self._final_inputs[env_index].append(final_input)
        for env_index, episode_info in batch_step.episode_infos.items():
            if env_index < self._env_count:
                rollout.episode_infos.append(episode_info)
        self.transition_counts += batch_step.is_transition

    def build_rollout(self, episode_returns: list[float]) -> Rollout:
        """Copy the device buffers to NumPy, and return the validated rollout."""
        transition_count = int(self.transition_counts[: self._env_count].sum())
        rollout = self._rollout._replace(
            inputs=self._inputs.map_arrays(to_numpy),
            dist_params=to_numpy(self._dist_params),
            actions=to_numpy(self._actions),
            discarded_steps=transition_count - self._env_count * self._horizon,
            episode_returns=episode_returns,
        )
        check_finite(rollout.rewards, "a reward")
        check_finite_observations(rollout.inputs.map_arrays(lambda array: array[:, -1]))
        return rollout.with_final_observations(self._final_inputs)


class VectorEnvSampler:
    """A `RolloutSampler` on one vector env.

    Its state is the seeds of the last reset and all actions since then. To bound that log, the
    sampler reseeds the env between two rollouts once the log spans `MIN_STEPS_BETWEEN_RESEEDS`
    steps and `MIN_EPISODES_BETWEEN_RESEEDS` times the longest episode. If there are env updates,
    the state also has the number of them that preceded the reset and each step.

    Attributes:
        envs: The vector env, which the caller closes. If its size is fixed, it may have more
            sub-envs than the sampler records.
    """

    def __init__(
        self, descriptor: EnvDescriptor, envs: VectorBatch, members: np.ndarray, seeds: np.ndarray
    ) -> None:
        """Reset the vector env.

        Args:
            descriptor: The env.
            envs: The vector env, with at least one sub-env for each entry of `members`.
            members: The member that acts in each env, `[envs]`.
            seeds: The first seed of each env, `[envs]`.
        """
        self._descriptor = descriptor
        self._env_count = len(members)
        self.envs = envs
        self._members = np.resize(members, self.envs.row_count)
        is_float64 = getattr(descriptor.action_space, "dtype", None) in (None, np.float64)
        self._action_dtype = np.dtype(np.float64 if is_float64 else np.float32)
        self._input_template = PolicyInput.create_empty(
            self._env_count,
            descriptor.observation_layout,
            descriptor.action_layout.mask_size,
            hidden_size=envs.inputs.hidden_state.shape[1],
        )
        self.has_restored_episodes = True
        self._reset_envs(seeds)

    def _reset_envs(self, seeds: np.ndarray) -> None:
        self._seeds = seeds.copy()
        self._action_log: list[np.ndarray] = []
        self._update_count_log: list[int] = []
        self._reset_update_count = self.envs.update_count
        self._max_episode_length = 0
        self._episode_lengths = np.zeros(self.envs.row_count, int)
        self._running_returns = np.zeros(self.envs.row_count)
        self.envs.reset(seeds)

    def _step_envs(self, env_actions: np.ndarray, episode_returns: list[float]) -> BatchStep:
        """Log and apply the actions, and append the returns of the episodes that end."""
        actions = cast_array(env_actions, self._action_dtype)
        if not self._descriptor.nondeterminism_reason:
            self._action_log.append(actions)
            self._update_count_log.append(self.envs.update_count)
        batch_step = self.envs.step(actions)
        self._episode_lengths += 1
        self._running_returns += batch_step.rewards
        done = batch_step.done
        if done.any():
            longest_finished = self._episode_lengths[done].max()
            self._max_episode_length = max(self._max_episode_length, longest_finished)
            recorded_returns = self._running_returns[: self._env_count]
            episode_returns += recorded_returns[done[: self._env_count]].tolist()
            self._episode_lengths[done] = 0
            self._running_returns[done] = 0
        return batch_step

    def _should_reseed(self) -> bool:
        max_episode_length = max(self._max_episode_length, self._episode_lengths.max())
        reseed_interval = max(
            MIN_STEPS_BETWEEN_RESEEDS, MIN_EPISODES_BETWEEN_RESEEDS * max_episode_length
        )
        return len(self._action_log) >= reseed_interval

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step the env until every sub-env has `horizon` transitions.

        A sub-env that spends steps on autoresets falls behind. The others continue until it has
        caught up, and their additional transitions are discarded. See
        `RolloutSampler.collect_rollout` for the arguments.
        """
        envs = self.envs
        row_count = envs.row_count
        envs.advance_updates(len(envs.env_updates))
        if self._should_reseed():
            self._reset_envs(self._seeds + row_count)
        elif envs.update_count and not (self._max_episode_length or self._episode_lengths.any()):
            self._reset_envs(self._seeds)  # The updates must also apply to the first reset.
        env_count, horizon, head_size = noise.shape
        action_layout = self._descriptor.action_layout
        recorder = _RolloutRecorder(
            envs, Rollout.allocate(action_layout, self._input_template, horizon)
        )
        dist_params = envs.to_device(np.zeros((row_count, 1, head_size), np.float32))
        actions = envs.to_device(np.zeros((row_count, 1, action_layout.size), np.float32))
        env_actions = envs.to_device(np.zeros((row_count, action_layout.size)))
        device_noise = envs.to_device(noise)
        vector_policy = create_vector_policy(policy, envs, self._members)
        # Surplus sub-envs and discarded steps reuse the noise of recorded ones.
        noise_rows = np.arange(row_count) % env_count
        episode_returns: list[float] = []

        recorder.record_inputs()
        while len(recorder.incomplete_envs):
            step_noise = device_noise[noise_rows, recorder.transition_counts % horizon][:, None]
            vector_policy.sample_actions(
                self._members, 0, step_noise, dist_params, actions, env_actions
            )
            batch_step = self._step_envs(env_actions, episode_returns)
            recorder.record_step(batch_step, dist_params, actions)
            recorder.record_inputs()
        return recorder.build_rollout(episode_returns)

    def state_dict(self) -> SamplerState:
        """Return the seeds, the `[steps, row_count, action_size]` log and the current inputs."""
        inputs = self.envs.inputs.map_arrays(to_numpy)
        if self._action_log:
            actions = np.stack([to_numpy(step_actions) for step_actions in self._action_log])
        else:
            shape = (0, self.envs.row_count, self._descriptor.action_layout.size)
            actions = np.zeros(shape, self._action_dtype)
        state = {
            "features": inputs.features.copy(),
            "pixels": inputs.pixels.copy(),
            "hidden_state": inputs.hidden_state.copy(),
            "seeds": self._seeds.copy(),
            "actions": actions,
        }
        if self.envs.update_count:
            update_counts = [self._reset_update_count, *self._update_count_log]
            state["update_counts"] = np.array(update_counts, np.int64)
        return state

    def load_state_dict(self, state: SamplerState) -> None:
        """Replay the stored actions, and set `has_restored_episodes`.

        If the env is nondeterministic or reaches other observations, all sub-envs are reseeded.
        """
        if not self._descriptor.nondeterminism_reason and self._replay_episodes(state):
            self.envs.inputs.hidden_state[:] = self.envs.to_device(state["hidden_state"].copy())
            self.has_restored_episodes = True
        else:
            self._reset_envs(state["seeds"] + self.envs.row_count)
            self.has_restored_episodes = False

    def _replay_episodes(self, state: SamplerState) -> bool:
        """Replay the action log, and return whether it leads to the stored observations."""
        no_updates = np.zeros(1 + len(state["actions"]), np.int64)
        reset_update_count, *update_counts = state.get("update_counts", no_updates).tolist()
        self.envs.advance_updates(reset_update_count)
        self._reset_envs(state["seeds"])
        for step_actions, update_count in zip(state["actions"], update_counts, strict=True):
            self.envs.advance_updates(update_count)
            self._step_envs(self.envs.to_device(step_actions.copy()), episode_returns=[])
        inputs = self.envs.inputs.map_arrays(to_numpy)
        are_features_equal = np.array_equal(inputs.features, state["features"])
        return are_features_equal and np.array_equal(inputs.pixels, state["pixels"])
