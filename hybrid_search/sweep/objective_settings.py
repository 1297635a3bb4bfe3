"""Creates a sweep's `Objective` from `hydra.sweeper.objective`, `direction` and `constraints`."""

import dataclasses

from hybrid_search.analysis.constraints import parse_constraints
from hybrid_search.analysis.objectives import INFO_PREFIX, Objective
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import format_value
from hybrid_search.sweep.settings import SweeperSettings

_MAX_OBJECTIVES = 2


def create_objective(sweeper: SweeperSettings, steps: int) -> Objective:
    """Return the objective that is measured over `steps` env steps.

    Raises:
        ConfigError: If the settings are invalid or contradict each other.
    """
    names = [sweeper.objective] if isinstance(sweeper.objective, str) else sweeper.objective
    if not 1 <= len(set(names)) == len(names) <= _MAX_OBJECTIVES:
        raise ConfigError(
            f"hydra.sweeper.objective={format_value(names)} must have one metric or two different "
            "ones. Put bounds on further metrics in hydra.sweeper.constraints."
        )
    directions = _get_directions(sweeper, names)
    components = []
    for name, direction in zip(names, directions, strict=True):
        minimizes = name.startswith(INFO_PREFIX) and direction == "minimize"
        component = Objective(name, steps, minimizes=minimizes)
        if direction not in (None, component.direction):
            raise ConfigError(
                f"hydra.sweeper.direction={direction} would pick the worst {name}. Remove it."
            )
        components.append(component)
    if sweeper.objective_steps and all(component.is_final for component in components):
        raise ConfigError(
            f"hydra.sweeper.objective_steps has no effect on {' and '.join(names)}. Remove it."
        )
    primary, *others = components
    return dataclasses.replace(
        primary,
        secondary=others[0] if others else None,
        constraints=parse_constraints(sweeper.constraints),
    )


def _get_directions(sweeper: SweeperSettings, names: list[str]) -> list[str | None]:
    """Return the direction of each objective. A single one applies to the `info` objectives."""
    direction = sweeper.direction
    if isinstance(direction, list):
        if len(direction) != len(names):
            raise ConfigError(
                f"hydra.sweeper.direction={format_value(direction)} needs one entry for each of "
                f"hydra.sweeper.objective={format_value(names)}."
            )
        return list(direction)
    has_info_objective = any(name.startswith(INFO_PREFIX) for name in names)
    return [
        direction if name.startswith(INFO_PREFIX) or not has_info_objective else None
        for name in names
    ]
