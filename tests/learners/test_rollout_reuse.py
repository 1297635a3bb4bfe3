"""Training on the rollouts of earlier iterations and of other members (`algo.reuse_rollouts`)."""

import pytest
import torch
from helpers import compose_settings, train_quickly
from ppo_reference import open_learner

from hybrid_search.envs.descriptor import open_env
from hybrid_search.errors import ConfigError
from hybrid_search.learners.ppo.batch import Batch

GAMMA = 0.9
SHORT_ROLLOUTS = ["algo=ppo", "algo.horizon=10", "algo.num_envs=2", "env.max_episode_steps=7"]
NO_NORMALIZATION = ["algo.normalize_observations=false", "algo.normalize_rewards=false"]
CONSTANT_LAMBDA = ["algo.lambda_warmup_steps=null", "algo.gae_lambda=0.95"]
COMPARED_FIELDS = ("features", "actions", "masks", "hidden_state", "log_probability", "returns")


def collect_batches(overrides, member_count, iteration_count, parameter_noise_std=0.0):
    """Return each iteration's batch. The members start equal, and no update changes them."""
    all_overrides = [*SHORT_ROLLOUTS, *NO_NORMALIZATION, *CONSTANT_LAMBDA, *overrides]
    batches = []
    with open_learner(*all_overrides, member_count=member_count) as (learner, context):
        torch.manual_seed(0)
        learner.parameters.copy_(0.2 * torch.randn(1, context.architecture.param_count))
        for _ in range(iteration_count):
            learner.parameters.add_(parameter_noise_std * torch.randn_like(learner.parameters))
            data = learner.compute_advantages(learner.collect_rollout(GAMMA), GAMMA)
            batches.append(Batch.from_packed(context.architecture, data.packed_batch))
    return batches


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.id=Pendulum-v1"],
        ["env.id=Pendulum-v1", "network=gru"],
        ["env.id=rich_envs:MaskedChoice-v0"],
    ],
)
@pytest.mark.parametrize(("member_count", "rollout_count"), [(1, 3), (2, 3), (3, 2)])
def test_reused_transitions_equal_on_policy_ones_if_policy_is_unchanged(
    overrides, member_count, rollout_count
):
    on_policy_batches = collect_batches([*overrides, "algo.reuse_rollouts=null"], member_count, 4)
    reuse_overrides = [*overrides, f"algo.reuse_rollouts={rollout_count}"]
    reused_batch = collect_batches(reuse_overrides, member_count, 4)[-1]
    for member in range(member_count):
        for name in COMPARED_FIELDS:
            expected_parts = []
            for index in range(rollout_count):
                source_batch = on_policy_batches[-1 - index // member_count]
                expected_parts.append(getattr(source_batch, name)[(member + index) % member_count])
            actual = getattr(reused_batch, name)[member]
            torch.testing.assert_close(actual, torch.cat(expected_parts), atol=1e-3, rtol=0)


def test_reused_advantages_are_scaled_by_clipped_importance_weights():
    overrides = ["env.id=Pendulum-v1", "algo.gae_lambda=0"]
    first_batch, _ = collect_batches([*overrides, "algo.reuse_rollouts=null"], 1, 2, 0.04)
    _, second_batch = collect_batches([*overrides, "algo.reuse_rollouts=2"], 1, 2, 0.04)

    # The first 20 samples are on-policy, and the other 20 come from the first iteration.
    log_ratio = second_batch.log_probability[0, 20:] - first_batch.log_probability[0]
    weights = torch.cat([torch.ones(20), log_ratio.exp().clamp(max=1)])
    assert weights.min() < 0.8
    td_errors = (second_batch.returns - second_batch.values)[0] / weights
    deviations = weights * (td_errors - (weights * td_errors).sum() / weights.sum())
    expected = deviations / deviations.std(correction=0)
    torch.testing.assert_close(second_batch.advantages[0], expected, atol=1e-3, rtol=0)


def test_loss_is_finite_on_rollouts_of_very_different_policy():
    overrides = ["env.id=Pendulum-v1", "algo.reuse_rollouts=2", "network.initial_std=1e-3"]
    with open_learner(*SHORT_ROLLOUTS, *overrides, member_count=2) as (learner, context):
        members = context.sample_initial_params().repeat(2, 1)
        members[1, : context.architecture.actor_param_count] += 0.5
        assert learner.train(members, 3).isfinite().all()
        assert context.metrics.values["replay_weight"] < 0.6


@pytest.mark.parametrize(("num_envs", "expected_count"), [(8, 4), (4096, 1)])
def test_default_reuse_is_disabled_for_large_rollouts(num_envs, expected_count):
    settings = compose_settings(
        "algo=ppo", "env=acrobot", "algo.horizon=128", f"algo.num_envs={num_envs}"
    )
    layout = open_env(settings.env).observation_layout
    assert settings.algo.get_rollout_count(layout) == expected_count


def test_explicit_reuse_of_large_rollouts_is_rejected():
    message = r"algo.reuse_rollouts=3 would have no effect: .*of this size .*too much memory"
    with pytest.raises(ConfigError, match=message):
        train_quickly("ppo", "acrobot", "algo.num_envs=4096", "algo.reuse_rollouts=3")


def test_explicit_reuse_with_images_is_rejected():
    with pytest.raises(ConfigError, match=r"algo.reuse_rollouts=2 would have no effect: .*images"):
        train_quickly("ppo", "gym", "env.id=rich_envs:PixelLocation-v0", "algo.reuse_rollouts=2")
