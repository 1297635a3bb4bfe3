"""What a sweep says, at its start, about the choices that the rule for the defaults made."""

import logging
from collections import defaultdict

from hybrid_search.config.default_rule import format_auto_choices
from hybrid_search.settings.base import get_by_path
from hybrid_search.sweep.space.search_space import SearchSpace

logger = logging.getLogger(__name__)


def format_default_notices(space: SearchSpace) -> list[str]:
    """Return a line for each distinct set of automatic choices, with its group combinations."""
    names_by_text = defaultdict(list)
    for name, choices in space.auto_choices.items():
        if choices:
            names_by_text[format_auto_choices(choices)].append(name)
    lines = []
    for text, names in names_by_text.items():
        scope = "" if len(names) == len(space.base_configs) else f" for {', '.join(names)}"
        lines.append(f"Defaults{scope}: {text}.")
    return lines


def warn_about_mixed_algorithms(space: SearchSpace) -> None:
    """Log a warning if the trials have different algorithms although the sweep lists none."""
    if "algo" in space.swept_groups:
        return
    names_by_algorithm = defaultdict(list)
    for name, base_config in space.base_configs.items():
        if isinstance(base_config, dict):
            names_by_algorithm[get_by_path(base_config, "algo.name")].append(name)
    if len(names_by_algorithm) > 1:
        assignments = "; ".join(
            f"{algorithm} for {', '.join(names)}" for algorithm, names in names_by_algorithm.items()
        )
        logger.warning(
            f"The trials have different default algorithms: {assignments}. "
            "Set algo to give them all the same one."
        )
