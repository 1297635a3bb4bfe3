"""`make test-envs`: third-party vector envs learn, evaluate without bias, and resume exactly."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import get_small_overrides, read_training_output, run_plain_episodes, train_quickly

from hybrid_search import cli, load_policy

ALE_OVERRIDES = [
    "env.id=ale_py:ALE/Breakout-v5",
    "env.backend=vector",
    "env.kwargs.max_num_frames_per_episode=240",
]
ENVPOOL_OVERRIDES = ["env.backend=envpool", "env.max_episode_steps=60"]
ENV_OVERRIDES = {
    "jax": ["env.id=phys2d/Pendulum-v0", "env.backend=vector", "env.max_episode_steps=15"],
    "ale": ALE_OVERRIDES,
    "ale_same_step": [*ALE_OVERRIDES, "env.kwargs.autoreset_mode=SameStep"],
    "envpool_atari": ["env.id=Breakout-v5", *ENVPOOL_OVERRIDES],
    "envpool_dict": ["env.id=MiniGrid-Empty-5x5-v0", *ENVPOOL_OVERRIDES],
}


@pytest.mark.parametrize("algo", ["ppo", "es"])
@pytest.mark.parametrize("env_name", ENV_OVERRIDES)
def test_resume_is_exact_and_eval_reproduces_final_return(env_name, algo, capsys):
    overrides = [*ENV_OVERRIDES[env_name], *get_small_overrides(algo), "optimizer.schedule=null"]
    train_algorithm = partial(train_quickly, algo, "gym", *overrides)
    summary = train_algorithm("stop.max_iterations=4", run_dir="uninterrupted").summary
    assert summary["backend"] == "vector"
    assert summary["repeatable"] is True

    train_algorithm("stop.max_iterations=2", run_dir="resumed")
    train_algorithm("stop.max_iterations=4", run_dir="resumed")
    assert read_training_output("resumed") == read_training_output("uninterrupted")

    cli.main(["eval", "uninterrupted", "--last", "--episodes", "3"])
    printed_return = capsys.readouterr().out.split()[1].replace(",", "")
    assert float(printed_return) == pytest.approx(summary["final_return"], rel=0.01, abs=0.01)


@pytest.mark.parametrize("algo", ["ppo", "es"])
def test_policy_from_vector_cartpole_solves_single_cartpole(algo):
    overrides = ["env.backend=vector", "eval.final_episodes=30", "compile=true"]
    if algo == "es":
        overrides.append("stop.max_env_steps=1e6")
    # One run can end just after a drop in return, so the test takes the median of three.
    results = [train_quickly(algo, "cartpole_v1", *overrides, f"seed={seed}") for seed in range(3)]
    _, result, _ = sorted(results, key=lambda result: result.summary["final_return"])
    assert result.summary["final_return"] > 475
    last_policy = load_policy(result.folder, best=False)
    returns = run_plain_episodes(gym.make("CartPole-v1"), last_policy, range(30))
    assert np.mean(returns) > 475


def test_ppo_learns_on_async_vector_env():
    result = train_quickly(
        "ppo", lambda: gym.make_vec("CartPole-v1", 2, "async"), "stop.max_env_steps=2e4"
    )
    assert result.summary["final_return"] > 150
