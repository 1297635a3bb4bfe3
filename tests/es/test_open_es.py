"""The formulas of OpenAI's ES, on worked examples: noise, fitness shaping, gradient and update."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from helpers import compose_settings, create_context_from_settings, create_operators

from hybrid_search.algorithms.operators import Operators
from hybrid_search.es.fitness_shaping import shape_fitness
from hybrid_search.es.open_es import estimate_gradient


@contextmanager
def open_operators(*overrides):
    """Yield the operators of a run with `overrides`, and its algorithm settings."""
    settings = compose_settings("compile=false", "workers=1", *overrides)
    with closing(create_context_from_settings(settings)) as context:
        yield create_operators(context, settings), settings.algo


def test_layer_scales_are_proportional_to_actor_weights_and_zero_elsewhere():
    hidden_layer = [2.0, -2, 2, 2]
    output_layer = [1, -1]
    log_std_and_critic = [7, 9, 9, 9, 9, 9, 9]
    parameters = torch.tensor([hidden_layer + output_layer + log_std_and_critic])
    expected = torch.tensor([[2.0] * 4 + [1] * 2 + [0] * 7]) / 3**0.5
    with open_operators("algo=ppo", "env=pendulum", "network.hidden=[1]") as (operators, _):
        torch.testing.assert_close(operators.layer_scales(parameters), expected)


@pytest.mark.parametrize(
    ("shaping", "expected"),
    [
        ("none", [5, 1, 5, 9]),
        ("zscore", [0, -(2**0.5), 0, 2**0.5]),
        ("rank", [0, -0.5, 0, 0.5]),
    ],
)
def test_fitness_shaping_matches_worked_example(shaping, expected):
    np.testing.assert_allclose(shape_fitness(np.array([5.0, 1, 5, 9]), shaping), expected)


@pytest.mark.parametrize("outlier", [50, -1e9])
def test_robust_shaping_is_independent_of_outlier_magnitude(outlier):
    # The median is 302 and the median absolute deviation is 2, so the scale is 2.9652.
    z_scores = np.array([-3, -2 / 2.9652, 0, 1 / 2.9652, 4 / 2.9652])
    weights = shape_fitness(np.array([outlier, 300.0, 302, 303, 306]), "robust")
    np.testing.assert_allclose(weights, z_scores - z_scores.mean())


def test_robust_shaping_gives_extreme_weights_to_minority_when_most_values_tie():
    weights = shape_fitness(np.array([0, 0, 1e-9, 0, -5]), "robust")
    assert weights.tolist() == [0, 0, 3, 0, -3]


def test_gradient_estimate_matches_worked_example():
    # With σ = 0.5 the noise is ε₁ = (1, 0) and ε₂ = (-2, 4), and g = (3 ε₁ + 1 ε₂) / (2 × 0.5).
    mean = torch.tensor([[1.0, 1.0]])
    population = torch.tensor([[1.5, 1.0], [0.0, 3.0]])
    assert estimate_gradient(mean, population, np.array([3.0, 1.0]), 0.25).tolist() == [[1.0, 4.0]]


def test_gradient_estimate_of_large_population_equals_direct_sum():
    torch.manual_seed(0)
    mean = torch.randn(1, 999)
    population = torch.randn(200, 999)
    weights = torch.randn(200)
    expected = weights[None] @ (population - mean) / (200 * 0.5)
    torch.testing.assert_close(estimate_gradient(mean, population, weights.numpy(), 0.5), expected)


def test_update_ascends_gradient_by_learning_rate():
    with open_operators("algo=es", "algo.sigma2=0.25", "optimizer.lr=0.1") as (operators, algo):
        mean = torch.zeros_like(operators.initial_parameters())
        population = torch.cat([mean + 0.5, mean - 1])
        new_mean = operators.strategy(algo).tell(mean, population, np.array([5.0, 1.0]))
    torch.testing.assert_close(new_mean, mean + 0.1 * (5 * 1 + 1 * -2) / (2 * 0.5))


@pytest.mark.parametrize("shaping", ["zscore", "rank", "robust"])
def test_equal_fitness_gives_no_update_despite_momentum(shaping):
    overrides = ["algo=es", f"algo.shaping={shaping}", "optimizer=adam"]
    with open_operators(*overrides) as (operators, algo):
        strategy = operators.strategy(algo)
        mean = operators.initial_parameters()
        mean = strategy.tell(mean, operators.perturb(mean, algo), np.arange(5.0))
        new_mean = strategy.tell(mean, operators.perturb(mean, algo), np.full(5, 0.1))
    assert torch.equal(new_mean, mean)


def test_mirrored_noise_has_variance_sigma2_and_opposite_pairs():
    overrides = ["algo=es", "algo.population=200", "algo.mirrored=true"]
    with open_operators(*overrides) as (operators, algo):
        mean = operators.initial_parameters()
        noise = operators.perturb(mean, algo) - mean
    assert noise.var().item() == pytest.approx(0.1, rel=0.03)
    torch.testing.assert_close(noise[:100], -noise[100:])


def test_select_returns_candidate_with_highest_fitness():
    assert Operators.select(torch.eye(3), np.array([-1.0, 7.0, 2.0])).tolist() == [[0, 1, 0]]
