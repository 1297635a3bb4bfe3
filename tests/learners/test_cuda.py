"""Whole runs with `device=cuda`."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import PAPER_ALGORITHMS, get_small_overrides, read_run_output, train_quickly

from hybrid_search.algorithms.adaptive_ppo import Phase
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.errors import ConfigError
from hybrid_search.training.trainer import Trainer

pytestmark = pytest.mark.cuda
CUDA = "device=cuda"


@pytest.mark.parametrize("algorithm", PAPER_ALGORITHMS)
def test_paper_preset_solves_cartpole(algorithm):
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    summary = train_quickly(algorithm, "cartpole", CUDA, "eval.final_episodes=20").summary
    assert torch.cuda.max_memory_allocated() > initial_bytes
    assert summary["stop_reason"] == "target_return"
    assert summary["final_return"] > 150


def test_novelty_search_solves_u_wall():
    overrides = [CUDA, "env.kwargs.depth=4", "env.reuse_instances=true"]
    result = train_quickly("adaptive_ppo", "u_wall", *overrides)
    assert any(row["stage"] == Phase.NOVELTY for row in result.metrics)
    assert result.summary["final_return"] > 0.9


@pytest.mark.parametrize("algorithm", sorted(ALGORITHMS))
def test_run_resumed_with_workers_equals_uninterrupted_run(algorithm, monkeypatch):
    overrides = [CUDA, *get_small_overrides(algorithm), "env.backend=gymnasium"]
    overrides += ["env.max_episode_steps=30", "stop.max_iterations=6"]
    uninterrupted = train_quickly(algorithm, "bipedal_walker", *overrides)
    run_iteration = Trainer._run_iteration
    iteration_count = 0

    def interrupt_third_iteration(trainer):
        nonlocal iteration_count
        iteration_count += 1
        if iteration_count == 3:
            raise KeyboardInterrupt
        return run_iteration(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_run_iteration", interrupt_third_iteration)
        train_quickly(
            algorithm, "bipedal_walker", *overrides, "checkpoint.every_seconds=0", run_dir="run"
        )
    train_quickly(algorithm, "bipedal_walker", *overrides, "workers=2", run_dir="run")
    assert read_run_output("run") == read_run_output(uninterrupted.folder)


def test_adaptive_ppo_runs_es():
    overrides = [*get_small_overrides("adaptive_ppo"), "stop.max_env_steps=2e3"]
    overrides += ["env.max_episode_steps=2"]
    rows = train_quickly("adaptive_ppo", "pendulum", CUDA, *overrides).metrics
    assert any(row["stage"] == Phase.ES for row in rows)
    assert any(row.get("es_step_norm") for row in rows)


def test_saved_policy_gives_same_action_without_gpu():
    overrides = [CUDA, *get_small_overrides("ppo"), "stop.max_iterations=2"]
    result = train_quickly("ppo", "pendulum", *overrides)
    script = "import hybrid_search, sys; print(hybrid_search.load_policy(sys.argv[1])([1, 0, 2]))"
    output = subprocess.check_output(
        [sys.executable, "-c", script, result.folder], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert output.decode().strip() == str(result.policy([1, 0, 2]))


def test_population_too_large_for_gpu_is_rejected():
    with pytest.raises(ConfigError, match=r"algo\.population=1000000 with network\.hidden"):
        train_quickly("es", "cartpole", CUDA, "algo.population=1000000", "network.hidden=[512,512]")
