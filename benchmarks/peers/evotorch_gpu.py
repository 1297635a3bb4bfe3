"""EvoTorch's ES at the settings of `preset=classic`, on a vector env on a GPU.

Usage: evotorch_gpu.py POPULATION ITERATIONS

The rate excludes the first two iterations.
"""

import json
import logging
import sys
import time
from pathlib import Path

import torch
from evotorch.algorithms import PGPE
from evotorch.neuroevolution import VecGymNE

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks.tensor_env import TensorPendulum

WARMUP_ITERATIONS = 2
NETWORK = "Linear(obs_length, 64) >> Tanh() >> Linear(64, 64) >> Tanh() >> Linear(64, act_length)"

population_size, iterations = map(int, sys.argv[1:])
logging.disable(logging.INFO)
problem = VecGymNE(TensorPendulum, NETWORK, observation_normalization=True, device="cuda")
searcher = PGPE(
    problem,
    popsize=population_size,
    stdev_init=0.1,
    center_learning_rate=0.03,
    stdev_learning_rate=0.0,
    optimizer="adam",
)
searcher.run(WARMUP_ITERATIONS)
torch.cuda.synchronize()

start_time = time.perf_counter()
start_steps = problem.interaction_count
searcher.run(iterations - WARMUP_ITERATIONS)
torch.cuda.synchronize()
seconds = time.perf_counter() - start_time
print(json.dumps({"rate": (problem.interaction_count - start_steps) / seconds}))
