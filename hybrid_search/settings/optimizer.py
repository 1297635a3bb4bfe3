"""The settings of the `optimizer` and `es_optimizer` groups."""

from typing import Literal

from pydantic import Field

from hybrid_search.settings.base import Settings


class OptimizerSettings(Settings):
    """The settings that every optimizer has."""

    name: Literal["adam", "sgd", "rmsprop"] = Field(description="Set by the group's choice.")
    lr: float = Field(gt=0, description="Learning rate.")
    schedule: Literal["linear", "cosine"] | None = Field(
        default=None,
        description="How the learning rate decays to 0 over the step or iteration budget. null "
        "keeps it constant.",
    )


class AdamSettings(OptimizerSettings):
    """The hyperparameters of `torch.optim.Adam`."""

    beta1: float = Field(ge=0, lt=1, description="Decay of the gradient's running mean.")
    beta2: float = Field(ge=0, lt=1, description="Decay of the squared gradient's running mean.")
    eps: float = Field(gt=0, description="Added to the denominator for numerical stability.")


class SgdSettings(OptimizerSettings):
    """The hyperparameters of `torch.optim.SGD`."""

    momentum: float = Field(ge=0, lt=1, description="Momentum factor; 0 is plain SGD.")


class RmsPropSettings(OptimizerSettings):
    """The hyperparameters of `torch.optim.RMSprop`."""

    alpha: float = Field(ge=0, lt=1, description="Decay of the squared gradient's running mean.")
    eps: float = Field(gt=0, description="Added to the denominator for numerical stability.")


OPTIMIZER_SETTINGS: dict[str, type[OptimizerSettings]] = {
    "adam": AdamSettings,
    "sgd": SgdSettings,
    "rmsprop": RmsPropSettings,
}
"""The settings class for each value of `optimizer.name`."""
