"""The contract that every registered algorithm must meet, with both of its learner's back ends."""

import importlib.metadata
import json
import math
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    PAPER_ALGORITHMS,
    compose_settings,
    create_context_from_settings,
    create_counting_factory,
    create_operators,
    get_small_overrides,
    needs_continuous_actions,
    read_run_output,
    read_training_output,
    train_quickly,
)
from PIL import Image

from hybrid_search import load_policy
from hybrid_search.algorithms.es import Es
from hybrid_search.algorithms.es_ppo import EsPpo
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.config.inherited_settings import get_optimizer_usage
from hybrid_search.settings.algo import RecombineSettings, RefinedSampleSettings, RefineSettings
from hybrid_search.storage.run_directory import RunDirectory

# Tests elsewhere register algorithms of their own.
BUILTIN_ALGORITHMS = sorted(
    name
    for name, algorithm_class in ALGORITHMS.items()
    if algorithm_class.__module__.startswith("hybrid_search.")
)
STICKY_ENV_OVERRIDES = ["env.id=toy_envs:Sticky-v0", "eval.every_steps=100"]
PPO_METRICS = {
    "policy_loss",
    "value_loss",
    "approx_kl",
    "clip_fraction",
    "entropy",
    "explained_variance",
}
SAC_METRICS = {"policy_loss", "value_loss", "entropy", "q_value", "temperature"}


def list_backend_cases(algorithms):
    """Pair each algorithm with the default kernel back end and, if it has a learner, with torch's.

    `make test` runs torch's back end with one member and with several, and `make test-slow` runs
    it with the other algorithms.
    """
    cases = []
    for algorithm in algorithms:
        cases.append(pytest.param(algorithm, "compile=true", id=f"{algorithm}-kernel"))
        if ALGORITHMS[algorithm].Settings.takes_gradients():
            marks = () if algorithm in ("ppo", "es_ppo") else pytest.mark.slow
            cases.append(
                pytest.param(algorithm, "compile=false", id=f"{algorithm}-torch", marks=marks)
            )
    return cases


def read_adam_step_count(result):
    learner_state = RunDirectory(result.folder).read_checkpoint()["operators"]["learner.0"]
    return learner_state["optimizer"]["step_count"]


for_every_algorithm = pytest.mark.parametrize("algorithm", BUILTIN_ALGORITHMS)
for_every_algorithm_and_backend = pytest.mark.parametrize(
    ("algorithm", "backend_override"), list_backend_cases(BUILTIN_ALGORITHMS)
)


def test_paper_algorithms_are_registered():
    assert set(PAPER_ALGORITHMS) <= set(BUILTIN_ALGORITHMS)


@for_every_algorithm
def test_run_writes_summary_metrics_and_curve(algorithm):
    overrides = [*get_small_overrides(algorithm), "stop.max_iterations=4"]
    is_off_policy = needs_continuous_actions(algorithm)
    if is_off_policy:
        overrides += ["env.id=toy_envs:Sticky-v0"]
    result = train_quickly(algorithm, "gym" if is_off_policy else "cartpole", *overrides)
    summary = json.loads((result.folder / "summary.json").read_text())
    assert summary == result.summary
    assert summary["format_version"] == 3
    assert summary["iterations"] == 4
    assert summary["stop_reason"] == "max_iterations"
    assert summary["versions"]["torch"] == importlib.metadata.version("torch")
    assert [row["iteration"] for row in result.metrics] == [1, 2, 3, 4]
    assert summary["env_steps"] == result.metrics[-1]["env_steps"]
    assert all(math.isfinite(value) for row in result.metrics for value in row.values())
    metric_names = {name for row in result.metrics for name in row}
    assert (metric_names >= PPO_METRICS) == ALGORITHMS[algorithm].Settings.needs_critic
    assert (metric_names >= SAC_METRICS) == is_off_policy
    assert ("population_std" in metric_names) == (algorithm not in ("ppo", "sac"))
    assert Image.open(result.folder / "curve.png").size == (800, 460)


@for_every_algorithm_and_backend
def test_result_depends_only_on_seed(algorithm, backend_override):
    def train_and_read(*extra_overrides):
        overrides = [*STICKY_ENV_OVERRIDES, *get_small_overrides(algorithm), backend_override]
        result = train_quickly(
            algorithm, "gym", *overrides, "stop.max_iterations=4", *extra_overrides
        )
        return read_run_output(result.folder)

    expected = train_and_read("seed=0")
    assert train_and_read("seed=0", "checkpoint.every_seconds=0") == expected
    other_evaluation = train_and_read("seed=0", "eval.every_steps=null", "eval.episodes=2")
    assert other_evaluation.policy_bytes == expected.policy_bytes
    assert train_and_read("seed=1").policy_bytes != expected.policy_bytes


@for_every_algorithm_and_backend
def test_result_does_not_depend_on_workers(algorithm, backend_override):
    overrides = [*STICKY_ENV_OVERRIDES, *get_small_overrides(algorithm), backend_override]
    overrides += ["stop.max_iterations=3"]
    serial = train_quickly(algorithm, "gym", *overrides, "workers=1")
    parallel = train_quickly(algorithm, "gym", *overrides, "workers=2")
    assert read_run_output(serial.folder) == read_run_output(parallel.folder)


@pytest.mark.parametrize(
    ("algorithm", "backend_override"),
    list_backend_cases(name for name in BUILTIN_ALGORITHMS if not ALGORITHMS[name].needs_budget),
)
@pytest.mark.parametrize("env_kind", ["python_env", "compiled_env"])
def test_extended_run_equals_uninterrupted_run(algorithm, backend_override, env_kind):
    env_overrides = STICKY_ENV_OVERRIDES
    if env_kind == "compiled_env":
        env_overrides = ["env=u_wall" if needs_continuous_actions(algorithm) else "env=cartpole_v1"]
    overrides = [*env_overrides, *get_small_overrides(algorithm), backend_override]
    overrides += ["optimizer.schedule=null"]
    if get_optimizer_usage(ALGORITHMS[algorithm].Settings)["es_optimizer"]:
        overrides += ["es_optimizer.schedule=null"]
    uninterrupted = train_quickly(algorithm, None, *overrides, "stop.max_iterations=7")
    for iteration_count in (1, 4, 7):
        budget = f"stop.max_iterations={iteration_count}"
        train_quickly(algorithm, None, *overrides, budget, run_dir="extended")
    assert read_training_output("extended") == read_training_output(uninterrupted.folder)


@for_every_algorithm
def test_reported_steps_equal_steps_counted_by_env(algorithm):
    env_factory, step_counts = create_counting_factory(
        lambda: gym.make("toy_envs:ConfigurableSpaces-v0", action="asymmetric")
    )
    overrides = [*get_small_overrides(algorithm), "stop.max_iterations=4", "compile=true"]
    summary = train_quickly(algorithm, env_factory, *overrides).summary
    assert summary["env_steps"] == step_counts["train"]
    assert summary["eval_steps"] == step_counts["eval"] == (1 + 4) * 6


@pytest.mark.slow
@for_every_algorithm
def test_training_on_bipedal_walker_changes_actor_and_its_actions(algorithm, monkeypatch):
    algorithm_class = ALGORITHMS[algorithm]
    original_iterate = algorithm_class.iterate
    input_params = []

    def record_and_iterate(self, params):
        input_params.append(params.numpy().copy())
        return original_iterate(self, params)

    monkeypatch.setattr(algorithm_class, "iterate", record_and_iterate)
    overrides = [*get_small_overrides(algorithm), "env.max_episode_steps=30"]
    result = train_quickly(algorithm, "bipedal_walker", *overrides, "stop.max_iterations=2")
    final_actor = load_policy(result.folder, best=False).parameters
    initial_actor = input_params[0][:, : final_actor.shape[1]]
    assert (final_actor != initial_actor).mean() > 0.5
    action = result.policy(np.zeros(24))
    assert action.shape == (4,)
    assert not np.array_equal(action, result.policy(np.ones(24)))
    assert math.isfinite(result.summary["final_return"])


@pytest.mark.parametrize("algorithm", PAPER_ALGORITHMS)
def test_paper_preset_solves_cartpole(algorithm):
    summary = train_quickly(algorithm, "cartpole", "compile=true", "eval.final_episodes=20").summary
    assert summary["stop_reason"] == "target_return"
    assert summary["final_return"] > 150


@pytest.mark.parametrize(
    ("algorithm", "operator_settings_classes", "extra_fields"),
    [
        ("ppo", [RefineSettings], set()),
        ("es", [RecombineSettings], set()),
        ("max_ppo", [RefinedSampleSettings], set()),
        ("es_ppo", [RecombineSettings, RefinedSampleSettings], set()),
        ("alt_ppo", [RecombineSettings, RefineSettings], {"es_every"}),
    ],
)
def test_operator_settings_cover_preset(algorithm, operator_settings_classes, extra_fields):
    # A user-defined algorithm that starts from this preset inherits only these classes.
    operator_fields = {name for model in operator_settings_classes for name in model.model_fields}
    algo_settings = compose_settings(f"algo={algorithm}", "env=pendulum").algo
    assert set(algo_settings.model_dump()) == operator_fields | extra_fields


def test_es_ppo_without_ppo_iterations_equals_es():
    settings = compose_settings("algo=es_ppo", "algo.ppo_iterations=0", "compile=false")

    def run_iterations(algorithm_class):
        with closing(create_context_from_settings(settings)) as context:
            operators = create_operators(context, settings)
            initial_params = operators.initial_parameters()
            algorithm = operators.create_algorithm(algorithm_class)
            context.rng.numpy = np.random.default_rng(0)  # Creating a learner draws env seeds.
            params = initial_params
            for _ in range(5):
                params = algorithm.iterate(params)
        assert not torch.equal(params, initial_params)
        return params, context.counters.env_steps

    es_ppo_params, es_ppo_steps = run_iterations(EsPpo)
    es_params, es_steps = run_iterations(Es)
    assert torch.equal(es_ppo_params, es_params)
    assert es_ppo_steps == es_steps


def test_alt_ppo_runs_es_every_jth_iteration_and_keeps_adam_state():
    overrides = [*get_small_overrides("alt_ppo"), "algo.es_every=3", "stop.max_iterations=7"]
    result = train_quickly("alt_ppo", "cartpole", *overrides)
    assert [row["iteration"] for row in result.metrics if "policy_loss" not in row] == [3, 6]
    assert read_adam_step_count(result) == 5 * 3


@pytest.mark.parametrize("algorithm", ["es_ppo", "max_ppo"])
@pytest.mark.parametrize(("keep_state", "generation_count"), [(False, 1), (True, 3)])
def test_adam_state_is_reset_each_generation_unless_kept(algorithm, keep_state, generation_count):
    overrides = [*get_small_overrides(algorithm), f"algo.keep_optimizer_state={keep_state}"]
    result = train_quickly(algorithm, "cartpole", *overrides, "stop.max_iterations=3")
    assert read_adam_step_count(result) == generation_count * 2 * 3
