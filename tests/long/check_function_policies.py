"""Part of `make test-envs`: other libraries' policies as functions, against their own loops."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3 import PPO

from hybrid_search import evaluate
from hybrid_search.rollouts.episode_seeds import sample_final_seeds

EPISODE_COUNT = 8


def compute_mean_return(env_id, compute_action):
    returns = np.zeros(EPISODE_COUNT)
    for index, seed in enumerate(sample_final_seeds(0, EPISODE_COUNT).tolist()):
        env = gym.make(env_id)
        observation, _ = env.reset(seed=seed)
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(compute_action(observation))
            returns[index] += reward
            done = terminated or truncated
    return returns.mean()


def test_lunar_lander_heuristic():
    function = partial(heuristic, gym.make("LunarLander-v3"))
    table = evaluate(function, "LunarLander-v3", episodes=EPISODE_COUNT, workers=2)
    assert table["mean_return"][0] == pytest.approx(compute_mean_return("LunarLander-v3", function))


def test_stable_baselines3_model():
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0).learn(512)
    predict = partial(model.predict, deterministic=True)
    table = evaluate(predict, "CartPole-v1", episodes=EPISODE_COUNT, workers=1)
    expected_return = compute_mean_return("CartPole-v1", lambda value: predict(value)[0])
    assert table["mean_return"][0] == pytest.approx(expected_return)
