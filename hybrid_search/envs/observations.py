"""Conversion of observations into rows of arrays: float32 features, and images in their dtype."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from hybrid_search.envs.arrays import permute_axes
from hybrid_search.envs.images import (
    ImageSpec,
    compute_default_scales,
    compute_moments,
    get_image_axes,
)
from hybrid_search.envs.pytree import TreePath, format_path, get_leaf, iter_leaves
from hybrid_search.envs.spaces import Flattener, create_observation_flattener
from hybrid_search.errors import ConfigError
from hybrid_search.settings.network import ChannelAxis, InputScaling, NetworkSettings


@dataclass(frozen=True)
class ObservationLayout:
    """How an observation is split into features and images, and how those are scaled.

    Attributes:
        feature_dim: The number of flattened components that are not part of an image.
        images: The images, in the order of the leaves of the observation space.
        pixel_dtype: The dtype in which pixels are stored: `uint8` if every image fits it, and
            `float32` otherwise.
        is_raw: Whether the network receives its inputs without any running statistics applied.
        has_soft_clip: Whether standardized features are compressed beyond the clip limit, as
            opposed to clamped.
    """

    feature_dim: int
    images: tuple[ImageSpec, ...] = ()
    pixel_dtype: str = "uint8"
    is_raw: bool = False
    has_soft_clip: bool = False

    @classmethod
    def from_settings(cls, space: spaces.Space, network: NetworkSettings) -> Self:
        """Compute the layout in which the network of these settings receives `space`."""
        layout = cls.from_space(
            space,
            keep_images=network.keeps_images,
            channel_axis=network.channel_axis,
            input_scaling=network.input_scaling,
        )
        return replace(layout, has_soft_clip=network.clipping == "soft")

    @classmethod
    def from_space(
        cls,
        space: spaces.Space,
        *,
        keep_images: bool,
        channel_axis: ChannelAxis | None = None,
        input_scaling: InputScaling | None = None,
    ) -> Self:
        """Compute the layout of an observation space.

        Args:
            space: The env's observation space.
            keep_images: If False, the pixels of images are features like any other component.
            channel_axis: The value of `network.channel_axis`.
            input_scaling: The value of `network.input_scaling`.
        """
        image_leaves = [
            (path, leaf_space, axes)
            for path, leaf_space in iter_leaves(space)
            if keep_images and (axes := get_image_axes(leaf_space, channel_axis))
        ]
        pixel_count = sum(spaces.flatdim(leaf_space) for _, leaf_space, _ in image_leaves)
        feature_dim = spaces.flatdim(space) - pixel_count
        images: list[ImageSpec] = []
        pixel_dtype = "uint8"
        for path, leaf_space, axes in image_leaves:
            image = ImageSpec(
                path=path,
                shape=leaf_space.shape or (),
                axes=axes,
                offset=images[-1].columns.stop if images else 0,
                stats_offset=images[-1].stats_columns.stop if images else feature_dim,
                scales=compute_default_scales(leaf_space, axes, input_scaling),
            )
            images.append(image)
            is_binary = isinstance(leaf_space, spaces.MultiBinary)
            if not (is_binary or leaf_space.dtype in (np.uint8, bool)):
                pixel_dtype = "float32"
        return cls(feature_dim, tuple(images), pixel_dtype, is_raw=input_scaling == "raw")

    @cached_property
    def pixel_count(self) -> int:
        """The total number of values in all images."""
        return self.images[-1].columns.stop if self.images else 0

    @property
    def stats_dim(self) -> int:
        """The number of normalization statistics: those of the features, then of each image."""
        return self.images[-1].stats_columns.stop if self.images else self.feature_dim

    def get_default_scaling(self) -> np.ndarray:
        """Return the scaling that applies before any observation statistics are measured.

        Returns:
            A float32 array of shape `[2, stats_dim]`: the means, and the inverse standard
            deviations.
        """
        means = [0.0] * self.stats_dim
        image_scales = [scale for image in self.images for scale in image.scales]
        inverse_stds = [1.0] * self.feature_dim + image_scales
        return np.array([means, inverse_stds], np.float32)

    def get_feature_mask(self, space: spaces.Space) -> np.ndarray:
        """Return which components of the fully flattened observation are features.

        Args:
            space: The observation space that this layout was computed from.

        Returns:
            A boolean array of shape `[flatdim(space)]`.
        """
        image_paths = {image.path for image in self.images}
        sizes = {path: spaces.flatdim(leaf_space) for path, leaf_space in iter_leaves(space)}
        is_feature = [path not in image_paths for path in sizes]
        return np.repeat(is_feature, list(sizes.values()))


class PolicyInput(NamedTuple):
    """Everything that a policy acts on. The fields share their leading axes.

    A field that a run does not use has a last axis of length 0.

    Attributes:
        features: Float32 features of shape `[..., feature_dim]`.
        pixels: The flattened images, of shape `[..., pixel_count]`.
        masks: Boolean action masks of shape `[..., mask_size]`.
        hidden_state: The GRU's float32 hidden state, of shape `[..., hidden_size]`.
    """

    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray
    hidden_state: np.ndarray

    @classmethod
    def create_empty(
        cls, row_count: int, layout: ObservationLayout, mask_size: int, hidden_size: int = 0
    ) -> Self:
        """Allocate `row_count` rows of zeros, with masks that allow every action."""
        return cls(
            features=np.zeros((row_count, layout.feature_dim), np.float32),
            pixels=np.zeros((row_count, layout.pixel_count), layout.pixel_dtype),
            masks=np.ones((row_count, mask_size), bool),
            hidden_state=np.zeros((row_count, hidden_size), np.float32),
        )

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a new `PolicyInput` with `function` applied to each field."""
        return type(self)(*map(function, self))

    def create_time_buffer(self, step_count: int) -> Self:
        """Allocate zeros of shape `[rows, step_count, width]` for fields of `[rows, width]`."""

        def allocate_buffer(array: np.ndarray) -> np.ndarray:
            row_count, width = array.shape
            return np.zeros((row_count, step_count, width), array.dtype)

        return self.map_arrays(allocate_buffer)


def compute_image_moments(layout: ObservationLayout, pixels: np.ndarray) -> np.ndarray:
    """Compute the first two moments of each image in one observation.

    Args:
        layout: The observation layout.
        pixels: One row of `PolicyInput.pixels`, of shape `[pixel_count]`.

    Returns:
        An array of shape `[2, stats_dim - feature_dim]`: the means of the pixels, and the means of
        their squares.
    """
    return np.hstack([compute_moments(image, pixels) for image in layout.images])


def _get_image_views(layout: ObservationLayout, inputs: PolicyInput) -> list[np.ndarray]:
    """Return a writable `[rows, *image.shape]` view of each image, in the env's axis order."""
    views = []
    for image in layout.images:
        stored = inputs.pixels[:, image.columns].reshape(-1, *image.stored_shape)
        inverse_axes = np.argsort(image.axes) + 1
        views.append(permute_axes(stored, [0, *inverse_axes.tolist()]))
    return views


def _get_feature_offset(
    space: spaces.Space, layout: ObservationLayout, observation_offset: np.ndarray | None
) -> np.ndarray | None:
    if observation_offset is None:
        return None
    return observation_offset[layout.get_feature_mask(space)]


def create_observation_writer(
    space: spaces.Space,
    layout: ObservationLayout,
    observation_offset: np.ndarray | None,
    inputs: PolicyInput,
) -> Callable[[int, Any], None]:
    """Create a function that writes one observation into one row of `inputs`.

    Args:
        space: The observation space.
        layout: The layout of `space`.
        observation_offset: A flat observation that is subtracted from the features before they are
            rounded to float32, or None.
        inputs: The destination, with fields of shape `[rows, width]`.

    Returns:
        `write(row, observation)`. It raises `ConfigError` if an image does not match its space.
    """
    flatten = create_observation_flattener(space, [image.path for image in layout.images])
    features = inputs.features
    feature_offset = _get_feature_offset(space, layout, observation_offset)
    image_views = _get_image_views(layout, inputs)

    def write_features(row: int, observation: Any) -> None:
        if feature_offset is None:
            features[row] = flatten(observation)
        else:
            features[row] = flatten(observation) - feature_offset

    def write_features_and_images(row: int, observation: Any) -> None:
        if layout.feature_dim:
            write_features(row, observation)
        for image, view in zip(layout.images, image_views, strict=True):
            pixels = np.asarray(get_leaf(observation, image.path))
            if pixels.shape != image.shape:
                raise _create_image_error(space, image, pixels)
            view[row] = pixels
            may_be_lossy = view.dtype == np.uint8 and not np.can_cast(pixels.dtype, view.dtype)
            if may_be_lossy and not (view[row] == pixels).all():
                raise _create_image_error(space, image, pixels)

    return write_features_and_images if layout.images else write_features


def _create_image_error(space: spaces.Space, image: ImageSpec, pixels: np.ndarray) -> ConfigError:
    image_space = dict(iter_leaves(space))[image.path]
    return ConfigError(
        f"{format_path('observation', image.path)} has shape {pixels.shape} and dtype "
        f"{pixels.dtype}, which does not match its declared space {image_space}. "
        "Correct the observation or the space."
    )


class _FeatureLeaf(NamedTuple):
    """A leaf of the observation space that is not an image."""

    path: TreePath
    columns: slice
    flatten: Flattener | None
    """Flattens one value. It is None if reshaping flattens the whole batch."""


def _get_feature_leaves(space: spaces.Space, layout: ObservationLayout) -> list[_FeatureLeaf]:
    image_paths = {image.path for image in layout.images}
    feature_leaves = []
    start = 0
    for path, leaf_space in iter_leaves(space):
        if path in image_paths:
            continue
        stop = start + spaces.flatdim(leaf_space)
        is_array = isinstance(leaf_space, spaces.Box | spaces.MultiBinary)
        flatten = None if is_array else create_observation_flattener(leaf_space)
        feature_leaves.append(_FeatureLeaf(path, slice(start, stop), flatten))
        start = stop
    return feature_leaves


def create_batch_observation_writer(
    space: spaces.Space,
    layout: ObservationLayout,
    observation_offset: np.ndarray | None,
    inputs: PolicyInput,
) -> Callable[[Any, Any], None]:
    """Create a function that writes a vector env's observations into rows of `inputs`.

    Args:
        space: The observation space of a single env.
        layout: The layout of `space`.
        observation_offset: A flat observation that is subtracted from the features before they are
            rounded to float32, or None.
        inputs: The destination, with NumPy arrays or tensors of shape `[rows, width]`.

    Returns:
        `write(rows, observations)`, where `rows` is a slice or a sequence of indices, and the
        leaves of `observations` have one entry for each of those rows.
    """
    image_views = _get_image_views(layout, inputs)
    feature_leaves = _get_feature_leaves(space, layout)
    feature_offset = _get_feature_offset(space, layout, observation_offset)

    def write_observations(rows: Any, observations: Any) -> None:
        for path, columns, flatten in feature_leaves:
            values = get_leaf(observations, path)
            if flatten:
                flat = np.array([flatten(value) for value in values])
            else:
                flat = values.reshape(len(values), -1)
            if feature_offset is not None:
                flat = flat - feature_offset[columns]
            inputs.features[rows, columns] = flat
        for index, image in enumerate(layout.images):
            image_views[index][rows] = get_leaf(observations, image.path)

    return write_observations
