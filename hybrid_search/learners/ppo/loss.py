"""PPO's clipped surrogate loss, and the interface of a custom loss.

`_kernels.ppo_mlp.loss_gradient` holds the gradient of `ppo_loss` for the compiled update. A change
to the loss or to its statistics must be made in both modules.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid_search.errors import ConfigError
from hybrid_search.learners.ppo.batch import Batch, get_column_count
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.settings.algo import RefineSettings

STATISTIC_NAMES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")

_DUMMY_BATCH_SHAPE = (2, 3)
"""The members and the samples of the batch with which a loss is called once, before training."""


class PolicyOutput(NamedTuple):
    """The current network's outputs for a minibatch, with gradients.

    Attributes:
        log_probability: `[members, batch]`: the log-probability of the batch's actions.
        ratio: `[members, batch]`: their probability, divided by that before the update.
        entropy: `[members, batch]`: the entropy of the action distribution.
        value: `[members, batch]`: the critic's output.
        head: `[members, batch, head_size]`: the logits, then the means of continuous actions.
    """

    log_probability: Tensor
    ratio: Tensor
    entropy: Tensor
    value: Tensor
    head: Tensor


type LossFunction = Callable[[Batch, PolicyOutput, Any], Tensor]
"""Maps a minibatch, the network's outputs and the settings to `[members, batch]` losses."""


def compute_clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: Any) -> Tensor:
    """Return the clipped surrogate objective (Schulman et al., 2017, equation 7) of each sample.

        L_CLIP = min(r A, clip(r, 1 − ε, 1 + ε) A)

    Args:
        ratio: The probability ratios r.
        advantages: The advantages A, of the same shape.
        clip: The clip range ε, as a float or a scalar tensor.

    Raises:
        ValueError: If the shapes differ. Broadcasting would pair actions with the wrong advantages.
    """
    if ratio.shape != advantages.shape:
        raise ValueError(
            f"ratio {tuple(ratio.shape)} and advantages {tuple(advantages.shape)} differ in shape. "
            "Pass one advantage for each ratio."
        )
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def ppo_loss(batch: Batch, output: PolicyOutput, settings: Any) -> Tensor:
    """Return PPO's loss (Schulman et al., 2017, equation 9, negated) for each sample.

        L = −L_CLIP + value_coef (V − R)² − entropy_coef H

    Args:
        batch: The minibatch, with the advantages and the returns R.
        output: The network's ratios, values V and entropies H.
        settings: An object with `clip`, `value_coef` and `entropy_coef`.

    Returns:
        `[members, batch]` losses.
    """
    policy_loss = -compute_clipped_surrogate(output.ratio, batch.advantages, settings.clip)
    value_loss = (output.value - batch.returns).square()
    return policy_loss + settings.value_coef * value_loss - settings.entropy_coef * output.entropy


def compute_statistics(batch: Batch, output: PolicyOutput, clip: Tensor) -> list[Tensor]:
    """Return the `[members, batch]` values of each of `STATISTIC_NAMES`, whatever the loss is."""
    policy_loss = -compute_clipped_surrogate(output.ratio, batch.advantages, clip)
    value_loss = (output.value - batch.returns).square()
    approx_kl = output.ratio - 1 - (output.log_probability - batch.log_probability)
    is_clipped = (output.ratio - 1).abs() > clip
    return [policy_loss, value_loss, output.entropy, approx_kl, is_clipped.float()]


def find_loss_settings(
    loss: LossFunction, architecture: Architecture, settings: RefineSettings
) -> dict[str, Any]:
    """Call a loss once on zeros, to check its shape and to record which settings it reads.

    Args:
        loss: The loss.
        architecture: The network, which determines the shapes of the loss's arguments.
        settings: The algorithm's settings.

    Returns:
        The values of those settings by name, and always `clip`, which the statistics read.

    Raises:
        ConfigError: If the loss does not return one value per member and sample.
    """
    accessed_settings = {"clip": settings.clip}

    class SettingsRecorder:
        def __getattr__(self, name: str) -> Any:
            value = getattr(settings, name)
            accessed_settings[name] = value
            return create_zeros() + value if isinstance(value, float) else value

    packed_batch = create_zeros(*_DUMMY_BATCH_SHAPE, get_column_count(architecture))
    output = PolicyOutput(
        log_probability=create_zeros(*_DUMMY_BATCH_SHAPE),
        ratio=create_zeros(*_DUMMY_BATCH_SHAPE),
        entropy=create_zeros(*_DUMMY_BATCH_SHAPE),
        value=create_zeros(*_DUMMY_BATCH_SHAPE),
        head=create_zeros(*_DUMMY_BATCH_SHAPE, architecture.action.head_size),
    )
    losses = loss(Batch.from_packed(architecture, packed_batch), output, SettingsRecorder())
    loss_shape = getattr(losses, "shape", None)
    if loss_shape != _DUMMY_BATCH_SHAPE:
        member_count, sample_count = _DUMMY_BATCH_SHAPE
        raise ConfigError(
            f"algo={settings.name}: for {member_count} members and {sample_count} samples, its "
            f"loss has the shape {loss_shape}. It must be [members, batch]. Return each sample's "
            "loss without taking the mean, which would mix the members."
        )
    return dict(sorted(accessed_settings.items()))
