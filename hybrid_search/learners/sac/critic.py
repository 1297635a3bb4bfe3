"""SAC's two action-value networks, in one flat parameter vector.

```text
| trunk, if the actor has one | layers of critic 0 | layers of critic 1 |
```

Both critics read the trunk's output followed by the action. The trunk has the architecture of the
actor's, and weights of its own.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid_search.networks.layout import Architecture, Layer
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.settings.sac import SacSettings

CRITIC_COUNT = 2
LAYER_NORM_EPS = 1e-5
MAX_ATOM_VALUE = 5.0
"""The atoms are evenly spaced from minus this value to this value."""


@dataclass(frozen=True, kw_only=True)
class CriticLayout:
    """The position of each layer in the critics' parameter vector.

    Attributes:
        trunk_param_count: The number of leading parameters that belong to the trunk.
        layers: One critic's layers, with offsets from its own first parameter. The last outputs a
            logit for each atom, or else the value.
        has_layer_norm: Whether each hidden layer is normalized before its ReLU.
        is_categorical: Whether the outputs are logits.
    """

    trunk_param_count: int
    layers: tuple[Layer, ...]
    has_layer_norm: bool
    is_categorical: bool

    @classmethod
    def from_settings(cls, settings: SacSettings, architecture: Architecture) -> Self:
        """Create the layout of the critics for the actor `architecture`."""
        first_actor_layer = architecture.layout.actor[0]
        critic_input_size = first_actor_layer.input_size + architecture.action.continuous_dim
        sizes = [critic_input_size, *settings.critic_hidden, settings.atom_count or 1]
        layers: list[Layer] = []
        for input_size, output_size in pairwise(sizes):
            layers.append(Layer(layers[-1].end if layers else 0, input_size, output_size))
        return cls(
            trunk_param_count=first_actor_layer.offset,
            layers=tuple(layers),
            has_layer_norm=settings.critic_layer_norm,
            is_categorical=settings.atom_count is not None,
        )

    @property
    def param_count(self) -> int:
        """The length `C` of the parameter vector."""
        return self.trunk_param_count + CRITIC_COUNT * self.layers[-1].end


def split_critic_params(layout: CriticLayout, params: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return views of each layer's `[2, inputs, outputs]` weights and `[2, 1, outputs]` biases."""
    critic_rows = params[0, layout.trunk_param_count :].view(CRITIC_COUNT, -1)
    chunks = critic_rows.split([layer.end - layer.offset for layer in layout.layers], dim=1)
    return [
        chunk.unflatten(1, (-1, layer.output_size)).split([layer.input_size, 1], dim=1)
        for layer, chunk in zip(layout.layers, chunks, strict=True)
    ]


def sample_critic_params(layout: CriticLayout, actor_params: Tensor, seed: int) -> Tensor:
    """Return `[1, C]` parameters, with dense layers initialized as in `torch.nn.Linear`.

    Args:
        layout: The critics' layout.
        actor_params: `[1, P]` parameters, whose trunk is copied.
        seed: Determines the dense layers.
    """
    params = create_zeros(1, layout.param_count)
    params[:, : layout.trunk_param_count] = actor_params[:, : layout.trunk_param_count]
    generator = torch.Generator().manual_seed(seed)
    for layer, tensors in zip(layout.layers, split_critic_params(layout, params), strict=True):
        bound = 1 / math.sqrt(layer.input_size)
        for tensor in tensors:
            tensor.uniform_(-bound, bound, generator=generator)
    return params.to(actor_params.device)


def scale_input_weights(
    layout: CriticLayout, architecture: Architecture, params: Tensor, actor_factors: Tensor
) -> None:
    """Scale the weights in `params` that read the observation, as `[P]` factors do the actor's."""
    if not architecture.is_mlp:
        params[:, : layout.trunk_param_count] *= actor_factors[: layout.trunk_param_count]
        return
    _, feature_count, output_size = architecture.layout.actor[0]
    feature_factors = actor_factors[: feature_count * output_size : output_size]
    (first_weights, _), *_ = split_critic_params(layout, params)
    first_weights[:, :feature_count] *= feature_factors[:, None]


def compute_critic_outputs(
    layout: CriticLayout, params: Tensor, features: Tensor, actions: Tensor
) -> Tensor:
    """Run both critics.

    Args:
        layout: The critics' layout.
        params: `[1, C]`.
        features: The `[batch, size]` output of the critics' trunk, or the normalized features.
        actions: `[batch, action_size]`.

    Returns:
        `[2, batch, atom_count]` logits, or `[2, batch, 1]` values.
    """
    hidden = torch.cat([features, actions], -1).expand(CRITIC_COUNT, -1, -1)
    *hidden_layers, (output_weight, output_bias) = split_critic_params(layout, params)
    for weight, bias in hidden_layers:
        hidden = torch.baddbmm(bias, hidden, weight)
        if layout.has_layer_norm:
            hidden = F.layer_norm(hidden, hidden.shape[-1:], eps=LAYER_NORM_EPS)
        hidden = hidden.relu()
    return torch.baddbmm(output_bias, hidden, output_weight)


def create_atoms(outputs: Tensor) -> Tensor:
    """Return the `[atom_count]` returns that the last axis of `outputs` refers to."""
    return torch.linspace(
        -MAX_ATOM_VALUE,
        MAX_ATOM_VALUE,
        outputs.shape[-1],
        dtype=outputs.dtype,
        device=outputs.device,
    )


def compute_q_values(layout: CriticLayout, outputs: Tensor) -> Tensor:
    """Return the `[2, batch]` expected returns for the result of `compute_critic_outputs`."""
    if layout.is_categorical:
        return outputs.softmax(-1) @ create_atoms(outputs)
    return outputs.squeeze(-1)
