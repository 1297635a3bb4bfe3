"""Conversion of a policy's flat action into an element of the env's action space.

A flat action holds all discrete components first and all continuous components after them. Two
steps turn it into an env action: `ActionTransform` shifts, scales and clips it, and an action
converter restores the dtype, shape and nesting of the space.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from hybrid_search.envs.arrays import cast_array
from hybrid_search.envs.pytree import TreePath, iter_leaves, tree_unflatten
from hybrid_search.errors import ConfigError

# Envs often write "unbounded" as the largest float. Scaling by that would saturate every action.
_MAX_FINITE_BOUND = 1e15


class ActionLeaf(NamedTuple):
    """One leaf of an action space.

    Attributes:
        path: The path of the leaf in the action space.
        space: The leaf space.
        columns: The components of a flat action that belong to the leaf.
    """

    path: TreePath
    space: spaces.Space
    columns: slice


class ActionTransform(NamedTuple):
    """The affine map `clip(offset + scale * action, low, high)` from policy units to env units.

    Actions from -1 to 1 span a `Box` with two finite bounds. Any other `Box` keeps its units, and
    is offset by its finite bound if it has one. A discrete component is offset by its `start`.
    Every field is a float64 array of shape `[action_size]`.
    """

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_space(cls, space: spaces.Space) -> Self:
        """Compute the transform of an action space."""
        transforms = [_compute_leaf_transform(leaf.space) for leaf in iter_action_leaves(space)]
        return cls(
            offset=np.concatenate([transform.offset for transform in transforms]),
            scale=np.concatenate([transform.scale for transform in transforms]),
            low=np.concatenate([transform.low for transform in transforms]),
            high=np.concatenate([transform.high for transform in transforms]),
        )

    def to_array(self) -> np.ndarray:
        """Stack the fields, in order, into the `[4, action_size]` array that kernels take."""
        return np.stack(self)


@dataclass(frozen=True)
class ActionLayout:
    """The components of a flat action: binary, then categorical, then continuous.

    The policy's head holds its outputs in the same order.

    Attributes:
        binary_dim: The number of Bernoulli components, with one logit each.
        category_sizes: The number of categories of each categorical component.
        continuous_dim: The number of Gaussian components.
        is_masked: Whether the env provides an action mask over the categories.
        unbounded_indices: The continuous components whose range is not -1 to 1, because their
            space lacks a finite bound. They are counted from the first continuous component.
    """

    binary_dim: int = 0
    category_sizes: tuple[int, ...] = ()
    continuous_dim: int = 0
    is_masked: bool = False
    unbounded_indices: tuple[int, ...] = ()

    @classmethod
    def from_space(cls, space: spaces.Space, *, is_masked: bool = False) -> Self:
        """Compute the layout of an action space.

        Args:
            space: The env's action space.
            is_masked: Whether the env provides an action mask. A mask has a flag for each
                category, so it turns binary components into categorical ones of size 2.

        Raises:
            ConfigError: If the space is empty or contains an unsupported space.
        """
        leaf_spaces = [leaf_space for _, leaf_space in iter_leaves(space)]
        category_sizes = tuple(size for leaf in leaf_spaces for size in get_category_sizes(leaf))
        continuous_dim = sum(
            spaces.flatdim(leaf) for leaf in leaf_spaces if isinstance(leaf, spaces.Box)
        )
        if not (category_sizes or continuous_dim):
            raise ConfigError(f"the env's action space {space} is empty.")

        can_be_binary = isinstance(space, spaces.MultiBinary | spaces.Discrete) and not is_masked
        if can_be_binary and set(category_sizes) == {2}:
            return cls(binary_dim=len(category_sizes))

        transform = ActionTransform.from_space(space)
        is_bounded = _is_finite_bound(transform.low) & _is_finite_bound(transform.high)
        unbounded_indices = np.flatnonzero(~is_bounded[len(category_sizes) :])
        return cls(
            category_sizes=category_sizes,
            continuous_dim=continuous_dim,
            is_masked=is_masked,
            unbounded_indices=tuple(unbounded_indices.tolist()),
        )

    @property
    def size(self) -> int:
        """The length of a flat action."""
        return self.binary_dim + len(self.category_sizes) + self.continuous_dim

    @property
    def head_size(self) -> int:
        """The number of outputs of the policy's head: all logits and all Gaussian means."""
        return self.binary_dim + sum(self.category_sizes) + self.continuous_dim

    @property
    def mask_size(self) -> int:
        """The length of a flat action mask, or 0 if there is no mask."""
        return sum(self.category_sizes) if self.is_masked else 0


def get_category_sizes(leaf_space: spaces.Space) -> list[int]:
    """Return the number of categories of each discrete component of a leaf space.

    Raises:
        ConfigError: If `leaf_space` is not supported as an action space.
    """
    match leaf_space:
        case spaces.Discrete():
            return [int(leaf_space.n)]
        case spaces.MultiDiscrete():
            return leaf_space.nvec.ravel().tolist()
        case spaces.MultiBinary():
            return [2] * spaces.flatdim(leaf_space)
        case spaces.Box():
            return []
    raise ConfigError(
        f"the env's action space contains {leaf_space}, which is not supported. Add a wrapper "
        "(env.wrappers) that presents it as Discrete, Box, MultiDiscrete or MultiBinary."
    )


def iter_action_leaves(space: spaces.Space) -> Iterator[ActionLeaf]:
    """Iterate over the leaves of an action space in flat order: discrete first, then `Box`."""
    leaves = dict(iter_leaves(space))
    start = 0
    for path in sorted(leaves, key=lambda path: isinstance(leaves[path], spaces.Box)):
        leaf_space = leaves[path]
        size = len(get_category_sizes(leaf_space)) or spaces.flatdim(leaf_space)
        yield ActionLeaf(path, leaf_space, slice(start, start + size))
        start += size


def _is_finite_bound(bounds: np.ndarray) -> np.ndarray:
    return np.abs(bounds) < _MAX_FINITE_BOUND


def _compute_leaf_transform(leaf_space: spaces.Space) -> ActionTransform:
    if not isinstance(leaf_space, spaces.Box):
        size = len(get_category_sizes(leaf_space))
        start = np.ravel(getattr(leaf_space, "start", 0))
        return ActionTransform(
            offset=np.full(size, start, float),
            scale=np.ones(size),
            low=np.full(size, -np.inf),
            high=np.full(size, np.inf),
        )
    low = leaf_space.low.ravel().astype(float)
    high = leaf_space.high.ravel().astype(float)
    has_low = _is_finite_bound(low)
    has_high = _is_finite_bound(high)
    is_bounded = has_low & has_high
    finite_low = np.where(has_low, low, 0)
    finite_high = np.where(has_high, high, 0)
    # With at most one finite bound, the sum is that bound or 0.
    bound_sum = finite_low + finite_high
    return ActionTransform(
        offset=np.where(is_bounded, bound_sum / 2, bound_sum),
        scale=np.where(is_bounded, (finite_high - finite_low) / 2, 1),
        low=low,
        high=high,
    )


def create_action_converter(space: spaces.Space) -> Callable[[np.ndarray], Any]:
    """Create a function that converts one flat action into an element of `space`.

    Args:
        space: The env's action space.

    Returns:
        A function from an `[action_size]` array in env units (after `ActionTransform`) to a newly
        allocated value with the type and shape that the env expects.

    Raises:
        ConfigError: If the space is empty or not supported.
    """
    ActionLayout.from_space(space)  # Validates the space.
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _create_nested_converter(space)
    dtype = space.dtype
    shape = space.shape or ()
    if isinstance(space, spaces.Discrete):
        return lambda action: int(action[0])
    if not np.issubdtype(dtype, np.floating):
        return lambda action: np.rint(action).astype(dtype).reshape(shape)
    if len(shape) == 1:
        return lambda action: action.astype(dtype)
    return lambda action: action.astype(dtype).reshape(shape)


def _create_nested_converter(space: spaces.Dict | spaces.Tuple) -> Callable[[np.ndarray], Any]:
    converters = [(leaf, create_action_converter(leaf.space)) for leaf in iter_action_leaves(space)]

    def convert_action(action: np.ndarray) -> Any:
        values = {leaf.path: convert(action[leaf.columns]) for leaf, convert in converters}
        return tree_unflatten(space, values)

    return convert_action


def create_batch_action_converter(space: spaces.Space) -> Callable[[np.ndarray], Any]:
    """Create a function that converts flat actions into a batch for a vector env.

    Args:
        space: The action space of a single env.

    Returns:
        A function from a `[num_envs, action_size]` array or tensor in env units to a newly
        allocated pytree whose leaves have a leading axis of length `num_envs`.
    """
    leaves = list(iter_action_leaves(space))

    def convert_leaf(leaf: ActionLeaf, actions: np.ndarray) -> np.ndarray:
        values = actions[:, leaf.columns]
        if not np.issubdtype(leaf.space.dtype, np.floating):
            values = values.round()
        leaf_shape = leaf.space.shape or ()
        return cast_array(values, leaf.space.dtype).reshape(len(values), *leaf_shape)

    def convert_actions(actions: np.ndarray) -> Any:
        return tree_unflatten(space, {leaf.path: convert_leaf(leaf, actions) for leaf in leaves})

    return convert_actions
