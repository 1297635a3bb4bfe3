"""Callbacks whose state is unusual, and callbacks together with cloning."""

import numpy as np
import pytest
from helpers import QUICK_OVERRIDES, get_small_overrides

import hybrid_search
from hybrid_search import Callback
from hybrid_search.errors import ConfigError
from hybrid_search.storage.policy_location import locate_policy
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.summary_text import describe_policy, format_result

OVERRIDES = [*QUICK_OVERRIDES, *get_small_overrides("ppo"), "stop.max_iterations=3"]
PENDING_INTERRUPTS = []


def train(*callbacks, run_dir="run", overrides=(), is_cloning=False):
    if is_cloning:
        overrides = ["cloning.max_env_steps=40", "cloning.updates_per_round=2", *overrides]
    return hybrid_search.train(
        "ppo",
        "teachers:Imitation-v0",
        [*OVERRIDES, *overrides],
        run_dir,
        quiet=True,
        callbacks=callbacks,
        init_from="teachers:choose_action" if is_cloning else None,
    )


class RandomLogger(Callback):
    """Creates its generator in `on_train_start`, and is interrupted once in iteration 2."""

    def on_train_start(self, state):
        self.rng = np.random.default_rng(state.seed)

    def on_iteration_end(self, state, metrics):
        metrics["draw"] = self.rng.random()
        if state.iteration == 2 and PENDING_INTERRUPTS:
            raise PENDING_INTERRUPTS.pop()

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class Recorder(Callback):
    def __init__(self, rows):
        self.rows = rows

    def on_iteration_end(self, state, metrics):
        self.rows.append(state.iteration)


class LossOverwriter(Callback):
    def on_iteration_end(self, state, metrics):
        metrics["policy_loss"] = 123.0


class ImmediateStop(Callback):
    def on_train_start(self, state):
        state.request_stop()


class Veto(Callback):
    def is_policy_feasible(self, info):
        return False


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000])
def test_interrupted_clone_resumes_with_state_from_on_train_start(checkpoint_seconds):
    options = {"overrides": [f"checkpoint.every_seconds={checkpoint_seconds}"], "is_cloning": True}
    expected = train(RandomLogger(), run_dir="expected", **options)
    PENDING_INTERRUPTS.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        train(RandomLogger(), **options)
    resumed = train(RandomLogger(), **options)
    assert [row["draw"] for row in resumed.metrics] == [row["draw"] for row in expected.metrics]


def test_callback_that_appends_to_its_argument_repeats_its_call():
    recorder = Recorder([])
    assert train(recorder).summary == train(recorder).summary
    assert recorder.rows == [1, 2, 3]


def test_builtin_metric_that_the_first_row_lacks_cannot_be_replaced():
    with pytest.raises(ConfigError, match=r"metrics\['policy_loss'\], which the run logs"):
        train(LossOverwriter(), is_cloning=True)


def test_stop_before_the_first_iteration_is_rejected():
    with pytest.raises(ConfigError, match="request_stop in on_train_start"):
        train(ImmediateStop())


def test_infeasible_best_policy_is_recorded_and_printed():
    assert train(Veto()).summary["is_best_feasible"] is False
    assert "INFEASIBLE" in format_result(RunDirectory("run"))


def test_best_policy_with_a_lower_return_is_not_described_as_the_last(monkeypatch):
    summary = train().summary | {"best_return": -60.0, "final_return": -50.0}
    monkeypatch.setattr(RunDirectory, "read_summary", lambda self: summary)
    assert describe_policy(locate_policy("run")).startswith("the best, from step")
