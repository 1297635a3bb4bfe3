"""Allocates the blocks that `dense` works on, and fills the records that hold their addresses."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from hybrid_search._kernels.dense import LAYER_RECORD, LayerSpec
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.simd import SIMD_WIDTH, create_aligned_zeros, round_up

type RecordFields = Mapping[str, float | np.ndarray]
"""Values by field name. A field that is given an array stores the array's address."""


class LayerBuffers(NamedTuple):
    """The rows of one layer. `outputs` ends with the row of ones for the next layer's bias."""

    outputs: np.ndarray
    activation_derivative: np.ndarray
    output_gradient: np.ndarray


def write_fields(record: np.ndarray, fields: RecordFields) -> None:
    """Assign `fields` in an array of one record."""
    for name, value in fields.items():
        record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value


def create_record(dtype: np.dtype, fields: RecordFields) -> np.ndarray:
    """Return an array of one record. The fields that `fields` omits are 0."""
    record = np.zeros(1, dtype)
    write_fields(record, fields)
    return record


def create_layer_record(
    layer: LayerSpec,
    buffers: LayerBuffers,
    source: LayerBuffers | np.ndarray,
    *,
    accumulates_input_gradient: bool = False,
) -> np.ndarray:
    """Return an array of one `LAYER_RECORD`.

    Args:
        layer: The layer's sizes.
        buffers: The layer's own rows.
        source: The rows of the previous layer, or the inputs of a first layer.
        accumulates_input_gradient: Whether the backward pass of another layer with the same
            `source` runs before this layer's.
    """
    fields = asdict(layer) | buffers._asdict()
    fields["accumulates_input_gradient"] = accumulates_input_gradient
    if isinstance(source, LayerBuffers):
        fields |= {"inputs": source.outputs, "input_gradient": source.output_gradient}
    else:
        fields["inputs"] = source
    return create_record(LAYER_RECORD, fields)


class BlockMemory:
    """Allocates aligned buffers and keeps them alive, which their addresses in a record do not.

    Args:
        block_size: The most samples in a block, a multiple of `TILE_WIDTH`.

    Attributes:
        stride: The floats between the rows of a block.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        # Rows that lay a power of two apart would compete for the same cache sets.
        self.stride = block_size + SIMD_WIDTH
        self._buffers: list[np.ndarray] = []

    def allocate_matrix(self, row_count: int, column_count: int) -> np.ndarray:
        """Return the zeros of `create_aligned_zeros`."""
        buffer = create_aligned_zeros(row_count, column_count)
        self._buffers.append(buffer)
        return buffer

    def allocate_rows(self, row_count: int, fill_value: float = 0) -> np.ndarray:
        """Return rows of a block, followed by the padding rows that `gather_transposed` reads."""
        rows = self.allocate_matrix(round_up(row_count), self.stride)[:row_count]
        rows[:] = fill_value
        return rows

    def allocate_layer_buffers(self, layer: LayerSpec) -> LayerBuffers:
        """Return the rows that `layer` writes in its forward and backward pass."""
        return LayerBuffers(
            outputs=self.allocate_rows(layer.output_size + 1, fill_value=1),
            activation_derivative=self.allocate_rows(layer.output_size),
            output_gradient=self.allocate_rows(layer.output_size),
        )

    def allocate_transposition(self, max_output_size: int) -> dict[str, np.ndarray]:
        """Return one thread's scratch for `compute_weight_gradient`, by field name.

        Args:
            max_output_size: The number of outputs of the widest layer.

        Returns:
            `transposed_gradient`, which has a row per sample, and `identity_indices`, the int64
            sequence 0, 1, 2, ….
        """
        indices = np.arange(max(self._block_size, max_output_size) + SIMD_WIDTH, dtype=np.int64)
        self._buffers.append(indices)
        transposed_stride = round_up(max_output_size, TILE_WIDTH) + SIMD_WIDTH
        return {
            "transposed_gradient": self.allocate_matrix(self._block_size, transposed_stride),
            "identity_indices": indices,
        }
