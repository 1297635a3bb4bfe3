"""Gymnasium ids as choices of the `env` group."""

from pathlib import Path

import gymnasium as gym
import pytest
from helpers import QUICK_OVERRIDES, compose_settings, read_run_output

from hybrid_search import train
from hybrid_search.config.compose import compose_config, recompose_config
from hybrid_search.config.hydra_compat import recreate_config_loader
from hybrid_search.errors import ConfigError
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.space.compose import SpaceComposer


@pytest.mark.parametrize(
    "env_id", ["HalfCheetah-v5", "ALE/Pong-v5", "my.module:Maze-v0", "ale_py:ALE/Pong-v5", "a:Maze"]
)
@pytest.mark.parametrize("algo", ["ppo", "es_ppo", "adaptive_ppo"])
def test_id_gives_the_same_settings_as_env_id(algo, env_id):
    expected = compose_settings(f"algo={algo}", f"env.id={env_id}")
    assert compose_settings(f"algo={algo}", f"env={env_id}") == expected


def test_registered_id_needs_no_version(monkeypatch):
    monkeypatch.setitem(gym.registry, "Maze", gym.spec("CartPole-v1"))
    assert compose_settings("env=Maze").env.id == "Maze"


def test_id_survives_automatic_overrides():
    config = compose_config(["env=ALE/Pong-v5"])
    assert recompose_config(config.hydra, ["network=cnn"]).env.id == "ALE/Pong-v5"


@pytest.mark.slow
def test_id_trains_like_env_id_and_cannot_resume_another_env():
    overrides = [*QUICK_OVERRIDES, "stop.max_iterations=1", "algo.population=4"]
    first = train("es", "CartPole-v1", overrides, run_dir="first", quiet=True)
    second = train("es", None, ["env.id=CartPole-v1", *overrides], run_dir="second", quiet=True)
    assert read_run_output(first.folder) == read_run_output(second.folder)
    with pytest.raises(ConfigError, match=r"env\.id"):
        train("es", "CartPole-v0", overrides, run_dir="first", quiet=True)


def test_sweep_mixes_ids_with_other_choices():
    install_defaults()
    arguments = ["algo=ppo", "env=pendulum,ALE/Nothing-v5,Acrobot-v1"]
    config = compose_config(arguments, is_multirun=True)
    space = SpaceComposer(config, recreate_config_loader(config.hydra), arguments).compose_space()
    trials = [space.resolve_values(params) for params in space.build_grid()]
    budgets = {values["env"]["id"]: values["stop"]["max_env_steps"] for values in trials}
    assert budgets == {"Pendulum-v1": 1e5, "ALE/Nothing-v5": 1e6, "Acrobot-v1": 1e6}


@pytest.mark.parametrize("env_id", ["Hopper-v5", "ALE/Pong-v5"])
def test_user_files_can_refer_to_an_id(env_id):
    path = Path(f"conf/preset/ppo/env/tuned_{env_id}.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(
        f"# @package _global_\nalgo: {{epochs: 7}}\n_when_: {{env={env_id}: {{seed: 5}}}}\n"
    )
    settings = compose_settings("algo=ppo", f"env={env_id}")
    assert (settings.algo.epochs, settings.seed) == (7, 5)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("pendulm", r"env=pendulm is unknown\. Did you mean pendulum\? Choose from: acrobot"),
        ("HalfCheetah", r"Did you mean HalfCheetah-v5\?"),
        ("halfcheetah", r"Did you mean HalfCheetah-v5\?"),
        ("Acrobat-v1", r"Acrobat-v1.*Did you mean: `Acrobot`"),
        ("ALE/Pong", r"env=ALE/Pong is unknown.*with its version"),
    ],
)
def test_misspelt_env_is_answered_with_a_suggestion(choice, message):
    with pytest.raises(ConfigError, match=message):
        train("es", choice, quiet=True)
