"""Converts an `Architecture` to the arrays that the inference kernels take."""

import numpy as np

from hybrid_search._kernels.constants import ACTIVATIONS
from hybrid_search._kernels.encoder import ConvolutionRow, EncoderTables
from hybrid_search._kernels.mlp_params import MlpParams
from hybrid_search._kernels.simd import SIMD_WIDTH, round_up
from hybrid_search.networks.layout import Architecture, Encoder


def create_mlp_params(
    architecture: Architecture,
    params: np.ndarray,
    action_map: np.ndarray,
    scaling: np.ndarray,
    clip: float,
) -> MlpParams:
    """Describe the actor layers of a population for the kernels, without copying `params`.

    Args:
        architecture: The network.
        params: float32 `[members, P]` flat parameters. The critic's columns may be absent.
        action_map: float64 `[4, action_size]`, from `ActionTransform.to_array`.
        scaling: float32 `[2, stats_dim]` means and inverse standard deviations of the observations.
        clip: The bound on normalized features.

    Returns:
        The actors. If the network has a trunk, the trunk normalizes the observations, so `scaling`
        and `clip` are replaced by values that have no effect.
    """
    layers = architecture.layout.actor
    if not architecture.is_mlp:
        identity_scaling = np.array([[0], [1]], np.float32)
        scaling = np.repeat(identity_scaling, layers[0].input_size, axis=1)
        clip = np.inf
    max_layer_size = max(max(layer.input_size, layer.output_size) for layer in layers)
    action = architecture.action
    return MlpParams(
        params=params,
        layers=np.array(layers, np.int64),
        category_sizes=np.array(action.category_sizes, np.int64),
        scaling=scaling,
        action_map=action_map,
        clip=clip,
        has_soft_clip=architecture.is_mlp and architecture.observation.has_soft_clip,
        activation=ACTIVATIONS.index(architecture.activation),
        binary_dim=action.binary_dim,
        continuous_dim=action.continuous_dim,
        squash=architecture.squash,
        has_std_layer=architecture.has_std_layer,
        # The means start at an unaligned index, so squashing them can write one vector too far.
        scratch_size=round_up(max_layer_size) + SIMD_WIDTH,
    )


def create_encoder_tables(architecture: Architecture) -> list[EncoderTables]:
    """Return the tables that `run_encoder` takes, for each of `architecture.layout.encoders`."""
    images = architecture.observation.images
    tables = []
    for index, encoder in enumerate(architecture.layout.encoders):
        image_width = 0  # The last encoder may be the features', which has no convolutions.
        if index < len(images):
            _, image_width, _ = images[index].height_width_channels
        convolutions = _create_convolution_table(encoder, image_width)
        tables.append(EncoderTables(convolutions, dense=np.array(encoder.dense, np.int64)))
    return tables


def _create_convolution_table(encoder: Encoder, image_width: int) -> np.ndarray:
    rows = []
    input_width = image_width
    for convolution in encoder.convolutions:
        row = ConvolutionRow(
            offset=convolution.layer.offset,
            input_size=convolution.layer.input_size,
            output_size=convolution.layer.output_size,
            kernel_size=convolution.kernel_size,
            stride=convolution.stride,
            output_height=convolution.output_height,
            output_width=convolution.output_width,
            input_width=input_width,
        )
        rows.append(row)
        input_width = convolution.output_width
    return np.array(rows, np.int64).reshape(-1, len(ConvolutionRow._fields))
