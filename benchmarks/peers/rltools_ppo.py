"""RLtools' PPO at the settings of `preset=classic`. The rate excludes the first two iterations.

Usage: rltools_ppo.py ENV WIDTH ITERATIONS BLAS_THREADS

With 0 threads it uses its own matrix multiplication. Otherwise it uses MKL or the system's
OpenBLAS, if one is installed.
"""

import json
import os
import sys
import time

import gymnasium as gym
from rltools import PPO

ENV_COUNT = 8
HORIZON = 128
WARMUP_ITERATIONS = 2

env_id = sys.argv[1]
width, iterations, blas_thread_count = map(int, sys.argv[2:])
use_blas = blas_thread_count > 0
os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(blas_thread_count or 1)
state = PPO(
    lambda: gym.make(env_id),
    interface_name=f"{env_id.partition('-')[0]}_{width}_{use_blas}",
    enable_blas=use_blas,
    enable_evaluation=False,
    N_ENVIRONMENTS=ENV_COUNT,
    ON_POLICY_RUNNER_STEPS_PER_ENV=HORIZON,
    BATCH_SIZE=128,
    ACTION_ENTROPY_COEFFICIENT=0.0,
    INITIAL_ACTION_STD=1.0,
    NORMALIZE_OBSERVATIONS=True,
    STEP_LIMIT=1000,
    ACTOR_HIDDEN_DIM=width,
    ACTOR_ACTIVATION_FUNCTION="TANH",
    CRITIC_HIDDEN_DIM=width,
    CRITIC_ACTIVATION_FUNCTION="TANH",
).State(0)
for _ in range(WARMUP_ITERATIONS):
    state.step()

timed_iterations = iterations - WARMUP_ITERATIONS
start_time = time.perf_counter()
for _ in range(timed_iterations):
    state.step()
seconds = time.perf_counter() - start_time
print(json.dumps({"rate": ENV_COUNT * HORIZON * timed_iterations / seconds}))
