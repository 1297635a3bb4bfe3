"""Conversions between NumPy and the arrays of a vector env, which may be torch's or JAX's.

torch is looked up in `sys.modules` and never imported: a tensor can exist only if the env has
imported torch, and workers start faster without it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hybrid_search.envs.pytree import get_first_leaf, tree_map


def identity(value: Any) -> Any:
    """Return `value` unchanged."""
    return value


def _leaf_to_numpy(array: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return array.numpy(force=True)
    return np.asarray(array)


def to_numpy(tree: Any) -> Any:
    """Convert every leaf of a pytree to a NumPy array, without copying where that is possible."""
    if isinstance(tree, np.ndarray):
        return tree
    return tree_map(_leaf_to_numpy, tree)


def get_row(tree: Any, row: int) -> Any:
    """Index the first axis of every leaf of a pytree."""
    return tree_map(lambda leaf: leaf[row], tree)


def get_torch_device(tree: Any) -> Any:
    """Return the `torch.device` of the first leaf, or None if that leaf is not a tensor."""
    torch = sys.modules.get("torch")
    leaf = get_first_leaf(tree)
    if torch and isinstance(leaf, torch.Tensor):
        return leaf.device
    return None


def create_array_converter(example: Any) -> Callable[[Any], Any]:
    """Create a function that converts NumPy pytrees to the library and device of `example`."""
    device = get_torch_device(example)
    if device:
        to_tensor = partial(sys.modules["torch"].as_tensor, device=device)
        return partial(tree_map, to_tensor)
    leaf = get_first_leaf(example)
    if isinstance(leaf, np.ndarray) or not hasattr(leaf, "__array_namespace__"):
        return identity
    return partial(tree_map, leaf.__array_namespace__().asarray)


def cast_array(array: Any, dtype: Any) -> Any:
    """Copy a NumPy array or a torch tensor into the type that the NumPy `dtype` names."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype)
    torch_dtype = sys.modules["torch"].from_numpy(np.zeros(0, dtype)).dtype
    return array.to(torch_dtype, copy=True)


def permute_axes(array: Any, axes: list[int]) -> Any:
    """Return a view of a NumPy array or a torch tensor with its axes in the order `axes`."""
    if isinstance(array, np.ndarray):
        return array.transpose(axes)
    return array.permute(axes)
