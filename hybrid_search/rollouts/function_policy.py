"""A user's function as a policy: loading it, naming it, calling it and validating its actions.

`_utils.imports.is_function_reference` distinguishes a `module:function` reference from a path.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from hybrid_search._utils.call_arguments import get_signature
from hybrid_search._utils.imports import import_user_object
from hybrid_search.envs.actions import (
    ActionLeaf,
    ActionTransform,
    get_category_sizes,
    iter_action_leaves,
)
from hybrid_search.envs.arrays import to_numpy
from hybrid_search.envs.pytree import get_leaf
from hybrid_search.errors import ConfigError

type PolicyFunction = Callable[..., Any]
"""Takes one observation, and returns one action."""

# The last name is that of sb3-contrib's `MaskablePPO.predict`.
_MASK_PARAMETER_NAMES = ("mask", "action_mask", "action_masks")
_NUMERIC_DTYPE_KINDS = "biuf"


def get_function_name(source: str | PolicyFunction) -> str:
    """Return a reference unchanged, or the name of a callable or of its class."""
    if isinstance(source, str):
        return source
    if isinstance(source, partial):
        return get_function_name(source.func)
    return getattr(source, "__name__", type(source).__name__).strip("<>")


def load_policy_function(source: str | PolicyFunction, setting: str = "policy") -> PolicyFunction:
    """Return the callable that `source` is or refers to. A class is instantiated.

    Args:
        source: A callable, or a reference such as `module:function` or `module:model.predict`.
        setting: The setting or argument that holds `source`, for error messages.

    Raises:
        ConfigError: If the reference cannot be imported, or the callable needs other arguments
            than one observation and a mask.
    """
    prefix = f"{setting}={get_function_name(source)}"
    function = import_user_object(source, prefix) if isinstance(source, str) else source
    if inspect.isclass(function):
        _check_arguments(function, (), f"{prefix} cannot be instantiated without arguments")
        function = function()
    if not callable(function):
        raise ConfigError(
            f"{prefix} has the type {type(function).__name__}, which is not callable. Give a "
            "function or a method that takes an observation and returns an action."
        )
    _check_arguments(function, (None,), f"{prefix} cannot be called with only an observation")
    return function


def _find_mask_parameter(function: PolicyFunction) -> str | None:
    parameters = get_signature(function).parameters
    return next((name for name in _MASK_PARAMETER_NAMES if name in parameters), None)


def _check_arguments(function: PolicyFunction, args: tuple[None, ...], problem: str) -> None:
    mask_parameter = _find_mask_parameter(function)
    kwargs = {mask_parameter: None} if mask_parameter else {}
    try:
        get_signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{problem} ({error}). Write a function that supplies the other arguments."
        ) from None


def find_reset_function(function: PolicyFunction) -> Callable[[], None] | None:
    """Return the `reset` method of a callable object, or of the object of a bound method."""
    owner = function.__self__ if inspect.ismethod(function) else function
    return None if isinstance(function, type) else getattr(owner, "reset", None)


class FunctionPolicy:
    """Calls a user's function, and converts its result to a flat action in env units.

    Args:
        function: The result of `load_policy_function`.
        action_space: The action space of the env, with its wrappers.
        name: The function's name in error messages. The default is `get_function_name`'s.

    Attributes:
        is_stateful: Whether the function, or the object of a bound method, has a `reset` method.
            Episodes that run concurrently then need one copy of the function each.
    """

    def __init__(
        self, function: PolicyFunction, action_space: gym.Space, name: str | None = None
    ) -> None:
        self._function = function
        self._name = name or get_function_name(function)
        self._action_space = action_space
        self._leaves = list(iter_action_leaves(action_space))
        self._mask_parameter = _find_mask_parameter(function)
        self._reset_function = find_reset_function(function)
        self.is_stateful = self._reset_function is not None

        transform = ActionTransform.from_space(action_space)
        category_sizes = [size for leaf in self._leaves for size in get_category_sizes(leaf.space)]
        self._low = transform.low
        self._high = transform.high
        self._category_ranges = [
            range(int(start), int(start) + size)
            for start, size in zip(transform.offset, category_sizes, strict=False)
        ]

    def reset(self) -> None:
        """Call the function's `reset` method, if it has one. Call this before each episode."""
        if self._reset_function:
            self._reset_function()

    def compute_flat_action(self, observation: Any, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the function's action, clipped to the bounds of the action space.

        Args:
            observation: One observation, as the env returns it.
            mask: The flat action mask, if the env has one. The function gets it as a boolean array
                if it has a parameter named `mask`, `action_mask` or `action_masks`.

        Returns:
            A float64 array of shape `[action_size]`, which `EnvInstance.step` takes.

        Raises:
            ConfigError: If the action has the wrong structure, shape or dtype, is not finite, or
                has a discrete component that is not in the action space.
        """
        kwargs = {}
        if self._mask_parameter and mask is not None:
            kwargs[self._mask_parameter] = mask.astype(bool)
        action = self._function(observation, **kwargs)
        # Stable-Baselines3's `predict` returns `(action, None)` for a feedforward policy.
        if type(action) is tuple and len(action) == 2 and action[1] is None:
            action = action[0]

        flat_action = np.empty(len(self._low))
        for leaf in self._leaves:
            flat_action[leaf.columns] = self._flatten_leaf(action, leaf)
        if not np.isfinite(flat_action).all():
            raise self._create_action_error(action, "is not finite")
        for value, category_range in zip(flat_action.tolist(), self._category_ranges, strict=False):
            if not (value.is_integer() and int(value) in category_range):
                problem = f"is not an integer from {category_range[0]} to {category_range[-1]}"
                raise self._create_action_error(action, problem)
        return np.minimum(np.maximum(flat_action, self._low), self._high)

    def _flatten_leaf(self, action: Any, leaf: ActionLeaf) -> np.ndarray:
        try:
            values = np.asarray(to_numpy(get_leaf(action, leaf.path)))
        except LookupError, TypeError, ValueError:
            raise self._create_action_error(action, "has the wrong structure") from None
        if values.dtype.kind not in _NUMERIC_DTYPE_KINDS:
            raise self._create_action_error(action, "is not numeric")
        shape = leaf.space.shape or ()
        # Axes of length 1 are ignored, so a scalar is valid for the shape (1,).
        if values.shape != shape and values.squeeze().shape != np.empty(shape).squeeze().shape:
            raise self._create_action_error(action, f"has the shape {values.shape}, not {shape}")
        return values.ravel()

    def _create_action_error(self, action: Any, problem: str) -> ConfigError:
        return ConfigError(
            f"{self._name} returned {action!r:.200}, which {problem}. It must return one element "
            f"of the action space {self._action_space}."
        )
