"""A network's architecture, and the position of each layer in its flat parameter vector.

```
observation → encoders, or the user's module → GRU → actor layers  → distribution parameters
              └─────────── the trunk, if any ────┘ ↘ critic layers → value
```
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.images import ImageSpec
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.envs.pytree import format_path
from hybrid_search.errors import ConfigError
from hybrid_search.networks.module_spec import ModuleSpec
from hybrid_search.settings.base import format_value
from hybrid_search.settings.network import NetworkSettings

GRU_GATE_COUNT = 3

# The rules of `network.convolutions=auto`.
_FIRST_AUTO_CHANNEL_COUNT = 16
_LATER_AUTO_CHANNEL_COUNT = 32
_MIN_LARGE_IMAGE_SIDE = 64
_MIN_MEDIUM_IMAGE_SIDE = 16
_MAX_DENSE_INPUT_SIDE = 10


class Layer(NamedTuple):
    """A dense layer: `[input_size, output_size]` weights at `offset`, followed by the biases.

    A layer with `input_size=0` is a plain vector, such as a user module's weights.
    """

    offset: int
    input_size: int
    output_size: int

    @property
    def end(self) -> int:
        """The offset of the first parameter after this layer."""
        return self.offset + (self.input_size + 1) * self.output_size


class Convolution(NamedTuple):
    """A convolution without padding.

    The inputs of `layer` are ordered by kernel row, kernel column and input channel. Its outputs
    are the output channels.
    """

    layer: Layer
    kernel_size: int
    stride: int
    output_height: int
    output_width: int

    @property
    def output_size(self) -> int:
        """The number of elements in the output image."""
        return self.output_height * self.output_width * self.layer.output_size


class Encoder(NamedTuple):
    """The encoder of one image or, with no convolutions, of all features.

    A ReLU follows each of its layers.
    """

    convolutions: tuple[Convolution, ...]
    dense: Layer


class ParameterLayout(NamedTuple):
    """The layers of one member's parameter vector. The fields are in storage order.

    Attributes:
        encoders: One for each image, and then one for the features if there are any.
        module: The trainable weights and the running statistics of the user's module.
        gru: The input-to-hidden and hidden-to-hidden layers, or empty. The outputs of each are the
            reset, update and candidate gates, as in `torch.nn.GRU`.
        actor: The actor's hidden layers and its output layer.
        log_std: The log standard deviation of each continuous action. It is a vector with a critic,
            a second output layer of the actor with `has_std_layer`, and otherwise empty.
        critic: The layers that only the critic has.
        critic_module: The critic's own copy of the user's module, if it does not share the actor's.
        layers: All of the above.
    """

    encoders: tuple[Encoder, ...]
    module: Layer | None
    gru: tuple[Layer, ...]
    actor: tuple[Layer, ...]
    log_std: Layer
    critic: tuple[Layer, ...]
    critic_module: Layer | None
    layers: tuple[Layer, ...]

    @property
    def modules(self) -> list[Layer]:
        """The actor's and the critic's copies of the user's module, as far as they exist."""
        return [layer for layer in (self.module, self.critic_module) if layer]

    @property
    def convolutions(self) -> list[Convolution]:
        """The convolutions of all encoders."""
        return [convolution for encoder in self.encoders for convolution in encoder.convolutions]


@dataclass(frozen=True)
class Architecture:
    """Everything that determines what a flat parameter vector means.

    Attributes:
        observation: The features and images that the network receives.
        action: The actions whose distribution it outputs.
        hidden: The sizes of the hidden layers.
        activation: The name of the hidden layers' activation function.
        squash: Whether the means of continuous actions pass through tanh.
        has_critic: Whether the parameters include a critic and `log_std`.
        tied_layers: The number of leading hidden layers that the critic shares with the actor.
        convolutions: `(channels, kernel_size, stride)` of each convolution. None chooses them from
            the size of each image.
        encoder_dim: The output size of each encoder, or 0 for no encoders.
        gru_hidden_size: The size of the GRU's hidden state, or 0 for no GRU.
        module: The user's module, which replaces the encoders.
        critic_width: The minimum size of the critic's own hidden layers.
        critic_activation: The activation function of those layers. None means `activation`.
        fits_critic_bias: Whether PPO sets the bias of an all-zero value output from the rewards.
        has_std_layer: Whether the policy is SAC's: a sample is tanh(μ(s) + σ(s) ε). Otherwise it is
            μ(s) + σ ε, where μ includes any tanh.
    """

    observation: ObservationLayout
    action: ActionLayout
    hidden: tuple[int, ...]
    activation: str
    squash: bool
    has_critic: bool
    tied_layers: int = 0
    convolutions: tuple[Sequence[int], ...] | None = None
    encoder_dim: int = 0
    gru_hidden_size: int = 0
    module: ModuleSpec | None = None
    critic_width: int = 0
    critic_activation: str | None = None
    fits_critic_bias: bool = False
    has_std_layer: bool = False

    @classmethod
    def from_settings(
        cls,
        settings: NetworkSettings,
        observation: ObservationLayout,
        action: ActionLayout,
        *,
        has_critic: bool,
        has_std_layer: bool = False,
        module: ModuleSpec | None = None,
    ) -> Self:
        """Create the architecture that the `network` settings describe for an env.

        Args:
            settings: The `network` settings.
            observation: The env's observation layout.
            action: The env's action layout.
            has_critic: Whether the algorithm needs a critic.
            has_std_layer: Whether it needs a state-dependent standard deviation.
            module: The specification of `settings.target`, if that is set.

        Returns:
            The architecture.
        """
        convolutions = None
        if isinstance(settings.convolutions, list):
            convolutions = tuple(tuple(shape) for shape in settings.convolutions)
        return cls(
            observation=observation,
            action=action,
            hidden=tuple(settings.hidden),
            activation=settings.activation,
            squash=settings.squash,
            has_critic=has_critic,
            tied_layers=settings.tied_layers if has_critic else 0,
            convolutions=convolutions,
            encoder_dim=0 if settings.is_mlp else settings.encoder_dim or 0,
            gru_hidden_size=settings.gru_hidden_size or 0,
            module=module,
            critic_width=settings.critic_width or 0,
            critic_activation=settings.critic_activation,
            fits_critic_bias=settings.critic_bias == "from_rewards",
            has_std_layer=has_std_layer,
        )

    def get_activation(self, layer: Layer) -> str:
        """Return the name of the activation function that follows the hidden layer `layer`."""
        is_critic_layer = layer.offset >= self.policy_param_count
        if is_critic_layer and self.critic_activation:
            return self.critic_activation
        return self.activation

    @property
    def is_mlp(self) -> bool:
        """Whether the network has no trunk."""
        return not (self.encoder_dim or self.module)

    @property
    def is_stochastic(self) -> bool:
        """Whether the algorithm samples actions, so that the parameters include `log_std`."""
        return self.has_critic or self.has_std_layer

    @cached_property
    def layout(self) -> ParameterLayout:
        """The position of each layer. Raises `ConfigError` if a convolution exceeds its input."""
        return _LayoutBuilder(self).build_layout()

    @cached_property
    def actor_param_count(self) -> int:
        """The number of leading parameters that determine the most likely action."""
        return self.layout.log_std.offset

    @cached_property
    def policy_param_count(self) -> int:
        """The number of leading parameters that determine the action distribution."""
        return self.layout.log_std.end

    @cached_property
    def param_count(self) -> int:
        """The length `P` of one member's parameter vector."""
        return self.layout.layers[-1].end

    @property
    def log_std_slice(self) -> slice:
        """The columns of `log_std` in a `[members, P]` array."""
        return slice(self.actor_param_count, self.policy_param_count)

    @property
    def log_std_bias_slice(self) -> slice:
        """The columns of `log_std` that do not depend on the state, one for each action."""
        log_std = self.layout.log_std
        return slice(log_std.end - log_std.output_size, log_std.end)

    @cached_property
    def batch_norm_slices(self) -> tuple[slice, ...]:
        """The columns that hold batch norm's running statistics, for each copy of the module."""
        if not (self.module and self.module.batch_norm_sizes):
            return ()
        weight_count = self.module.weight_count
        return tuple(slice(layer.offset + weight_count, layer.end) for layer in self.layout.modules)

    @cached_property
    def multiplication_count(self) -> int:
        """The approximate number of multiplications in the forward pass of one observation."""
        return self.param_count + sum(
            convolution.output_size * convolution.layer.input_size
            for convolution in self.layout.convolutions
        )

    @cached_property
    def activation_count(self) -> int:
        """The approximate number of values that the forward pass of one observation produces."""
        layout = self.layout
        dense_count = sum(layer.output_size for layer in layout.layers if layer.input_size)
        image_count = sum(convolution.output_size for convolution in layout.convolutions)
        return self.observation.pixel_count + dense_count + image_count


def _choose_convolutions(side: int) -> list[tuple[int, int, int]]:
    """Return `(channels, kernel_size, stride)` of each layer for an image's shorter `side`.

    For 84×84 images these are the layers of Mnih et al. (2013), and for a small grid they are
    MinAtar's single layer.
    """
    shapes: list[tuple[int, int, int]] = []
    while not shapes or side > _MAX_DENSE_INPUT_SIDE:
        if side >= _MIN_LARGE_IMAGE_SIDE:
            kernel_size = 8
            stride = 4
        elif side >= _MIN_MEDIUM_IMAGE_SIDE:
            kernel_size = 4
            stride = 2
        else:
            kernel_size = 3
            stride = 1
        channel_count = _LATER_AUTO_CHANNEL_COUNT if shapes else _FIRST_AUTO_CHANNEL_COUNT
        shapes.append((channel_count, kernel_size, stride))
        side = _compute_output_side(side, kernel_size, stride)
    return shapes


def _compute_output_side(input_side: int, kernel_size: int, stride: int) -> int:
    return (input_side - kernel_size) // stride + 1


class _LayoutBuilder:
    """Appends the layers of an architecture to a parameter vector, in storage order."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._layers: list[Layer] = []

    def build_layout(self) -> ParameterLayout:
        """Add every layer, and return the layout."""
        architecture = self._architecture
        module = None
        encoders: tuple[Encoder, ...] = ()
        trunk_size = architecture.observation.feature_dim
        if architecture.module:
            module = self._add_vector(architecture.module.param_count)
            trunk_size = architecture.module.output_size
        elif architecture.encoder_dim:
            encoders = self._add_encoders()
            trunk_size = architecture.encoder_dim * len(encoders)

        gru: tuple[Layer, ...] = ()
        if architecture.gru_hidden_size:
            gate_size = GRU_GATE_COUNT * architecture.gru_hidden_size
            input_to_hidden = self._add_layer(trunk_size, gate_size)
            hidden_to_hidden = self._add_layer(architecture.gru_hidden_size, gate_size)
            gru = (input_to_hidden, hidden_to_hidden)
            trunk_size = architecture.gru_hidden_size

        actor = self._add_mlp([trunk_size, *architecture.hidden, architecture.action.head_size])
        log_std = self._add_layer(
            input_size=actor[-1].input_size if architecture.has_std_layer else 0,
            output_size=architecture.action.continuous_dim if architecture.is_stochastic else 0,
        )

        critic: tuple[Layer, ...] = ()
        critic_module = None
        if architecture.has_critic:
            critic = self._add_critic(input_size=actor[architecture.tied_layers].input_size)
            if module and not self._is_trunk_shared():
                critic_module = self._add_vector(module.output_size)

        return ParameterLayout(
            encoders=encoders,
            module=module,
            gru=gru,
            actor=actor,
            log_std=log_std,
            critic=critic,
            critic_module=critic_module,
            layers=tuple(self._layers),
        )

    def _add_layer(self, input_size: int, output_size: int) -> Layer:
        offset = self._layers[-1].end if self._layers else 0
        layer = Layer(offset, input_size, output_size)
        self._layers.append(layer)
        return layer

    def _add_vector(self, size: int) -> Layer:
        return self._add_layer(input_size=0, output_size=size)

    def _add_mlp(self, sizes: Sequence[int]) -> tuple[Layer, ...]:
        return tuple(
            self._add_layer(input_size, output_size) for input_size, output_size in pairwise(sizes)
        )

    def _add_critic(self, input_size: int) -> tuple[Layer, ...]:
        architecture = self._architecture
        untied_sizes = architecture.hidden[architecture.tied_layers :]
        hidden_sizes = [max(size, architecture.critic_width) for size in untied_sizes]
        return self._add_mlp([input_size, *hidden_sizes, 1])

    def _is_trunk_shared(self) -> bool:
        """Return whether the critic uses the actor's copy of the user's module.

        The value loss interferes with the weights that it shares, so sharing is worthwhile only if
        it was requested or the trunk is expensive.
        """
        architecture = self._architecture
        is_expensive = bool(architecture.gru_hidden_size or architecture.observation.images)
        return architecture.tied_layers > 0 or is_expensive

    def _add_encoders(self) -> tuple[Encoder, ...]:
        observation = self._architecture.observation
        encoders = [self._add_image_encoder(image) for image in observation.images]
        if observation.feature_dim:
            dense = self._add_layer(observation.feature_dim, self._architecture.encoder_dim)
            encoders.append(Encoder(convolutions=(), dense=dense))
        return tuple(encoders)

    def _add_image_encoder(self, image: ImageSpec) -> Encoder:
        height, width, channel_count = image.height_width_channels
        requested_shapes = self._architecture.convolutions
        shapes: Sequence[Sequence[int]]
        if requested_shapes is None:
            shapes = _choose_convolutions(min(height, width))
        else:
            shapes = requested_shapes

        convolutions = []
        for output_channel_count, kernel_size, stride in shapes:
            if kernel_size > min(height, width):
                raise ConfigError(
                    f"network.convolutions={format_value(requested_shapes)} does not fit "
                    f"{format_path('observation', image.path)} of shape {image.shape}: a kernel of "
                    f"size {kernel_size} exceeds its {height}×{width} input. Use "
                    "network.convolutions=auto."
                )
            layer = self._add_layer(kernel_size * kernel_size * channel_count, output_channel_count)
            height = _compute_output_side(height, kernel_size, stride)
            width = _compute_output_side(width, kernel_size, stride)
            channel_count = output_channel_count
            convolutions.append(Convolution(layer, kernel_size, stride, height, width))
        dense = self._add_layer(height * width * channel_count, self._architecture.encoder_dim)
        return Encoder(tuple(convolutions), dense)
