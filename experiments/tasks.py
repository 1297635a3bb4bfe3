"""Third-party envs, configured as in the published results that the docs compares with."""

import importlib

import gymnasium as gym
from gymnasium import wrappers

MINATAR_TIME_LIMIT = 1000
"""This is the limit of gymnax's MinAtar."""


def create_env_without_velocities(env_id, position_indices):
    env = gym.make(env_id)
    space = env.observation_space
    position_space = gym.spaces.Box(space.low[position_indices], space.high[position_indices])
    return wrappers.TransformObservation(
        env, lambda observation: observation[position_indices], position_space
    )


def create_door_key():
    image_only_wrapper = importlib.import_module("minigrid.wrappers").ImgObsWrapper
    return image_only_wrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def create_minatar(game):
    return importlib.import_module("minatar.gym").BaseEnv(game, use_minimal_action_set=True)


def create_pong():
    env = wrappers.AtariPreprocessing(gym.make("ale_py:PongNoFrameskip-v4"))
    return wrappers.FrameStackObservation(env, 4)


gym.register(
    "CartPoleNoVel-v0",
    create_env_without_velocities,
    kwargs={"env_id": "CartPole-v1", "position_indices": [0, 2]},
)
gym.register(
    "PendulumNoVel-v0",
    create_env_without_velocities,
    kwargs={"env_id": "Pendulum-v1", "position_indices": [0, 1]},
)
gym.register("DoorKey-v0", create_door_key)
gym.register(
    "MinAtarBreakout-v0",
    create_minatar,
    max_episode_steps=MINATAR_TIME_LIMIT,
    kwargs={"game": "breakout"},
)
gym.register(
    "MinAtarSpaceInvaders-v0",
    create_minatar,
    max_episode_steps=MINATAR_TIME_LIMIT,
    kwargs={"game": "space_invaders"},
)
gym.register("StackedPong-v0", create_pong)
