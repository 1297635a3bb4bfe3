"""PPO's schedules and controllers: learning rate, γ, λ and the minimum action noise."""

import math

import numpy as np
import pytest
from helpers import compose_settings, get_small_overrides, train_quickly
from ppo_reference import open_learner

from hybrid_search.learners.optimizers import compute_learning_rate
from hybrid_search.learners.ppo import advantages

SHORT_ROLLOUTS = ["algo=ppo", "algo.horizon=10", "algo.num_envs=2", "env.max_episode_steps=7"]


@pytest.mark.parametrize(
    ("schedule", "factor"), [("null", 1), ("linear", 0.75), ("cosine", (1 + math.sqrt(0.5)) / 2)]
)
def test_learning_rate_at_quarter_of_budget_and_beyond_it(schedule, factor):
    settings = compose_settings("optimizer.lr=2.0", f"optimizer.schedule={schedule}").optimizer
    assert compute_learning_rate(settings, 0.25) == pytest.approx(2 * factor)
    assert compute_learning_rate(settings, 1.4) == compute_learning_rate(settings, 1) >= 0


def get_entropy_loss(batch, output, settings):
    return output.entropy


def minimize_action_std(*overrides, progress=0.0):
    """Return the standard deviations after training with the entropy as the loss."""
    all_overrides = [*SHORT_ROLLOUTS, "algo.min_action_std=0.4", "optimizer.lr=0.1", *overrides]
    with open_learner(*all_overrides, loss=get_entropy_loss) as (learner, context):
        parameters = learner.train(context.sample_initial_params(), 8, progress=progress)
        return parameters[0, context.architecture.log_std_slice].exp().tolist()


@pytest.mark.parametrize(
    ("initial_std", "progress", "expected_std"), [(0.5, 0, 0.4), (0.5, 0.5, 0.23), (0.1, 0, 0.1)]
)
def test_action_std_stops_at_decaying_minimum_and_is_never_raised(
    initial_std, progress, expected_std
):
    overrides = ["env.id=Pendulum-v1", f"network.initial_std={initial_std}"]
    assert minimize_action_std(*overrides, progress=progress) == pytest.approx([expected_std])


def test_minimum_action_std_is_divided_by_square_root_of_action_count():
    action_stds = minimize_action_std("env.id=LunarLanderContinuous-v3")
    assert action_stds == pytest.approx([0.4 / math.sqrt(2)] * 2)


@pytest.mark.parametrize(
    ("overrides", "expected_gammas"),
    [
        (["algo.gamma=0.99"], [0.95, 1 - 1 / 60, 0.99, 0.99]),
        (["algo.gamma=0.95"], [0.9, 1 - 1 / 12, 0.95, 0.95]),
        (["algo.gamma=0.5"], [0.5] * 4),
        (["algo.gamma=1.0"], [1] * 4),
        (["algo.gamma=0.99", "optimizer.schedule=null"], [0.99] * 4),
        (["algo.gamma=0.99", "init_from=source"], [0.99] * 4),
    ],
)
def test_gae_receives_scheduled_gamma_and_lambda(overrides, expected_gammas, monkeypatch):
    compute_gae = advantages.compute_gae
    gammas = []
    lambdas = []

    def record_gae_arguments(rewards, done_flags, values, gamma, gae_lambda, weights, output):
        gammas.append(gamma)
        lambdas.append(gae_lambda)
        compute_gae(rewards, done_flags, values, gamma, gae_lambda, weights, output)

    monkeypatch.setattr(advantages, "compute_gae", record_gae_arguments)
    base_overrides = ["algo=ppo", *get_small_overrides("ppo"), "env.id=Pendulum-v1"]
    base_overrides += ["algo.gae_lambda=0.7", "algo.lambda_warmup_steps=120"]
    with open_learner(*base_overrides, *overrides) as (learner, context):
        for progress in (0, 0.125, 0.25, 0.75):
            learner.train(context.sample_initial_params(), progress=progress)
    np.testing.assert_allclose(gammas, expected_gammas)
    np.testing.assert_allclose(lambdas, [0.9, 0.8, 0.7, 0.7])


def measure_final_clip_fraction_and_lr(max_clip_fraction):
    overrides = [*get_small_overrides("ppo"), "algo.epochs=4", "stop.max_iterations=150"]
    overrides += ["optimizer.lr=0.03", "optimizer.schedule=null", "compile=true"]
    overrides += [f"algo.max_clip_fraction={max_clip_fraction}"]
    rows = train_quickly("ppo", "pendulum", *overrides).metrics[-40:]
    return np.mean([row["clip_fraction"] for row in rows]), np.mean([row["lr"] for row in rows])


def test_learning_rate_decreases_until_clip_fraction_is_near_its_maximum():
    clip_fraction, lr = measure_final_clip_fraction_and_lr("null")
    assert clip_fraction > 0.15
    assert lr == pytest.approx(0.03)

    clip_fraction, lr = measure_final_clip_fraction_and_lr(0.05)
    assert 0.02 < clip_fraction < 0.09
    assert lr < 0.015
