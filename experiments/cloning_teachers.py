"""The teachers of `experiments.cloning` that other projects provide.

`python -m experiments.cloning_teachers` trains the Stable-Baselines3 model.
"""

import functools
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

SB3_MODEL_PATH = Path("results/cloning/sb3_pendulum.zip")
HALF_TRAINED_RETURN = -700
"""Halfway between a random policy's return on Pendulum, -1,230, and a trained one's, -170."""

_LANDER_ENV = gym.make("LunarLander-v3")


def control_lander(observation: np.ndarray) -> int:
    """Return the action of Gymnasium's heuristic, which reads only the env's action type."""
    return heuristic(_LANDER_ENV, observation)


def control_pendulum(observation: np.ndarray) -> np.ndarray:
    """Return the half-trained Stable-Baselines3 model's action."""
    action, _ = _load_sb3_model().predict(observation, deterministic=True)
    return action


@functools.cache
def _load_sb3_model() -> Any:
    from stable_baselines3 import PPO

    return PPO.load(SB3_MODEL_PATH, device="cpu")


def train_sb3_model() -> None:
    """Train PPO with the RL Baselines3 Zoo's settings until it reaches `HALF_TRAINED_RETURN`."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model = PPO(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", n_envs=4, seed=0),
        n_steps=1024,
        gamma=0.9,
        learning_rate=1e-3,
        use_sde=True,
        sde_sample_freq=4,
        seed=0,
        device="cpu",
    )
    mean_return = -np.inf
    while mean_return < HALF_TRAINED_RETURN:
        model.learn(1, reset_num_timesteps=False)  # It completes one rollout and its update.
        eval_env = make_vec_env("Pendulum-v1", n_envs=20, seed=1000)
        mean_return, _ = evaluate_policy(model, eval_env, n_eval_episodes=20)
        print(f"{model.num_timesteps:,} steps: return {mean_return:.0f}", flush=True)
    SB3_MODEL_PATH.parent.mkdir(parents=True, exist_ok=True)
    model.save(SB3_MODEL_PATH)


if __name__ == "__main__":
    train_sb3_model()
