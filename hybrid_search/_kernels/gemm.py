"""Matrix multiplication (GEMM) for matrices so small that a BLAS call would be mostly overhead."""

from collections.abc import Callable

from hybrid_search._kernels.constants import FLOAT32_BYTES
from hybrid_search._kernels.jit import device_function
from hybrid_search._kernels.simd import (
    HAS_AVX512,
    SIMD_WIDTH,
    fma,
    load_scalar,
    load_vector,
    masked_load,
    masked_store,
    prefetch,
)

TILE_HEIGHT = 6
TILE_WIDTH = 2 * SIMD_WIDTH
"""A tile of this size has as many accumulators as 16 registers hold and the FMA units need."""

_WIDE_TILE_WIDTH = 2 * TILE_WIDTH if HAS_AVX512 else TILE_WIDTH
"""AVX-512 has 32 registers. A tile that fills them needs fewer loads for each FMA."""

K_BLOCK = 96
"""The terms that are summed in one pass over the output, so that their operands stay in cache."""

_PREFETCH_ROW_COUNT = 4 * TILE_HEIGHT
"""How far ahead `left` is prefetched. The CPU does not predict the reads of a transposed one."""


def _create_panel_function(width: int) -> Callable:
    """Return a function like `gemm` for at most `width` columns, a compile-time constant."""

    def multiply_panel(
        left: int,
        left_row_stride: int,
        left_column_stride: int,
        right: int,
        right_stride: int,
        output: int,
        output_stride: int,
        row_count: int,
        inner_size: int,
        column_count: int,
        accumulate: bool,
    ) -> None:
        last_row = row_count - 1
        # Loading no columns starts the accumulators at zero.
        load_count = column_count if accumulate else 0
        row0 = 0
        while row0 < row_count:
            # A tile that extends past the end repeats the last row, and stores its sums again.
            row1 = min(row0 + 1, last_row)
            row2 = min(row0 + 2, last_row)
            row3 = min(row0 + 3, last_row)
            row4 = min(row0 + 4, last_row)
            row5 = min(row0 + 5, last_row)
            sum0 = masked_load(output, row0 * output_stride, width, load_count)
            sum1 = masked_load(output, row1 * output_stride, width, load_count)
            sum2 = masked_load(output, row2 * output_stride, width, load_count)
            sum3 = masked_load(output, row3 * output_stride, width, load_count)
            sum4 = masked_load(output, row4 * output_stride, width, load_count)
            sum5 = masked_load(output, row5 * output_stride, width, load_count)
            k = 0
            while k < inner_size:
                offset = k * left_column_stride
                prefetch(left, offset + (row0 + _PREFETCH_ROW_COUNT) * left_row_stride)
                right_row = load_vector(right, k * right_stride, width)
                sum0 = fma(load_scalar(left, offset + row0 * left_row_stride), right_row, sum0)
                sum1 = fma(load_scalar(left, offset + row1 * left_row_stride), right_row, sum1)
                sum2 = fma(load_scalar(left, offset + row2 * left_row_stride), right_row, sum2)
                sum3 = fma(load_scalar(left, offset + row3 * left_row_stride), right_row, sum3)
                sum4 = fma(load_scalar(left, offset + row4 * left_row_stride), right_row, sum4)
                sum5 = fma(load_scalar(left, offset + row5 * left_row_stride), right_row, sum5)
                k += 1
            masked_store(output, row0 * output_stride, sum0, column_count)
            masked_store(output, row1 * output_stride, sum1, column_count)
            masked_store(output, row2 * output_stride, sum2, column_count)
            masked_store(output, row3 * output_stride, sum3, column_count)
            masked_store(output, row4 * output_stride, sum4, column_count)
            masked_store(output, row5 * output_stride, sum5, column_count)
            row0 += TILE_HEIGHT

    # The name becomes a symbol, which must mean the same code in every cached kernel.
    multiply_panel.__qualname__ += str(width)
    return device_function(multiply_panel)


_multiply_panel = _create_panel_function(TILE_WIDTH)
_multiply_wide_panel = _create_panel_function(_WIDE_TILE_WIDTH) if HAS_AVX512 else _multiply_panel


@device_function
def gemm(
    left: int,
    left_row_stride: int,
    left_column_stride: int,
    right: int,
    right_stride: int,
    output: int,
    output_stride: int,
    row_count: int,
    inner_size: int,
    column_count: int,
    accumulate: bool,
) -> None:
    """Compute `output = left @ right`, or `output += left @ right`.

    The matrices are addresses of float32, and strides are counted in floats. The terms of each sum
    are added in order, so the result does not depend on the tiling.

    Args:
        left: `[row_count, inner_size]`. Swapping its two strides transposes it.
        left_row_stride: The distance between rows of `left`.
        left_column_stride: The distance between columns of `left`.
        right: `[inner_size, column_count]`. Its rows must be readable up to a multiple of
            `TILE_WIDTH`.
        right_stride: The distance between rows of `right`.
        output: `[row_count, column_count]`.
        output_stride: The distance between rows of `output`.
        row_count: The rows of `output`.
        inner_size: The terms of each sum.
        column_count: The columns of `output`.
        accumulate: Whether to add to `output` instead of overwriting it.
    """
    k_start = 0
    while k_start < inner_size:
        # A short remainder, such as the row of biases, joins the block before it.
        remaining_count = inner_size - k_start
        term_count = K_BLOCK if remaining_count > K_BLOCK + K_BLOCK // 2 else remaining_count
        column = 0
        while column < column_count:
            arguments = (
                left + FLOAT32_BYTES * k_start * left_column_stride,
                left_row_stride,
                left_column_stride,
                right + FLOAT32_BYTES * (k_start * right_stride + column),
                right_stride,
                output + FLOAT32_BYTES * column,
                output_stride,
                row_count,
                term_count,
                column_count - column,
                accumulate or k_start > 0,
            )
            if column_count - column > TILE_WIDTH:
                _multiply_wide_panel(*arguments)
                column += _WIDE_TILE_WIDTH
            else:
                _multiply_panel(*arguments)
                column += TILE_WIDTH
        k_start += term_count
