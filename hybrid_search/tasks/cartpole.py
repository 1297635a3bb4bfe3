"""CartPole as a compiled env, which replaces Gymnasium's during training.

The equations are those of Barto, Sutton and Anderson (1983), with the constants of Gymnasium's env.
A test compares the two step by step. Initial states have the same distribution as Gymnasium's, but
come from a different random number generator.
"""

import math

import gymnasium as gym
import numpy as np

from hybrid_search.compiled_env import CompiledEnv

_GRAVITY = 9.8
_FORCE = 10.0
_TIME_STEP = 0.02
_TOTAL_MASS = 1.1
_POLE_MASS = 0.1
_HALF_POLE_LENGTH = 0.5
_MAX_POSITION = 2.4
_MAX_ANGLE = 12 * 2 * math.pi / 360
_INITIAL_STATE_RANGE = 0.1

# The indices into the state, which is also the observation.
_POSITION = 0
_VELOCITY = 1
_ANGLE = 2
_ANGULAR_VELOCITY = 3
_STATE_SIZE = 4

# Taylor series in the squared angle, with the highest power first. Until an episode terminates, the
# pole is within 12° of upright, where they are exact in float64.
_SINE_COEFFICIENTS = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(6)))
_COSINE_COEFFICIENTS = tuple((-1) ** n / math.factorial(2 * n) for n in reversed(range(7)))


def _reset(state: np.ndarray, seed: int) -> None:
    """Draw each variable uniformly from ±0.05, with SplitMix64 (Steele, Lea and Flood, 2014).

    A stored run resumes to the same result only with exactly these random numbers.
    """
    for index in range(_STATE_SIZE):
        bits = np.uint64(_STATE_SIZE * seed + index + 1) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform_sample = (bits ^ (bits >> np.uint64(31))) / 2.0**64
        state[index] = (uniform_sample - 0.5) * _INITIAL_STATE_RANGE


def _step(state: np.ndarray, action: int) -> tuple[float, bool]:
    """Push the cart left (action 0) or right (action 1), and take one Euler step."""
    position = state[_POSITION]
    velocity = state[_VELOCITY]
    angle = state[_ANGLE]
    angular_velocity = state[_ANGULAR_VELOCITY]

    sine = 0.0
    for coefficient in _SINE_COEFFICIENTS:
        sine = sine * (angle * angle) + coefficient
    sine *= angle
    cosine = 0.0
    for coefficient in _COSINE_COEFFICIENTS:
        cosine = cosine * (angle * angle) + coefficient

    direction = 2.0 * action - 1.0  # Without a branch, which the CPU could not predict.
    moment_arm = _POLE_MASS * _HALF_POLE_LENGTH / _TOTAL_MASS
    centrifugal_term = moment_arm * angular_velocity * angular_velocity * sine
    base_acceleration = direction * (_FORCE / _TOTAL_MASS) + centrifugal_term
    effective_length = _HALF_POLE_LENGTH * 4 / 3 - moment_arm * cosine * cosine
    angular_acceleration = (_GRAVITY * sine - cosine * base_acceleration) / effective_length
    acceleration = base_acceleration - moment_arm * angular_acceleration * cosine

    state[_POSITION] = position + _TIME_STEP * velocity
    state[_VELOCITY] = velocity + _TIME_STEP * acceleration
    state[_ANGLE] = angle + _TIME_STEP * angular_velocity
    state[_ANGULAR_VELOCITY] = angular_velocity + _TIME_STEP * angular_acceleration
    terminated = (abs(state[_POSITION]) > _MAX_POSITION) | (abs(state[_ANGLE]) > _MAX_ANGLE)
    return 1.0, terminated


def create_cartpole() -> CompiledEnv:
    """Create a compiled CartPole, with Gymnasium's spaces and no time limit."""
    high = np.array([2 * _MAX_POSITION, np.inf, 2 * _MAX_ANGLE, np.inf], np.float32)
    return CompiledEnv(
        _reset,
        _step,
        state_size=_STATE_SIZE,
        observation_space=gym.spaces.Box(-high, high),
        action_space=gym.spaces.Discrete(2),
    )
