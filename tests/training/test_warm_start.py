"""Runs that start from another run's policy with `init_from`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    get_small_overrides,
    mark_slow_except,
    read_run_output,
    run_command,
    train_quickly,
)

from hybrid_search import load_policy
from hybrid_search.algorithms.operators import get_reward_stats
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory

ENV = "env.id=rich_envs:CompositeSpaces-v0"
GRU = ["network=gru", "network.gru_hidden_size=5", "network.encoder_dim=7", "network.hidden=[9]"]
# Overrides under which each algorithm leaves its parameters practically unchanged.
NO_LEARNING = {
    "ppo": ["optimizer.lr=1e-12"],
    "es": ["optimizer.lr=1e-12"],
    "es_ppo": ["optimizer.lr=1e-12", "es_optimizer.lr=1e-12"],
    "alt_ppo": ["optimizer.lr=1e-12", "es_optimizer.lr=1e-12"],
    "adaptive_ppo": ["optimizer.lr=1e-12", "es_optimizer.lr=1e-12"],
    "max_ppo": ["optimizer.lr=1e-12", "algo.sigma2=1e-20"],
}


def train_briefly(algo, *overrides, iteration_count=3, run_dir=None):
    algo_overrides = [line for line in get_small_overrides(algo) if not line.startswith("network")]
    budget = f"stop.max_iterations={iteration_count}"
    return train_quickly(algo, "gym", ENV, *algo_overrides, budget, *overrides, run_dir=run_dir)


def get_reward_count(checkpoint):
    (reward_stats,) = get_reward_stats(checkpoint["operators"]).values()
    return reward_stats["count"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source_algo", "algo"),
    mark_slow_except(
        [("es", "ppo"), ("ppo", "es"), ("ppo", "adaptive_ppo")],
        [*(("ppo", algo) for algo in NO_LEARNING), ("es", "ppo")],
    ),
)
def test_return_is_unchanged_without_learning(source_algo, algo):
    source = train_briefly(source_algo, *GRU, "optimizer.lr=0.05", run_dir="source")
    summary = train_briefly(algo, "init_from=source", *NO_LEARNING[algo]).summary
    cold_start_summary = train_briefly(algo, *GRU, *NO_LEARNING[algo]).summary
    assert summary["final_return"] == pytest.approx(source.summary["final_return"], 1e-6)
    assert summary["final_return"] != cold_start_summary["final_return"]
    assert summary["init_from"]["folder"] == str(source.folder)
    assert summary["init_from"]["algo"] == source_algo
    assert summary["init_from"]["env_steps"] == source.summary["env_steps"]


def test_ppo_inherits_critic_and_reward_stats_and_env_steps_accumulate():
    first = train_briefly("ppo", "network.target=modules:ForEverything", run_dir="first")
    overrides = ["init_from=first", *NO_LEARNING["ppo"], "seed=1", "env.kwargs.reward_scale=2"]
    second = train_briefly("ppo", *overrides, run_dir="second")
    source_checkpoint = RunDirectory("first").read_checkpoint()
    checkpoint = RunDirectory("second").read_checkpoint()
    np.testing.assert_allclose(checkpoint["params"], source_checkpoint["params"], atol=1e-9)
    np.testing.assert_equal(
        checkpoint["module"]["arrays"]["module/frozen.weight"],
        source_checkpoint["module"]["arrays"]["module/frozen.weight"],
    )
    assert get_reward_count(checkpoint) == 2 * get_reward_count(source_checkpoint)

    third = train_briefly("es", "init_from=second/best.safetensors", iteration_count=1)
    assert third.summary["init_from"]["policy"] == "best"
    total_steps = first.summary["env_steps"] + second.summary["env_steps"]
    assert third.summary["init_from"]["env_steps"] == total_steps


def test_critic_with_other_settings_is_not_inherited():
    train_briefly("ppo", run_dir="source")
    overrides = ["init_from=source/policy.safetensors", "network.critic_activation=tanh", "seed=1"]
    train_briefly("ppo", *overrides, *NO_LEARNING["ppo"], run_dir="run")
    (source_params,) = RunDirectory("source").read_checkpoint()["params"]
    (params,) = RunDirectory("run").read_checkpoint()["params"]
    actor_end = load_policy("source").architecture.actor_param_count
    np.testing.assert_allclose(params[:actor_end], source_params[:actor_end], atol=1e-9)
    assert np.abs(params[actor_end:] - source_params[actor_end:]).max() > 0.1


@pytest.mark.slow
def test_resume_is_exact_without_the_source_run(caplog):
    train_briefly("es", *GRU, run_dir="source")
    overrides = ["init_from=source", "optimizer.schedule=null", "eval.every_steps=null"]
    train_briefly("ppo", *overrides, iteration_count=4, run_dir="uninterrupted")
    train_briefly("ppo", *overrides, iteration_count=2, run_dir="resumed")
    shutil.rmtree("source")
    train_briefly("ppo", *overrides, iteration_count=4, run_dir="resumed")
    assert read_run_output("resumed") == read_run_output("uninterrupted")
    assert "Keeping" not in caplog.text


def test_format_1_policy_can_be_the_source():
    source_path = ROOT / "tests/storage/format_1/run"
    env_id = RunDirectory(source_path).read_config()["env"]["id"]
    overrides = [f"env.id={env_id}", f"init_from={source_path}", "stop.max_iterations=1"]
    policy = train_quickly("es", "gym", *overrides, *NO_LEARNING["es"]).policy
    source_policy = load_policy(source_path)
    np.testing.assert_allclose(policy.parameters, source_policy.parameters, atol=1e-9)
    np.testing.assert_equal(policy.scaling, source_policy.scaling)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init_from=nowhere"], "init_from: .*nowhere .*no policy"),
        (["init_from=source", "network.hidden=[3]"], r"has network.hidden=\[9\], not \[3\]"),
        (["init_from=source", "algo.normalize_observations=false"], "normalize_observations=true"),
        (["init_from=source", "env.id=rich_envs:CueRecall-v0"], "was made for the spaces"),
    ],
)
def test_override_that_would_change_the_policy_is_rejected(overrides, message):
    train_briefly("es", *GRU, iteration_count=1, run_dir="source")
    with pytest.raises(ConfigError, match=message):
        train_briefly("ppo", *overrides, run_dir="new")
    assert not Path("new").exists()


@pytest.mark.slow
def test_sweeps_inherit_the_source_network_or_select_the_cnn():
    for seed in range(2):
        train_briefly("ppo", *GRU, f"seed={seed}", iteration_count=1, run_dir=f"source-{seed}")
    args = ["-m", "algo=es", ENV, "stop.max_iterations=1", "eval.final_episodes=1"]
    process = run_command(*args, "init_from=source-${seed}", "seed=0,1", "hydra.sweep.dir=warm")
    assert process.returncode == 0, process.stderr
    for seed in range(2):
        summary = RunDirectory(f"warm/trial-0000/seed-{seed}").read_summary()
        assert summary["init_from"]["folder"] == str(Path(f"source-{seed}").absolute())
    process = run_command(*args, "env.kwargs.reward_scale=1,2", "hydra.sweep.dir=cold")
    assert process.returncode == 0, process.stderr
    assert load_policy("cold/trial-0001/seed-0").architecture.observation.images
