"""The registry of the algorithms that `algo.name` can name."""

import functools
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from hybrid_search._utils.imports import import_user_module
from hybrid_search.algorithms.base import Algorithm
from hybrid_search.errors import ConfigError

ENTRY_POINT_GROUP = "hybrid_search.algorithms"
ALGORITHMS: dict[str, type[Algorithm]] = {}


def register[A: type[Algorithm]](name: str) -> Callable[[A], A]:
    """Return a class decorator that registers an algorithm under `name`.

    A module may register a name again, because notebooks redefine their classes. The decorator
    raises a `ConfigError` if another module has registered the name.
    """

    def register_class(algorithm_class: A) -> A:
        registered_module = ALGORITHMS.get(name, algorithm_class).__module__
        if registered_module != algorithm_class.__module__:
            raise ConfigError(
                f"{algorithm_class.__module__} registers the algorithm {name!r}, which "
                f"{registered_module} has already registered. Choose another name."
            )
        ALGORITHMS[name] = algorithm_class
        return algorithm_class

    return register_class


@functools.cache
def load_plugins() -> list[Path]:
    """Import the algorithms of installed packages, and return their `conf` directories."""
    modules = [entry_point.load() for entry_point in entry_points(group=ENTRY_POINT_GROUP)]
    return [Path(module.__file__).with_name("conf") for module in modules]


def find_algorithm(reference: str) -> type[Algorithm]:
    """Return the algorithm class for a value of `algo.name`.

    Args:
        reference: A registered name, or `module:name` to import the module first.

    Raises:
        ConfigError: If the module cannot be imported or the name is not registered.
    """
    module_name, _, name = reference.rpartition(":")
    if module_name:
        import_user_module(module_name, f"algo.name={reference}")
    load_plugins()
    if name not in ALGORITHMS:
        raise ConfigError(
            f"algo.name={reference} is not registered. Use one of {', '.join(ALGORITHMS)}, "
            "or module:name to import your own first."
        )
    return ALGORITHMS[name]
