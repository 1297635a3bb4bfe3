"""The settings that the tuned hybrids add to the paper's, and population based training."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from helpers import (
    compose_settings,
    create_context_from_settings,
    create_operators,
    get_small_overrides,
    mark_slow_except,
    read_training_output,
    train_quickly,
)

from hybrid_search.algorithms.registry import ALGORITHMS

FITNESS_LIMITED_ALGORITHMS = ["es_ppo", "max_ppo", "alt_ppo", "pbt"]
EPISODE_LENGTH = 30


@contextmanager
def open_algorithm(name, *overrides):
    """Yield a small instance of the algorithm on Pendulum, its context and the run's settings."""
    settings = compose_settings(
        f"algo={name}", "env=pendulum", "workers=1", *get_small_overrides(name), *overrides
    )
    with closing(create_context_from_settings(settings)) as context:
        algorithm = create_operators(context, settings).create_algorithm(ALGORITHMS[name])
        yield algorithm, context, settings


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", FITNESS_LIMITED_ALGORITHMS)
def test_fitness_steps_match_max_fitness_step_fraction(algorithm):
    overrides = [*get_small_overrides(algorithm), f"env.max_episode_steps={EPISODE_LENGTH}"]
    overrides += ["algo.max_fitness_step_fraction=0.2", "stop.max_env_steps=5e3"]
    metrics = train_quickly(algorithm, "pendulum", *overrides).metrics
    evaluation_count = sum("population_mean" in row for row in metrics)
    fitness_steps = 2 * EPISODE_LENGTH * evaluation_count
    assert fitness_steps == pytest.approx(0.2 * metrics[-1]["env_steps"], abs=100)


@pytest.mark.parametrize(
    "algorithm", mark_slow_except(["es_ppo", "pbt"], FITNESS_LIMITED_ALGORITHMS)
)
def test_run_resumes_exactly_while_fitness_evaluation_is_deferred(algorithm):
    overrides = [*get_small_overrides(algorithm), f"env.max_episode_steps={EPISODE_LENGTH}"]
    overrides += ["algo.max_fitness_step_fraction=0.1", "algo.reuse_rollouts=3"]
    overrides += ["optimizer.schedule=null", "algo.max_clip_fraction=1e-3", "optimizer.lr=0.02"]
    if algorithm in ("es_ppo", "alt_ppo"):
        overrides += ["es_optimizer.schedule=null"]
    uninterrupted = train_quickly(algorithm, "pendulum", *overrides, "stop.max_iterations=20")
    assert "population_mean" not in uninterrupted.metrics[2]
    assert sum("population_mean" in row for row in uninterrupted.metrics) > 1
    for iteration_count in (3, 20):
        budget = f"stop.max_iterations={iteration_count}"
        train_quickly(algorithm, "pendulum", *overrides, budget, run_dir="extended")
    assert read_training_output("extended") == read_training_output(uninterrupted.folder)


@pytest.mark.parametrize("apply_mean_update", [True, False])
def test_apply_mean_update_moves_mean_by_average_ppo_update(apply_mean_update):
    overrides = ["algo.shaping=zscore", "es_optimizer.lr=1e-9"]
    overrides += [f"algo.apply_mean_update={apply_mean_update}"]
    with open_algorithm("es_ppo", *overrides) as (algorithm, context, _):
        mean = context.sample_initial_params()
        next_mean = algorithm.iterate(mean)
    trained_mean = algorithm.population.samples.mean(0, keepdim=True)
    assert (trained_mean - mean).abs().max() > 1e-3
    torch.testing.assert_close(next_mean, trained_mean if apply_mean_update else mean)


def test_pbt_replaces_worst_member_by_perturbed_copy_of_best():
    overrides = ["algo.population=4", "algo.exploit_every=9", "algo.reuse_rollouts=2"]
    with open_algorithm("pbt", *overrides) as (algorithm, context, _):
        context.begin_iteration(0)
        algorithm.iterate(algorithm.member_params[:1])
        previous_params = algorithm.member_params.clone()
        previous_factors = algorithm.hyperparam_factors.copy()
        algorithm.exploit_and_explore(np.array([2.0, 0, 1, 3]))
        learner_states = [learner.state_dict() for learner in algorithm.learners]

    assert len(previous_params.unique(dim=0)) == len(np.unique(previous_factors, axis=0)) == 4
    assert torch.equal(algorithm.member_params, previous_params[[0, 3, 2, 3]])
    factors = algorithm.hyperparam_factors
    assert np.array_equal(factors[[0, 2, 3]], previous_factors[[0, 2, 3]])
    assert set((factors[1] / previous_factors[3]).round(6)) <= {0.8, 1.2}
    for part, key in [
        ("optimizer", "moment1"),
        ("reward_stats", "moments"),
        ("history", "rewards"),
    ]:
        best_value = learner_states[3][part][key]
        assert np.array_equal(learner_states[1][part][key], best_value)
        assert not np.array_equal(learner_states[2][part][key], best_value)


def test_pbt_member_trains_with_its_own_hyperparameters():
    with open_algorithm("pbt") as (algorithm, context, settings):
        algorithm.hyperparam_factors[1] = 0.5, 2, 0.25, 1
        algorithm.train_member(1)
    assert context.metrics.values["lr"] == settings.optimizer.lr / 2
    assert context.metrics.values["gamma"] == pytest.approx(1 - 2 * (1 - settings.algo.gamma))
    assert algorithm.learners[1].variables["clip"] == pytest.approx(0.05)
