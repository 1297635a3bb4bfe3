"""Teacher functions, and an env whose return measures how well a policy imitates one."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Imitation(gym.Env):
    """Eight steps, each with a reward of 1 if the action is close to that of `choose_action`.

    The observations are far from standardized. `kind` is a key of `ACTION_SPACES`.
    """

    observation_space = spaces.Box(0, 200, (2,))

    def __init__(self, kind="box"):
        self.kind = kind
        self.action_space = ACTION_SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        expected = spaces.flatten(self.action_space, choose_action(self.observation, self.kind))
        error = np.abs(spaces.flatten(self.action_space, action) - 1.0 * expected).max()
        reward = float(error < (50 if self.kind == "unbounded" else 0.5))
        self.step_count += 1
        return self._sample_observation(), reward, False, self.step_count == 8, {}

    def _sample_observation(self):
        self.observation = self.np_random.uniform(99, 101, 2).astype(np.float32)
        return self.observation


ACTION_SPACES = {
    "box": spaces.Box(10, 20, (2,)),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(2),
    "dict": spaces.Dict(force=spaces.Box(10, 20, (2,)), gear=spaces.Discrete(3, start=-1)),
}


def choose_action(observation, kind="box"):
    centered = observation - 100
    gear = round(float(1.5 * centered[1]))
    gear = min(max(gear, -1), 1)
    force = 15 + 4 * centered
    return {
        "box": force,
        "unbounded": 1000 + 500 * centered,
        "discrete": gear,
        "multi_discrete": np.array([int(centered[0] > 0), gear + 1]),
        "multi_binary": np.int8(centered > 0),
        "dict": {"force": force, "gear": gear},
    }[kind]


class CueMemory:
    """The optimal policy of `CueRecall`. It answers wrongly unless it is reset for each episode."""

    def reset(self):
        self.cue = None

    def __call__(self, observation):
        self.cue = self.cue or observation[0]
        return int(self.cue > 0)


def predict(model, observation):
    return model(model.weight.new_tensor(observation)).detach()


def locate_pixel(image):
    return int(image[len(image) // 2 :].any())


def choose_highest_legal_action(observation, mask):
    return np.flatnonzero(mask)[-1]


gym.register("Imitation-v0", Imitation)
