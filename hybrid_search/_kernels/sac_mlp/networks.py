"""The forward and backward pass of the actor or of one critic, on one block of samples."""

from typing import Any

import numpy as np

from hybrid_search._kernels.dense import (
    backpropagate_activation,
    compute_input_gradient,
    compute_weight_gradient,
    forward_layer,
)
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import device_function
from hybrid_search._kernels.sac_mlp.layer_norm import (
    apply_normalized_relu,
    backpropagate_normalized_relu,
)
from hybrid_search._kernels.simd import (
    broadcast,
    fma,
    load_scalar,
    load_vector,
    reduce_sum,
    store_scalar,
)

_MAX_NARROW_SIZE = 6
"""With more outputs than this, `gemm` computes a weight gradient faster than dot products do."""


@device_function
def forward_network(job: Any, layers: np.ndarray, params: int, sample_count: int) -> None:
    """Compute the `outputs` of every layer.

    Args:
        job: A `JOB_RECORD`.
        layers: The network's `LAYER_RECORD`s, in forward order.
        params: The address of the network's parameters.
        sample_count: The columns of the block, a multiple of `TILE_WIDTH`.
    """
    for index in range(len(layers)):
        layer = layers[index]
        forward_layer(layer, params, sample_count, job.stride)
        if layer.normalized:
            apply_normalized_relu(layer, sample_count, job.stride, job.layer_norm_eps)


@device_function
def _compute_narrow_weight_gradient(
    job: Any, layer: Any, gradient: int, sample_count: int, accumulate: bool
) -> None:
    """Do what `compute_weight_gradient` does, with one dot product for each weight."""
    stride = job.stride
    inputs = layer.inputs
    output_gradient = layer.output_gradient
    output_size = layer.output_size
    for output in range(output_size):
        index = layer.offset + output
        for row in range(layer.input_size + 1):
            products = broadcast(0.0, TILE_WIDTH)
            column = 0
            while column < sample_count:
                left = load_vector(inputs, row * stride + column, TILE_WIDTH)
                right = load_vector(output_gradient, output * stride + column, TILE_WIDTH)
                products = fma(left, right, products)
                column += TILE_WIDTH
            total = reduce_sum(products)
            if accumulate:
                total += load_scalar(gradient, index)
            store_scalar(gradient, index, total)
            index += output_size


@device_function
def backward_network(
    job: Any, layers: np.ndarray, params: int, sample_count: int, gradient: int, accumulate: bool
) -> None:
    """Backpropagate the `output_gradient` of the output layers, after `forward_network`.

    Args:
        job: A `JOB_RECORD`.
        layers: The network's `LAYER_RECORD`s, in forward order.
        params: The address of the network's parameters.
        sample_count: The columns of the block, a multiple of `TILE_WIDTH`.
        gradient: The address that receives the gradient of `params`, or 0 if it is not needed.
        accumulate: Whether `gradient` already holds earlier blocks of this minibatch.
    """
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        if layer.normalized:
            backpropagate_normalized_relu(layer, sample_count, job.stride)
        backpropagate_activation(layer, sample_count, job.stride)
        if gradient and layer.output_size <= _MAX_NARROW_SIZE:
            _compute_narrow_weight_gradient(job, layer, gradient, sample_count, accumulate)
        elif gradient:
            compute_weight_gradient(job, layer, gradient, sample_count, accumulate)
        compute_input_gradient(layer, params, sample_count, job.stride)
