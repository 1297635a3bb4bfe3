"""The `callbacks` setting: by name, each callback's `_target_` and its constructor's arguments."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from hybrid_search.settings.base import format_value

TARGET_KEY = "_target_"

INSTANCE_PREFIX = "instance/"
"""The prefix of the `_target_` of a callback that was passed as a Python object."""


def split_target(target: str) -> tuple[str, str]:
    """Split `module.Class` or `module:Class` into the module's name and the class's name."""
    module_name, _, class_name = target.rpartition(":" if ":" in target else ".")
    return module_name, class_name


def name_callbacks(class_names: Iterable[str]) -> list[str]:
    """Return unique names for callbacks of these classes: `Name`, `Name_2` and so on."""
    names: list[str] = []
    for class_name in class_names:
        name = class_name
        suffixes = itertools.count(2)
        while name in names:
            name = f"{class_name}_{next(suffixes)}"
        names.append(name)
    return names


def _get_target(key: str, entry: Any) -> str:
    target = entry.get(TARGET_KEY) if isinstance(entry, Mapping) else None
    if not isinstance(target, str):
        raise ValueError(
            f"{key} has no {TARGET_KEY}. Name each callback and its class, as in "
            f"callbacks.NAME.{TARGET_KEY}=my_module.MyCallback."
        )
    return target


def _normalize_entries(entries: Any) -> dict[str, Any] | None:
    """Validate a mapping or a list of entries, and return a mapping without those that are null."""
    if entries is None:
        return None
    if isinstance(entries, list):
        targets = [_get_target(f"callbacks[{index}]", entry) for index, entry in enumerate(entries)]
        names = name_callbacks(split_target(target)[1] for target in targets)
        entries = dict(zip(names, entries, strict=True))
    if not isinstance(entries, Mapping):
        _get_target(f"callbacks={format_value(entries)}", None)
    enabled_entries = {name: entry for name, entry in entries.items() if entry is not None}
    for name, entry in enabled_entries.items():
        _get_target(f"callbacks.{name}", entry)
    return enabled_entries or None


CallbackEntries = Annotated[dict[str, dict[str, Any]] | None, BeforeValidator(_normalize_entries)]
