"""The rollout sampler for envs that Python steps: Gymnasium instances and EnvPool."""

import itertools

import numpy as np

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.batch import EnvBatch
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.sharding import split_action_logs, split_by_env
from hybrid_search.rollouts.types import TERMINATED, TRUNCATED, Rollout, SamplerState
from hybrid_search.rollouts.validation import check_finite, check_finite_observations


def add_hidden_state(inputs: PolicyInput, hidden_size: int) -> PolicyInput:
    """Return a record that shares the arrays of `inputs` and has a new, zero hidden state."""
    hidden_state = np.zeros((len(inputs.features), hidden_size), np.float32)
    return inputs._replace(hidden_state=hidden_state)


def _get_mask_offsets(descriptor: EnvDescriptor) -> np.ndarray:
    """Return the offset from each categorical env action to its column in the action mask.

    The result is empty if the env has no masks.
    """
    layout = descriptor.action_layout
    category_sizes = np.array(layout.category_sizes if layout.is_masked else (), int)
    first_columns = category_sizes.cumsum() - category_sizes
    first_actions = ActionTransform.from_space(descriptor.action_space).offset
    return first_columns - first_actions[: len(category_sizes)]


class PythonEnvSampler:
    """A `RolloutSampler` on envs that can be stepped and reset individually.

    An env instance cannot be saved. The sampler's state is therefore each env's seed and its
    actions since the last reset, which `load_state_dict` replays. If there are env updates, it also
    has the number of them that preceded the reset and each action.
    """

    def __init__(
        self, envs: EnvBatch, members: np.ndarray, seeds: np.ndarray, hidden_size: int
    ) -> None:
        """Reset the envs.

        Args:
            envs: The env instances, which the caller closes.
            members: The member that acts in each env, `[envs]`.
            seeds: The seed of each env's first episode, `[envs]`. Later seeds count up from it.
            hidden_size: The size of the policy's hidden state, or 0.
        """
        self._envs = envs
        self._members = members
        self._first_seeds = seeds
        self._seeds = seeds.copy()
        self._env_indices = list(range(len(members)))
        self._inputs = add_hidden_state(envs.inputs, hidden_size)
        # For each env, the env actions of its current episode, in one chunk for each rollout.
        self._action_logs: list[list[np.ndarray]] = [[] for _ in self._env_indices]
        # The number of env updates that preceded each of those actions, and the episode's reset.
        self._update_count_logs: list[list[int]] = [[] for _ in self._env_indices]
        self._reset_update_counts = np.zeros(len(members), np.int64)
        self.has_restored_episodes = True
        envs.reset(self._env_indices, self._seeds)

    def _apply_pending_updates(self) -> None:
        """Bring all envs up to date, and repeat the first reset of those that have no step yet."""
        envs = self._envs
        update_count = len(envs.env_updates)
        unused_envs = []
        for env_index in self._env_indices:
            envs.advance_updates(env_index, update_count)
            is_first_episode = self._seeds[env_index] == self._first_seeds[env_index]
            if is_first_episode and not self._update_count_logs[env_index]:
                unused_envs.append(env_index)
        envs.reset(unused_envs, self._seeds)
        self._reset_update_counts[unused_envs] = update_count

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step every env `horizon` times. See `RolloutSampler.collect_rollout`."""
        env_count, horizon, _ = noise.shape
        envs = self._envs
        if envs.env_updates:
            self._apply_pending_updates()
        inputs = self._inputs
        cpu_policy = CpuPolicy(policy, inputs)
        action_layout = envs.descriptor.action_layout
        rollout = Rollout.allocate(action_layout, inputs, horizon)
        env_actions = np.zeros((horizon, env_count, action_layout.size))
        final_inputs: list[list[PolicyInput]] = [[] for _ in range(env_count)]
        episode_start_steps = [0] * env_count
        recorded_fields = [
            (buffer, current_values)
            for buffer, current_values in zip(rollout.inputs, inputs, strict=True)
            if current_values.size
        ]

        for step, step_actions in enumerate(env_actions):
            for buffer, current_values in recorded_fields:
                buffer[:, step] = current_values
            cpu_policy.sample_actions(
                self._members, step, noise, rollout.dist_params, rollout.actions, step_actions
            )
            episode_ends = envs.step(self._env_indices, step_actions)
            rollout.rewards[:, step] = envs.rewards
            for episode_end in episode_ends:
                env_index = episode_end.env_index
                final_input = PolicyInput._make(array[env_index].copy() for array in inputs)
                check_finite_observations(final_input)
                rollout.episode_infos.append(episode_end.episode_info)
                if episode_end.terminated:
                    rollout.done_flags[env_index, step] = TERMINATED
                else:
                    rollout.done_flags[env_index, step] = TRUNCATED
                    final_inputs[env_index].append(final_input)
                episode_start_steps[env_index] = step + 1
            if episode_ends:
                self._start_next_episodes([episode_end.env_index for episode_end in episode_ends])

        check_finite(rollout.rewards, "a reward")
        check_finite_observations(inputs)
        for buffer, current_values in recorded_fields:
            buffer[:, horizon] = current_values
        for env_index, start_step in enumerate(episode_start_steps):
            self._action_logs[env_index].append(env_actions[start_step:, env_index].copy())
            self._update_count_logs[env_index] += [len(envs.env_updates)] * (horizon - start_step)
        return rollout.with_final_observations(final_inputs)

    def _start_next_episodes(self, env_indices: list[int]) -> None:
        for env_index in env_indices:
            self._seeds[env_index] += 1
            self._action_logs[env_index] = []
            self._update_count_logs[env_index] = []
            self._reset_update_counts[env_index] = self._envs.update_counts[env_index]
            self._inputs.hidden_state[env_index] = 0
        self._envs.reset(env_indices, self._seeds)

    def state_dict(self) -> SamplerState:
        """Return each env's seed, action log and hidden state, and its current observation."""
        episode_lengths = [sum(map(len, chunks)) for chunks in self._action_logs]
        no_actions = np.zeros((0, self._envs.descriptor.action_layout.size))
        state = {
            "seeds": self._seeds.copy(),
            "features": self._inputs.features.copy(),
            "pixels": self._inputs.pixels.copy(),
            "hidden_state": self._inputs.hidden_state.copy(),
            "episode_lengths": np.array(episode_lengths, np.int64),
            "actions": np.concatenate([no_actions, *itertools.chain(*self._action_logs)]),
        }
        if self._envs.env_updates:
            update_counts = itertools.chain(*self._update_count_logs)
            state["action_update_counts"] = np.fromiter(update_counts, np.int64)
            state["reset_update_counts"] = self._reset_update_counts.copy()
        return state

    def load_state_dict(self, state: SamplerState) -> None:
        """Replay the stored episodes, and set `has_restored_episodes`.

        An env that ends early or does not reach its stored observation starts a new episode.
        """
        action_logs = split_action_logs(state)
        self._seeds = state["seeds"].copy()
        self._action_logs = [[actions] for actions in action_logs]
        self._load_update_counts(state)
        self._envs.reset(self._env_indices, self._seeds)
        interrupted_envs = self._replay_actions(action_logs)

        self._inputs.hidden_state[:] = state["hidden_state"]
        is_mismatched = (self._inputs.features != state["features"]).any(axis=1)
        is_mismatched |= (self._inputs.pixels != state["pixels"]).any(axis=1)
        diverged_envs = sorted(interrupted_envs.union(np.flatnonzero(is_mismatched).tolist()))
        for env_index in diverged_envs:
            self._envs.advance_updates(env_index, len(self._envs.env_updates))
        if diverged_envs:
            self._start_next_episodes(diverged_envs)
        self.has_restored_episodes = not diverged_envs

    def _load_update_counts(self, state: SamplerState) -> None:
        """Restore the update counts, and apply the updates that preceded each episode's reset."""
        update_counts = state.get("action_update_counts", np.zeros(len(state["actions"]), np.int64))
        self._update_count_logs = [
            counts.tolist() for counts in split_by_env(update_counts, state["episode_lengths"])
        ]
        self._reset_update_counts[:] = state.get("reset_update_counts", 0)
        for env_index, update_count in enumerate(self._reset_update_counts.tolist()):
            self._envs.advance_updates(env_index, update_count)

    def _replay_actions(self, action_logs: list[np.ndarray]) -> set[int]:
        """Step each env through its log, and return the envs that ended or masked an action."""
        descriptor = self._envs.descriptor
        mask_offsets = _get_mask_offsets(descriptor)

        def is_action_allowed(env_index: int, action: np.ndarray) -> bool:
            mask_columns = (mask_offsets + action[: len(mask_offsets)]).astype(int)
            return self._inputs.masks[env_index, mask_columns].all()

        interrupted_envs: set[int] = set()
        step_actions = np.zeros((len(action_logs), descriptor.action_layout.size))
        for step in range(max(map(len, action_logs))):
            active_envs = []
            for env_index, actions in enumerate(action_logs):
                if step >= len(actions) or env_index in interrupted_envs:
                    continue
                step_actions[env_index] = actions[step]
                self._envs.advance_updates(env_index, self._update_count_logs[env_index][step])
                # A nondeterministic env may mask an action that it allowed originally.
                if is_action_allowed(env_index, step_actions[env_index]):
                    active_envs.append(env_index)
                else:
                    interrupted_envs.add(env_index)
            episode_ends = self._envs.step(active_envs, step_actions)
            interrupted_envs.update(episode_end.env_index for episode_end in episode_ends)
        return interrupted_envs
