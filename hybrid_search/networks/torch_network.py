"""The actor and the critic in torch, batched over the members of a population.

The network holds no parameters. Each method takes `LayerWeights`, which are views of a flat
`[members, P]` tensor.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid_search._kernels.constants import MAX_LOG_STD, MIN_LOG_STD
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.networks.gru import GruScan, compute_gru_step
from hybrid_search.networks.layout import Architecture, Convolution, Encoder, Layer
from hybrid_search.networks.user_module import FunctionalModule

_ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "elu": F.elu,
    "silu": F.silu,
}


class AffineParams(NamedTuple):
    """A layer's `[members, inputs, outputs]` weights and `[members, 1, outputs]` bias."""

    weight: Tensor
    bias: Tensor


type LayerWeights = Mapping[Layer, AffineParams]


class NetworkInput(NamedTuple):
    """A batch of normalized observations.

    Attributes:
        features: `[members, batch, feature_dim]`.
        images: `[members, batch, height, width, channels]` for each image.
        hidden_state: `[members, batch, gru_hidden_size]` state of the GRU before each step.
        episode_continues: None if the rows are independent. Otherwise the batch consists of
            sequences, and this `[members, sequences, time]` tensor is 0 at the first step of an
            episode. Only the first hidden state of each sequence is read; the GRU computes the
            others.
    """

    features: Tensor
    images: Sequence[Tensor]
    hidden_state: Tensor
    episode_continues: Tensor | None = None


def create_zeros(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    """Return float32 zeros, even if the user's env has changed torch's default dtype or device."""
    return torch.zeros(shape, dtype=torch.float32, device=device)


def split_params(architecture: Architecture, params: Tensor) -> list[Tensor]:
    """Split flat parameters into the tensors of the layers.

    Args:
        architecture: The network.
        params: `[members, P]`, or the columns of any number of leading layers.

    Returns:
        Views of `params` in storage order: the weights and then the bias of each layer.
    """
    shapes = []
    for layer in architecture.layout.layers:
        if layer.end > params.shape[1]:
            break
        shapes.append((layer.input_size, layer.output_size))
        shapes.append((1, layer.output_size))
    chunks = params.split([row_count * column_count for row_count, column_count in shapes], dim=1)
    return [chunk.view(len(chunk), *shape) for chunk, shape in zip(chunks, shapes, strict=True)]


def group_by_layer(architecture: Architecture, tensors: Sequence[Tensor]) -> LayerWeights:
    """Map each layer to its weights and bias, for `tensors` in the order of `split_params`."""
    layer_params = map(AffineParams, tensors[::2], tensors[1::2], strict=True)
    return dict(zip(architecture.layout.layers, layer_params, strict=False))


def get_layer_weights(architecture: Architecture, params: Tensor) -> LayerWeights:
    """Map each layer to views of its weights and bias in the `[members, P]` tensor `params`."""
    return group_by_layer(architecture, split_params(architecture, params))


def normalize_features(
    layout: ObservationLayout, features: Tensor, scaling: Tensor, clip: float
) -> Tensor:
    """Standardize and clip raw features.

    Args:
        layout: The observation layout.
        features: `[..., feature_dim]`.
        scaling: `[2, stats_dim]` means and inverse standard deviations.
        clip: The bound on the result.

    Returns:
        `(features - mean) * inv_std`, clipped as in `rollouts.normalization.normalize_features`.
    """
    mean, inv_std = scaling[:, : layout.feature_dim]
    standardized = (features - mean) * inv_std
    clipped = standardized.clamp(-clip, clip)
    if not layout.has_soft_clip:
        return clipped
    return clipped * (1 + (standardized.abs() / clip).clamp(min=1).log())


def normalize_images(layout: ObservationLayout, pixels: Tensor, scaling: Tensor) -> list[Tensor]:
    """Convert raw pixels to standardized images.

    Args:
        layout: The observation layout.
        pixels: `[..., pixel_count]`, of any dtype.
        scaling: `[2, stats_dim]` means and inverse standard deviations.

    Returns:
        A new float32 `[..., height, width, channels]` tensor for each image.
    """
    images = []
    for image in layout.images:
        height, width, channel_count = image.height_width_channels
        repeat_count = width * channel_count // len(image.scales)
        row_mean, row_inv_std = scaling[:, image.stats_columns].repeat(1, repeat_count)
        rows = pixels[..., image.columns].to(torch.float32, copy=True).unflatten(-1, (height, -1))
        rows.sub_(row_mean).mul_(row_inv_std)
        images.append(rows.unflatten(-1, (width, channel_count)))
    return images


def squash_means(architecture: Architecture, dist_params: Tensor) -> Tensor:
    """Apply tanh to the Gaussian means in `[..., head_size]`, if `architecture.squash` is set."""
    action = architecture.action
    if not (architecture.squash and action.continuous_dim):
        return dist_params
    logit_count = action.head_size - action.continuous_dim
    if not logit_count:
        return dist_params.tanh()
    logits = dist_params[..., :logit_count]
    means = dist_params[..., logit_count:].tanh()
    return torch.cat([logits, means], -1)


def _apply_affine(inputs: Tensor, params: AffineParams) -> Tensor:
    return torch.baddbmm(params.bias, inputs, params.weight)


def _apply_convolution(
    convolution: Convolution, images: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Apply one member's convolution and a ReLU to `[batch, height, width, channels]` images.

    The channels-last memory order is the fastest.
    """
    kernel_size = convolution.kernel_size
    stride = convolution.stride
    batch_size, height, width, channel_count = images.shape
    # Treating `stride` adjacent columns as more channels moves no data, and speeds up the gradient.
    can_fold = kernel_size % stride == 0 and width % stride == 0
    fold_size = stride if can_fold else 1
    folded_images = images.reshape(
        batch_size, height, width // fold_size, channel_count * fold_size
    ).permute(0, 3, 1, 2)
    filters = weight.T.contiguous().view(
        convolution.layer.output_size, kernel_size, kernel_size // fold_size, -1
    )
    outputs = F.conv2d(
        folded_images, filters.permute(0, 3, 1, 2), bias[0], stride=(stride, stride // fold_size)
    )
    return outputs.relu_().permute(0, 2, 3, 1)


def _apply_encoder(weights: LayerWeights, encoder: Encoder, inputs: Tensor) -> Tensor:
    """Encode a `[members, batch, ...]` image or feature tensor."""
    if encoder.convolutions:
        member_images = list(inputs)
        for convolution in encoder.convolutions:
            params = weights[convolution.layer]
            member_images = [
                _apply_convolution(convolution, images, weight, bias)
                for images, weight, bias in zip(
                    member_images, params.weight, params.bias, strict=True
                )
            ]
        # A single member needs no copy.
        inputs = torch.stack(member_images) if len(member_images) > 1 else member_images[0][None]
    return _apply_affine(inputs.flatten(2), weights[encoder.dense]).relu_()


class TorchNetwork:
    """The forward pass of an `Architecture`, in stages that the actor and the critic can share.

    The stages are `compute_trunk`, `compute_shared_features`, and then `compute_dist_params` and
    `compute_values`.

    Attributes:
        architecture: The network's architecture.
        module: The user's module, if there is one.
    """

    def __init__(self, architecture: Architecture, device: torch.device | str = "cpu") -> None:
        """Create the network, and put the constants of the user's module, if any, on `device`."""
        self.architecture = architecture
        self._layout = architecture.layout
        self.module = FunctionalModule(architecture.module, device) if architecture.module else None

    def compute_trunk(self, weights: LayerWeights, inputs: NetworkInput) -> Tensor:
        """Apply the encoders or the user's module, and then the GRU.

        Args:
            weights: The population's parameters.
            inputs: The normalized observations.

        Returns:
            The `[members, batch, size]` input of the actor's first layer. For an MLP it is
            `inputs.features`, and with a GRU it is the next hidden state.
        """
        layout = self._layout
        features = inputs.features
        if layout.module:
            features = self._apply_module(weights[layout.module], inputs)
        elif layout.encoders:
            # If there are no features, they have no encoder, and `zip` drops them.
            encoder_inputs = (*inputs.images, inputs.features)
            encodings = [
                _apply_encoder(weights, encoder, encoder_input)
                for encoder, encoder_input in zip(layout.encoders, encoder_inputs, strict=False)
            ]
            features = torch.cat(encodings, dim=-1)
        return self._apply_gru(weights, features, inputs) if layout.gru else features

    def compute_shared_features(self, weights: LayerWeights, trunk_output: Tensor) -> Tensor:
        """Apply the hidden layers that actor and critic share, if any, to `trunk_output`."""
        shared_layers = self._layout.actor[: self.architecture.tied_layers]
        return self._apply_hidden_layers(weights, trunk_output, shared_layers)

    def compute_raw_dist_params(self, weights: LayerWeights, shared_features: Tensor) -> Tensor:
        """Return the `[members, batch, head_size]` output of the actor, before `squash_means`."""
        actor_layers = self._layout.actor[self.architecture.tied_layers :]
        return self._apply_mlp(weights, shared_features, actor_layers)

    def compute_dist_params(self, weights: LayerWeights, shared_features: Tensor) -> Tensor:
        """Compute the parameters of the action distribution, before any action mask.

        Args:
            weights: The population's parameters.
            shared_features: The result of `compute_shared_features`.

        Returns:
            `[members, batch, head_size]`: the logits, and then the means of continuous actions.
        """
        raw_dist_params = self.compute_raw_dist_params(weights, shared_features)
        return squash_means(self.architecture, raw_dist_params)

    def compute_gaussian_params(
        self, weights: LayerWeights, trunk_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run an actor that has a `log_std` layer.

        Returns:
            The means before tanh and the log standard deviations, each
            `[members, batch, continuous_dim]`.
        """
        *hidden_layers, mean_layer = self._layout.actor
        features = self._apply_hidden_layers(weights, trunk_output, hidden_layers)
        log_std = _apply_affine(features, weights[self._layout.log_std])
        return _apply_affine(features, weights[mean_layer]), log_std.clamp(MIN_LOG_STD, MAX_LOG_STD)

    def compute_values(
        self, weights: LayerWeights, inputs: NetworkInput, shared_features: Tensor | None = None
    ) -> Tensor:
        """Compute the critic's state values V(s).

        Args:
            weights: The population's parameters.
            inputs: The normalized observations.
            shared_features: The result of `compute_shared_features`, if it is already available. It
                is ignored if the critic has its own copy of the user's module.

        Returns:
            `[members, batch]` values.
        """
        layout = self._layout
        if layout.critic_module:
            features = self._apply_module(weights[layout.critic_module], inputs)
        elif shared_features is None:
            features = self.compute_shared_features(weights, self.compute_trunk(weights, inputs))
        else:
            features = shared_features
        return self._apply_mlp(weights, features, layout.critic).squeeze(-1)

    def update_batch_norm(self, weights: LayerWeights, inputs: NetworkInput) -> None:
        """Update each member's running statistics in `weights`, in place, from its `inputs`."""
        assert self.module is not None
        for layer in self._layout.modules:
            for member_params, features, *images in zip(
                weights[layer].bias[:, 0], inputs.features, *inputs.images, strict=True
            ):
                self.module.update_batch_norm(member_params, features, images)

    def _apply_module(self, params: AffineParams, inputs: NetworkInput) -> Tensor:
        """Run the user's module for each member. Its flat weights are the layer's bias."""
        assert self.module is not None
        outputs = [
            self.module.forward(member_params, features, images)
            for member_params, features, *images in zip(
                params.bias[:, 0], inputs.features, *inputs.images, strict=True
            )
        ]
        return torch.stack(outputs)

    def _apply_gru(self, weights: LayerWeights, features: Tensor, inputs: NetworkInput) -> Tensor:
        """Return the hidden state after each row's step."""
        input_layer, hidden_layer = self._layout.gru
        input_gates = _apply_affine(features, weights[input_layer])
        weight, bias = weights[hidden_layer]
        if inputs.episode_continues is None:
            return compute_gru_step(input_gates, inputs.hidden_state, weight, bias).next_state

        # The batch axis is `[sequences, time]`, and the scan takes time as its leading axis.
        sequence_shape = inputs.episode_continues.shape[1:]
        input_gates = input_gates.unflatten(1, sequence_shape).permute(2, 0, 1, 3)
        initial_state = inputs.hidden_state.unflatten(1, sequence_shape)[:, :, 0]
        episode_continues = inputs.episode_continues.permute(2, 0, 1).unsqueeze(-1)
        hidden_states = GruScan.apply(input_gates, initial_state, episode_continues, weight, bias)
        return hidden_states.permute(1, 2, 0, 3).flatten(1, 2)

    def _apply_hidden_layers(
        self, weights: LayerWeights, features: Tensor, layers: Sequence[Layer]
    ) -> Tensor:
        for layer in layers:
            activation = _ACTIVATION_FUNCTIONS[self.architecture.get_activation(layer)]
            features = activation(_apply_affine(features, weights[layer]))
        return features

    def _apply_mlp(
        self, weights: LayerWeights, features: Tensor, layers: Sequence[Layer]
    ) -> Tensor:
        """Apply `layers`, with an activation function after each but the last."""
        *hidden_layers, output_layer = layers
        features = self._apply_hidden_layers(weights, features, hidden_layers)
        return _apply_affine(features, weights[output_layer])
