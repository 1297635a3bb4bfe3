"""`make test-learning`: complete runs with the default learner and the built-in presets."""

import statistics

import pytest
from helpers import PAPER_ALGORITHMS, read_run_output

import hybrid_search


def train_with_defaults(algo, env, *overrides):
    return hybrid_search.train(algo, env, overrides, quiet=True)


@pytest.mark.parametrize("algo", PAPER_ALGORITHMS)
def test_paper_preset_reaches_the_target_return_on_every_seed(algo):
    summaries = [train_with_defaults(algo, "cartpole", f"seed={seed}").summary for seed in range(5)]
    assert {summary["stop_reason"] for summary in summaries} == {"target_return"}
    assert statistics.median(summary["final_return"] for summary in summaries) >= 195


@pytest.mark.parametrize("algo", [*PAPER_ALGORITHMS, "adaptive_ppo", "pbt"])
def test_tuned_preset_solves_cartpole_v1(algo):
    results = [
        train_with_defaults(algo, "cartpole_v1", f"seed={seed}", "stop.max_env_steps=5e5")
        for seed in range(3)
    ]
    assert statistics.median(result.summary["final_return"] for result in results) >= 475


@pytest.mark.parametrize("env", ["pendulum", "acrobot"])
def test_kernel_backend_matches_torch_and_is_deterministic(env):
    overrides = ["stop.max_iterations=2", "eval.final_episodes=1"]
    torch_result = train_with_defaults("ppo", env, *overrides, "compile=false")
    kernel_result = train_with_defaults("ppo", env, *overrides, "compile=true")
    repeated_result = train_with_defaults("ppo", env, *overrides, "compile=true")
    assert kernel_result.summary["compiled"]
    expected_params = pytest.approx(torch_result.policy.parameters, abs=2e-3)
    assert kernel_result.policy.parameters == expected_params
    assert read_run_output(kernel_result.folder) == read_run_output(repeated_result.folder)
