"""The error for an observation space without a fixed size, and the override that resolves it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.env import WrapperSettings


class VariableSizeError(ConfigError):
    """A part of the observation space has no fixed flat size.

    Attributes:
        problem: The sentence that names that part.
        usable_keys: The top-level keys or indices whose subspaces have a fixed size.
    """

    def __init__(
        self, message: str, problem: str = "", usable_keys: Sequence[str | int] = ()
    ) -> None:
        super().__init__(message)
        self.problem = problem
        self.usable_keys = usable_keys


def create_variable_size_error(
    problem: str, usable_keys: Sequence[str | int], wrappers: Sequence[WrapperSettings] = ()
) -> VariableSizeError:
    """Create the error, with an override that extends `wrappers`, the value of `env.wrappers`."""
    if not usable_keys:
        message = f"{problem} Add a wrapper (env.wrappers) that turns it into a Box."
        return VariableSizeError(message, problem)
    observation_filter = WrapperSettings(
        name="FilterObservation", kwargs={"filter_keys": list(usable_keys)}
    )
    wrapper_values = [
        wrapper.model_dump() if wrapper.kwargs else wrapper.name
        for wrapper in (*wrappers, observation_filter)
    ]
    override = shlex.quote(f"env.wrappers={format_value(wrapper_values)}")
    remedy = f"Add a wrapper that turns it into a Box, or train without it by passing {override}"
    return VariableSizeError(f"{problem} {remedy}", problem, usable_keys)


@contextmanager
def include_wrappers_in_remedy(wrappers: Sequence[WrapperSettings]) -> Iterator[None]:
    """Make the override in a `VariableSizeError` keep `wrappers`, the value of `env.wrappers`."""
    try:
        yield
    except VariableSizeError as error:
        raise create_variable_size_error(error.problem, error.usable_keys, wrappers) from None
