"""RLtools' SAC at the settings of `preset=classic`. The rate excludes the first updates.

Usage: rltools_sac.py ENV WIDTH BATCH_SIZE SECONDS BLAS_THREADS

With 0 threads it uses its own matrix multiplication. Otherwise it uses MKL or the system's
OpenBLAS, if one is installed.
"""

import json
import os
import sys
import time

import gymnasium as gym
from gymnasium.wrappers import RescaleAction
from rltools import SAC

WARMUP_UPDATES = 20

env_id = sys.argv[1]
width, batch_size, duration_seconds, blas_thread_count = map(int, sys.argv[2:])
use_blas = blas_thread_count > 0
os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(blas_thread_count or 1)
state = SAC(
    lambda: RescaleAction(gym.make(env_id), -1, 1),
    interface_name=f"{env_id.partition('-')[0]}_{width}_{batch_size}_{use_blas}",
    enable_blas=use_blas,
    enable_evaluation=False,
    ACTOR_BATCH_SIZE=batch_size,
    CRITIC_BATCH_SIZE=batch_size,
    N_WARMUP_STEPS=batch_size,
    STEP_LIMIT=1_000_000,
    ACTOR_HIDDEN_DIM=width,
    CRITIC_HIDDEN_DIM=width,
    ALPHA=1.0,
    OPTIMIZER_ALPHA=3e-4,
).State(0)
for _ in range(batch_size + WARMUP_UPDATES):
    state.step()

step_count = 0
start_time = time.perf_counter()
while (seconds := time.perf_counter() - start_time) < duration_seconds:
    state.step()
    step_count += 1
print(json.dumps({"rate": step_count / seconds}))
