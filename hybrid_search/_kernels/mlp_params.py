"""The actor MLPs of a population, in the form that the inference kernels take."""

import functools
from typing import NamedTuple

import numpy as np

from hybrid_search._kernels.simd import create_aligned_zeros, round_up

# The columns of a table of dense layers.
OFFSET = 0
INPUT_SIZE = 1
OUTPUT_SIZE = 2
LAYER_COLUMN_COUNT = 3

# The rows of `MlpParams.action_map`.
ACTION_OFFSET = 0
ACTION_SCALE = 1
ACTION_LOW = 2
ACTION_HIGH = 3


class MlpParams(NamedTuple):
    """The parameters and the shape of a population's actor layers, without any trunk.

    The last layer outputs the distribution parameters: `binary_dim` Bernoulli logits, the logits of
    each categorical action, and then `continuous_dim` Gaussian means.

    Attributes:
        params: float32 `[members, P]`. A layer is its `[input_size, output_size]` weights followed
            by its biases, and `log_std` follows the last layer. Further columns are ignored.
        layers: int64 `[layers, 3]`, with the columns `OFFSET`, `INPUT_SIZE` and `OUTPUT_SIZE`.
        category_sizes: int64 number of categories of each categorical action.
        scaling: float32 `[2, input_size]` means and inverse standard deviations. The first layer
            receives `clip((input - scaling[0]) * scaling[1], -clip, clip)`.
        action_map: float64 `[4, action_size]`. The env receives
            `clip(offset + scale * action, low, high)`.
        clip: The bound on normalized inputs.
        activation: The index in `ACTIVATIONS` of the hidden layers' activation function.
        binary_dim: The number of binary actions.
        continuous_dim: The number of continuous actions.
        squash: Whether the Gaussian means pass through tanh.
        scratch_size: The number of floats that one row of activations needs, including padding.
        has_soft_clip: Whether normalized inputs grow logarithmically beyond `clip`, as opposed to
            being clamped.
        has_std_layer: Whether `log_std` is a layer with the same inputs as the last one, and tanh
            follows the exploration noise.
    """

    params: np.ndarray
    layers: np.ndarray
    category_sizes: np.ndarray
    scaling: np.ndarray
    action_map: np.ndarray
    clip: float
    activation: int
    binary_dim: int
    continuous_dim: int
    squash: bool
    scratch_size: int
    has_soft_clip: bool = False
    has_std_layer: bool = False

    def with_params(self, params: np.ndarray) -> MlpParams:
        """Return the same networks with other `[members, P]` parameters."""
        return self._replace(params=params)

    def create_scratch(self, row_count: int = 1) -> np.ndarray:
        """Allocate the `[2, row_count, scratch_size]` buffers that the layers alternate between."""
        return create_aligned_zeros(2 * row_count, self.scratch_size).reshape(2, row_count, -1)

    def create_padded(self, member_count: int) -> MlpParams:
        """Allocate zeroed networks in which no hidden layer's vector crosses a cache line.

        Hidden layers are widened to a multiple of `SIMD_WIDTH`. The added units have zero weights,
        so they change no sum.

        Args:
            member_count: The number of networks to allocate.

        Returns:
            Networks without `log_std`, for the rollout kernels to copy members into.
        """
        layers, param_count = _pad_layers(self.layers.tobytes())
        return self._replace(params=create_aligned_zeros(member_count, param_count), layers=layers)


@functools.lru_cache(maxsize=16)
def _pad_layers(layer_table_bytes: bytes) -> tuple[np.ndarray, int]:
    """Return the padded layer table and parameter count. The input is bytes to be hashable."""
    layers = np.frombuffer(layer_table_bytes, np.int64).reshape(-1, LAYER_COLUMN_COUNT).copy()
    # A layer with one output has its own kernel, which sums in a different order.
    hidden_sizes = [size if size == 1 else round_up(size) for size in layers[:-1, OUTPUT_SIZE]]
    layers[:-1, OUTPUT_SIZE] = hidden_sizes
    layers[1:, INPUT_SIZE] = hidden_sizes
    layer_ends = np.cumsum((layers[:, INPUT_SIZE] + 1) * layers[:, OUTPUT_SIZE])
    layers[0, OFFSET] = 0
    layers[1:, OFFSET] = layer_ends[:-1]
    return layers, round_up(int(layer_ends[-1]))
