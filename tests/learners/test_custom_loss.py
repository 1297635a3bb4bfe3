"""A user's loss runs on autograd, and gets torch's gradient whatever it computes."""

import functools
import importlib
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, compose_settings, train_quickly
from ppo_reference import open_optimizer

from hybrid_search import load_policy
from hybrid_search.engine.losses import ppo_loss
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.errors import ConfigError
from hybrid_search.learners.ppo.batch import Batch, get_column_count
from hybrid_search.learners.ppo.loss import compute_clipped_surrogate
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.torch_network import get_layer_weights

SAMPLE_COUNT = 40
ARCHITECTURE = Architecture(
    ObservationLayout(4), ActionLayout(continuous_dim=3), (), "tanh", squash=False, has_critic=True
)


@functools.cache
def get_run_settings():
    return compose_settings(
        "algo=ppo",
        f"algo.horizon={SAMPLE_COUNT}",
        f"algo.batch_size={SAMPLE_COUNT}",
        "algo.num_envs=1",
        "algo.epochs=1",
        "algo.value_coef=2.0",
        "algo.bound_coef=null",
        "algo.max_grad_norm=null",
        "optimizer=sgd",
    )


def open_custom_optimizer(loss):
    parameters, _ = create_problem()
    return open_optimizer(ARCHITECTURE, get_run_settings(), parameters, use_kernel=True, loss=loss)


def compute_output(parameters, batch):
    """Evaluate the linear policy with `torch.distributions`."""
    weights = get_layer_weights(ARCHITECTURE, parameters)
    head_weight, head_bias = weights[ARCHITECTURE.layout.actor[0]]
    value_weight, value_bias = weights[ARCHITECTURE.layout.critic[0]]
    head = batch.features @ head_weight + head_bias
    policy = torch.distributions.Normal(head, weights[ARCHITECTURE.layout.log_std].bias.exp())
    log_prob = policy.log_prob(batch.actions).sum(-1)
    return SimpleNamespace(
        log_probability=log_prob,
        ratio=(log_prob - batch.log_probability).exp(),
        entropy=policy.entropy().sum(-1),
        value=(batch.features @ value_weight + value_bias)[..., 0],
        head=head,
    )


def create_problem():
    """Return parameters and a batch with advantages of both signs and some clipped ratios."""
    torch.manual_seed(0)
    parameters = 0.3 * torch.randn(1, ARCHITECTURE.param_count)
    packed_batch = torch.randn(1, SAMPLE_COUNT, get_column_count(ARCHITECTURE))
    batch = Batch.from_packed(ARCHITECTURE, packed_batch)
    log_prob = compute_output(parameters, batch).log_probability
    batch.log_probability.copy_(log_prob + 0.5 * torch.randn_like(log_prob))
    assert batch.advantages.min() < 0 < batch.advantages.max()
    return parameters, batch


def compute_optimizer_gradient(optimizer):
    _, batch = create_problem()
    optimizer.state.reset()
    optimizer.update(batch.pack(), None, 0.0, np.random.default_rng(0))
    # After the first step, SGD's velocity is the gradient.
    return optimizer.state.moments[0].clone()


def compute_reference_gradient(loss):
    parameters, batch = create_problem()
    parameters.requires_grad_()
    losses = loss(batch, compute_output(parameters, batch), get_run_settings().algo)
    return torch.autograd.grad(losses.mean(), parameters)[0]


def compute_kl_gated_loss(batch, output, settings):
    """Drop the policy term when the minibatch's mean KL divergence exceeds 0.01."""
    divergence = output.ratio - 1 - (output.log_probability - batch.log_probability)
    is_within_target = (divergence.detach().mean(-1, keepdim=True) < 0.01).float()
    policy_loss = -compute_clipped_surrogate(output.ratio, batch.advantages, settings.clip)
    return is_within_target * policy_loss + (output.value - batch.returns) ** 2


def compute_self_imitation_loss(batch, output, settings):
    """Divide a term by the minibatch's fraction of positive advantages."""
    is_positive = (batch.advantages > 0).float()
    weight = is_positive / is_positive.mean(-1, keepdim=True).clamp(min=0.01)
    return ppo_loss(batch, output, settings) - weight * output.log_probability


def compute_power_loss(batch, output, settings):
    """Raise negative numbers to a power that is a float setting."""
    weight = 1 + batch.advantages**settings.value_coef
    value_term = (output.value - batch.returns) ** settings.value_coef
    return weight * ppo_loss(batch, output, settings) + value_term


def compute_dual_clip_loss(batch, output, settings):
    surrogate = compute_clipped_surrogate(output.ratio, batch.advantages, settings.clip)
    bounded = torch.maximum(surrogate, 1.5 * batch.advantages)
    clipped_value = batch.values + (output.value - batch.values).clamp(-0.2, 0.2)
    value_loss = torch.maximum(
        (clipped_value - batch.returns) ** 2, (output.value - batch.returns) ** 2
    )
    return value_loss - torch.where(batch.advantages < 0, bounded, surrogate)


def compute_centered_loss(batch, output, settings):
    centered = batch.advantages - batch.advantages.mean(-1, keepdim=True)
    return -output.ratio * centered + (output.value - batch.returns) ** 2


def compute_head_max_loss(batch, output, settings):
    return ppo_loss(batch, output, settings) + output.head.max(-1).values * settings.epochs


def compute_branching_loss(batch, output, settings):
    extra_term = output.value.erf() if settings.gamma > 0.5 else 0
    return ppo_loss(batch, output, settings) + extra_term - output.entropy


@pytest.mark.parametrize(
    "loss",
    [
        compute_kl_gated_loss,
        compute_self_imitation_loss,
        compute_power_loss,
        compute_dual_clip_loss,
        compute_centered_loss,
        compute_head_max_loss,
        compute_branching_loss,
    ],
)
def test_custom_loss_gets_torch_gradient(loss):
    with open_custom_optimizer(loss) as optimizer:
        assert not optimizer.is_compiled
        gradient = compute_optimizer_gradient(optimizer)
    expected = compute_reference_gradient(loss)
    assert (expected - compute_reference_gradient(ppo_loss)).abs().max() > 1e-2
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)


def test_custom_loss_sees_changes_to_captured_tensor():
    weight = torch.zeros(())

    def compute_weighted_loss(batch, output, settings):
        return ppo_loss(batch, output, settings) + weight * output.value

    with open_custom_optimizer(compute_weighted_loss) as optimizer:
        for value in (0.0, 2.0, -1.0):
            weight.fill_(value)
            gradient = compute_optimizer_gradient(optimizer)
            expected = compute_reference_gradient(compute_weighted_loss)
            torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("coefficient", [6.0, np.array([6.0]), torch.tensor(6.0)])
def test_loss_reads_assigned_variable(coefficient):
    def compute_value_loss(batch, output, settings):
        return settings.value_coef * output.value

    with open_custom_optimizer(compute_value_loss) as optimizer:
        assert optimizer.variables["value_coef"] == 2
        initial_gradient = compute_optimizer_gradient(optimizer)
        optimizer.variables["value_coef"] = coefficient
        torch.testing.assert_close(compute_optimizer_gradient(optimizer), 3 * initial_gradient)


def test_kl_example_matches_ppo_without_penalty_and_reduces_kl_with_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    shutil.copytree(ROOT / "examples/conf", "conf")
    importlib.import_module("kl_ppo")
    # This env has an action mask, which the kernel and autograd must both apply.
    overrides = ["env.id=rich_envs:MaskedChoice-v0", "stop.max_iterations=2", "network.hidden=[]"]
    overrides += ["algo.horizon=8", "algo.epochs=10", "optimizer.lr=0.01", "compile=true"]
    baseline = train_quickly("ppo", "gym", *overrides)
    unpenalized = train_quickly("kl_ppo", "gym", *overrides, "algo.kl_coef=0.0")
    penalized = train_quickly("kl_ppo", "gym", *overrides, "algo.kl_coef=30.0")
    assert baseline.summary["compiled"]
    assert not unpenalized.summary["compiled"]
    np.testing.assert_allclose(
        load_policy(unpenalized.folder, best=False).parameters,
        load_policy(baseline.folder, best=False).parameters,
        atol=1e-5,
    )
    assert penalized.metrics[0]["approx_kl"] < unpenalized.metrics[0]["approx_kl"] / 2


def test_loss_that_returns_scalar_is_rejected():
    def compute_mean_loss(batch, output, settings):
        return ppo_loss(batch, output, settings).mean()

    with (
        pytest.raises(ConfigError, match=r"must be \[members, batch\]"),
        open_custom_optimizer(compute_mean_loss),
    ):
        pass
