"""Helpers for nested `Dict` and `Tuple` spaces and for their values (pytrees)."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gymnasium import spaces

type TreePath = tuple[str | int, ...]
"""The dict keys and tuple indices that lead from the root of a pytree to a node."""


def iter_children(space: spaces.Dict | spaces.Tuple) -> Iterator[tuple[str | int, spaces.Space]]:
    """Iterate over the direct subspaces of a container space, with their keys or indices."""
    if isinstance(space, spaces.Dict):
        return iter(space.items())
    return enumerate(space)


def iter_leaves(
    space: spaces.Space, path: TreePath = ()
) -> Iterator[tuple[TreePath, spaces.Space]]:
    """Iterate over the leaf spaces in the order of `gymnasium.spaces.flatten`.

    Args:
        space: A space. One that is neither a `Dict` nor a `Tuple` is its own only leaf.
        path: The path of `space`, which prefixes every path that is yielded.

    Yields:
        The path and the space of each leaf.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in iter_children(space):
            yield from iter_leaves(subspace, (*path, key))
    else:
        yield path, space


def get_leaf(tree: Any, path: TreePath) -> Any:
    """Return the node of `tree` at `path`."""
    for key in path:
        tree = tree[key]
    return tree


def get_first_leaf(tree: Any) -> Any:
    """Return the first leaf of nested mappings and tuples."""
    while isinstance(tree, Mapping | tuple):
        children = tree.values() if isinstance(tree, Mapping) else tree
        tree = next(iter(children))
    return tree


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to every leaf of nested mappings and tuples.

    Args:
        function: The function to apply.
        tree: A pytree. Anything other than a mapping or a tuple is a leaf.

    Returns:
        New dicts and tuples with the structure of `tree`.
    """
    if isinstance(tree, Mapping):
        return {key: tree_map(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, child) for child in tree)
    return function(tree)


def tree_unflatten(space: spaces.Space, leaves: Mapping[TreePath, Any], path: TreePath = ()) -> Any:
    """Build dicts and tuples with the structure of `space`.

    Args:
        space: The space that gives the structure.
        leaves: A value for the path of each leaf of `space`.
        path: The path of `space`, which prefixes the paths that are looked up in `leaves`.

    Returns:
        The pytree.
    """
    if isinstance(space, spaces.Dict):
        return {
            key: tree_unflatten(subspace, leaves, (*path, key)) for key, subspace in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            tree_unflatten(subspace, leaves, (*path, index)) for index, subspace in enumerate(space)
        )
    return leaves[path]


def format_path(root: str, path: TreePath) -> str:
    """Format a path as a dotted name, such as `observation.state.0`."""
    return ".".join(str(key) for key in (root, *path))
