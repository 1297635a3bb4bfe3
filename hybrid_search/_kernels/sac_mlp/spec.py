"""The plain values that describe SAC's updates to the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybrid_search._kernels.dense import LayerSpec


@dataclass(frozen=True, kw_only=True)
class UpdateSpec:
    """Everything about an update that is constant during a run.

    Attributes:
        actor_layers: The actor's hidden layers, and then the layer that outputs the means.
        log_std_layer: The layer that outputs the log standard deviations. It has the same inputs
            as the last of `actor_layers`.
        critic_layers: One critic's layers, with offsets from its own first parameter. Several
            outputs are the logits of a categorical distribution, and a single one is the value.
        has_layer_norm: Whether the critics' hidden layers are normalized before their ReLU.
        layer_norm_eps: The constant that the normalization adds to the variance.
        jacobian_eps: The constant that is added to the derivative of tanh before its logarithm.
        max_atom_value: The atoms are evenly spaced from minus this value to this value.
        batch_size: The samples in a minibatch.
        optimizer_name: One of `OPTIMIZER_NAMES`.
        tau: The rate at which the target critics follow the critics.
    """

    actor_layers: tuple[LayerSpec, ...]
    log_std_layer: LayerSpec
    critic_layers: tuple[LayerSpec, ...]
    has_layer_norm: bool
    layer_norm_eps: float
    jacobian_eps: float
    max_atom_value: float
    batch_size: int
    optimizer_name: str
    tau: float


class ParameterVector(NamedTuple):
    """Contiguous float32 arrays of one length, which the kernel updates in place.

    Attributes:
        params: The parameters.
        moments: The optimizer's one or two moments.
        target: The moving average of a critic's parameters.
    """

    params: np.ndarray
    moments: Sequence[np.ndarray]
    target: np.ndarray | None = None


class UpdateBatch(NamedTuple):
    """The inputs of consecutive updates. Every array is C-contiguous, and all but one float32.

    Attributes:
        features: `[updates, batch, feature_dim]`.
        actions: `[updates, batch, action_size]`.
        rewards: `[updates, batch]`.
        discounts: `[updates, batch]` factors on the value of `next_features`.
        next_features: `[updates, batch, feature_dim]`.
        next_action_noise: `[updates, batch, action_size]`, for the critics' target.
        action_noise: `[actor updates, batch, action_size]`, for the actor's loss.
        is_actor_update: bool `[updates]`: whether the actor and the temperature are updated too.
        critic_hyperparams: `[updates, MAX_HYPERPARAM_COUNT]` arguments of the optimizer's rule.
        actor_hyperparams: `[actor updates, MAX_HYPERPARAM_COUNT]`, also for the temperature.
    """

    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_features: np.ndarray
    next_action_noise: np.ndarray
    action_noise: np.ndarray
    is_actor_update: np.ndarray
    critic_hyperparams: np.ndarray
    actor_hyperparams: np.ndarray
