"""The gradient of PPO's loss with respect to the network's outputs, and the loss statistics.

The loss of one sample is equation 9 of Schulman et al. (2017), negated, plus a bounds penalty:

    L = −min(r A, clip(r, 1 − ε, 1 + ε) A) + c_v (V − R)² − c_H H + c_b Σ max(|μ| − 1.1, 0)²

Here r = exp(log π − log π_old) is the probability ratio, A the advantage, V the value, R the
return, H the entropy and μ the mean of a bounded continuous action. The same loss exists as torch
code in `ppo_loss`, and tests pin this module to autograd's gradient of it.

Every quantity is a row of float32 with one column per sample, and is identified by its address.
Consecutive rows are `stride` floats apart. One vector covers `TILE_WIDTH` samples from `column` on.
"""

import math
from typing import Any

import numpy as np

from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import device_function, inline_function
from hybrid_search._kernels.math import clamp, exp, tanh
from hybrid_search._kernels.simd import (
    broadcast,
    load_vector,
    log,
    select_equal,
    select_less,
    store_vector,
)

LOSS_RECORD = np.dtype(
    [
        # Sizes and flags.
        ("stride", np.int64),
        ("binary_dim", np.int64),
        ("continuous_dim", np.int64),
        ("action_size", np.int64),
        ("head_size", np.int64),
        ("is_masked", np.int64),
        ("is_squashed", np.int64),
        # Addresses of the rows that come from the rollout.
        ("actions", np.int64),
        ("masks", np.int64),
        ("old_log_prob", np.int64),
        ("advantages", np.int64),
        ("returns", np.int64),
        # The address of each sample's weight in the minibatch mean. Padding has weight 0.
        ("sample_weights", np.int64),
        # Addresses of the network's outputs, and of the loss's gradient with respect to each.
        ("head", np.int64),
        ("log_std", np.int64),
        ("value", np.int64),
        ("head_gradient", np.int64),
        ("log_std_gradient", np.int64),
        ("value_gradient", np.int64),
        # Addresses of scratch rows for the score function, ∂ log π / ∂ output.
        ("head_score", np.int64),
        ("log_std_score", np.int64),
        # The address of the weighted sums, with one row per statistic.
        ("statistics", np.int64),
        # Coefficients.
        ("clip", np.float32),
        ("value_coef", np.float32),
        ("entropy_coef", np.float32),
    ],
    align=True,
)
"""The arguments of the loss for one thread."""

STATISTIC_COUNT = 5
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _APPROX_KL, _CLIP_FRACTION = range(STATISTIC_COUNT)

# These three equal the constants of the torch distributions.
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_MASKED_LOGIT = -1e30
_MAX_UNPENALIZED_MEAN = 1.1


@inline_function
def _compute_abs(values: Any) -> Any:
    return select_less(values, 0.0, 0.0 - values, values)


@inline_function
def _accumulate_statistic(loss: Any, statistic: int, column: int, values: Any) -> None:
    """Add `values`, times the sample weights, to the row of `statistic`."""
    index = statistic * loss.stride + column
    weighted_values = values * load_vector(loss.sample_weights, column, TILE_WIDTH)
    store_vector(
        loss.statistics, index, load_vector(loss.statistics, index, TILE_WIDTH) + weighted_values
    )


@device_function
def _differentiate_bernoulli(
    loss: Any, row: int, column: int, entropy_gradient: Any
) -> tuple[Any, Any]:
    """Differentiate the Bernoulli distribution of one binary action.

    With the logit z, p = σ(z), the action a in {0, 1} and s = 1 − 2a:

        log π = −softplus(s z)          ∂ log π / ∂z = −s σ(s z) = a − p
        H = softplus(z) − z p           ∂H / ∂z = −z p (1 − p)

    All four are computed from exp(−|z|), which cannot overflow.

    Args:
        loss: A `LOSS_RECORD`. Row `row` of `head_score` receives ∂ log π / ∂z, and the same row of
            `head_gradient` receives the gradient of the entropy term.
        row: The row of the logit in the head, which is also the row of the action.
        column: The first sample.
        entropy_gradient: ∂L / ∂H, times the sample weights.

    Returns:
        log π and H.
    """
    index = row * loss.stride + column
    logit = load_vector(loss.head, index, TILE_WIDTH)
    sign = 1.0 - 2.0 * load_vector(loss.actions, index, TILE_WIDTH)
    signed_logit = sign * logit
    magnitude = _compute_abs(logit)
    odds = exp(0.0 - magnitude)
    log_normalizer = log(1.0 + odds)
    larger_prob = 1.0 / (1.0 + odds)
    smaller_prob = odds * larger_prob

    other_action_prob = select_less(signed_logit, 0.0, smaller_prob, larger_prob)
    store_vector(loss.head_score, index, 0.0 - sign * other_action_prob)
    entropy_derivative = 0.0 - logit * smaller_prob * larger_prob
    store_vector(loss.head_gradient, index, entropy_gradient * entropy_derivative)

    log_prob = 0.0 - (select_less(signed_logit, 0.0, 0.0, signed_logit) + log_normalizer)
    return log_prob, log_normalizer + magnitude * smaller_prob


@inline_function
def _apply_mask(loss: Any, index: int, values: Any, masked_value: float) -> Any:
    """Replace `values` by `masked_value` where the action mask at `index` is 0."""
    if loss.is_masked:
        return select_equal(load_vector(loss.masks, index, TILE_WIDTH), 0.0, masked_value, values)
    return values


@inline_function
def _load_masked_logit(loss: Any, index: int) -> Any:
    return _apply_mask(loss, index, load_vector(loss.head, index, TILE_WIDTH), _MASKED_LOGIT)


@device_function
def _differentiate_categorical(
    loss: Any,
    first_row: int,
    category_count: int,
    action_row: int,
    column: int,
    entropy_gradient: Any,
) -> tuple[Any, Any]:
    """Differentiate the categorical distribution of one discrete action.

    With the logits z, p = softmax(z) and the action a:

        log π = log p_a                 ∂ log π / ∂z_i = [i = a] − p_i
        H = −Σ p_i log p_i              ∂H / ∂z_i = −p_i (log p_i + H)

    A masked logit is replaced by a constant, so both of its derivatives are 0.

    Args:
        loss: A `LOSS_RECORD`. The logits' rows of `head_score` receive ∂ log π / ∂z, and those of
            `head_gradient` receive the gradient of the entropy term.
        first_row: The row of the first logit in the head. A masked head has no binary actions, so
            this is also the row of the first mask.
        category_count: The number of logits.
        action_row: The row of the action, which holds the index of a category.
        column: The first sample.
        entropy_gradient: ∂L / ∂H, times the sample weights.

    Returns:
        log π and H.
    """
    stride = loss.stride
    first_index = first_row * stride + column
    max_logit = _load_masked_logit(loss, first_index)
    for category in range(1, category_count):
        logit = _load_masked_logit(loss, first_index + category * stride)
        max_logit = select_less(max_logit, logit, logit, max_logit)

    # `head_score` holds the unnormalized probabilities until the next loop overwrites them.
    normalizer = broadcast(0.0, TILE_WIDTH)
    weighted_logit_sum = broadcast(0.0, TILE_WIDTH)
    for category in range(category_count):
        index = first_index + category * stride
        shifted_logit = _load_masked_logit(loss, index) - max_logit
        unnormalized_prob = exp(shifted_logit)
        store_vector(loss.head_score, index, unnormalized_prob)
        normalizer = normalizer + unnormalized_prob
        weighted_logit_sum = weighted_logit_sum + unnormalized_prob * shifted_logit
    log_normalizer = log(normalizer)
    inverse_normalizer = 1.0 / normalizer
    entropy = log_normalizer - weighted_logit_sum * inverse_normalizer

    action = load_vector(loss.actions, action_row * stride + column, TILE_WIDTH)
    action_log_prob = broadcast(0.0, TILE_WIDTH)
    for category in range(category_count):
        index = first_index + category * stride
        prob = load_vector(loss.head_score, index, TILE_WIDTH) * inverse_normalizer
        log_prob = _load_masked_logit(loss, index) - max_logit - log_normalizer
        action_log_prob = select_equal(action, category, log_prob, action_log_prob)
        score = select_equal(action, category, 1.0, 0.0) - prob
        store_vector(loss.head_score, index, _apply_mask(loss, index, score, 0.0))
        gradient = entropy_gradient * (0.0 - prob * (log_prob + entropy))
        store_vector(loss.head_gradient, index, _apply_mask(loss, index, gradient, 0.0))
    return action_log_prob, entropy


@device_function
def _differentiate_gaussian(
    loss: Any, dimension: int, column: int, entropy_gradient: Any, penalty_gradient: Any
) -> tuple[Any, Any]:
    """Differentiate the Gaussian distribution of one continuous action, and its bounds penalty.

    With the mean μ, the standard deviation σ, the action a and u = (a − μ) / σ:

        log π = −u² / 2 − log σ − log √(2π)     ∂ log π / ∂μ = u / σ
                                                ∂ log π / ∂ log σ = u² − 1
        H = log σ + 1 / 2 + log √(2π)           ∂H / ∂ log σ = 1
        B = (μ − clip(μ, −1.1, 1.1))²           ∂B / ∂μ = 2 (μ − clip(μ, −1.1, 1.1))

    The head holds μ, or with `is_squashed` a value z with μ = tanh(z) and ∂μ / ∂z = 1 − μ².

    Args:
        loss: A `LOSS_RECORD`. The dimension's rows of `head_score` and `log_std_score` receive the
            derivatives of log π. Those of `head_gradient` and `log_std_gradient` receive the
            gradients of the penalty term and of the entropy term.
        dimension: The index among the continuous actions, which come last in the head.
        column: The first sample.
        entropy_gradient: ∂L / ∂H, times the sample weights.
        penalty_gradient: ∂L / ∂B, times the sample weights.

    Returns:
        log π and H.
    """
    head_index = (loss.head_size - loss.continuous_dim + dimension) * loss.stride + column
    action_index = (loss.action_size - loss.continuous_dim + dimension) * loss.stride + column
    log_std_index = dimension * loss.stride + column

    mean = load_vector(loss.head, head_index, TILE_WIDTH)
    mean_derivative = broadcast(1.0, TILE_WIDTH)
    if loss.is_squashed:
        mean = tanh(mean)
        mean_derivative = 1.0 - mean * mean
    log_std = load_vector(loss.log_std, log_std_index, TILE_WIDTH)
    inverse_std = exp(0.0 - log_std)
    standardized_action = (load_vector(loss.actions, action_index, TILE_WIDTH) - mean) * inverse_std
    squared_distance = standardized_action * standardized_action

    store_vector(loss.head_score, head_index, standardized_action * inverse_std * mean_derivative)
    store_vector(loss.log_std_score, log_std_index, squared_distance - 1.0)
    excess = mean - clamp(mean, -_MAX_UNPENALIZED_MEAN, _MAX_UNPENALIZED_MEAN)
    store_vector(
        loss.head_gradient, head_index, penalty_gradient * (2.0 * excess) * mean_derivative
    )
    store_vector(loss.log_std_gradient, log_std_index, entropy_gradient)

    return -0.5 * squared_distance - log_std - _LOG_SQRT_2PI, log_std + (0.5 + _LOG_SQRT_2PI)


@device_function
def _differentiate_clipped_surrogate(loss: Any, column: int, log_prob: Any) -> Any:
    """Differentiate the clipped surrogate objective, and accumulate its statistics.

        S = min(r A, clip(r, 1 − ε, 1 + ε) A)       ∂S / ∂ log π = r A (w + (1 − w) k)

    The subgradients are those of `torch.minimum` and of `torch.clamp` with tensor bounds. w is 1
    where the unclipped term is the smaller, 0 where it is the larger and 1 / 2 at a tie. k is 1
    within the clip range, 0 outside it and 1 / 2 where r equals exactly one of its bounds.

    Args:
        loss: A `LOSS_RECORD`.
        column: The first sample.
        log_prob: log π of the samples' actions.

    Returns:
        ∂L / ∂ log π = −∂S / ∂ log π, times the sample weights.
    """
    advantage = load_vector(loss.advantages, column, TILE_WIDTH)
    log_ratio = log_prob - load_vector(loss.old_log_prob, column, TILE_WIDTH)
    ratio = exp(log_ratio)
    min_ratio = np.float32(1) - loss.clip
    max_ratio = np.float32(1) + loss.clip
    clipped_ratio = clamp(ratio, min_ratio, max_ratio)
    unclipped_term = ratio * advantage
    clipped_term = clipped_ratio * advantage

    surrogate = select_less(unclipped_term, clipped_term, unclipped_term, clipped_term)
    is_clipped = select_less(loss.clip, _compute_abs(ratio - 1.0), 1.0, 0.0)
    _accumulate_statistic(loss, _POLICY_LOSS, column, 0.0 - surrogate)
    _accumulate_statistic(loss, _APPROX_KL, column, ratio - 1.0 - log_ratio)
    _accumulate_statistic(loss, _CLIP_FRACTION, column, is_clipped)

    tie_weight = select_equal(unclipped_term, clipped_term, 0.5, 0.0)
    unclipped_weight = select_less(unclipped_term, clipped_term, 1.0, tie_weight)
    is_min = select_equal(ratio, min_ratio, 1.0, 0.0)
    is_max = select_equal(ratio, max_ratio, 1.0, 0.0)
    clip_derivative = select_equal(
        ratio, clipped_ratio, select_equal(is_min, is_max, 1.0, 0.5), 0.0
    )
    clipped_weight = (1.0 - unclipped_weight) * clip_derivative
    surrogate_derivative = unclipped_term * (unclipped_weight + clipped_weight)
    return 0.0 - surrogate_derivative * load_vector(loss.sample_weights, column, TILE_WIDTH)


@device_function
def _add_score_term(
    gradient: int, score: int, row_count: int, stride: int, column: int, log_prob_gradient: Any
) -> None:
    """Apply the chain rule: add (∂L / ∂ log π) (∂ log π / ∂ output) to each row of `gradient`."""
    for row in range(row_count):
        index = row * stride + column
        score_term = log_prob_gradient * load_vector(score, index, TILE_WIDTH)
        store_vector(gradient, index, load_vector(gradient, index, TILE_WIDTH) + score_term)


@device_function
def compute_policy_gradient(
    loss: Any, category_sizes: np.ndarray, bound_coefs: np.ndarray, column: int
) -> None:
    """Write `head_gradient` and `log_std_gradient` for one vector of samples.

    The parts of an action are independent, so log π and H are sums over the parts. The clipped
    surrogate depends on the outputs only through that sum. Each part therefore stores its score
    function first, and the surrogate's derivative multiplies all of them afterwards.

    Args:
        loss: A `LOSS_RECORD`. Every statistic but the value loss is accumulated.
        category_sizes: The number of categories of each discrete action, as int64.
        bound_coefs: c_b for each continuous action, as float32. It is 0 for an unbounded action.
        column: The first sample.
    """
    sample_weights = load_vector(loss.sample_weights, column, TILE_WIDTH)
    entropy_gradient = 0.0 - sample_weights * loss.entropy_coef
    log_prob = broadcast(0.0, TILE_WIDTH)
    entropy = broadcast(0.0, TILE_WIDTH)

    for row in range(loss.binary_dim):
        part_log_prob, part_entropy = _differentiate_bernoulli(loss, row, column, entropy_gradient)
        log_prob = log_prob + part_log_prob
        entropy = entropy + part_entropy

    first_row = loss.binary_dim
    for part in range(len(category_sizes)):
        part_log_prob, part_entropy = _differentiate_categorical(
            loss, first_row, category_sizes[part], loss.binary_dim + part, column, entropy_gradient
        )
        log_prob = log_prob + part_log_prob
        entropy = entropy + part_entropy
        first_row += category_sizes[part]

    for dimension in range(loss.continuous_dim):
        part_log_prob, part_entropy = _differentiate_gaussian(
            loss, dimension, column, entropy_gradient, sample_weights * bound_coefs[dimension]
        )
        log_prob = log_prob + part_log_prob
        entropy = entropy + part_entropy

    _accumulate_statistic(loss, _ENTROPY, column, entropy)
    log_prob_gradient = _differentiate_clipped_surrogate(loss, column, log_prob)
    stride = loss.stride
    _add_score_term(
        loss.head_gradient, loss.head_score, loss.head_size, stride, column, log_prob_gradient
    )
    _add_score_term(
        loss.log_std_gradient,
        loss.log_std_score,
        loss.continuous_dim,
        stride,
        column,
        log_prob_gradient,
    )


@device_function
def compute_value_gradient(loss: Any, column: int) -> None:
    """Write `value_gradient`, ∂L / ∂V = 2 c_v (V − R), for one vector of samples.

    Args:
        loss: A `LOSS_RECORD`. The value loss, (V − R)², is accumulated.
        column: The first sample.
    """
    error = load_vector(loss.value, column, TILE_WIDTH) - load_vector(
        loss.returns, column, TILE_WIDTH
    )
    _accumulate_statistic(loss, _VALUE_LOSS, column, error * error)
    sample_weights = load_vector(loss.sample_weights, column, TILE_WIDTH)
    store_vector(loss.value_gradient, column, sample_weights * loss.value_coef * (2.0 * error))
