"""Pure-Python envs that represent a researcher's own simulator."""

import time

import gymnasium as gym
import numpy as np


class Chain(gym.Env):
    """A chain of masses on springs, whose two ends the action moves. Its steps are CPU-bound."""

    MASS_COUNT = 40
    SUBSTEP_COUNT = 20

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        """Start from random positions, at rest."""
        super().reset(seed=seed)
        self.positions = self.np_random.uniform(-1, 1, self.MASS_COUNT).tolist()
        self.velocities = [0.0] * self.MASS_COUNT
        return self._get_observation(), {}

    def _get_observation(self):
        return np.float32(self.positions[::10] + self.velocities[::10])

    def step(self, action):
        """Integrate the chain. The reward is the negative sum of the squared positions."""
        positions = self.positions
        velocities = self.velocities
        positions[0], positions[-1] = action.tolist()
        for _ in range(self.SUBSTEP_COUNT):
            for i in range(1, self.MASS_COUNT - 1):
                velocities[i] += 0.01 * (positions[i - 1] - 2 * positions[i] + positions[i + 1])
                positions[i] += 0.01 * velocities[i]
        reward = -sum(position * position for position in positions)
        return self._get_observation(), reward, False, False, {}


class SlowSimulator(Chain):
    """Sleeps at every step instead of computing, so two cores can run dozens of instances."""

    STEP_SECONDS = 0.005

    def step(self, action):
        """Sleep. The reward is the negative squared norm of the action."""
        time.sleep(self.STEP_SECONDS)
        return self._get_observation(), -float(action @ action), False, False, {}


gym.register("Chain-v0", Chain, max_episode_steps=200)
gym.register("SlowSimulator-v0", SlowSimulator, max_episode_steps=200)
