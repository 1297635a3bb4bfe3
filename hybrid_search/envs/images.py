"""Which parts of an observation are images, how their axes are ordered, and how they are scaled."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from hybrid_search.envs.pytree import TreePath
from hybrid_search.settings.network import ChannelAxis, InputScaling

_MAX_SQUARE_ASPECT_RATIO = 1.25
_MIN_IMAGE_SIDE = 5
# An upper bound at or above this value says nothing about the magnitude of the pixels.
_MAX_PIXEL_BOUND = 2**16
_MAX_BYTE = 255


class ImageSpec(NamedTuple):
    """One image in an observation.

    Attributes:
        path: The path of the image in the observation space.
        shape: The shape in which the env returns the image.
        axes: The permutation of the env's axes in which the image is stored: height, width, and
            then all channel axes.
        offset: The first column of the image in `PolicyInput.pixels`.
        stats_offset: The first column of the image in the observation statistics.
        scales: The factors that apply to the pixels in the absence of statistics. There is one for
            each channel or, if the channels share their statistics, one in all.
    """

    path: TreePath
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    offset: int
    stats_offset: int
    scales: tuple[float, ...]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape after the axes are permuted for storage."""
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def height_width_channels(self) -> tuple[int, int, int]:
        """The stored shape with all channel axes merged into one."""
        height, width, *channel_sizes = self.stored_shape
        return height, width, math.prod(channel_sizes)

    @property
    def columns(self) -> slice:
        """The columns of the image in `PolicyInput.pixels`."""
        return slice(self.offset, self.offset + math.prod(self.shape))

    @property
    def stats_columns(self) -> slice:
        """The columns of the image in the observation statistics."""
        return slice(self.stats_offset, self.stats_offset + len(self.scales))

    def get_row_stats_indices(self) -> np.ndarray:
        """Return the statistics' column for each of the `width * channels` values of a stored row.

        Broadcasting a row of statistics is several times faster than broadcasting a few channels.
        """
        _, width, channel_count = self.height_width_channels
        return self.stats_offset + np.arange(width * channel_count) % len(self.scales)


def get_image_axes(
    leaf_space: spaces.Space, channel_axis: ChannelAxis | None = "auto"
) -> tuple[int, ...] | None:
    """Detect whether a leaf space is an image, and which of its axes are spatial.

    An image is a 2D integer grid, a 3D grid with channels, or a 4D stack of 3D grids. Its height
    and width are at least 5.

    Args:
        leaf_space: A space that is neither a `Dict` nor a `Tuple`.
        channel_axis: The value of `network.channel_axis`.

    Returns:
        The axes in the order height, width, channels, or None if the space is not an image.
    """
    if not isinstance(leaf_space, spaces.Box | spaces.MultiBinary):
        return None
    shape = leaf_space.shape
    rank = len(shape)
    is_integer_grid = rank == 2 and not np.issubdtype(leaf_space.dtype, np.floating)
    if not (rank in (3, 4) or is_integer_grid):
        return None
    if rank > 2 and _is_channels_last(shape, channel_axis):
        spatial_axes = (rank - 3, rank - 2)
    else:
        spatial_axes = (rank - 2, rank - 1)
    if min(shape[axis] for axis in spatial_axes) < _MIN_IMAGE_SIDE:
        return None
    channel_axes = [axis for axis in range(rank) if axis not in spatial_axes]
    return (*spatial_axes, *channel_axes)


def _is_channels_last(shape: tuple[int, ...], channel_axis: ChannelAxis | None) -> bool:
    if channel_axis in ("first", "last"):
        return channel_axis == "last"
    first, middle, last = shape[-3:]
    if channel_axis == "auto" and min(first, middle, last) >= _MIN_IMAGE_SIDE:
        leading_ratio = _compute_aspect_ratio(first, middle)
        trailing_ratio = _compute_aspect_ratio(middle, last)
        if min(leading_ratio, trailing_ratio) <= _MAX_SQUARE_ASPECT_RATIO:
            return leading_ratio <= trailing_ratio
    return first == middle or (middle != last and last <= first)


def _compute_aspect_ratio(height: int, width: int) -> float:
    return max(height, width) / min(height, width)


def get_stored_bounds(image_space: spaces.Space, axes: tuple[int, ...]) -> np.ndarray:
    """Return the lower and upper bounds of an image, of shape `[2, height, width, channels]`."""
    # A `MultiBinary` has no `low` or `high`.
    bounds = (getattr(image_space, "low", 0), getattr(image_space, "high", 1))
    shape = image_space.shape or ()
    stored_bounds = np.stack([np.broadcast_to(bound, shape).transpose(axes) for bound in bounds])
    return stored_bounds.reshape(*stored_bounds.shape[:3], -1)


def compute_default_scales(
    image_space: spaces.Space, axes: tuple[int, ...], input_scaling: InputScaling | None
) -> tuple[float, ...]:
    """Compute `ImageSpec.scales` from the bounds of an image, for `network.input_scaling`."""
    low, high = get_stored_bounds(image_space, axes)
    if input_scaling == "raw":
        # These are the conditions of Stable-Baselines3's `is_image_space`.
        has_byte_range = (low == 0).all() and (high == _MAX_BYTE).all()
        is_byte_image = len(axes) > 2 and image_space.dtype == np.uint8 and has_byte_range
        return (1 / _MAX_BYTE if is_byte_image else 1.0,)
    upper_bounds = high.max((0, 1)) if input_scaling == "per_channel" else [high.max()]
    return tuple(
        1 / bound if 0 < bound < _MAX_PIXEL_BOUND else 1.0 for bound in map(float, upper_bounds)
    )


def compute_moments(image: ImageSpec, pixels: np.ndarray) -> np.ndarray:
    """Compute the mean and the mean square of one image, for each column of its statistics.

    Args:
        image: The image.
        pixels: One row of `PolicyInput.pixels`, of shape `[pixel_count]`.

    Returns:
        An array of shape `[2, len(image.scales)]`.
    """
    values = pixels[image.columns].astype(float)
    stats_count = len(image.scales)
    if stats_count == 1:
        return np.array([[values.mean()], [np.square(values).mean()]])
    # Reducing whole rows first is several times faster than reducing over a few channels.
    rows = values.reshape(image.stored_shape[0], -1)
    row_sums = np.stack([rows.sum(0), np.square(rows).sum(0)])
    return row_sums.reshape(2, -1, stats_count).sum(1) * (stats_count / values.size)
