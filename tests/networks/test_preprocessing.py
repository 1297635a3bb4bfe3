"""Preprocessing keeps the information in an observation, under the default settings."""

import shlex

import gymnasium as gym
import numpy as np
import pytest
from helpers import mark_slow_except, train_quickly
from input_envs import EPISODE_LENGTH

from hybrid_search.envs.observations import ObservationLayout, compute_image_moments
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.normalization import normalize_features
from hybrid_search.runtime.observation_stats import MAX_SPARSE_AMPLITUDE, ObservationStats
from hybrid_search.storage.run_directory import RunDirectory

MIXED_UNITS_CASES = [
    ("float32", "true"),
    ("float32", "false"),
    ("uint8", "false"),
]


def compute_channel_scaling(space, images):
    layout = ObservationLayout.from_space(space, keep_images=True, input_scaling="per_channel")
    stats = ObservationStats(layout, space)
    for image in images:
        stats.update(1, *compute_image_moments(layout, image.ravel()))
    stats.commit()
    return stats.scaling


@pytest.mark.parametrize(
    ("dtype", "is_bounded"), mark_slow_except([("float32", "false")], MIXED_UNITS_CASES)
)
def test_cnn_reads_a_faint_channel_beside_a_loud_one(dtype, is_bounded):
    result = train_quickly(
        "ppo",
        "gym",
        "env.id=input_envs:MixedUnits-v0",
        f"env.kwargs={{dtype:{dtype},is_bounded:{is_bounded}}}",
        "algo.horizon=32",
        "algo.batch_size=64",
        "algo.gamma=0",
        "stop.max_iterations=12",
    )
    assert result.summary["final_return"] == EPISODE_LENGTH


def test_each_channel_has_its_own_mean_and_std():
    images = np.random.default_rng(0).normal([0, 500], [1e-3, 40], (20, 6, 7, 2))
    mean, inv_std = compute_channel_scaling(gym.spaces.Box(-np.inf, np.inf, (6, 7, 2)), images)
    np.testing.assert_allclose(mean, images.mean((0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(1 / inv_std, images.std((0, 1, 2)), rtol=1e-2)


def test_sparse_or_constant_channel_has_moderate_values_when_it_is_set():
    images = np.zeros((100, 10, 10, 2), np.uint8)
    images[0, 0, 0, 0] = 255
    mean, inv_std = compute_channel_scaling(gym.spaces.Box(0, 255, (10, 10, 2), np.uint8), images)
    np.testing.assert_allclose((255 - mean) * inv_std, [MAX_SPARSE_AMPLITUDE, 1], rtol=1e-4)


def test_channels_of_a_binary_image_share_their_statistics():
    images = np.random.default_rng(0).random((20, 6, 7, 2)) < [0.01, 0.5]
    scaling = compute_channel_scaling(gym.spaces.MultiBinary((6, 7, 2)), images)
    np.testing.assert_allclose(scaling.T, [[images.mean(), 1 / images.std()]] * 2, rtol=1e-5)


def test_rare_values_beyond_the_clip_limit_remain_distinct():
    overrides = ["env.id=input_envs:RareOffer-v0", "algo.horizon=256", "stop.max_iterations=2"]
    policy = train_quickly("ppo", "gym", *overrides).policy
    mean, inv_std = policy.scaling[:, 0]
    assert (8 - mean) * inv_std > 10
    outputs = [normalize_features(np.float32([offer]), policy.policy_params) for offer in (8, 12)]
    assert outputs[1] - outputs[0] > 2


@pytest.mark.parametrize("wrappers", ["[]", "[RecordEpisodeStatistics]"])
def test_error_for_a_variable_size_key_gives_an_override_that_works(wrappers):
    overrides = ["env.id=input_envs:Inbox-v0", f"env.wrappers={wrappers}", "stop.max_iterations=1"]
    with pytest.raises(ConfigError, match=r"observation\.unread is a Sequence") as error:
        train_quickly("es", "gym", *overrides)
    (override,) = shlex.split(str(error.value).partition("passing ")[2])
    assert wrappers.strip("[]") in override
    policy = train_quickly("es", "gym", *overrides, override).policy
    assert set(policy.observation_space) == {"priority", "load"}


def test_image_critic_starts_at_the_value_that_the_rewards_imply():
    overrides = ["env.id=input_envs:MixedUnits-v0", "algo.normalize_rewards=false"]
    result = train_quickly("ppo", "gym", *overrides, "algo.horizon=64", "stop.max_iterations=1")
    # The last parameter is the critic's output bias, and a random action has a mean reward of 1/3.
    bias = RunDirectory(result.folder).read_checkpoint()["params"][0, -1]
    assert bias == pytest.approx(1 / 3 / (1 - 0.99), rel=0.2)


@pytest.mark.slow
def test_default_cnn_tells_two_shapes_apart_anywhere_in_a_noisy_image():
    overrides = ["env.id=input_envs:Shapes-v0", "stop.max_env_steps=6e4", "eval.final_episodes=200"]
    result = train_quickly("ppo", "gym", *overrides, "seed=2")
    assert result.summary["final_return"] > 0.95 * EPISODE_LENGTH
