"""The sampler `noisy_gp`: its model, its ranking and its choice of runs."""

import math

import numpy as np
import pytest

from hybrid_search.analysis import score_model
from hybrid_search.analysis.constraints import Feasibility, parse_constraints
from hybrid_search.analysis.ranking import rank_trials
from hybrid_search.analysis.statistics.gaussian_process import GaussianBelief
from hybrid_search.analysis.trial_record import TrialRecord
from hybrid_search.config.compose import compose_config
from hybrid_search.config.hydra_compat import enter_multirun
from hybrid_search.errors import ConfigError
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.results.run_status import RunStatus
from hybrid_search.sweep.results.summary import SweepSummary
from hybrid_search.sweep.results.trial import Trial
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.noisy_gp import NoisyGpScheduler

RUN_STEPS = 1000


def create_plan(*arguments):
    install_defaults()
    overrides = ["env.id=CartPole-v1", "hydra.sweeper.max_env_steps=1e9", *arguments]
    config = compose_config(overrides, is_multirun=True, config_name="tune")
    with enter_multirun(config) as hydra_context:
        return plan_sweep(config, hydra_context.config_loader, list(config.hydra.overrides.task))


def simulate_search(plan, run_count, get_result, job_count=1):
    """Run the scheduler. `get_result(offsets)` gives `RunStatus` fields, or None for a failure."""
    summary = SweepSummary(plan)
    budget = Budget(run_count * RUN_STEPS, train_steps_per_run=RUN_STEPS)

    def create_trial(params):
        number = len(summary.trials)
        summary.trials[number] = Trial(
            number=number,
            params=params,
            subdir="",
            seeds=plan.seeds,
            required_seed_count=1,
            is_default=number == 0,
            offsets=plan.compute_offsets(params),
        )
        return summary.trials[number]

    scheduler = NoisyGpScheduler(plan, summary.trials, create_trial, budget)
    requests = []
    while True:
        while len(requests) < job_count and (request := scheduler.get_next_request()):
            request.trial.in_flight[request.seed] = 1.0
            budget.on_job_start(request)
            requests.append(request)
        if not requests:
            summary.update_ranking()
            return summary
        request = requests.pop(0)
        trial = request.trial
        del trial.in_flight[request.seed]
        budget.on_job_end(request, 0)
        result = get_result(trial.offsets)
        if result is None:
            trial.failures[request.seed] = "diverged"
            budget.spent_steps += RUN_STEPS
            continue
        trial.runs[request.seed] = RunStatus(
            progress=1.0,
            intermediate_values=(),
            env_steps=RUN_STEPS,
            total_steps=RUN_STEPS,
            seconds=1,
            projected_steps=RUN_STEPS,
            projected_seconds=1,
            **result,
        )
        budget.update_run(None, trial.runs[request.seed])


def create_record(number, offset, scores):
    return TrialRecord(
        number=number,
        state="complete",
        scores=dict(enumerate(scores)),
        offsets={"x": offset},
        is_default=offset == 0,
    )


def test_posterior_equals_the_closed_form():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(5, 5))
    prior = GaussianBelief(mean=rng.normal(size=5), covariance=factor @ factor.T)
    indices = np.array([0, 3, 3])
    values = rng.normal(size=3)
    shared_noise = 0.1 * np.ones((3, 3))
    posterior = prior.condition_on(
        indices, values, shared_noise=shared_noise, noise_variances=[0.4]
    )
    cross = prior.covariance[:, indices]
    gain = cross @ np.linalg.inv(cross[indices] + shared_noise + 0.4 * np.eye(3))
    assert posterior.mean == pytest.approx(prior.mean + gain @ (values - prior.mean[indices]))
    assert posterior.covariance == pytest.approx(prior.covariance - gain @ cross.T)


def test_knowledge_gradient_of_two_points_equals_a_simulation():
    covariance = np.array([[1.0, 0.3], [0.3, 2.0]])
    belief = GaussianBelief(mean=np.array([0.5, 0.0]), covariance=covariance, noise_variance=0.5)
    deviations = np.random.default_rng(0).normal(scale=math.sqrt(2.5), size=200_000)
    new_means = belief.mean + np.outer(deviations, covariance[1] / 2.5)
    expected_gain = new_means.max(axis=1).mean() - 0.5
    assert belief.compute_knowledge_gradients()[1] == pytest.approx(expected_gain, abs=0.005)


def test_lucky_run_among_poor_neighbours_is_not_the_challenger():
    trials = [
        create_record(0, 0.0, [5, 6, 4]),
        create_record(1, 0.4, [8, 7, 9]),
        create_record(2, -0.4, [10]),
        create_record(3, -0.35, [1]),
        create_record(4, -0.45, [0]),
    ]
    assert rank_trials(trials, use_smoothed_scores=False).holdout_candidates == [1, 0]


def test_many_seeds_outweigh_the_prior_and_a_close_neighbour():
    rng = np.random.default_rng(0)
    trials = [
        create_record(number, offset, rng.normal(mean, 1, 40))
        for number, (offset, mean) in enumerate([(0.0, 0), (0.02, 1), (0.04, 0)])
    ]
    assert rank_trials(trials, use_smoothed_scores=False).winner == 1


def test_large_sweep_models_its_best_trials_and_ranks_all():
    offsets = np.linspace(0, 1, 3 * score_model.MAX_MODELED_RUNS)
    trials = [create_record(number, offset, [offset]) for number, offset in enumerate(offsets)]
    modeled_numbers = [trial.number for trial in score_model.select_modeled_trials(trials)]
    assert len(modeled_numbers) == score_model.MAX_MODELED_RUNS
    assert modeled_numbers[0] == 0
    order = rank_trials(trials, use_smoothed_scores=False).order
    assert offsets[order[0]] > 0.95
    assert order[-1] == 1


@pytest.mark.parametrize("job_count", [1, 4])
def test_search_follows_a_noisy_trend_within_its_budget(job_count):
    rng = np.random.default_rng(0)

    def get_result(offsets):
        return {"score": offsets.get("optimizer.lr", 0) + rng.normal(0, 0.1)}

    summary = simulate_search(create_plan("algo=ppo"), 20, get_result, job_count)
    assert sum(len(trial.runs) for trial in summary.trials.values()) == 20
    assert summary.trials[0].offsets == {}
    assert summary.best_trial.offsets["optimizer.lr"] > 0.3


def test_defaults_win_if_all_scores_are_equal():
    summary = simulate_search(create_plan("algo=ppo"), 10, lambda _: {"score": 500.0})
    assert summary.best_trial.is_default


def test_failed_trial_lowers_the_prediction_of_its_neighbour():
    failed_trial = TrialRecord(number=1, state="failed", offsets={"x": 0.4})
    trials = [create_record(0, 0.0, [1, 2]), failed_trial]
    trials += [create_record(2, 0.35, []), create_record(3, -0.35, [])]
    near_mean, far_mean = score_model.fit_score_model(trials).mean[2:]
    assert near_mean < far_mean - 0.1  # They are equal without the failure.


def test_search_continues_after_failures():
    def get_result(offsets):
        offset = offsets.get("optimizer.lr", 0)
        return None if offset > 0.1 else {"score": -abs(offset)}

    summary = simulate_search(create_plan("algo=ppo"), 24, get_result)
    assert summary.failed_trials
    finished_count = sum(len(trial.runs) for trial in summary.trials.values())
    assert finished_count + len(summary.failed_trials) == 24
    assert summary.best_trial.is_healthy


def test_search_finds_the_best_feasible_region_if_the_defaults_are_infeasible():
    (constraint,) = parse_constraints("info.cost<=-0.2")

    def get_result(offsets):
        offset = offsets.get("optimizer.lr", 0)
        return {"score": offset, "feasibility": Feasibility({constraint: offset})}

    summary = simulate_search(create_plan("algo=ppo"), 24, get_result)
    assert -0.35 < summary.best_trial.offsets["optimizer.lr"] <= -0.2


def test_two_objectives_spread_the_search_over_both_ends_of_the_front():
    plan = create_plan("algo=ppo", "hydra.sweeper.objective=[info.a,info.b]")

    def get_result(offsets):
        offset = offsets.get("optimizer.lr", 0)
        return {"score": offset, "secondary_score": -offset}

    front = simulate_search(plan, 24, get_result).pareto_front
    offsets = np.array([trial.offsets.get("optimizer.lr", 0) for trial in front])
    assert min((offsets < -0.25).sum(), (offsets > 0.25).sum()) >= 4


def test_each_algorithm_is_tried_with_its_defaults_first():
    plan = create_plan("algo=ppo,es")
    summary = simulate_search(plan, 16, lambda offsets: {"score": offsets.get("algo=es", 0)})
    assert [summary.trials[number].params for number in (0, 1)] == plan.default_params
    assert summary.trials[1].offsets == {"algo=es": 0.5, "algo=ppo": -0.5}
    assert summary.best_trial.params["algo"] == "es"


def test_search_of_a_small_space_ends_without_repeating_a_trial():
    fixed = ["algo=es", "algo.sigma2=0.1", "network.hidden=[]", "optimizer.lr=0.05"]
    rng = np.random.default_rng(0)
    plan = create_plan(*fixed, "algo.population=8,16,32")
    summary = simulate_search(plan, 1000, lambda _: {"score": rng.normal()})
    populations = [trial.params["algo.population"] for trial in summary.trials.values()]
    assert sorted(populations) == [8, 16, 32]


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("hydra.sweeper.halving=true", "halving does not apply.*sampler=patient_tpe"),
        ("hydra.sweeper.rungs=[0.1]", "rungs does not apply.*halving=true"),
        ("hydra.sweeper.sampler.seed=-1", "sampler.seed"),
    ],
)
def test_settings_of_another_search_are_rejected(override, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        create_plan("algo=ppo", override)


@pytest.mark.parametrize(
    ("dimension", "scores"),
    [
        ("optimizer.lr=1e-4,1e-3,1e-2", [60, 100, 60]),
        ("algo.gamma=0.8,0.9,0.95,0.97,0.995,0.999,0.9999", [0, 10, 20, 30, 40, 100, 0]),
    ],
)
def test_isolated_best_choice_gets_all_seeds_and_wins(dimension, scores):
    key, values = dimension.split("=")
    plan = create_plan(
        "algo=ppo", "hydra.sweeper.tune=false", "hydra.sweeper.params=null", dimension
    )
    score_by_offsets = {
        repr(plan.compute_offsets({key: float(value)})): score
        for value, score in zip(values.split(","), scores, strict=True)
    }
    assert "{}" not in score_by_offsets or key == "algo.gamma"
    summary = simulate_search(plan, 100, lambda offsets: {"score": score_by_offsets[repr(offsets)]})
    assert summary.best_trial.scores == [100] * len(plan.seeds)
