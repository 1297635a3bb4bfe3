"""Envs with the irregularities of real ones: persistent state, a shared simulator, or a defect."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# Smaller seeds belong to the probe, and larger ones to evaluation.
TRAINING_SEEDS = range(2000, 2**30)


class ConstantReward(gym.Env):
    """Returns a zero observation and a reward of 1 at every step. Subclasses override its hooks."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def get_observation(self):
        return np.zeros(1, np.float32)

    def begin_episode(self):
        pass

    def compute_reward(self, action):
        return 1.0

    def is_terminated(self):
        return False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.begin_episode()
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = self.compute_reward(action)
        return self.get_observation(), reward, self.is_terminated(), False, {}


class DatasetIterator(ConstantReward):
    """Cycles through 50 records, whatever the seed. The reward is the index of the record."""

    def __init__(self, episodes_per_record=1):
        self.episodes_per_record = episodes_per_record
        self.episode_index = -1

    def begin_episode(self):
        self.episode_index += 1

    def compute_reward(self, action):
        return float(self.episode_index // self.episodes_per_record % 50)


class ConstructorSeeded(ConstantReward):
    """Rewards repeating a label, which comes from an RNG that only the constructor seeds."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(4)

    def __init__(self):
        self.label_rng = np.random.default_rng(5)

    def begin_episode(self):
        self.label = int(self.label_rng.integers(4))

    def get_observation(self):
        return self.label

    def compute_reward(self, action):
        return float(action == self.label)


class Curriculum(ConstantReward):
    """The reward is the level. Unless `level` fixes it, it rises every five episodes up to 3."""

    def __init__(self, level=None):
        self.level = level
        self.episode_index = -1

    def begin_episode(self):
        self.episode_index += 1

    def compute_reward(self, action):
        return float(self.level or min(3, 1 + self.episode_index // 5))


class ThreeLives(ConstantReward):
    """Three lives of four steps. A step's reward is 5, 10 or 15 by life, so the return is 120."""

    def compute_reward(self, action):
        life_number = 1 + (self.step_count - 1) // 4
        return 5.0 * life_number

    def is_terminated(self):
        return self.step_count == 12


class EpisodicLife(gym.Wrapper):
    """Ends an episode with each life of `ThreeLives`, as the Atari wrapper of that name does."""

    def __init__(self, env):
        super().__init__(env)
        self.is_game_over = True

    def reset(self, **kwargs):
        if self.is_game_over:
            return self.env.reset(**kwargs)
        return self.unwrapped.get_observation(), {}

    def step(self, action):
        observation, reward, self.is_game_over, truncated, info = self.env.step(action)
        is_life_lost = self.unwrapped.step_count % 4 == 0
        return observation, reward, is_life_lost, truncated, info


class SharedCounter(ConstantReward):
    """All instances in a process share one step counter. An episode ends when it reaches 20."""

    shared_step_count = 0

    def begin_episode(self):
        SharedCounter.shared_step_count = 0

    def is_terminated(self):
        SharedCounter.shared_step_count += 1
        return SharedCounter.shared_step_count >= 20


class UnseededSharedCounter(SharedCounter):
    """Like `SharedCounter`, but its observations are unseeded noise, so no trace is repeatable."""

    def get_observation(self):
        return np.random.default_rng().random(1, np.float32)


class SharedFile(ConstantReward):
    """All instances, in any process, keep their step count in one file. It is their reward."""

    def begin_episode(self):
        Path("simulator_state").write_text("0")

    def compute_reward(self, action):
        path = Path("simulator_state")
        step_count = int(path.read_text()) + 1
        path.write_text(str(step_count))
        return float(step_count)


class StickyActions(ConstantReward):
    """One step in ten repeats the previous action, even if it was in the previous episode."""

    last_action = 0

    def compute_reward(self, action):
        if self.np_random.random() >= 0.1:
            self.last_action = action
        return float(self.last_action)


class Singleton(ConstantReward):
    """Allows one open instance per process or, without `release_on_close`, one instance ever."""

    is_locked = False

    def __init__(self, *, release_on_close=True):
        if Singleton.is_locked:
            raise RuntimeError("already running")
        Singleton.is_locked = True
        self.release_on_close = release_on_close

    def close(self):
        Singleton.is_locked = not self.release_on_close


class GlobalRng(ConstantReward):
    """Seeds NumPy's global RNG, and draws its rewards from it."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def compute_reward(self, action):
        return np.random.normal() + action


class OffsetSensor(ConstantReward):
    """Rewards action 1 if a float64 reading within `offset ± scale` is above `offset`, else 0."""

    def __init__(self, offset=0.0, scale=1.0, reward_scale=1.0, *, nested=False):
        self.offset = offset
        self.scale = scale
        self.reward_scale = reward_scale
        self.is_nested = nested
        reading_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict(reading=reading_space) if nested else reading_space

    def get_observation(self):
        self.deviation = self.np_random.uniform(-1, 1)
        reading = np.array([self.offset + self.scale * self.deviation, 0.1])
        return {"reading": reading} if self.is_nested else reading

    def compute_reward(self, action):
        is_correct = action == (self.deviation > 0)
        return self.reward_scale if is_correct else 0.0


class NoTimeLimit(ConstantReward):
    """Declares no time limit.

    An episode ends after `episode_length` steps, and with `terminate_on_action` at action 1.
    """

    def __init__(self, episode_length=None, *, terminate_on_action=False):
        self.episode_length = episode_length
        self.terminate_on_action = terminate_on_action
        self.last_action = None

    def compute_reward(self, action):
        self.last_action = action
        return 1.0

    def is_terminated(self):
        has_failed = self.terminate_on_action and self.last_action == 1
        return has_failed or self.step_count == self.episode_length


class LifecycleLogger(ConstantReward):
    """Owns a child process, takes `close_delay` seconds to close, and logs to `instances.log`."""

    def __init__(self, close_delay=0.0):
        self.close_delay = close_delay
        self.child = subprocess.Popen(
            ["sleep", "200"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self._log_event("opened")

    def _log_event(self, event):
        with Path("instances.log").open("a") as log_file:
            print(event, self.child.pid, file=log_file)

    def close(self):
        time.sleep(self.close_delay)
        self.child.terminate()
        self.child.wait()
        self._log_event("closed")


class FailureInjector(ConstantReward):
    """After 60 training steps, fails in the way that the file `failure_mode` names.

    The modes are `hang` (which creates the file `hanging`), `exit`, `raise`, `always kill`, and
    `kill` and `usr2`, which delete the file and so happen once. The environment variable
    `REWARD_SCALE` multiplies the reward.

    Args:
        verbose: Whether to print a line at every step.
        password: A secret that appears in the message of the mode `raise`.
        code: If it is given, the reward tells whether it arrived as a string.
    """

    def __init__(self, *, verbose=False, password=None, code=None):
        self.verbose = verbose
        self.password = password
        self.code = code
        self.training_step_count = 0

    def get_observation(self):
        return self.np_random.random(1, np.float32)

    def compute_reward(self, action):
        if self.np_random_seed in TRAINING_SEEDS:
            self.training_step_count += 1
        if self.verbose:
            print("training" if self.training_step_count else "step", flush=True)
            time.sleep(1e-4)
        control_path = Path("failure_mode")
        if self.training_step_count > 60 and control_path.exists():
            self._inject_failure(control_path)
        if self.code is not None:
            return float(isinstance(self.code, str))
        is_correct = action == self.step_count % 2
        return float(os.environ.get("REWARD_SCALE", 1)) if is_correct else 0.0

    def _inject_failure(self, control_path):
        try:
            mode = control_path.read_text()
            if mode in ("kill", "usr2"):
                control_path.unlink()
        except FileNotFoundError:  # Another process has consumed the file.
            return
        if mode == "hang":
            Path("hanging").touch()
            time.sleep(200)
        if mode == "exit":
            sys.exit(0)
        if mode == "raise":
            raise ValueError(f"cannot log in with {self.password}")
        if mode in ("kill", "always kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if mode == "usr2":
            os.kill(os.getpid(), signal.SIGUSR2)


class Malformed(ConstantReward):
    """Deviates from Gymnasium's API or from its own spaces, in the way that `defect` names."""

    def __init__(self, defect):
        self.defect = defect
        if defect in ("fraction", "range", "size", "missing"):
            subspaces = {"count": spaces.Box(0, 9, (2,), np.int64), "day": spaces.Discrete(7)}
            self.observation_space = spaces.Dict(subspaces)
        if defect == "int32":
            self.action_space = spaces.Discrete(3, dtype=np.int32)

    def get_observation(self):
        invalid_observations = {
            "fraction": {"count": np.array([1, 0.5 * self.step_count]), "day": 0},
            "range": {"count": np.array([1, 2]), "day": -self.step_count},
            "size": {"count": np.array([1, 2, 3]), "day": 0},
            "missing": {"day": 0},
        }
        return invalid_observations.get(self.defect, super().get_observation())

    def compute_reward(self, action):
        array_rewards = {"array": np.ones(1), "vector": np.ones(2)}
        return array_rewards.get(self.defect, 1.0)

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        if self.defect == "bare reset":
            return observation
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.defect == "four values":
            return observation, reward, terminated, info
        return observation, reward, terminated, truncated, info


class LegacyReset(ConstantReward):
    """Has the `reset` of Gym before 0.26, which takes no seed."""

    def reset(self):
        return self.get_observation()


TIME_LIMITS = {
    ConstantReward: 20,
    ConstructorSeeded: 1,
    Curriculum: 2,
    DatasetIterator: 1,
    FailureInjector: 10,
    GlobalRng: 5,
    LegacyReset: 4,
    LifecycleLogger: 10,
    Malformed: 4,
    NoTimeLimit: None,
    OffsetSensor: 10,
    SharedCounter: 99,
    SharedFile: 5,
    Singleton: 5,
    StickyActions: 200,
    ThreeLives: 99,
    UnseededSharedCounter: 99,
}
for env_class, time_limit in TIME_LIMITS.items():
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=time_limit)
gym.register(
    "NormalizedReward-v0",
    lambda: gym.wrappers.NormalizeReward(ConstantReward()),
    max_episode_steps=4,
)
gym.register(
    "NormalizedObservation-v0",
    lambda: gym.wrappers.NormalizeObservation(ConstantReward()),
    max_episode_steps=4,
)
