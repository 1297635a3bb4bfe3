"""The critics' values, their target, and the gradients of both losses at the critics' outputs.

A scalar critic outputs its value Q. A categorical critic outputs logits l over the atoms z:

    p = softmax(l)          Q = Σ p z          ∂Q/∂l = p (z − Q)

The reference is `learners/sac/loss.py`. A `head` is the `LAYER_RECORD` of a critic's output layer.
Each function takes a `JOB_RECORD`, and covers the `TILE_WIDTH` samples of a block from `column` on.
`targets` is the address of the block's first column in `job.targets`.
"""

from typing import Any

import numpy as np

from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import device_function, inline_function
from hybrid_search._kernels.math import clamp, exp
from hybrid_search._kernels.simd import (
    broadcast,
    fma,
    load_scalar,
    load_vector,
    log,
    reduce_sum,
    select_less,
    store_scalar,
    store_vector,
)


@device_function
def _compute_q_values(job: Any, head: Any, column: int) -> tuple[Any, Any]:
    """Return Q and Σ exp(l).

    A categorical head's `outputs` are first shifted so that the largest logit is 0, and its
    `output_gradient` receives p.
    """
    outputs = head.outputs
    max_output = load_vector(outputs, column, TILE_WIDTH)
    atom_count = head.output_size
    if atom_count == 1:
        return max_output, broadcast(1.0, TILE_WIDTH)

    stride = job.stride
    probabilities = head.output_gradient
    for atom in range(1, atom_count):
        logit = load_vector(outputs, atom * stride + column, TILE_WIDTH)
        max_output = select_less(max_output, logit, logit, max_output)
    normalizer = broadcast(0.0, TILE_WIDTH)
    for atom in range(atom_count):
        index = atom * stride + column
        logit = load_vector(outputs, index, TILE_WIDTH) - max_output
        exponential = exp(logit)
        store_vector(outputs, index, logit)
        store_vector(probabilities, index, exponential)
        normalizer += exponential
    inverse_normalizer = 1.0 / normalizer
    q_value = broadcast(0.0, TILE_WIDTH)
    for atom in range(atom_count):
        index = atom * stride + column
        probability = load_vector(probabilities, index, TILE_WIDTH) * inverse_normalizer
        store_vector(probabilities, index, probability)
        q_value = fma(load_scalar(job.atoms, atom), probability, q_value)
    return q_value, normalizer


@inline_function
def _distribute_probability(job: Any, head: Any, atom: int, column: int, targets: int) -> None:
    """Divide the probability of one shifted atom between the two atoms beside it.

    Row `atom` of `head.output_gradient` holds the probability. The same row of `head.outputs` holds
    the position of the shifted atom, from 0 to the last index.
    """
    positions = head.outputs
    probabilities = head.output_gradient
    target_stride = job.target_stride
    row_start = atom * job.stride
    max_lower_atom = np.float32(head.output_size - 2)
    for sample in range(column, column + TILE_WIDTH):
        position = load_scalar(positions, row_start + sample)
        probability = load_scalar(probabilities, row_start + sample)
        # The comparison also gives a NaN position a valid index.
        lower_atom = int(position if position < max_lower_atom else max_lower_atom)
        upper_share = probability * (position - np.float32(lower_atom))
        index = lower_atom * target_stride + sample
        store_scalar(targets, index, load_scalar(targets, index) + (probability - upper_share))
        index += target_stride
        store_scalar(targets, index, load_scalar(targets, index) + upper_share)


@device_function
def compute_target(
    job: Any, first_head: Any, second_head: Any, column: int, temperature: np.float32, targets: int
) -> None:
    """Apply the Bellman operator to the target critic with the lower Q, and write to `targets`.

    With the reward r, the discount d and the temperature α, a value x becomes r + d (x − α log π).
    For categorical critics, x is each atom, and the result is projected onto the atoms.
    """
    first_value, _ = _compute_q_values(job, first_head, column)
    second_value, _ = _compute_q_values(job, second_head, column)
    discount = load_vector(job.discounts, column, TILE_WIDTH)
    entropy_cost = temperature * load_vector(job.log_prob, column, TILE_WIDTH)
    soft_reward = load_vector(job.rewards, column, TILE_WIDTH) - discount * entropy_cost
    atom_count = first_head.output_size
    if atom_count == 1:
        lower_value = select_less(second_value, first_value, second_value, first_value)
        store_vector(targets, column, soft_reward + discount * lower_value)
        return

    min_atom = load_scalar(job.atoms, 0)
    inverse_spacing = (atom_count - 1) / (load_scalar(job.atoms, atom_count - 1) - min_atom)
    for atom in range(atom_count):
        index = atom * job.stride + column
        first = load_vector(first_head.output_gradient, index, TILE_WIDTH)
        second = load_vector(second_head.output_gradient, index, TILE_WIDTH)
        probability = select_less(second_value, first_value, second, first)
        store_vector(first_head.output_gradient, index, probability)
        shifted_atom = soft_reward + discount * load_scalar(job.atoms, atom)
        position = clamp((shifted_atom - min_atom) * inverse_spacing, 0.0, atom_count - 1.0)
        store_vector(first_head.outputs, index, position)
        store_vector(targets, atom * job.target_stride + column, broadcast(0.0, TILE_WIDTH))
    for atom in range(atom_count):
        _distribute_probability(job, first_head, atom, column, targets)


@device_function
def differentiate_critic_loss(
    job: Any, head: Any, column: int, targets: int
) -> tuple[np.float32, np.float32]:
    """Write the gradient of one critic's loss to `head.output_gradient`.

    With the target t and the sample's weight w:

        scalar:          L = w (Q − t)² / 2          ∂L/∂Q = w (Q − t)
        categorical:     L = −w Σ t log p            ∂L/∂l = w (p − t)

    Returns:
        The sums of L and of w Q over the samples.
    """
    weight = load_vector(job.sample_weights, column, TILE_WIDTH)
    q_value, normalizer = _compute_q_values(job, head, column)
    gradients = head.output_gradient
    if head.output_size == 1:
        error = q_value - load_vector(targets, column, TILE_WIDTH)
        store_vector(gradients, column, weight * error)
        loss = 0.5 * error * error
    else:
        loss = log(normalizer)
        for atom in range(head.output_size):
            index = atom * job.stride + column
            target = load_vector(targets, atom * job.target_stride + column, TILE_WIDTH)
            loss -= target * load_vector(head.outputs, index, TILE_WIDTH)
            probability = load_vector(gradients, index, TILE_WIDTH)
            store_vector(gradients, index, weight * (probability - target))
    return reduce_sum(weight * loss), reduce_sum(weight * q_value)


@inline_function
def _differentiate_value(job: Any, head: Any, column: int, q_value: Any, factor: Any) -> None:
    """Write the gradient of `factor` × Q to `head.output_gradient`, which holds p."""
    gradients = head.output_gradient
    if head.output_size == 1:
        store_vector(gradients, column, factor)
        return
    for atom in range(head.output_size):
        index = atom * job.stride + column
        probability = load_vector(gradients, index, TILE_WIDTH)
        deviation = load_scalar(job.atoms, atom) - q_value
        store_vector(gradients, index, factor * probability * deviation)


@device_function
def differentiate_actor_loss(
    job: Any, first_head: Any, second_head: Any, column: int, temperature: np.float32
) -> tuple[np.float32, np.float32]:
    """Write the gradient of L = w (α log π − min(Q₀, Q₁)) to the `output_gradient` of both heads.

    Returns:
        The sums of L and of −w log π over the samples.
    """
    weight = load_vector(job.sample_weights, column, TILE_WIDTH)
    first_value, _ = _compute_q_values(job, first_head, column)
    second_value, _ = _compute_q_values(job, second_head, column)
    first_factor = select_less(second_value, first_value, 0.0, 0.0 - weight)
    second_factor = select_less(second_value, first_value, 0.0 - weight, 0.0)
    _differentiate_value(job, first_head, column, first_value, first_factor)
    _differentiate_value(job, second_head, column, second_value, second_factor)
    weighted_log_prob = weight * load_vector(job.log_prob, column, TILE_WIDTH)
    value_loss = first_factor * first_value + second_factor * second_value
    return reduce_sum(temperature * weighted_log_prob + value_loss), -reduce_sum(weighted_log_prob)
