"""Digests of the functions and classes that a script or a notebook has defined.

Such an object has no module of its own to hash, and the rest of the script must not count. Its
digest covers its code and, transitively, the global and captured values that this code reads.
"""

import argparse
import dataclasses
import enum
import functools
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hybrid_search._utils.digests.functions import AccessPath, summarize_function
from hybrid_search._utils.digests.modules import find_module_file
from hybrid_search._utils.digests.syntax import compute_digest, get_referenced_module

_MAX_DEPTH = 40
_RUN_FIELD_NAMES = frozenset(
    {"seed", "algo", "algorithm", "run_dir", "run_name", "output_dir", "log_dir"}
)
"""The fields of a script's settings object that differ between the runs on one env."""
_SCALAR_TYPES = (bool, int, float, complex, bytes, range, slice, type(None))


class ObjectDigest(NamedTuple):
    """The result of `compute_object_digest`.

    Attributes:
        code_digest: The digest of the functions that it uses and that no module can import, or None
            if there are none.
        value_digest: The digest of those functions together with the values that they read.
        module_names: The modules that it uses. Their code is in neither digest.
        strings: The strings in it, which may be env ids.
        input_names: The strings that may name a file which it reads.
    """

    code_digest: str | None
    value_digest: str
    module_names: set[str]
    strings: set[str]
    input_names: set[str]


def compute_object_digest(value: Any, *, include_weights: bool = False) -> ObjectDigest:
    """Hash a function, a class, a Gymnasium `EnvSpec` or any other value.

    Args:
        value: The value.
        include_weights: Whether to also hash the weights of torch modules, and the arrays and torch
            modules that are attributes of a library's object, such as a trained model.
    """
    # A variable that the code modifies, such as a call counter, is state and not identity. Any of
    # the functions may modify it, so a first pass finds those variables.
    first_pass = _ObjectSerializer(modified_paths=set(), include_weights=include_weights)
    first_pass.serialize(value)
    serializer = _ObjectSerializer(first_pass.modified_paths, include_weights=include_weights)
    text = serializer.serialize(value)
    code_digests = sorted(serializer.code_digests)
    return ObjectDigest(
        code_digest=compute_digest(ascii(code_digests)) if code_digests else None,
        value_digest=compute_digest(text),
        module_names=serializer.module_names,
        strings=serializer.strings,
        input_names=serializer.input_names,
    )


def find_env_spec(env_id: str) -> Any:
    """Return the `EnvSpec` that this process has registered for `env_id`, or None."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    return registry.get(env_id.removeprefix("__main__:"))


def _is_inline(definition: type | FunctionType) -> bool:
    """Return whether the user has defined a class or a function outside a module's top level."""
    module_name = definition.__module__ or "__main__"
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    return "<" in definition.__qualname__ and find_module_file(module_name) is not None


class _ObjectSerializer:
    """Converts values to text that does not depend on the process, the machine or Python's version.

    Args:
        modified_paths: The variables to omit. Those that the serialized code modifies are added.
        include_weights: See `compute_object_digest`.
    """

    def __init__(self, modified_paths: set[AccessPath], *, include_weights: bool) -> None:
        self._include_weights = include_weights
        self.modified_paths = modified_paths
        self.code_digests: set[str] = set()
        self.strings: set[str] = set()
        self.module_names: set[str] = set()
        self.input_names: set[str] = set()
        self._visited: dict[int, object] = {}
        self._depth = 0

    def serialize(self, value: Any) -> str:
        """Return the text for `value`."""
        if self._depth > _MAX_DEPTH:
            return "..."
        self._depth += 1
        text = self._serialize_data(value) or self._serialize_object(value)
        self._depth -= 1
        return text

    def _serialize_data(self, value: Any) -> str | None:
        """Return the text for a scalar, an array or a container, and None for anything else."""
        if isinstance(value, enum.Enum):
            return self._serialize_items([value.name, value.value])
        if isinstance(value, str | PurePath):
            return self._serialize_string(str(value))
        if isinstance(value, _SCALAR_TYPES):
            return ascii(value)
        if isinstance(value, dict):
            return self._serialize_fields(value)
        if isinstance(value, list | tuple):
            return self._serialize_items(value)
        if isinstance(value, set | frozenset):
            return self._serialize_items(sorted(value, key=repr))
        if hasattr(type(value), "columns") and hasattr(type(value), "items"):
            # As one array, a DataFrame with mixed dtypes would have a Python object for each cell.
            return self._serialize_fields(dict(value.items()))
        if hasattr(type(value), "__array__"):
            with suppress(TypeError, ValueError, RuntimeError):
                return self._serialize_array(np.asarray(value))
        return None

    def _serialize_array(self, array: np.ndarray) -> str:
        if not array.dtype.hasobject:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)  # This avoids a copy.
            return f"{array.dtype}{array.shape}{compute_digest(content.data)}"
        if all(isinstance(item, str) for item in array.flat):
            return compute_digest(ascii(array.tolist()))
        return self.serialize(array.tolist())

    def _serialize_items(self, items: Iterable[Any]) -> str:
        return f"[{','.join(map(self.serialize, items))}]"

    def _serialize_fields(self, fields: Mapping[Any, Any]) -> str:
        env_fields = [field for field in list(fields.items()) if field[0] not in _RUN_FIELD_NAMES]
        return self._serialize_items(item for field in env_fields for item in field)

    def _serialize_string(self, text: str) -> str:
        """Record the module that `text` may name, and omit the project's location."""
        if module_name := get_referenced_module(text):
            self.module_names.add(module_name)
        self.strings.add(text)
        script_path = getattr(sys.modules["__main__"], "__file__", None)
        for root in (Path(script_path or ".").absolute().parent, Path.cwd()):
            if f"{text}{os.sep}".startswith(f"{root}{os.sep}"):
                return ascii(text.removeprefix(str(root)))
        return ascii(text)

    def _serialize_object(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
            return value.__name__
        name = self._get_name(value)
        if id(value) in self._visited:
            return name
        self._visited[id(value)] = value
        return name + self._serialize_items(self._iter_parts(value))

    def _get_name(self, value: Any) -> str:
        """Return a name that omits the module, since libraries move their definitions."""
        return value.__name__ if isinstance(value, type | FunctionType) else type(value).__name__

    def _iter_parts(self, value: Any) -> Iterator[Any]:
        """Yield the values that define an object."""
        if isinstance(value, type | FunctionType):
            yield from self._iter_definition_parts(value)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif inspect.ismethod(value):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif wrapped := inspect.getattr_static(value, "__wrapped__", None):
            yield wrapped  # It is a decorated function, such as one that Numba compiles.
        elif type(value).__name__ == "EnvSpec":
            yield from (value.entry_point, value.vector_entry_point, value.kwargs)
            yield from (value.max_episode_steps, value.additional_wrappers)
        else:
            yield type(value)
            if self._include_weights:
                yield from _iter_weights(value)
            for name, field_value in _iter_instance_fields(value):
                if ("self", name) not in self.modified_paths and name not in _RUN_FIELD_NAMES:
                    yield name, field_value

    def _iter_definition_parts(self, definition: type | FunctionType) -> Iterator[Any]:
        if not _is_inline(definition):
            self.module_names.add(definition.__module__)
            return
        if isinstance(definition, FunctionType):
            yield from self._iter_function_parts(definition)
            return
        self.code_digests.add(definition.__name__)
        yield definition.__bases__
        for name, member in sorted(vars(definition).items()):
            is_generated = name.startswith("__") and not _is_written_function(member)
            # The code may modify a class attribute as `NAME.count`, `cls.count` or `self.calls`.
            is_modified = any(path[-1:] == (name,) for path in self.modified_paths)
            is_state = is_modified and not isinstance(member, _SCALAR_TYPES)
            is_counter = any(
                (owner, name) in self.modified_paths for owner in _get_aliases(definition)
            )
            if not (is_generated or is_state or is_counter):
                yield name, member

    def _iter_function_parts(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        if wrapped := getattr(function, "__wrapped__", None):
            yield wrapped
            if code.co_filename != getattr(getattr(wrapped, "__code__", None), "co_filename", None):
                return  # It is the wrapper of a library's decorator.
        summary = summarize_function(code)
        self.code_digests.add(summary.digest)
        is_constructor = code.co_name in ("__init__", "__post_init__")
        self.modified_paths.update(
            path
            for path in summary.modified_paths
            if path and not (is_constructor and path[0] == "self")
        )
        self.module_names.update(summary.imported_modules)
        self.input_names.update(summary.input_names)
        yield from (summary.digest, function.__defaults__, function.__kwdefaults__)
        yield sorted(summary.strings)
        variables = _get_variables(function)
        for path in sorted(summary.read_paths, key=repr):
            is_modified = any(
                path[:size] in self.modified_paths for size in range(1, len(path) + 1)
            )
            # A call such as `physics.update()` looks like a mutation, but a module is always code.
            is_module = isinstance(variables.get(path[0]), ModuleType)
            if path[0] in variables and (is_module or not is_modified):
                yield self._resolve_path(variables[path[0]], path[1:])

    def _resolve_path(self, value: Any, items: AccessPath) -> Any:
        """Follow attributes and keys as far as that is possible without running the user's code."""
        for item in items:
            if isinstance(value, ModuleType):
                self.module_names.add(value.__name__)
                if find_module_file(value.__name__) is None and value.__name__ != "__main__":
                    return value
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            if isinstance(value, type) or item not in fields:
                break
            if isinstance(value, ModuleType) and not isinstance(fields[item], ModuleType):
                break
            value = fields[item]
        return value


def _get_aliases(definition: type) -> tuple[str, ...]:
    """Return the names under which methods assign to their class's attributes."""
    return definition.__name__, "cls"


def _is_written_function(member: Any) -> bool:
    """Return whether `member` is a function that neither Python nor `dataclass` has generated."""
    if not isinstance(member, FunctionType) or not _is_inline(member):
        return False
    code = inspect.unwrap(member).__code__
    return not code.co_name.startswith("__annotate") and "__create_fn__" not in code.co_qualname


def _get_variables(function: FunctionType) -> dict[str, Any]:
    """Return the global and captured variables that a function can read."""
    code = function.__code__
    local_names = {*code.co_varnames, *code.co_cellvars}
    variables = {
        name: value for name, value in function.__globals__.items() if name not in local_names
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    return variables


def _iter_weights(value: Any) -> Iterator[Any]:
    """Yield a torch module's tensors, or the arrays and torch modules among other attributes."""
    module_class = getattr(sys.modules.get("torch.nn"), "Module", ())
    if isinstance(value, module_class):
        yield from (tensor.cpu() for tensor in value.state_dict().values())
    elif not any(_iter_instance_fields(value)):
        for _, attribute in sorted(getattr(value, "__dict__", {}).items()):
            if isinstance(attribute, (np.ndarray, module_class)):
                yield attribute


def _iter_instance_fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a record or of an instance of the user's class. Others are opaque."""
    value_type = type(value)
    if dataclasses.is_dataclass(value_type):
        for field in dataclasses.fields(value_type):
            yield field.name, getattr(value, field.name, None)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif (
        isinstance(value, argparse.Namespace | SimpleNamespace)
        or _is_inline(value_type)
        or find_module_file(value_type.__module__)
    ):
        yield from sorted(getattr(value, "__dict__", {}).items())
