"""Migration of the trials of a sweep in format 1 or 2, and of its Optuna study.

These formats have no `trial.json`, so a trial's parameters are inferred from its run configs. The
same inference replaces a `trial.json` that is lost or corrupt. All functions take and return plain
data.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hybrid_search._utils.env_interpolation import has_interpolations
from hybrid_search.storage.migrations.renames import migrate_key
from hybrid_search.storage.migrations.sweep_v1 import FORMAT_1_ID
from hybrid_search.storage.migrations.sweep_v2 import migrate_choice_key

type Params = Mapping[str, Any]

_LAST_FORMAT_WITH_OLD_KEYS = 2


def infer_trial_params(matches_by_run: Iterable[Iterable[Params]]) -> list[Params]:
    """Rank the parameters that a trial may have by the number of its runs that match them.

    Args:
        matches_by_run: For each of the trial's run configs, the parameters that produce it.

    Returns:
        The distinct parameters, those with the most runs first. Ties keep their order.
    """
    votes = Counter(tuple(params.items()) for matches in matches_by_run for params in matches)
    return [dict(items) for items, _ in votes.most_common()]


def migrate_study_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a study's metadata with the `id` of its sweep, which format 1 did not store."""
    return {"id": FORMAT_1_ID, **metadata}


def migrate_study_params(params: Params, format_version: int) -> dict[str, Any]:
    """Return the parameters of an Optuna trial with the keys and values of format 3.

    Args:
        params: The stored parameters. A name is a setting's key, followed by a condition in
            parentheses if it applies only to some trials.
        format_version: The format version in the study's metadata.

    Returns:
        The parameters. Migrated names have no conditions, since a trial has each key only once.
    """
    if format_version > _LAST_FORMAT_WITH_OLD_KEYS:
        return dict(params)
    migrated_params = {}
    for name, choice_key in params.items():
        key = name.partition(" (")[0]
        migrated_params[migrate_key(key)] = migrate_choice_key(key, choice_key)
    return migrated_params


def was_stopped_by_pruner(state_name: str, user_attrs: Mapping[str, Any]) -> bool:
    """Return whether a pruner stopped a stored Optuna trial.

    Format 1 recorded this only in the study, and has no `pruned` marker files. A trial that is
    paused at a rung also has the state `PRUNED`, but with the user attribute `paused`.
    """
    return state_name == "PRUNED" and "paused" not in user_attrs


def has_resolved_secrets(stored_config: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Return whether `stored_config` has the values of the variables that `config` refers to.

    Format 1 stored the value of an environment variable in place of its name. Such a config must
    be replaced by `config`, because the run would stop matching its sweep when the value changes.
    """
    return has_interpolations(config) and not has_interpolations(stored_config)
