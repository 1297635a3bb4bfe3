"""How a run ends at its step budget, and how many steps its evaluation takes."""

import math

import pytest
from helpers import compose_settings, read_run_output, train_quickly

import hybrid_search
from hybrid_search.algorithms.adaptive_ppo import AdaptivePpo, Phase
from hybrid_search.runtime.step_budget import BudgetTooSmallError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training

TRACKING = ["env.id=counted_envs:Tracking-v0"]
# An iteration has 2 × 2 × 50 steps of rollouts and 2 × 40 steps of fitness episodes.
USER_ALGORITHM = [
    *TRACKING,
    "algo.name=averaging_ppo:averaging_ppo",
    "algo.horizon=50",
    "algo.num_envs=2",
    "env.kwargs.min_length=40",
    "env.kwargs.max_length=40",
]


def train_user_algorithm(*overrides, run_dir=None):
    return train_quickly("max_ppo", "gym", *USER_ALGORITHM, *overrides, run_dir=run_dir)


def get_env_steps(result):
    return [row["env_steps"] for row in result.metrics]


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        *((name, "mlp") for name in ("ppo", "es", "es_ppo", "max_ppo", "alt_ppo", "pbt")),
        ("adaptive_ppo", "mlp"),
        ("ppo", "gru"),
    ],
)
def test_default_settings_meet_a_small_budget(algorithm, network):
    overrides = ["stop.max_env_steps=1000", "workers=1"]
    summary = hybrid_search.train(algorithm, "cartpole_v1", overrides, None, True, network).summary
    assert 1000 <= summary["env_steps"] < 1020


def test_last_rollout_is_shortened_and_trained_on():
    overrides = ["stop.max_env_steps=1200", "algo.max_clip_fraction=null", "budget_size=large"]
    result = train_quickly("ppo", "gym", *TRACKING, *overrides)
    assert get_env_steps(result) == [1024, 1200]
    first_row, last_row = result.metrics
    assert last_row["approx_kl"] > 0
    # The schedule's factor, and 176 samples of a minibatch of 256.
    assert last_row["lr"] == pytest.approx(first_row["lr"] * (1 - 1024 / 1200) * 176 / 256)


def test_shortened_rollouts_leave_steps_for_fitness_episodes():
    result = train_user_algorithm("stop.max_env_steps=760")
    assert get_env_steps(result) == [280, 560, 760]
    assert "population_mean" in result.metrics[-1]


def test_learners_share_the_last_steps():
    result = train_quickly("pbt", "gym", *TRACKING, "stop.max_env_steps=5120", "budget_size=large")
    assert get_env_steps(result) == [4096, 5120]
    assert "approx_kl" in result.metrics[-1]


def test_interrupted_iteration_is_undone():
    constant_lr = "optimizer.schedule=null"
    complete = train_user_algorithm(constant_lr, "stop.max_env_steps=560", run_dir="complete")
    interrupted = train_user_algorithm(constant_lr, "stop.max_env_steps=600", run_dir="cut")
    assert get_env_steps(complete) == [280, 560]
    assert get_env_steps(interrupted) == [280, 560, 600]
    assert read_run_output("cut").policy_bytes == read_run_output("complete").policy_bytes
    assert "approx_kl" not in interrupted.metrics[-1]

    extended = train_user_algorithm(constant_lr, "stop.max_env_steps=880", run_dir="cut")
    assert extended.metrics[-1]["tracked_count"] == extended.metrics[-1]["saved_count"] == 3


@pytest.mark.parametrize("time_limit", ["null", 60])
def test_limit_changes_no_generation_that_fits(time_limit):
    overrides = [*TRACKING, "env.kwargs.max_length=60", f"env.max_episode_steps={time_limit}"]
    overrides += ["stop.max_env_steps=1500", "algo.shared_seeds=false", "eval.episodes=1"]
    limited = train_quickly("es", "gym", *overrides, run_dir="limited")
    unlimited = train_quickly("es", "gym", *overrides, "stop.allow_overshoot=true", run_dir="whole")
    assert unlimited.summary["env_steps"] > 1530 > limited.summary["env_steps"]
    assert read_run_output("limited").metrics[:-1] == read_run_output("whole").metrics[:-1]
    assert "population_mean" not in limited.metrics[-1]


class PauseAfterEachIteration(Callback):
    def on_iteration_end(self, state, metrics):
        state.request_pause()


def test_resume_before_the_last_iteration_is_exact(tmp_path):
    overrides = ["algo=max_ppo", "env=gym", *USER_ALGORITHM, "env.kwargs.min_length=5"]
    settings = compose_settings(*overrides, "workers=1", "stop.max_env_steps=650")
    run_training(settings, RunDirectory(tmp_path / "whole"), RunOptions(quiet=True))
    resumed = RunDirectory(tmp_path / "resumed")
    options = RunOptions(quiet=True, callbacks=[PauseAfterEachIteration()])
    while not resumed.summary_path.exists():
        run_training(settings, resumed, options)
    assert read_run_output("resumed") == read_run_output("whole")


def test_adaptive_ppo_returns_no_unchecked_es_candidate(monkeypatch):
    run_generation = AdaptivePpo.run_es_generation
    monkeypatch.setattr(
        AdaptivePpo, "run_es_generation", lambda self: run_generation(self).fill_(1e-6)
    )
    overrides = [*TRACKING, "algo.horizon=50", "algo.num_envs=2", "algo.min_ppo_steps=null"]
    overrides += ["algo.ppo_budget_fraction=0.2", "algo.check_interval_fraction=1"]
    overrides += ["stop.max_env_steps=400"]
    result = train_quickly("adaptive_ppo", "gym", *overrides)
    assert [row["stage"] for row in result.metrics[-2:]] == [Phase.ES, Phase.ES]
    assert result.metrics[-1]["rolled_back"]
    assert RunDirectory(result.folder).read_checkpoint()["params"].max() > 1e-3


@pytest.mark.parametrize(
    ("algorithm", "overrides", "min_env_steps"),
    [
        ("es", ["env.kwargs.min_length=100", "env.kwargs.max_length=100"], 800),
        ("ppo", ["algo.horizon=1000"], 1000),
        ("ppo", ["algo.horizon=2", "algo.num_envs=300"], 589),
    ],
)
def test_small_budget_is_refused_with_the_minimum(algorithm, overrides, min_env_steps, tmp_path):
    def train(budget):
        all_overrides = [*TRACKING, *overrides, f"stop.max_env_steps={budget}"]
        return train_quickly(algorithm, "gym", *all_overrides, run_dir="run")

    for budget in (500, min_env_steps - 1):
        with pytest.raises(BudgetTooSmallError, match=f"Use stop.max_env_steps={min_env_steps},"):
            train(budget)
    assert not (tmp_path / "run").exists()
    assert train(min_env_steps).summary["env_steps"] < 1.02 * min_env_steps


def test_run_without_a_complete_iteration_has_no_result(tmp_path):
    # The probe's episode is short, and those of the first generation are not.
    overrides = ["stop.max_env_steps=700", "env.max_episode_steps=100"]
    overrides += ["env.kwargs.min_length=100", "env.kwargs.max_length=100"]
    overrides += ["env.kwargs.probe_length=5"]
    with pytest.raises(BudgetTooSmallError) as error_info:
        train_quickly("es", "gym", *TRACKING, *overrides, run_dir="run")
    assert error_info.value.min_env_steps == 800
    assert not (tmp_path / "run" / "summary.json").exists()


def test_paper_preset_completes_its_iterations():
    assert train_quickly("ppo", "cartpole", "stop.max_env_steps=300").summary["env_steps"] == 512


def test_default_evaluation_is_a_quarter_of_a_small_budget():
    overrides = [*TRACKING, "env.kwargs.min_length=24", "env.kwargs.max_length=24"]
    overrides += ["workers=1", "stop.max_env_steps=1e4"]
    for algorithm in ("ppo", "es"):
        summary = hybrid_search.train(algorithm, "gym", overrides, quiet=True).summary
        assert summary["eval_steps"] + summary["final_steps"] <= 2500
        assert summary["final_episodes"] == 26


@pytest.mark.parametrize("episode_length", [10, 96, 1000, 27_000])
def test_automatic_evaluation_fits_its_fraction(episode_length):
    settings = compose_settings("env=lunar_lander")
    for episode_count in (104, 130, 417, 1000, 5003, 10**6):
        budget = episode_count * episode_length
        stop = settings.stop.model_copy(update={"max_env_steps": budget})
        plan = settings.eval.create_plan(stop, episode_length)
        evaluation_count = 2 + math.ceil(round(budget / plan.step_interval, 6))
        assert evaluation_count * plan.episodes + 2 * plan.final_episodes <= episode_count / 4
        assert plan.final_episodes >= 10
    assert plan.final_episodes == 100


def test_explicit_evaluation_settings_are_kept():
    overrides = ["env=pendulum", "stop.max_env_steps=2000"]
    settings = compose_settings(*overrides, "eval.episodes=7", "eval.final_episodes=300")
    assert settings.eval.create_plan(settings.stop, 200) == (7, 300, 100)
    settings = compose_settings(*overrides, "stop.target_return=-200")
    assert settings.eval.create_plan(settings.stop, 200) == (5, 10, 100)
