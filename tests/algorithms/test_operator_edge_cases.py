"""Operators and algorithms at the limits of their settings."""

from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import (
    compose_settings,
    create_context_from_settings,
    create_operators,
    get_small_overrides,
    train_quickly,
)

from hybrid_search.algorithms.pbt import Pbt
from hybrid_search.errors import ConfigError


@pytest.fixture
def operators():
    overrides = ["algo=pbt", "env=pendulum", "workers=1", *get_small_overrides("pbt")]
    settings = compose_settings(*overrides, "algo.population=8")
    with closing(create_context_from_settings(settings)) as context:
        yield create_operators(context, settings)


def test_pbt_explores_an_entropy_coefficient_of_zero(operators):
    pbt = operators.create_algorithm(Pbt)
    assert pbt.settings.entropy_coef == 0
    pbt.iterate(operators.initial_parameters())
    coefficients = [learner.variables["entropy_coef"] for learner in pbt.learners]
    assert coefficients[0] == 0
    assert 0 < max(coefficients) <= 0.01


def test_one_episode_decides_a_comparison():
    settings = compose_settings("algo=es", "env=gym", "env.id=counted_envs:Tracking-v0")
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        centred = torch.zeros_like(operators.initial_parameters())
        saturated = torch.full_like(centred, 100)
        saturated[:, :-1] = 0
        assert operators.is_significantly_better(centred, saturated, 1)
        assert not operators.is_significantly_better(saturated, centred, 1)


@pytest.mark.parametrize("value", [np.ones(3), torch.ones(3), [1, 2], None])
def test_log_rejects_what_is_not_one_number(operators, value):
    with pytest.raises(ConfigError, match=r"operators\.log with returns set to .* one number"):
        operators.log(returns=value)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "cause"),
    [
        ("ppo", ["algo.epochs=1e9"], "^algo.epochs=1000000000"),
        ("ppo", ["network=gru", "network.gru_hidden_size=1e6"], "^network.gru_hidden_size=1000000"),
        ("ppo", ["network.critic_width=1e6"], "^network.critic_width=1000000"),
        ("es", ["algo.episodes=1e10"], "^algo.episodes=10000000000"),
        ("es", ["algo.population=1e10"], "^algo.population=10000000000"),
    ],
)
def test_memory_error_names_the_oversized_setting(algorithm, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        train_quickly(algorithm, "pendulum", *overrides)
