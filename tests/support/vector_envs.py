"""Vector envs whose observations and rewards identify the sub-env and the step they came from."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from hybrid_search.envs.pytree import tree_map

AUTORESET_REWARD = 1000
"""The reward of a step that only resets a sub-env. It is large so that counting it is noticed."""


class StepCounter(VectorEnv):
    """Sub-env `i` observes `[i, step_count, phase]`, and its reward is the step count.

    The phase starts at a random value, and each step adds `action / 7` to it, modulo 1. An episode
    lasts `2 + i % 3 * 2` steps. Even sub-envs are truncated, and odd ones terminate.

    Args:
        num_envs: The number of sub-envs.
        mode: The value of an `AutoresetMode`.
        library: The array library, `numpy` or `torch`.
        final_obs: Whether a same-step autoreset provides `info["final_obs"]`.
    """

    def __init__(self, num_envs=1, mode="NextStep", library="numpy", *, final_obs=True):
        self.num_envs = num_envs
        self._mode = AutoresetMode(mode)
        self._provides_final_obs = final_obs
        self.metadata = {"autoreset_mode": self._mode}
        self.single_observation_space = gym.spaces.Box(0, 2000, (3,))
        self.single_action_space = gym.spaces.Discrete(3)
        self._env_indices = np.arange(num_envs)
        self._step_counts = np.zeros(num_envs)
        self._phases = np.zeros(num_envs)
        self.needs_autoreset = np.zeros(num_envs, bool)
        self._to_array = np.array
        if library == "torch":
            import torch

            self._to_array = torch.tensor

    def _get_observations(self):
        columns = np.float32([self._env_indices, self._step_counts, self._phases])
        return self._to_array(columns.T)

    def _sample_phases(self, count):
        return self.np_random.random(count)

    def _reset_sub_envs(self, reset_mask):
        self._step_counts[reset_mask] = 0
        self._phases[reset_mask] = self._sample_phases(reset_mask.sum())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._reset_sub_envs((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        self.needs_autoreset[:] = False
        return self._get_observations(), {}

    def step(self, actions):
        assert type(actions) is type(self._to_array(0))
        assert actions.shape == (self.num_envs,)
        assert self._mode is AutoresetMode.NEXT_STEP or not self.needs_autoreset.any()
        self._step_counts += 1
        self._phases = (self._phases + np.array(actions.tolist()) / 7) % 1
        rewards = np.where(self.needs_autoreset, AUTORESET_REWARD, self._step_counts)
        self._reset_sub_envs(self.needs_autoreset)

        done = self._step_counts == 2 + self._env_indices % 3 * 2
        self.needs_autoreset = done
        info = {"step_count": self._to_array(self._step_counts)}
        if self._mode is AutoresetMode.SAME_STEP:
            info["final_info"] = dict(info)
            if self._provides_final_obs:
                info["final_obs"] = self._get_observations()
            self._reset_sub_envs(done)
            self.needs_autoreset = np.zeros_like(done)

        is_odd = self._env_indices % 2 == 1
        terminated = self._to_array(done & is_odd)
        truncated = self._to_array(done & ~is_odd)
        return self._get_observations(), self._to_array(rewards), terminated, truncated, info


class PendingAutoreset(StepCounter):
    """Like Gymnasium's JAX envs, its `reset` does not cancel pending autoresets."""

    def reset(self, **kwargs):
        needs_autoreset = self.needs_autoreset.copy()
        result = super().reset(**kwargs)
        self.needs_autoreset = needs_autoreset
        return result


class GlobalRngStepCounter(StepCounter):
    """Draws from NumPy's global RNG, so two instances in one process interfere."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed, options=options)

    def _sample_phases(self, count):
        return np.random.random(count)


class TorchWrapper(VectorWrapper):
    """Makes a NumPy vector env take and return torch tensors on `device`."""

    def __init__(self, env, device):
        import torch

        super().__init__(env)
        self._to_tensors = partial(tree_map, partial(torch.tensor, device=device))

    def reset(self, **kwargs):
        observations, info = self.env.reset(**kwargs)
        return self._to_tensors(observations), info

    def step(self, actions):
        numpy_actions = tree_map(lambda tensor: tensor.cpu().numpy(), actions)
        observations, rewards, terminated, truncated, info = self.env.step(numpy_actions)
        return (
            self._to_tensors(observations),
            self._to_tensors(rewards),
            self._to_tensors(terminated),
            self._to_tensors(truncated),
            info,
        )


gym.register("StepCounter-v0", vector_entry_point=StepCounter)
gym.register("GlobalRngStepCounter-v0", vector_entry_point=GlobalRngStepCounter)
