"""ARS, PGPE and sep-CMA-ES. `make test-envs` compares the first two with their libraries."""

from contextlib import closing

import numpy as np
import pytest
import torch
from cmaes import SepCMA
from es_helpers import (
    COST_FUNCTIONS,
    DIMENSION,
    POPULATION_SIZE,
    SIGMA,
    compute_sphere,
    run_generations,
)
from helpers import (
    compose_settings,
    create_context_from_settings,
    create_operators,
    get_small_overrides,
    mark_slow_except,
    read_run_output,
    read_training_output,
    train_quickly,
)

from hybrid_search.errors import ConfigError

STRATEGIES = ["ars", "pgpe", "sep_cma"]


@pytest.mark.parametrize("cost_function", COST_FUNCTIONS)
def test_separable_cma_matches_cmaes_package(cost_function):
    reference = SepCMA(-np.ones(DIMENSION), SIGMA, population_size=POPULATION_SIZE)
    for generation in run_generations("sep_cma", cost_function, 60):
        reference.tell(list(zip(generation.points, generation.costs, strict=True)))
        np.testing.assert_allclose(generation.mean, reference.mean, atol=1e-5)
        np.testing.assert_allclose(generation.std, reference._sigma * reference._C**0.5, rtol=2e-3)


@pytest.mark.parametrize("strategy_name", ["null", *STRATEGIES])
def test_scale_noise_equals_unscaled_search_in_scaled_coordinates(strategy_name):
    # The network is 3-5-1, which is so small that only its biases are scaled.
    scales = np.repeat([1, 0.25, 1, 0.25], [15, 5, 5, 1])

    def compute_scaled_sphere(points):
        return compute_sphere((points + 1) / scales - 1)

    def get_displacements(generations):
        return np.array([generation.mean + 1 for generation in generations])

    unscaled = get_displacements(run_generations(strategy_name, compute_sphere, 8))
    scaled = get_displacements(
        run_generations(strategy_name, compute_scaled_sphere, 8, "algo.scale_noise=true")
    )
    assert np.abs(unscaled[-1]).min() > 0
    np.testing.assert_allclose(scaled, unscaled * scales, atol=1e-4)


@pytest.mark.parametrize(("hidden_size", "scale"), [(5, 1), (100, 250 / 501), (1000, 0.15)])
def test_tuned_es_step_shrinks_with_parameter_count(hidden_size, scale):
    overrides = [f"network.hidden=[{hidden_size}]", "env.max_episode_steps=9"]
    (row,) = train_quickly("es", "pendulum", *overrides, "stop.max_iterations=1").metrics
    weight_count = 4 * hidden_size
    bias_count = hidden_size + 1
    # Adam's first step moves each parameter by the learning rate.
    expected_norm = 0.05 * scale * np.sqrt(weight_count + bias_count / 16)
    assert row["es_step_norm"] == pytest.approx(expected_norm, rel=1e-3)


@pytest.mark.parametrize("strategy_name", STRATEGIES)
def test_strategy_minimizes_sphere(strategy_name):
    *_, last_generation = run_generations(strategy_name, compute_sphere, 600)
    assert compute_sphere(last_generation.mean) < DIMENSION / 100


@pytest.mark.parametrize("strategy_name", STRATEGIES)
@pytest.mark.parametrize("algorithm", mark_slow_except(["es"], ["es", "es_ppo"]))
def test_strategy_resumes_exactly(algorithm, strategy_name):
    overrides = [*get_small_overrides(algorithm), f"algo.strategy={strategy_name}"]
    overrides += ["env.max_episode_steps=9", "optimizer.schedule=null"]
    if algorithm == "es_ppo":
        overrides.append("es_optimizer.schedule=null")
    uninterrupted = train_quickly(algorithm, "pendulum", *overrides, "stop.max_iterations=6")
    for iteration_count in (3, 6):
        budget = f"stop.max_iterations={iteration_count}"
        train_quickly(algorithm, "pendulum", *overrides, budget, run_dir="run")
    assert read_training_output("run") == read_training_output(uninterrupted.folder)
    assert all(row["es_step_norm"] > 0 for row in read_run_output("run").metrics)


def test_equal_fitness_skips_update():
    # Without the skip, sep-CMA-ES would move to the mean of the candidates.
    generations = run_generations(
        "sep_cma", lambda points: np.zeros(len(points)), 3, "algo.mirrored=false"
    )
    for generation in generations:
        assert (generation.mean == -1).all()
        assert (generation.std == np.float32(SIGMA)).all()


@pytest.mark.parametrize("strategy_name", ["null", "pgpe", "sep_cma"])
def test_update_with_tied_fitness_does_not_depend_on_candidate_order(strategy_name):
    overrides = ["algo=es", "env=pendulum", "algo.population=8", f"algo.strategy={strategy_name}"]
    if strategy_name == "null":
        overrides += ["algo.shaping=rank", "optimizer=sgd"]
    settings = compose_settings(*overrides, "workers=1")
    fitness = np.array([1.0, 1, 1, 0, 0, 0, 0, 2])
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        strategy = operators.strategy(settings.algo)
        other_strategy = operators.strategy(settings.algo)
        mean = operators.initial_parameters()
        population = strategy.ask(mean)
        update = strategy.tell(mean, population, fitness) - mean
        reversed_update = other_strategy.tell(mean, population.flip(0), fitness[::-1]) - mean
    assert update.norm() > 1e-3
    torch.testing.assert_close(reversed_update, update, atol=1e-6, rtol=1e-3)


def test_ars_does_not_move_if_its_top_directions_tie():
    def compute_costs(points):
        costs = np.zeros(len(points))
        costs[-1] = 1  # The last direction is not among the top ones, whose returns are all 0.
        return costs

    assert all(
        (generation.mean == -1).all() for generation in run_generations("ars", compute_costs, 3)
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo.strategy=ars algo.mirrored=false", "algo.mirrored=true"),
        ("algo.strategy=pgpe optimizer.lr=0.1", "optimizer.lr=0.1 would have no effect"),
        ("algo.strategy=sep_cma algo.shaping=zscore", "algo.shaping=zscore would have no effect"),
    ],
)
def test_setting_that_strategy_cannot_use_is_rejected(overrides, message):
    with pytest.raises(ConfigError, match=message):
        compose_settings("algo=es", "env=pendulum", *overrides.split())
