"""The kernel's gradient of PPO's loss against autograd's, sample by sample.

The network has no hidden layer and sample i has the one-hot observation i. Row i of a weight matrix
is then the output for sample i, and row i of its gradient is the gradient for that sample alone.
"""

import functools
import math

import numpy as np
import pytest
import torch
from helpers import compose_settings
from ppo_reference import open_optimizer

from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.learners.ppo.batch import Batch
from hybrid_search.networks import distributions
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.torch_network import get_layer_weights, squash_means

SAMPLE_COUNT = 100  # One whole block of the kernel, and one that ends within a vector.
ACTION_LAYOUTS = {
    "binary": ActionLayout(binary_dim=3),
    "categorical": ActionLayout(category_sizes=(4, 1, 7)),
    "masked": ActionLayout(category_sizes=(4, 3), is_masked=True),
    "gaussian": ActionLayout(continuous_dim=3),
    "partly_unbounded": ActionLayout(continuous_dim=3, unbounded_indices=(1,)),
    "mixed": ActionLayout(binary_dim=2, category_sizes=(3, 5), continuous_dim=2),
    "mixed_masked": ActionLayout(
        category_sizes=(3, 5), continuous_dim=2, is_masked=True, unbounded_indices=(0,)
    ),
}


@functools.cache
def get_run_settings():
    return compose_settings(
        "algo=ppo",
        f"algo.horizon={SAMPLE_COUNT}",
        f"algo.batch_size={SAMPLE_COUNT}",
        "algo.num_envs=1",
        "algo.epochs=1",
        "algo.clip=0.2",
        "algo.entropy_coef=0.3",
        "algo.value_coef=0.7",
        "algo.bound_coef=2.0",
        "algo.max_grad_norm=null",
        "optimizer=sgd",
    )


def create_architecture(layout, *, squash=False):
    return Architecture(
        ObservationLayout(SAMPLE_COUNT), layout, (), "tanh", squash, has_critic=True
    )


def create_problem(architecture, logit_scale=1.5):
    """Return parameters and a batch whose ratios lie below, within and above the clip range."""
    torch.manual_seed(0)
    layout = architecture.action
    shape = (1, SAMPLE_COUNT)
    parameters = 0.3 * torch.randn(1, architecture.param_count)
    weights = get_layer_weights(architecture, parameters)
    head_weight, head_bias = weights[architecture.layout.actor[-1]]
    head_weight.normal_(0, logit_scale)
    log_std = weights[architecture.layout.log_std].bias

    masks = (torch.rand(*shape, layout.mask_size) < 0.6).float()
    action_parts = [torch.randint(2, (*shape, layout.binary_dim)).float()]
    first_category = 0
    for category_count in layout.category_sizes:
        categories = torch.randint(category_count, (*shape, 1))
        if layout.is_masked:
            masks.scatter_(2, first_category + categories, 1)
        action_parts.append(categories.float())
        first_category += category_count
    head = distributions.apply_action_masks(
        layout, squash_means(architecture, head_weight + head_bias), masks
    )
    means = head[..., layout.head_size - layout.continuous_dim :]
    actions = torch.cat([*action_parts, means + torch.randn_like(means)], -1)

    ratios = torch.tensor([0.5, 0.79, 0.9, 1.1, 1.21, 2]).repeat(SAMPLE_COUNT)[:SAMPLE_COUNT]
    signs = torch.tensor([1.0, -1]).repeat_interleave(6).repeat(SAMPLE_COUNT)[:SAMPLE_COUNT]
    log_prob = distributions.compute_log_prob(layout, head, log_std, actions)
    batch = Batch(
        features=torch.eye(SAMPLE_COUNT)[None],
        actions=actions,
        masks=masks,
        hidden_state=torch.zeros(*shape, 0),
        log_probability=log_prob - ratios.log(),
        advantages=signs * (0.5 + torch.rand(shape)),
        returns=torch.randn(shape),
        values=torch.randn(shape),
        episode_continues=torch.ones(shape),
        image_index=torch.zeros(shape),
    )
    return parameters, batch


def compute_gradient(architecture, parameters, batch, *, use_kernel, thread_count=1, **variables):
    """Return the gradient of the summed loss, and the statistics."""
    with open_optimizer(
        architecture,
        get_run_settings(),
        parameters,
        use_kernel=use_kernel,
        thread_count=thread_count,
    ) as optimizer:
        assert optimizer.is_compiled == use_kernel
        optimizer.variables.update(variables)
        statistics = optimizer.update(batch.pack(), None, 0.0, np.random.default_rng(0))
    # After the first step, SGD's velocity is the gradient.
    return SAMPLE_COUNT * optimizer.state.moments[0], statistics


def assert_kernel_matches_autograd(architecture, parameters, batch, tolerance=2e-5, **variables):
    """Compare the two, and return the kernel's `[samples, head_size]` gradient of the head."""
    gradient, statistics = compute_gradient(
        architecture, parameters, batch, use_kernel=True, **variables
    )
    expected_gradient, expected_statistics = compute_gradient(
        architecture, parameters, batch, use_kernel=False, **variables
    )
    torch.testing.assert_close(gradient, expected_gradient, atol=tolerance, rtol=1e-4)
    np.testing.assert_allclose(statistics, expected_statistics, atol=tolerance, rtol=1e-4)
    return get_layer_weights(architecture, gradient)[architecture.layout.actor[-1]].weight[0]


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("layout_name", ACTION_LAYOUTS)
def test_gradient_and_statistics_match_autograd(layout_name, squash):
    architecture = create_architecture(ACTION_LAYOUTS[layout_name], squash=squash)
    assert_kernel_matches_autograd(architecture, *create_problem(architecture))


@pytest.mark.parametrize("layout_name", ["binary", "categorical", "masked"])
def test_saturated_logits_match_autograd(layout_name):
    architecture = create_architecture(ACTION_LAYOUTS[layout_name])
    parameters, batch = create_problem(architecture, logit_scale=60)
    # Log-probabilities in the hundreds have rounding errors near 1e-4.
    assert_kernel_matches_autograd(architecture, parameters, batch, tolerance=2e-3)


def test_only_ratios_clipped_in_direction_of_advantage_have_zero_gradient():
    architecture = create_architecture(ACTION_LAYOUTS["binary"])
    parameters, batch = create_problem(architecture)
    head_gradient = assert_kernel_matches_autograd(architecture, parameters, batch, entropy_coef=0)
    has_gradient = head_gradient.any(1).tolist()
    assert has_gradient[:6] == [True, True, True, True, False, False]  # Positive advantages.
    assert has_gradient[6:12] == [False, False, True, True, True, True]  # Negative advantages.


def test_masked_logits_have_zero_gradient():
    architecture = create_architecture(ACTION_LAYOUTS["masked"])
    parameters, batch = create_problem(architecture)
    batch.masks[0, 0] = 0  # With every action masked, the distribution is uniform.
    batch.log_probability[0, 0] = -math.log(4 * 3)
    head_gradient = assert_kernel_matches_autograd(architecture, parameters, batch)
    assert not head_gradient[batch.masks[0] == 0].any()
    assert head_gradient[batch.masks[0] == 1].any()


def test_ratio_on_clip_bound_has_autograd_gradient():
    architecture = create_architecture(ActionLayout(continuous_dim=1))
    parameters, batch = create_problem(architecture)
    parameters.zero_()
    batch.actions.fill_(1)
    # With these values log π has no rounding error, so every ratio is exactly 1.
    batch.log_probability.fill_(-0.5).sub_(0.5 * math.log(2 * math.pi))
    # In float32, 1 + clip is 1, and 1 − clip is below 1.
    head_gradient = assert_kernel_matches_autograd(architecture, parameters, batch, clip=4e-8)
    assert head_gradient.any()


@pytest.mark.parametrize("layout_name", ["binary", "mixed_masked"])
def test_one_and_two_threads_give_identical_gradient(layout_name):
    architecture = create_architecture(ACTION_LAYOUTS[layout_name])
    parameters, batch = create_problem(architecture)
    gradient, statistics = compute_gradient(architecture, parameters, batch, use_kernel=True)
    paired_gradient, paired_statistics = compute_gradient(
        architecture, parameters, batch, use_kernel=True, thread_count=2
    )
    assert torch.equal(gradient, paired_gradient)
    assert np.array_equal(statistics, paired_statistics)
