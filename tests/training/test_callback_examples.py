"""The callbacks in `examples/`, and the page that describes them."""

import re

import pytest
from doc_commands import run_page
from helpers import (
    QUICK_OVERRIDES,
    ROOT,
    compose_settings,
    get_small_overrides,
    read_run_output,
    train_quickly,
)

import hybrid_search
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training

DRIFT_ENV = "callback_envs:Drift-v0"
HEATING_ENV = "heating.heating:Heating-v0"
PAGE = "docs/guides/callbacks.md"


class PauseAfterThirdIteration(hybrid_search.Callback):
    def on_iteration_end(self, state, metrics):
        if state.iteration == 3:
            state.request_pause()


@pytest.fixture(autouse=True)
def add_examples_to_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def train_with_resume(entry):
    """Return the output of a run with the callback `entry`, after checking that it can resume."""
    settings = compose_settings(
        "algo=ppo",
        f"env={DRIFT_ENV}",
        *QUICK_OVERRIDES,
        *get_small_overrides("ppo"),
        "eval.every_steps=1",
        "stop.max_iterations=8",
        f"callbacks=[{entry}]",
    )
    run_training(settings, RunDirectory("whole"), RunOptions(quiet=True))
    options = RunOptions(quiet=True, callbacks=[PauseAfterThirdIteration()])
    assert not run_training(settings, RunDirectory("resumed"), options).read_summary()
    run_training(settings, RunDirectory("resumed"), options)
    assert read_run_output("resumed") == read_run_output("whole")
    return read_run_output("whole")


def test_early_stopping_stops_after_the_stale_evaluations():
    output = train_with_resume("{_target_:early_stopping.EarlyStopping,max_stale_evaluations:3}")
    assert output.summary["stop_reason"] == "early_stopping"
    returns = [row["eval_return"] for row in output.metrics]
    assert returns.index(max(returns)) == len(returns) - 1 - 3


@pytest.mark.parametrize(
    ("min_return", "expected_speeds"), [(-1000, [2, 2, 3, 3, 4, 4, 4, 4]), (1, [2] * 8)]
)
def test_curriculum_advances_only_on_high_returns(min_return, expected_speeds):
    arguments = f"attribute:speed,values:[2,3,4],min_return:{min_return},window_size:2"
    output = train_with_resume(f"{{_target_:curriculum.Curriculum,{arguments}}}")
    assert [row["train_info/speed"] for row in output.metrics] == expected_speeds
    assert {row["eval_info/speed"] for row in output.metrics} == {1}


@pytest.mark.parametrize(("limit", "is_exceeded"), [(1, True), (1000, False)])
def test_lagrangian_weight_rises_only_while_the_cost_is_too_high(limit, is_exceeded, caplog):
    # Each episode has a cost of 13, whatever the weight.
    arguments = f"attribute:start,cost_key:speed,limit:{limit}"
    output = train_with_resume(f"{{_target_:lagrangian.LagrangianPenalty,{arguments}}}")
    weights = [row["penalty_weight"] for row in output.metrics]
    assert weights == sorted(set(weights), reverse=not is_exceeded)
    assert ("best policy is infeasible" in caplog.text) == is_exceeded


@pytest.mark.slow
def test_lagrangian_holds_a_limit_that_the_default_weight_exceeds():
    overrides = ["compile=true", "algo.epochs=15", "algo.horizon=32", "stop.max_env_steps=2e4"]
    overrides += ["eval.final_episodes=50", "env.eval_kwargs.comfort_weight=0"]
    arguments = "attribute:comfort_weight,cost_key:discomfort,limit:0.5"
    entry = f"callbacks=[{{_target_:lagrangian.LagrangianPenalty,{arguments}}}]"
    fixed = train_quickly("ppo", HEATING_ENV, *overrides, run_dir="fixed")
    adaptive = train_quickly("ppo", HEATING_ENV, *overrides, entry, run_dir="adaptive")
    assert fixed.summary["info"]["discomfort_sum"] > 0.5
    assert adaptive.summary["info"]["discomfort_sum"] <= 0.5
    # The cheapest policy, which the fixed run keeps as its best, is not feasible.
    assert adaptive.summary["best_return"] < fixed.summary["best_return"]


def test_page_shows_the_current_example():
    source = re.sub(r'\A""".*"""\n\n', "", (ROOT / "examples/early_stopping.py").read_text())
    assert source in (ROOT / PAGE).read_text()


@pytest.mark.slow
def test_page_commands_run():
    assert run_page(PAGE) == 4
