"""Converts arguments from YAML, which has only lists, to the types that a callable expects.

A list follows the parameter's annotation and, where that leaves the type open, its default. A
marker such as `{_tuple_: [8, 8]}` states the type where the parameter has neither.
"""

import inspect
import sys
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAliasType, get_args, get_origin

import numpy as np
import numpy.typing as npt

from hybrid_search.errors import ConfigError

_MARKERS = ("_list_", "_tuple_", "_array_", "_tensor_")
_DTYPE_KEY = "dtype"
_SEQUENCE_TYPES = (list, tuple, np.ndarray, set, frozenset)
# For annotations whose names a module imports only under `TYPE_CHECKING`.
_FALLBACK_NAMES = {
    **{name: getattr(typing, name) for name in ("Optional", "Sequence", "Mapping", "Any")},
    "np": np,
    "numpy": np,
    "npt": npt,
    "ndarray": np.ndarray,
    "NDArray": npt.NDArray,
}


def get_signature(target: Callable) -> inspect.Signature:
    """Return the signature of a function or a class, even if an annotation cannot be evaluated.

    A class's `__init__` is read directly, since Gymnasium's generic classes hide it behind
    `__new__`.
    """
    if inspect.isclass(target):
        if target.__init__ is object.__init__:
            return inspect.Signature()
        target = partial(target.__init__, None)
    return inspect.signature(target, annotation_format=Format.FORWARDREF)


def convert_kwargs(
    target: Callable | None,
    kwargs: Mapping[str, Any],
    setting: str,
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Convert the lists in `kwargs`, at any depth, to the types that `target` expects.

    Args:
        target: The function or class that will be called, or None to apply only the markers.
        kwargs: The keyword arguments from the settings. They are not modified.
        setting: The setting that holds `kwargs`, such as `env.kwargs`, for error messages.
        defaults: Values that replace the defaults in the signature of `target`.

    Returns:
        The keyword arguments for `target`.

    Raises:
        ConfigError: If a marker is malformed, or a list does not fit its type.
    """
    declarations = dict(reversed(list(_iter_declarations(target)))) if target else {}
    defaults = defaults if target and defaults else {}
    converted_kwargs = {}
    for name, value in kwargs.items():
        annotation, default = declarations.get(name, (None, None))
        default = defaults.get(name, default)
        try:
            converted_kwargs[name] = _convert_value(value, annotation, default)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{setting}.{name}={value} cannot be converted: {error}") from None
    return converted_kwargs


def _iter_declarations(target: Callable) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield each parameter's name with its annotation and default.

    A constructor with `**kwargs` is followed by those of its base classes, which receive them.
    """
    owners = [target]
    if inspect.isclass(target):
        owners = [base for base in target.__mro__ if "__init__" in vars(base)]
    for owner in owners:
        try:
            parameters = get_signature(owner).parameters.values()
        except ValueError:  # An extension type may have no signature.
            return
        function = owner.func if isinstance(owner, partial) else owner
        module = sys.modules.get(getattr(function, "__module__", ""))
        namespace = _FALLBACK_NAMES | getattr(module, "__dict__", {})
        for parameter in parameters:
            annotation = _evaluate_annotation(parameter.annotation, namespace)
            yield parameter.name, (annotation, parameter.default)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return


def _evaluate_annotation(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate a string or a forward reference. The result is None if that fails."""
    try:
        if isinstance(annotation, str):
            annotation = ForwardRef(annotation)
        if isinstance(annotation, ForwardRef):
            return annotation.evaluate(globals=namespace, format=Format.FORWARDREF)
    except Exception:  # An annotation is an arbitrary expression.
        return None
    return annotation


def _iter_alternatives(annotation: Any) -> Iterator[tuple[type, tuple[Any, ...]]]:
    """Yield the class and the type arguments of each member of a union, with aliases expanded."""
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin is types.UnionType:
        for member in arguments:
            yield from _iter_alternatives(member)
    elif origin is typing.Annotated:
        yield from _iter_alternatives(arguments[0])
    elif isinstance(origin, TypeAliasType):
        for alias_class, alias_arguments in _iter_alternatives(origin.__value__):
            yield alias_class, arguments or alias_arguments
    elif isinstance(origin, type):
        yield origin, arguments


def _is_tensor_class(candidate: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(candidate, torch.Tensor)


def _select_sequence_class(annotation: Any, default: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the class to which a list is converted, and the annotation's type arguments."""
    alternatives = list(_iter_alternatives(annotation))
    concrete_alternatives = [
        (candidate, arguments)
        for candidate, arguments in alternatives
        if issubclass(candidate, _SEQUENCE_TYPES) or _is_tensor_class(candidate)
    ]
    for preferred_class in (type(default), list, object):
        for candidate, arguments in concrete_alternatives:
            if preferred_class in (candidate, object):
                return candidate, arguments
    # An abstract class such as `Sequence[T]` gives only the type of the items.
    item_arguments = next((arguments for _, arguments in alternatives if len(arguments) == 1), ())
    is_sequence_default = isinstance(default, _SEQUENCE_TYPES) or _is_tensor_class(type(default))
    return (type(default) if is_sequence_default else list), item_arguments


def _convert_value(value: Any, annotation: Any, default: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() & _MARKERS:
            return _apply_marker(value)
        return _convert_dict(value, annotation, default)
    if not isinstance(value, list):
        return value

    sequence_class, arguments = _select_sequence_class(annotation, default)
    if issubclass(sequence_class, np.ndarray):
        return _create_array(value, _find_dtype(arguments), default)
    if _is_tensor_class(sequence_class):
        return _create_tensor(value, None, default)
    items = _convert_items(value, arguments, default)
    is_named_tuple = hasattr(sequence_class, "_fields")
    return sequence_class(*items) if is_named_tuple else sequence_class(items)


def _convert_dict(value: dict[Any, Any], annotation: Any, default: Any) -> dict[Any, Any]:
    item_annotation = None
    for candidate, arguments in _iter_alternatives(annotation):
        if issubclass(candidate, Mapping) and arguments:
            item_annotation = arguments[-1]
    item_defaults = default if isinstance(default, Mapping) else {}
    return {
        key: _convert_value(item, item_annotation, item_defaults.get(key))
        for key, item in value.items()
    }


def _convert_items(items: list[Any], arguments: tuple[Any, ...], default: Any) -> list[Any]:
    """Convert each item by its own annotation and default or, if it has none, by the last ones."""
    annotations = [argument for argument in arguments if argument is not ...] or [None]
    has_default_items = isinstance(default, list | tuple | set | frozenset) and default
    item_defaults = list(default) if has_default_items else [None]
    return [
        _convert_value(
            item,
            annotations[min(index, len(annotations) - 1)],
            item_defaults[min(index, len(item_defaults) - 1)],
        )
        for index, item in enumerate(items)
    ]


def _find_dtype(arguments: tuple[Any, ...]) -> type | None:
    """Return the concrete scalar type among the type arguments of an array annotation."""
    for argument in arguments:
        if argument in np.sctypeDict.values():
            return argument
        if get_origin(argument) is np.dtype:
            return _find_dtype(get_args(argument))
    return None


def _create_array(items: list[Any], dtype: Any, default: Any) -> np.ndarray:
    """Create an array. Only a floating-point default sets the dtype, so no value is truncated."""
    if dtype is None and isinstance(default, np.ndarray) and default.dtype.kind == "f":
        dtype = default.dtype
    return np.array(items, dtype)


def _create_tensor(items: list[Any], dtype: str | None, default: Any) -> Any:
    import torch

    if dtype:
        return torch.from_numpy(np.array(items, dtype))
    is_float_default = isinstance(default, torch.Tensor) and default.is_floating_point()
    return torch.tensor(items, dtype=default.dtype if is_float_default else None)


def _apply_marker(value: dict[str, Any]) -> Any:
    marker = next(key for key in value if key in _MARKERS)
    items = value[marker]
    accepted_keys = {marker} if marker in ("_list_", "_tuple_") else {marker, _DTYPE_KEY}
    if not isinstance(items, list) or value.keys() - accepted_keys:
        raise ValueError(
            f"write {{{marker}: [ITEMS]}}. Only _array_ and _tensor_ take another key, "
            f"{_DTYPE_KEY}."
        )
    if marker == "_array_":
        return _create_array(items, value.get(_DTYPE_KEY), default=None)
    if marker == "_tensor_":
        return _create_tensor(items, value.get(_DTYPE_KEY), default=None)
    items = _convert_items(items, arguments=(), default=None)
    return tuple(items) if marker == "_tuple_" else items
