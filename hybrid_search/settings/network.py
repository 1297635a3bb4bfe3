"""The settings of the `network` group."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hybrid_search.settings.base import LenientInt, Settings, format_value

SHAPE_KEYS = (
    "hidden",
    "activation",
    "squash",
    "convolutions",
    "encoder_dim",
    "gru_hidden_size",
    "target",
    "kwargs",
    "channel_axis",
    "input_scaling",
    "clipping",
)
"""The settings that must be equal for one network's actor weights to be valid in another."""
CRITIC_KEYS = ("tied_layers", "critic_width", "critic_activation")
"""The settings that must also be equal for the critic's weights to be valid."""
MIN_CHANNELS = 8
"""The minimum number of output channels of a convolution."""

_CONVOLUTION_FIELDS = ("channels", "kernel", "stride")

_PositiveInt = Annotated[LenientInt, Field(ge=1)]
_Activation = Literal["relu", "tanh", "elu", "silu"]

ChannelAxis = Literal["auto", "first", "last"]
InputScaling = Literal["per_channel", "raw"]


class NetworkSettings(Settings):
    """The architecture and initialization of the actor and the critic."""

    hidden: list[_PositiveInt] = Field(
        description="Widths of the hidden layers of the actor and the critic. `[]` is linear."
    )
    activation: _Activation = Field(description="Activation function of the hidden layers.")
    critic_width: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Minimum width of the critic's unshared hidden layers. null uses `hidden`.",
    )
    critic_activation: _Activation | None = Field(
        default=None,
        description="Activation function of the critic's unshared hidden layers. null uses "
        "`activation`.",
    )
    tied_layers: LenientInt = Field(
        ge=0, description="Leading hidden layers that the critic shares with the actor."
    )
    init: Literal["torch", "orthogonal"] = Field(
        description="Weight initialization: as in `torch.nn.Linear`, or orthogonal with a "
        "near-zero policy head."
    )
    input_gain: float | None = Field(
        default=None,
        gt=0,
        description="A factor on the initial weights of an MLP's first hidden layers. null is 1.",
    )
    squash: bool = Field(description="Pass the mean of a Box action through tanh.")
    initial_std: float = Field(
        gt=0, description="Initial standard deviation of PPO's noise on Box actions."
    )
    convolutions: Literal["auto"] | list[list[_PositiveInt]] | None = Field(
        default=None,
        description="The layers that encode each image, as a list of `[channels,kernel,stride]`. "
        "`auto` chooses them by image size, and null flattens images.",
    )
    encoder_dim: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Output size of each image's encoder, and of the encoder of vector features.",
    )
    gru_hidden_size: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Hidden state size of a GRU before the hidden layers. null has no GRU.",
    )
    bptt_length: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Steps of truncated backpropagation through time in PPO's GRU.",
    )
    target: str | None = Field(
        default=None, description="`module:Class` of a `torch.nn.Module` that encodes observations."
    )
    kwargs: dict[str, Any] = Field(
        default={}, description="Keyword arguments for the class in `target`."
    )
    critic_bias: Literal["from_rewards"] | None = Field(
        default=None,
        description="With images, the critic's output starts as a constant. `from_rewards` sets it "
        "to the value that the first rewards imply, and null to 0.",
    )
    channel_axis: ChannelAxis | None = Field(
        default=None,
        description="Which of an image's last three axes holds the channels. `auto` chooses the "
        "one that leaves the height and the width closest to a square. null chooses the shorter "
        "outer axis, unless two adjacent axes are equal.",
    )
    input_scaling: InputScaling | None = Field(
        default=None,
        description="`per_channel` gives each feature and each image channel its own statistics "
        "under `algo.normalize_observations`. With null, an image's channels share theirs. `raw` "
        "applies no statistics, and divides byte images by 255, as Stable-Baselines3 does.",
    )
    clipping: Literal["soft"] | None = Field(
        default=None,
        description="With `soft`, a standardized feature grows logarithmically beyond ±10, so "
        "that outliers stay distinct. null clips it to ±10.",
    )

    @property
    def keeps_images(self) -> bool:
        """Whether image observations reach the network as images, without being flattened."""
        return bool(self.target) or self.convolutions is not None

    @property
    def sequence_length(self) -> int:
        """The consecutive steps that a gradient passes through, which is 1 without a GRU."""
        return (self.gru_hidden_size and self.bptt_length) or 1

    @property
    def is_mlp(self) -> bool:
        """Whether the network has no convolutions, no GRU and no custom module."""
        return not (self.keeps_images or self.gru_hidden_size)

    @model_validator(mode="after")
    def _validate_tied_layers(self) -> Self:
        if self.tied_layers > len(self.hidden):
            raise ValueError(
                f"network.tied_layers={self.tied_layers} exceeds the layers in "
                f"network.hidden={format_value(self.hidden)}. Use at most {len(self.hidden)}."
            )
        return self

    @model_validator(mode="after")
    def _validate_encoders(self) -> Self:
        if self.gru_hidden_size and not self.bptt_length:
            raise ValueError(
                f"network.gru_hidden_size={self.gru_hidden_size} needs network.bptt_length. "
                "Use network=gru."
            )
        if self.target and (self.convolutions is not None or self.encoder_dim):
            raise ValueError(
                f"network.target={self.target} replaces the built-in encoders, so "
                "network.convolutions and network.encoder_dim must be null. Use network=module."
            )
        if not (self.is_mlp or self.target or self.encoder_dim):
            raise ValueError("network.encoder_dim is not set. Use network=cnn or network=gru.")
        if self.kwargs and not self.target:
            raise ValueError("network.kwargs would have no effect without network.target.")
        return self

    @model_validator(mode="after")
    def _validate_convolutions(self) -> Self:
        if not isinstance(self.convolutions, list):
            return self
        for layer in self.convolutions:
            if len(layer) != len(_CONVOLUTION_FIELDS) or layer[0] < MIN_CHANNELS:
                raise ValueError(
                    f"network.convolutions contains {format_value(layer)}. Write each layer as "
                    f"[channels,kernel,stride], with at least {MIN_CHANNELS} channels."
                )
        return self
