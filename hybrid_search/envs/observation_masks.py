"""Action masks inside observations: under any key path, stacked, or removed by a wrapper."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from hybrid_search.envs.actions import get_category_sizes
from hybrid_search.envs.arrays import to_numpy
from hybrid_search.envs.pytree import TreePath, get_leaf, iter_leaves

MASK_KEY = "action_mask"
"""The key of the mask in a `Dict` observation or in `info`."""

MASK_METHOD = "action_masks"
"""The name of the method or attribute through which an env or a wrapper provides the mask."""


def has_mask_key(observation_space: gym.Space) -> bool:
    """Return whether the observations have the action mask at their top level."""
    return isinstance(observation_space, gym.spaces.Dict) and MASK_KEY in observation_space.spaces


def create_mask_extractor(
    observation_space: gym.Space, action_space: gym.Space, *, is_batched: bool = False
) -> Callable[[Any], np.ndarray] | None:
    """Create a function that returns the current flags of the mask in an observation.

    A mask with a multiple of the necessary flags is a stack of frames, of which the last is the
    current one. Several masks, such as one for each agent, are concatenated.

    Args:
        observation_space: The observation space of a single env.
        action_space: The action space of a single env.
        is_batched: Whether the function takes a vector env's batch, and returns one row per env.

    Returns:
        The function, or None if the observations contain no mask.
    """
    shapes = _find_mask_shapes(observation_space, action_space)
    if not shapes:
        return None
    mask_size = sum(sum(get_category_sizes(leaf)) for _, leaf in iter_leaves(action_space))
    # Several masks that each cover the whole action space do not identify the acting agent's mask.
    is_ambiguous = len(shapes) > 1 and all(shape[-1:] == (mask_size,) for shape in shapes.values())
    if is_ambiguous and not has_mask_key(observation_space):
        return None
    flag_counts = [math.prod(shape) for shape in shapes.values()]
    frame_count, remainder = divmod(sum(flag_counts), max(mask_size, 1))
    if remainder or any(flag_count % frame_count for flag_count in flag_counts):
        frame_count = 1  # `MaskConverter` reports the wrong size.
    columns = {path: _select_last_frame(shape, frame_count) for path, shape in shapes.items()}

    def extract_mask(observation: Any) -> np.ndarray:
        parts = []
        for path, leaf_columns in columns.items():
            flags = to_numpy(get_leaf(observation, path))
            if is_batched:
                parts.append(flags.reshape(len(flags), -1)[:, leaf_columns])
            else:
                parts.append(np.ravel(flags)[leaf_columns])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    return extract_mask


def _find_mask_shapes(
    observation_space: gym.Space, action_space: gym.Space
) -> dict[TreePath, tuple[int, ...]]:
    """Return the shape of each observation leaf that holds flags, in the order of the actions."""
    is_top_level = has_mask_key(observation_space)
    shapes = {
        path: leaf.shape or ()
        for path, leaf in iter_leaves(observation_space)
        if MASK_KEY in (path[:1] if is_top_level else path)
    }
    if len(shapes) <= 1:
        return shapes

    # The rest of a leaf's path may name its action leaf, in a `Dict` with another key order.
    keys_by_depth = map(set, zip(*shapes, strict=False))
    prefix_length = next(depth for depth, keys in enumerate(keys_by_depth) if len(keys) > 1)
    matched_count = 0
    ordered_shapes = {}
    for action_path, action_leaf in iter_leaves(action_space):
        for path, shape in shapes.items():
            keys = tuple(key for key in path[prefix_length:] if key != MASK_KEY)
            if keys[: len(action_path)] == action_path:
                matched_count += 1
                if get_category_sizes(action_leaf):
                    ordered_shapes[path] = shape
    return ordered_shapes if matched_count == len(shapes) else shapes


def _select_last_frame(shape: tuple[int, ...], frame_count: int) -> slice:
    """Return the elements of the last frame in a flattened stack.

    Gymnasium stacks frames on a new first axis. Other libraries concatenate them, or stack them on
    a new last axis.
    """
    if frame_count == 1:
        return slice(None)
    has_leading_frames = len(shape) == 1 or frame_count in np.cumprod(shape)
    if not has_leading_frames and shape[-1] == frame_count:
        return slice(frame_count - 1, None, frame_count)
    return slice(-(math.prod(shape) // frame_count), None)


class _ObservedMask(gym.Wrapper):
    """Provides the mask in the wrapped env's latest observation as `action_masks()`."""

    def __init__(self, env: gym.Env, extract_mask: Callable[[Any], np.ndarray]) -> None:
        super().__init__(env)
        self._extract_mask = extract_mask
        self._observation: Any = None

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._observation = result[0]
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._observation = result[0]
        return result

    def action_masks(self) -> np.ndarray:
        return self._extract_mask(self._observation)


class _ObservedVectorMask(VectorWrapper):
    """Provides the masks in the wrapped vector env's latest observations as `action_masks()`."""

    def __init__(self, env: VectorEnv, extract_masks: Callable[[Any], np.ndarray]) -> None:
        super().__init__(env)
        self._extract_masks = extract_masks
        self._observations: Any = None

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._observations = result[0]
        return result

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self._observations = result[0]
        return result

    def action_masks(self) -> np.ndarray:
        return self._extract_masks(self._observations)


def _get_single_spaces(env: Any) -> tuple[gym.Space, gym.Space]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def expose_hidden_mask(env: Any) -> Any:
    """Provide a mask that is nested in the observations, or that a wrapper removes from them.

    Args:
        env: A `gymnasium.Env` or a `VectorEnv`. A wrapper may be inserted into its chain.

    Returns:
        An env whose chain has `action_masks()` if it has such a mask. A mask inside a wrapper that
        changes the action space does not describe the actions, and is ignored.
    """
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    observation_space, action_space = _get_single_spaces(env)
    if has_mask_key(observation_space) or any(hasattr(layer, MASK_METHOD) for layer in layers):
        return env

    is_vector = isinstance(env, VectorEnv)
    wrapper_class: Any = _ObservedVectorMask if is_vector else _ObservedMask
    for index, layer in enumerate(layers):
        layer_observation_space, layer_action_space = _get_single_spaces(layer)
        if layer_action_space != action_space:
            break
        extract_mask = create_mask_extractor(
            layer_observation_space, action_space, is_batched=is_vector
        )
        if not extract_mask:
            continue
        if index == 0:
            return wrapper_class(layer, extract_mask)
        layers[index - 1].env = wrapper_class(layer, extract_mask)
        break
    return env
