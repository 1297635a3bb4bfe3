"""Settings that are read from environment variables, as in `env.kwargs.password=${oc.env:PW}`.

In a free-text setting, such a value remains an unresolved interpolation in everything that is
stored or displayed. It is resolved only where it is used.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hybrid_search._utils.secrets import register_secret
from hybrid_search.errors import ConfigError

if TYPE_CHECKING:  # Most runs have no interpolations, so their workers need not import OmegaConf.
    from omegaconf import DictConfig

type KeyPath = tuple[Any, ...]
"""The keys and list indices that lead to a value in nested settings."""

_ENV_VARIABLE_PATTERN = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_POSSIBLE_SECRET_PATTERN = re.compile(r"\$\{\s*(oc\.env:|oc\.select:|[^:{}]+\})")
"""Matches a reference to an environment variable, or to another setting, which may hold one."""


def find_interpolations(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Find the strings that contain `${` in nested mappings and lists.

    Args:
        value: The settings to search.
        key_path: The path of `value` itself, which prefixes every result.

    Yields:
        The key path and the text of each such string.
    """
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from find_interpolations(child, (*key_path, key))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from find_interpolations(child, (*key_path, index))
    elif isinstance(value, str) and "${" in value:
        yield key_path, value


def has_interpolations(values: Any) -> bool:
    """Return whether any string in the nested `values` contains an interpolation."""
    return any(find_interpolations(values))


def _set_nested_value(values: Any, key_path: KeyPath, value: Any) -> None:
    *parent_keys, leaf_key = key_path
    container = values
    for key in parent_keys:
        container = container[key]
    container[leaf_key] = value


def register_env_secrets(values: Any) -> None:
    """Make messages show the names of the variables that `values` refer to, not their contents."""
    for _, text in find_interpolations(values):
        for variable_name in _ENV_VARIABLE_PATTERN.findall(text):
            register_secret(os.environ.get(variable_name, ""), f"${{oc.env:{variable_name}}}")


def resolve_except_secrets(
    config: DictConfig, is_free_text: Callable[[Mapping[str, Any], KeyPath], bool]
) -> dict[str, Any]:
    """Resolve the interpolations of a config, except those that may expose a secret.

    Args:
        config: The composed config.
        is_free_text: Receives the resolved settings and a key path, and returns whether that
            setting accepts any string. Only such settings can remain unresolved.

    Returns:
        Plain nested settings that are safe to store and display.
    """
    from omegaconf import OmegaConf

    interpolations = list(find_interpolations(OmegaConf.to_container(config)))
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    uses_env_variables = any("oc.env" in text for _, text in interpolations)
    for key_path, text in interpolations:
        may_be_secret = uses_env_variables and _POSSIBLE_SECRET_PATTERN.search(text)
        # An escaped `\${` keeps its backslash, or it would be resolved later.
        is_escaped = r"\${" in text
        if is_free_text(values, key_path) and (may_be_secret or is_escaped):
            _set_nested_value(values, key_path, text)
    return values


def resolve_interpolations(values: dict[str, Any]) -> dict[str, Any]:
    """Resolve the interpolations in stored settings from the current environment.

    Args:
        values: Plain nested settings.

    Returns:
        The resolved settings. They may contain secrets, so never store or display them.

    Raises:
        ConfigError: If an interpolation cannot be resolved.
    """
    if not has_interpolations(values):
        return values
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    register_env_secrets(values)
    try:
        resolved_values: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return resolved_values
