"""Successive halving, its budget and the holdout decision, on synthetic learning curves."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from hybrid_search.analysis.objectives import Objective
from hybrid_search.analysis.ranking import (
    compare_with_defaults,
    compute_lower_bounds,
    compute_paired_interval,
)
from hybrid_search.sweep.results.run_status import (
    EvaluationCurve,
    RunStatus,
    compute_intermediate_values,
)
from hybrid_search.sweep.results.trial import Trial
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.halving import SuccessiveHalvingScheduler, compute_rung_quotas

RUN_STEPS = 1000
SEED_COUNT = 5
FINAL_RETURN = Objective("final_return", RUN_STEPS)
RUNGS = [0.15, 0.4]
INTERVAL_COUNT = 20
PROGRESS = np.arange(INTERVAL_COUNT + 1) / INTERVAL_COUNT


class SearchResult(NamedTuple):
    trials: list[Trial]
    budget: Budget

    @property
    def first_run_progress(self):
        return [trial.get_progress(0) for trial in self.trials]


def simulate_run(returns, target_progress):
    """Return the status of a run with the evaluations `returns`, trained to `target_progress`."""
    evaluation_count = round(INTERVAL_COUNT * target_progress) + 1
    curve = EvaluationCurve(PROGRESS[:evaluation_count], returns[:evaluation_count])
    is_finished = target_progress == 1
    score = returns[-1] if is_finished else None
    steps = round(RUN_STEPS * target_progress)
    return RunStatus(
        progress=target_progress,
        intermediate_values=compute_intermediate_values(
            FINAL_RETURN, RUNGS, curve, is_finished=is_finished
        ),
        env_steps=steps,
        total_steps=steps,
        seconds=1,
        projected_steps=RUN_STEPS,
        projected_seconds=1,
        score=score,
        final_return=score,
        smoothed_score=score,
    )


def simulate_search(
    get_returns,
    *,
    trial_count=math.inf,
    max_steps=math.inf,
    job_count=1,
    holdout_seed_count=0,
    rng=None,
    has_default_trial=False,
):
    """Run the scheduler on `get_returns(trial_number, seed)`. `rng` chooses which job ends next."""
    trials = []
    budget = Budget(max_steps, train_steps_per_run=RUN_STEPS)
    budget.reserve_holdout([None, None], holdout_seed_count, is_fixed=True)

    def create_trial():
        trial = Trial(
            number=len(trials),
            params={},
            subdir="",
            seeds=list(range(SEED_COUNT)),
            required_seed_count=1,
            is_default=has_default_trial and not trials,
        )
        trials.append(trial)
        return trial

    study = SimpleNamespace(finish_trial=lambda *_: None)
    scheduler = SuccessiveHalvingScheduler(
        create_trial, budget, study, FINAL_RETURN, RUNGS, trial_count
    )
    in_flight = []
    while True:
        while len(in_flight) < job_count and (request := scheduler.get_next_request()):
            request.trial.in_flight[request.seed] = request.target_progress
            budget.on_job_start(request)
            in_flight.append(request)
        if not in_flight:
            return SearchResult(trials, budget)
        request = in_flight.pop(rng.integers(len(in_flight)) if rng else 0)
        trial = request.trial
        status = simulate_run(get_returns(trial.number, request.seed), request.target_progress)
        budget.update_run(trial.runs.get(request.seed), status)
        trial.runs[request.seed] = status
        del trial.in_flight[request.seed]
        budget.on_job_end(request, train_seconds=0)
        scheduler.on_trial_result(trial)


def sample_noisy_returns(trial_number, seed):
    mean_slope = np.random.default_rng(trial_number).normal()
    rng = np.random.default_rng([trial_number, seed])
    return PROGRESS * (mean_slope + 0.5 * rng.normal()) + 0.02 * rng.normal(size=len(PROGRESS))


def test_rung_quotas_are_inversely_proportional_to_progress():
    assert compute_rung_quotas(RUNGS, run_budget=math.inf, trial_count=20) == [20, 8, 3]
    assert compute_rung_quotas(RUNGS, run_budget=8, trial_count=math.inf) == [17, 6, 2]
    assert compute_rung_quotas(RUNGS, run_budget=100, trial_count=8) == [8, 4, 2]
    assert compute_rung_quotas(RUNGS, run_budget=math.inf, trial_count=1) == [1, 1, 1]


@pytest.mark.parametrize("job_count", [2, 7, 64])
def test_promotion_is_independent_of_job_count_and_completion_order(job_count):
    expected = simulate_search(sample_noisy_returns, trial_count=20).first_run_progress
    assert [expected.count(milestone) for milestone in (0.15, 0.4, 1)] == [12, 5, 3]
    rng = np.random.default_rng(job_count)
    result = simulate_search(sample_noisy_returns, trial_count=20, job_count=job_count, rng=rng)
    assert result.first_run_progress == expected


@pytest.mark.parametrize("seed", range(12))
def test_search_uses_most_of_step_budget_and_leaves_holdout_reservation(seed):
    rng = np.random.default_rng(seed)
    max_steps = rng.integers(12_000, 60_000)
    job_count = rng.choice([1, 2, 16])
    holdout_seed_count = rng.integers(3)
    result = simulate_search(
        sample_noisy_returns,
        max_steps=max_steps,
        job_count=job_count,
        holdout_seed_count=holdout_seed_count,
        rng=rng,
    )
    spent_steps = sum(run.total_steps for trial in result.trials for run in trial.runs.values())
    assert result.budget.spent_steps == spent_steps
    reserved_steps = 2200 * holdout_seed_count  # Two candidates, with a safety factor of 1.1.
    # Seed allocation may end early, and leave its 30% of the budget unused.
    assert 0 <= max_steps - reserved_steps - spent_steps < RUN_STEPS + 0.3 * max_steps
    assert result.first_run_progress.count(1) >= 2


def test_seeds_are_allocated_to_finalists_with_overlapping_intervals():
    final_returns = [9.9, 10.0, 2.0, *[0.0] * 17]

    def get_returns(trial_number, seed):
        return PROGRESS * (final_returns[trial_number] + 0.3 * (-1) ** (seed + trial_number))

    trials = simulate_search(get_returns, trial_count=20).trials
    assert [len(trial.scores) for trial in trials[:4]] == [5, 5, 1, 0]


def test_improving_run_is_promoted_over_run_that_plateaued_early():
    # At the second rung, trials 0 to 2 have had a return of 1 since their first evaluation, and
    # trial 3 has just risen from 0 to 1.5. Three of the four can be promoted.
    def get_returns(trial_number, seed):
        if trial_number < 3:
            return np.minimum(PROGRESS * 20, 1)
        if trial_number == 3:
            return np.maximum(0, PROGRESS - 0.25) * 10
        return -PROGRESS

    result = simulate_search(get_returns, trial_count=20)
    assert result.first_run_progress[:4] == [1, 1, 0.4, 1]
    assert result.trials[2].intermediate_values == pytest.approx((1, 1))
    assert result.trials[3].intermediate_values == pytest.approx((0, 1.5))


@pytest.mark.parametrize("job_count", [1, 4])
def test_default_trial_finishes_within_the_quota_despite_slow_start(job_count):
    def get_returns(trial_number, seed):
        if trial_number == 0:
            return np.maximum(0, PROGRESS - 0.5) * 100
        return PROGRESS * trial_number

    result = simulate_search(get_returns, trial_count=20, job_count=job_count)
    assert result.first_run_progress[0] == 0.15
    result = simulate_search(
        get_returns, trial_count=20, job_count=job_count, has_default_trial=True
    )
    assert result.first_run_progress == [1, *[0.15] * 12, *[0.4] * 5, 1, 1]


def test_intermediate_value_ignores_evaluations_after_its_rung():
    full_curve = EvaluationCurve(PROGRESS, 10 * PROGRESS)
    values = compute_intermediate_values(FINAL_RETURN, RUNGS, full_curve, is_finished=True)
    assert values == pytest.approx((1.5, 4))
    partial_curve = EvaluationCurve(PROGRESS[:6], 10 * PROGRESS[:6])
    values = compute_intermediate_values(FINAL_RETURN, RUNGS, partial_curve, is_finished=False)
    assert values == pytest.approx((1.5,))


def test_long_iterations_gain_nothing_from_passing_the_rung():
    short_iterations = EvaluationCurve(PROGRESS, 10 * PROGRESS)
    one_iteration = EvaluationCurve(np.array([0.0, 1.0]), np.array([0.0, 9.0]))
    values = [
        compute_intermediate_values(FINAL_RETURN, [0.4], curve, is_finished=True)[0]
        for curve in (short_iterations, one_iteration)
    ]
    assert values == pytest.approx([4, 3.6])


def test_budget_keeps_a_margin_for_a_run_whose_episodes_reach_the_time_limit():
    for step_bound, is_expected_to_fit in ((RUN_STEPS, True), (2 * RUN_STEPS, False)):
        budget = Budget(10 * RUN_STEPS, step_bound_per_run=step_bound)
        for _ in range(9):
            budget.update_run(None, simulate_run(PROGRESS, 1))
        assert budget.is_new_trial_within_budget() == is_expected_to_fit


def test_intermediate_value_depends_on_the_objective():
    value = Objective("return_auc", 1).compute_intermediate_value(PROGRESS[:4], 10 * PROGRESS[:4])
    assert value == pytest.approx(0.05 * (0 + 0.5 + 1) + 0.85 * 1.5)
    cost_objective = Objective("info.cost", 1, minimizes=True)
    curve = EvaluationCurve(PROGRESS[:3], np.array([np.nan, 7, np.nan]))
    assert compute_intermediate_values(cost_objective, [0.1], curve, is_finished=False) == (-7,)


def test_smoothed_score_prefers_run_that_stayed_at_maximum_return():
    assert FINAL_RETURN.compute_smoothed_score(500, np.array([9, 9, 500, 500])) == 500
    assert FINAL_RETURN.compute_smoothed_score(500, np.array([500, 500, 100, 500])) == 400
    steps_to_target = Objective("steps_to_target", RUN_STEPS)
    assert steps_to_target.compute_smoothed_score(300, np.array([9, 500])) == -300


def test_lower_bound_ranks_several_good_seeds_above_one_outlier():
    one_seed_bound, five_seed_bound = compute_lower_bounds([[10.2], [9, 11, 10, 9, 11]])
    assert five_seed_bound > one_seed_bound


def test_paired_interval_matches_scipy():
    first_scores = [3.0, 5, 4.5, 9]
    second_scores = [1.0, 2, 2.5, 8]
    expected = stats.ttest_rel(first_scores, second_scores).confidence_interval(0.9)
    estimate = compute_paired_interval(np.subtract(first_scores, second_scores))
    assert (estimate.low, estimate.high) == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_holdout_comparison_has_5_percent_false_positive_rate_and_detects_large_gain(seed_count):
    score_pairs = np.random.default_rng(seed_count).normal(size=(2000, 2, seed_count))

    def compute_win_rate(true_difference):
        decisions = [
            compare_with_defaults(
                "trial 1",
                dict(enumerate(challenger_scores + true_difference)),
                dict(enumerate(default_scores)),
            )
            for challenger_scores, default_scores in score_pairs
        ]
        return np.mean([decision.challenger_wins for decision in decisions])

    assert 0.035 < compute_win_rate(0) < 0.065
    assert compute_win_rate(10) > 0.8
