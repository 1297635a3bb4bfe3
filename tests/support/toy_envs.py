"""Small envs that each isolate one behaviour."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

FIRST_TRAINING_SEED = 2000
"""Smaller seeds belong to the probe that runs before training."""

ACTION_SPACES = {
    "discrete": spaces.Discrete(5, start=-2),
    "binary_with_start": spaces.Discrete(2, start=7),
    "asymmetric": spaces.Box(np.float32([[-3, 0.1], [2, 5]]), np.float32([[-1, 0.3], [9, 5.5]])),
    "unbounded": spaces.Box(
        np.array([-np.inf, 5, -np.inf]), np.array([np.inf, np.inf, -2]), dtype=float
    ),
    "scalar": spaces.Box(0, 1, ()),
    "integer": spaces.Box(-3, 4, (2,), np.int32),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, -1], [0, 9]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "mixed": spaces.Tuple([spaces.Box(1, 2, (2,)), spaces.Dict(k=spaces.Discrete(2, start=4))]),
    "unsupported": spaces.Tuple([spaces.Text(2)]),
}
OBSERVATION_SPACES = {
    "vector": spaces.Box(-np.inf, np.inf, (3,)),
    "image": spaces.Box(0, 255, (2, 3), np.uint8),
    "discrete": spaces.Discrete(4, start=3),
    "dict": spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.MultiDiscrete([2, 3]))]),
    "tuple": spaces.Tuple([spaces.Box(0, 1, ()), spaces.Dict(k=spaces.Discrete(2))]),
    "one_of": spaces.OneOf([spaces.Box(0, 1, (2,)), spaces.Discrete(3)]),
    "text": spaces.Text(4),
    "unsupported": spaces.Sequence(spaces.Discrete(2)),
}


class ConfigurableSpaces(gym.Env):
    """Returns random observations, rewards the sum of the action, and rejects invalid actions.

    The arguments are keys of `ACTION_SPACES` and `OBSERVATION_SPACES`.
    """

    def __init__(self, action="discrete", observation="vector"):
        self.action_space = ACTION_SPACES[action]
        self.observation_space = OBSERVATION_SPACES[observation]

    def _sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        rewarded_action = action[0] if isinstance(action, tuple) else action
        return self._sample_observation(), float(np.sum(rewarded_action)), False, False, {}


class Probe(gym.Env):
    """A probe env of `length` steps. It reuses its observation buffer.

    The observation is the step count (0 with `hide_time`) and a random cue of -1 or 1. The
    argument `reward` selects the reward:

    - `terminal`: 1 at the last step, and 0 before it.
    - `constant`: 1 at every step.
    - `cue`: the cue.
    - `match`: 1 if the action is the sign of the cue, and -1 otherwise.
    """

    observation_space = spaces.Box(-1, 9, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=1, reward="terminal", *, hide_time=False):
        self.length = length
        self.reward_type = reward
        self.hide_time = hide_time
        self.observation = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.observation[:] = [0, self.np_random.choice([-1, 1])]
        return self.observation, {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.length
        cue = self.observation[1]
        rewards = {
            "terminal": terminated,
            "constant": 1,
            "cue": cue,
            "match": (2 * action - 1) * cue,
        }
        self.observation[0] = 0 if self.hide_time else self.step_count
        return self.observation, float(rewards[self.reward_type]), terminated, False, {}


INVALID_OBSERVATIONS = {"nan_observation": np.nan, "inf_observation": np.inf}
INVALID_REWARDS = {"nan_reward": np.nan, "inf_reward": -np.inf, "huge_reward": 1e30}


class Sticky(gym.Env):
    """A point mass with unobserved momentum, which is rewarded for staying near the origin.

    Stored fixtures name this env, so its id and its dynamics must not change.

    Args:
        failure: `unseeded`, `raise`, or a key of `INVALID_OBSERVATIONS` or `INVALID_REWARDS`. The
            environment variable `TOY_FAILURE` overrides it, except in the probe.
        after_steps: The number of steps of each episode before `failure` and `delay` apply.
        delay: The seconds that a step sleeps.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, failure=None, after_steps=0, delay=0.0):
        self.failure = failure
        self.after_steps = after_steps
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        if self.failure == "unseeded":
            self.position = np.random.default_rng().normal(size=2)
        self.step_count = 0
        self.momentum = np.zeros(2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.step_count += 1
        self.momentum = 0.9 * self.momentum + 0.1 * action
        self.position += self.momentum + 0.01 * self.np_random.normal(size=2)
        observation = self.position.astype(np.float32)
        reward = -np.abs(self.position).sum()

        is_triggered = self.step_count > self.after_steps
        failure = self.failure if is_triggered else None
        if self.np_random_seed >= FIRST_TRAINING_SEED:
            failure = os.environ.get("TOY_FAILURE", failure)
        if self.delay and is_triggered:
            time.sleep(self.delay)
        if failure == "raise":
            raise ZeroDivisionError("the user's own bug")
        observation[0] = INVALID_OBSERVATIONS.get(failure, observation[0])
        reward = INVALID_REWARDS.get(failure, reward)
        terminated = self.np_random.random() < 0.03
        return observation, reward, terminated, False, {}


class ScaledReward(gym.RewardWrapper):
    """Multiplies every reward by `factor`."""

    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


gym.register("ConfigurableSpaces-v0", ConfigurableSpaces, max_episode_steps=6)
gym.register("Probe-v0", Probe, max_episode_steps=50)
gym.register("Sticky-v0", Sticky, max_episode_steps=27)
