"""The reported step counts equal those counted inside the env, and training meets its budget."""

import random

import pytest
from counted_envs import read_step_counts
from helpers import mark_slow_except

import hybrid_search
from hybrid_search.runtime.step_budget import BudgetTooSmallError

ALGORITHMS = [
    "ppo",
    "es",
    "es_ppo",
    "max_ppo",
    "alt_ppo",
    "pbt",
    "adaptive_ppo",
    "averaging_ppo",
    "sac",
    "erl",
]
OVERRIDES_BY_BACKEND = {
    "python": ["env.id=counted_envs:Tracking-v0", "workers=1"],
    "workers": ["env.id=counted_envs:Tracking-v0", "workers=2"],
    "isolated": ["env.id=counted_envs:Tracking-v0", "workers=1", "env.isolate=true"],
    "vector": ["env.id=counted_envs:VectorTracking-v0", "workers=1"],
}
QUICK_CASES = [
    *((algorithm, "python", 0) for algorithm in ALGORITHMS),
    ("es_ppo", "vector", 0),
    ("es", "vector", 0),
    ("alt_ppo", "workers", 0),
]
ALL_CASES = [
    *((algorithm, "python", seed) for algorithm in ALGORITHMS for seed in range(6)),
    *((algorithm, "vector", seed) for algorithm in ALGORITHMS for seed in range(3)),
    *((algorithm, "workers", 0) for algorithm in ALGORITHMS),
    ("ppo", "isolated", 0),
    ("es", "isolated", 0),
]


def sample_algorithm_overrides(algorithm, rng):
    overrides = [f"algo={algorithm}"]
    if algorithm == "averaging_ppo":
        overrides = ["algo=max_ppo", "algo.name=averaging_ppo:averaging_ppo"]
    if algorithm != "es":
        overrides += [
            f"algo.horizon={rng.choice([7, 50, 128, 300])}",
            f"algo.num_envs={rng.randint(1, 4)}",
        ]
    if algorithm in ("sac", "erl"):
        overrides += ["algo.learning_starts=100", "algo.updates_per_step=0.01"]
    if algorithm not in ("ppo", "sac"):
        overrides += [
            f"algo.population={rng.choice([2, 4, 6])}",
            f"algo.episodes={rng.randint(1, 3)}",
        ]
    if algorithm in ("es_ppo", "max_ppo"):
        overrides += [f"algo.ppo_iterations={rng.randint(1, 3)}"]
    if algorithm in ("es_ppo", "max_ppo", "alt_ppo", "pbt"):
        overrides += [f"algo.max_fitness_step_fraction={rng.choice(['null', 0.3])}"]
    if algorithm == "erl":
        overrides += ["algo.min_learner_gain=null"]
    if algorithm == "alt_ppo":
        overrides += ["algo.es_every=2"]
    if algorithm == "adaptive_ppo":
        overrides += ["algo.min_ppo_steps=null", "algo.ppo_budget_fraction=0.5"]
    return overrides


def sample_env_overrides(backend, log_path, rng):
    overrides = [
        *OVERRIDES_BY_BACKEND[backend],
        f"env.kwargs.log_path={log_path}",
        f"env.kwargs.min_length={rng.choice([3, 20])}",
        f"env.kwargs.max_length={rng.choice([20, 60])}",
    ]
    if backend != "vector" and rng.random() < 0.5:
        overrides += ["env.max_episode_steps=40"]
    if backend != "vector" and rng.random() < 0.3:
        overrides += ["env.eval_kwargs.min_length=5"]
    return overrides


@pytest.mark.parametrize(("algorithm", "backend", "seed"), mark_slow_except(QUICK_CASES, ALL_CASES))
def test_step_counts_are_exact_and_within_budget(algorithm, backend, seed, tmp_path):
    rng = random.Random(f"{algorithm} {backend} {seed}")
    log_path = tmp_path / "steps.log"
    overrides = [
        *sample_algorithm_overrides(algorithm, rng),
        *sample_env_overrides(backend, log_path, rng),
        f"seed={seed}",
        "eval.final_episodes=2",
    ]

    def train_and_check(budget, run_dir):
        all_overrides = [*overrides, f"stop.max_env_steps={budget}"]
        summary = hybrid_search.train(None, "gym", all_overrides, run_dir, quiet=True).summary
        assert budget <= summary["env_steps"] < 1.02 * budget
        assert summary["stop_reason"] == "max_env_steps"
        assert summary["total_env_steps"] == read_step_counts(log_path)["total_env_steps"]
        return summary

    budget = rng.randint(200, 2500)
    for run_dir in ("first", "second", "third"):
        log_path.write_bytes(b"")
        try:
            summary = train_and_check(budget, run_dir)
            break
        except BudgetTooSmallError as error:
            budget = error.min_env_steps
    else:
        pytest.fail("the suggested budget was refused twice")
    if backend != "vector":
        assert read_step_counts(log_path).items() <= summary.items()

    # An extension adds a probe, a replay of the unfinished episodes and a second final evaluation.
    train_and_check(summary["env_steps"] + rng.randint(1, 1000), run_dir)
