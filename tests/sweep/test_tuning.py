"""Pausing, budgets and `-cn tune`, with real worker processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    PAPER_ALGORITHMS,
    compose_settings,
    get_small_overrides,
    kill_and_wait_for_workers,
    mark_slow_except,
    read_run_output,
    start_command,
    wait_until,
)
from sweep_helpers import (
    SWEEP_DIRECTORY,
    load_study_trials,
    read_comparable_results,
    read_results,
    run_resume_command,
    run_sweep_command,
)

from hybrid_search import cli, load_policy
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training
from hybrid_search.training.stopping import PauseCondition

ENV_OVERRIDE = "env.id=toy_envs:Sticky-v0"
RUN_OVERRIDES = [
    "algo=es",
    ENV_OVERRIDE,
    "algo.population=4",
    "network.hidden=[]",
    "eval.episodes=1",
    "eval.final_episodes=5",
]
SWEEP_ARGS = ["-m", *RUN_OVERRIDES, "hydra.sweep.dir=sweep"]
WEIGHT_DECAY_CONFIG = """\
# @package _global_
defaults: [es, _self_]
algo: {name: 'toy_algorithms:weight_decay_es'}
"""
TUNING_SCRIPT = """
import gymnasium as gym
import toy_envs

import hybrid_search

reward_scale = 3

def make_env():
    env = toy_envs.Probe(5, "constant")
    return gym.wrappers.TransformReward(env, lambda reward: reward_scale * reward)

overrides = ["hydra.sweeper.max_env_steps=1e5", "hydra.sweeper.n_trials=3", "seeds=2"]
result = hybrid_search.tune("es", make_env, overrides, "sweep", quiet=True)
print(result.rows[0]["trial"], result.rows[0]["holdout_objective"], result.verdict)
print(result.policy(make_env().reset()[0]) in (0, 1))

gym.register("Registered-v0", make_env)
overrides = ["env.id=Registered-v0", "algo.sigma2=0.1,0.2", "stop.max_iterations=1"]
result = hybrid_search.multirun("es", None, overrides, quiet=True)
print([row["final_return"] for row in result.rows])

reward_scale = 4
try:
    hybrid_search.tune("es", make_env, [], "sweep", quiet=True)
except hybrid_search.HybridSearchError as error:
    print(error)
"""


def read_sweep_steps():
    return json.loads((SWEEP_DIRECTORY / "spent.json").read_text())["total_env_steps"]


@pytest.mark.parametrize(
    "algorithm",
    mark_slow_except(["es", "adaptive_ppo"], [*PAPER_ALGORITHMS, "adaptive_ppo", "pbt"]),
)
def test_run_paused_at_rungs_ends_like_uninterrupted_run(algorithm):
    run_steps = 2000
    settings = compose_settings(
        f"algo={algorithm}",
        ENV_OVERRIDE,
        *get_small_overrides(algorithm),
        "compile=false",
        "workers=1",
        f"stop.max_env_steps={run_steps}",
        "eval.final_episodes=3",
    )
    uninterrupted_run = RunDirectory("uninterrupted")
    run_training(settings, uninterrupted_run, RunOptions(quiet=True))
    evaluation_steps = [
        row["env_steps"] for row in uninterrupted_run.read_metrics(required_key="eval_return")
    ]
    paused_run = RunDirectory("paused")
    for rung in (0.15, 0.4, 0.4):
        run_training(settings, paused_run, RunOptions(quiet=True, pause=PauseCondition(rung)))
        expected_steps = min(steps for steps in evaluation_steps if steps >= run_steps * rung)
        assert paused_run.read_metrics()[-1]["env_steps"] == expected_steps
        assert not paused_run.summary_path.exists()
    run_training(settings, paused_run, RunOptions(quiet=True))
    assert read_run_output(paused_run.path) == read_run_output(uninterrupted_run.path)
    expected_best_policy = uninterrupted_run.best_policy_path.read_bytes()
    assert paused_run.best_policy_path.read_bytes() == expected_best_policy


@pytest.mark.slow
def test_killed_halving_sweep_has_current_results_and_resumes_to_same_ranking():
    args = [
        *SWEEP_ARGS,
        "optimizer.lr=1e-4,0.003,0.01,0.03,0.1,0.3",
        "stop.max_env_steps=1000",
        "env.kwargs.delay=1e-4",
        "hydra.sweeper.halving=true",
        "seeds=2",
    ]
    run_sweep_command(*args, "hydra.sweep.dir=uninterrupted", "hydra.sweeper.n_jobs=3")
    with start_command(*args, "hydra.sweeper.n_jobs=1") as process:
        wait_until((SWEEP_DIRECTORY / "best.yaml").exists, process)
        kill_and_wait_for_workers(process)
    assert "paused" in {row["state"] for row in read_results()}
    run_sweep_command(*args, "hydra.sweeper.n_jobs=1")
    rows = read_comparable_results()
    # The finalists' seed counts may depend on the job count, so only the others are compared.
    assert rows[2:] == read_comparable_results("uninterrupted")[2:]
    assert [row["state"] for row in rows] == ["complete"] * 2 + ["paused"] * 4
    study_states = sorted(trial.state.name for trial in load_study_trials())
    assert study_states == ["COMPLETE"] * 2 + ["PRUNED"] * 4
    best_subdir = f"trial-000{rows[0]['trial']}/seed-0"
    expected_output = read_run_output(f"uninterrupted/{best_subdir}")
    assert read_run_output(SWEEP_DIRECTORY / best_subdir) == expected_output

    run_resume_command("sweep", "hydra.sweeper.halving=false")
    assert {(row["state"], row["seeds"]) for row in read_results()} == {("complete", "2")}


@pytest.mark.slow
def test_launcher_job_pauses_and_is_promoted():
    run_sweep_command(
        *SWEEP_ARGS,
        "stop.max_env_steps=600",
        "seeds=1",
        "hydra.sweeper.halving=true",
        "hydra.sweeper.rungs=[0.5]",
        "hydra/launcher=submitit_local",
    )
    assert len(list(SWEEP_DIRECTORY.glob(".submitit/*/*_submitted.pkl"))) == 2
    settings = compose_settings(*RUN_OVERRIDES, "stop.max_env_steps=600")
    single_run = run_training(settings, RunDirectory("single"))
    assert read_run_output(SWEEP_DIRECTORY / "best") == read_run_output(single_run.path)


@pytest.mark.slow
def test_tuning_beats_poor_defaults_within_step_budget_and_can_be_extended():
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/weight_decay_es.yaml").write_text(WEIGHT_DECAY_CONFIG)
    args = [
        "-cn",
        "tune",
        "algo=weight_decay_es",
        "preset=classic",
        "env.id=toy_envs:Probe-v0",
        "env.kwargs={length:8,reward:match}",
        "network.hidden=[]",
        "optimizer.lr=0.3",
        "stop.max_env_steps=600",
        "eval.episodes=1",
        "eval.final_episodes=20",
        "hydra.sweep.dir=sweep",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.n_trials=8",
    ]
    stdout = run_sweep_command(*args, "hydra.sweeper.max_env_steps=50e3").stdout
    spent_steps = read_sweep_steps()
    assert 20e3 < spent_steps <= 50e3
    rows = read_results()
    winner, defaults = rows[:2]
    verdict = f"trial {winner['trial']} is significantly better than the defaults"
    assert verdict in stdout
    assert defaults["trial"] == "0"
    assert defaults["is_default"] == "True"
    assert defaults["algo.retention"] == "0.0"
    assert min(int(winner["holdout_seeds"]), int(defaults["holdout_seeds"])) >= 3
    assert float(winner["holdout_objective"]) > float(defaults["holdout_objective"])
    assert f"retention: {winner['algo.retention']}" in (SWEEP_DIRECTORY / "best.yaml").read_text()
    assert f"trial-{int(winner['trial']):04d}" in str((SWEEP_DIRECTORY / "best").resolve())
    assert load_policy(SWEEP_DIRECTORY / "best")([1.0, 1.0]) == 1
    cli.main(["report", "sweep"])
    assert verdict in Path("report/index.html").read_text()

    assert "nothing was trained" in run_sweep_command(*args).stderr
    assert read_results() == rows
    run_resume_command("sweep", "hydra.sweeper.max_env_steps=90e3", "hydra.sweeper.n_trials=12")
    assert spent_steps < read_sweep_steps() <= 90e3
    assert len(read_results()) > len(rows)


@pytest.mark.slow
def test_script_tunes_env_factory_and_keeps_unbeaten_defaults():
    Path("script.py").write_text(TUNING_SCRIPT)
    process = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr
    winner_line, is_action_valid, final_returns, error_message = process.stdout.splitlines()
    assert winner_line.startswith("0 15.0 No trial is significantly better than the defaults")
    assert is_action_valid == "True"
    assert final_returns == "[15.0, 15.0]"
    assert "on another env" in error_message
    assert "sigma2: 0.01\n" in (SWEEP_DIRECTORY / "best.yaml").read_text()


@pytest.mark.slow
def test_timeout_pauses_long_runs_and_is_stored():
    args = [*SWEEP_ARGS, "algo.sigma2=0.1,0.2", "stop.max_env_steps=1e12"]
    with start_command(*args, "checkpoint.every_seconds=0") as process:
        wait_until(lambda: any(SWEEP_DIRECTORY.glob("*/*/checkpoint.safetensors")), process)
        kill_and_wait_for_workers(process)
    # The timeout counts from the start of the process, so the command needs a new one.
    stdout = run_sweep_command(*args, "hydra.sweeper.timeout=8", env=os.environ).stdout
    assert "No run could finish" in stdout
    assert {row["state"] for row in read_results()} == {"paused"}
    assert "Keeping the stored hydra.sweeper.timeout=8" in run_sweep_command(*args).stderr


@pytest.mark.slow
def test_sweep_with_budget_stops_after_20_consecutive_failed_trials():
    process = run_sweep_command(
        *SWEEP_ARGS,
        "algo.sigma2=interval(0.1,1.0)",
        "hydra/sweeper/sampler=random",
        "hydra.sweeper.max_env_steps=1e9",
        "hydra.sweeper.n_jobs=1",
        exit_status=3,
        env=os.environ | {"TOY_FAILURE": "raise"},
    )
    assert "20 of 20 trials failed" in process.stderr
