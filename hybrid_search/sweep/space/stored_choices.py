"""The automatic choices of a stored sweep, which the trials that extend it inherit."""

from collections.abc import Mapping
from typing import Any

from hybrid_search.config.default_rule import SAMPLE_EFFICIENT_ALGORITHM, AutoChoice
from hybrid_search.settings.base import get_by_path
from hybrid_search.sweep.space.search_space import SearchSpace

type ChoicesByEnv = Mapping[Any, Mapping[str, AutoChoice]]
"""By choice of `env`, the automatic choice of each group. The key is None if `env` is not swept."""


def collect_choices_by_env(space: SearchSpace, fixed_env: str | None) -> ChoicesByEnv:
    """Return the automatic choices for each env that has a valid group combination.

    Args:
        space: The search space of a stored sweep.
        fixed_env: Its choice of `env` if only the extended sweep varies that group, or else None.
    """
    choices_by_env: dict[Any, dict[str, AutoChoice]] = {}
    for combination in space.iter_group_combinations():
        base_config = space.get_base_config(combination)
        if isinstance(base_config, str):
            continue
        choices = choices_by_env.setdefault(combination.get("env", fixed_env), {})
        for choice in space.get_auto_choices(combination):
            choices.setdefault(choice.group, choice)
        # A manifest that was rebuilt from its runs has no automatic choices.
        if get_by_path(base_config, "algo.name") == SAMPLE_EFFICIENT_ALGORITHM:
            reason = "the stored trials use it"
            choices.setdefault("algo", AutoChoice("algo", SAMPLE_EFFICIENT_ALGORITHM, reason))
    return choices_by_env
