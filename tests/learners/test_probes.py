"""PPO on probe envs, whose true values and optimal actions are known."""

import numpy as np
import pytest
import torch
from helpers import compose_settings, train_quickly

from hybrid_search.envs.descriptor import open_env
from hybrid_search.networks.torch_network import NetworkInput, TorchNetwork, get_layer_weights
from hybrid_search.runtime.context import create_architecture
from hybrid_search.storage.run_directory import RunDirectory

PROBE_OVERRIDES = [
    "env.id=toy_envs:Probe-v0",
    "network.hidden=[16]",
    "optimizer.lr=0.02",
    "algo.gamma=0.5",
    "algo.horizon=15",
    "algo.num_envs=4",
    "algo.epochs=4",
    "algo.normalize_rewards=false",
    "algo.normalize_observations=false",
    "stop.max_iterations=40",
]


def train_and_compute_values(observations, *overrides):
    """Train on the probe env, and return the critic's values of `observations`."""
    result = train_quickly("ppo", "gym", *PROBE_OVERRIDES, *overrides)
    settings = compose_settings("algo=ppo", *PROBE_OVERRIDES, *overrides)
    descriptor = open_env(settings.env)
    architecture = create_architecture(settings.network, descriptor, has_critic=True, seed=0)
    parameters = torch.from_numpy(RunDirectory(result.folder).read_checkpoint()["params"])
    weights = get_layer_weights(architecture, parameters)
    inputs = NetworkInput(torch.tensor([observations], dtype=torch.float32), (), None)
    return TorchNetwork(architecture).compute_values(weights, inputs)[0].tolist()


def test_value_depends_on_observation():
    values = train_and_compute_values([[0, 1], [0, -1]], "env.kwargs.reward=cue")
    assert values == pytest.approx([1, -1], abs=0.05)


def test_value_discounts_terminal_reward():
    overrides = ["env.kwargs.length=3", "algo.gae_lambda=1.0", "stop.max_iterations=80"]
    values = train_and_compute_values([[0, 1], [1, 1], [2, 1]], *overrides)
    assert values == pytest.approx([0.25, 0.5, 1], abs=0.05)


@pytest.mark.parametrize(
    ("episode_length", "expected_value"),
    [pytest.param(9, 2, id="truncation"), pytest.param(1, 1, id="termination at the time limit")],
)
def test_only_truncation_is_bootstrapped(episode_length, expected_value):
    overrides = ["env.kwargs.reward=constant", "env.kwargs.hide_time=true"]
    overrides += [f"env.kwargs.length={episode_length}", "env.max_episode_steps=1"]
    values = train_and_compute_values([[0, 1]], *overrides)
    assert values == pytest.approx([expected_value], abs=0.05)


def test_value_averages_over_unobservable_termination():
    # Every second step ends the episode, so V = 1 + γ V / 2.
    overrides = ["env.kwargs.reward=constant", "env.kwargs.hide_time=true", "env.kwargs.length=2"]
    values = train_and_compute_values([[0, 1]], *overrides, "algo.gae_lambda=0.0")
    assert values == pytest.approx([4 / 3], abs=0.1)


def test_action_depends_on_observation():
    policy = train_quickly("ppo", "gym", *PROBE_OVERRIDES, "env.kwargs.reward=match").policy
    assert [policy(np.float32([0, cue])) for cue in (-1, 1)] == [0, 1]
