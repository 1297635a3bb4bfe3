"""The user's values of the settings that a tuning sweep replaces, which `best.yaml` restores."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.settings.base import get_by_path
from hybrid_search.storage.files import FORMAT_VERSION, read_json, write_atomically
from hybrid_search.sweep.plan import SweepPlan

_FILE_NAME = "own_settings.json"

type OwnSettings = dict[str, dict[str, Any]]
"""For each name of a group combination, the user's values by dotted key."""


def collect_own_settings(plan: SweepPlan, keys: Collection[str]) -> OwnSettings:
    """Return the values of `keys` in a tuning plan in which they have not been replaced yet."""
    own_settings = {}
    for params in plan.default_params:
        with suppress(ConfigError):
            values = plan.build_settings(params).to_dict()
            name = plan.space.get_combination_name(params)
            own_settings[name] = {key: get_by_path(values, key) for key in keys}
    return own_settings


def save_own_settings(plan: SweepPlan, own_settings: OwnSettings) -> None:
    """Write the values to the sweep directory."""
    content = {"format_version": FORMAT_VERSION, "settings": own_settings}
    write_atomically(plan.directory / _FILE_NAME, json.dumps(content, indent=2) + "\n")


def load_own_settings(plan: SweepPlan, combination_name: str) -> dict[str, Any]:
    """Return the stored values of one group combination, by dotted key.

    A combination that was added later gets those of the first. The result is empty if the sweep
    has replaced nothing.
    """
    try:
        own_settings = read_json(plan.directory / _FILE_NAME, ["settings"], remedy="")["settings"]
    except CorruptFileError:
        return {}
    return own_settings.get(combination_name) or next(iter(own_settings.values()), {})
