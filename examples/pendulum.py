"""Gymnasium's Pendulum as a compiled env. Run it from this directory:

python -m hybrid_search.run algo=ppo env.id=pendulum:CompiledPendulum-v0 env.kwargs.gravity=9.81
"""

import math

import gymnasium as gym
import numpy as np

from hybrid_search import CompiledEnv

MAX_SPEED = 8.0
SECONDS_PER_STEP = 0.05


def create_pendulum(gravity=10.0):
    # The state is the angle and the angular velocity.
    def reset(state, random):
        state[0] = random.uniform(-math.pi, math.pi)
        state[1] = random.uniform(-1.0, 1.0)

    def step(state, action):
        angle = state[0]
        velocity = state[1]
        torque = action[0]
        normalized_angle = angle - math.tau * round(angle / math.tau)
        cost = normalized_angle**2 + 0.1 * velocity**2 + 0.001 * torque**2
        velocity += (1.5 * gravity * math.sin(angle) + 3.0 * torque) * SECONDS_PER_STEP
        state[1] = min(max(velocity, -MAX_SPEED), MAX_SPEED)
        state[0] += state[1] * SECONDS_PER_STEP
        return -cost, False

    def observe(state, observation):
        observation[0] = math.cos(state[0])
        observation[1] = math.sin(state[0])
        observation[2] = state[1]

    high = np.array([1, 1, MAX_SPEED], np.float32)
    return CompiledEnv(
        reset,
        step,
        observe,
        state_size=2,
        observation_space=gym.spaces.Box(-high, high),
        action_space=gym.spaces.Box(-2, 2, (1,)),
    )


gym.register("CompiledPendulum-v0", create_pendulum, max_episode_steps=200)
