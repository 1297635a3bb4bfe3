"""The start-up trials of a tuning sweep."""

from itertools import islice

import numpy as np
import pytest

from hybrid_search.config.compose import compose_config
from hybrid_search.config.hydra_compat import enter_multirun
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.results.trial import TrialState
from hybrid_search.sweep.scheduling.study import OptunaStudy
from hybrid_search.sweep.space.dimension import parse_dimensions


def create_tuning_plan(*arguments):
    install_defaults()
    overrides = ["env.id=CartPole-v1", "hydra.sweeper.n_trials=40"]
    if "hydra/sweeper/sampler=random" not in arguments:
        overrides.append("hydra/sweeper/sampler=patient_tpe")
    overrides += arguments
    config = compose_config(overrides, is_multirun=True, config_name="tune")
    with enter_multirun(config) as hydra_context:
        return plan_sweep(config, hydra_context.config_loader, list(config.hydra.overrides.task))


def sample_trials(plan, count, stored_params=()):
    study = OptunaStudy(plan)
    trials = []
    for proposal in islice(study.generate_trials(dict(enumerate(stored_params))), count):
        study.finish_trial(proposal.number, TrialState.COMPLETE, 0.0)
        trials.append(proposal.params)
    return trials


@pytest.mark.parametrize(
    ("values", "choice_key", "expected_position"),
    [
        ("interval(-1.0,3.0)", 0.0, 0.25),
        ("tag(log,interval(1e-4,1.0))", 0.01, 0.5),
        ("int(interval(2,6))", 5, 0.75),
        ("8,0.5,2", 8, 1),
    ],
)
def test_position_follows_the_scale_or_the_rank(values, choice_key, expected_position):
    dimension = parse_dimensions([f"key={values}"])["key"]
    assert dimension.get_position(choice_key) == pytest.approx(expected_position)


def test_startup_trials_are_near_the_defaults_and_survive_a_restart():
    plan = create_tuning_plan("algo=ppo")
    dimensions = plan.space.get_dimensions({})

    def compute_distances_to_first(trials):
        positions = np.array(
            [
                [dimension.get_position(params[key]) for key, dimension in dimensions.items()]
                for params in trials
            ]
        )
        return np.linalg.norm(positions[1:] - positions[0], axis=1).tolist()

    startup_trials = sample_trials(plan, 20)
    random_plan = create_tuning_plan("algo=ppo", "hydra/sweeper/sampler=random")
    random_trials = sample_trials(random_plan, 40)
    assert startup_trials[0] == random_trials[0] == plan.default_params[0]
    distances = compute_distances_to_first(startup_trials)
    assert distances == sorted(distances)
    assert max(distances) < np.median(compute_distances_to_first(random_trials))
    assert sample_trials(plan, 20, startup_trials[:4]) == startup_trials
    reseeded_plan = create_tuning_plan("algo=ppo", "hydra.sweeper.sampler.seed=1")
    assert sample_trials(reseeded_plan, 2) != startup_trials[:2]


def test_each_algorithm_gets_startup_trials_if_a_dimension_excludes_the_default():
    trials = sample_trials(create_tuning_plan("algo=ppo,es", "optimizer.lr=interval(1.0,2.0)"), 25)
    assert {params["algo"] for params in trials[2:20]} == {"ppo", "es"}
    assert all(1 <= params["optimizer.lr"] <= 2 for params in trials[2:])


def test_startup_trials_are_distinct_in_a_small_space():
    overrides = ["algo=es", "algo.sigma2=0.1", "network.hidden=[]", "algo.population=16,32"]
    trials = sample_trials(create_tuning_plan(*overrides, "optimizer.lr=0.01,0.03,0.1"), 6)
    assert len({repr(sorted(params.items())) for params in trials}) == 6
