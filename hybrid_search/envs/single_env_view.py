"""The first sub-env of a vector env as a `gymnasium.Env`, for probing and video recording."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from hybrid_search.envs.actions import ActionLayout, ActionTransform, iter_action_leaves
from hybrid_search.envs.arrays import get_row
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.masks import MASK_KEY, split_masks
from hybrid_search.envs.pytree import get_leaf
from hybrid_search.envs.vector import VectorEnvAdapter, VectorStep, copy_observation

_FRAME_RANK = 3


class SingleEnvView(gym.Env):
    """Presents sub-env 0 of a vector env. The other sub-envs are stepped along and ignored.

    Attributes:
        adapter: The adapter of the whole vector env.
        fixed_num_envs: The number of sub-envs if the env's factory does not let the caller choose
            it, and None otherwise.
    """

    def __init__(
        self, env: VectorEnv, *, use_masks: bool, find_hidden_masks: bool, is_resizable: bool
    ) -> None:
        """Wrap a vector env.

        Args:
            env: The vector env.
            use_masks: Whether to read the env's action masks.
            find_hidden_masks: Whether a vector wrapper may provide the masks.
            is_resizable: Whether the env's factory honours a `num_envs` argument.
        """
        self.adapter = VectorEnvAdapter(
            env, use_masks=use_masks, find_hidden_masks=find_hidden_masks
        )
        self.fixed_num_envs = None if is_resizable else env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.spec = env.spec if isinstance(env.spec, EnvSpec) else None
        self.metadata = dict(env.metadata)
        self.render_mode = env.render_mode
        self._observations: Any = None
        self._masks: np.ndarray | None = None
        self._last_action: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset all sub-envs with `seed`.

        Without a seed, it continues with the episode that the autoreset starts, as in training.
        """
        if seed is not None:
            seeds = np.full(self.adapter.num_envs, seed)
            self._observations, self._masks = self.adapter.reset(seeds)
        elif self.adapter.needs_autoreset[0]:
            self._step_all_envs(self._last_action)
        return self._get_observation(), self._create_info({})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step all sub-envs with `action`, and return the result of sub-env 0."""
        leaf_actions = [
            np.ravel(get_leaf(action, leaf.path)) for leaf in iter_action_leaves(self.action_space)
        ]
        step = self._step_all_envs(np.concatenate(leaf_actions, dtype=float))
        truncated = 0 in step.final_observations
        observation = step.final_observations[0] if truncated else self._get_observation()
        info = self._create_info(step.episode_infos.get(0, {}))
        return observation, float(step.rewards[0]), bool(step.terminated[0]), truncated, info

    def _step_all_envs(self, flat_action: np.ndarray) -> VectorStep:
        actions = np.tile(flat_action, (self.adapter.num_envs, 1))
        if self._masks is not None:
            # The action may be illegal in the other sub-envs, so they take their first legal one.
            layout = ActionLayout.from_space(self.action_space, is_masked=True)
            starts = ActionTransform.from_space(self.action_space).offset
            for index, flags in enumerate(split_masks(layout, self._masks[1:])):
                actions[1:, index] = starts[index] + flags.argmax(1)
        step = self.adapter.step(actions)
        self._observations = step.observations
        self._masks = step.masks
        self._last_action = flat_action
        return step

    def _get_observation(self) -> Any:
        return copy_observation(get_row(self._observations, 0))

    def _create_info(self, episode_info: EpisodeInfo) -> dict[str, Any]:
        info: dict[str, Any] = dict(episode_info)
        if self._masks is not None:
            info[MASK_KEY] = self._masks[0]
        return info

    def render(self) -> Any:
        """Return the frame of sub-env 0, or the env's only frame if it renders just one."""
        frames: Any = self.adapter.env.render()
        is_single_frame = getattr(frames, "ndim", None) == _FRAME_RANK
        return frames if is_single_frame else frames[0]

    def close(self) -> None:
        """Close the vector env."""
        self.adapter.close()
