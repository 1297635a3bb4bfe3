"""Reduces Numba's long compilation errors to a line of the user's code and a cause."""

import linecache
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from numba import types

from hybrid_search.errors import ConfigError

_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
_SOURCE_LOCATION_PATTERN = re.compile(
    r'File "(.+?)", line (\d+)|"(.+?\.py)" \((\d+)\)| at (\S+\.py) \((\d+)\)'
)
_BOILERPLATE_PREFIXES = ("Failed in ", "During:", "File ", "def ", "^", "<source", "Pass ")
_SUPPORTED_FEATURES_URL = "https://numba.readthedocs.io/en/stable/reference/numpysupported.html"
_MAX_CAUSE_LENGTH = 300


def format_source_location(function: Any) -> str:
    """Return `file.py:line` for the definition of a Python function."""
    code = function.__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def compile_env_function(
    role: str, dispatcher: Any, argument_types: tuple, source_files: Collection[str]
) -> None:
    """Compile one function of a compiled env, and check its return type.

    Args:
        role: "reset", "step" or "observe".
        dispatcher: The function's Numba dispatcher.
        argument_types: The Numba type of each of its parameters.
        source_files: The user's files. An error is reported at its innermost line in one of them.

    Raises:
        ConfigError: If the function cannot be compiled, or returns the wrong type for its role.
    """
    try:
        dispatcher.compile(argument_types)
    except Exception as error:  # Numba also raises exceptions that are not a `NumbaError`.
        raise _create_compilation_error(dispatcher.py_func, str(error), source_files) from None

    return_type = dispatcher.overloads[argument_types].signature.return_type
    if role == "step":
        is_valid = _is_scalar_pair(return_type)
        expected_result = "(reward, terminated)"
    else:
        is_valid = return_type == types.none
        expected_result = "None"
    if not is_valid:
        raise ConfigError(
            f"{format_source_location(dispatcher.py_func)}: {role} returns {return_type}. It must "
            f"modify its arrays in place, and return {expected_result}."
        )


def _is_scalar_pair(numba_type: Any) -> bool:
    is_pair = isinstance(numba_type, types.BaseTuple) and len(numba_type) == 2
    scalar_type = types.Number | types.Boolean
    return is_pair and all(isinstance(item_type, scalar_type) for item_type in numba_type)


def _create_compilation_error(
    function: Any, numba_message: str, source_files: Collection[str]
) -> ConfigError:
    """Create a three-line error: the location and cause, the source line, and a link."""
    numba_message = _ANSI_COLOR_PATTERN.sub("", numba_message)
    filename, line_number = _find_error_location(function, numba_message, source_files)
    cause = _extract_cause(numba_message)[:_MAX_CAUSE_LENGTH].rstrip(".")
    return ConfigError(
        f"{filename}:{line_number} cannot be compiled: {cause}.\n"
        f"    {linecache.getline(filename, line_number).strip()}\n"
        f"What Numba supports: {_SUPPORTED_FEATURES_URL}"
    )


def _find_error_location(
    function: Any, numba_message: str, source_files: Collection[str]
) -> tuple[str, int]:
    """Return the innermost file and line of the user's code, or else those of `function`."""
    filenames_by_path = {Path(filename).absolute().resolve(): filename for filename in source_files}
    # Numba lists the innermost location first.
    for match in _SOURCE_LOCATION_PATTERN.finditer(numba_message):
        reported_filename, line_number = filter(None, match.groups())
        filename = filenames_by_path.get(Path(reported_filename).absolute().resolve())
        if filename:
            return filename, int(line_number)
    return function.__code__.co_filename, function.__code__.co_firstlineno


def _extract_cause(numba_message: str) -> str:
    """Return the first informative line of a Numba error message."""
    stripped_lines = [line.strip() for line in numba_message.splitlines()]
    lines = [line for line in stripped_lines if line and not line.startswith(_BOILERPLATE_PREFIXES)]
    if not lines:
        return "unknown"
    if lines[0].startswith("No implementation of function") and len(lines) > 1:
        return f"Numba has no {lines[1].removeprefix('>>> ')}"
    return lines[0]
