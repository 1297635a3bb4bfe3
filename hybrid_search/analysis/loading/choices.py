"""Matches the names that a user has typed against the available ones."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable

from hybrid_search.errors import ConfigError

_MAX_LISTED_CHOICES = 60


def create_unknown_choice_error(kind: str, name: str, choices: Collection[str]) -> ConfigError:
    """Return an error that lists the choices, and suggests the one most similar to `name`."""
    choices_text = ", ".join(repr(str(choice)) for choice in list(choices)[:_MAX_LISTED_CHOICES])
    if len(choices) > _MAX_LISTED_CHOICES:
        choices_text += f", and {len(choices) - _MAX_LISTED_CHOICES} more"
    message = f"unknown {kind} {name!r}. Choose from {choices_text}."
    for similar_name in difflib.get_close_matches(name, list(choices), n=1):
        message += f" Did you mean {similar_name!r}?"
    return ConfigError(message)


def check_choices(kind: str, names: Iterable[str], choices: Collection[str]) -> None:
    """Raise a `ConfigError` if one of `names` is not among `choices`."""
    for name in names:
        if name not in choices:
            raise create_unknown_choice_error(kind, name, choices)


def is_match(name: str, pattern: str) -> bool:
    """Match with the wildcards `*` and `?`. A bracket is literal, as in `hidden=[64,64]`."""
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


def expand_patterns(kind: str, patterns: Iterable[str], choices: Collection[str]) -> list[str]:
    """Return the choices that match any of the patterns, in the order of the patterns.

    Raises:
        ConfigError: If a pattern matches no choice.
    """
    names = []
    for pattern in patterns:
        matches = [choice for choice in choices if is_match(choice, pattern)]
        if not matches:
            raise create_unknown_choice_error(kind, pattern, choices)
        names += matches
    return list(dict.fromkeys(names))
