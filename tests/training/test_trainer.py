"""Stop rules, evaluation, env factories and progress output of the training loop."""

import os
import pty
import subprocess
import termios
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import (
    RUN_COMMAND,
    compose_settings,
    get_small_overrides,
    read_training_output,
    run_plain_episodes,
    train_quickly,
)

import hybrid_search
from hybrid_search import load_policy
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.training.stopping import StopRule

SMALL_PPO = get_small_overrides("ppo")
STICKY_PPO = ["env.id=toy_envs:Sticky-v0", *SMALL_PPO, "optimizer.schedule=null"]
STEPS_PER_ITERATION = 40


def get_evaluated_steps(rows):
    return [row["env_steps"] for row in rows if "eval_return" in row]


def test_target_return_must_be_reached_on_consecutive_evaluations():
    rule = StopRule(compose_settings("stop.target_streak=2").stop)
    reasons = []
    for eval_return in (200, 199, 200, 201):
        rule.update({"iteration": 1, "env_steps": 1, "seconds": 0, "eval_return": eval_return})
        reasons.append(rule.reason)
    assert reasons == [None, None, None, "target_return"]


def test_step_budget_and_time_budget_stop_the_run():
    overrides = [*SMALL_PPO, "stop.max_iterations=null"]
    summary = train_quickly("ppo", "cartpole", *overrides, "stop.max_env_steps=1e2").summary
    assert summary["stop_reason"] == "max_env_steps"
    assert summary["env_steps"] == 120
    summary = train_quickly("ppo", "cartpole", *overrides, "stop.max_seconds=1e-9").summary
    assert summary["stop_reason"] == "max_seconds"
    assert summary["iterations"] == 1


def test_evaluation_follows_its_interval_and_lr_follows_the_budget():
    overrides = ["eval.every_steps=100", "stop.max_env_steps=200", "optimizer.schedule=linear"]
    rows = train_quickly("ppo", "cartpole", *SMALL_PPO, *overrides).metrics
    assert get_evaluated_steps(rows) == [40, 120, 200]
    assert [row["lr"] for row in rows] == pytest.approx([1e-4, 8e-5, 6e-5, 4e-5, 2e-5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "budget",
    [
        ["stop.max_env_steps=4001"],
        ["stop.max_iterations=101"],
        ["stop.max_iterations=101", "stop.max_env_steps=null"],
    ],
)
def test_evaluations_cover_the_budget_from_untrained_to_last_policy(budget):
    rows = train_quickly("ppo", None, *STICKY_PPO, *budget).metrics
    steps = [0, *get_evaluated_steps(rows)]
    assert steps[-1] == rows[-1]["env_steps"] == 4040
    assert max(end - start for start, end in pairwise(steps)) <= 4040 / 20 + STEPS_PER_ITERATION
    assert len(steps) <= 23
    assert ["untrained_return" in row for row in rows] == [True] + [False] * 100


def test_time_limited_run_is_evaluated_at_geometric_intervals():
    rows = train_quickly("ppo", None, *STICKY_PPO, "stop.max_seconds=0.4").metrics
    steps = get_evaluated_steps(rows)
    assert steps[-1] == rows[-1]["env_steps"]
    assert all(end <= 1.1 * start + STEPS_PER_ITERATION for start, end in pairwise(steps))


def test_return_auc_of_a_single_iteration_is_the_untrained_return():
    overrides = ["env.id=toy_envs:Sticky-v0", "algo.horizon=500", "stop.max_env_steps=4000"]
    result = train_quickly("ppo", None, *overrides, "eval.episodes=20", "seed=1")
    (row,) = result.metrics
    assert row["eval_return"] > row["untrained_return"] + 1
    assert Run.load(result.folder).compute_return_auc(4000) == row["untrained_return"]


def test_final_return_is_that_of_the_saved_policy_in_the_gymnasium_env():
    result = train_quickly("ppo", "cartpole_v1", *SMALL_PPO, "stop.max_iterations=5", "seed=4")
    assert load_policy(result.folder, best=False).scaling is not None
    returns = run_plain_episodes(
        gym.make("CartPole-v1"), load_policy(result.folder, best=False), sample_final_seeds(4, 3)
    )
    assert result.summary["final_return"] == np.mean(returns)


def test_runs_in_the_same_second_get_separate_directories():
    results = [train_quickly("es", "cartpole", "stop.max_iterations=1") for _ in range(3)]
    assert len({result.folder for result in results}) == 3


def test_env_factory_works_in_workers_and_after_resume():
    def create_env():
        Path(f"{os.getpid()}.pid").touch()
        return gym.wrappers.TimeLimit(toy_envs.Sticky(), 12)

    overrides = [*SMALL_PPO, "optimizer.schedule=null", "env.max_episode_steps=12"]
    uninterrupted = train_quickly("ppo", create_env, *overrides, "stop.max_iterations=4")
    for iteration_count in (2, 4):
        budget = f"stop.max_iterations={iteration_count}"
        train_quickly("ppo", create_env, *overrides, budget, "workers=2", run_dir="run")
    assert read_training_output("run") == read_training_output(uninterrupted.folder)
    assert len(list(Path().glob("*.pid"))) == 1 + 2 * 2


def test_invalid_train_arguments_are_explained():
    env = gym.make("CartPole-v1")
    with pytest.raises(ConfigError, match="is an instance"):
        hybrid_search.train(env=env)
    with pytest.raises(ConfigError, match="same instance twice"):
        train_quickly("es", lambda: env)
    with pytest.raises(ConfigError, match="list of strings"):
        hybrid_search.train(overrides="seed=1")


@pytest.mark.slow
def test_terminal_shows_a_progress_bar():
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (20, 140))
    args = ["algo=es", "stop.target_return=null", "stop.max_seconds=0.5", "eval.final_episodes=1"]
    process = subprocess.Popen([*RUN_COMMAND, *args], stdout=terminal_fd, stderr=terminal_fd)
    os.close(terminal_fd)
    output = b""
    with suppress(OSError):  # Reading a terminal fails once its program has ended.
        while chunk := os.read(controller_fd, 4096):
            output += chunk
    os.close(controller_fd)
    assert process.wait() == 0
    for expected in (b"%|", b"return", b"steps/s", b"left", b"run directory"):
        assert expected in output
