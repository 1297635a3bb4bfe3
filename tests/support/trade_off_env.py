"""An env whose `info` metrics are set by its arguments, so that a sweep's result is known."""

import gymnasium as gym
import numpy as np


class TradeOff(gym.Env):
    """Each of two steps costs `power + waste`, and has a discomfort of `3 - power`."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, power=0, waste=0):
        self.info = {"bill": power + waste, "discomfort": 3 - power}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), False, False, dict(self.info)


gym.register("TradeOff-v0", TradeOff, max_episode_steps=2)
