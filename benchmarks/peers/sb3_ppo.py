"""Stable-Baselines3's PPO at the paper's settings for CartPole.

Usage: sb3_ppo.py ITERATIONS

Each iteration ends with one evaluation episode. The rate excludes the first iteration.
"""

import json
import sys
import time

import gymnasium as gym
import torch
from stable_baselines3 import PPO

iterations = int(sys.argv[1])
torch.set_num_threads(1)
torch.distributions.Distribution.set_default_validate_args(False)
model = PPO(
    "MlpPolicy",
    "CartPole-v0",
    learning_rate=1e-4,
    n_steps=256,
    batch_size=32,
    n_epochs=3,
    gae_lambda=1.0,
    vf_coef=1.0,
    policy_kwargs={
        "net_arch": [100, 100],
        "activation_fn": torch.nn.ReLU,
        "optimizer_kwargs": {"fused": True},
    },
    seed=0,
    device="cpu",
)
evaluation_env = gym.make("CartPole-v0")


def run_iteration():
    """Train for one iteration, and run one evaluation episode."""
    model.learn(1, reset_num_timesteps=False)
    observation, _ = evaluation_env.reset()
    done = False
    while not done:
        action, _ = model.predict(observation, deterministic=True)
        observation, _, terminated, truncated, _ = evaluation_env.step(action)
        done = terminated or truncated


run_iteration()
start_time = time.perf_counter()
start_steps = model.num_timesteps
for _ in range(iterations - 1):
    run_iteration()
seconds = time.perf_counter() - start_time
print(json.dumps({"rate": (model.num_timesteps - start_steps) / seconds}))
