"""The observations that a user's module receives, and the space that describes them."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from hybrid_search.envs.images import ImageSpec, get_stored_bounds
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.envs.pytree import get_leaf, iter_leaves, tree_unflatten
from hybrid_search.networks.module_spec import ModuleInputFormat

PROBE_BATCH_SIZE = 3


class ModuleInputAdapter:
    """Converts features and stored images to the argument of a module's `forward`.

    Args:
        observation_space: The env's observation space.
        input_format: The form in which the module receives observations.

    Attributes:
        layout: The observation layout, which never flattens images.
    """

    def __init__(self, observation_space: gym.Space, input_format: ModuleInputFormat) -> None:
        self._space = observation_space
        self._leaf_spaces = dict(iter_leaves(observation_space))
        self._format = input_format
        self.layout = ObservationLayout.from_space(
            observation_space,
            keep_images=True,
            channel_axis=input_format.channel_axis,
            input_scaling="raw" if input_format.is_raw else None,
        )

    def keeps_env_axes(self, image: ImageSpec) -> bool:
        """Return whether the module receives `image` in the env's shape, not channels-first."""
        return self._format.has_sb3_axes and not _is_rescaled(image)

    def create_space(self) -> gym.Space:
        """Return the observation space that the module's constructor receives."""
        leaf_spaces = dict(self._leaf_spaces)
        for image in self.layout.images:
            if self.keeps_env_axes(image):
                continue
            image_space = leaf_spaces[image.path]
            bounds = get_stored_bounds(image_space, image.axes).astype(image_space.dtype)
            low, high = bounds.transpose(0, 3, 1, 2)
            if not self._format.is_raw:
                low = np.full_like(low, low.min())
                high = np.full_like(high, high.max())
            leaf_spaces[image.path] = gym.spaces.Box(low, high, dtype=low.dtype.type)
        return _convert_to_space(tree_unflatten(self._space, leaf_spaces))

    def create_image_buffer(self, image: ImageSpec) -> np.ndarray:
        """Allocate one image, indexed in stored order, that `unflatten` makes contiguous."""
        if self.keeps_env_axes(image):
            return np.zeros(image.shape, np.float32).transpose(image.axes)[None]
        height, width, channel_count = image.height_width_channels
        return np.zeros((1, channel_count, height, width), np.float32).transpose(0, 2, 3, 1)

    def unflatten(self, features: Tensor, images: Sequence[Tensor]) -> Any:
        """Arrange a batch of features and images as the argument of `forward`.

        Args:
            features: `[batch, feature_dim]`.
            images: `[batch, height, width, channels]` for each image.

        Returns:
            Views of `features` and `images`, nested like the observation space. A `Box` or a
            `MultiBinary` has its shape in `create_space`, and any other leaf is flat.
        """
        leaves = {
            image.path: self._arrange_image(image, pixels)
            for image, pixels in zip(self.layout.images, images, strict=True)
        }
        offset = 0
        for path, leaf_space in self._leaf_spaces.items():
            if path in leaves:
                continue
            size = gym.spaces.flatdim(leaf_space)
            shape: tuple[int, ...] = (size,)
            if isinstance(leaf_space, gym.spaces.Box | gym.spaces.MultiBinary) and leaf_space.shape:
                shape = leaf_space.shape
            leaves[path] = features[:, offset : offset + size].unflatten(1, shape)
            offset += size
        return tree_unflatten(self._space, leaves)

    def create_probe(self, row_count: int = PROBE_BATCH_SIZE) -> Any:
        """Return the first `row_count` rows of a fixed random batch, as `forward` takes it."""
        # Unlike a `Generator`, a `RandomState` gives the same numbers in every version of NumPy.
        rng = np.random.RandomState(0)

        def draw_batch(*shape: int) -> Tensor:
            batch = rng.rand(PROBE_BATCH_SIZE, *shape).astype(np.float32)
            return torch.from_numpy(batch[:row_count])

        features = draw_batch(self.layout.feature_dim)
        images = [draw_batch(*image.height_width_channels) for image in self.layout.images]
        probe = self.unflatten(features, images)
        return self._make_probe_valid(probe) if self._format.is_raw else probe

    def _arrange_image(self, image: ImageSpec, pixels: Tensor) -> Tensor:
        if not self.keeps_env_axes(image):
            return pixels.permute(0, 3, 1, 2)
        inverse_axes = np.argsort(image.axes) + 1
        return pixels.reshape(-1, *image.stored_shape).permute(0, *inverse_axes.tolist())

    def _make_probe_valid(self, probe: Any) -> Any:
        """Make each leaf contiguous, and each integer leaf a value that can index an embedding."""
        rescaled_paths = {image.path for image in self.layout.images if _is_rescaled(image)}
        leaves = {}
        for path, space in iter_leaves(self.create_space()):
            values = get_leaf(probe, path).contiguous()
            is_rescaled = path in rescaled_paths
            box = space if isinstance(space, gym.spaces.Box) else None
            if box is not None and box.low.dtype.kind != "f" and not is_rescaled:
                integers = values.numpy().round().clip(box.low, box.high)
                values = torch.from_numpy(integers.astype(np.float32, order="C"))
            leaves[path] = values
        return tree_unflatten(self._space, leaves)


def _is_rescaled(image: ImageSpec) -> bool:
    """Return whether an image of a raw layout is a byte image, which is divided by 255."""
    return image.scales != (1,)


def _convert_to_space(tree: Any) -> gym.Space:
    """Convert nested dicts and tuples of spaces to `Dict` and `Tuple` spaces."""
    if isinstance(tree, dict):
        return gym.spaces.Dict([(key, _convert_to_space(child)) for key, child in tree.items()])
    if isinstance(tree, tuple):
        return gym.spaces.Tuple(map(_convert_to_space, tree))
    return tree
