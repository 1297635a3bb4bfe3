"""Stable-Baselines3's names and misspelt keys are answered with this package's."""

import pytest
from helpers import compose_settings

from hybrid_search.config.renamed_settings import (
    check_keys_are_current,
    check_sweep_keys_are_current,
)
from hybrid_search.config.sb3_names import SB3_EQUIVALENTS
from hybrid_search.config.schema_defaults import list_setting_keys
from hybrid_search.errors import ConfigError
from hybrid_search.settings.algo import AlgoSettings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "n_steps=64",
            r"^n_steps is Stable-Baselines3's name for a setting\. Use algo\.horizon\. In SAC",
        ),
        ("algo.ent_coef=0.01", r"Use algo\.entropy_coef"),
        ("+algo.n_epochs=4", r"Use algo\.epochs"),
        ("target_kl=0.02", r"Use algo\.max_clip_fraction\. .* not the KL divergence"),
        ("gamma=0.9", r"Use algo\.gamma"),
        ("algo.seed=1", r"Use seed\."),
        ("optimizer.learning_rate=0.1", r"Use optimizer\.lr"),
        ("policy_kwargs.net_arch=[8]", r"Use network\.hidden"),
        ("algo.use_sde=true", "no equivalent"),
        ("lr=0.1", r"Did you mean optimizer\.lr or es_optimizer\.lr or cloning\.lr\?"),
        ("algo.horzion=4", r"Did you mean algo\.horizon\?"),
        ("algo.sigma2=0.1", "no such setting. Remove it"),
    ],
)
def test_unknown_key_is_answered_with_the_intended_one(override, message):
    with pytest.raises(ConfigError, match=message):
        compose_settings("algo=ppo", override)


def test_shared_name_is_not_blamed_on_sb3_if_the_algorithm_lacks_it():
    with pytest.raises(ConfigError, match=r"^algo\.gamma=0\.9 would have no effect"):
        compose_settings("algo=es", "algo.gamma=0.9")


def test_sweep_key_is_answered():
    with pytest.raises(ConfigError, match=r"Use algo\.clip\."):
        check_sweep_keys_are_current(["algo.clip_range"], ["ppo"])


def test_user_settings_may_have_these_names():
    class UserSettings(AlgoSettings):
        n_steps: int
        policy: dict[str, int]

    check_keys_are_current(["algo.n_steps", "algo.policy.size", "env.kwargs.gamma"], UserSettings)


def test_every_equivalent_exists():
    keys = {item.key.partition("=")[0] for item in SB3_EQUIVALENTS.values() if item.key}
    assert keys <= set(list_setting_keys())
