"""The forward and backward pass of a dense layer on one block of samples.

A block is stored transposed: each unit has a row, and each sample a column. Vectors run along the
samples, so a layer's width need not be a multiple of the vector width. A row of ones follows each
layer's inputs, which makes the bias one more row of the weight matrix.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid_search._kernels.constants import FLOAT32_BYTES, INT64_BYTES, LINEAR, RELU
from hybrid_search._kernels.gemm import TILE_WIDTH, gemm
from hybrid_search._kernels.jit import device_function, inline_function
from hybrid_search._kernels.math import apply_activation
from hybrid_search._kernels.simd import (
    SIMD_WIDTH,
    load_vector,
    select_less,
    store_vector,
    transpose_block,
)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A dense layer: `[input_size, output_size]` weights at `offset`, followed by the biases.

    Attributes:
        offset: The index of the first weight in the parameter vector.
        input_size: The number of inputs. With 0, the layer outputs its biases.
        output_size: The number of outputs.
        activation: An index into `ACTIVATIONS`, or `LINEAR`.
    """

    offset: int
    input_size: int
    output_size: int
    activation: int


LAYER_RECORD = np.dtype(
    [
        # The fields of the `LayerSpec`.
        ("offset", np.int64),
        ("input_size", np.int64),
        ("output_size", np.int64),
        ("activation", np.int64),
        # Whether another layer with the same inputs has already written `input_gradient`.
        ("accumulates_input_gradient", np.int64),
        # Addresses of rows. `input_gradient` is 0 for a first layer, which needs none.
        ("inputs", np.int64),
        ("outputs", np.int64),
        ("activation_derivative", np.int64),
        ("output_gradient", np.int64),
        ("input_gradient", np.int64),
        # Addresses of the rows that `layer_norm` saves, or 0 for a layer without normalization.
        ("normalized", np.int64),
        ("inverse_std", np.int64),
    ],
    align=True,
)
"""One layer and its buffers."""


@device_function
def gather_transposed(
    source: int,
    source_stride: int,
    row_indices: int,
    row_count: int,
    column_count: int,
    destination: int,
    destination_stride: int,
) -> None:
    """Compute `destination[column, i] = source[row_indices[i], column]`.

    Both counts are rounded up to a multiple of `SIMD_WIDTH`, so every buffer needs that padding.

    Args:
        source: The address of a float32 matrix.
        source_stride: The floats between rows of `source`.
        row_indices: The address of int64 indices.
        row_count: The number of indices.
        column_count: The number of columns of `source` to copy.
        destination: The address of a float32 matrix.
        destination_stride: The floats between rows of `destination`.
    """
    for row in range(0, row_count, SIMD_WIDTH):
        for column in range(0, column_count, SIMD_WIDTH):
            transpose_block(
                source,
                column,
                source_stride,
                row_indices + INT64_BYTES * row,
                destination,
                column * destination_stride + row,
                destination_stride,
            )


@device_function
def forward_layer(layer: Any, params: int, sample_count: int, stride: int) -> None:
    """Compute `outputs = activation(weightsᵀ @ inputs)`, and store the activation's derivative.

    ReLU's derivative is not stored, because it follows from `outputs`.

    Args:
        layer: A `LAYER_RECORD`.
        params: The address of the parameter vector.
        sample_count: The columns of the block, a multiple of `TILE_WIDTH`.
        stride: The floats between rows of the block.
    """
    weights = params + FLOAT32_BYTES * layer.offset
    outputs = layer.outputs
    output_size = layer.output_size
    gemm(
        weights,
        1,
        output_size,
        layer.inputs,
        stride,
        outputs,
        stride,
        output_size,
        layer.input_size + 1,
        sample_count,
        False,
    )

    activation = layer.activation
    if activation == LINEAR:
        return
    derivatives = layer.activation_derivative
    for unit in range(output_size):
        index = unit * stride
        while index < unit * stride + sample_count:
            output, derivative = apply_activation(
                activation, load_vector(outputs, index, TILE_WIDTH)
            )
            store_vector(outputs, index, output)
            if activation != RELU:
                store_vector(derivatives, index, derivative)
            index += TILE_WIDTH


@device_function
def backpropagate_activation(layer: Any, sample_count: int, stride: int) -> None:
    """Multiply `output_gradient` by the activation's derivative, after `forward_layer`."""
    if layer.activation == LINEAR:
        return
    output_gradient = layer.output_gradient
    is_relu = layer.activation == RELU
    derivatives = layer.outputs if is_relu else layer.activation_derivative
    for unit in range(layer.output_size):
        index = unit * stride
        while index < unit * stride + sample_count:
            gradient = load_vector(output_gradient, index, TILE_WIDTH)
            derivative = load_vector(derivatives, index, TILE_WIDTH)
            if is_relu:
                derivative = select_less(0.0, derivative, 1.0, 0.0)
            store_vector(output_gradient, index, gradient * derivative)
            index += TILE_WIDTH


@device_function
def compute_weight_gradient(
    job: Any, layer: Any, gradient: int, sample_count: int, accumulate: bool
) -> None:
    """Compute the gradient of the weights and biases, `inputs @ output_gradientᵀ`.

    Args:
        job: A record with the block's `stride`, and with the addresses `identity_indices` and
            `transposed_gradient` of the arrays that `BlockMemory` allocates under these names.
        layer: A `LAYER_RECORD`, whose `output_gradient` refers to the pre-activations.
        gradient: The address of the gradient of the parameter vector.
        sample_count: The columns of the block, a multiple of `TILE_WIDTH`.
        accumulate: Whether `gradient` already holds earlier blocks of this minibatch.
    """
    output_size = layer.output_size
    # `gemm` cannot transpose its right operand.
    transposed_stride = output_size + (-output_size) % TILE_WIDTH + SIMD_WIDTH
    gather_transposed(
        layer.output_gradient,
        job.stride,
        job.identity_indices,
        output_size,
        sample_count,
        job.transposed_gradient,
        transposed_stride,
    )
    gemm(
        layer.inputs,
        job.stride,
        1,
        job.transposed_gradient,
        transposed_stride,
        gradient + FLOAT32_BYTES * layer.offset,
        output_size,
        layer.input_size + 1,
        sample_count,
        output_size,
        accumulate,
    )


@inline_function
def compute_input_gradient(layer: Any, params: int, sample_count: int, stride: int) -> None:
    """Compute `input_gradient = weights @ output_gradient`. `forward_layer` has the arguments."""
    if layer.input_gradient:
        gemm(
            params + FLOAT32_BYTES * layer.offset,
            layer.output_size,
            1,
            layer.output_gradient,
            stride,
            layer.input_gradient,
            stride,
            layer.input_size,
            layer.output_size,
            sample_count,
            layer.accumulates_input_gradient != 0,
        )
