"""The `_when_` sections of config files, and the defaults that only the schema declares."""

import pytest
from helpers import compose_settings
from omegaconf import OmegaConf

from hybrid_search.config.conditional_values import apply_conditional_values
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import get_by_path

CONFIG_FILE = """
algo: {epochs: 3, clip: 0.2}
_when_:
  network=cnn,gru: {algo: {epochs: 4}}
  network=gru env=pendulum: {algo: {epochs: 5}}
"""


@pytest.mark.parametrize(
    ("group_choices", "expected_epochs"),
    [
        ({}, 3),
        ({"network": "mlp", "env": "pendulum"}, 3),
        ({"network": "cnn", "env": "pendulum"}, 4),
        ({"network": "gru", "env": "acrobot"}, 4),
        ({"network": "gru", "env": "pendulum"}, 5),
    ],
)
def test_matching_entries_override_the_file_in_order(group_choices, expected_epochs):
    config = OmegaConf.create(CONFIG_FILE)
    apply_conditional_values(config, group_choices)
    assert config == {"algo": {"epochs": expected_epochs, "clip": 0.2}}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("[network=gru]", "must be a mapping from conditions"),
        ("{network=gru: 3}", "network=gru must hold a mapping"),
        ("{gru: {seed: 1}}", "cannot parse the condition 'gru'"),
    ],
)
def test_malformed_section_is_rejected(section, message):
    with pytest.raises(ConfigError, match=message):
        apply_conditional_values(OmegaConf.create(f"_when_: {section}"), {"network": "gru"})


@pytest.mark.parametrize(
    ("groups", "key", "value"),
    [
        ("algo=ppo", "algo.reuse_rollouts", 2),
        ("algo=ppo", "network.critic_width", 200),
        ("algo=es", "algo.strategy", "pgpe"),
        ("algo=es", "stop.max_seconds", 5),
        ("algo=es", "env.max_episode_steps", 7),
        ("algo=es", "workers", 3),
        ("algo=es_ppo", "es_optimizer.schedule", "cosine"),
        ("tracker=wandb", "tracker.project", "study"),
    ],
)
def test_setting_that_no_file_lists_is_off_and_overridable(groups, key, value):
    assert get_by_path(compose_settings(groups).to_dict(), key) is None
    assert get_by_path(compose_settings(groups, f"{key}={value}").to_dict(), key) == value
