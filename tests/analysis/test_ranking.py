"""`rank_trials`, and the agreement between the report and a sweep's `results.csv`."""

import csv
import html
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from sweep_helpers import read_results, run_sweep_command

from hybrid_search import write_report
from hybrid_search.analysis.matched_seeds import rank_on_matched_seeds
from hybrid_search.analysis.ranking import (
    PREDICTED_RANKING_NOTICE,
    UNEQUAL_SEEDS_NOTICE,
    TrialRecord,
    rank_trials,
)

SWEEP_OVERRIDES = [
    "algo=es",
    "algo.population=4",
    "network.hidden=[]",
    "eval.episodes=1",
    "eval.final_episodes=2",
    "stop.max_env_steps=300",
    "hydra.sweeper.n_jobs=1",
    "hydra.sweep.dir=sweep",
]
# `tuning_paused` was stopped before its results.csv caught up with its run directories.
STORED_SWEEPS = sorted(
    path.parent
    for path in (ROOT / "tests/storage").glob("format_*/**/results.csv")
    if path.parent.name != "tuning_paused"
)


def create_record(number, scores=(), state="complete", **fields):
    return TrialRecord(
        number=number, state=state, scores=dict(enumerate(scores)), smoothed_scores=scores, **fields
    )


def test_state_takes_precedence_over_score():
    states = ["failed", "interrupted", "paused", "pruned", "complete"]
    trials = [create_record(number, [-number], state) for number, state in enumerate(states)]
    ranking = rank_trials(trials, use_smoothed_scores=False)
    assert ranking.order == [4, 3, 2, 1, 0]
    assert ranking.winner == 4


def test_unscored_trials_rank_by_rung_count_then_by_latest_intermediate_value():
    trials = [
        create_record(0, state="running"),
        create_record(1, state="paused", intermediate_values=[9]),
        create_record(2, state="paused", intermediate_values=[5, 1]),
        create_record(3, state="running", intermediate_values=[1, 2]),
        create_record(4, [-100], "paused"),
    ]
    assert rank_trials(trials, use_smoothed_scores=False).order == [4, 3, 2, 1, 0]


def test_ties_are_broken_by_params_before_trial_number():
    choices = ["adam", 10, 9, 9]
    trials = [
        create_record(number, [1], params={"key": choice}) for number, choice in enumerate(choices)
    ]
    assert rank_trials(reversed(trials), use_smoothed_scores=False).order == [2, 3, 1, 0]


@pytest.mark.parametrize(
    ("scores", "expected_order"),
    [
        # Seed 1 is easy, which must not favour the only trial that has run it.
        ([[5, 100], [6]], [1, 0]),
        # Seed 1 is hard, which must not favour the only trial that has not run it.
        ([[5], [7, -90], [6, -80]], [2, 1, 0]),
    ],
)
def test_trials_are_compared_on_the_seeds_that_they_share(scores, expected_order):
    trials = [create_record(number, trial_scores) for number, trial_scores in enumerate(scores)]
    ranking = rank_trials(trials, use_smoothed_scores=True)
    assert ranking.order == expected_order
    assert ranking.notices == [UNEQUAL_SEEDS_NOTICE]


def test_trial_that_exceeded_its_step_budget_cannot_win():
    trials = [
        create_record(0, [1], steps=8200, step_budget=7500, is_default=True),
        create_record(1, [9], steps=50_000, step_budget=7500),
        create_record(2, [2], steps=8200, step_budget=7500),
    ]
    ranking = rank_trials(trials, use_smoothed_scores=True)
    assert (ranking.order, ranking.unranked) == ([2, 0, 1], {1})
    assert ranking.holdout_candidates == [2, 0]
    (notice,) = ranking.notices
    assert "trial 1 had 50,000 training steps per run under stop.max_env_steps=7500" in notice


def test_trials_with_different_budgets_are_ranked_with_a_notice():
    trials = [
        create_record(n, [n], steps=steps, step_budget=steps) for n, steps in [(0, 9), (1, 90)]
    ]
    ranking = rank_trials(trials, use_smoothed_scores=False)
    assert ranking.winner == 1
    assert "trial 1 had 90 training steps per run, and trial 0 had 9" in ranking.notices[0]


@pytest.mark.parametrize(
    ("challenger_steps", "expected_winner", "verdict_part"),
    [(104, 1, "significantly better"), (106, 0, "without a test"), (50, 1, "Unequal steps")],
)
def test_challenger_with_more_steps_gets_no_verdict(
    challenger_steps, expected_winner, verdict_part
):
    trials = [
        create_record(0, [1, 2, 3], steps=100, is_default=True),
        create_record(1, [11, 12.1, 13], steps=challenger_steps),
    ]
    ranking = rank_trials(trials, use_smoothed_scores=False, holdouts=trials)
    assert ranking.winner == expected_winner
    assert verdict_part in ranking.verdict


def test_pruned_failed_and_empty_trials_cannot_win():
    trials = [
        create_record(0, [1], "pruned"),
        create_record(1, [1], "failed", is_default=True),
        create_record(2, state="running"),
    ]
    ranking = rank_trials(trials, use_smoothed_scores=False)
    assert ranking.winner is None
    assert ranking.holdout_candidates == []


@pytest.mark.parametrize(
    ("challenger_scores", "challenger_state", "default_state", "expected_order", "verdict_part"),
    [
        ([2.0, 11.1, 20.9], "complete", "complete", [1, 0, 2], "trial 1 is significantly better"),
        ([9.0, 9.0, 21.0], "complete", "complete", [0, 1, 2], "No trial is significantly better"),
        ([50.0], "paused", "complete", [0, 1, 2], "Fewer than 2 unseen seeds"),
        ([2.0, 11.1, 20.9], "failed", "failed", [0, 1, 2], "because trial 1 failed"),
        ([0.0, 0.0, 0.0], "complete", "failed", [1, 0, 2], "The defaults failed"),
    ],
)
def test_holdout_determines_the_first_two_ranks(
    challenger_scores, challenger_state, default_state, expected_order, verdict_part
):
    trials = [create_record(0, [1], is_default=True), create_record(1, [3]), create_record(2, [2])]
    holdouts = [
        create_record(1, challenger_scores, challenger_state),
        create_record(0, [1.0, 10.0, 20.0], default_state, is_default=True),
    ]
    assert rank_trials(trials, use_smoothed_scores=False).order == [1, 2, 0]
    ranking = rank_trials(trials, use_smoothed_scores=False, holdouts=holdouts)
    assert ranking.holdout_candidates == [1, 0]
    assert ranking.order == expected_order
    assert ranking.winner == expected_order[0]
    assert verdict_part in ranking.verdict


def assert_report_matches_results_csv():
    """Report on `sweep/`, compare the order and the winner, and return the page's text."""
    scored_rows = [row for row in read_results("sweep") if row["objective"]]
    expected_order = [f"trial-{int(row['trial']):04d}" for row in scored_rows]
    page = html.unescape(write_report("sweep", axes=[]).read_text())
    with Path("report/tables/sweep_sweep_ranking.csv").open(newline="") as file:
        assert [row["Trial"] for row in csv.DictReader(file)] == expected_order

    winner = scored_rows[0]
    if winner.get("is_default") == "True" and winner.get("holdout_seeds"):
        assert "defaults win" in page
    elif "is_default" in winner and winner.get("holdout_seeds"):
        assert f"trial {winner['trial']} is significantly better" in page
    elif winner.get("holdout_seeds"):
        assert f"The winner is {expected_order[0]}" in page
    else:
        assert f"The best so far is {expected_order[0]}" in page
    return page


@pytest.mark.parametrize(
    "sweep_path", STORED_SWEEPS, ids=lambda path: str(path.relative_to(ROOT / "tests/storage"))
)
def test_report_matches_results_csv_of_stored_sweep(sweep_path, blank_figures):
    shutil.copytree(sweep_path, "sweep")
    assert_report_matches_results_csv()


def test_report_matches_results_csv_when_all_scores_tie(blank_figures):
    env_overrides = ["env.id=toy_envs:Probe-v0", "env.kwargs={length:4,reward:constant}"]
    run_sweep_command("-m", *SWEEP_OVERRIDES, *env_overrides, "algo.sigma2=0.3,0.1,0.2")
    assert len({row["objective"] for row in read_results("sweep")}) == 1
    assert [row["algo.sigma2"] for row in read_results("sweep")] == ["0.1", "0.2", "0.3"]
    assert_report_matches_results_csv()


def test_report_matches_results_csv_under_noisy_gp(blank_figures):
    process = run_sweep_command(
        "-cn",
        "tune",
        *SWEEP_OVERRIDES,
        "env.id=CartPole-v1",
        "hydra.sweeper.n_trials=8",
        "hydra.sweeper.holdout_seeds=0",
    )
    assert PREDICTED_RANKING_NOTICE in process.stdout
    scores = [float(row["objective"]) for row in read_results("sweep") if row["objective"]]
    assert scores != sorted(scores, reverse=True)
    assert_report_matches_results_csv()


@pytest.mark.slow
def test_report_matches_results_csv_after_halving_and_holdout(blank_figures):
    process = run_sweep_command(
        "-cn",
        "tune",
        *SWEEP_OVERRIDES,
        "env.id=toy_envs:Probe-v0",
        "env.kwargs={length:8,reward:match}",
        "hydra.sweeper.n_trials=8",
        "hydra.sweeper.max_env_steps=40e3",
        "hydra/sweeper/sampler=patient_tpe",
        "hydra.sweeper.halving=true",
    )
    rows = read_results("sweep")
    assert sum(bool(row["score_lower_bound"]) for row in rows) > 1
    assert sum(bool(row["holdout_seeds"]) for row in rows) == 2
    page = assert_report_matches_results_csv()
    (verdict,) = [line for line in process.stdout.splitlines() if "significantly better" in line]
    assert verdict in page


def test_single_run_does_not_decide_between_larger_samples():
    lucky_on_first_seed = {seed: -100 if seed == 0 else -900 for seed in range(8)}
    better = {seed: -300 if seed == 0 else -200 for seed in range(8)}
    samples = {"lucky": lucky_on_first_seed, "better": better, "single": {0: -250}}
    assert rank_on_matched_seeds(samples) == ["better", "lucky", "single"]
