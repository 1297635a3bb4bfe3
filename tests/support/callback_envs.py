"""An env with attributes and methods that callbacks change, and callbacks that change them."""

import gymnasium as gym
import numpy as np

from hybrid_search import Callback

EPISODE_STEPS = 13


class DriftEnv(gym.Env):
    """A point whose start, speed and drift are attributes. `info` reports them."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        self.start = 0.0
        self.speed = 1.0
        self.drifts = []

    def add_drift(self, drift, *, count=1):
        self.drifts.extend([drift] * count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_start = self.start
        self.position = self.start + self.np_random.uniform(-1, 1)
        return np.array([self.position], np.float32), {}

    def step(self, action):
        self.position += self.speed * float(action[0]) + sum(self.drifts)
        info = {"start": self.episode_start, "speed": self.speed, "drift_count": len(self.drifts)}
        return np.array([self.position], np.float32), -abs(self.position), False, False, info


class LeakyDriftEnv(DriftEnv):
    """Keeps state between episodes, but only once `speed` has changed."""

    def step(self, action):
        if self.speed != 1:
            self.start += 0.01
        return super().step(action)


class DriftSchedule(Callback):
    """Changes `DriftEnv` in every way, as a function of its own state."""

    def __init__(self, drift=0.01):
        self.drift = drift
        self.speed = 1.0

    def on_train_start(self, state):
        self.returns = {}
        state.train_envs.set_attr("start", 2.0)
        state.train_envs.set_attr("drifts", [])
        state.train_envs.call_method("add_drift", self.drift)

    def on_iteration_end(self, state, metrics):
        self.speed += 0.25
        self.returns[state.iteration] = (metrics.get("eval_return"), np.float32(self.speed))
        metrics["return_count"] = len(self.returns)
        state.train_envs.set_attr("speed", self.speed)
        state.train_envs.set_attr("start", 2.0 + state.iteration)
        state.train_envs.call_method("add_drift", self.drift, count=1)

    def state_dict(self):
        return {"speed": self.speed, "returns": getattr(self, "returns", {})}

    def load_state_dict(self, state):
        self.speed = state["speed"]
        self.returns = state["returns"]


def create_drift_env():
    return gym.wrappers.TimeLimit(DriftEnv(), EPISODE_STEPS)


def create_sync_env(num_envs=1):
    return gym.vector.SyncVectorEnv([create_drift_env] * num_envs)


def create_async_env(num_envs=1):
    return gym.vector.AsyncVectorEnv([create_drift_env] * num_envs, daemon=False)


gym.register("Drift-v0", DriftEnv, max_episode_steps=EPISODE_STEPS)
gym.register("LeakyDrift-v0", LeakyDriftEnv, max_episode_steps=EPISODE_STEPS)
gym.register("SyncDrift-v0", vector_entry_point=create_sync_env)
gym.register("AsyncDrift-v0", vector_entry_point=create_async_env)
