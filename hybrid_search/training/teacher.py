"""The function that `init_from` names, which may be a callable that no module can import."""

import os
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from hybrid_search._utils.imports import import_user_object
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import quote_string

if TYPE_CHECKING:  # A finished run is reported without importing NumPy or Gymnasium.
    from hybrid_search.rollouts.function_policy import PolicyFunction

type InitFrom = str | os.PathLike[str] | PolicyFunction
"""The `init_from` argument of the Python API."""

CALLABLE_PREFIX = "callable:"
"""Starts the value of `init_from` that names an entry of `TEACHERS`."""

TEACHERS: dict[str, PolicyFunction] = {}
"""The callables that the Python API has received in this process, by their `init_from` value."""


def register_init_from(init_from: InitFrom | None) -> list[str]:
    """Return the overrides for the Python API's `init_from`, and register it if it is a callable.

    Raises:
        ConfigError: If `init_from` is neither a path, a reference nor a callable.
    """
    if init_from is None:
        return []
    if callable(init_from):
        init_from = _register_teacher(init_from)
    if not isinstance(init_from, str | os.PathLike):
        raise ConfigError(
            f"init_from has the type {type(init_from).__name__}. Pass a run directory, or a "
            "function or method that takes an observation and returns an action."
        )
    return [f"init_from={quote_string(os.fspath(init_from))}"]


def _register_teacher(function: PolicyFunction) -> str:
    """Return the reference that imports `function`, or else its new key in `TEACHERS`."""
    from hybrid_search.rollouts.function_policy import find_reset_function, get_function_name

    name = get_function_name(function)
    module_name = getattr(function, "__module__", "__main__")
    if module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is function:
        return f"{module_name}:{name}"
    reference = CALLABLE_PREFIX + re.sub(r"\W", "_", name)
    TEACHERS[reference] = function
    if reset_function := find_reset_function(function):
        reset_function()  # Its attributes are hashed, and an earlier episode must not affect them.
    return reference


def find_inline_teacher(reference: str) -> PolicyFunction | None:
    """Return the teacher if this process has it and no module can import it, or else None."""
    if reference.startswith("__main__:"):
        with suppress(ConfigError):
            return import_user_object(reference, "init_from")
    return TEACHERS.get(reference)


def load_teacher(reference: str) -> PolicyFunction:
    """Return the function that a value of `init_from` names.

    Raises:
        ConfigError: If it cannot be imported, or cannot be called with an observation.
    """
    from hybrid_search.rollouts.function_policy import load_policy_function

    if reference.startswith(CALLABLE_PREFIX) and reference not in TEACHERS:
        raise ConfigError(
            f"init_from={reference} was a callable in Python, which this process does not have. "
            "Repeat the Python call, or put the function in a module and use module:function."
        )
    return load_policy_function(TEACHERS.get(reference, reference), "init_from")
