"""Compares the MLP inference kernels with the torch network and distributions."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import ACTION_SPACES

from hybrid_search._kernels.constants import ACTIVATIONS
from hybrid_search._kernels.inference import sample_actions
from hybrid_search.envs.actions import ActionLayout, ActionTransform, create_action_converter
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.networks import torch_network
from hybrid_search.networks.distributions import compute_log_prob, compute_mode
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.torch_network import TorchNetwork, get_layer_weights
from hybrid_search.rollouts import normalization
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise

SUPPORTED_SPACES = [space for name, space in ACTION_SPACES.items() if name != "unsupported"]
LAYER_SIZES = [1, 3, 4, 7, 8, 9, 31, 32, 33, 64, 100]


class KernelOutput(NamedTuple):
    dist_params: np.ndarray
    actions: np.ndarray
    env_actions: np.ndarray


def create_mlp(action_space, feature_dim=1, hidden=(), activation="tanh", *, squash=False):
    return Architecture(
        observation=ObservationLayout(feature_dim),
        action=ActionLayout.from_space(action_space),
        hidden=tuple(hidden),
        activation=activation,
        squash=squash,
        has_critic=True,
    )


def run_sampling_kernel(architecture, action_space, params, observations, noise, scaling=None):
    """Sample one action for each observation. The rows cycle through the members of `params`."""
    action_map = ActionTransform.from_space(action_space).to_array()
    mlp = PolicyParams.create(architecture, params, action_map, scaling).mlp
    env_count = len(observations)
    members = np.arange(env_count) % len(params)
    masks = np.zeros((env_count, 0), bool)
    dist_params = np.zeros_like(noise)
    actions = np.zeros((env_count, 1, architecture.action.size), np.float32)
    env_actions = np.zeros((env_count, architecture.action.size))
    scratch = mlp.create_scratch()
    assert sample_actions(
        mlp, members, observations, masks, 0, noise, dist_params, actions, env_actions, scratch
    )
    return KernelOutput(dist_params[:, 0], actions[:, 0], env_actions)


def test_soft_clip_is_the_same_in_the_kernel_numpy_and_torch():
    features = np.float32([[0, 3, -10, 10, 11, -20, 40, 1e6, -1e20], [0, 1, 2, 3, 4, 5, 6, 7, 8]])
    feature_dim = features.shape[1]
    action_space = spaces.Box(-np.inf, np.inf, (feature_dim,))
    layout = ObservationLayout(feature_dim, has_soft_clip=True)
    architecture = dataclasses.replace(create_mlp(action_space), observation=layout)
    params = np.zeros((1, architecture.param_count), np.float32)
    params[0, : feature_dim**2] = np.eye(feature_dim).ravel()
    scaling = layout.get_default_scaling()
    expected = features.copy()
    expected[0, 4:] = [10.9531, -16.9315, 23.8629, 125.129, -447.491]

    noise = np.zeros((2, 1, feature_dim), np.float32)
    output = run_sampling_kernel(architecture, action_space, params, features, noise, scaling)
    policy = PolicyParams.create(architecture, params, np.zeros((4, feature_dim)), scaling)
    tensors = map(torch.from_numpy, (features, scaling))
    for actual in (
        output.dist_params,
        normalization.normalize_features(features, policy),
        torch_network.normalize_features(layout, *tensors, policy.observation_clip),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(60))
def test_forward_pass_and_mode_match_torch(seed):
    rng = np.random.default_rng(seed)
    action_spaces = [*SUPPORTED_SPACES, spaces.Box(-1, 1, (17,))]
    action_space = action_spaces[seed % len(action_spaces)]
    feature_dim, *hidden = rng.choice(LAYER_SIZES, rng.integers(1, 5)).tolist()
    activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
    architecture = create_mlp(action_space, feature_dim, hidden, activation, squash=seed % 5 < 2)
    member_count = 6
    params = rng.normal(0, 0.3, (member_count, architecture.param_count)).astype(np.float32)
    observations = rng.normal(0, 8, (member_count, feature_dim)).astype(np.float32)
    scaling = rng.uniform(0.5, 2, (2, feature_dim)).astype(np.float32) if seed % 3 else None
    noise = np.zeros((member_count, 1, architecture.action.head_size), np.float32)
    output = run_sampling_kernel(architecture, action_space, params, observations, noise, scaling)

    if scaling is not None:
        mean, inv_std = scaling
        observations = ((observations - mean) * inv_std).clip(-10, 10)
    weights = get_layer_weights(architecture, torch.from_numpy(params))
    features = torch.from_numpy(observations)[:, None]
    expected_dist_params = TorchNetwork(architecture).compute_dist_params(weights, features)[:, 0]
    np.testing.assert_allclose(output.dist_params, expected_dist_params, rtol=1e-4, atol=1e-4)
    expected_actions = compute_mode(architecture.action, torch.from_numpy(output.dist_params))
    np.testing.assert_array_equal(output.actions, expected_actions)


def test_tanh_error_is_below_1e_6():
    action_space = spaces.Box(-1, 1, (1,))
    architecture = create_mlp(action_space, squash=True)
    identity_params = np.float32([[1, 0, 0, 0, 0]])
    inputs = np.linspace(-20, 20, 4001, dtype=np.float32)[:, None]
    noise = np.zeros((len(inputs), 1, 1), np.float32)
    output = run_sampling_kernel(architecture, action_space, identity_params, inputs, noise)
    np.testing.assert_allclose(output.dist_params, np.tanh(inputs), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "action_space", [spaces.Discrete(2), spaces.Discrete(3), spaces.Box(-1, 1, (1,))]
)
def test_sample_frequencies_match_log_prob(action_space):
    rng = np.random.default_rng(1)
    architecture = create_mlp(action_space)
    sample_count = 40_000
    params = rng.normal(0, 0.6, (1, architecture.param_count)).astype(np.float32)
    noise = sample_exploration_noise(architecture.action, (sample_count, 1), rng)
    observations = np.ones((sample_count, 1), np.float32)
    output = run_sampling_kernel(architecture, action_space, params, observations, noise)

    if isinstance(action_space, spaces.Box):
        bin_centers = output.dist_params[0, 0] + np.array([-1, 0, 0.5])
        bin_width = 0.2
    else:
        bin_centers = np.arange(action_space.n)
        bin_width = 1
    densities = [
        (np.abs(output.actions - center) < bin_width / 2).mean() / bin_width
        for center in bin_centers
    ]
    log_probs = compute_log_prob(
        architecture.action,
        dist_params=torch.from_numpy(output.dist_params[None, : len(bin_centers)]),
        log_std=torch.from_numpy(params[:, architecture.log_std_slice]),
        actions=torch.tensor(bin_centers).float()[None, :, None],
    )
    np.testing.assert_allclose(densities, log_probs.exp()[0], atol=0.02)


@pytest.mark.parametrize("action_space", SUPPORTED_SPACES)
def test_extreme_samples_are_recorded_unclipped_and_clipped_for_the_env(action_space):
    rng = np.random.default_rng(0)
    architecture = create_mlp(action_space)
    sample_count = 200
    noise = 50 * sample_exploration_noise(architecture.action, (sample_count, 1), rng)
    observations = np.zeros((sample_count, 1), np.float32)
    params = np.zeros((1, architecture.param_count), np.float32)
    output = run_sampling_kernel(architecture, action_space, params, observations, noise)

    convert_action = create_action_converter(action_space)
    assert all(action_space.contains(convert_action(action)) for action in output.env_actions)
    if isinstance(action_space, spaces.Box):
        np.testing.assert_array_equal(output.actions, noise[:, 0])


def test_largest_float_bound_is_treated_as_unbounded():
    max_float = np.finfo(np.float32).max
    space = spaces.Box(np.float32([-max_float, 2, 0]), np.float32([max_float, max_float, 4]))
    transform = ActionTransform.from_space(space)
    assert transform.offset.tolist() == [0, 2, 2]
    assert transform.scale.tolist() == [1, 1, 2]
