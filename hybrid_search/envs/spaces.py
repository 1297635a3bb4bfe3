"""Observation flattening, and JSON serialization of spaces so that a saved policy needs no env."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.observation_filter import create_variable_size_error
from hybrid_search.envs.pytree import TreePath, format_path, iter_children, iter_leaves
from hybrid_search.errors import ConfigError

type Flattener = Callable[[Any], np.ndarray]
"""Converts an element of a space to a one-dimensional array."""


def create_observation_flattener(
    space: spaces.Space, excluded_paths: Collection[TreePath] = ()
) -> Flattener:
    """Create a function that flattens observations in the order of `gymnasium.spaces.flatten`.

    Gymnasium's function silently casts a value that does not match its space. This one keeps the
    value's precision, and raises `ConfigError` for a discrete value or a leaf of a nested space
    that does not match.

    Args:
        space: The observation space.
        excluded_paths: The leaves of a nested space to omit from the result.

    Returns:
        The function. Discrete leaves become one-hot vectors.

    Raises:
        VariableSizeError: If the space has no fixed flat size.
    """
    if isinstance(space, spaces.Box):
        return np.asarray if len(space.shape) == 1 else np.ravel
    _validate_fixed_size(space)
    return _create_flattener(space, (), excluded_paths)


def _validate_fixed_size(space: spaces.Space) -> None:
    unusable_leaves = {path: leaf for path, leaf in iter_leaves(space) if not _has_fixed_size(leaf)}
    if not unusable_leaves:
        return
    usable_keys = []
    if isinstance(space, spaces.Dict | spaces.Tuple):
        usable_keys = [key for key, subspace in iter_children(space) if _has_fixed_size(subspace)]
    descriptions = [
        f"{format_path('observation', path)} is a {type(leaf).__name__}"
        for path, leaf in unusable_leaves.items()
    ]
    problem = f"{' and '.join(descriptions)}, which has no fixed flat size."
    raise create_variable_size_error(problem, usable_keys)


def _has_fixed_size(space: spaces.Space) -> bool:
    try:
        serialize_space(space)
    except ConfigError:
        return False
    return True


def _create_flattener(
    space: spaces.Space, path: TreePath, excluded_paths: Collection[TreePath]
) -> Flattener:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _create_nested_flattener(space, path, excluded_paths)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _create_array_flattener(space, path)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _create_one_hot_flattener(space, path)
    return partial(spaces.flatten, space)  # type: ignore[return-value]


def _create_mismatch_error(value: Any, space: spaces.Space, path: TreePath) -> ConfigError:
    subscripts = "".join(f"[{key!r}]" for key in path)
    return ConfigError(
        f"observation{subscripts} is {value!r:.200}, which does not match its declared space "
        f"{space}. Correct the observation or the space."
    )


def _create_nested_flattener(
    space: spaces.Dict | spaces.Tuple, path: TreePath, excluded_paths: Collection[TreePath]
) -> Flattener:
    flatteners = [
        (key, _create_flattener(subspace, (*path, key), excluded_paths))
        for key, subspace in iter_children(space)
        if (*path, key) not in excluded_paths
    ]
    if not flatteners:
        return lambda _: np.zeros(0, np.float32)

    def flatten_children(value: Any) -> np.ndarray:
        try:
            return np.concatenate([flatten(value[key]) for key, flatten in flatteners])
        except KeyError, IndexError, TypeError:
            raise _create_mismatch_error(value, space, path) from None

    return flatten_children


def _create_array_flattener(space: spaces.Space, path: TreePath) -> Flattener:
    size = math.prod(space.shape or ())
    is_integer_space = not np.issubdtype(space.dtype, np.floating)

    def flatten_array(value: Any) -> np.ndarray:
        flat = np.ravel(value)
        if flat.size != size or (is_integer_space and flat.dtype.kind == "f" and (flat % 1).any()):
            raise _create_mismatch_error(value, space, path)
        return flat

    return flatten_array


def _create_one_hot_flattener(
    space: spaces.Discrete | spaces.MultiDiscrete, path: TreePath
) -> Flattener:
    flatten_array = _create_array_flattener(space, path)
    category_counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    category_sizes = np.ravel(category_counts).astype(np.intp)
    starts = np.ravel(space.start).astype(np.intp)
    offsets = category_sizes.cumsum() - category_sizes
    first_start = int(starts[0])
    width = int(category_sizes.sum())

    def encode_array(value: Any) -> np.ndarray:
        categories = flatten_array(value) - starts
        if not ((categories >= 0) & (categories < category_sizes)).all():
            raise _create_mismatch_error(value, space, path)
        one_hot = np.zeros(width, np.float32)
        one_hot[offsets + categories.astype(np.intp)] = 1
        return one_hot

    def encode_scalar(value: Any) -> np.ndarray:
        """Take a fast path for the usual value of a `Discrete` space, a valid integer."""
        is_integer = isinstance(value, int | np.integer)
        if not (is_integer and first_start <= value < first_start + width):
            return encode_array(value)
        one_hot = np.zeros(width, np.float32)
        one_hot[int(value) - first_start] = 1
        return one_hot

    return encode_scalar if isinstance(space, spaces.Discrete) else encode_array


def serialize_space(space: spaces.Space) -> dict[str, Any]:
    """Convert a space to JSON values.

    The result is stored in policies and hashed into env fingerprints, so its keys and their order
    must not change.

    Raises:
        ConfigError: If the space has no fixed flat size.
    """
    match space:
        case spaces.Box():
            return {
                "type": "Box",
                # Bounds are strings, because JSON has no infinity.
                "low": space.low.astype(str).tolist(),
                "high": space.high.astype(str).tolist(),
                "dtype": str(space.dtype),
            }
        case spaces.Discrete():
            return {
                "type": "Discrete",
                "n": int(space.n),
                "start": int(space.start),
                "dtype": str(space.dtype),
            }
        case spaces.MultiDiscrete():
            return {
                "type": "MultiDiscrete",
                "nvec": space.nvec.tolist(),
                "start": space.start.tolist(),
                "dtype": str(space.dtype),
            }
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            characters = "".join(space.character_list)
            return {"type": "Text", "max_length": space.max_length, "characters": characters}
        case spaces.Dict():
            items = [[key, serialize_space(subspace)] for key, subspace in space.items()]
            return {"type": "Dict", "items": items}
        case spaces.Tuple() | spaces.OneOf():
            type_name = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            subspaces = [serialize_space(subspace) for subspace in space.spaces]
            return {"type": type_name, "spaces": subspaces}
    raise ConfigError(
        f"the env's observation space contains {space}, which has no fixed flat size. "
        "Add a wrapper (env.wrappers) that turns it into a Box."
    )


def deserialize_space(serialized: dict[str, Any]) -> spaces.Space:
    """Rebuild a space from the result of `serialize_space`.

    Raises:
        ValueError: If `serialized` does not describe a known space.
    """
    match serialized:
        case {"type": "Box", "low": low, "high": high, "dtype": dtype}:
            bounds = np.array([low, high])
            bounds = bounds == "True" if dtype == "bool" else bounds.astype(dtype)
            return spaces.Box(bounds[0, ...], bounds[1, ...], bounds.shape[1:], dtype)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start, dtype=serialized.get("dtype", "int64"))
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, dtype, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Text", "max_length": max_length, "characters": characters}:
            return spaces.Text(max_length, charset=characters)
        case {"type": "Dict", "items": items}:
            return spaces.Dict([(key, deserialize_space(subspace)) for key, subspace in items])
        case {"type": "Tuple", "spaces": subspaces}:
            return spaces.Tuple([deserialize_space(subspace) for subspace in subspaces])
        case {"type": "OneOf", "spaces": subspaces}:
            return spaces.OneOf([deserialize_space(subspace) for subspace in subspaces])
    raise ValueError(f"unknown space {serialized}")


def are_spaces_compatible(first: Sequence[spaces.Space], second: Sequence[spaces.Space]) -> bool:
    """Return whether a policy for one env can act in another env.

    Args:
        first: The observation space and the action space of one env.
        second: The observation space and the action space of the other env.
    """
    if list(map(_get_structure, first)) != list(map(_get_structure, second)):
        return False
    _, first_action_space = first
    _, second_action_space = second
    return np.array_equal(
        ActionTransform.from_space(first_action_space).to_array(),
        ActionTransform.from_space(second_action_space).to_array(),
    )


def _get_structure(space: spaces.Space) -> Any:
    """Return what determines the meaning of each flat component: not `Box` bounds or dtypes."""
    match space:
        case spaces.Dict():
            return [(key, _get_structure(subspace)) for key, subspace in space.items()]
        case spaces.Tuple():
            return [_get_structure(subspace) for subspace in space]
        case spaces.Box():
            return space.shape
    return serialize_space(space) | {"dtype": None}
