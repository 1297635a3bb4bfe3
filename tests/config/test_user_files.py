"""The precedence of a user's preset files, and presets that inherit built-in ones."""

from pathlib import Path

import pytest
from helpers import compose_settings

from hybrid_search.settings.base import get_by_path


def write_conf_file(name, content):
    path = Path(f"conf/{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"# @package _global_\n{content}\n")


@pytest.mark.parametrize(
    ("file_name", "command"),
    [
        ("env/tuned_pendulum", ""),
        ("ppo/env/tuned_pendulum", "algo=ppo"),
        ("ppo/env/tuned_pendulum", "algo=pbt"),
        ("es/env/tuned_pendulum", "algo=es"),
        ("es_ppo/env/tuned_pendulum", "algo=es_ppo"),
        ("max_ppo/env/tuned_pendulum", "algo=max_ppo"),
        ("alt_ppo/env/paper_pendulum", "algo=alt_ppo preset=paper"),
        ("ppo/network/linear", "network=linear"),
        ("ppo/network/linear", "algo=ppo preset=classic network=linear"),
        ("ppo/tuned_network/paper", "algo=ppo network=paper"),
        ("es/network/linear", "algo=es network=linear"),
        ("es/optimizer/sgd", "algo=es optimizer=sgd"),
        ("es_ppo/network/linear", "algo=es_ppo network=linear"),
        ("es_ppo/network/linear", "algo=max_ppo network=linear"),
        ("adaptive_ppo/es_optimizer/sgd", "es_optimizer=sgd"),
        ("adaptive_ppo/es_optimizer/sgd", "algo=adaptive_ppo es_optimizer=sgd"),
    ],
)
def test_optional_preset_file_is_loaded(file_name, command):
    write_conf_file(f"preset/{file_name}", "stop: {max_env_steps: 12345}")
    assert compose_settings("env=pendulum", *command.split()).stop.max_env_steps == 12345


def test_later_preset_files_override_earlier_ones():
    write_conf_file("preset/env/tuned_pendulum", "algo: {clip: 0.9}")
    write_conf_file("preset/ppo/network/gru", "algo: {epochs: 5, gamma: 0.4}")
    write_conf_file("preset/ppo/env/tuned_pendulum", "algo: {gamma: 0.5, num_envs: 3}")
    overrides = ["env=pendulum", "network=gru"]
    ppo = compose_settings("algo=ppo", *overrides).algo
    assert (ppo.clip, ppo.epochs, ppo.gamma, ppo.num_envs) == (0.2, 5, 0.5, 3)
    es_ppo = compose_settings("algo=es_ppo", *overrides).algo
    assert (es_ppo.gamma, es_ppo.num_envs) == (0.5, 4)
    assert compose_settings("algo=adaptive_ppo", *overrides).algo.gamma == 0.4
    assert compose_settings("algo=ppo", "algo.gamma=0.6", *overrides).algo.gamma == 0.6


@pytest.mark.parametrize(
    ("base", "command", "key", "expected"),
    [
        ("classic", "env=acrobot", "algo.num_envs", 8),
        ("paper", "env=bipedal_walker", "algo.horizon", 256),
        ("classic", "env=acrobot network=gru", "algo.gamma", 0.97),
        ("classic", "env=acrobot network=cnn", "algo.epochs", 7),
    ],
)
def test_preset_inherits_network_values_but_not_env_values(base, command, key, expected):
    write_conf_file("preset/mine", "preset: mine")
    write_conf_file("preset/ppo/mine", f"defaults: [{base}, _self_]\nalgo: {{epochs: 7}}")
    settings = compose_settings("algo=ppo", "preset=mine", *command.split())
    assert get_by_path(settings.to_dict(), key) == expected


@pytest.mark.parametrize(
    ("base", "expected_batch_size"), [("ppo", 256), ("/preset/ppo/classic", 128)]
)
def test_algorithm_inherits_env_values_only_from_an_algorithm(base, expected_batch_size):
    write_conf_file("algo/mine", f"defaults: [{base}, _self_]\nalgo: {{name: ppo, num_envs: 4}}")
    algo = compose_settings("algo=mine", "env=acrobot", "preset=classic").algo
    assert algo.num_envs == 4
    assert algo.batch_size == expected_batch_size
