"""A hard-exploration task based on bsuite's DeepSea (https://github.com/google-deepmind/bsuite)."""

import gymnasium as gym
import numpy as np

from hybrid_search.compiled_env import CompiledEnv
from hybrid_search.errors import ConfigError

MIN_SIZE = 2
MAX_SIZE = 100
_GOAL_REWARD = 1.0
_TOTAL_MOVE_COST = 0.01
"""The cost of `size` moves to the right."""

# The indices into the state.
_ROW = 0
_COLUMN = 1
_STATE_SIZE = 2


class DeepSea(CompiledEnv):
    """The agent starts at the top left of a `size` × `size` grid, and descends one row per step.

    Each move to the right has a small cost, and `size` consecutive ones earn a reward of 1. The
    optimal return is therefore 0.99, the second best is 0, and a random policy reaches the goal
    once in 2^size episodes. The action that moves right differs between cells, so no constant
    policy reaches it. The observation is the agent's cell, one-hot encoded.
    """

    def __init__(self, size: int = 14, layout: int = 0) -> None:
        """Create the grid.

        Args:
            size: The number of rows and columns, which is also the episode length.
            layout: The seed that determines which action moves right in each cell.

        Raises:
            ConfigError: If an argument is not an integer in its range.
        """
        if type(size) is not int or not MIN_SIZE <= size <= MAX_SIZE:
            raise ConfigError(
                f"env.kwargs.size={size} must be an integer from {MIN_SIZE} to {MAX_SIZE}."
            )
        if type(layout) is not int or layout < 0:
            raise ConfigError(f"env.kwargs.layout={layout} must be a non-negative integer.")
        rightward_actions = np.random.default_rng(layout).integers(2, size=(size, size))

        def reset(state: np.ndarray) -> None:
            state[_ROW] = 0
            state[_COLUMN] = 0

        def step(state: np.ndarray, action: int) -> tuple[float, bool]:
            row = int(state[_ROW])
            column = int(state[_COLUMN])
            reward = 0.0
            if action == rightward_actions[row, column]:
                column += 1
                if column == size:
                    reward = _GOAL_REWARD
                reward -= _TOTAL_MOVE_COST / size
            else:
                column = max(column - 1, 0)
            state[_ROW] = row + 1
            state[_COLUMN] = column
            return reward, row + 1 == size

        def observe(state: np.ndarray, observation: np.ndarray) -> None:
            if state[_ROW] < size:
                observation[int(state[_ROW]), int(state[_COLUMN])] = 1

        super().__init__(
            reset,
            step,
            observe,
            state_size=_STATE_SIZE,
            observation_space=gym.spaces.Box(0, 1, (size, size), np.float32),
            action_space=gym.spaces.Discrete(2),
        )
