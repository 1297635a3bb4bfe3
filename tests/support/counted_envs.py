"""Envs that count their own steps in a file, so that the steps of other processes are included."""

from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

from hybrid_search.rollouts.episode_seeds import (
    EVALUATION_SEED_RANGE,
    FINAL_SEED_RANGE,
    TRAINING_SEED_RANGE,
)

# Each step appends the byte of its purpose, which the episode's seed shows.
_SEED_RANGES = {b"t": TRAINING_SEED_RANGE, b"e": EVALUATION_SEED_RANGE, b"f": FINAL_SEED_RANGE}
_MIN_TRAINING_SEED = 2000
_COUNT_NAMES = {"t": "env_steps", "e": "eval_steps", "f": "final_steps", "o": "overhead_steps"}


def read_step_counts(log_path):
    """Return the logged steps under the names that `summary.json` has."""
    counts = Counter(Path(log_path).read_text())
    named_counts = {name: counts[code] for code, name in _COUNT_NAMES.items()}
    return named_counts | {"total_env_steps": counts.total()}


class Tracking(gym.Env):
    """The action should follow the observation. An episode's length depends on its seed."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, log_path=None, min_length=8, max_length=8, probe_length=None):
        self.log = Path(log_path).open("ab", buffering=0) if log_path else None  # noqa: SIM115
        self.length_range = (min_length, max_length + 1)
        self.probe_length = probe_length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.purpose = b"o"
        for purpose, (low, high) in _SEED_RANGES.items():
            if seed is not None and max(low, _MIN_TRAINING_SEED) <= seed < high:
                self.purpose = purpose
        self.remaining_steps = int(self.np_random.integers(*self.length_range))
        if self.probe_length and self.purpose == b"o":
            self.remaining_steps = self.probe_length
        return self._sample_target(), {}

    def step(self, action):
        if self.log:
            self.log.write(self.purpose)
        reward = -abs(float(action[0]) - self.target)
        self.remaining_steps -= 1
        return self._sample_target(), reward, self.remaining_steps == 0, False, {}

    def close(self):
        if self.log:
            self.log.close()

    def _sample_target(self):
        self.target = 2 * self.np_random.random() - 1
        return np.array([self.target], np.float32)


def create_vector_env(num_envs, **kwargs):
    """Return a vector env, in whose log only the total is meaningful: it resets without seeds."""
    return SyncVectorEnv([lambda: Tracking(**kwargs)] * num_envs)


gym.register("Tracking-v0", Tracking)
gym.register("VectorTracking-v0", vector_entry_point=create_vector_env)
