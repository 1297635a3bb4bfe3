"""Envs with images, action masks and mixed action spaces, and one that needs a hidden state."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# Smaller seeds belong to the probe that runs before training.
FIRST_TRAINING_SEED = 2000


class CueRecall(gym.Env):
    """Shows a cue at the first step only, and rewards the matching action at the last step.

    The return is 1 or -1, so a policy without a hidden state averages 0.
    """

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.cue = self.np_random.choice([-1, 1])
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.length
        reward = float((2 * action - 1) * self.cue) if terminated else 0.0
        is_last_step_next = self.step_count == self.length - 1
        return np.float32([0, is_last_step_next]), reward, terminated, False, {}


class PixelLocation(gym.Env):
    """One step. One pixel is set, and the action must tell whether it is in the lower half.

    The return is 1 or -1, so a random policy averages 0.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(6, 7, 2), height_axis=0, dtype="uint8", pixel_value=200):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.dtype(dtype))
        self.height_axis = height_axis
        self.pixel_value = pixel_value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        shape = self.observation_space.shape
        self.image = np.zeros(shape, np.result_type(self.observation_space.dtype, self.pixel_value))
        position = self.np_random.integers(shape)
        self.image[tuple(position)] = self.pixel_value
        self.is_lower_half = position[self.height_axis] >= shape[self.height_axis] / 2
        return self.image, {}

    def step(self, action):
        reward = 1.0 if action == self.is_lower_half else -1.0
        return self.image, reward, True, False, {}


class MaskedChoice(gym.Env):
    """Four steps. A random half of the actions is legal, and only the mask tells which.

    The highest legal action has a reward of 1, and an illegal action raises.

    Args:
        mask_source: Where the mask is: `info`, `method` or `observation`.
        action_count: The number of actions.
        defect: `empty` allows no action in the middle of a training episode, `short` omits a
            flag, and `additive` uses the flags -1 and 0. With `reset` or `steps`, `info` has the
            mask only there.
    """

    EPISODE_LENGTH = 4

    def __init__(self, mask_source="info", action_count=6, defect=None):
        self.mask_source = mask_source
        self.defect = defect
        self.action_space = spaces.Discrete(action_count)
        self.observation_space = spaces.Box(0, 1, (1,))
        if mask_source == "observation":
            self.observation_space = spaces.Dict(
                view=self.observation_space, action_mask=spaces.MultiBinary(action_count)
            )
        if mask_source == "method":
            self.action_masks = lambda: self.legal_flags.tolist()

    def _sample_mask(self):
        action_count = self.action_space.n
        self.legal_flags = np.int8(self.np_random.permutation(action_count) < action_count // 2)
        is_training = self.np_random_seed >= FIRST_TRAINING_SEED
        is_defective = self.defect == "empty" and is_training and self.step_count == 2
        if is_defective or self.step_count >= self.EPISODE_LENGTH:
            mask = np.zeros_like(self.legal_flags)
        else:
            mask = self.legal_flags.copy()
        if self.defect == "short":
            return mask[1:]
        if self.defect == "additive":
            return mask - 1.0
        return mask

    def _sample_observation_and_info(self):
        mask = self._sample_mask()
        observation = np.zeros(1, np.float32)
        if self.mask_source == "observation":
            return {"view": observation, "action_mask": mask}, {}
        omitting_defect = "steps" if self.step_count == 0 else "reset"
        if self.mask_source == "info" and self.defect != omitting_defect:
            return observation, {"action_mask": mask}
        return observation, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.hit_count = 0
        return self._sample_observation_and_info()

    def step(self, action):
        if not self.legal_flags[action]:
            raise AssertionError(f"action {action} is illegal")
        is_hit = action == np.flatnonzero(self.legal_flags)[-1]
        self.step_count += 1
        self.hit_count += int(is_hit)
        observation, info = self._sample_observation_and_info()
        info |= {
            "is_success": self.hit_count == self.EPISODE_LENGTH,
            "misses": self.step_count - self.hit_count,
            "note": "text",
        }
        return observation, float(is_hit), self.step_count == self.EPISODE_LENGTH, False, info


class CompositeSpaces(gym.Env):
    """Combines many features in one env.

    It has two images and two vectors, masked discrete actions beside continuous ones, both
    termination and truncation, and a scalar in `info`.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (2, 7, 6), np.uint8),
        state=spaces.Tuple([spaces.Box(-9, 9, (2, 2)), spaces.Discrete(3)]),
        map=spaces.MultiBinary([5, 5]),
    )
    action_space = spaces.Dict(
        force=spaces.Box(2, 4, (2,)),
        tool=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    )

    def __init__(self, reward_scale=1.0, render_mode=None):
        self.reward_scale = reward_scale
        self.render_mode = render_mode

    def _sample_observation_and_info(self):
        rng = self.np_random
        self.tool_mask = np.int8(rng.permutation(3) > 0)
        self.observation = {
            "camera": rng.integers(256, size=(2, 7, 6), dtype=np.uint8),
            "state": (rng.normal(size=(2, 2)).astype(np.float32), int(rng.integers(3))),
            "map": rng.integers(2, size=(5, 5), dtype=np.int8),
        }
        switch_mask = [[1, 1], [0, 1]]
        mask = {"force": None, "tool": (self.tool_mask, switch_mask)}
        return self.observation, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation_and_info()

    def step(self, action):
        tool, switches = action["tool"]
        assert self.action_space.contains(action), action
        assert self.tool_mask[tool - 1] and switches[1], action
        state_matrix, _ = self.observation["state"]
        reward = self.reward_scale * float(action["force"] @ state_matrix[0] + tool + switches[0])
        observation, info = self._sample_observation_and_info()
        terminated = self.np_random.random() < 0.1
        return observation, reward, terminated, False, info | {"tool": tool}

    def render(self):
        return np.repeat(self.observation["camera"][0, :6, :, None], 3, axis=2)


gym.register("CueRecall-v0", CueRecall)
gym.register("PixelLocation-v0", PixelLocation)
gym.register("MaskedChoice-v0", MaskedChoice)
gym.register("CompositeSpaces-v0", CompositeSpaces, max_episode_steps=7)
