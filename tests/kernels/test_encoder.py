"""Compares the encoder and GRU inference kernels with the torch network."""

from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import create_context

from hybrid_search._kernels.constants import CONV_CHANNEL_BLOCK
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.networks.torch_network import NetworkInput, get_layer_weights, normalize_images
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.settings.network import MIN_CHANNELS


@pytest.mark.parametrize(
    ("shape", "convolutions"),
    [
        ("[4,84,84]", "auto"),
        ("[10,10,6]", "auto"),
        ("[19,23]", "[[8,5,3],[23,2,1],[40,1,2]]"),
        ("[2,9,8,3]", "[[17,8,1]]"),
        ("[5,5,1]", "[]"),
    ],
)
def test_encoder_and_gru_kernels_match_torch(shape, convolutions):
    overrides = [
        "algo=ppo",
        "env.id=rich_envs:PixelLocation-v0",
        f"env.kwargs.shape={shape}",
        "network=gru",
        "network.hidden=[]",
        f"network.convolutions={convolutions}",
    ]
    member_count = 3
    with closing(create_context(*overrides)) as context:
        architecture = context.architecture
        torch.manual_seed(0)
        params = 0.06 * torch.randn(member_count, architecture.param_count)
        scaling = context.observation_stats.scaling
        scaling[0] = np.linspace(60, 140, scaling.shape[1])
        scaling[1] = np.linspace(0.005, 0.01, scaling.shape[1])
        policy_params = context.get_policy_params(params)

    rng = np.random.default_rng(0)
    layout = architecture.observation
    inputs = PolicyInput.create_empty(member_count, layout, 0, architecture.gru_hidden_size)
    inputs.pixels[:] = rng.integers(256, size=inputs.pixels.shape)
    inputs.hidden_state[:] = rng.uniform(-1, 1, inputs.hidden_state.shape)
    tensors = inputs.map_arrays(lambda array: torch.tensor(array[:, None]))

    policy = CpuPolicy(policy_params, inputs)
    members = np.arange(member_count)
    env_actions = np.zeros((member_count, 1))
    policy.act_deterministic(members, policy.env_indices, policy.empty_moments, env_actions)

    images = normalize_images(layout, tensors.pixels, torch.from_numpy(scaling))
    expected_state = context.network.compute_trunk(
        get_layer_weights(architecture, params),
        NetworkInput(tensors.features, images, tensors.hidden_state),
    )
    np.testing.assert_allclose(inputs.hidden_state, expected_state[:, 0], atol=2e-5)


def test_settings_require_enough_channels_for_the_convolution_kernel():
    assert MIN_CHANNELS >= CONV_CHANNEL_BLOCK
