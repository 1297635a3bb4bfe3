"""Dynamic imports of the user's code and of optional dependencies."""

import functools
import importlib
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from hybrid_search.errors import ConfigError

_INSTALL_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to Python or to an installed package, and not to the user."""
    return bool(_INSTALL_DIRECTORIES.intersection(path.parts)) or any(
        map(path.is_relative_to, _get_library_directories())
    )


@functools.cache
def _get_library_directories() -> list[str]:
    return [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def add_cwd_to_sys_path() -> None:
    """Make the working directory importable.

    `python -m` does so, but a console script or a notebook may not.
    """
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)


def import_user_module(name: str, setting: str) -> ModuleType:
    """Import a module that a setting names, also from the working directory.

    Args:
        name: The dotted module name.
        setting: The setting that holds the name, for error messages.

    Returns:
        The module.

    Raises:
        ConfigError: If `name` is malformed or the module does not exist.
    """
    add_cwd_to_sys_path()
    if not all(component.isidentifier() for component in name.split(".")):
        raise ConfigError(f"{setting}: {name!r} is not a module name. Write it as in `import`.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its imports failed.
        raise ConfigError(
            f"{setting}: there is no module {name!r}. "
            "Run from the directory that contains it, or add that directory to PYTHONPATH."
        ) from None


def is_function_reference(source: str | os.PathLike[str]) -> bool:
    """Return whether `source` has the form `module:name`, and is not an existing path."""
    module_name, _, attribute_path = os.fspath(source).partition(":")
    names = [*module_name.split("."), *attribute_path.split(".")]
    return all(map(str.isidentifier, names)) and not Path(source).exists()


def import_user_object(reference: str, setting: str) -> Any:
    """Import the object that a `module:name` reference names.

    Args:
        reference: The reference, such as `my_envs:make_env` or `my_agent:model.predict`.
        setting: The setting that holds the reference, for error messages.

    Returns:
        The module's attribute.

    Raises:
        ConfigError: If the module or the attribute does not exist.
    """
    module_name, _, attribute_path = reference.partition(":")
    attribute: Any = import_user_module(module_name, setting)
    for attribute_name in attribute_path.split("."):
        attribute = getattr(attribute, attribute_name, None)
        if attribute is None:
            raise ConfigError(
                f"{setting}: {module_name} has no {attribute_path!r}. Check the spelling."
            )
    return attribute


def import_extra(module_name: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module_name: The module to import.
        extra: The package extra that installs it.
        feature: What requires it, as the subject of the error message.

    Returns:
        The module.

    Raises:
        ConfigError: If the module or one of its dependencies is not installed.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{feature} needs {error.name}, which is not installed. "
            f"In the hybrid-search directory, run: pip install '.[{extra}]'"
        ) from None
