"""Callbacks that the user has passed as Python objects.

A run directory cannot store an object. The settings therefore hold a placeholder `_target_` and the
numbers among the constructor's arguments, which makes them part of the run's identity. The class
and the other arguments, which may be secrets, are only hashed with the rest of the user's code.
"""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.callbacks import INSTANCE_PREFIX, TARGET_KEY, name_callbacks
from hybrid_search.training.callbacks.base import Callback, get_constructor_arguments

type CallbackInstances = Mapping[str, Callback]
"""Callbacks by their names in the settings."""

NO_INSTANCES: CallbackInstances = MappingProxyType({})

_active_instances = ContextVar("active_instances", default=NO_INSTANCES)


def name_instances(callbacks: Sequence[Callback]) -> CallbackInstances:
    """Validate the `callbacks` argument of the Python API, and name each after its class.

    Raises:
        ConfigError: If `callbacks` is not a list of `Callback` instances.
    """
    if not isinstance(callbacks, list | tuple):
        raise ConfigError(f"callbacks={callbacks!r} must be a list, such as [MyCallback()].")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"callbacks contains {callback!r}, which is not an instance of a subclass of "
                "hybrid_search.Callback. Pass one, as in callbacks=[MyCallback()]."
            )
    # Hydra's grammar allows only ASCII in a key.
    class_names = (type(callback).__name__ for callback in callbacks)
    names = name_callbacks(name if name.isascii() else "Callback" for name in class_names)
    return dict(zip(names, callbacks, strict=True))


def format_instance_overrides(instances: CallbackInstances) -> list[str]:
    """Return the overrides that record `instances` in a run's settings."""
    overrides = []
    for name, callback in instances.items():
        overrides.append(f"callbacks.{name}.{TARGET_KEY}={INSTANCE_PREFIX}{name}")
        overrides += [
            f"callbacks.{name}.{key}={format_value(value)}"
            for key, value in get_numeric_arguments(callback).items()
        ]
    return overrides


def get_numeric_arguments(callback: Callback) -> dict[str, Any]:
    """Return the constructor's arguments that the settings record, as Python's own types."""
    return {
        key: _convert_number(value)
        for key, value in get_constructor_arguments(callback).items()
        if isinstance(value, numbers.Real) and math.isfinite(value) and key.isascii()
    }


def _convert_number(value: Any) -> float:
    if isinstance(value, bool):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


@contextmanager
def use_instances(instances: CallbackInstances) -> Iterator[None]:
    """Make `instances` the objects to which placeholder targets refer, within the block."""
    with _active_instances.set(instances):
        yield


def get_active_instances() -> CallbackInstances:
    """Return the callbacks of the innermost `use_instances` block."""
    return _active_instances.get()


def find_instance_definition(target: str) -> tuple[type, dict[str, Any]] | None:
    """Return the class and the non-numeric arguments of a placeholder's active callback, if any."""
    callback = get_active_instances().get(target.removeprefix(INSTANCE_PREFIX))
    if callback is None:
        return None
    numeric_arguments = get_numeric_arguments(callback)
    arguments = get_constructor_arguments(callback)
    return type(callback), {
        key: arguments[key] for key in arguments if key not in numeric_arguments
    }
