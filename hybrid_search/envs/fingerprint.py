"""Fingerprints that identify an env by its spaces, its behaviour and the code that built it.

Fingerprints are stored with runs. A change to what is hashed here makes every stored run appear to
belong to a different env.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any, TypedDict

import numpy as np

from hybrid_search._utils.digests.syntax import compute_digest
from hybrid_search._utils.imports import is_installed

# Another processor may round an env's arithmetic differently, so traces are compared with
# tolerances: one relative to the range of each column, and one relative to each value.
_RANGE_TOLERANCE = 1e-4
_VALUE_TOLERANCE = 1e-12
_MAX_CONTAINER_DEPTH = 4
# `co_consts` lacks small integers, and from Python 3.15 also None, True and False.
_CONSTANT_OPCODES = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
# A run records the versions of these packages in any case.
_SKIPPED_PACKAGES = ("gymnasium", "hybrid_search")


class Fingerprint(TypedDict):
    """The stored identity of an env.

    Attributes:
        spaces: A digest of the observation and action spaces.
        time_limit: The env's time limit in steps, if it has one.
        factory: A digest of the closure signature, if the env came from a Python factory.
        trace: The env's responses to fixed seeds and actions, unless it ignores its seed.
    """

    spaces: str
    time_limit: int | None
    factory: str | None
    trace: list[list[float]] | None


def describe_difference(
    stored: Fingerprint, current: Fingerprint, *, ignore_factory: bool = False
) -> str | None:
    """Describe how the env of `current` differs from the env of `stored`.

    Args:
        stored: The fingerprint of a stored run.
        current: The fingerprint to compare with it.
        ignore_factory: Whether to compare only behaviour, after the user has accepted an edit.

    Returns:
        A clause for an error message, or None if the fingerprints match.
    """
    if stored["spaces"] != current["spaces"]:
        return "its spaces differ"
    if stored["time_limit"] != current["time_limit"]:
        return f"its time limit is {current['time_limit']}, not {stored['time_limit']}"
    if stored["factory"] != current["factory"] and not ignore_factory:
        return "its factory refers to different names or values"
    if (
        stored["trace"]
        and current["trace"]
        and _do_traces_differ(stored["trace"], current["trace"])
    ):
        return "the same seeds and actions give different observations or rewards"
    return None


def _do_traces_differ(stored: list[list[float]], current: list[list[float]]) -> bool:
    """Compare the common prefix, since the length of a trace depends on the machine's speed."""
    step_count = min(len(stored), len(current))
    expected = np.array(stored[:step_count])
    actual = np.array(current[:step_count])
    tolerance = _RANGE_TOLERANCE * np.ptp(expected, axis=0) + _VALUE_TOLERANCE * np.abs(expected)
    return bool((np.abs(actual - expected) > tolerance).any())


def get_closure_signature(factory: Callable) -> dict[str, str]:
    """Collect the names, constants and captured values that distinguish two factories.

    Args:
        factory: A function, lambda, bound method, `functools.partial`, class or callable object.

    Returns:
        A `repr` or a digest for the path of each value that the factory refers to.
    """
    return dict(_iter_signature_entries(factory, path="", depth=0))


def _iter_signature_entries(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    children: Mapping[Any, Any] = {}
    if isinstance(value, str | bytes | int | float | np.generic | Path | None):
        yield path, repr(value)
    elif isinstance(value, np.ndarray):
        yield path, repr(value.shape) if value.dtype.hasobject else compute_digest(value.tobytes())
    elif isinstance(value, tuple | list | dict):
        if depth < _MAX_CONTAINER_DEPTH:
            yield path, _compute_container_digest(value, depth)
    elif isinstance(value, functools.partial):
        yield from _iter_signature_entries(value.func, path, depth)
        children = dict(enumerate(value.args)) | value.keywords
    elif isinstance(value, CodeType):
        # The bytecode itself is left out, because it changes with the Python version.
        children = {"names": value.co_names, "constants": _get_constants(value)}
    elif inspect.isfunction(value) and depth == 0:
        yield from _iter_signature_entries(value.__code__, path, depth)
        closure = inspect.getclosurevars(value)
        defaults = (value.__defaults__, value.__kwdefaults__)
        children = {**closure.globals, **closure.nonlocals, "defaults": defaults}
    elif inspect.ismethod(value) and depth == 0:
        yield from _iter_signature_entries(value.__func__, path, depth)
        children = getattr(value.__self__, "__dict__", {})
    elif hasattr(value, "__qualname__"):
        yield path, value.__qualname__
    elif not inspect.ismodule(value):
        yield path, type(value).__qualname__
        # Attributes count only if the factory itself is the object, and not for nested objects.
        if depth == 0:
            children = getattr(value, "__dict__", {})
    for name, child in children.items():
        yield from _iter_signature_entries(child, f"{path}/{name}", depth + 1)


def _compute_container_digest(container: tuple | list | dict, depth: int) -> str:
    """Hash a container as one entry, so that a list that the factory appends to changes whole."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    entries = [
        entry
        for key, item in items
        for entry in _iter_signature_entries(item, repr(key), depth + 1)
    ]
    return compute_digest(repr(sorted(entries)))


def _get_constants(code: CodeType) -> list[Any]:
    return [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in _CONSTANT_OPCODES
    ]


def get_module_versions(module_names: Iterable[str]) -> dict[str, str]:
    """Identify the version of each imported module.

    Args:
        module_names: The names of modules in `sys.modules`.

    Returns:
        For an installed module, its distribution's name and version. For a module that the user
        can edit, its name and a digest of its source file.
    """
    versions = {}
    for module_name in module_names:
        package = module_name.partition(".")[0]
        if package in _SKIPPED_PACKAGES:
            continue
        source_path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
        with suppress(OSError, metadata.PackageNotFoundError):
            if is_installed(source_path):
                distribution = _get_distribution_name(package)
                versions[distribution] = metadata.version(distribution)
            else:
                versions[module_name] = f"source {compute_digest(source_path.read_bytes())}"
    return versions


@functools.cache
def _get_distribution_name(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.distribution(package).name
    return metadata.packages_distributions().get(package, [package])[0]
