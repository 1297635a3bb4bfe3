"""The scale by which an off-policy learner divides rewards, as in SimbaV2 (Lee et al., 2025)."""

import itertools
import math

import numpy as np

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.rollouts.types import Segment

MAX_NORMALIZED_RETURN = 4.5
"""The bound on the magnitude of every discounted return so far, after normalization."""


class ReturnScale:
    """Tracks the spread and the largest magnitude of the discounted return.

    Each stream of segments has a running return `G = γ G + r`. A termination resets it, and a time
    limit does not, because values are bootstrapped there and so exceed any one episode's return.

    Args:
        stream_count: The number of sources of consecutive segments, such as envs.
    """

    def __init__(self, stream_count: int) -> None:
        self._running_returns = np.zeros(stream_count)
        self._count = 0
        self._sum = 0.0
        self._square_sum = 0.0
        self._max_magnitude = 0.0

    def add_segment(self, segment: Segment, stream_index: int, gamma: float) -> None:
        """Continue a stream's running return through the rewards of its next segment."""
        _, *returns = itertools.accumulate(
            segment.rewards.tolist(),
            lambda running_return, reward: gamma * running_return + reward,
            initial=float(self._running_returns[stream_index]),
        )
        self._running_returns[stream_index] = 0 if segment.is_terminated else returns[-1]
        self._count += len(returns)
        self._sum += sum(returns)
        self._square_sum += math.sumprod(returns, returns)
        self._max_magnitude = max(self._max_magnitude, *map(abs, returns))

    def compute_scale(self) -> float:
        """Return the divisor of rewards, which is 1 while every reward has been 0."""
        if not self._max_magnitude:
            return 1.0
        variance = self._square_sum / self._count - (self._sum / self._count) ** 2
        return max(math.sqrt(max(variance, 0)), self._max_magnitude / MAX_NORMALIZED_RETURN)

    def state_dict(self) -> StateDict:
        """Return the running returns and their statistics."""
        return {
            "running_returns": self._running_returns,
            "count": self._count,
            "sum": self._sum,
            "square_sum": self._square_sum,
            "max_magnitude": self._max_magnitude,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        load_array(state, "running_returns", self._running_returns)
        self._count = state["count"]
        self._sum = state["sum"]
        self._square_sum = state["square_sum"]
        self._max_magnitude = state["max_magnitude"]
