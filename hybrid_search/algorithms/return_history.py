"""A learner's training returns, and whether they are still rising."""

import math

import numpy as np

_WINDOW_COUNT = 4
_MIN_WINDOW_SIZE = 2


class ReturnHistory:
    """Compares the last quarter of a learner's returns with the quarter before it.

    The windows grow with the run, so the comparison detects ever slower progress.

    Attributes:
        returns: The returns so far, from the oldest to the newest.
    """

    def __init__(self) -> None:
        self.returns = np.zeros(0)

    def add_return(self, value: float) -> None:
        """Append a return."""
        self.returns = np.append(self.returns, value)

    @property
    def has_two_windows(self) -> bool:
        """Whether there are enough returns for `estimate_min_gain`."""
        return len(self.returns) >= 2 * _MIN_WINDOW_SIZE

    @property
    def return_range(self) -> float:
        """The difference between the highest and the lowest return. There must be a return."""
        return float(np.ptp(self.returns))

    @property
    def recent_mean(self) -> float:
        """The mean of the last window, or -∞ if there is no return."""
        return float(self._get_window(0).mean()) if len(self.returns) else -math.inf

    def estimate_min_gain(self) -> float:
        """Return the difference between the last two windows' means, less its standard error."""
        recent = self._get_window(0)
        earlier = self._get_window(1)
        standard_error = math.sqrt((recent.var(ddof=1) + earlier.var(ddof=1)) / len(recent))
        return float(recent.mean() - earlier.mean()) - standard_error

    def is_far_ahead_of(self, other_return: float) -> bool:
        """Return whether `other_return` is less than halfway from the lowest to the recent mean."""
        if not len(self.returns):
            return False
        return other_return < (float(self.returns.min()) + self.recent_mean) / 2

    def _get_window(self, index: int) -> np.ndarray:
        """Return the newest window for `index=0`, and the one before it for `index=1`."""
        size = max(len(self.returns) // _WINDOW_COUNT, _MIN_WINDOW_SIZE)
        return self.returns[::-1][index * size : (index + 1) * size]
