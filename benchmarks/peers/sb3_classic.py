"""The PPO of Stable-Baselines3 or SBX at the settings of `preset=classic`.

Usage: sb3_classic.py stable_baselines3|sbx ENV WIDTH ITERATIONS serial|processes TORCH_THREADS

The rate excludes the first two iterations.
"""

import importlib
import json
import sys
import time

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

ENV_COUNT = 8
HORIZON = 128
STEPS_PER_ITERATION = ENV_COUNT * HORIZON
WARMUP_ITERATIONS = 2

library, env_id, width, iterations, vectorization, thread_count = sys.argv[1:]
torch.set_num_threads(int(thread_count))
torch.distributions.Distribution.set_default_validate_args(False)

vec_env_options = {}
if vectorization == "processes":
    vec_env_options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
envs = VecNormalize(make_vec_env(env_id, ENV_COUNT, seed=0, **vec_env_options))

policy_kwargs = {"net_arch": [int(width)] * 2}
if library == "stable_baselines3":
    policy_kwargs["optimizer_kwargs"] = {"fused": True}
# The import comes after the fork, which JAX's threads would not survive.
ppo_class = importlib.import_module(library).PPO
model = ppo_class(
    "MlpPolicy",
    envs,
    n_steps=HORIZON,
    batch_size=128,
    n_epochs=10,
    learning_rate=1e-3,
    policy_kwargs=policy_kwargs,
    seed=0,
    device="cpu",
)
model.learn(WARMUP_ITERATIONS * STEPS_PER_ITERATION)

step_count = (int(iterations) - WARMUP_ITERATIONS) * STEPS_PER_ITERATION
start_time = time.perf_counter()
model.learn(step_count, reset_num_timesteps=False)
print(json.dumps({"rate": step_count / (time.perf_counter() - start_time)}))
envs.close()
