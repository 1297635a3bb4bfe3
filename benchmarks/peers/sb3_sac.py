"""The SAC of Stable-Baselines3 or SBX at the settings of `preset=classic`.

Usage: sb3_sac.py stable_baselines3|sbx ENV WIDTH BATCH_SIZE SECONDS TORCH_THREADS

The rate excludes the first updates, in which SBX compiles.
"""

import importlib
import json
import sys
import time

import torch

WARMUP_STEPS = 120
STEPS_PER_CALL = 25

library, env_id = sys.argv[1:3]
width, batch_size, duration_seconds, thread_count = map(int, sys.argv[3:])
torch.set_num_threads(thread_count)
torch.distributions.Distribution.set_default_validate_args(False)

policy_kwargs = {"net_arch": [width] * 2}
if library == "stable_baselines3":
    policy_kwargs["optimizer_kwargs"] = {"fused": True}
model = importlib.import_module(library).SAC(
    "MlpPolicy", env_id, batch_size=batch_size, policy_kwargs=policy_kwargs, seed=0, device="cpu"
)
model.learn(WARMUP_STEPS)

start_time = time.perf_counter()
while (seconds := time.perf_counter() - start_time) < duration_seconds:
    model.learn(STEPS_PER_CALL, reset_num_timesteps=False)
print(json.dumps({"rate": (model.num_timesteps - WARMUP_STEPS) / seconds}))
