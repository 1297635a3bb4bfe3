"""The squashed Gaussian policy, and the gradient of the actor's loss with respect to its outputs.

With the noise ε, and with s the output of the `log_std` layer after clamping:

    u = μ + exp(s) ε          a = tanh(u)
    log π = Σ (−ε² / 2 − s − log √(2π) − log(1 − a² + δ))

The loss of a sample with the weight w is L = w (α log π − Q(a)), so:

    ∂L/∂μ = ∂L/∂u = (1 − a²) (2 w α a / (1 − a² + δ) − w ∂Q/∂a)
    ∂L/∂s = exp(s) ε ∂L/∂u − w α, or 0 where the clamp is active

The reference is `sample_squashed_gaussian`. Each function takes a `JOB_RECORD`, the actor's
`LAYER_RECORD`s, of which the last two output μ and s, and the columns of the block.
"""

import math
from typing import Any

import numpy as np

from hybrid_search._kernels.constants import MAX_LOG_STD, MIN_LOG_STD
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import device_function, inline_function
from hybrid_search._kernels.math import clamp, exp
from hybrid_search._kernels.simd import (
    broadcast,
    load_vector,
    log,
    select_equal,
    select_less,
    store_vector,
)

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@inline_function
def _compute_bounded_tanh(x: Any) -> Any:
    """Compute tanh so that it rounds correctly near ±1, where 1 − a² magnifies any error."""
    magnitude = 1.0 - 2.0 / (exp(2.0 * select_less(x, 0.0, 0.0 - x, x)) + 1.0)
    return select_less(x, 0.0, 0.0 - magnitude, magnitude)


@device_function
def sample_actions(job: Any, actor: np.ndarray, sample_count: int) -> None:
    """Write a to `job.actions` and log π to `job.log_prob`, for the ε in `job.noise`."""
    means = actor[-2].outputs
    raw_log_stds = actor[-1].outputs
    for column in range(0, sample_count, TILE_WIDTH):
        log_prob = broadcast(0.0, TILE_WIDTH)
        for row in range(job.action_size):
            index = row * job.stride + column
            noise = load_vector(job.noise, index, TILE_WIDTH)
            log_std = clamp(load_vector(raw_log_stds, index, TILE_WIDTH), MIN_LOG_STD, MAX_LOG_STD)
            mean = load_vector(means, index, TILE_WIDTH)
            action = _compute_bounded_tanh(mean + exp(log_std) * noise)
            store_vector(job.actions, index, action)
            log_jacobian = log(1.0 - action * action + job.jacobian_eps)
            log_prob -= 0.5 * noise * noise + log_std + _LOG_SQRT_2PI + log_jacobian
        store_vector(job.log_prob, column, log_prob)


@device_function
def differentiate_policy(
    job: Any, actor: np.ndarray, sample_count: int, temperature: np.float32
) -> None:
    """Write ∂L/∂μ and ∂L/∂s, from −w ∂Q/∂a in `job.action_gradient` and α in `temperature`."""
    mean_layer = actor[-2]
    log_std_layer = actor[-1]
    for column in range(0, sample_count, TILE_WIDTH):
        entropy_weight = temperature * load_vector(job.sample_weights, column, TILE_WIDTH)
        for row in range(job.action_size):
            index = row * job.stride + column
            action = load_vector(job.actions, index, TILE_WIDTH)
            jacobian = 1.0 - action * action
            action_gradient = load_vector(job.action_gradient, index, TILE_WIDTH)
            action_gradient += 2.0 * entropy_weight * action / (jacobian + job.jacobian_eps)
            mean_gradient = jacobian * action_gradient
            store_vector(mean_layer.output_gradient, index, mean_gradient)

            raw_log_std = load_vector(log_std_layer.outputs, index, TILE_WIDTH)
            log_std = clamp(raw_log_std, MIN_LOG_STD, MAX_LOG_STD)
            deviation = exp(log_std) * load_vector(job.noise, index, TILE_WIDTH)
            log_std_gradient = deviation * mean_gradient - entropy_weight
            log_std_gradient = select_equal(raw_log_std, log_std, log_std_gradient, 0.0)
            store_vector(log_std_layer.output_gradient, index, log_std_gradient)
