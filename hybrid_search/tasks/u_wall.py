"""A deceptive task: the straight path of a point mass to its goal ends inside a U-shaped wall."""

import math

import gymnasium as gym
import numpy as np

from hybrid_search.compiled_env import CompiledEnv
from hybrid_search.errors import ConfigError

GOAL_Y = 10.0
GOAL_RADIUS = 0.5
WALL_Y = 5.0
WALL_HALF_WIDTH = 3.0
ARENA_HALF_WIDTH = 10.0
ARENA_BOTTOM = -10.0
ARENA_TOP = 15.0
MAX_DEPTH = 12
_MAX_SPEED = 0.5
_INERTIA = 0.5
_START_JITTER = 0.25

# The indices into the state. The first four elements are the observation.
_X = 0
_Y = 1
_VELOCITY_X = 2
_VELOCITY_Y = 3
_GOAL_DISTANCE = 4
_INITIAL_GOAL_DISTANCE = 5
_STATE_SIZE = 6


def _compute_goal_distance(state: np.ndarray) -> float:
    return math.hypot(state[_X], state[_Y] - GOAL_Y)


def _reset(state: np.ndarray, random: np.random.Generator) -> None:
    """Put the mass at rest near the origin."""
    for axis in (_X, _Y):
        state[axis] = random.uniform(-_START_JITTER, _START_JITTER)
    state[_GOAL_DISTANCE] = _compute_goal_distance(state)
    state[_INITIAL_GOAL_DISTANCE] = state[_GOAL_DISTANCE]


def _move_mass(state: np.ndarray, action: np.ndarray, arm_end_y: float) -> None:
    """Update the velocity and the position. Each axis collides separately, so the mass slides."""
    x = state[_X]
    y = state[_Y]
    dx = _INERTIA * state[_VELOCITY_X] + (1 - _INERTIA) * _MAX_SPEED * action[0]
    dy = _INERTIA * state[_VELOCITY_Y] + (1 - _INERTIA) * _MAX_SPEED * action[1]

    crosses_arm_line = (abs(x) < WALL_HALF_WIDTH) != (abs(x + dx) < WALL_HALF_WIDTH)
    if (crosses_arm_line and arm_end_y <= y < WALL_Y) or abs(x + dx) > ARENA_HALF_WIDTH:
        dx = 0.0
    x += dx

    crosses_base = (y < WALL_Y) != (y + dy < WALL_Y) and abs(x) < WALL_HALF_WIDTH
    if crosses_base or not ARENA_BOTTOM <= y + dy <= ARENA_TOP:
        dy = 0.0
    y += dy

    state[_X] = x
    state[_Y] = y
    state[_VELOCITY_X] = dx
    state[_VELOCITY_Y] = dy


class UWall(CompiledEnv):
    """A point mass starts near (0, 0), and its goal is at (0, 10).

    The base of the wall lies halfway between them, and its two arms extend back towards the start.
    The reward of a step is the fraction of the initial distance to the goal that it removes.
    Reaching the goal therefore gives a return of 1, and stopping at the wall gives about 0.5.
    """

    def __init__(self, depth: float = 4) -> None:
        """Create the arena.

        Args:
            depth: The length of the wall's arms. They extend past the start if it exceeds 5.

        Raises:
            ConfigError: If `depth` is not a number from 0 to `MAX_DEPTH`.
        """
        if type(depth) not in (int, float) or not 0 <= depth <= MAX_DEPTH:
            raise ConfigError(f"env.kwargs.depth={depth} must be a number from 0 to {MAX_DEPTH}.")
        arm_end_y = WALL_Y - depth

        def step(state: np.ndarray, action: np.ndarray) -> tuple[float, bool]:
            _move_mass(state, action, arm_end_y)
            distance = _compute_goal_distance(state)
            has_arrived = distance < GOAL_RADIUS
            if has_arrived:
                distance = 0.0
            reward = (state[_GOAL_DISTANCE] - distance) / state[_INITIAL_GOAL_DISTANCE]
            state[_GOAL_DISTANCE] = distance
            return reward, has_arrived

        low = np.array([-ARENA_HALF_WIDTH, ARENA_BOTTOM, -_MAX_SPEED, -_MAX_SPEED], np.float32)
        high = np.array([ARENA_HALF_WIDTH, ARENA_TOP, _MAX_SPEED, _MAX_SPEED], np.float32)
        super().__init__(
            _reset,
            step,
            state_size=_STATE_SIZE,
            observation_space=gym.spaces.Box(low, high),
            action_space=gym.spaces.Box(-1, 1, (2,), np.float32),
        )
