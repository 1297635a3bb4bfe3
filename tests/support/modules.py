"""Networks as users write them. Stored fixtures refer to the names of the classes and weights."""

from contextlib import nullcontext
from typing import ClassVar

import gymnasium as gym
import torch
from torch import nn

_ARGUMENTS_BY_LAYER = {"Identity": (), "Dropout": (0.5,), "BatchNorm1d": (8,), "LayerNorm": (8,)}


class Plain(nn.Module):
    """Two linear layers and the `torch.nn` layer named `layer`. `frozen` freezes the last two."""

    def __init__(self, observation_space, width=8, layer="Identity", *, frozen=False):
        super().__init__()
        self.first = nn.Linear(gym.spaces.flatdim(observation_space), width)
        layer_class = getattr(nn, layer)
        self.extra = nn.Sequential(
            nn.Linear(width, width), layer_class(*_ARGUMENTS_BY_LAYER[layer])
        )
        self.extra.requires_grad_(not frozen)

    def forward(self, observation):
        return self.extra(self.first(observation.flatten(1)).tanh())


class ForEverything(nn.Module):
    """A module for `rich_envs.CompositeSpaces` that uses every feature that needs special handling.

    It has a lazy layer, a frozen layer, a buffer and an unused weight, and it modifies its input.
    """

    def __init__(self, observation_space):
        super().__init__()
        self.eye = nn.Conv2d(observation_space["camera"].shape[0], 3, 3)
        self.frozen = nn.Linear(25, 4).requires_grad_(requires_grad=False)
        self.register_buffer("offset", torch.randn(4))
        self.unused = nn.Parameter(torch.ones(2))
        self.out = nn.LazyLinear(8)

    def forward(self, observation):
        state_matrix, one_hot_state = observation.pop("state")
        camera_features = self.eye(observation["camera"].mul_(0.5)).mean((2, 3))
        map_features = self.frozen(observation["map"].flatten(1)) + self.offset
        features = torch.cat([camera_features, map_features, state_matrix[:, 0], one_hot_state], 1)
        return self.out(features).tanh()


class Recorder(nn.Module):
    """Appends each argument of `forward` to `observations`. It has one leaf, and no weights."""

    observations: ClassVar[list] = []

    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation):
        self.observations.append(observation.clone())
        return observation.flatten(1)[:, :2]


class Convolutional(nn.Module):
    """A convolution with fixed input channels. With `channels_last`, it permutes its input."""

    def __init__(self, observation_space, channel_count, *, channels_last=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(channel_count, 4, 3), nn.BatchNorm2d(4), nn.Flatten())
        self.channels_last = channels_last

    def forward(self, observation):
        return self.layers(observation.permute(0, 3, 1, 2) if self.channels_last else observation)


class TokenTransformer(nn.Module):
    """An embedding of the token ids 1 to 9, and a transformer layer with its default dropout."""

    def __init__(self, observation_space):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, observation):
        return self.encoder(self.embedding(observation.flatten(1).long() - 1))[:, -1]


class InputBatchNorm(nn.Module):
    """Batch norm on the raw features, then dropout. `freeze` names a way to fix its statistics."""

    def __init__(self, observation_space, freeze=None, *, track_running_stats=True):
        super().__init__()
        (feature_count,) = observation_space.shape
        self.norm = nn.BatchNorm1d(feature_count, track_running_stats=track_running_stats)
        self.norm.requires_grad_(freeze != "requires_grad")
        self.layers = nn.Sequential(nn.Linear(feature_count, 16), nn.Tanh(), nn.Dropout(0.5))
        self.freeze = freeze

    def train(self, mode=True):
        super().train(mode)
        if self.freeze == "eval":
            self.norm.eval()
        return self

    def forward(self, observation):
        with torch.no_grad() if self.freeze == "no_grad" else nullcontext():
            normalized = self.norm(observation)
        return self.layers(normalized)


class Noisy(Plain):
    """Invalid: its output is random."""

    def forward(self, observation):
        return nn.functional.dropout(super().forward(observation))


class Mixing(Plain):
    """Invalid: the output of a row depends on the other rows of the batch."""

    def forward(self, observation):
        return super().forward(observation - observation.mean(0))


class Pair(Plain):
    """Invalid: it returns a tuple."""

    def forward(self, observation):
        return super().forward(observation), observation
