"""A custom environment: hybrid-search train env=corridor:Corridor-v0"""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Walk to the door at the right-hand end. Every step costs 1."""

    def __init__(self, length=10):
        self.length = length
        self.observation_space = gym.spaces.Box(0, length, shape=(1,), dtype=np.float32)
        self.action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # Seeds self.np_random, which makes runs deterministic.
        self.position = self.np_random.integers(3)
        return np.array([self.position], np.float32), {}

    def step(self, action):
        self.position = max(0, self.position + action)
        terminated = self.position == self.length
        return np.array([self.position], np.float32), -1.0, terminated, False, {}


gym.register("Corridor-v0", entry_point=Corridor, max_episode_steps=50)
