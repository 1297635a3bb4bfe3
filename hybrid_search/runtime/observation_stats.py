"""The running statistics of a run's observations: one column per feature and per image channel."""

import gymnasium as gym
import numpy as np

from hybrid_search.envs.images import get_stored_bounds
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.envs.pytree import iter_leaves
from hybrid_search.runtime.normalization import RunningMeanStd

MAX_SPARSE_AMPLITUDE = 10.0
"""The standardized value of the set pixels of a channel that is almost always at its bound."""


class ObservationStats(RunningMeanStd):
    """Running statistics that start from the layout's default scaling, and suit sparse channels.

    Args:
        layout: The observation layout.
        space: The observation space that `layout` was computed from.
    """

    def __init__(self, layout: ObservationLayout, space: gym.Space) -> None:
        super().__init__(layout.stats_dim)
        self._default_scaling = layout.get_default_scaling()
        self.scaling[:] = self._default_scaling
        self._binary_columns: list[slice] = []
        self._channel_bounds: list[tuple[slice, np.ndarray, np.ndarray]] = []
        leaf_spaces = dict(iter_leaves(space))
        for image in layout.images:
            if len(image.scales) == 1:
                continue
            low, high = get_stored_bounds(leaf_spaces[image.path], image.axes)
            if low.dtype.kind != "f" and low.min() == 0 and high.max() == 1:
                self._binary_columns.append(image.stats_columns)
            else:
                bounds = (image.stats_columns, low.min((0, 1)), high.max((0, 1)))
                self._channel_bounds.append(bounds)

    def update(self, count: int, sums: np.ndarray | float, square_sums: np.ndarray | float) -> None:
        """Add `count` observations. The channels of a binary image have one unit, so are pooled."""
        super().update(count, sums, square_sums)
        for columns in self._binary_columns:
            self.moments[:, columns] = self.moments[:, columns].mean(1, keepdims=True)

    def commit(self) -> None:
        """Recompute `scaling`, and limit the scale of each image channel."""
        super().commit()
        if self.count and not self.is_frozen:
            for columns, low, high in self._channel_bounds:
                self._limit_channel_scales(columns, low, high)

    def _limit_channel_scales(self, columns: slice, low: np.ndarray, high: np.ndarray) -> None:
        """Keep the rare values of a sparse channel moderate, since pixels are never clipped.

        By the Bhatia-Davis inequality, some value deviates from the mean by at least the variance
        divided by the mean's distance from a bound. For a channel with two values, that is exact.
        A channel that has never left a bound keeps its default scale.
        """
        mean, mean_square = self.moments[:, columns] / self.count
        variance = mean_square - mean**2
        bound_distance = np.minimum(mean - low, high - mean)
        is_inside_bounds = (bound_distance > 0) & (variance > 0)
        inv_std = self.scaling[1, columns]
        max_inv_std = MAX_SPARSE_AMPLITUDE * bound_distance[is_inside_bounds]
        max_inv_std /= variance[is_inside_bounds]
        inv_std[is_inside_bounds] = np.minimum(inv_std[is_inside_bounds], max_inv_std)
        is_at_bound = bound_distance == 0
        inv_std[is_at_bound] = self._default_scaling[1, columns][is_at_bound]
