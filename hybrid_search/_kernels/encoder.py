"""The inference kernels of the encoders and the GRU.

As in `inference`, each row is computed independently of the other rows of its batch.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uintp

from hybrid_search._kernels.constants import CONV_CHANNEL_BLOCK
from hybrid_search._kernels.jit import inline_function, kernel
from hybrid_search._kernels.math import tanh
from hybrid_search._kernels.mlp_params import INPUT_SIZE, OFFSET, OUTPUT_SIZE
from hybrid_search._kernels.simd import (
    SIMD_WIDTH,
    fma,
    load_vector,
    masked_load,
    masked_store,
    select_less,
    store_vector,
)


class ConvolutionRow(NamedTuple):
    """One row of `EncoderTables.convolutions`. Its first three columns are a dense layer's."""

    offset: int
    input_size: int
    """`kernel_size * kernel_size * input_channels`."""
    output_size: int
    """The number of output channels."""
    kernel_size: int
    stride: int
    output_height: int
    output_width: int
    input_width: int


_KERNEL_SIZE = ConvolutionRow._fields.index("kernel_size")
_STRIDE = ConvolutionRow._fields.index("stride")
_OUTPUT_HEIGHT = ConvolutionRow._fields.index("output_height")
_OUTPUT_WIDTH = ConvolutionRow._fields.index("output_width")
_INPUT_WIDTH = ConvolutionRow._fields.index("input_width")

_PIXEL_BLOCK = 4
"""The number of output pixels that `_apply_convolution` accumulates together."""


class EncoderTables(NamedTuple):
    """The shape of one encoder, as the int64 arrays that `run_encoder` takes."""

    convolutions: np.ndarray
    """One `ConvolutionRow` for each convolution."""
    dense: np.ndarray
    """The offset, input size and output size of the final dense layer."""


@inline_function
def _apply_dense_layer(
    params: np.ndarray, offset: int, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    """Compute `outputs = inputs @ W + b` for the layer at `params[offset:]`.

    Unlike the MLP's kernel, it takes one row of `W` at a time. That reads a large layer
    sequentially, and skips the rows whose input a ReLU has set to zero.
    """
    input_size = len(inputs)
    output_size = len(outputs)
    bias_offset = offset + input_size * output_size
    for column in range(0, output_size, SIMD_WIDTH):
        remaining_count = output_size - column
        biases = masked_load(params, bias_offset + column, SIMD_WIDTH, remaining_count)
        masked_store(outputs, column, biases, remaining_count)
    for row in range(input_size):
        value = inputs[row]
        if not value:
            continue
        row_offset = offset + row * output_size
        for column in range(0, output_size, SIMD_WIDTH):
            remaining_count = output_size - column
            weights = masked_load(params, row_offset + column, SIMD_WIDTH, remaining_count)
            sums = masked_load(outputs, column, SIMD_WIDTH, remaining_count)
            masked_store(outputs, column, value * weights + sums, remaining_count)


@inline_function
def _apply_convolution(
    params: np.ndarray, convolution: np.ndarray, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    """Apply one convolution and a ReLU to a flat `[height, width, channels]` image.

    Eight accumulators stay in registers: four pixels by a low and a high block of channels. Where
    the pixels or the channels do not fill a block, the last block overlaps the previous one.
    """
    offset = convolution[OFFSET]
    channel_count = convolution[OUTPUT_SIZE]
    bias_offset = offset + convolution[INPUT_SIZE] * channel_count
    kernel_size = convolution[_KERNEL_SIZE]
    stride = convolution[_STRIDE]
    output_width = convolution[_OUTPUT_WIDTH]
    pixel_count = convolution[_OUTPUT_HEIGHT] * output_width
    patch_row_size = convolution[INPUT_SIZE] // kernel_size
    input_channel_count = patch_row_size // kernel_size
    input_row_size = convolution[_INPUT_WIDTH] * input_channel_count
    last_block_start = channel_count - CONV_CHANNEL_BLOCK

    def get_patch_offset(pixel: int) -> int:
        row_offset = pixel // output_width * input_row_size
        return stride * (row_offset + pixel % output_width * input_channel_count)

    for pixel_0 in range(0, pixel_count, _PIXEL_BLOCK):
        pixel_1 = min(pixel_0 + 1, pixel_count - 1)
        pixel_2 = min(pixel_0 + 2, pixel_count - 1)
        pixel_3 = min(pixel_0 + 3, pixel_count - 1)
        patch_0 = get_patch_offset(pixel_0)
        patch_1 = get_patch_offset(pixel_1)
        patch_2 = get_patch_offset(pixel_2)
        patch_3 = get_patch_offset(pixel_3)
        for first_channel in range(0, channel_count, 2 * CONV_CHANNEL_BLOCK):
            low_channel = min(first_channel, last_block_start)
            high_channel = min(first_channel + CONV_CHANNEL_BLOCK, last_block_start)
            low_biases = load_vector(params, bias_offset + low_channel, CONV_CHANNEL_BLOCK)
            high_biases = load_vector(params, bias_offset + high_channel, CONV_CHANNEL_BLOCK)
            low_sums_0 = low_sums_1 = low_sums_2 = low_sums_3 = low_biases
            high_sums_0 = high_sums_1 = high_sums_2 = high_sums_3 = high_biases
            weight_row = offset
            for patch_row in range(kernel_size):
                row_start = patch_row * input_row_size
                for index in range(row_start, row_start + patch_row_size):
                    low_weights = load_vector(params, weight_row + low_channel, CONV_CHANNEL_BLOCK)
                    high_weights = load_vector(
                        params, weight_row + high_channel, CONV_CHANNEL_BLOCK
                    )
                    weight_row += channel_count
                    # An unsigned index needs no check for being negative.
                    value = inputs[uintp(patch_0 + index)]
                    low_sums_0 = fma(value, low_weights, low_sums_0)
                    high_sums_0 = fma(value, high_weights, high_sums_0)
                    value = inputs[uintp(patch_1 + index)]
                    low_sums_1 = fma(value, low_weights, low_sums_1)
                    high_sums_1 = fma(value, high_weights, high_sums_1)
                    value = inputs[uintp(patch_2 + index)]
                    low_sums_2 = fma(value, low_weights, low_sums_2)
                    high_sums_2 = fma(value, high_weights, high_sums_2)
                    value = inputs[uintp(patch_3 + index)]
                    low_sums_3 = fma(value, low_weights, low_sums_3)
                    high_sums_3 = fma(value, high_weights, high_sums_3)
            for pixel, low_sums, high_sums in (
                (pixel_0, low_sums_0, high_sums_0),
                (pixel_1, low_sums_1, high_sums_1),
                (pixel_2, low_sums_2, high_sums_2),
                (pixel_3, low_sums_3, high_sums_3),
            ):
                pixel_offset = pixel * channel_count
                low_outputs = select_less(low_sums, 0.0, 0.0, low_sums)
                high_outputs = select_less(high_sums, 0.0, 0.0, high_sums)
                store_vector(outputs, pixel_offset + low_channel, low_outputs)
                store_vector(outputs, pixel_offset + high_channel, high_outputs)


@kernel
def run_encoder(
    params: np.ndarray,
    members: np.ndarray,
    env_indices: np.ndarray,
    convolutions: np.ndarray,
    dense: np.ndarray,
    inputs: np.ndarray,
    first_column: int,
    outputs: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Apply one encoder: its convolutions and then its dense layer, each followed by a ReLU.

    Args:
        params: float32 `[members, P]` flat parameters.
        members: `[envs]` index of the member that acts in each env.
        env_indices: The envs whose rows to compute.
        convolutions: `EncoderTables.convolutions`.
        dense: `EncoderTables.dense`.
        inputs: float32 `[envs, size]` normalized features, or flat channels-last images.
        first_column: The column of `outputs` at which this encoder's output starts.
        outputs: float32 `[envs, total size]` concatenated outputs of all encoders.
        scratch: float32 `[2, size of the largest convolution output]`.
    """
    for env_index in env_indices:
        member_params = params[members[env_index]]
        activations = inputs[env_index]
        for index in range(len(convolutions)):
            buffer = scratch[index & 1]
            _apply_convolution(member_params, convolutions[index], activations, buffer)
            activations = buffer
        encoding = outputs[env_index][first_column : first_column + dense[OUTPUT_SIZE]]
        _apply_dense_layer(member_params, dense[OFFSET], activations[: dense[INPUT_SIZE]], encoding)
        for column in range(len(encoding)):
            encoding[column] = 0 if encoding[column] < 0 else encoding[column]


@inline_function
def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * tanh(0.5 * x)


@kernel
def gru_step(
    params: np.ndarray,
    members: np.ndarray,
    env_indices: np.ndarray,
    layer_offsets: np.ndarray,
    inputs: np.ndarray,
    hidden_states: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Advance the GRU by one step, with the equations of `networks/gru.py`.

    Args:
        params: float32 `[members, P]` flat parameters.
        members: `[envs]` index of the member that acts in each env.
        env_indices: The envs whose rows to compute.
        layer_offsets: The offsets in `params` of the input-to-hidden and hidden-to-hidden layers.
        inputs: float32 `[envs, input_size]` encoded observations.
        hidden_states: float32 `[envs, hidden_size]`, which is updated in place.
        scratch: float32 `[2, 3 * hidden_size]`.
    """
    hidden_size = hidden_states.shape[1]
    input_gates = scratch[0]
    hidden_gates = scratch[1]
    for env_index in env_indices:
        member_params = params[members[env_index]]
        hidden_state = hidden_states[env_index]
        _apply_dense_layer(member_params, layer_offsets[0], inputs[env_index], input_gates)
        _apply_dense_layer(member_params, layer_offsets[1], hidden_state, hidden_gates)
        for unit in range(0, hidden_size, SIMD_WIDTH):
            remaining_count = hidden_size - unit
            update_index = hidden_size + unit
            candidate_index = hidden_size + update_index
            input_reset = masked_load(input_gates, unit, SIMD_WIDTH, remaining_count)
            hidden_reset = masked_load(hidden_gates, unit, SIMD_WIDTH, remaining_count)
            input_update = masked_load(input_gates, update_index, SIMD_WIDTH, remaining_count)
            hidden_update = masked_load(hidden_gates, update_index, SIMD_WIDTH, remaining_count)
            input_candidate = masked_load(input_gates, candidate_index, SIMD_WIDTH, remaining_count)
            hidden_candidate = masked_load(
                hidden_gates, candidate_index, SIMD_WIDTH, remaining_count
            )
            previous_state = masked_load(hidden_state, unit, SIMD_WIDTH, remaining_count)

            reset_gate = _sigmoid(input_reset + hidden_reset)
            update_gate = _sigmoid(input_update + hidden_update)
            candidate = tanh(input_candidate + reset_gate * hidden_candidate)
            next_state = candidate + update_gate * (previous_state - candidate)
            masked_store(hidden_state, unit, next_state, remaining_count)
