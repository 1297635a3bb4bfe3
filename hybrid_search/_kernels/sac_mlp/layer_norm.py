"""Layer normalization without a learned scale or shift, followed by ReLU.

With the mean m and the variance v of a sample's pre-activations x over the units:

    z = (x − m) / √(v + ε)          y = max(z, 0)

With g = ∂L/∂y where z > 0 and 0 elsewhere, and with means over the units again:

    ∂L/∂x = (g − mean(g) − z mean(g z)) / √(v + ε)
"""

from typing import Any

import numpy as np

from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import device_function
from hybrid_search._kernels.simd import broadcast, fma, load_vector, select_less, store_vector


@device_function
def apply_normalized_relu(layer: Any, sample_count: int, stride: int, eps: np.float32) -> None:
    """Replace x by y in `outputs`, and store z in `normalized` and 1 / √(v + ε) in `inverse_std`.

    Args:
        layer: A `LAYER_RECORD`.
        sample_count: The columns of the block, a multiple of `TILE_WIDTH`.
        stride: The floats between rows of the block.
        eps: ε.
    """
    outputs = layer.outputs
    normalized = layer.normalized
    unit_count = layer.output_size
    for column in range(0, sample_count, TILE_WIDTH):
        # Moments about the first unit take one pass, and do not cancel if the mean is large.
        origin = load_vector(outputs, column, TILE_WIDTH)
        offset_sum = broadcast(0.0, TILE_WIDTH)
        square_sum = broadcast(0.0, TILE_WIDTH)
        for unit in range(unit_count):
            offset = load_vector(outputs, unit * stride + column, TILE_WIDTH) - origin
            offset_sum += offset
            square_sum = fma(offset, offset, square_sum)
        mean_offset = offset_sum / unit_count
        variance = square_sum / unit_count - mean_offset * mean_offset
        inverse_std = 1.0 / (variance + eps).sqrt()
        store_vector(layer.inverse_std, column, inverse_std)

        mean = origin + mean_offset
        for unit in range(unit_count):
            index = unit * stride + column
            z = (load_vector(outputs, index, TILE_WIDTH) - mean) * inverse_std
            store_vector(normalized, index, z)
            store_vector(outputs, index, select_less(z, 0.0, 0.0, z))


@device_function
def backpropagate_normalized_relu(layer: Any, sample_count: int, stride: int) -> None:
    """Replace ∂L/∂y by ∂L/∂x in `output_gradient`, after `apply_normalized_relu`."""
    gradients = layer.output_gradient
    normalized = layer.normalized
    unit_count = layer.output_size
    for column in range(0, sample_count, TILE_WIDTH):
        gradient_sum = broadcast(0.0, TILE_WIDTH)
        product_sum = broadcast(0.0, TILE_WIDTH)
        for unit in range(unit_count):
            index = unit * stride + column
            z = load_vector(normalized, index, TILE_WIDTH)
            gradient = select_less(0.0, z, load_vector(gradients, index, TILE_WIDTH), 0.0)
            gradient_sum += gradient
            product_sum = fma(gradient, z, product_sum)

        mean_gradient = gradient_sum / unit_count
        mean_product = product_sum / unit_count
        inverse_std = load_vector(layer.inverse_std, column, TILE_WIDTH)
        for unit in range(unit_count):
            index = unit * stride + column
            z = load_vector(normalized, index, TILE_WIDTH)
            gradient = select_less(0.0, z, load_vector(gradients, index, TILE_WIDTH), 0.0)
            projection = fma(z, mean_product, mean_gradient)
            store_vector(gradients, index, (gradient - projection) * inverse_std)
