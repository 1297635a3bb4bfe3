"""How ERL divides its steps, which policy it returns, and what users do with an ERL run."""

import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    ROOT,
    compose_settings,
    create_context_from_settings,
    create_operators,
    drop_metric,
    get_small_overrides,
    mark_slow_except,
    read_run_output,
    run_command,
    train_quickly,
)

import hybrid_search
from hybrid_search import cli, load_policy
from hybrid_search.algorithms.erl import Erl
from hybrid_search.algorithms.return_history import ReturnHistory
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory

SMALL_ERL = [*get_small_overrides("erl"), "compile=true", "env.max_episode_steps=20"]


def train_erl(*overrides, run_dir=None):
    return train_quickly("erl", "u_wall", *SMALL_ERL, *overrides, run_dir=run_dir)


@contextmanager
def create_erl(*overrides):
    """Yield the algorithm, and a function that runs an iteration and returns its policy."""
    settings = compose_settings("algo=erl", "env=u_wall", "workers=1", *SMALL_ERL, *overrides)
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        algorithm = operators.create_algorithm(Erl)

        def run_iteration():
            context.begin_iteration(progress=0)
            return algorithm.iterate(algorithm.incumbent)

        yield algorithm, run_iteration


def script_comparisons(algorithm, *return_pairs):
    """Propose a new candidate in every generation, and give comparisons the results in order."""
    pending_pairs = list(return_pairs)
    algorithm.propose_candidate = lambda: (algorithm.incumbent + 1, np.array([100.0]))
    algorithm.operators.compare_policies = lambda *_, **__: pending_pairs.pop(0)
    return pending_pairs


def create_history(returns):
    history = ReturnHistory()
    for value in returns:
        history.add_return(value)
    return history


def test_history_compares_last_two_quarters_and_subtracts_standard_error():
    history = create_history([-50, 0, 0, 0, 1, 3, 10, 14])
    assert history.recent_mean == 12
    assert history.return_range == 64
    assert history.estimate_min_gain() == pytest.approx(10 - np.sqrt(2 / 2 + 8 / 2))
    assert history.is_far_ahead_of(-20)
    assert not history.is_far_ahead_of(-18)
    assert not ReturnHistory().is_far_ahead_of(-1e9)


@pytest.mark.parametrize(
    ("returns", "min_steps", "is_improving"),
    [
        ([0, 0, 0], 0, True),
        ([0, 0, 0, 0], 1000, False),
        ([0, 9, 9, 9, 9, 9, 9, 9], 1000, True),
        ([0, 9, 9, 9, 9, 9, 9, 9], 0, False),
        ([0, 1, 2, 3, 4, 5, 6, 7], 0, True),
        ([0, 900, 900, 900, 901, 901, 902, 902], 0, False),
        ([0, 9, 0, 9, 0, 9, 1, 10], 0, False),
    ],
    ids=["too_few", "constant", "early", "plateau", "rising", "tiny_gain", "noise"],
)
def test_learner_counts_as_improving_only_with_a_clear_gain(returns, min_steps, is_improving):
    overrides = ["algo.min_learner_gain=0.01", f"algo.min_learner_steps={min_steps}"]
    with create_erl(*overrides) as (algorithm, _):
        algorithm.return_history = create_history(returns)
        assert algorithm.is_learner_improving() == is_improving


def test_run_equals_sac_until_a_generation_runs():
    overrides = ["compile=true", "env.max_episode_steps=20", "stop.max_iterations=8"]
    sac = train_quickly("sac", "u_wall", *get_small_overrides("sac"), *overrides)
    erl = train_erl("algo.min_learner_gain=0.01", *overrides)
    sac_output = read_run_output(sac.folder)
    erl_output = read_run_output(erl.folder)
    assert drop_metric(erl_output.metrics, "is_elite_incumbent") == sac_output.metrics
    assert erl_output.policy_bytes == sac_output.policy_bytes


@pytest.mark.parametrize(
    "search_override",
    mark_slow_except(
        ["algo.searches=[es,novelty]"],
        [
            "algo.searches=[es,novelty]",
            "algo.searches=[es] es_optimizer=sgd",
            *(f"algo.searches=[es] algo.strategy={name}" for name in ("ars", "pgpe", "sep_cma")),
        ],
    ),
)
def test_every_step_enters_the_buffer_within_the_step_limit(search_override):
    result = train_erl("stop.max_env_steps=1500", "algo.population=4", *search_override.split())
    assert 1500 <= result.summary["env_steps"] <= 1530
    checkpoint = RunDirectory(result.folder).read_checkpoint()
    buffer_state = checkpoint["operators"]["learner.0"]["buffer"]
    assert buffer_state["added_step_count"] == result.summary["env_steps"]
    assert any(row.get("es_step_norm") for row in result.metrics)


@pytest.mark.parametrize(("learner_return", "expected_fraction"), [(0, 0.6), (1000, 0.2)])
def test_population_share_is_small_only_while_sac_is_far_ahead(learner_return, expected_fraction):
    overrides = ["algo.max_fitness_step_fraction=0.6", "algo.trailing_step_fraction=0.2"]
    overrides += ["algo.horizon=4", "algo.updates_per_step=0.01"]
    with create_erl(*overrides) as (algorithm, run_iteration):
        algorithm.return_history = create_history([-10, *[learner_return] * 20])
        algorithm.return_history.add_return = lambda _: None
        algorithm.is_challenge_due = lambda: False
        step_counts = {True: 0, False: 0}
        while algorithm.operators.env_steps < 1500 or not algorithm.is_generation_due():
            is_generation = algorithm.is_generation_due()
            previous_steps = algorithm.operators.env_steps
            run_iteration()
            step_counts[is_generation] += algorithm.operators.env_steps - previous_steps
    assert step_counts[True] / sum(step_counts.values()) == pytest.approx(expected_fraction, 0.07)


@pytest.mark.parametrize(("returns", "is_accepted"), [((2, 1), True), ((1, 1), False)])
def test_candidate_needs_a_higher_return_on_new_seeds_whatever_its_fitness(returns, is_accepted):
    with create_erl() as (algorithm, run_iteration):
        actor = run_iteration()
        script_comparisons(algorithm, returns)
        assert torch.equal(run_iteration(), actor + 1 if is_accepted else actor)
        assert torch.equal(algorithm.actor, actor)


@pytest.mark.parametrize(("returns", "is_actor_returned"), [((5, 5), True), ((4, 5), False)])
def test_actor_challenges_elite_once_when_its_training_return_is_higher(returns, is_actor_returned):
    with create_erl() as (algorithm, run_iteration):
        run_iteration()
        pending_pairs = script_comparisons(algorithm, (5, 0), returns)
        elite = run_iteration()
        algorithm.is_generation_due = lambda: False
        assert torch.equal(run_iteration(), elite)
        assert pending_pairs == [returns]

        algorithm.return_history = create_history([6, 6])
        algorithm.return_history.add_return = lambda _: None
        for _ in range(2):  # A second comparison would find no scripted result.
            params = run_iteration()
            assert torch.equal(params, algorithm.actor if is_actor_returned else elite)


@pytest.mark.parametrize("max_env_steps", [400, 10_000])
def test_last_comparison_restores_an_elite_that_is_better_than_the_actor(max_env_steps):
    overrides = [f"stop.max_env_steps={max_env_steps}", "algo.updates_per_step=0.01"]
    with create_erl(*overrides) as (algorithm, run_iteration):
        algorithm.state.has_elite = True
        algorithm.elite = algorithm.actor + 1
        algorithm.is_generation_due = lambda: False
        pending_pairs = script_comparisons(algorithm, (0, 9))
        while algorithm.operators.env_steps < max_env_steps:
            params = run_iteration()
            assert pending_pairs or algorithm.operators.env_steps > max_env_steps - 100
        assert torch.equal(params, algorithm.elite)


@pytest.mark.parametrize("max_env_steps", [740, 1020, 1300])
def test_generations_leave_room_for_the_last_comparison(max_env_steps):
    overrides = [f"stop.max_env_steps={max_env_steps}", "algo.updates_per_step=0.01"]
    overrides += ["algo.population=8", "algo.comparison_episodes=4", "algo.searches=[es]"]
    with create_erl(*overrides) as (algorithm, run_iteration):
        operators = algorithm.operators
        observation_stats = operators._context.observation_stats
        algorithm.state.has_elite = True
        algorithm.elite = algorithm.actor + 1
        while not algorithm.state.is_budget_ending:
            previous_steps = operators._context.counters.fitness_steps
            run_iteration()
        assert operators._context.counters.fitness_steps > previous_steps
        assert "incumbent_return" in operators._context.metrics.values
        if algorithm.state.is_elite_incumbent:
            scored_scaling = observation_stats.scaling.copy()
            observation_stats.commit()
            assert (observation_stats.scaling == scored_scaling).all()


def test_observation_statistics_change_only_while_the_actor_is_the_incumbent():
    with create_erl() as (algorithm, run_iteration):
        observation_stats = algorithm.operators._context.observation_stats
        observed_cases = set()
        for _ in range(30):
            previous_count = observation_stats.count
            previous_steps = algorithm.operators.env_steps
            was_elite_incumbent = algorithm.state.is_elite_incumbent
            run_iteration()
            if algorithm.state.is_elite_incumbent == was_elite_incumbent:
                step_count = algorithm.operators.env_steps - previous_steps
                expected_count = 0 if was_elite_incumbent else step_count
                assert observation_stats.count - previous_count == expected_count
                observed_cases.add(was_elite_incumbent)
    assert observed_cases == {True, False}


class Crash(hybrid_search.Callback):
    """Raises after the checkpoint of each iteration in `Crash.iterations`, once."""

    iterations = ()

    def on_checkpoint(self, state):
        if state.iteration in Crash.iterations:
            Crash.iterations.remove(state.iteration)
            raise ZeroDivisionError


@pytest.mark.slow
def test_resume_is_exact_with_an_elite_an_archive_and_a_step_budget(monkeypatch):
    overrides = [*SMALL_ERL, "workers=1", "stop.max_env_steps=1200", "checkpoint.every_seconds=0"]
    overrides += ["algo.max_fitness_step_fraction=0.7", "eval.final_episodes=3"]

    def train(run_dir):
        return hybrid_search.train(
            "erl", "u_wall", overrides, run_dir, quiet=True, callbacks=[Crash()]
        )

    metrics = train("whole").metrics
    first_win = next(row["iteration"] for row in metrics if row["is_elite_incumbent"])
    monkeypatch.setattr(Crash, "iterations", [first_win, len(metrics) - 1])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            train("resumed")
    train("resumed")
    assert read_run_output(Path("resumed")) == read_run_output(Path("whole"))


@pytest.mark.slow
def test_elite_is_exported_and_can_start_another_run():
    source = train_erl("stop.max_iterations=6", "algo.updates_per_step=0.01")
    assert source.metrics[-1]["is_elite_incumbent"]
    policy = load_policy(source.folder, best=False)
    elite = RunDirectory(source.folder).read_checkpoint()["algorithm"]["elite"]
    np.testing.assert_array_equal(policy.parameters, elite[:, : policy.parameters.shape[1]])

    cli.main(["export", str(source.folder), "policy.onnx", "--last"])
    observations = np.float32([[0, 1, 0.1, 0], [-1, 2, 0, 0.2]])
    session = onnxruntime.InferenceSession("policy.onnx")
    (actions,) = session.run(None, {"observation": observations})
    np.testing.assert_allclose(actions, policy.batch(observations), atol=1e-5)

    overrides = [f"init_from={source.folder}", "init_from_best=false", "stop.max_iterations=6"]
    result = train_erl(*overrides)
    assert result.summary["final_return"] >= source.summary["final_return"] - 0.02


@pytest.mark.slow
def test_erl_escapes_the_u_wall():
    overrides = ["compile=true", "seed=100", "stop.max_env_steps=8e4", "algo.updates_per_step=0.05"]
    overrides += ["network.hidden=[64,64]", "algo.critic_hidden=[32,32]", "algo.batch_size=64"]
    assert train_quickly("erl", "u_wall", *overrides).summary["final_return"] > 0.9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo.searches=[]", "algo.searches"),
        ("algo.searches=[es] algo.novelty_sigma2=1", "does not include novelty"),
        ("algo.searches=[novelty] es_optimizer.lr=1", "does not include es"),
        ("algo.min_learner_steps=5", "algo.min_learner_gain is null"),
        ("env=cartpole", "algo=erl needs Box actions"),
        (
            "env.max_episode_steps=1e8 algo.population=1000 stop.max_env_steps=1e12",
            "recording the episodes of algo.population=1000",
        ),
    ],
)
def test_unsuitable_run_is_refused_with_its_cause(overrides, message):
    with pytest.raises(ConfigError, match=message):
        train_erl(*overrides.split())


@pytest.mark.slow
def test_cem_rl_example_learns_from_the_episodes_of_its_population():
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    overrides = ["algo=cem_rl", "env=pendulum", "stop.max_env_steps=2e4", "workers=1"]
    process = run_command(*overrides, "algo.updates_per_step=0.25", "hydra.run.dir=run")
    assert process.returncode == 0, process.stderr
    run_directory = RunDirectory(Path("run"))
    assert run_directory.read_summary()["final_return"] > -600
    learner_state = run_directory.read_checkpoint()["operators"]["learner.0"]
    assert learner_state["buffer"]["added_step_count"] == run_directory.read_summary()["env_steps"]
