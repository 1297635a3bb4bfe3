"""`init_from=module:function`, and `train(..., init_from=callable)`."""

import sys
from functools import partial
from pathlib import Path

import averaging_ppo  # noqa: F401
import counting_envs
import gymnasium as gym
import numpy as np
import pytest
import rich_envs
import teachers
import torch
from helpers import (
    QUICK_OVERRIDES,
    compose_settings,
    get_small_overrides,
    mark_slow_except,
    read_run_output,
)

import hybrid_search
from hybrid_search.errors import ConfigError
from hybrid_search.settings.run import get_identity_values
from hybrid_search.storage.code_version import CodeChangedError
from hybrid_search.training import cloning

ENV = "teachers:Imitation-v0"
TEACHER = "teachers:choose_action"
MAX_RETURN = 8
ALGORITHMS = ["ppo", "es", "es_ppo", "max_ppo", "alt_ppo", "pbt", "adaptive_ppo", "sac", "erl"]
SHORT_CLONING = ["cloning.max_env_steps=40", "cloning.updates_per_round=2"]
ACCURATE_CLONING = [
    "cloning.max_env_steps=600",
    "cloning.updates_per_round=100",
    "cloning.lr=0.02",
    "network.hidden=[16]",
    "eval.episodes=20",
]


def train_clone(teacher, *overrides, algo="ppo", env=ENV, run_dir=None, **arguments):
    all_overrides = [*QUICK_OVERRIDES, *get_small_overrides(algo), "stop.max_iterations=1"]
    return hybrid_search.train(
        algo, env, [*all_overrides, *overrides], run_dir, quiet=True, init_from=teacher, **arguments
    )


def get_clone_return(result):
    assert result.metrics[0]["iteration"] == 0
    return result.metrics[0]["eval_return"]


@pytest.mark.parametrize("kind", mark_slow_except(["dict"], list(teachers.ACTION_SPACES)))
def test_clone_imitates_teacher_in_every_action_space(kind):
    teacher = partial(teachers.choose_action, kind=kind)
    result = train_clone(teacher, *ACCURATE_CLONING, f"env.kwargs.kind={kind}")
    assert result.metrics[0]["untrained_return"] < 0.5 * MAX_RETURN
    assert get_clone_return(result) > 0.85 * MAX_RETURN


@pytest.mark.parametrize("algo", mark_slow_except(["pbt"], ALGORITHMS))
def test_every_algorithm_continues_from_clone(algo):
    result = train_clone(TEACHER, *ACCURATE_CLONING, "stop.max_iterations=2", algo=algo)
    assert [row["iteration"] for row in result.metrics] == [0, 1, 2]
    assert get_clone_return(result) > 0.85 * MAX_RETURN
    assert result.summary["final_return"] > 0.7 * MAX_RETURN


@pytest.mark.slow
def test_user_algorithm_continues_from_clone():
    overrides = ["algo.name=averaging_ppo", "algo.ppo_iterations=1"]
    result = train_clone(TEACHER, *ACCURATE_CLONING, *overrides, algo="es_ppo")
    assert result.summary["final_return"] > 0.7 * MAX_RETURN


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["network=linear", "network.hidden=[]"],
        ["network=module", "network.target=modules:InputBatchNorm"],
        ["network=module", "network.target=modules:Plain", "network.input_scaling=per_channel"],
    ],
)
def test_clone_imitates_teacher_with_other_networks(overrides):
    result = train_clone(TEACHER, *ACCURATE_CLONING, "cloning.updates_per_round=400", *overrides)
    assert get_clone_return(result) > 0.85 * MAX_RETURN
    assert result.summary["final_return"] > 0.7 * MAX_RETURN


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "es"])
def test_gru_clones_stateful_teacher(algo):
    overrides = ["network=gru", "network.gru_hidden_size=8", "network.encoder_dim=8"]
    result = train_clone(
        teachers.CueMemory(),
        *ACCURATE_CLONING,
        *overrides,
        "cloning.max_env_steps=200",
        "cloning.updates_per_round=40",
        algo=algo,
        env=rich_envs.CueRecall,
    )
    assert get_clone_return(result) == 1


@pytest.mark.slow
def test_cnn_is_selected_and_cloned_for_images():
    overrides = [*ACCURATE_CLONING, "cloning.max_env_steps=400", "cloning.updates_per_round=40"]
    result = train_clone("teachers:locate_pixel", *overrides, env=rich_envs.PixelLocation)
    assert result.policy.network.convolutions
    assert get_clone_return(result) >= 0.9


@pytest.mark.slow
def test_teacher_gets_action_mask():
    teacher = teachers.choose_highest_legal_action
    overrides = [*ACCURATE_CLONING, "cloning.max_env_steps=200", "cloning.updates_per_round=50"]
    result = train_clone(teacher, *overrides, env=rich_envs.MaskedChoice)
    assert get_clone_return(result) == rich_envs.MaskedChoice.EPISODE_LENGTH


def test_masked_teacher_action_is_neither_taken_nor_a_label():
    """`CompositeSpaces` asserts that each action is legal, and often masks this teacher's tool."""
    action = {"force": np.float32([3.5, 2.5]), "tool": (2, np.int8([1, 1]))}
    overrides = ["cloning.max_env_steps=100", "cloning.updates_per_round=10"]
    result = train_clone(lambda _: action, *overrides, env=rich_envs.CompositeSpaces)
    env = rich_envs.CompositeSpaces()
    observation, _ = env.reset(seed=0)
    mask = {"force": None, "tool": (np.int8([1, 1, 1]), [[1, 1], [0, 1]])}
    assert result.policy(observation, mask)["tool"][0] == 2


@pytest.mark.parametrize("is_dagger", mark_slow_except([True], [True, False]))
def test_clone_acts_after_first_round_only_with_dagger(is_dagger):
    actions = []

    class ActionRecorder(gym.ActionWrapper):
        def action(self, action):
            actions.append(tuple(action))
            return action

    overrides = [*SHORT_CLONING, "cloning.max_env_steps=520", f"cloning.dagger={is_dagger}"]
    train_clone(lambda _: [11, 19], *overrides, env=lambda: ActionRecorder(teachers.Imitation()))
    assert actions.count((11, 19)) == (512 if is_dagger else 520)


@pytest.mark.slow
def test_cloning_ends_once_error_is_within_tolerance():
    overrides = [*ACCURATE_CLONING, "cloning.max_env_steps=1100"]
    init_from = train_clone(TEACHER, *overrides).summary["init_from"]
    assert init_from["cloning_steps"] == 1024
    assert init_from["action_error"] < 0.02
    inaccurate = train_clone(TEACHER, *SHORT_CLONING, "cloning.max_env_steps=1100")
    assert inaccurate.summary["init_from"]["cloning_steps"] == 1100


@pytest.mark.parametrize("normalize_rewards", mark_slow_except([True], [True, False]))
def test_critic_warmup_reduces_first_value_loss(normalize_rewards):
    def create_env():
        return gym.wrappers.TransformReward(teachers.Imitation(), lambda _: 300)

    def measure_value_loss(*overrides):
        overrides += (*SHORT_CLONING, f"algo.normalize_rewards={normalize_rewards}")
        return train_clone(TEACHER, *overrides, env=create_env).metrics[1]["value_loss"]

    unwarmed_loss = measure_value_loss("cloning.warm_up_critic=false")
    assert measure_value_loss() < (1e-3 if normalize_rewards else 1e-3 * unwarmed_loss)
    assert unwarmed_loss > 1e4


@pytest.mark.parametrize(
    "env", mark_slow_except(["Counting-v0"], ["Counting-v0", "CountingVector-v0"])
)
def test_cloning_steps_count_towards_budget_and_totals(env, tmp_path):
    log_path = tmp_path / "steps"
    overrides = [f"env.kwargs.log_path={log_path}", "cloning.updates_per_round=2"]
    budget = ["stop.max_iterations=null", "stop.max_env_steps=400"]
    result = train_clone(lambda _: 1, *overrides, *budget, env=f"counting_envs:{env}")
    assert result.metrics[0]["env_steps"] == result.summary["init_from"]["cloning_steps"] == 100
    assert result.metrics[1]["env_steps"] == 140
    assert result.summary["env_steps"] == 400
    assert result.summary["total_env_steps"] == counting_envs.read_step_count(log_path)


def test_clone_is_best_policy_if_training_destroys_it():
    result = train_clone(TEACHER, *ACCURATE_CLONING, "optimizer.lr=100", algo="es")
    assert result.summary["best_env_steps"] == 600
    assert result.summary["final_return"] < 0.5 * MAX_RETURN < result.summary["best_return"]


class Crash(hybrid_search.Callback):
    """Raises once, after the checkpoint of the iteration `Crash.iteration`."""

    iteration = None

    def on_checkpoint(self, state):
        if state.iteration == Crash.iteration:
            Crash.iteration = None
            raise ZeroDivisionError


@pytest.mark.parametrize(
    ("algo", "iteration"),
    mark_slow_except([("ppo", 0)], [(algo, index) for algo in ALGORITHMS for index in (0, 1)]),
)
def test_resume_is_exact_and_does_not_clone_again(algo, iteration, monkeypatch):
    overrides = [*SHORT_CLONING, "stop.max_iterations=3", "checkpoint.every_seconds=0"]
    train = partial(train_clone, TEACHER, *overrides, algo=algo, callbacks=[Crash()])
    train(run_dir="whole")
    monkeypatch.setattr(Crash, "iteration", iteration)
    with pytest.raises(ZeroDivisionError):
        train(run_dir="resumed")
    monkeypatch.delattr(cloning, "clone_teacher")
    train(run_dir="resumed")
    assert read_run_output(Path("resumed")) == read_run_output(Path("whole"))


@pytest.mark.slow
def test_random_teacher_gives_same_clone_for_same_seed():
    def sample_action(_):
        return torch.empty(2).uniform_(10, 20)

    for run_dir in ("first", "second"):
        train_clone(sample_action, *SHORT_CLONING, run_dir=run_dir)
        torch.rand(1)
    assert read_run_output(Path("first")) == read_run_output(Path("second"))


def test_edited_teacher_module_is_another_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    path = Path("edited_teacher.py")
    path.write_text("def act(observation):\n    return [11, 12]\n")
    train_clone("edited_teacher:act", *SHORT_CLONING, run_dir="run")
    path.write_text("def act(observation):\n    return [11, 13.5]\n")
    with pytest.raises(CodeChangedError, match=r"edited_teacher\.py changed"):
        train_clone("edited_teacher:act", *SHORT_CLONING, run_dir="run")


@pytest.mark.slow
def test_callable_with_other_weights_is_another_run():
    model = torch.nn.Linear(2, 2)
    teacher = partial(teachers.predict, model)
    train = partial(train_clone, teacher, *SHORT_CLONING, run_dir="run")
    assert train().summary == train().summary
    torch.nn.init.zeros_(model.bias)
    with pytest.raises(CodeChangedError, match="the inputs of callable:predict changed"):
        train()


@pytest.mark.slow
def test_used_stateful_teacher_is_same_run():
    teacher = teachers.CueMemory()
    train = partial(train_clone, teacher, *SHORT_CLONING, env=rich_envs.CueRecall, run_dir="run")
    assert train().summary == train().summary


@pytest.mark.parametrize(
    ("teacher", "overrides", "message"),
    [
        ("teachers:missing", [], "teachers has no 'missing'"),
        (lambda _: [1, 2, 3], [], r"init_from=callable:lambda returned \[1, 2, 3\]"),
        (
            TEACHER,
            ["cloning.max_env_steps=1e15", "stop.max_env_steps=null"],
            "cloning.max_env_steps",
        ),
        (TEACHER, ["stop.max_env_steps=5"], "cloning takes up to 25% of the budget"),
        (3, [], "init_from has the type int"),
        ("callable:unknown", [], "was a callable in Python"),
        (None, ["cloning.lr=0.1"], "init_from names no function"),
        (TEACHER, ["network.initial_std=0.1"], "starts with cloning.action_std"),
    ],
)
def test_invalid_input_is_rejected_without_run_directory(teacher, overrides, message):
    with pytest.raises(ConfigError, match=message):
        train_clone(teacher, *overrides, run_dir="run")
    assert not Path("run").exists()


def test_cloning_settings_are_identity_only_with_teacher():
    values = compose_settings().to_dict()
    assert "cloning.lr" not in get_identity_values(values)
    assert "cloning.lr" in get_identity_values(values | {"init_from": TEACHER})


def test_es_step_scale_multiplies_noise_and_learning_rate():
    overrides = ["algo=es", "algo.sigma2=0.04", "optimizer.lr=0.1"]
    settings = compose_settings(*overrides, f"init_from={TEACHER}", "cloning.es_step_scale=0.5")
    scaled = cloning.scale_es_steps(settings)
    assert (scaled.algo.sigma2, scaled.optimizer.lr) == (0.01, 0.05)
    assert cloning.scale_es_steps(compose_settings(*overrides)).algo.sigma2 == 0.04


@pytest.mark.slow
def test_sweep_compares_teacher_with_scratch_and_takes_callable():
    overrides = [*QUICK_OVERRIDES, "stop.max_iterations=1", "hydra.sweeper.objective=final_return"]
    result = hybrid_search.multirun(
        "ppo", ENV, [*overrides, f"init_from=null,{TEACHER}"], "references", quiet=True
    )
    assert result.rows[0]["init_from"] == TEACHER
    assert result.rows[0]["final_return"] > 2 * result.rows[1]["final_return"]

    result = hybrid_search.multirun(
        "ppo",
        ENV,
        [*overrides, "seeds=2", *ACCURATE_CLONING],
        "callable",
        quiet=True,
        init_from=lambda observation: 15 + 4 * (observation - 100),
    )
    assert result.rows[0]["final_return"] > 0.7 * MAX_RETURN
