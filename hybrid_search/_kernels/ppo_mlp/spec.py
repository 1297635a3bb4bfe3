"""The plain values that describe a PPO update to the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybrid_search._kernels.dense import LayerSpec


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """The action distribution: binary actions, then categorical ones, then Gaussian ones.

    Attributes:
        binary_dim: The number of binary actions.
        category_sizes: The number of categories of each categorical action.
        bound_coefs: The weight of the bounds penalty on each continuous action's mean.
        is_masked: Whether the batch holds a mask for each category.
        is_squashed: Whether the means pass through tanh.
    """

    binary_dim: int
    category_sizes: tuple[int, ...]
    bound_coefs: tuple[float, ...]
    is_masked: bool
    is_squashed: bool


@dataclass(frozen=True, kw_only=True)
class BatchColumns:
    """The first column of each field of a packed batch that the kernel reads.

    Attributes:
        feature_dim: The number of features, which are the first columns.
        actions: The first column of the action.
        masks: The first column of the action mask.
        old_log_prob: The column of the log-probability that the ratio is relative to.
        advantages: The column of the advantage.
        returns: The column of the value target.
        column_count: The number of all columns.
    """

    feature_dim: int
    actions: int
    masks: int
    old_log_prob: int
    advantages: int
    returns: int
    column_count: int


@dataclass(frozen=True, kw_only=True)
class UpdateSpec:
    """Everything about one member's update that is constant during a run.

    Attributes:
        actor_layers: The layers from the observation to the policy head.
        log_std_layer: A layer without inputs, whose biases are the log standard deviations.
        critic_layers: The layers that only the critic has. They follow the shared layers.
        shared_layer_count: How many leading `actor_layers` the critic also uses.
        policy_param_count: The number of parameters before the critic's.
        param_count: The number of all parameters.
        head: The action distribution.
        columns: The layout of a packed batch.
        sample_count: The samples in one member's batch.
        batch_size: The samples in a minibatch. The last of an epoch may be smaller.
        epoch_count: The passes over the batch.
        optimizer_name: One of `OPTIMIZER_NAMES`.
        max_grad_norm: The norm to which the gradient is clipped, or None for no clipping.
    """

    actor_layers: tuple[LayerSpec, ...]
    log_std_layer: LayerSpec
    critic_layers: tuple[LayerSpec, ...]
    shared_layer_count: int
    policy_param_count: int
    param_count: int
    head: HeadSpec
    columns: BatchColumns
    sample_count: int
    batch_size: int
    epoch_count: int
    optimizer_name: str
    max_grad_norm: float | None


class MemberUpdate(NamedTuple):
    """The inputs of one member's update that can change from call to call.

    Attributes:
        params: `[P]` contiguous float32, updated in place.
        moments: The optimizer's one or two moments, like `params`.
        hyperparams: `[steps, MAX_HYPERPARAM_COUNT]` float32: the arguments of the optimizer's rule
            for each minibatch of each epoch, padded with zeros.
        clip: PPO's clip range ε.
        value_coef: The weight of the value loss.
        entropy_coef: The weight of the entropy bonus.
    """

    params: np.ndarray
    moments: Sequence[np.ndarray]
    hyperparams: np.ndarray
    clip: float
    value_coef: float
    entropy_coef: float
