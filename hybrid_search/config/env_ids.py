"""Gymnasium ids as choices of the `env` group, as in `env=HalfCheetah-v5`."""

import difflib
import re
from collections.abc import Sequence

_VERSIONED_ID = re.compile(r".+-v\d+")


def find_env_id(config_path: str) -> str | None:
    """Return `ID` if a config path without a file is `env/ID` for a Gymnasium id, or else None.

    An id with a version or a module need not be registered yet. Creating the env checks it.
    """
    group, _, choice = config_path.partition("/")
    if group != "env" or not choice:
        return None
    is_id = _VERSIONED_ID.fullmatch(choice) or ":" in choice or choice in _list_registered_ids()
    return choice if is_id else None


def suggest_envs(choice: str, file_choices: Sequence[str]) -> list[str]:
    """Return the choices of the `env` group and the registered ids that resemble `choice`."""
    # Of several versions of an env, the registry lists the latest last.
    ids_by_name = {env_id.rpartition("-v")[0].lower(): env_id for env_id in _list_registered_ids()}
    candidates = ids_by_name | {name: name for name in file_choices}
    names = difflib.get_close_matches(choice.lower(), candidates, n=2, cutoff=0.75)
    return [candidates[name] for name in names]


def _list_registered_ids() -> list[str]:
    import gymnasium as gym

    return list(gym.registry)
