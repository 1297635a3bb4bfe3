"""Constraints and two objectives, from the command to the files that a sweep writes."""

import dataclasses
import re
from pathlib import Path

import pytest
from sweep_helpers import (
    SWEEP_DIRECTORY,
    find_summary_files,
    load_study_trials,
    read_results,
    run_resume_command,
    run_sweep_command,
)

import hybrid_search
from hybrid_search.analysis.constraints import Feasibility
from hybrid_search.analysis.loading.results import RunCollection
from hybrid_search.analysis.report.page import Section
from hybrid_search.analysis.report.sweep_section import fill_sweep_section
from hybrid_search.analysis.report.sweep_view import load_sweep_views
from hybrid_search.analysis.status import format_status
from hybrid_search.config.compose import compose_config
from hybrid_search.config.hydra_compat import enter_multirun
from hybrid_search.errors import ConfigError
from hybrid_search.storage.policy_location import locate_policy
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.results.run_status import RunStatus
from hybrid_search.sweep.results.store import TrialStore
from hybrid_search.sweep.results.summary import SweepSummary
from hybrid_search.sweep.results.trial import Trial, TrialState
from hybrid_search.sweep.scheduling.study import OptunaStudy

SWEEP_OVERRIDES = [
    "algo=es",
    "algo.population=2",
    "env.id=trade_off_env:TradeOff-v0",
    "stop.max_iterations=2",
    "eval.final_episodes=2",
    "hydra.sweep.dir=sweep",
    "hydra.sweeper.n_jobs=1",
    "hydra.sweeper.direction=minimize",
]
BILL_OBJECTIVE = "hydra.sweeper.objective=info.bill_sum"
TWO_OBJECTIVES = "hydra.sweeper.objective=[info.bill_sum,info.discomfort_sum]"


def load_sweep_view():
    (view,) = load_sweep_views(RunCollection([SWEEP_DIRECTORY]).runs).views
    return view


def test_sweep_selects_feasible_trial_and_reranks_stored_runs_under_other_constraints():
    arguments = ["-m", *SWEEP_OVERRIDES, "env.kwargs.power=0,1,2", TWO_OBJECTIVES]
    process = run_sweep_command(*arguments, "hydra.sweeper.constraints=info.discomfort_max<=2")
    rows = read_results()
    assert [row["env.kwargs.power"] for row in rows] == ["1", "2", "0"]
    assert [row["is_feasible"] for row in rows] == ["True", "True", "False"]
    assert [row["is_pareto_optimal"] for row in rows] == ["True", "True", "False"]
    assert [float(row["objective_2"]) for row in rows] == [4, 2, 6]
    assert "Pareto front, 2 of 3 trials" in process.stdout
    assert "INFEASIBLE" not in process.stdout
    assert Path("sweep/best").readlink() == Path("trial-0001/seed-0")
    assert locate_policy("sweep/best").path.name == "policy.safetensors"
    assert load_study_trials()[0].constraints == {"info.discomfort_max<=2": 1}
    assert load_study_trials()[0].values == [0, 6]
    assert load_sweep_view().ranking.pareto_front == [1, 2]

    modification_times = [path.stat().st_mtime_ns for path in find_summary_files()]
    process = run_resume_command("sweep", "hydra.sweeper.constraints=info.discomfort_mean<=0.5")
    assert [path.stat().st_mtime_ns for path in find_summary_files()] == modification_times
    warning = "INFEASIBLE: the winner, trial 2, violates info.discomfort_mean<=0.5 (it has 1)"
    texts = [
        process.stdout,
        read_results()[0]["warning"],
        Path("sweep/best.yaml").read_text(),
        format_status(SWEEP_DIRECTORY),
        load_sweep_view().format_conclusion(),
    ]
    assert all(warning in text for text in texts)
    assert load_study_trials()[0].constraints == {"info.discomfort_mean<=0.5": 2.5}

    manifest_text = Path("sweep/sweep.json").read_text()
    process = run_resume_command("sweep", "hydra.sweeper.constraints=info.bil<=1", exit_status=2)
    assert "Did you mean info.bill?" in process.stderr
    assert Path("sweep/sweep.json").read_text() == manifest_text


def test_mistyped_metric_is_rejected_before_training():
    overrides = [*SWEEP_OVERRIDES, "env.kwargs.power=0,1", BILL_OBJECTIVE]
    with pytest.raises(ConfigError) as error:
        hybrid_search.multirun(overrides=[*overrides, "hydra.sweeper.constraints=info.comfort<=1"])
    assert "use final_return, info.bill, info.discomfort." in str(error.value)
    assert not SWEEP_DIRECTORY.exists()


@pytest.mark.slow
def test_python_sweep_with_halving_and_holdout_reports_front_and_infeasibility(caplog):
    overrides = [
        *SWEEP_OVERRIDES,
        "env.kwargs.power=0,1,2",
        "env.kwargs.waste=0,5",
        "seeds=2",
        "hydra.sweeper.halving=true",
        "hydra.sweeper.holdout_seeds=1",
        TWO_OBJECTIVES,
    ]
    constraint = "hydra.sweeper.constraints=info.discomfort_sum<="
    result = hybrid_search.multirun(overrides=[*overrides, f"{constraint}4"], quiet=True)
    assert result.is_feasible
    front = [(row["env.kwargs.power"], row["env.kwargs.waste"]) for row in result.pareto_front]
    assert front == [(1, 0), (2, 0)]
    assert result.rows[0]["holdout_is_feasible"]
    section = Section("Sweep", "sweep", "", [])
    fill_sweep_section(section, load_sweep_view())
    assert {"figures/sweep_pareto_front.pdf", "figures/sweep_constraint_1.pdf"} <= set(
        section.files
    )

    result = hybrid_search.multirun(overrides=[*overrides, f"{constraint}1"], quiet=True)
    assert not result.is_feasible
    assert not result.pareto_front
    assert result.warning in caplog.text


def create_plan(*arguments):
    install_defaults()
    overrides = ["algo=es", "algo.sigma2=0.1,0.2,0.3", "seeds=3"]
    config = compose_config([*overrides, *arguments], is_multirun=True)
    with enter_multirun(config) as hydra_context:
        return plan_sweep(config, hydra_context.config_loader, overrides)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["hydra.sweeper.objective=[info.a,info.b,info.c]"], "one metric or two different"),
        (["hydra.sweeper.objective=[info.a,bill]"], "objective=bill is unknown"),
        ([TWO_OBJECTIVES, "hydra.sweeper.direction=[minimize]"], "one entry for each"),
        (
            [TWO_OBJECTIVES, "++hydra.sweeper.pruner={_target_:optuna.pruners.MedianPruner}"],
            "only one hydra.sweeper.objective",
        ),
    ],
)
def test_invalid_objectives_are_rejected(arguments, expected_message):
    with pytest.raises(ConfigError, match=re.escape(expected_message)):
        create_plan(*arguments)


@pytest.fixture(scope="module")
def plan():
    """A grid that maximizes the return while `info.cost` is at most 1."""
    return create_plan(
        "hydra.sweeper.constraints=info.cost<=1",
        "++hydra.sweeper.pruner={_target_:optuna.pruners.MedianPruner,n_startup_trials:1}",
    )


def create_feasibility(plan, cost):
    return Feasibility(dict.fromkeys(plan.objective.constraints, cost))


def summarize_trials(plan, *trial_results):
    """Rank trials, each of which is a list with the score and the cost of each seed."""
    summary = SweepSummary(plan)
    cost_fields = ("env_steps", "total_steps", "seconds", "projected_steps", "projected_seconds")
    status = RunStatus(progress=1, intermediate_values=(), **dict.fromkeys(cost_fields, 1))
    for number, results in enumerate(trial_results):
        runs = {
            seed: dataclasses.replace(
                status, score=score, feasibility=create_feasibility(plan, cost)
            )
            for seed, (score, cost) in enumerate(results)
        }
        summary.trials[number] = Trial(
            number=number,
            params={},
            subdir=str(number),
            seeds=list(runs),
            required_seed_count=1,
            runs=runs,
        )
    summary.update_ranking()
    return summary


def test_best_run_is_the_best_feasible_run_of_the_winner(plan):
    summary = summarize_trials(plan, [(9, 1.5), (5, 0.9), (1, 0)])
    assert summary.find_best_run() == plan.directory / "0/seed-1"
    assert summary.format_warning() is None


def test_best_run_is_from_another_trial_if_no_run_of_the_winner_is_feasible(plan):
    summary = summarize_trials(plan, [(9, 2), (9, 2)], [(1, 9), (1, 0)])
    assert summary.best_trial.number == 0
    assert summary.find_best_run() == plan.directory / "1/seed-1"
    assert "best/ is a run of trial 1" in summary.format_warning()


@pytest.mark.parametrize(
    ("first_cost", "score", "cost", "is_pruned"),
    [(0, 1, 0, True), (5, 1, 0, False), (0, 99, 5, True), (5, 1, 5, False)],
)
def test_pruner_prefers_feasible_trials(plan, first_cost, score, cost, is_pruned):
    study = OptunaStudy(plan)
    proposals = study.generate_trials({})
    feasibility = create_feasibility(plan, first_cost)
    next(proposals)
    study.report_scores(0, [10] * 3, [feasibility] * 3)
    study.finish_trial(0, TrialState.COMPLETE, 10, None, feasibility)
    next(proposals)
    study.report_scores(1, [score], [create_feasibility(plan, cost)])
    assert study.should_prune(1) == is_pruned


def test_pruned_marker_holds_only_under_the_same_constraints(plan):
    TrialStore(SWEEP_DIRECTORY, plan.objective.constraints).mark_pruned(0)
    assert TrialStore(SWEEP_DIRECTORY, plan.objective.constraints).is_pruned(0)
    assert not TrialStore(SWEEP_DIRECTORY).is_pruned(0)
