"""Runs the evolution strategies on analytic cost functions, without an env."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
from helpers import compose_settings, create_context_from_settings, create_operators

DIMENSION = 26
POPULATION_SIZE = 16
SIGMA = 0.3
ARS_LR = 0.02


def compute_sphere(points):
    return (points**2).sum(-1)


def compute_ellipsoid(points):
    return (1e3 ** np.linspace(0, 1, DIMENSION) * points**2).sum(-1)


def compute_rosenbrock(points):
    current = points[..., :-1]
    following = points[..., 1:]
    return (100 * (following - current**2) ** 2 + (1 - current) ** 2).sum(-1)


COST_FUNCTIONS = [compute_sphere, compute_ellipsoid, compute_rosenbrock]


class Generation(NamedTuple):
    """One generation's candidates and costs, and the distribution after its update."""

    points: np.ndarray
    costs: np.ndarray
    mean: np.ndarray
    std: np.ndarray | None


def run_generations(strategy_name, cost_function, generation_count, *extra_overrides):
    """Minimize `cost_function` from a mean of -1, and yield every `Generation`."""
    overrides = ["algo=es", "env=pendulum", "workers=1", "network.hidden=[5]"]
    overrides += [f"algo.strategy={strategy_name}", f"algo.population={POPULATION_SIZE}"]
    overrides += [f"algo.sigma2={SIGMA**2}", "algo.scale_noise=false"]
    if strategy_name == "ars":
        overrides.append(f"optimizer.lr={ARS_LR}")
    settings = compose_settings(*overrides, *extra_overrides)
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        strategy = operators.strategy(settings.algo)
        mean = operators.initial_parameters().fill_(-1)
        assert mean.numel() == DIMENSION
        for _ in range(generation_count):
            population = strategy.ask(mean)
            points = population.numpy().astype(float)
            costs = cost_function(points)
            mean = strategy.tell(mean, population, -costs)
            std = strategy.std.numpy()[0].copy() if hasattr(strategy, "std") else None
            yield Generation(points, costs, mean.numpy()[0], std)
