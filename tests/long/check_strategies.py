"""Compares ARS with sb3-contrib's and PGPE with EvoTorch's, on the same candidates."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from es_helpers import ARS_LR, COST_FUNCTIONS, DIMENSION, POPULATION_SIZE, SIGMA, run_generations
from evotorch import Problem
from evotorch.algorithms import PGPE
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from sb3_contrib import ARS
from stable_baselines3.common.logger import Logger

DIRECTION_COUNT = POPULATION_SIZE // 2


@pytest.mark.parametrize("cost_function", COST_FUNCTIONS)
def test_ars_matches_sb3_contrib(cost_function, monkeypatch):
    def evaluate_candidates(weights, *_):
        return -torch.tensor(cost_function(weights.double().numpy()), dtype=torch.float32)

    env = TransformObservation(gym.make("Pendulum-v1"), np.copy, Box(-1, 1, (DIMENSION,)))
    top_count = DIRECTION_COUNT // 2
    reference = ARS("LinearPolicy", env, DIRECTION_COUNT, top_count, ARS_LR, SIGMA, device="cpu")
    reference.set_logger(Logger(None, []))
    reference.weights = -torch.ones(DIMENSION)
    reference.evaluate_candidates = evaluate_candidates
    for generation in run_generations("ars", cost_function, 100):
        positive_points, negative_points = np.split(generation.points, 2)
        noise = torch.tensor(positive_points - negative_points, dtype=torch.float32) / (2 * SIGMA)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "normal", lambda noise=noise, **_: noise)
            reference._do_one_update(None, None)
        np.testing.assert_allclose(generation.mean, reference.weights, atol=1e-4)


@pytest.mark.parametrize("cost_function", COST_FUNCTIONS)
def test_pgpe_matches_evotorch(cost_function):
    problem = Problem(
        "min",
        lambda point: cost_function(point.numpy()),
        solution_length=DIMENSION,
        initial_bounds=(-1, 1),
        dtype=torch.float64,
    )
    max_speed = SIGMA * DIMENSION**0.5 / 15
    reference = PGPE(
        problem,
        popsize=POPULATION_SIZE,
        center_init=-torch.ones(DIMENSION, dtype=torch.float64),
        stdev_init=SIGMA,
        center_learning_rate=max_speed / 2,
        stdev_learning_rate=0.1,
    )
    reference.step()
    # EvoTorch stores each mirrored pair in adjacent rows.
    paired_order = np.arange(POPULATION_SIZE).reshape(2, -1).T.ravel()
    for generation in run_generations("pgpe", cost_function, 100):
        reference.population.set_values(torch.tensor(generation.points[paired_order]))
        reference.population.set_evals(torch.tensor(generation.costs[paired_order]))
        reference.step()  # It updates from the population that it holds, and samples the next.
        np.testing.assert_allclose(generation.mean, reference.status["center"], atol=1e-4)
        np.testing.assert_allclose(generation.std, reference.status["stdev"], rtol=1e-3)
