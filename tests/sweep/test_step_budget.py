"""A sweep's step budget, measured by an env that counts its own `step` calls."""

import json
import re
from pathlib import Path

from counting_envs import read_step_count
from omegaconf import OmegaConf
from sweep_helpers import SWEEP_DIRECTORY, read_results, run_sweep_command

from hybrid_search import load_results


def get_overrides(log_path):
    return [
        "algo=es",
        "network.hidden=[]",
        "env.id=counting_envs:Counting-v0",
        f"env.kwargs.log_path={Path(log_path).absolute()}",
        "env.max_episode_steps=9",
        "hydra.sweep.dir=sweep",
        "hydra.sweeper.n_jobs=1",
    ]


def test_suggested_tuning_budget_suffices_and_covers_every_env_call():
    args = ["-cn", "tune", "seeds=3"]
    process = run_sweep_command(
        *args, *get_overrides("refused.log"), "hydra.sweeper.max_env_steps=3000", exit_status=2
    )
    assert not SWEEP_DIRECTORY.exists()
    budget = int(re.search(r"at least hydra.sweeper.max_env_steps=(\d+)", process.stderr)[1])

    args += [*get_overrides("steps.log"), f"hydra.sweeper.max_env_steps={budget}"]
    stdout = run_sweep_command(*args).stdout
    step_count = read_step_count("steps.log")
    assert budget / 2 < step_count <= budget
    assert f"env steps: {step_count:,} of {budget:,}" in stdout
    usage = json.loads((SWEEP_DIRECTORY / "spent.json").read_text())
    assert usage["total_env_steps"] == step_count
    assert "over 3 paired seeds" in stdout

    runs = load_results("sweep").query("state == 'finished'")
    (run_steps,) = set(runs["stop.max_env_steps"])
    assert runs["env_steps"].between(run_steps, 1.02 * run_steps).all()
    best_config = OmegaConf.load(SWEEP_DIRECTORY / "best.yaml")
    assert run_steps < best_config.stop.max_env_steps == 1e6
    assert (best_config.eval.episodes, best_config.eval.final_episodes) == ("auto", "auto")


def test_trial_whose_iteration_does_not_fit_is_excluded_without_failing_or_taking_steps():
    args = ["-m", *get_overrides("steps.log"), "algo.population=1000,4", "stop.max_env_steps=200"]
    stdout = run_sweep_command(*args).stdout
    assert "1 of 2 trials were excluded" in stdout
    rows = read_results()
    assert [(row["rank"], row["state"]) for row in rows] == [("1", "complete"), ("", "excluded")]
    assert rows[1]["total_env_steps"] == "0"
    assert not list(SWEEP_DIRECTORY.glob("trial-0000/seed-*"))

    step_count = read_step_count("steps.log")
    assert "nothing was trained" in run_sweep_command(*args).stderr
    assert read_results() == rows
    assert read_step_count("steps.log") == step_count


def test_tuning_is_refused_if_the_default_trial_does_not_fit():
    args = ["-cn", "tune", "algo=es", "preset=paper", "env=pendulum", "stop.max_env_steps=900"]
    args += ["algo.population=choice(2,5)", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=sweep"]
    process = run_sweep_command(*args, "hydra.sweeper.n_jobs=1", exit_status=2)
    assert "the default trial cannot be trained" in process.stderr
    assert not SWEEP_DIRECTORY.exists()


def test_grid_with_a_step_budget_survives_an_unknown_first_env():
    args = ["-m", "algo=es", "env=gym", "env.id=Absent-v0,CartPole-v1", "stop.max_iterations=1"]
    args += ["eval.final_episodes=1", "hydra.sweeper.max_env_steps=1e7", "hydra.sweep.dir=sweep"]
    run_sweep_command(*args, "hydra.sweeper.n_jobs=1", exit_status=3)
    assert sorted(row["state"] for row in read_results()) == ["complete", "failed"]
