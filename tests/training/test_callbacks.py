"""The order of callback hooks, and the requests that callbacks make of the trainer."""

import signal
from unittest.mock import ANY

import pytest
from helpers import QUICK_OVERRIDES, compose_settings, get_small_overrides, read_run_output

from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import Callback, TrainingState
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training

RUN = RunDirectory("run")


class HookRecorder(Callback):
    """Records the name of each hook and the iteration at which it is called."""

    def __init__(self):
        self.events = []
        self.previous_iterations = None

    def on_train_start(self, state):
        self.previous_iterations = [row["iteration"] for row in state.previous_metrics]
        self.events.append(("start", state.iteration))

    def on_evaluation(self, state, metrics):
        assert "eval_return" in metrics
        self.events.append(("evaluation", state.iteration))

    def on_iteration_end(self, state, metrics):
        assert metrics["env_steps"] == state.env_steps
        self.events.append(("iteration", state.iteration))

    def on_checkpoint(self, state):
        assert RUN.read_checkpoint()["context"]["counters"]["iteration"] == state.iteration
        self.events.append(("checkpoint", state.iteration))

    def on_train_end(self, state):
        assert not RUN.summary_path.exists()
        self.events.append(("end", state.iteration))


def call_at(hook_name, iteration, action):
    """Return a callback that calls `action(state)` in one hook at one iteration."""

    def call_action(state, *_):
        if state.iteration == iteration:
            action(state)

    callback = Callback()
    setattr(callback, hook_name, call_action)
    return callback


def request_custom_stop(state):
    state.request_stop("converged")


def train_with(*callbacks, max_iterations=3, run_directory=RUN):
    """Train PPO with evaluations on only the first and the last iteration; return the summary."""
    settings = compose_settings(
        "algo=ppo",
        "env=cartpole",
        *QUICK_OVERRIDES,
        *get_small_overrides("ppo"),
        "eval.every_steps=1e6",
        "checkpoint.every_seconds=1e6",
        f"stop.max_iterations={max_iterations}",
    )
    options = RunOptions(quiet=True, callbacks=callbacks)
    return run_training(settings, run_directory, options).read_summary()


def test_hooks_are_called_in_order():
    recorder = HookRecorder()
    train_with(recorder, call_at("on_iteration_end", 2, TrainingState.request_checkpoint))
    assert recorder.events == [
        ("start", 0),
        ("evaluation", 1),
        ("iteration", 1),
        ("iteration", 2),
        ("checkpoint", 2),
        ("evaluation", 3),
        ("iteration", 3),
        ("checkpoint", 3),
        ("end", 3),
    ]


def test_callbacks_run_in_list_order_after_the_stop_rule():
    calls = []
    train_with(
        call_at("on_iteration_end", 3, lambda state: calls.append(("first", state.stop_reason))),
        call_at("on_iteration_end", 3, lambda state: calls.append(("second", state.stop_reason))),
    )
    assert calls == [("first", "max_iterations"), ("second", "max_iterations")]


def test_metric_added_by_a_callback_is_written():
    class SquareLogger(Callback):
        def on_iteration_end(self, state, metrics):
            metrics["square"] = state.iteration**2

    train_with(SquareLogger())
    assert [row["square"] for row in RUN.read_metrics()] == [1, 4, 9]


@pytest.mark.parametrize(
    ("hook_name", "iteration"),
    [("on_train_start", 0), ("on_evaluation", 1), ("on_iteration_end", 2), ("on_checkpoint", 2)],
)
def test_request_stop_finishes_the_run_and_is_checkpointed(hook_name, iteration):
    summary = train_with(
        call_at("on_iteration_end", 2, TrainingState.request_checkpoint),
        call_at(hook_name, iteration, request_custom_stop),
    )
    assert summary["stop_reason"] == "converged"
    assert summary["iterations"] == len(RUN.read_metrics()) == iteration
    assert RUN.read_checkpoint()["stop_request"] == "converged"


def test_stop_request_survives_a_resume_and_a_larger_budget():
    expected = train_with(call_at("on_iteration_end", 2, request_custom_stop))
    assert train_with(max_iterations=9) == expected
    RUN.summary_path.unlink()
    assert train_with() == expected | dict.fromkeys(("overhead_steps", "total_env_steps"), ANY)


def test_empty_stop_reason_is_rejected():
    with pytest.raises(ValueError, match="reason='' must be a non-empty string"):
        TrainingState().request_stop("")


def test_paused_run_resumes_to_the_uninterrupted_result():
    assert train_with(call_at("on_iteration_end", 2, TrainingState.request_pause)) is None
    recorder = HookRecorder()
    train_with(recorder)
    assert recorder.previous_iterations == [1, 2]
    assert recorder.events[:2] == [("start", 2), ("evaluation", 3)]
    train_with(run_directory=RunDirectory("uninterrupted"))
    assert read_run_output("run") == read_run_output("uninterrupted")


def test_signal_takes_effect_after_the_checkpoint_hook():
    recorder = HookRecorder()
    interrupt = call_at("on_iteration_end", 2, lambda state: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train_with(interrupt, recorder)
    assert recorder.events[-2:] == [("iteration", 2), ("checkpoint", 2)]


def test_exception_in_a_callback_fails_the_run():
    with pytest.raises(ZeroDivisionError):
        train_with(call_at("on_iteration_end", 2, lambda state: 1 / 0))
    assert "ZeroDivisionError" in RUN.read_failure()
