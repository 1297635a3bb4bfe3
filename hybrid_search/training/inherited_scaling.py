"""Adaptation of the observation scaling that a run inherits through `init_from`.

An inherited policy acts correctly only on inputs with its own scaling, so the running statistics
cannot replace that scaling. Instead, an input that outgrows its scale is divided by a power of two,
and the weights that read it are multiplied by the same factor. Both operations are exact in
floating point, so every policy of the run computes what it did before. The scale never shrinks and
the mean never moves, so an input that was within the clip limit stays within it.

The exception is an input that has grown more than `_MAX_WEIGHT_FACTOR` times, which is far beyond
anything that the policy was trained on. Its weights grow by that factor only.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hybrid_search.networks.layout import Architecture, Layer
from hybrid_search.runtime.normalization import RunningMeanStd

if TYPE_CHECKING:
    from hybrid_search.training.components import RunComponents

_MAX_RMS = 4.0
"""The root mean square above which a standardized input is rescaled, to between 1 and 2."""
_MAX_WEIGHT_FACTOR = 32
"""A larger factor would saturate the first layer, which would then lose its other inputs too."""
_OPTIMIZER_PREFIXES = ("learner.", "strategy.")
"""The operators whose state holds step sizes and moments, which suit standardized inputs as is."""


def adapt_inherited_scaling(components: RunComponents) -> None:
    """Rescale the inputs that have outgrown their scale. Call this only between iterations."""
    stats = components.context.observation_stats
    architecture = components.context.architecture
    # A user's module has no known input layer whose weights could compensate.
    if not stats or not stats.count or architecture.module:
        return
    input_factors = compute_input_factors(stats)
    if (input_factors == 1).all():
        return
    compensated_factors = np.minimum(input_factors, _MAX_WEIGHT_FACTOR)
    weight_factors = torch.from_numpy(compute_weight_factors(architecture, compensated_factors))
    holders = list(_iter_param_holders(components))
    with torch.no_grad():
        # All products are computed before any is stored, because holders may share memory.
        products = [holder * weight_factors.to(holder.device) for holder in holders]
        for holder, product in zip(holders, products, strict=True):
            holder.copy_(product)
    components.operators.scale_input_weights(weight_factors.to(components.context.device))
    stats.scaling[1] /= input_factors


def compute_input_factors(stats: RunningMeanStd) -> np.ndarray:
    """Return the power of two by which to divide each standardized input, which is 1 for most."""
    rms = stats.compute_standardized_rms()
    exponents = np.floor(np.log2(np.where(rms > _MAX_RMS, rms, 1)))
    return np.exp2(exponents).astype(np.float32)


def compute_weight_factors(architecture: Architecture, input_factors: np.ndarray) -> np.ndarray:
    """Return the `[P]` factors that compensate for dividing inputs by `[stats_dim]` factors."""
    weight_factors = np.ones(architecture.param_count, np.float32)
    for layer, stats_columns in _iter_input_layers(architecture):
        weight_count = layer.input_size * layer.output_size
        weights = weight_factors[layer.offset : layer.offset + weight_count]
        # An image's channel is the innermost index of the layer's inputs, so its factors repeat.
        row_factors = np.resize(input_factors[stats_columns], layer.input_size)
        weights[:] = row_factors.repeat(layer.output_size)
    return weight_factors


def _iter_input_layers(architecture: Architecture) -> Iterator[tuple[Layer, slice]]:
    """Yield each layer that reads the observation, with its inputs' columns in the statistics."""
    layout = architecture.layout
    feature_columns = slice(0, architecture.observation.feature_dim)
    if layout.encoders:
        image_columns = [image.stats_columns for image in architecture.observation.images]
        all_columns = [*image_columns, feature_columns]
        for encoder, columns in zip(layout.encoders, all_columns, strict=False):
            yield encoder.convolutions[0].layer if encoder.convolutions else encoder.dense, columns
        return
    yield layout.actor[0], feature_columns
    if architecture.has_std_layer and not architecture.hidden:
        yield layout.log_std, feature_columns
    if layout.critic and not architecture.tied_layers:
        yield layout.critic[0], feature_columns


def _iter_param_holders(components: RunComponents) -> Iterator[Tensor]:
    """Yield the current parameters and the `[..., P]` tensors that the algorithm keeps.

    Everything that lasts between iterations is in a checkpoint, so the state dicts also reach the
    populations of a user's algorithm. The evaluator's best policy has its own copy of the scaling.
    """
    yield components.params
    states = [components.algorithm.state_dict()]
    states += [
        state
        for name, state in components.operators.state_dict().items()
        if not name.startswith(_OPTIMIZER_PREFIXES)
    ]
    param_count = components.context.architecture.param_count
    for state in states:
        for tensor in _iter_float32_tensors(state):
            if tensor.shape[-1:] == (param_count,):
                yield tensor


def _iter_float32_tensors(state: Any) -> Iterator[Tensor]:
    """Yield the float32 tensors and arrays of a nested state dict, without copying them."""
    if isinstance(state, Mapping):
        for child in state.values():
            yield from _iter_float32_tensors(child)
    elif isinstance(state, np.ndarray) and state.dtype == np.float32:
        yield torch.from_numpy(state)
    elif isinstance(state, Tensor) and state.dtype == torch.float32:
        yield state
