"""Envs for the tests of saved policies and of warm starts."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LEVEL_COUNT = 4
MAX_READING = 100


class Gauge(gym.Env):
    """Shows a reading in [0, `reading_limit`], and rewards naming its quarter of [0, 100].

    A second feature is noise of constant range. With `has_image`, the two also fill the channels of
    an image.
    """

    action_space = spaces.Discrete(LEVEL_COUNT)

    def __init__(self, reading_limit=MAX_READING, has_image=False):
        self.reading_limit = reading_limit
        self.has_image = has_image
        self.observation_space = spaces.Box(0, MAX_READING, (2,))
        if has_image:
            self.observation_space = spaces.Dict(
                features=self.observation_space, image=spaces.Box(0, MAX_READING, (5, 5, 2))
            )

    def sample_observation(self):
        self.reading = self.np_random.uniform(0, self.reading_limit)
        features = np.float32([self.np_random.uniform(), self.reading])
        if not self.has_image:
            return features
        return {"features": features, "image": np.tile(features, (5, 5, 1))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        reward = float(action == int(self.reading * LEVEL_COUNT / MAX_READING))
        return self.sample_observation(), reward, False, False, {}


class RotateAction(gym.ActionWrapper):
    """Adds `shift` to the action, so that a policy for this wrapper fails on the bare env."""

    def __init__(self, env, shift, label=None):
        super().__init__(env)
        self.shift = shift
        self.label = label

    def action(self, action):
        return (action + self.shift) % LEVEL_COUNT


gym.register("Gauge-v0", Gauge, max_episode_steps=10)
