"""Reads a trial's choices of config groups from `sweep.json`, for the `run.json` of its runs.

A launcher passes a job nothing but its overrides, so the job looks its choices up itself.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hybrid_search.analysis.loading.discovery import find_sweep_directory
from hybrid_search.config.default_rule import AutoChoice
from hybrid_search.config.overrides import CONFIG_GROUPS, SCALE_GROUPS, get_override_key
from hybrid_search.errors import CorruptFileError
from hybrid_search.storage.files import read_json
from hybrid_search.storage.sweep_manifest import MANIFEST_FILE


class TrialChoices(NamedTuple):
    """The choices of one trial.

    Attributes:
        group_choices: Those of `SCALE_GROUPS`, and those that an override or the rule made.
        auto_choices: Those that the rule for the defaults made.
    """

    group_choices: dict[str, str]
    auto_choices: list[AutoChoice]


def read_trial_choices(run_path: Path, overrides: Sequence[str]) -> TrialChoices:
    """Return the choices of the run with `overrides`. Without a valid manifest, they are empty."""
    sweep_directory = find_sweep_directory(run_path)
    if sweep_directory is None:
        return TrialChoices({}, [])
    try:
        manifest = read_json(sweep_directory / MANIFEST_FILE, ("groups",), remedy="")
    except CorruptFileError:
        return TrialChoices({}, [])
    override_values = {
        get_override_key(line): line.partition("=")[2].strip("'\"")
        for line in overrides
        if not line.startswith("~")
    }
    items_by_name = manifest.get("auto_choices", {})
    names = [name for name in items_by_name if _matches_combination(override_values, name)]
    auto_choices = [AutoChoice(**item) for item in items_by_name[names[0]]] if names else []

    # After an extension, an automatic choice under `groups` may hold only for the earlier envs.
    auto_groups = {item["group"] for items in items_by_name.values() for item in items}
    group_choices = {
        group: choice
        for group, choice in manifest["groups"].items()
        if group in SCALE_GROUPS and group not in auto_groups
    }
    group_choices |= {choice.group: choice.choice for choice in auto_choices}
    group_choices |= {key: value for key, value in override_values.items() if key in CONFIG_GROUPS}
    return TrialChoices(group_choices, auto_choices)


def _matches_combination(override_values: Mapping[str, str], combination_name: str) -> bool:
    """Return whether the overrides select a group combination. An unused group has no override."""
    terms = (term.partition("=") for term in combination_name.split())
    return all(override_values.get(group, choice) == choice for group, _, choice in terms)
