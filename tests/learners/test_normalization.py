"""The running statistics by which PPO normalizes observations and rewards."""

import numpy as np
import torch
from ppo_reference import open_learner

from hybrid_search.learners.ppo.batch import Batch
from hybrid_search.runtime.normalization import RunningMeanStd


def test_scaling_changes_only_on_commit_and_skips_constant_feature():
    stats = RunningMeanStd(2)
    features = np.array([[1.0, 0.1], [5.0, 0.1]])
    stats.update(2, features.sum(0), (features**2).sum(0))
    assert stats.scaling.tolist() == [[0, 0], [1, 1]]
    stats.commit()
    np.testing.assert_allclose(stats.scaling, [[3, 0.1], [0.5, 1]], rtol=1e-6)


def collect_scaled_and_raw_rewards(learner, context):
    """Return `[members, samples]` rewards. With γ = 0, each return is the normalized reward."""
    collected = learner.collect_rollout(0.0)
    data = learner.compute_advantages(collected, 0.0)
    returns = Batch.from_packed(context.architecture, data.packed_batch).returns
    return returns.numpy(), collected.rollout.rewards.reshape(returns.shape)


def test_gru_members_scale_rewards_separately_until_statistics_are_committed():
    overrides = ["algo=ppo", "env=pendulum", "network=gru", "algo.horizon=20", "algo.num_envs=2"]
    with open_learner(*overrides, member_count=2) as (learner, context):
        learner.parameters.copy_(context.sample_initial_params())
        scaled_rewards, first_rewards = collect_scaled_and_raw_rewards(learner, context)
        member_stds = first_rewards.std(1, keepdims=True)
        assert abs(member_stds[0, 0] / member_stds[1, 0] - 1) > 0.01
        np.testing.assert_allclose(scaled_rewards, first_rewards / member_stds, atol=1e-4)

        learner.begin_iteration()
        scaled_rewards, second_rewards = collect_scaled_and_raw_rewards(learner, context)
        np.testing.assert_allclose(scaled_rewards, second_rewards / first_rewards.std(), atol=1e-4)


def test_observation_statistics_are_updated_only_with_observe():
    with open_learner("algo=ppo", "env=pendulum", "algo.horizon=8") as (learner, context):
        parameters = torch.zeros_like(learner.parameters)
        learner.train(parameters, observe=False)
        assert context.observation_stats.count == 0
        learner.train(parameters)
        assert context.observation_stats.count == context.counters.env_steps / 2
