"""Envs that count their own `step` calls in a file, so that all processes add to one count."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv
from vector_envs import StepCounter as NativeVectorEnv


def log_steps(log_path, step_count):
    with Path(log_path).open("ab") as log_file:
        log_file.write(b"." * step_count)


def read_step_count(log_path):
    return Path(log_path).stat().st_size


class CountingEnv(gym.Env):
    """Episodes last 3 to 9 steps. `step` appends one byte to the file `log_path`."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, log_path):
        self.log_path = log_path

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.np_random.integers(3, 10)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        log_steps(self.log_path, 1)
        self.remaining_steps -= 1
        observation = self.np_random.random(1, np.float32)
        return observation, float(action), bool(self.remaining_steps == 0), False, {}


class CountingVectorEnv(NativeVectorEnv):
    """`step` appends one byte for each sub-env to the file `log_path`."""

    def __init__(self, log_path, num_envs=1):
        super().__init__(num_envs)
        self.log_path = log_path

    def step(self, actions):
        log_steps(self.log_path, self.num_envs)
        return super().step(actions)


def create_sync_vector_env(log_path, num_envs=1):
    return SyncVectorEnv([lambda: CountingEnv(log_path)] * num_envs)


gym.register("Counting-v0", CountingEnv, vector_entry_point=create_sync_vector_env)
gym.register("CountingVector-v0", vector_entry_point=CountingVectorEnv)
