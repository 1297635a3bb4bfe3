"""Attribute assignments and method calls that callbacks apply to every env instance."""

import dataclasses
import shutil

import callback_envs
import gymnasium as gym
import numpy as np
import pytest
from callback_envs import EPISODE_STEPS, DriftEnv, create_drift_env
from helpers import (
    QUICK_OVERRIDES,
    compose_settings,
    get_small_overrides,
    mark_slow_except,
    read_run_output,
    run_command,
    train_quickly,
)
from loopback_cluster import LoopbackCluster

import hybrid_search
from hybrid_search._utils.value_codec import decode_value, encode_value
from hybrid_search.envs.updates import EnvUpdate, apply_env_updates
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks import env_instances
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training

ITERATION_COUNT = 4
OVERRIDES_BY_BACKEND = {
    "gymnasium": ["env=callback_envs:Drift-v0"],
    "rebuilt": ["env=callback_envs:Drift-v0", "env.reuse_instances=false"],
    "isolated": ["env=callback_envs:Drift-v0", "env.isolate=true"],
    "sync": ["env=callback_envs:SyncDrift-v0"],
    "isolated_sync": ["env=callback_envs:SyncDrift-v0", "env.isolate=true"],
    "async": ["env=callback_envs:AsyncDrift-v0"],
}


class Pause(hybrid_search.Callback):
    def __init__(self, iteration):
        self.iteration = iteration

    def on_iteration_end(self, state, metrics):
        if state.iteration == self.iteration:
            state.request_pause()


@dataclasses.dataclass
class StartHook(hybrid_search.Callback):
    action: object

    def on_train_start(self, state):
        self.action(state)


def list_overrides(algorithm, backend):
    return [
        f"algo={algorithm}",
        *QUICK_OVERRIDES,
        *get_small_overrides(algorithm),
        *OVERRIDES_BY_BACKEND[backend],
        f"stop.max_iterations={ITERATION_COUNT}",
        "callbacks.schedule._target_=callback_envs.DriftSchedule",
    ]


def train_until(path, overrides, pause_iteration=None):
    options = RunOptions(quiet=True, callbacks=[Pause(pause_iteration)])
    run_training(compose_settings(*overrides), RunDirectory(path), options)


def train_with_start_hook(action, env=create_drift_env, *overrides):
    overrides = [*QUICK_OVERRIDES, *get_small_overrides("es"), "stop.max_iterations=1", *overrides]
    return hybrid_search.train("es", env, overrides, quiet=True, callbacks=[StartHook(action)])


def apply_update(env, name, *args, is_call=False):
    apply_env_updates(env, [EnvUpdate(name, is_call, args, {}).encode()])


@pytest.mark.parametrize(
    ("algorithm", "backend"),
    mark_slow_except(
        [("ppo", "gymnasium"), ("ppo", "sync"), ("es", "rebuilt")],
        [(algorithm, backend) for algorithm in ("ppo", "es") for backend in OVERRIDES_BY_BACKEND],
    ),
)
def test_each_instance_applies_each_update_once_and_resumes_exactly(algorithm, backend):
    overrides = list_overrides(algorithm, backend)
    train_until("whole", overrides)
    expected = read_run_output("whole")
    assert expected.summary["repeatable"]
    for row in expected.metrics:
        assert row["train_info/drift_count"] == row["iteration"]
        assert row["train_info/speed"] == 1 + 0.25 * (row["iteration"] - 1)
        assert row.get("eval_info/drift_count", 0) == 0
    assert expected.metrics[0]["train_info/start"] == 2

    # PPO's episodes of 13 steps span its rollouts of 20, and a vector env replays from its start.
    train_until("resumed", overrides, pause_iteration=2)
    train_until("resumed", overrides)
    assert read_run_output("resumed") == expected


def test_episode_with_updates_between_its_steps_is_replayed_exactly():
    overrides = [*list_overrides("ppo", "gymnasium"), "algo.horizon=4", "stop.max_iterations=7"]
    train_until("whole", overrides)
    train_until("resumed", overrides, pause_iteration=6)
    train_until("resumed", overrides)
    assert read_run_output("resumed") == read_run_output("whole")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "es_ppo"])
def test_results_do_not_depend_on_workers_or_a_cluster(algorithm, tmp_path):
    pytest.importorskip("distributed")
    overrides = [*list_overrides(algorithm, "gymnasium"), "algo.horizon=8", "stop.max_iterations=5"]
    train_until("local", overrides)
    train_until("moved", overrides, pause_iteration=1)
    train_until("moved", [*overrides, "workers=2"], pause_iteration=3)
    shutil.copy(callback_envs.__file__, tmp_path)
    with LoopbackCluster(tmp_path, worker_count=2) as cluster:
        arguments = [*overrides, f"cluster={cluster.address}", "hydra.run.dir=moved"]
        process = run_command(*arguments, env=cluster.environment)
    assert process.returncode == 0, process.stderr
    assert read_run_output("moved") == read_run_output("local")


def test_evaluation_updates_apply_to_periodic_evaluations_only():
    result = train_with_start_hook(lambda state: state.eval_envs.set_attr("speed", 3.0))
    assert result.metrics[0]["eval_info/speed"] == 3
    assert result.metrics[0]["train_info/speed"] == 1
    assert result.summary["info"]["speed"] == 1
    assert result.summary["repeatable"]


def test_state_leak_that_an_update_causes_is_detected():
    result = train_with_start_hook(
        lambda state: state.train_envs.set_attr("speed", 2.0), "callback_envs:LeakyDrift-v0"
    )
    assert not result.summary["repeatable"]


def test_updates_leave_the_fingerprint_unchanged():
    updated = train_with_start_hook(
        lambda state: state.train_envs.set_attr("speed", 2.0), "callback_envs:Drift-v0"
    )
    plain = train_quickly("es", "callback_envs:Drift-v0", "stop.max_iterations=1", run_dir="plain")
    fingerprints = [RunDirectory(run.folder).read_metadata()["envs"] for run in (updated, plain)]
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.parametrize(
    ("method_name", "arguments", "message"),
    [
        ("set_attr", ("sped", 1), "sets the attribute 'sped'.*Did you mean 'speed'"),
        ("set_attr", ("position", 1), "define it in the constructor"),
        ("set_attr", ("speed", {1}), "'speed'.*type set cannot be stored"),
        ("set_attr", ("speed", np.zeros(200)), "would exceed 1,000 bytes"),
        ("call_method", ("speed",), "'speed', which is not a method"),
        ("call_method", ("reset",), "cannot apply 'reset'"),
    ],
)
def test_invalid_update_raises_inside_the_callback(method_name, arguments, message, monkeypatch):
    monkeypatch.setattr(env_instances, "MAX_LOG_BYTES", 1000)

    def apply_invalid_update(state):
        with pytest.raises(ConfigError, match=message):
            getattr(state.train_envs, method_name)(*arguments)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train_with_start_hook(apply_invalid_update)


def test_compiled_backend_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"compiled back end.*env\.backend=gymnasium"):
        train_with_start_hook(lambda state: state.train_envs.set_attr("length", 1), "CartPole-v1")


def test_update_in_on_checkpoint_is_refused():
    class LateUpdate(hybrid_search.Callback):
        def on_checkpoint(self, state):
            state.train_envs.set_attr("speed", 2.0)

    overrides = [*QUICK_OVERRIDES, *get_small_overrides("es"), "stop.max_iterations=1"]
    with pytest.raises(ConfigError, match="in on_checkpoint"):
        hybrid_search.train("es", create_drift_env, overrides, quiet=True, callbacks=[LateUpdate()])


def test_update_reaches_the_layer_that_defines_the_attribute():
    class ForwardingWrapper(gym.Wrapper):
        start = 0.0

        def __getattr__(self, name):
            return getattr(self.env, name)

    env = ForwardingWrapper(gym.wrappers.TimeLimit(DriftEnv(), EPISODE_STEPS))
    apply_update(env, "speed", 5.0)
    apply_update(env, "start", 7.0)
    assert (env.unwrapped.speed, env.unwrapped.start, env.start) == (5, 0, 7)


def test_batched_vector_env_receives_the_update_itself():
    env = gym.make_vec("CartPole-v1", 2, "vector_entry_point")
    apply_update(gym.wrappers.vector.RecordEpisodeStatistics(env), "gravity", 1.0)
    assert env.unwrapped.gravity == 1


def test_values_are_restored_with_their_types():
    import torch

    value = {1: (np.float32(0.1), [None, "text", True]), "dict": np.eye(2, dtype=np.int8)}
    assert repr(decode_value(encode_value(value))) == repr(value)
    assert torch.equal(decode_value(encode_value(torch.ones(2))), torch.ones(2))
