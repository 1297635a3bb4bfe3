"""Instances of an unseeded env get their own processes if, and only if, they share a simulator."""

import ctypes
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import ConstantReward, UnseededSharedCounter
from helpers import get_small_overrides, train_quickly

from hybrid_search.envs.instance import EnvInstance
from hybrid_search.envs.interference import do_instances_interfere
from hybrid_search.errors import ConfigError

GLOBAL_GOAL = {"position": 0.0}
GLOBAL_RNG = np.random.default_rng(0)
EPISODE_LOG = []
# Python code cannot inspect this memory, as with a simulator in a C library.
NATIVE_STATE = (ctypes.c_double * 1)()


class GlobalGoal(ConstantReward):
    """`reset` draws a goal into a module's variable. Only the reward depends on it."""

    def begin_episode(self):
        GLOBAL_GOAL["position"] = GLOBAL_RNG.random()

    def compute_reward(self, action):
        return GLOBAL_GOAL["position"]


class RandomWalk(ConstantReward):
    """Drifts from a start within `start_range`, by the global RNG, and logs its episodes."""

    def __init__(self, start_range=0.0, *, is_shared=False):
        self.start_range = start_range
        self.state = NATIVE_STATE if is_shared else [0.0]

    def begin_episode(self):
        self.state[0] = GLOBAL_RNG.uniform(0, self.start_range)
        EPISODE_LOG.append(self.state[0])

    def get_observation(self):
        self.state[0] += GLOBAL_RNG.normal(0.1, 0.02)
        return np.float32(self.state)


@pytest.mark.parametrize(
    ("factory", "is_shared"),
    [
        (UnseededSharedCounter, True),
        (GlobalGoal, True),
        (partial(RandomWalk, 0, is_shared=True), True),
        (partial(RandomWalk, 5, is_shared=True), True),
        (partial(RandomWalk, 0), False),
        (partial(RandomWalk, 5), False),
        (partial(gym.make, "Pendulum-v1"), False),
    ],
)
def test_interference_is_detected_without_a_trace(factory, is_shared):
    env = factory()
    spaces = (env.observation_space, env.action_space)
    create_instance = partial(EnvInstance, factory, use_masks=False)
    assert do_instances_interfere(create_instance, spaces) == is_shared


@pytest.mark.slow
def test_unseeded_shared_simulator_gives_true_training_return():
    overrides = ["env.id=awkward_envs:UnseededSharedCounter-v0", "stop.max_iterations=2"]
    result = train_quickly("ppo", None, *get_small_overrides("ppo"), *overrides)
    assert result.metrics[-1]["train_return"] == result.summary["final_return"] == 20


@pytest.mark.slow
def test_simulator_that_processes_share_is_rejected():
    with pytest.raises(ConfigError, match="interfere even in separate processes"):
        train_quickly("ppo", None, "env.id=awkward_envs:SharedFile-v0")
