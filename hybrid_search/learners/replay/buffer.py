"""A replay buffer that stores each observation once, and is saved incrementally.

The buffer is a ring of rows. A segment of `T` steps takes `T + 1` rows: one for each step, and an
end row that holds the last observation. A step's next observation is therefore in the next row.

The ring is divided into chunks. A full chunk does not change until the ring wraps around and drops
it as a whole, so checkpoints store it once, as a `Blob`.
"""

import math
import mmap
from typing import NamedTuple

import numpy as np

from hybrid_search._utils.state import Blob, StateDict
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.types import Segment

_MAX_CHUNK_BYTES = 2**23
_MIN_CHUNK_COUNT = 16
"""Dropping a chunk therefore drops at most a sixteenth of the buffer."""

# The kinds of row.
_STEP = 0
_BOOTSTRAPPED_END = 1
_TERMINAL_END = 2


class Transitions(NamedTuple):
    """Sampled n-step transitions. The fields share their leading axes.

    The target of a transition is `rewards + discounts * V(next observation)`.

    Attributes:
        features: `[..., feature_dim]`.
        pixels: `[..., pixel_count]`.
        actions: `[..., action_size]`, from -1 to 1.
        rewards: `[...]` discounted sums of the rewards of `k` steps.
        discounts: `[...]` values of γ to the power of `k`, or 0 if the episode terminated.
        next_features: The features after `k` steps.
        next_pixels: The pixels after `k` steps.
    """

    features: np.ndarray
    pixels: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_features: np.ndarray
    next_pixels: np.ndarray


def create_row_dtype(layout: ObservationLayout, action_size: int) -> np.dtype:
    """Return the structured dtype of one row of the buffer."""
    fields = [
        ("features", np.float32, (layout.feature_dim,)),
        ("actions", np.float32, (action_size,)),
        ("reward", np.float32),
        ("pixels", layout.pixel_dtype, (layout.pixel_count,)),
        ("kind", np.uint8),
    ]
    return np.dtype(fields, align=True)


class ReplayBuffer:
    """Stores the most recent segments, and samples their steps uniformly.

    The operating system provides memory only for rows that have been written.

    Args:
        row_dtype: The result of `create_row_dtype`.
        max_row_count: The most rows to store. It is rounded down to a whole number of chunks.

    Attributes:
        added_step_count: The steps of all segments so far, including those that were dropped.
    """

    def __init__(self, row_dtype: np.dtype, max_row_count: int) -> None:
        chunk_size = min(_MAX_CHUNK_BYTES // row_dtype.itemsize, max_row_count // _MIN_CHUNK_COUNT)
        self._chunk_size = max(chunk_size, 1)
        byte_count = (max_row_count - max_row_count % self._chunk_size) * row_dtype.itemsize
        memory = mmap.mmap(-1, byte_count, flags=mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
        self._rows = np.frombuffer(memory, row_dtype)
        self._full_chunks: dict[int, Blob] = {}
        # Positions count all rows that were ever written, and wrap around to become indices.
        self._end_position = 0
        self.added_step_count = 0

    @property
    def _start_position(self) -> int:
        """The position of the oldest row that has not been dropped."""
        chunk_end = math.ceil(self._end_position / self._chunk_size) * self._chunk_size
        return max(chunk_end - len(self._rows), 0)

    def add_segment(self, segment: Segment) -> None:
        """Append a segment, and drop the oldest rows if the buffer is full."""
        step_count = len(segment.rewards)
        rows = np.zeros(step_count + 1, self._rows.dtype)
        rows["features"] = segment.inputs.features
        rows["pixels"] = segment.inputs.pixels
        rows["actions"][:-1] = segment.actions
        rows["reward"][:-1] = segment.rewards
        rows["kind"][-1] = _TERMINAL_END if segment.is_terminated else _BOOTSTRAPPED_END
        self._append_rows(rows)
        self.added_step_count += step_count

    def _append_rows(self, rows: np.ndarray) -> None:
        while len(rows):
            chunk_index, offset = divmod(self._end_position, self._chunk_size)
            dropped_chunk_index = chunk_index - len(self._rows) // self._chunk_size
            if dropped_chunk := self._full_chunks.pop(dropped_chunk_index, None):
                dropped_chunk.detach()
            row_count = min(len(rows), self._chunk_size - offset)
            # Assigning structured rows would leave the padding between their fields undefined.
            chunk_bytes = self._get_chunk_bytes(chunk_index)
            chunk_bytes[offset : offset + row_count] = _view_as_bytes(rows[:row_count])
            if offset + row_count == self._chunk_size:
                self._full_chunks[chunk_index] = Blob(chunk_bytes)
            self._end_position += row_count
            rows = rows[row_count:]

    def _get_chunk_bytes(self, chunk_index: int) -> np.ndarray:
        """Return a `[chunk_size, row_bytes]` view of a chunk."""
        start = chunk_index * self._chunk_size % len(self._rows)
        return _view_as_bytes(self._rows[start : start + self._chunk_size])

    def sample_transitions(
        self, shape: tuple[int, ...], n_step: int, gamma: float, rng: np.random.Generator
    ) -> Transitions:
        """Sample steps uniformly, with replacement. The buffer must not be empty.

        Args:
            shape: The leading axes of the result.
            n_step: The most steps that a transition spans. It also ends with its segment.
            gamma: The discount factor.
            rng: The source of the indices.

        Returns:
            Copies of the raw observations, and float32 actions, rewards and discounts.
        """
        rows = self._rows
        indices = self._sample_step_indices(math.prod(shape), rng).reshape(shape)
        first_rows = rows.take(indices)
        rewards = first_rows["reward"].copy()
        discounts = np.full(shape, gamma, np.float32)
        next_indices = indices + 1
        for _ in range(n_step - 1):
            next_indices %= len(rows)
            is_step = rows["kind"][next_indices] == _STEP
            rewards += discounts * rows["reward"][next_indices]  # An end row's reward is 0.
            np.multiply(discounts, gamma, out=discounts, where=is_step)
            next_indices += is_step
        next_rows = rows.take(next_indices, mode="wrap")
        discounts[next_rows["kind"] == _TERMINAL_END] = 0
        return Transitions(
            features=first_rows["features"],
            pixels=first_rows["pixels"],
            actions=first_rows["actions"],
            rewards=rewards,
            discounts=discounts,
            next_features=next_rows["features"],
            next_pixels=next_rows["pixels"],
        )

    def _sample_step_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample row indices, and reject those of end rows. At most every other row is one."""
        # This many draws nearly always suffice.
        rows_per_step = self._end_position / self.added_step_count
        draw_count = math.ceil(rows_per_step * (count + 4 * math.sqrt(count)))
        indices = np.zeros(0, np.int64)
        while len(indices) < count:
            drawn = rng.integers(self._start_position, self._end_position, draw_count)
            drawn %= len(self._rows)
            indices = np.concatenate([indices, drawn[self._rows["kind"][drawn] == _STEP]])
        return indices[:count]

    def state_dict(self) -> StateDict:
        """Return the full chunks as blobs, and the rows after them."""
        chunk_index, offset = divmod(self._end_position, self._chunk_size)
        return {
            "chunks": {str(index): chunk for index, chunk in self._full_chunks.items()},
            "newest_rows": self._get_chunk_bytes(chunk_index)[:offset],
            "end_position": self._end_position,
            "added_step_count": self.added_step_count,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`, reading one chunk at a time.

        Raises:
            ConfigError: If the stored rows have another size.
        """
        newest_rows = state["newest_rows"]
        if newest_rows.shape[1] != self._rows.itemsize:
            raise ConfigError(
                "the checkpoint's replay buffer has other observations or actions than the env. "
                "Undo the change to the env, or choose another directory."
            )
        self._end_position = state["end_position"]
        self.added_step_count = state["added_step_count"]
        for chunk in self._full_chunks.values():
            chunk.detach()
        self._full_chunks = {}
        for key, chunk in state["chunks"].items():
            chunk_bytes = self._get_chunk_bytes(int(key))
            chunk_bytes[:] = chunk.read_array()
            self._full_chunks[int(key)] = Blob(chunk_bytes)
        chunk_index, offset = divmod(self._end_position, self._chunk_size)
        self._get_chunk_bytes(chunk_index)[:offset] = newest_rows


def _view_as_bytes(rows: np.ndarray) -> np.ndarray:
    """Return a `[rows, row_bytes]` view of contiguous structured rows."""
    return rows.view(np.uint8).reshape(len(rows), rows.itemsize)
