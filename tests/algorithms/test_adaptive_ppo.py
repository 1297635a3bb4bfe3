import itertools

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    compose_settings,
    create_counting_factory,
    get_small_overrides,
    read_run_output,
    train_quickly,
)

from hybrid_search.algorithms.adaptive_ppo import AdaptivePpo, Phase
from hybrid_search.errors import ConfigError
from hybrid_search.learners.ppo.learner import PpoLearner
from hybrid_search.storage.run_directory import RunDirectory

SMALL_OVERRIDES = get_small_overrides("adaptive_ppo")
# Every check finds a plateau, so novelty search and ES both run within 40 iterations.
NOVELTY_OVERRIDES = [
    *SMALL_OVERRIDES,
    "env.kwargs.size=5",
    "algo.plateau_threshold=1e9",
    "algo.population=4",
    "algo.archive_size=3",
    "algo.ppo_budget_fraction=0.8",
    "stop.max_iterations=40",
    "eval.every_steps=null",
]


def get_phase_sequence(result):
    """Return the phases that a run went through, without consecutive repeats."""
    return [phase for phase, _ in itertools.groupby(row["stage"] for row in result.metrics)]


def script_ppo_returns(monkeypatch, get_return):
    """Replace PPO's training return by `get_return(iteration)`."""
    original_train = PpoLearner.train

    def train_with_scripted_return(self, *args, **kwargs):
        params = original_train(self, *args, **kwargs)
        self.train_return = get_return(self._context.counters.iteration)
        return params

    monkeypatch.setattr(PpoLearner, "train", train_with_scripted_return)


@pytest.mark.slow
def test_escapes_local_optimum_of_deceptive_task_and_keeps_solution():
    overrides = ["env.kwargs.size=12", "stop.max_env_steps=80e3", "network.hidden=[16,16]"]
    overrides += ["algo.epochs=2", "algo.horizon=16", "optimizer.lr=0.01", "eval.every_steps=1000"]
    overrides += ["compile=true"]
    assert train_quickly("ppo", "deep_sea", *overrides).summary["final_return"] < 0.5
    result = train_quickly("adaptive_ppo", "deep_sea", *overrides)
    assert result.summary["final_return"] == pytest.approx(0.99)
    is_solved = [row["eval_return"] > 0.9 for row in result.metrics if "eval_return" in row]
    assert all(is_solved[is_solved.index(True) :])


def test_novelty_search_alternates_with_plateaued_ppo_until_es_starts():
    result = train_quickly("adaptive_ppo", "deep_sea", *NOVELTY_OVERRIDES)
    assert get_phase_sequence(result)[:3] == [Phase.PPO, Phase.NOVELTY, Phase.PPO]
    assert [row["stage"] == Phase.ES for row in result.metrics] == [False] * 32 + [True] * 8
    assert [result.metrics[index]["es_lr"] for index in (32, 36)] == pytest.approx([4e-3, 2e-3])


@pytest.mark.parametrize(
    ("env", "budget", "expected_steps"),
    [
        ("acrobot", "1e6", 1e6),
        ("acrobot", "2.2e6", 2e6),
        ("acrobot", "50e6", 40e6),
        ("bipedal_walker", "3e6", 2.4e6),
    ],
)
def test_es_starts_only_after_min_ppo_steps(env, budget, expected_steps):
    settings = compose_settings("algo=adaptive_ppo", f"env={env}", f"stop.max_env_steps={budget}")
    es_start_steps = settings.algo.get_es_start_progress(settings.stop) * float(budget)
    assert es_start_steps == pytest.approx(expected_steps)


def test_fraction_overruled_by_min_ppo_steps_is_rejected_unless_both_are_explicit():
    overrides = ["algo=adaptive_ppo", "env=bipedal_walker", "algo.ppo_budget_fraction=0.2"]
    with pytest.raises(ConfigError, match=r"ppo_budget_fraction=0\.2 would have no effect"):
        compose_settings(*overrides)
    settings = compose_settings(*overrides, "algo.min_ppo_steps=2e6", "stop.max_env_steps=4e6")
    assert settings.algo.get_es_start_progress(settings.stop) == 0.5


def test_ppo_learning_rate_anneals_over_whole_budget_without_es_phase():
    overrides = ["algo.num_envs=2", "algo.horizon=10", "algo.epochs=1", "stop.max_env_steps=200"]
    overrides += ["algo.plateau_threshold=null", "algo.max_clip_fraction=null"]
    overrides += ["optimizer.lr=1.5e-3"]
    metrics = train_quickly("adaptive_ppo", "cartpole_v1", *overrides).metrics
    assert [row["lr"] for row in metrics] == pytest.approx(np.linspace(1.5e-3, 1.5e-4, 10))


def test_noisy_returns_are_not_a_plateau():
    overrides = ["algo.horizon=60", "stop.max_iterations=40"]
    result = train_quickly("adaptive_ppo", "cartpole_v1", *SMALL_OVERRIDES, *overrides)
    assert get_phase_sequence(result) == [Phase.PPO, Phase.ES]


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e4, -1e12)])
@pytest.mark.parametrize(("noise", "is_plateau"), [(0.5, True), (2, False)])
def test_plateau_test_is_invariant_to_return_scale_and_offset(
    noise, is_plateau, scale, offset, monkeypatch
):
    def get_return(iteration):
        # PPO gains 100 after its first return, so a plateau has a standard deviation of at most 1.
        gain = 100 + noise * (-1) ** iteration if iteration > 1 else 0
        return offset + scale * gain

    script_ppo_returns(monkeypatch, get_return)
    overrides = [*SMALL_OVERRIDES, "algo.ppo_budget_fraction=1"]
    overrides += ["env.max_episode_steps=2", "eval.every_steps=null", "stop.max_iterations=24"]
    result = train_quickly("adaptive_ppo", "pendulum", *overrides)
    assert (Phase.NOVELTY in get_phase_sequence(result)) == is_plateau


def test_null_plateau_threshold_disables_novelty_search():
    overrides = [*NOVELTY_OVERRIDES, "algo.plateau_threshold=null"]
    overrides.remove("algo.archive_size=3")
    result = train_quickly("adaptive_ppo", "deep_sea", *overrides)
    assert get_phase_sequence(result) == [Phase.PPO, Phase.ES]


@pytest.mark.parametrize(("env", "network"), [("pendulum", "mlp"), ("cartpole_v1", "gru")])
def test_equals_ppo_bit_for_bit_until_phase_changes(env, network):
    overrides = [*get_small_overrides("ppo"), f"network={network}", "stop.max_env_steps=400"]
    adaptive = read_run_output(train_quickly("adaptive_ppo", env, *overrides, "seed=3").folder)
    ppo = read_run_output(train_quickly("ppo", env, *overrides, "seed=3").folder)
    assert adaptive.metrics == [row | {"stage": Phase.PPO, "rolled_back": 0} for row in ppo.metrics]
    assert adaptive.policy_bytes == ppo.policy_bytes


def test_run_interrupted_in_every_phase_resumes_exactly(monkeypatch):
    env, overrides = "deep_sea", NOVELTY_OVERRIDES
    uninterrupted = train_quickly("adaptive_ppo", env, *overrides)
    assert len(set(get_phase_sequence(uninterrupted))) == 3
    original_iterate = AdaptivePpo.iterate
    call_indices = itertools.count()

    def interrupt_every_fourth_call(self, params):
        if next(call_indices) % 4 == 3:
            raise KeyboardInterrupt
        return original_iterate(self, params)

    monkeypatch.setattr(AdaptivePpo, "iterate", interrupt_every_fourth_call)
    overrides = [*overrides, "checkpoint.every_seconds=0"]
    for _ in range((len(uninterrupted.metrics) - 1) // 3):
        with pytest.raises(KeyboardInterrupt):
            train_quickly("adaptive_ppo", env, *overrides, run_dir="resumed")
    train_quickly("adaptive_ppo", env, *overrides, run_dir="resumed")
    assert read_run_output("resumed") == read_run_output(uninterrupted.folder)


@pytest.mark.slow
def test_checkpoint_omits_unused_novelty_archive():
    def get_checkpoint_size(archive_size):
        overrides = [f"algo.archive_size={archive_size}", "stop.max_iterations=2"]
        result = train_quickly("adaptive_ppo", "deep_sea", *overrides)
        return RunDirectory(result.folder).checkpoint_path.stat().st_size

    assert get_checkpoint_size(1000) == pytest.approx(get_checkpoint_size(1), rel=0.01)


@pytest.mark.parametrize(
    "extension",
    [
        ["stop.max_iterations=90"],
        # This budget is below algo.min_ppo_steps, so a new run would have no ES phase.
        ["stop.max_iterations=null", "stop.max_env_steps=3000"],
    ],
    ids=["iterations", "env_steps"],
)
def test_extended_run_stays_in_es_phase(extension):
    overrides = [*NOVELTY_OVERRIDES, "stop.max_env_steps=null"]
    overrides.remove("algo.min_ppo_steps=null")
    train_quickly("adaptive_ppo", "deep_sea", *overrides, run_dir="run")
    extended = train_quickly("adaptive_ppo", "deep_sea", *extension, run_dir="run")
    assert len(extended.metrics) > 41
    assert {row["stage"] for row in extended.metrics[32:]} == {Phase.ES}
    assert all(0 < row["es_lr"] <= 4e-3 for row in extended.metrics[40:])
    assert extended.metrics[-1]["es_lr"] < extended.metrics[40]["es_lr"]


def test_observation_statistics_are_frozen_once_there_is_an_incumbent():
    result = train_quickly("adaptive_ppo", "deep_sea", *NOVELTY_OVERRIDES)
    *_, last_ppo_row = itertools.takewhile(lambda row: row["stage"] == Phase.PPO, result.metrics)
    checkpoint = RunDirectory(result.folder).read_checkpoint()
    assert checkpoint["context"]["observation_stats"]["count"] == last_ppo_row["env_steps"]


@pytest.mark.parametrize("roll_back", [True, False])
def test_harmful_es_update_is_rolled_back(roll_back, monkeypatch):
    # The update is scripted, because even a huge random one sometimes balances the pole.
    run_generation = AdaptivePpo.run_es_generation
    monkeypatch.setattr(
        AdaptivePpo, "run_es_generation", lambda self: run_generation(self).fill_(1e-6)
    )
    overrides = ["algo.epochs=4", "algo.horizon=32", "network.hidden=[16]", "optimizer.lr=0.01"]
    overrides += ["algo.ppo_budget_fraction=0.5", "algo.min_ppo_steps=null", "algo.population=2"]
    overrides += ["algo.plateau_threshold=null"]
    overrides += ["stop.max_iterations=40", "eval.episodes=1", f"algo.roll_back={roll_back}"]
    result = train_quickly("adaptive_ppo", "cartpole_v1", *overrides)
    final_params = RunDirectory(result.folder).read_checkpoint()["params"]
    assert (final_params.max() > 1e-3) == roll_back
    assert result.metrics[-1]["rolled_back"] == roll_back


def test_steps_of_every_phase_and_comparison_are_counted():
    env_factory, step_counts = create_counting_factory(
        lambda: gym.make("hybrid_search.tasks:DeepSea-v0", size=5)
    )
    overrides = [override for override in NOVELTY_OVERRIDES if "kwargs" not in override]
    overrides += ["algo.horizon=15"]
    result = train_quickly("adaptive_ppo", env_factory, *overrides)
    assert set(get_phase_sequence(result)) == set(Phase)
    assert result.summary["env_steps"] == step_counts["train"]
