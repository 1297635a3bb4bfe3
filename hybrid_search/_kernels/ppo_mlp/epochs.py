"""The kernels that Python calls: one member's PPO epochs, and its critic's forward pass."""

from typing import Any

import numpy as np

from hybrid_search._kernels.constants import INT64_BYTES
from hybrid_search._kernels.dense import (
    LAYER_RECORD,
    backpropagate_activation,
    compute_input_gradient,
    compute_weight_gradient,
    forward_layer,
    gather_transposed,
)
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import inline_function, kernel
from hybrid_search._kernels.optimizer_step import PARAMETER_FIELDS, apply_optimizer_step
from hybrid_search._kernels.ppo_mlp.clipping import compute_clip_factor
from hybrid_search._kernels.ppo_mlp.loss_gradient import (
    LOSS_RECORD,
    compute_policy_gradient,
    compute_value_gradient,
)
from hybrid_search._kernels.simd import (
    broadcast,
    get_address,
    load_vector,
    masked_store,
    store_vector,
)

JOB_RECORD = np.dtype(
    [
        # Which parts of the network this thread updates.
        ("updates_actor", np.int64),
        ("updates_critic", np.int64),
        # Fields of the `UpdateSpec`.
        ("policy_param_count", np.int64),
        ("param_count", np.int64),
        ("sample_count", np.int64),
        ("batch_size", np.int64),
        # The most samples in a block, and the floats between its rows.
        ("block_size", np.int64),
        ("stride", np.int64),
        # The address of the padded batch, the floats between its rows, and the address of the
        # int64 indices of its rows in the order of all epochs.
        ("padded_batch", np.int64),
        ("padded_column_count", np.int64),
        ("sample_order", np.int64),
        # The parameters and their moments, and the address of their gradient.
        *PARAMETER_FIELDS,
        ("gradient", np.int64),
        # Addresses of this thread's scratch: a transposed block of the batch, one layer's output
        # gradient with a row per sample, and the int64 sequence 0, 1, 2, ….
        ("input_block", np.int64),
        ("transposed_gradient", np.int64),
        ("identity_indices", np.int64),
        # Addresses through which two threads combine their gradient norms.
        ("squared_norms", np.int64),
        ("barrier_counter", np.int64),
        ("peer_barrier_counter", np.int64),
        # 0 turns gradient clipping off.
        ("max_grad_norm", np.float32),
    ],
    align=True,
)
"""The work of one thread. Numba takes a record from Python as an array of length 1."""


@inline_function
def _write_sample_weights(loss: Any, column: int, valid_count: int, minibatch_size: int) -> None:
    """Give one vector of samples their weight in the minibatch mean, and padding the weight 0."""
    store_vector(loss.sample_weights, column, broadcast(0.0, TILE_WIDTH))
    weights = broadcast(1 / minibatch_size, TILE_WIDTH)
    masked_store(loss.sample_weights, column, weights, valid_count - column)


@kernel
def run_ppo_epochs(
    job_array: np.ndarray,
    layers: np.ndarray,
    loss_array: np.ndarray,
    category_sizes: np.ndarray,
    bound_coefs: np.ndarray,
    hyperparams: np.ndarray,
) -> None:
    """Take one optimizer step for each minibatch of each epoch, for one member.

    A minibatch passes through the network in blocks that fit the cache, and the blocks' gradients
    are accumulated.

    Args:
        job_array: One `JOB_RECORD`.
        layers: The `LAYER_RECORD`s of this thread's layers, in forward order.
        loss_array: One `LOSS_RECORD`.
        category_sizes: The number of categories of each categorical action, as int64.
        bound_coefs: The weight of each continuous action's bounds penalty, as float32.
        hyperparams: `[steps, MAX_HYPERPARAM_COUNT]` float32 arguments of the optimizer's rule.
    """
    job = job_array[0]
    loss = loss_array[0]
    start = 0 if job.updates_actor else job.policy_param_count
    end = job.param_count if job.updates_critic else job.policy_param_count
    minibatch_start = 0  # An index into `sample_order`.
    for step in range(len(hyperparams)):
        minibatch_size = min(job.batch_size, job.sample_count - minibatch_start % job.sample_count)
        block_start = 0
        while block_start < minibatch_size:
            valid_count = min(job.block_size, minibatch_size - block_start)
            padded_count = valid_count + (-valid_count) % TILE_WIDTH
            gather_transposed(
                job.padded_batch,
                job.padded_column_count,
                job.sample_order + INT64_BYTES * (minibatch_start + block_start),
                padded_count,
                job.padded_column_count,
                job.input_block,
                job.stride,
            )
            for layer_index in range(len(layers)):
                forward_layer(layers[layer_index], job.params, padded_count, job.stride)
            for column in range(0, padded_count, TILE_WIDTH):
                _write_sample_weights(loss, column, valid_count, minibatch_size)
                if job.updates_actor:
                    compute_policy_gradient(loss, category_sizes, bound_coefs, column)
                if job.updates_critic:
                    compute_value_gradient(loss, column)
            for layer_index in range(len(layers) - 1, -1, -1):
                layer = layers[layer_index]
                backpropagate_activation(layer, padded_count, job.stride)
                compute_weight_gradient(job, layer, job.gradient, padded_count, block_start > 0)
                compute_input_gradient(layer, job.params, padded_count, job.stride)
            block_start += valid_count
        minibatch_start += minibatch_size

        step_hyperparams = get_address(hyperparams) + step * hyperparams.strides[0]
        clip_factor = compute_clip_factor(job, step)
        apply_optimizer_step(job, job.gradient, clip_factor, step_hyperparams, start, end)


@kernel
def compute_values(
    job_array: np.ndarray, layers: np.ndarray, padded_features: np.ndarray, values: np.ndarray
) -> None:
    """Run the critic's forward pass for one member.

    Args:
        job_array: One `JOB_RECORD`.
        layers: The `LAYER_RECORD`s from the observation to the value.
        padded_features: A row per sample, with the features followed by a 1. The rows are padded
            to whole blocks, and the columns to a multiple of `SIMD_WIDTH`.
        values: `[samples]` float32. It receives the result.
    """
    job = job_array[0]
    column_count = padded_features.shape[1]
    for block_start in range(0, len(values), job.block_size):
        gather_transposed(
            get_address(padded_features) + block_start * padded_features.strides[0],
            column_count,
            job.identity_indices,
            job.block_size,
            column_count,
            job.input_block,
            job.stride,
        )
        for layer_index in range(len(layers)):
            forward_layer(layers[layer_index], job.params, job.block_size, job.stride)
        for column in range(0, job.block_size, TILE_WIDTH):
            index = block_start + column
            outputs = load_vector(layers[-1].outputs, column, TILE_WIDTH)
            masked_store(values, index, outputs, len(values) - index)


def precompile_mlp_kernels() -> None:
    """Compile this module's kernels, or load them from the cache, by running them on no samples."""
    job_array = np.zeros(1, JOB_RECORD)
    job_array["block_size"] = TILE_WIDTH
    layers = np.zeros(0, LAYER_RECORD)
    empty_vector = np.zeros(0, np.float32)
    empty_matrix = np.zeros((0, 0), np.float32)
    category_sizes = np.zeros(0, np.int64)
    loss_array = np.zeros(1, LOSS_RECORD)
    run_ppo_epochs(job_array, layers, loss_array, category_sizes, empty_vector, empty_matrix)
    compute_values(job_array, layers, empty_matrix, empty_vector)
