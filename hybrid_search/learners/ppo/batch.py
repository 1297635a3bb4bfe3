"""The samples that PPO's loss reads, by field name or packed into one tensor."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hybrid_search.networks.layout import Architecture

_SCALAR_FIELDS = (
    "log_probability",
    "advantages",
    "returns",
    "values",
    "episode_continues",
    "image_index",
)


class Batch(NamedTuple):
    """Samples of every member. All fields are float32, and none has a gradient.

    Attributes:
        features: `[members, samples, feature_dim]`: the normalized observation, without images.
        actions: `[members, samples, action_size]`.
        masks: `[members, samples, mask_size]`: 1 for a legal action and 0 for a masked one.
        hidden_state: `[members, samples, gru_hidden_size]`: the GRU's state before the step.
        log_probability: `[members, samples]`: the action's log-probability before the update.
        advantages: `[members, samples]`, standardized within each member.
        returns: `[members, samples]`: the critic's targets.
        values: `[members, samples]`: the critic's outputs before the update.
        episode_continues: `[members, samples]`: 0 if the previous step of this rollout ended an
            episode, and otherwise 1.
        image_index: `[members, samples]`: the step's row in `ImageBuffer.pixels`.
    """

    features: Tensor
    actions: Tensor
    masks: Tensor
    hidden_state: Tensor
    log_probability: Tensor
    advantages: Tensor
    returns: Tensor
    values: Tensor
    episode_continues: Tensor
    image_index: Tensor

    @classmethod
    def from_packed(cls, architecture: Architecture, packed_batch: Tensor) -> Self:
        """Return views of the columns of a `[members, samples, columns]` tensor from `pack`."""
        widths = get_field_widths(architecture)
        fields = dict(zip(widths, packed_batch.split(list(widths.values()), -1), strict=True))
        for name in _SCALAR_FIELDS:
            fields[name] = fields[name].squeeze(-1)
        return cls(**fields)

    def pack(self) -> Tensor:
        """Return one `[members, samples, columns]` tensor, so that one gather shuffles it all."""
        scalars = torch.stack([getattr(self, name) for name in _SCALAR_FIELDS], -1)
        return torch.cat([self.features, self.actions, self.masks, self.hidden_state, scalars], -1)


class ImageBuffer(NamedTuple):
    """A rollout's images, which are too large to be copied into a packed batch.

    Attributes:
        pixels: `[images, pixel_count]`, raw.
        scaling: `[2, stats_dim]`: the observations' mean and inverse standard deviation.
    """

    pixels: Tensor
    scaling: Tensor


def get_field_widths(architecture: Architecture) -> dict[str, int]:
    """Return the number of columns of each field of a packed batch, in column order."""
    vector_widths = {
        "features": architecture.observation.feature_dim,
        "actions": architecture.action.size,
        "masks": architecture.action.mask_size,
        "hidden_state": architecture.gru_hidden_size,
    }
    return vector_widths | dict.fromkeys(_SCALAR_FIELDS, 1)


def get_column_count(architecture: Architecture) -> int:
    """Return the number of columns of a packed batch."""
    return sum(get_field_widths(architecture).values())


def group_by_member(array: np.ndarray, member_count: int, device: torch.device) -> Tensor:
    """Convert a `[members * envs, time, ...]` array to a `[members, envs * time, ...]` tensor."""
    sample_count = len(array) // member_count * array.shape[1]
    return torch.from_numpy(array.reshape(member_count, sample_count, *array.shape[2:])).to(device)
