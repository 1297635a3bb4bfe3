"""Classification envs whose observations are easy to damage by preprocessing."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EPISODE_LENGTH = 10


class ClassificationEnv(gym.Env):
    """Each step draws a label, and the reward is 1 if the next action equals it."""

    action_space = spaces.Discrete(3)

    def create_observation(self, label):
        raise NotImplementedError

    def _draw_observation(self):
        self._label = int(self.np_random.integers(self.action_space.n))
        return self.create_observation(self._label)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw_observation(), {}

    def step(self, action):
        reward = float(action == self._label)
        return self._draw_observation(), reward, False, False, {}


class Shapes(ClassificationEnv):
    """A 5×5 cross or ring, at a random position in a grayscale image of uniform noise."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=36, noise=100):
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)
        self._side = side
        self._noise = noise
        self._masks = np.zeros((2, 5, 5), bool)
        self._masks[0, 2, :] = self._masks[0, :, 2] = True
        self._masks[1, ::4, :] = self._masks[1, :, ::4] = True

    def create_observation(self, label):
        image = self.np_random.integers(self._noise, size=(self._side, self._side, 1), dtype="u1")
        row, column = self.np_random.integers(self._side - 4, size=2)
        image[row : row + 5, column : column + 5][self._masks[label]] = 255
        return image


class MixedUnits(ClassificationEnv):
    """The label is the level of a faint channel, beside a channel of noise in much larger units."""

    def __init__(self, dtype="float32", *, is_bounded=True):
        self._level, self._noise = (1, 255) if dtype == "uint8" else (1e-3, 3e4)
        high = np.broadcast_to([2 * self._level, self._noise], (6, 6, 2)).astype(dtype)
        if not is_bounded:
            high[:] = 255 if dtype == "uint8" else np.inf
        self.observation_space = spaces.Box(np.zeros_like(high), high, dtype=high.dtype)

    def create_observation(self, label):
        image = self.np_random.uniform(0, self._noise, (6, 6, 2))
        image[..., 0] = label * self._level
        return image.astype(self.observation_space.dtype)


class Tokens(ClassificationEnv):
    """The label is the last token modulo 3. Token ids start at 1."""

    def __init__(self, shape=(4,)):
        self.observation_space = spaces.Box(1, 9, tuple(shape), np.int64)

    def create_observation(self, label):
        tokens = self.np_random.integers(1, 10, self.observation_space.shape)
        tokens.flat[-1] = 3 * self.np_random.integers(3) + (label or 3)
        return tokens


class Pressures(ClassificationEnv):
    """The label is a small deviation of the first feature from a large constant."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def create_observation(self, label):
        return np.float32([5000 + 20 * label, self.np_random.normal(0, 1000)])


class Inbox(ClassificationEnv):
    """The label is in a fixed-size key, beside one whose length varies."""

    observation_space = spaces.Dict(
        priority=spaces.Discrete(3),
        unread=spaces.Sequence(spaces.Discrete(5)),
        load=spaces.Box(0, 1, (1,)),
    )

    def create_observation(self, label):
        return {"priority": label, "unread": (1,) * label, "load": np.zeros(1, np.float32)}


class RareOffer(gym.Env):
    """One step in 256 shows an offer of 4, 8 or 12. Naming its rank gives the only reward."""

    observation_space = spaces.Box(0, 12, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._rank = int(self.np_random.integers(3))
        self._step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._step_count += 1
        is_terminated = self._step_count == 256
        offer = 4 * (self._rank + 1) * (self._step_count == 255)
        reward = float(is_terminated and action == self._rank)
        return np.float32([offer]), reward, is_terminated, False, {}


class SampledObservations(gym.Env):
    """One-step episodes with random observations from a given space."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space):
        self.observation_space = copy.deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), True, False, {}


gym.register("RareOffer-v0", RareOffer)
for env_class in (Shapes, MixedUnits, Tokens, Pressures, Inbox):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=EPISODE_LENGTH)
