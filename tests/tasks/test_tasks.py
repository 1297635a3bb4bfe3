"""The dynamics and the optimal returns of the built-in deceptive tasks."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import train_quickly

from hybrid_search.errors import ConfigError


def create_task(name, **kwargs):
    return gym.make(f"hybrid_search.tasks:{name}-v0", **kwargs)


def follow_waypoints(env, waypoints, seed):
    """Steer through the waypoints. Return the episode return and whether it reached the goal."""
    observation, _ = env.reset(seed=seed)
    remaining_waypoints = list(waypoints)
    episode_return = 0
    while True:
        position = observation[:2]
        if len(remaining_waypoints) > 1 and np.linalg.norm(remaining_waypoints[0] - position) < 0.3:
            remaining_waypoints.pop(0)
        force = 2 * (remaining_waypoints[0] - position)
        action = force / max(1, np.abs(force).max())
        observation, reward, terminated, truncated, _ = env.step(action)
        episode_return += reward
        if terminated or truncated:
            return episode_return, terminated


@pytest.mark.parametrize("name", ["DeepSea", "UWall"])
def test_task_passes_gymnasium_env_checker(name):
    check_env(create_task(name).unwrapped, skip_render_check=True)


def test_deep_sea_has_one_optimal_sequence_and_no_other_positive_return():
    size = 7
    env = create_task("DeepSea", size=size)
    returns_by_actions = {}
    for actions in itertools.product((0, 1), repeat=size):
        env.reset(seed=0)
        _, rewards, terminations, _, _ = zip(*map(env.step, actions), strict=True)
        assert list(terminations) == [False] * (size - 1) + [True]
        returns_by_actions[actions] = sum(rewards)
    assert sorted(returns_by_actions.values())[-2:] == pytest.approx([0, 0.99])
    optimal_actions = max(returns_by_actions, key=returns_by_actions.get)
    assert set(optimal_actions) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("depth", [0, 4, 8, 12])
def test_u_wall_returns_half_for_the_straight_path_and_one_for_the_detour(depth):
    env = create_task("UWall", depth=depth)
    y_below_arms = min(4 - depth, 0)
    straight_path = np.array([(0, 10)])
    detour = np.array([(0, y_below_arms), (4, y_below_arms), (4, 6), (0, 10)])
    for seed in range(5):
        assert follow_waypoints(env, straight_path, seed) == (pytest.approx(0.5, abs=0.03), False)
        assert follow_waypoints(env, detour, seed) == (pytest.approx(1), True)


def test_u_wall_mass_never_crosses_the_wall_or_leaves_the_arena():
    env = create_task("UWall", depth=8).unwrapped
    rng = np.random.default_rng(0)
    opening_y = -3

    def is_inside_wall(observation):
        return abs(observation[0]) < 3 and opening_y <= observation[1] < 5

    observation, _ = env.reset(seed=0)
    crossing_count = 0
    for action in rng.uniform(-1, 1, (2000, 2)).repeat(20, axis=0):
        next_observation, *_ = env.step(action)
        assert next_observation in env.observation_space
        if is_inside_wall(observation) != is_inside_wall(next_observation):
            crossing_count += 1
            assert min(observation[1], next_observation[1]) < opening_y
        observation = next_observation
    assert crossing_count > 10


@pytest.mark.parametrize(
    ("env", "kwarg"),
    [
        ("deep_sea", "size=1"),
        ("deep_sea", "size=7.5"),
        ("u_wall", "depth=13"),
        ("u_wall", "depth=x"),
    ],
)
def test_invalid_difficulty_error_names_the_setting(env, kwarg):
    with pytest.raises(ConfigError, match=f"env.kwargs.{kwarg} must be"):
        train_quickly("ppo", env, f"env.kwargs.{kwarg}")
