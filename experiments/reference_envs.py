"""Small envs and a user-defined network that the reference runs train on."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn


class MixedSpacesEnv(gym.Env):
    """An env with image and vector observations, and discrete and continuous actions."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (12, 12, 3), np.uint8),
            position=spaces.Box(-1, 1, (2,)),
        )
        self.action_space = spaces.Dict(
            force=spaces.Box(-1, 1, (2,)),
            gear=spaces.Discrete(3),
            switches=spaces.MultiBinary(2),
        )

    def _sample_observation(self):
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        image = self.np_random.integers(0, 256, (12, 12, 3), dtype=np.uint8)
        return {"image": image, "position": self.position}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        distance = float(np.abs(action["force"] - self.position).sum())
        reward = 0.1 * float(action["gear"] + action["switches"][0]) - distance
        terminated = bool(self.np_random.random() < 0.05)
        return self._sample_observation(), reward, terminated, False, {"distance": distance}


class LayerNormEncoder(nn.Module):
    """A user-defined encoder for `network=module`."""

    def __init__(self, observation_space):
        super().__init__()
        self.linear = nn.Linear(observation_space.shape[0], 8)
        self.norm = nn.LayerNorm(8)

    def forward(self, observation):
        return self.norm(self.linear(observation)).tanh()


gym.register("MixedSpaces-v0", MixedSpacesEnv, max_episode_steps=9)
