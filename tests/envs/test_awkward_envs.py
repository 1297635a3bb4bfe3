"""Results are correct on envs that keep state, share a simulator or deviate from the API."""

from collections import Counter
from pathlib import Path

import awkward_envs
import gymnasium as gym
import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from helpers import (
    PAPER_ALGORITHMS,
    get_small_overrides,
    read_run_output,
    run_plain_episodes,
    train_quickly,
)

from hybrid_search import cli, load_policy
from hybrid_search.errors import ConfigError

THREE_ITERATIONS = "stop.max_iterations=3"
MINIMAL_ES_RUN = ["stop.max_iterations=1", "eval.final_episodes=1", "algo.population=2"]


def train_on_env(algo, env_name, *overrides, run_dir=None):
    return train_quickly(
        algo,
        None,
        f"env.id=awkward_envs:{env_name}-v0",
        *get_small_overrides(algo),
        THREE_ITERATIONS,
        *overrides,
        run_dir=run_dir,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "worker_count"), [("ppo", 1), ("es", 2)])
def test_dataset_env_is_evaluated_on_all_records(algo, worker_count, caplog, capsys):
    overrides = ["eval.final_episodes=100", f"workers={worker_count}", "optimizer.schedule=null"]
    train_on_env(algo, "DatasetIterator", *overrides, run_dir="run")
    resumed = train_on_env(
        algo, "DatasetIterator", *overrides, "stop.max_iterations=5", run_dir="run"
    )
    assert resumed.summary["final_return"] == 24.5
    assert resumed.summary["repeatable"] is False
    assert caplog.text.count("is not deterministic") == 1
    cli.main(["eval", "run", "--episodes", "50"])
    assert "return 24.5 ±" in capsys.readouterr().out


def test_state_leak_that_probe_misses_is_detected_after_training():
    result = train_on_env(
        "ppo",
        "DatasetIterator",
        "env.kwargs.episodes_per_record=200",
        "algo.horizon=100",
        "eval.final_episodes=400",
        "workers=2",
    )
    assert result.summary["final_return"] == 0.5
    assert result.summary["repeatable"] is False


def test_rare_state_leak_is_detected_and_removed_by_new_instances():
    assert not train_on_env("es", "StickyActions").summary["repeatable"]
    assert train_on_env("es", "StickyActions", "env.reuse_instances=false").summary["repeatable"]


@pytest.mark.slow
def test_constructor_seeded_env_gives_varied_episodes_and_true_return():
    untrained = train_on_env(
        "ppo", "ConstructorSeeded", "eval.final_episodes=100", "optimizer.lr=1e-9"
    )
    last_policy = load_policy(untrained.folder, best=False)
    returns = run_plain_episodes(gym.make("ConstructorSeeded-v0"), last_policy, range(100))
    assert 0 < untrained.summary["final_return"] == np.mean(returns) < 1
    trained = train_on_env(
        "ppo", "ConstructorSeeded", "stop.max_iterations=60", "optimizer.lr=0.03"
    )
    last_policy = load_policy(trained.folder, best=False)
    assert [last_policy(label) for label in range(4)] == [0, 1, 2, 3]


def test_curriculum_advances_in_training_and_kwargs_fix_its_level():
    episode_length = 2
    result = train_on_env("ppo", "Curriculum", "env.eval_kwargs.level=2")
    assert result.metrics[-1]["train_return"] == episode_length * 3
    assert result.metrics[-1]["eval_return"] == episode_length * 2
    assert result.summary["final_return"] == episode_length * 2
    result = train_on_env("es", "Curriculum", "env.train_kwargs.level=7")
    assert result.metrics[0]["population_mean"] == episode_length * 7


def test_train_and_eval_wrappers_apply_only_to_their_purpose():
    wrappers = "[awkward_envs:EpisodicLife,{name:ClipReward,kwargs:{max_reward:12}}]"
    result = train_on_env("ppo", "ThreeLives", f"env.train_wrappers={wrappers}", "algo.horizon=12")
    assert result.metrics[-1]["train_return"] == 4 * (5 + 10 + 12) / 3
    assert result.summary["final_return"] == 120
    result = train_on_env("es", "ThreeLives", "env.eval_wrappers=[toy_envs:ScaledReward]")
    assert result.metrics[0]["population_mean"] == 120
    assert result.summary["final_return"] == 240


def test_different_train_and_eval_spaces_are_rejected():
    with pytest.raises(ConfigError, match="training has the spaces"):
        train_on_env("es", "ConstantReward", "env.train_wrappers=[TimeAwareObservation]")


@pytest.mark.parametrize(
    ("algo", "worker_count", "close_delay"), [("es", 1, 0), ("max_ppo", 2, 0.25)]
)
def test_few_instances_are_built_and_all_are_closed(algo, worker_count, close_delay):
    train_on_env(
        algo,
        "LifecycleLogger",
        f"env.kwargs.close_delay={close_delay}",
        f"workers={worker_count}",
        "algo.episodes=10",
        "eval.final_episodes=50",
    )
    log_entries = [line.split() for line in Path("instances.log").read_text().splitlines()]
    event_counts = Counter(event for event, _ in log_entries)
    assert event_counts["opened"] == event_counts["closed"] <= 24
    assert not any(psutil.pid_exists(int(child_pid)) for _, child_pid in log_entries)


def test_interfering_instances_are_isolated():
    result = train_on_env("max_ppo", "SharedCounter", "algo.num_envs=1")
    assert result.summary["final_return"] == result.metrics[-1]["train_return"] == 20
    assert result.summary["repeatable"]


@pytest.mark.slow
@pytest.mark.parametrize("release_on_close", ["true", "false"])
def test_env_with_one_instance_per_process_trains(release_on_close, monkeypatch):
    monkeypatch.setattr(awkward_envs.Singleton, "is_locked", False)
    result = train_on_env("ppo", "Singleton", f"env.kwargs.release_on_close={release_on_close}")
    assert result.summary["final_return"] == 5


@pytest.mark.slow
def test_global_rng_env_gives_same_run_for_any_worker_count():
    serial = train_on_env("es", "GlobalRng", "workers=1", "eval.episodes=1")
    parallel = train_on_env("es", "GlobalRng", "workers=2", "eval.episodes=2")
    serial_policy_bytes = read_run_output(serial.folder).policy_bytes
    assert read_run_output(parallel.folder).policy_bytes == serial_policy_bytes
    assert parallel.summary["final_return"] == serial.summary["final_return"]


@pytest.mark.parametrize("env_name", ["NormalizedReward", "NormalizedObservation"])
def test_normalization_wrapper_inside_entry_point_is_rejected(env_name):
    with pytest.raises(ConfigError, match=r"wrapped in Normalize.*algo\.normalize_observations"):
        train_on_env("ppo", env_name)


@pytest.mark.parametrize(
    ("algo", "env_kwargs", "reward_scale"),
    [
        ("ppo", "scale:1e-8", 1.0),
        ("ppo", "offset:1.7e9,scale:30", 1.0),
        ("ppo", "offset:1,scale:1e-9,nested:true", 1e-8),
        ("es", "offset:-4e12,scale:1", 1.0),
    ],
)
def test_learning_does_not_depend_on_observation_units(algo, env_kwargs, reward_scale):
    overrides = [
        f"env.kwargs={{{env_kwargs},reward_scale:{reward_scale}}}",
        "stop.max_iterations=40",
        "optimizer.lr=0.03",
        "eval.final_episodes=20",
    ]
    if algo == "es":
        overrides.append("algo.population=16")
    result = train_on_env(algo, "OffsetSensor", *overrides)
    assert result.summary["final_return"] / reward_scale > 9


@pytest.mark.slow
def test_observation_offset_is_preserved_by_resume_and_export():
    overrides = [
        "env.kwargs={offset:1.7e9,scale:30}",
        "optimizer.schedule=null",
        "optimizer.lr=0.03",
    ]
    uninterrupted = train_on_env("ppo", "OffsetSensor", *overrides, "stop.max_iterations=30")
    train_on_env("ppo", "OffsetSensor", *overrides, "stop.max_iterations=2", run_dir="run")
    train_on_env("ppo", "OffsetSensor", *overrides, "stop.max_iterations=30", run_dir="run")
    assert read_run_output("run").policy_bytes == read_run_output(uninterrupted.folder).policy_bytes

    observations = np.array([[1.7e9 - 20, 0.1], [1.7e9 + 20, 0.1]])
    cli.main(["export", "run", "policy.onnx"])
    session = onnxruntime.InferenceSession("policy.onnx")
    (onnx_actions,) = session.run(None, {"observation": observations})
    policy = load_policy("run")
    assert onnx_actions.tolist() == [policy(observation) for observation in observations] == [0, 1]


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("fraction", r"observation\['count'\] is array\(\[1. , 0.5\]\).*int64"),
        ("range", r"observation\['day'\] is -1.*Discrete\(7\)"),
        ("size", r"observation\['count'\] is array\(\[1, 2, 3\]\)"),
        ("missing", "observation is {'day': 0}"),
        ("vector", "reward.*must be a scalar"),
        ("bare reset", "only an observation from `reset`, as in Gym before 0.26"),
        ("four values", "four values from `step`, as in Gym before 0.26"),
    ],
)
def test_env_defect_is_reported_before_training(defect, message):
    with pytest.raises(ConfigError, match=message):
        train_on_env("ppo", "Malformed", f"env.kwargs.defect={defect}", run_dir="run")
    assert not Path("run").exists()


def test_reset_without_seed_parameter_is_rejected():
    with pytest.raises(ConfigError, match="does not take `seed`"):
        train_on_env("ppo", "LegacyReset")


@pytest.mark.parametrize("defect", ["array", "int32"])
def test_array_reward_and_int32_actions_are_accepted(defect, capsys):
    train_on_env("ppo", "Malformed", f"env.kwargs.defect={defect}", run_dir="run")
    cli.main(["eval", "run"])
    assert "return 4.00 ± 0.00" in capsys.readouterr().out


@pytest.mark.parametrize("algo", [*PAPER_ALGORITHMS, "adaptive_ppo", "pbt"])
def test_run_does_not_depend_on_torch_default_dtype(algo):
    float32_result = train_on_env(algo, "OffsetSensor")
    torch.set_default_dtype(torch.float64)
    try:
        float64_result = train_on_env(algo, "OffsetSensor")
    finally:
        torch.set_default_dtype(torch.float32)
    assert read_run_output(float64_result.folder) == read_run_output(float32_result.folder)


def test_longer_time_limit_replaces_registered_limit():
    wrappers = "env.wrappers=[{name:TimeLimit,kwargs:{max_episode_steps:80}}]"
    assert train_on_env("es", "ConstantReward", wrappers).summary["final_return"] == 80
    overrides = [*get_small_overrides("es"), THREE_ITERATIONS, "env.max_episode_steps=40"]
    result = train_quickly("es", lambda: gym.make("ConstantReward-v0"), *overrides)
    assert result.summary["final_return"] == 40


def test_long_episodes_that_end_are_not_truncated(caplog):
    result = train_on_env("es", "NoTimeLimit", "env.kwargs.episode_length=12000", *MINIMAL_ES_RUN)
    assert result.summary["final_return"] == 12_000
    assert result.summary["episodes_cut_at"] is None
    assert caplog.text == ""


@pytest.mark.slow
@pytest.mark.parametrize("terminate_on_action", ["false", "true"])
def test_endless_episodes_are_truncated_with_warning(terminate_on_action, caplog):
    """With `terminate_on_action`, episodes end in the probe, but not under a good policy."""
    env_override = f"env.kwargs.terminate_on_action={terminate_on_action}"
    result = train_on_env("es", "NoTimeLimit", env_override, *MINIMAL_ES_RUN, "seed=1")
    assert result.summary["best_return"] == result.summary["episodes_cut_at"] == 10_000
    assert "env.max_episode_steps" in caplog.text
