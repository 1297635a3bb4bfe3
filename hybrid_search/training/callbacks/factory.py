"""Creates the user's callbacks from the `callbacks` setting. Only training calls this."""

from typing import Any

from hybrid_search._utils.call_arguments import convert_kwargs
from hybrid_search._utils.imports import import_user_object
from hybrid_search.envs.factory import validate_call_signature
from hybrid_search.errors import ConfigError
from hybrid_search.settings.callbacks import (
    INSTANCE_PREFIX,
    TARGET_KEY,
    CallbackEntries,
    split_target,
)
from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.callbacks.instances import (
    CallbackInstances,
    get_active_instances,
    get_numeric_arguments,
)

_HOOK_NAMES = [name for name in vars(Callback) if name.startswith("on_")]


def create_callbacks(entries: CallbackEntries) -> CallbackInstances:
    """Import and construct the callback of each entry, or look up its Python object.

    Args:
        entries: The `callbacks` setting, with secrets resolved.

    Raises:
        ConfigError: If an entry is invalid, or its Python object was not passed.
    """
    entries = entries or {}
    for name in get_active_instances().keys() - entries.keys():
        raise ConfigError(f"an override of `callbacks` removes the callback {name}. Remove it.")
    callbacks = {name: _create_callback(name, entry) for name, entry in entries.items()}
    for name, callback in callbacks.items():
        _validate_methods(name, type(callback))
    return callbacks


def _create_callback(name: str, entry: dict[str, Any]) -> Callback:
    kwargs = dict(entry)
    target = kwargs.pop(TARGET_KEY)
    if target.startswith(INSTANCE_PREFIX):
        return _get_instance(name, kwargs)
    setting = f"callbacks.{name}.{TARGET_KEY}={target}"
    module_name, class_name = split_target(target)
    if not module_name:
        raise ConfigError(f"{setting} names no module. Write it as my_module.{class_name}.")
    callback_class = import_user_object(f"{module_name}:{class_name}", setting)
    if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
        raise ConfigError(f"{setting} is not a subclass of hybrid_search.Callback.")
    validate_call_signature(callback_class, (), kwargs, setting)
    return callback_class(**convert_kwargs(callback_class, kwargs, f"callbacks.{name}"))


def _get_instance(name: str, recorded_arguments: dict[str, Any]) -> Callback:
    """Return the Python object of a placeholder entry, which no override may have changed."""
    callback = get_active_instances().get(name)
    if callback is None:
        raise ConfigError(
            f"callbacks.{name} was passed as a Python object, which a run directory cannot store. "
            "Make the call in Python, with the same `callbacks`."
        )
    if recorded_arguments != get_numeric_arguments(callback):
        raise ConfigError(
            f"callbacks.{name} has the settings {recorded_arguments}, but the Python object was "
            f"constructed with other arguments. To override them, give a {TARGET_KEY} instead."
        )
    return callback


def _validate_methods(name: str, callback_class: type[Callback]) -> None:
    """Reject methods that would silently never be called."""
    for method_name in dir(callback_class):
        is_method = callable(getattr(callback_class, method_name, None))
        if is_method and method_name.startswith("on_") and method_name not in _HOOK_NAMES:
            raise ConfigError(
                f"the callback {name} defines {method_name}, which is not a hook. Rename it. The "
                f"hooks are {', '.join(_HOOK_NAMES)}."
            )
    saves_state = callback_class.state_dict is not Callback.state_dict
    loads_state = callback_class.load_state_dict is not Callback.load_state_dict
    if saves_state != loads_state:
        raise ConfigError(
            f"the callback {name} defines only one of state_dict and load_state_dict. Define both."
        )
