"""The protocol by which a component saves and restores its part of a checkpoint."""

import hashlib
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from hybrid_search.errors import ConfigError

type StateDict = dict[str, Any]
"""A nested dict whose leaves are NumPy arrays, tensors, blobs or JSON values."""


class Blob:
    """An array that never changes, so that all checkpoints of a run can share one copy of it.

    Args:
        array: A C-contiguous array, which is not copied. Call `detach` before changing it.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def read_array(self) -> np.ndarray:
        """Return the content, which the caller must not change."""
        return self._array

    @cached_property
    def digest(self) -> str:
        """A hash of the content, with its dtype and shape."""
        digest = hashlib.blake2b(f"{self._array.dtype}{self._array.shape}".encode(), digest_size=16)
        digest.update(self._array.data)
        return digest.hexdigest()

    def detach(self) -> None:
        """Copy the content, so that a state dict that still holds this blob remains valid."""
        self._array = self._array.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Stateful(Protocol):
    """A component whose state must survive a resume."""

    def state_dict(self) -> StateDict:
        """Return the component's state. Arrays and tensors in it may be live views."""

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""


def load_array(state: StateDict, key: str, destination: Any) -> None:
    """Copy a stored array into an existing array or tensor.

    Args:
        state: The state dict that holds the array.
        key: The array's key in `state`.
        destination: The NumPy array or tensor to overwrite in place.

    Raises:
        ConfigError: If `state` has no such array, or its shape is not that of `destination`.
    """
    source = state.get(key)
    expected_shape = tuple(destination.shape)
    if source is None or tuple(source.shape) != expected_shape:
        raise ConfigError(
            f"the checkpoint has no {key} of shape {expected_shape}, so the algorithm or the env "
            "has changed since it was written. Undo that change, or choose another directory."
        )
    if isinstance(destination, np.ndarray):
        destination[...] = source
        return
    if isinstance(source, np.ndarray):
        source = destination.new_tensor(source)
    destination.detach().copy_(source)
