"""The implementation of `Operators.track`, which checkpoints arrays that change in place."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.algorithms.base import Algorithm
from hybrid_search.errors import ConfigError

_MAX_SEARCH_DEPTH = 3

type _AttributePath = tuple[Any, ...]


class TrackedArrays:
    """The arrays and tensors of one call of `Operators.track`.

    Args:
        algorithm_name: The value of `algo.name`, for the error message.
        arrays: The arrays and tensors, by name.

    Raises:
        ConfigError: If a value is neither an array nor a tensor.
    """

    def __init__(self, algorithm_name: str, arrays: Mapping[str, Tensor | np.ndarray]) -> None:
        for name, value in arrays.items():
            if not isinstance(value, Tensor | np.ndarray):
                raise ConfigError(
                    f"algo={algorithm_name} tracks {name}={value!r}, which cannot be changed in "
                    "place. Track a tensor or an array, or save the value in state_dict."
                )
        self._arrays = dict(arrays)

    def state_dict(self) -> StateDict:
        """Return the tracked objects themselves."""
        return dict(self._arrays)

    def load_state_dict(self, state: StateDict) -> None:
        """Overwrite the tracked objects in place."""
        for name, array in self._arrays.items():
            load_array(state, name, array)


def _get_children(container: Any) -> dict[Any, Any]:
    """Return the items of a dict, list or tuple, or the attributes of any other object."""
    if isinstance(container, dict):
        return container
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    return getattr(container, "__dict__", {})


def _find_references(
    container: Any, target_ids: set[int], path: _AttributePath = ()
) -> Iterator[tuple[_AttributePath, Any]]:
    """Yield the path to each target that `container` holds, directly or in the user's objects."""
    for name, value in _get_children(container).items():
        is_builtin_component = type(value).__module__.startswith("hybrid_search.")
        if id(value) in target_ids:
            yield (*path, name), value
        elif len(path) < _MAX_SEARCH_DEPTH and not is_builtin_component:
            yield from _find_references(value, target_ids, (*path, name))


class ReassignmentCheck:
    """Detects that an algorithm has replaced a tracked object by one that no checkpoint holds.

    Args:
        algorithm: The algorithm, after its `setup`.
        tracked_arrays: What it has passed to `Operators.track`.
    """

    def __init__(self, algorithm: Algorithm, tracked_arrays: Sequence[TrackedArrays]) -> None:
        self._algorithm = algorithm
        tracked_ids = {
            id(array) for group in tracked_arrays for array in group.state_dict().values()
        }
        self._references = list(_find_references(algorithm, tracked_ids))

    def check_references(self) -> None:
        """Raise a `ConfigError` if an attribute no longer refers to its tracked object."""
        for path, tracked_array in self._references:
            value: Any = self._algorithm
            for name in path:
                value = _get_children(value).get(name)
            if value is not tracked_array:
                attribute = f"self.{'.'.join(map(str, path))}"
                raise ConfigError(
                    f"{type(self._algorithm).__name__} assigns a new value to {attribute}, which "
                    "it tracks, so a resumed run would lose it. Change it in place: "
                    f"{attribute}[...] = …"
                )
