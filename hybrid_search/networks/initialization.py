"""Weight initialization: orthogonal, or uniform as in `torch.nn.Linear`."""

import math

import torch
from torch import Tensor

from hybrid_search.networks.layout import GRU_GATE_COUNT, Architecture, Layer
from hybrid_search.networks.module_builder import sample_module_params
from hybrid_search.networks.torch_network import AffineParams, create_zeros, get_layer_weights
from hybrid_search.settings.network import NetworkSettings

_HIDDEN_GAIN = math.sqrt(2)
_GRU_GAIN = 1.0
_POLICY_OUTPUT_GAIN = 0.01
_VALUE_OUTPUT_GAIN = 1.0


def sample_initial_params(
    architecture: Architecture, settings: NetworkSettings, seed: int
) -> Tensor:
    """Draw the initial parameters of one member, without using torch's global generator.

    Args:
        architecture: The network.
        settings: Provides `init`, `initial_std` and `input_gain`.
        seed: Determines the result.

    Returns:
        A `[1, P]` tensor on the CPU.
    """
    layout = architecture.layout
    params = create_zeros(1, architecture.param_count)
    generator = torch.Generator().manual_seed(seed)
    gains = _compute_orthogonal_gains(architecture)
    for layer, layer_params in get_layer_weights(architecture, params).items():
        if layer == layout.log_std:
            layer_params.bias.fill_(math.log(settings.initial_std))
        elif architecture.module and layer in layout.modules:
            # Adding the offset gives the actor's and the critic's copies different weights.
            layer_params.bias[0, 0] = sample_module_params(architecture.module, seed + layer.offset)
        elif settings.init == "orthogonal":
            block_count = GRU_GATE_COUNT if layer in layout.gru else 1
            gain = gains.get(layer, _HIDDEN_GAIN)
            _fill_orthogonal(layer_params.weight[0], block_count, gain, generator)
        else:
            _fill_uniform(layer_params, 1 / math.sqrt(layer.input_size), generator)

    if settings.input_gain and architecture.is_mlp and architecture.hidden:
        input_layers = [layout.actor[0]]
        if layout.critic and not architecture.tied_layers:
            input_layers.append(layout.critic[0])
        for layer in input_layers:
            params[:, layer.offset : layer.end] *= settings.input_gain
    return params


def _compute_orthogonal_gains(architecture: Architecture) -> dict[Layer, float]:
    """Return the gain of each layer that does not use `_HIDDEN_GAIN`."""
    layout = architecture.layout
    gains = dict.fromkeys(layout.gru, _GRU_GAIN)
    gains[layout.actor[-1]] = _POLICY_OUTPUT_GAIN
    if layout.critic:
        # Until the first reward, random values would steer the policy towards arbitrary images.
        gains[layout.critic[-1]] = 0.0 if architecture.observation.images else _VALUE_OUTPUT_GAIN
    for encoder in layout.encoders:
        # An orthogonal layer that expands a few features has outputs too small to drive a GRU.
        expansion = max(1, encoder.dense.output_size / encoder.dense.input_size)
        gains[encoder.dense] = math.sqrt(2 * expansion)
    return gains


def _fill_orthogonal(
    weight: Tensor, block_count: int, gain: float, generator: torch.Generator
) -> None:
    """Fill each of `block_count` column blocks of `weight` with a scaled orthogonal matrix."""
    for block in weight.chunk(block_count, dim=1):
        matrix = create_zeros(*block.shape)
        torch.nn.init.orthogonal_(matrix, gain, generator)
        block.copy_(matrix)


def _fill_uniform(params: AffineParams, bound: float, generator: torch.Generator) -> None:
    params.weight.uniform_(-bound, bound, generator=generator)
    params.bias.uniform_(-bound, bound, generator=generator)
