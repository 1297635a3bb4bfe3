"""A tank whose level must be held at 1, and function policies for it."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np

EPISODE_LENGTH = 5


class Tank(gym.Env):
    """The action is the inflow. `target_path` is a file with another target level."""

    observation_space = gym.spaces.Box(-10, 10, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, leak=0.1, target_path=None):
        self.leak = leak
        self.target = float(Path(target_path).read_text()) if target_path else 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(0, 2)
        return np.float32([self.level]), {}

    def step(self, action):
        self.level += float(action[0]) - self.leak
        reward = -abs(self.level - self.target)
        return np.float32([self.level]), reward, False, False, {"inflow": float(action[0])}


class NegatedObservation(gym.ObservationWrapper):
    def observation(self, observation):
        return -observation


def fill_to_target(observation):
    return 1.1 - observation


def keep_closed(_observation):
    return 0.0


def sample_inflow(_observation):
    return np.random.random()


def fail_above_limit(observation):
    if observation[0] > 3:
        raise ValueError("the level is above 3")
    return 0.0


def exit_above_limit(observation):
    if observation[0] > 3:
        os._exit(1)
    return 0.0


class RampController:
    """Raises the inflow at every step of an episode."""

    def reset(self):
        self.inflow = 0.0

    def __call__(self, _observation):
        self.inflow += 0.1
        return self.inflow


module_state = {"gain": 1.0}


def fill_with_module_gain(observation):
    return module_state["gain"] * (1 - observation)


gym.register("Tank-v0", Tank, max_episode_steps=EPISODE_LENGTH)
