"""Copies a user's functions with every value that they can read, and hashes the copies.

Numba compiles globals into machine code as constants, but invalidates its cache only when the
function's own file changes. A frozen copy can read nothing that its hash does not cover, so machine
code that is cached under that hash is never stale.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from hybrid_search._kernels.checked_compiler import CheckedCompiler

_NUMBA_SUPPORTED_PACKAGES = {
    "_operator",
    "builtins",
    "cmath",
    "math",
    "numba",
    "numpy",
    "operator",
    "random",
}
_JIT_OPTIONS: dict[str, Any] = {
    "boundscheck": True,
    "error_model": "numpy",
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": CheckedCompiler,
}
_HASH_LENGTH = 24


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _get_library_name(value: Any) -> str | None:
    """Return the qualified name of `value` if it belongs to a package that Numba implements."""
    name = str(getattr(value, "__name__", ""))
    is_module = inspect.ismodule(value)
    module_name = name if is_module else str(getattr(value, "__module__", ""))
    if module_name.partition(".")[0] not in _NUMBA_SUPPORTED_PACKAGES:
        return None
    # An instance of a library's class, such as a `cfunc`, has the library's `__module__` too.
    if is_module or getattr(sys.modules.get(module_name), name, None) is value:
        return f"{module_name}.{name}"
    return None


class FunctionFreezer:
    """Makes self-contained Numba copies of functions, and computes one hash for all of them.

    Attributes:
        unhashable_values: Values that are hashed by their `id` alone. If there are any, the hash is
            valid only in this process, and the machine code must not be cached on disk.
        source_files: The files that define the frozen functions.
    """

    def __init__(self) -> None:
        """Start with no functions."""
        self._digest = hashlib.sha256(np.__version__.encode())
        self._dispatchers: dict[FunctionType, Any] = {}
        self.unhashable_values: list[object] = []
        self.source_files: set[str] = set()

    def update_hash(self, *values: object) -> None:
        """Add the `repr` of `values` to the hash."""
        self._digest.update(repr(values).encode())

    def freeze_function(self, function: Any) -> Any:
        """Copy a function with its globals, closure and defaults, and add them to the hash.

        Args:
            function: A Python function or a Numba dispatcher. The functions that it calls are
                frozen and compiled too, so they need no decorator.

        Returns:
            A Numba dispatcher for the copy, which compiled code can call.
        """
        function = getattr(function, "py_func", function)
        if function in self._dispatchers:
            self.update_hash(list(self._dispatchers).index(function))
            return self._dispatchers[function]

        code = function.__code__
        frozen_globals = {"__name__": __name__}
        frozen_cells = tuple(CellType() for _ in code.co_freevars)
        frozen_function = FunctionType(code, frozen_globals, closure=frozen_cells)
        # Registering the copy before its globals are filled in ends a recursion.
        self._dispatchers[function] = numba.njit(**_JIT_OPTIONS)(frozen_function)
        self.source_files.add(code.co_filename)

        code_objects = list(_iterate_code_objects(code))
        for code_object in code_objects:
            self._hash_code(code_object)
        names = sorted({name for code_object in code_objects for name in code_object.co_names})
        frozen_globals |= self._freeze_namespace(function.__globals__, names)
        frozen_function.__defaults__ = self._freeze_value(function.__defaults__, names)
        for frozen_cell, cell in zip(frozen_cells, function.__closure__ or (), strict=True):
            frozen_cell.cell_contents = self._freeze_value(cell.cell_contents, names)
        return self._dispatchers[function]

    def finalize_hash(self) -> str:
        """Return the hash, after adding it to the qualified name of every frozen function.

        Machine code is linked by symbol name, so different functions must have different names.
        """
        content_hash = self._digest.hexdigest()[:_HASH_LENGTH]
        for index, dispatcher in enumerate(self._dispatchers.values()):
            function = dispatcher.py_func
            function.__qualname__ = f"{content_hash}_{index}.{function.__name__}"
        return content_hash

    def _hash_code(self, code: CodeType) -> None:
        """Add one code object to the hash, without its nested code and its line numbers."""
        constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
        self.update_hash(code.co_code, code.co_exceptiontable, constants, code.co_names)
        self.update_hash(code.co_varnames, code.co_argcount)

    def _freeze_namespace(
        self,
        namespace: dict[str, Any],
        names: list[str],
        parent_modules: tuple[ModuleType, ...] = (),
    ) -> dict[str, Any]:
        """Freeze the entries of `namespace` that `names` lists."""
        defined_names = [name for name in names if name in namespace]
        self.update_hash(defined_names)
        return {
            name: self._freeze_value(namespace[name], names, parent_modules)
            for name in defined_names
        }

    def _freeze_value(
        self, value: Any, names: list[str], parent_modules: tuple[ModuleType, ...] = ()
    ) -> Any:
        """Add a value to the hash, and return it, or a copy if it is mutable.

        Args:
            value: A value that a frozen function can read.
            names: The names in that function's code, which are all that it can read from a module.
            parent_modules: The modules through which `value` was reached, to detect import cycles.
        """
        if isinstance(value, int | float | complex | str | bytes | np.generic | np.dtype | None):
            enum_value = getattr(value, "value", None)
            self.update_hash(type(value), value, enum_value)
            return value
        if isinstance(value, np.ndarray):
            self.update_hash(value.dtype, value.shape)
            self._digest.update(value.tobytes())
            return value.copy()
        if isinstance(value, tuple):
            self.update_hash(len(value), getattr(value, "_fields", None))
            items = [self._freeze_value(item, names, parent_modules) for item in value]
            return getattr(value, "_make", tuple)(items)
        if library_name := _get_library_name(value):
            self.update_hash(library_name)
            return value
        if isinstance(value, FunctionType | Dispatcher):
            return self.freeze_function(value)
        if isinstance(value, ModuleType):
            frozen_module = ModuleType(value.__name__)
            if value not in parent_modules:
                attributes = self._freeze_namespace(vars(value), names, (*parent_modules, value))
                vars(frozen_module).update(attributes)
            return frozen_module
        self.update_hash(id(value))
        self.unhashable_values.append(value)
        return value
