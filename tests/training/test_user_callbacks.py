"""The user's callbacks, as Python objects and as `_target_` entries, in runs and sweeps."""

import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from callback_envs import DriftSchedule
from helpers import QUICK_OVERRIDES, compose_settings, get_small_overrides, read_run_output
from sweep_helpers import (
    check_exit_status,
    get_run_path,
    read_results,
    run_in_process,
    run_resume_command,
    run_sweep_command,
)

import hybrid_search
from hybrid_search import Callback, cli
from hybrid_search.analysis.loading.groups import group_runs
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.errors import ConfigError, InfrastructureError
from hybrid_search.storage.run_directory import RunDirectory

ENV = "callback_envs:Drift-v0"
SMALL_OVERRIDES = [*QUICK_OVERRIDES, *get_small_overrides("es"), "stop.max_iterations=3"]
CALLBACK_SOURCE = """
from hybrid_search import Callback

class Constant(Callback):
    def __init__(self, value=1, text=""):
        self.value = value + len(text)

    def on_iteration_end(self, state, metrics):
        metrics["constant"] = self.value
"""


class Logger(Callback):
    def __init__(self, name="value", value=1):
        self.name = name
        self.value = value

    def on_iteration_end(self, state, metrics):
        metrics[self.name] = self.value


class Failure(Callback):
    """Calls the next of `pending_failures`, if any, at the end of the second iteration."""

    def __init__(self):
        self.pending_failures = []

    def on_iteration_end(self, state, metrics):
        if state.iteration == 2 and self.pending_failures:
            self.pending_failures.pop()()


@pytest.fixture
def callback_module(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    path = Path("my_callbacks.py")
    path.write_text(CALLBACK_SOURCE)
    yield path
    sys.modules.pop("my_callbacks", None)


def train_with(callbacks, *overrides, run_dir="run"):
    overrides = [*SMALL_OVERRIDES, *overrides]
    return hybrid_search.train("es", ENV, overrides, run_dir, quiet=True, callbacks=callbacks)


def run_cli(*arguments):
    return run_in_process(partial(cli.main, list(arguments)), arguments)


def test_callback_logs_stops_and_gets_a_copy_of_the_policy():
    class Stop(Callback):
        def on_train_start(self, state):
            self.run = (state.seed, state.run_directory)
            self.policies = []

        def on_iteration_end(self, state, metrics):
            self.policies.append(state.get_policy())
            metrics["half"] = np.array([state.iteration / 2], np.float32)
            if state.iteration == 2:
                state.request_stop()

    callback = Stop()
    result = train_with([callback], "seed=5")
    assert [row["half"] for row in result.metrics] == [0.5, 1]
    assert result.summary["stop_reason"] == "callback"
    assert callback.run == (5, result.folder)
    last_policy = hybrid_search.load_policy("run", best=False)
    assert [policy.is_equivalent_to(last_policy) for policy in callback.policies] == [False, True]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("value", "high", r"metrics\['value'\] to 'high'"),
        ("value", np.zeros(2), "one finite number"),
        ("value", float("nan"), "to nan"),
        ("env_steps", 0, "which the run logs"),
        (("a", "b"), 0, "non-empty string"),
    ],
)
def test_invalid_metric_is_rejected(name, value, message):
    with pytest.raises(ConfigError, match=message):
        train_with([Logger(name, value)])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"on_step": lambda self: None}, "on_step, which is not a hook"),
        ({"state_dict": lambda self: {}}, "only one of state_dict and load_state_dict"),
        (
            {"state_dict": lambda self: {"seen": set()}, "load_state_dict": print},
            "state_dict of the callback Faulty, an object of type set",
        ),
    ],
)
def test_invalid_class_is_rejected_before_the_directory_exists(members, message):
    with pytest.raises(ConfigError, match=message):
        train_with([type("Faulty", (Callback,), members)()])
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("callbacks", "override", "message"),
    [
        (Logger(), "seed=0", "must be a list"),
        ([Logger], "seed=0", "not an instance"),
        ([Logger()], "callbacks.Logger.value=2", "constructed with other arguments"),
        ([Logger()], "callbacks=null", "removes the callback Logger"),
        ([], "callbacks.typo.drift=1", "callbacks.typo has no _target_"),
        ([], "callbacks.a._target_=DriftSchedule", "names no module"),
        ([], "callbacks.a._target_=callback_envs.DriftEnv", "not a subclass"),
        ([], "callbacks=[{_target_:callback_envs.DriftSchedule,drif:1}]", "It takes drift"),
    ],
)
def test_invalid_argument_or_setting_is_rejected(callbacks, override, message):
    with pytest.raises(ConfigError, match=message):
        train_with(callbacks, override)


def test_list_entries_are_named_after_their_classes():
    settings = compose_settings("callbacks=[{_target_:a.Stop},{_target_:'b:Stop',count:2}]")
    assert settings.callbacks == {
        "Stop": {"_target_": "a.Stop"},
        "Stop_2": {"_target_": "b:Stop", "count": 2},
    }


def test_run_resumes_only_with_the_same_python_objects():
    failure = Failure()
    schedule = DriftSchedule()
    failure.pending_failures.append(partial(signal.raise_signal, signal.SIGTERM))
    with pytest.raises(SystemExit):
        train_with([schedule, failure])

    for callbacks, message in [
        ([], "passed as a Python object"),
        ([DriftSchedule(0.02), failure], r"callbacks\.DriftSchedule\.drift=0\.01, not 0\.02"),
        ([schedule, failure, Logger()], r"callbacks\.Logger\._target_=unset"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train_with(callbacks)
    assert "passed as a Python object" in check_exit_status(run_cli("resume", "run"), 2).stderr

    train_with([DriftSchedule(), failure])
    train_with([schedule, failure], run_dir="reused")
    assert read_run_output("run") == read_run_output("reused")


def test_retry_without_a_checkpoint_restores_the_initial_state():
    def lose_worker():
        raise InfrastructureError("a worker died")

    failure = Failure()
    failure.pending_failures.append(lose_worker)
    train_with([DriftSchedule(), failure], run_dir="retried")
    train_with([DriftSchedule(), failure])
    assert read_run_output("retried") == read_run_output("run")


def test_runs_with_other_callbacks_are_not_pooled_and_strings_are_not_stored():
    all_callbacks = [[], [Logger()], [Logger()], [Logger(value=2)], [Logger("s3cr3t")]]
    paths = [
        train_with(callbacks, f"seed={seed}", "stop.max_iterations=1", run_dir=f"run{seed}").folder
        for seed, callbacks in enumerate(all_callbacks)
    ]
    (task,) = group_runs(map(Run.load, paths))
    seeds_by_group = [[run.seed for run in group.runs] for group in task.groups]
    assert sorted(seeds_by_group) == [[0], [1, 2], [3], [4]]
    for name in ("config.yaml", "run.json"):
        assert "s3cr3t" not in (paths[-1] / name).read_text()


def test_stored_run_is_read_without_importing_its_callbacks(callback_module, monkeypatch):
    monkeypatch.setenv("CALLBACK_TOKEN", "s3cr3t")
    overrides = [
        "callbacks.c._target_=my_callbacks.Constant",
        "callbacks.c.text=${oc.env:CALLBACK_TOKEN}",
    ]
    assert train_with([], *overrides).metrics[0]["constant"] == 7
    assert "s3cr3t" not in Path("run/config.yaml").read_text()

    del sys.modules["my_callbacks"]
    callback_module.write_text(CALLBACK_SOURCE + "raise AssertionError")
    hybrid_search.load_policy("run")
    assert len(hybrid_search.load_results("run")) == 1
    check_exit_status(run_cli("eval", "run", "--episodes", "1"), 0)
    with pytest.raises(ConfigError, match=r"my_callbacks\.py changed"):
        train_with([], *overrides)


def test_infeasible_policy_is_not_the_best():
    class SecondEvaluationOnly(Callback):
        """Marks the evaluation env, so that only one periodic evaluation is feasible."""

        def on_iteration_end(self, state, metrics):
            state.eval_envs.set_attr("start", 50.0 if state.iteration == 1 else 0.0)

        def is_policy_feasible(self, info):
            return info["start"] == 50

    train_with([SecondEvaluationOnly()], "eval.every_steps=1")
    checkpoint = RunDirectory("run").read_checkpoint()
    rows = RunDirectory("run").read_metrics()
    assert rows[1]["eval_return"] < rows[0]["eval_return"]
    assert checkpoint["evaluator"]["best"]["env_steps"] == rows[1]["env_steps"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_arguments_of_a_yaml_entry_are_swept(callback_module, launcher):
    Path("job.yaml").write_text("callbacks:\n  c: {_target_: my_callbacks.Constant}\n")
    overrides = ["algo=es", f"env={ENV}", *SMALL_OVERRIDES, "hydra.sweep.dir=sweep"]
    run_sweep_command(
        "-m", "-cn", "job.yaml", *overrides, f"hydra/launcher={launcher}", "callbacks.c.value=2,3"
    )
    if launcher == "basic":
        run_resume_command("sweep", "callbacks.c.value=2,3,4")
    rows = read_results()
    assert len(rows) == (3 if launcher == "basic" else 2)
    for row in rows:
        metrics = RunDirectory(get_run_path(row["trial"], 0)).read_metrics()
        assert metrics[0]["constant"] == int(row["callbacks.c.value"])


@pytest.mark.slow
def test_each_run_of_a_sweep_gets_its_own_copy_of_a_python_object():
    class Counter(Callback):
        count = 0

        def on_iteration_end(self, state, metrics):
            self.count += 1
            metrics["count"] = self.count

    overrides = [*SMALL_OVERRIDES, "seeds=2", "hydra.sweeper.n_jobs=1"]
    multirun = partial(hybrid_search.multirun, "es", ENV, quiet=True, callbacks=[Counter()])
    multirun(overrides, "sweep")
    for seed in (0, 1):
        assert RunDirectory(get_run_path(0, seed)).read_metrics()[-1]["count"] == 3
    assert "Python object" in run_resume_command("sweep", "seeds=3", exit_status=2).stderr
    with pytest.raises(ConfigError, match="callback objects cannot be sent"):
        multirun([*overrides, "hydra/launcher=submitit_local"], "launched")
