"""Merges a command's search space into that of a stored sweep, which can only grow."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hybrid_search.config.overrides import ExplicitOverrides
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import MISSING, format_value, get_by_path
from hybrid_search.sweep.space.dimension import Dimension, parse_dimensions
from hybrid_search.sweep.space.search_space import SEED_KEYS, ConditionalSpace, SearchSpace
from hybrid_search.training.resume import (
    diff_configs,
    format_change,
    get_retained_values,
    merge_stored_values,
)

log = logging.getLogger(__name__)


def raise_sweep_conflict(directory: Path, difference: str) -> NoReturn:
    """Raise `ConfigError` because the command differs from the sweep stored in `directory`."""
    raise ConfigError(
        f"{directory} holds a sweep with {difference}. Results of different sweeps are never "
        "mixed: undo the change, or choose a new hydra.sweep.dir."
    )


class MergedSpace(NamedTuple):
    """The result of `SpaceExtender.merge_space`.

    Attributes:
        space: The merged search space.
        retained_values: The stored values that replaced different defaults, by dotted key.
    """

    space: SearchSpace
    retained_values: dict[str, Any]


@dataclass(frozen=True)
class SpaceExtender:
    """Extends the search space of one stored sweep, and rejects changes that would lose a trial.

    Attributes:
        stored_space: The stored search space.
        stored_groups: The stored choice of each config group that is not swept.
        directory: The sweep directory, for error messages.
    """

    stored_space: SearchSpace
    stored_groups: Mapping[str, str]
    directory: Path

    def merge_dimensions(self, space: SearchSpace) -> dict[str, Dimension]:
        """Return the dimensions of a command's `space`, each extended by its stored values.

        A key that the command fixes and the stored sweep varies adds one value to its dimension. A
        key that the command varies and the stored sweep fixes includes the stored value.

        Raises:
            ConfigError: If the command omits a stored dimension, or its values cannot be combined
                with the stored ones.
        """
        stored_dimensions = dict(self.stored_space.dimensions)
        fixed_lines = [
            line for key, line in space.fixed_overrides.items() if key in stored_dimensions
        ]
        requested_dimensions = space.dimensions | parse_dimensions(fixed_lines)
        if stored_dimensions.keys() - requested_dimensions.keys():
            stored_keys = format_value(sorted(stored_dimensions))
            requested_keys = format_value(sorted(space.dimensions))
            raise_sweep_conflict(
                self.directory, f"the swept keys {stored_keys}, not {requested_keys}"
            )
        for key in space.dimensions:
            if key not in stored_dimensions:
                stored_dimensions[key] = self._convert_fixed_value_to_dimension(key)

        dimensions = {
            key: self._merge_dimension(key, stored_dimension, requested_dimensions[key])
            for key, stored_dimension in stored_dimensions.items()
        }
        for key, dimension in dimensions.items():
            if dimension != requested_dimensions[key]:
                log.warning(f"With its stored values, {key} is swept over {dimension}.")
        return dimensions

    def merge_space(self, space: SearchSpace, explicit: ExplicitOverrides) -> MergedSpace:
        """Merge everything else. A stored value replaces each value that is merely a default.

        Args:
            space: The command's space, with the dimensions from `merge_dimensions`.
            explicit: What the command sets explicitly.

        Raises:
            ConfigError: If the command changes a setting that the stored trials share.
        """
        stored_space = self.stored_space
        # A swept key's value in a base config is its default, which defines the tuning baseline.
        explicit = dataclasses.replace(explicit, keys=explicit.keys - space.dimensions.keys())
        newly_swept_choices = {
            group: self.stored_groups[group]
            for group in space.swept_groups
            if group not in stored_space.dimensions
        }
        base_configs = dict(space.base_configs)
        auto_choices = dict(space.auto_choices)
        retained_values: dict[str, Any] = {}
        for combination in stored_space.iter_group_combinations():
            name = space.get_combination_name({**newly_swept_choices, **combination})
            stored_config = stored_space.get_base_config(combination)
            command_config = space.base_configs[name]
            if isinstance(stored_config, str):
                continue
            if isinstance(command_config, str):
                raise ConfigError(command_config)
            config = merge_stored_values(
                command_config, stored_config, explicit, self.stored_groups
            )
            for key in diff_configs(stored_config, config):
                if space.is_constant(key):
                    raise_sweep_conflict(self.directory, format_change(key, stored_config, config))
            base_configs[name] = config
            auto_choices[name] = stored_space.get_auto_choices(combination)
            for key, value in get_retained_values(config, command_config).items():
                if space.is_constant(key):
                    retained_values[key] = value

        replaced_keys = set(space.dimensions)
        if sets_seeds(explicit):
            replaced_keys.update(SEED_KEYS)
        stored_overrides = {
            key: line
            for key, line in stored_space.fixed_overrides.items()
            if key not in replaced_keys
        }
        ordered_keys = [*stored_space.dimensions, *space.dimensions]
        merged_space = dataclasses.replace(
            space,
            dimensions={key: space.dimensions[key] for key in ordered_keys},
            fixed_overrides=stored_overrides | space.fixed_overrides,
            base_configs=base_configs,
            auto_choices=auto_choices,
            conditional_spaces=self._merge_conditional_spaces(space, newly_swept_choices),
        )
        return MergedSpace(merged_space, retained_values)

    def _convert_fixed_value_to_dimension(self, key: str) -> Dimension:
        """Return the values that the stored trials have for `key`, which they did not sweep."""
        if key in self.stored_groups:
            values = [self.stored_groups[key]]
        else:
            values = [
                get_by_path(base_config, key)
                for base_config in self.stored_space.base_configs.values()
                if isinstance(base_config, dict)
            ]
            values = [value for value in values if value is not MISSING]
        is_conditional = key in self.stored_space.keys
        if is_conditional or not values or any(isinstance(value, dict) for value in values):
            raise_sweep_conflict(self.directory, f"no single value of {key} to add others to")
        return Dimension.from_values(
            [choice for value in values for choice in self._expand_interpolation(value)]
        )

    def _expand_interpolation(self, value: Any) -> list[Any]:
        """Return the listed choices of the swept setting that `value` refers to, or `[value]`."""
        space = self.stored_space
        # A conditional dimension gives its key further values in some trials.
        conditional_keys = {key for item in space.conditional_spaces for key in item.dimensions}
        for key, dimension in space.dimensions.items():
            if key in space.swept_groups or key in conditional_keys:
                continue
            if dimension.choices and value == f"${{{key}}}":
                return list(dimension.choices.values())
        return [value]

    def _merge_dimension(self, key: str, stored: Dimension, requested: Dimension) -> Dimension:
        dimension = stored.union(requested)
        if dimension is None:
            raise_sweep_conflict(self.directory, f"{key} swept over {stored}, not {requested}")
        return dimension

    def _merge_conditional_spaces(
        self, space: SearchSpace, newly_swept_choices: Mapping[str, str]
    ) -> list[ConditionalSpace]:
        """Merge each stored conditional space with the command's one for the same condition."""
        newly_fixed_keys = space.fixed_overrides.keys() - self.stored_space.fixed_overrides.keys()
        # The stored trials all had the stored choice of each group that is newly swept.
        added_conditions = {group: [choice] for group, choice in newly_swept_choices.items()}
        merged_spaces = list(space.conditional_spaces)
        unmatched_spaces = dict(enumerate(space.conditional_spaces))
        for original in self.stored_space.conditional_spaces:
            stored = dataclasses.replace(
                original, conditions=added_conditions | original.conditions
            )
            for key, dimension in stored.dimensions.items():
                if key in newly_fixed_keys:
                    raise_sweep_conflict(self.directory, f"{key} swept over {dimension}, not fixed")
            index = _find_matching_index(unmatched_spaces, stored)
            if index is None:
                merged_spaces.append(stored)
            else:
                requested = unmatched_spaces.pop(index)
                merged_spaces[index] = self._merge_conditional_space(stored, requested)
        return merged_spaces

    def _merge_conditional_space(
        self, stored: ConditionalSpace, requested: ConditionalSpace
    ) -> ConditionalSpace:
        if stored.is_builtin:
            return stored  # A changed built-in space is a changed default, so the stored one stays.
        for key in requested.dimensions:
            if key not in stored.dimensions:
                raise_sweep_conflict(
                    self.directory, f"no values of {key} under {stored.condition_text}"
                )
        dimensions = {
            key: self._merge_dimension(key, dimension, requested.dimensions.get(key, dimension))
            for key, dimension in stored.dimensions.items()
        }
        return dataclasses.replace(stored, dimensions=dimensions)


def sets_seeds(explicit: ExplicitOverrides) -> bool:
    """Return whether a command sets `seed` or `seeds`."""
    return any(explicit.overlaps(key) for key in SEED_KEYS)


def _find_matching_index(
    candidates: Mapping[int, ConditionalSpace], target: ConditionalSpace
) -> int | None:
    """Return the index of the first candidate with the conditions and origin of `target`."""
    for index, candidate in candidates.items():
        if candidate.conditions == target.conditions and candidate.is_builtin == target.is_builtin:
            return index
    return None
