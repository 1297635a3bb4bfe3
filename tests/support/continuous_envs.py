"""Envs with bounded continuous actions, which off-policy learners need."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from rich_envs import CompositeSpaces
from toy_envs import Probe


class ContinuousProbe(Probe):
    """`toy_envs.Probe` with an action from 0 to 1, whose `match` reward peaks at 0.5 + cue / 4."""

    action_space = spaces.Box(0, 1, (1,))

    def step(self, action):
        cue = self.observation[1]
        observation, reward, terminated, truncated, info = super().step(action[0])
        if self.reward_type == "match":
            reward = -float(abs(action[0] - 0.5 - cue / 4))
        return observation, reward, terminated, truncated, info


class ContinuousComposite(CompositeSpaces):
    """The images and vectors of `rich_envs.CompositeSpaces`, with its force as the only action."""

    action_space = spaces.Box(2, 4, (2,))

    def _sample_observation_and_info(self):
        observation, _ = super()._sample_observation_and_info()
        return observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        state_matrix, _ = self.observation["state"]
        reward = float(action @ state_matrix[0])
        observation, info = self._sample_observation_and_info()
        return observation, reward, self.np_random.random() < 0.1, False, info


def create_tensor_env(num_envs):
    """Return `toy_envs.Sticky` as a vector env that takes and returns torch tensors."""
    from vector_envs import TorchWrapper

    return TorchWrapper(gym.make_vec("toy_envs:Sticky-v0", num_envs, "sync"), "cpu")


def create_wide_env(feature_count):
    """Return the probe with its observation repeated to `feature_count` features."""
    space = spaces.Box(-1, 9, (feature_count,))
    return gym.wrappers.TransformObservation(
        ContinuousProbe(), lambda observation: np.resize(observation, feature_count), space
    )


gym.register("ContinuousProbe-v0", ContinuousProbe, max_episode_steps=50)
gym.register("ContinuousComposite-v0", ContinuousComposite, max_episode_steps=7)
gym.register("TensorSticky-v0", vector_entry_point=create_tensor_env)
gym.register("WideProbe-v0", create_wide_env)
