"""EvoTorch's ES on BipedalWalker, with a population of 20, on two cores.

Usage: evotorch_es.py ITERATIONS

The rate excludes the first iteration.

EvoTorch's own actors need Ray, which contacts cloud metadata addresses when it starts. Two
independent processes with half the population each replace two actors. They never wait for each
other or exchange weights, so real actors could only be slower.
"""

import json
import logging
import multiprocessing
import sys
import time

import torch
from evotorch.algorithms import PGPE
from evotorch.neuroevolution import GymNE

EVALUATION_INTERVAL_STEPS = 20_000


def measure_half_population(seed):
    """Train half of the population in this process, and return its env steps per second."""
    iterations = int(sys.argv[1])
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network = "Linear(obs_length, 100) >> ReLU() >> Linear(100, act_length) >> Tanh()"
    problem = GymNE("BipedalWalker-v3", network, num_actors=None)
    searcher = PGPE(
        problem,
        popsize=10,
        center_init=torch.empty(problem.solution_length).uniform_(-0.15, 0.15),
        stdev_init=0.1,
        center_learning_rate=0.01,
        stdev_learning_rate=0.0,
        optimizer=None,
        symmetric=False,
        ranking_method="normalized",
    )
    searcher.step()

    start_time = time.perf_counter()
    start_steps = problem.interaction_count
    evaluation_count = 0
    for _ in range(iterations - 1):
        previous_interval = problem.interaction_count // EVALUATION_INTERVAL_STEPS
        searcher.step()
        if problem.interaction_count // EVALUATION_INTERVAL_STEPS > previous_interval:
            evaluation_count += 1
    # The evaluations run last, so that their time counts but their steps do not.
    step_count = problem.interaction_count - start_steps
    for _ in range(evaluation_count):
        problem.run(searcher.status["center"], num_episodes=1)
    return step_count / (time.perf_counter() - start_time)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(json.dumps({"rate": sum(pool.map(measure_half_population, (0, 1)))}))
