"""Running mean and standard deviation, for normalizing observations and rewards."""

import numpy as np

from hybrid_search._utils.state import StateDict, load_array

_VARIANCE_EPSILON = 1e-8
_MIN_RELATIVE_VARIANCE = 1e-12
_MIN_ABSOLUTE_VARIANCE = 1e-26
"""A variance below either minimum is the rounding error of float64 sums of a constant feature."""


class RunningMeanStd:
    """Per-feature running statistics whose published values change only on `commit`.

    Committing only between iterations has three effects: acting and learning see the same inputs,
    no population member's data affects another's update, and a policy is evaluated and saved with
    the statistics that it was trained on.

    Args:
        size: The number of features.

    Attributes:
        count: The number of values per feature so far.
        moments: The sums of the values and of their squares, of shape `[2, size]`.
        scaling: The committed mean and inverse standard deviation, of shape `[2, size]`. It is
            updated in place, because policies hold a reference to it.
        is_frozen: Whether `commit` leaves `scaling` unchanged.
    """

    def __init__(self, size: int) -> None:
        self.count = 0.0
        self.moments = np.zeros((2, size))
        self.scaling = np.stack([np.zeros(size, np.float32), np.ones(size, np.float32)])
        self.is_frozen = False

    @property
    def has_variance(self) -> bool:
        """Whether the committed statistics scale any feature."""
        _, inv_std = self.scaling
        return bool((inv_std != 1).any())

    def update(self, count: int, sums: np.ndarray | float, square_sums: np.ndarray | float) -> None:
        """Add `count` values per feature, given as their sums and the sums of their squares."""
        self.count += count
        self.moments[0] += sums
        self.moments[1] += square_sums

    def commit(self) -> None:
        """Recompute `scaling` from all values so far."""
        if not self.count or self.is_frozen:
            return
        mean, mean_square = self.moments / self.count
        variance = np.maximum(mean_square - mean**2, 0)
        min_variance = np.maximum(_MIN_RELATIVE_VARIANCE * mean_square, _MIN_ABSOLUTE_VARIANCE)
        # The epsilon shrinks with a feature's variance, so that the feature's unit does not matter.
        padded_variance = variance + np.minimum(variance, _VARIANCE_EPSILON)
        # A feature that has been constant so far is centred but not scaled.
        padded_variance = np.where(variance > min_variance, padded_variance, 1)
        self.scaling[0] = mean
        self.scaling[1] = padded_variance**-0.5

    def compute_standardized_rms(self) -> np.ndarray:
        """Return each feature's root mean square so far, as `scaling` standardizes it."""
        mean, mean_square = self.moments / self.count
        variance = np.maximum(mean_square - mean**2, 0)
        committed_mean, inv_std = self.scaling
        return np.sqrt(variance + (mean - committed_mean) ** 2) * inv_std

    def state_dict(self) -> StateDict:
        """Return the sums and the committed statistics."""
        return {"count": self.count, "moments": self.moments, "scaling": self.scaling}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the sums and the committed statistics."""
        load_array(state, "moments", self.moments)
        load_array(state, "scaling", self.scaling)
        self.count = state["count"]
