"""Builds a search space from a command line, a sweep file and the algorithms' built-in spaces."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from hybrid_search.analysis.objectives import to_choice_key
from hybrid_search.config.compose import find_explicit_overrides, get_group_choices
from hybrid_search.config.default_rule import SAMPLE_EFFICIENT_ALGORITHM
from hybrid_search.config.env_inspector import EnvInspector
from hybrid_search.config.hydra_compat import translate_hydra_errors
from hybrid_search.config.overrides import get_override_key, parse_overrides
from hybrid_search.config.renamed_settings import check_keys_are_current
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import MISSING, format_value, get_by_path
from hybrid_search.sweep.settings import MAX_GROUP_COMBINATIONS
from hybrid_search.sweep.space.base_configs import BaseConfigComposer
from hybrid_search.sweep.space.builtin_spaces import create_builtin_dimensions
from hybrid_search.sweep.space.dimension import (
    Dimension,
    convert_params_to_overrides,
    index_overrides,
    parse_dimensions,
)
from hybrid_search.sweep.space.search_space import (
    SEED_KEYS,
    BaseConfig,
    ConditionalSpace,
    SearchSpace,
)
from hybrid_search.sweep.space.stored_choices import ChoicesByEnv
from hybrid_search.sweep.space.unused_keys import add_unused_keys

_ALGORITHMS_KEY = "hydra.sweeper.params.algo"
_CONDITION_SEPARATOR = re.compile(r"\s+(?=[\w.]+=)")


class _WhenEntry(NamedTuple):
    """A parsed entry of `hydra.sweeper.when`, with its location for error messages."""

    location: str
    conditions: dict[str, Dimension]
    dimensions: dict[str, Dimension]


class SpaceComposer:
    """Composes the search space of one sweep command."""

    def __init__(
        self,
        config: DictConfig,
        loader: ConfigLoader,
        arguments: Sequence[str],
        env_factory: EnvFactory | None = None,
        tuning_overrides: Sequence[str] = (),
    ) -> None:
        """Create a composer.

        Args:
            config: The sweep's config, with its `hydra` node.
            loader: Hydra's config loader.
            arguments: The task overrides of the command line.
            env_factory: The user's callable, if the env comes from one.
            tuning_overrides: The overrides that fit a tuning sweep's runs to its budget. They set
                only keys that the user did not.
        """
        self._config = config
        self._loader = loader
        self._arguments = arguments
        self._tuning_overrides = tuning_overrides
        self._env_inspector = EnvInspector(env_factory)
        self._sweeper: Any = OmegaConf.to_container(config.hydra.sweeper)

    def compose_space(
        self,
        prepended_overrides: Sequence[str] = (),
        forced_dimensions: Mapping[str, Dimension] | None = None,
        *,
        can_add_algorithm: bool = True,
        stored_choices: ChoicesByEnv | None = None,
    ) -> SearchSpace:
        """Compose the search space.

        The overrides are `prepended_overrides`, `hydra.sweeper.params` and the command line, in
        that order. The last one of each key counts, so fixing a swept key shrinks the space.

        Args:
            prepended_overrides: Overrides with the lowest priority.
            forced_dimensions: Dimensions that take precedence over every override.
            can_add_algorithm: Whether SAC joins the built-in list of algorithms to tune, if it is
                the default for this task.
            stored_choices: The automatic choices of the sweep that this space extends. The rule
                for the defaults applies only to the other envs.

        Raises:
            ConfigError: If the overrides or the conditions are invalid.
        """
        params = _check_mapping(self._sweeper["params"], "hydra.sweeper.params")
        with translate_hydra_errors():
            lines = [*self._tuning_overrides, *prepended_overrides]
            lines += [*convert_params_to_overrides(params), *self._arguments]
            overrides = index_overrides(lines)
        group_keys = {key for key in overrides if self._is_group(key)}
        space = _create_space_outline(overrides, group_keys, forced_dimensions or {})
        if can_add_algorithm and self._is_algorithm_list_builtin(space):
            space = self._add_default_algorithm(space, overrides, group_keys)
        space = self._add_base_configs(space, overrides, group_keys, stored_choices or {})

        conditional_spaces = list(self._parse_conditional_spaces(space))
        if self._sweeper["tune"] is True:
            builtin_spaces = self._create_builtin_spaces(space, overrides.keys() - group_keys)
            conditional_spaces = [*builtin_spaces, *conditional_spaces]
        space = dataclasses.replace(space, conditional_spaces=conditional_spaces)
        assigned_keys = {key for key, override in overrides.items() if not override.is_delete()}
        return add_unused_keys(space, assigned_keys)

    def _is_group(self, key: str) -> bool:
        return "@" in key or ("." not in key and bool(self._loader.get_group_options(key)))

    def _is_algorithm_list_builtin(self, space: SearchSpace) -> bool:
        """Return whether this is a tuning sweep over the algorithms that `-cn tune` lists."""
        if self._sweeper["tune"] is not True or "algo" not in space.swept_groups:
            return False
        if "algo" in map(get_override_key, self._arguments):
            return False
        return not find_explicit_overrides(self._config.hydra).overlaps(_ALGORITHMS_KEY)

    def _add_default_algorithm(
        self, space: SearchSpace, overrides: Mapping[str, Override], group_keys: Collection[str]
    ) -> SearchSpace:
        """Put SAC first, which makes it the baseline, if runs without `algo` would get it."""
        space_without_algo = dataclasses.replace(
            space,
            dimensions={key: item for key, item in space.dimensions.items() if key != "algo"},
            swept_groups=[group for group in space.swept_groups if group != "algo"],
        )
        base_configs = self._add_base_configs(
            space_without_algo, overrides, group_keys, stored_choices={}
        ).base_configs
        names = {get_by_path(base_config, "algo.name") for base_config in base_configs.values()}
        if names != {SAMPLE_EFFICIENT_ALGORITHM}:
            return space
        algorithms = Dimension.from_values([SAMPLE_EFFICIENT_ALGORITHM]).union(
            space.dimensions["algo"]
        )
        assert algorithms is not None
        return dataclasses.replace(space, dimensions=space.dimensions | {"algo": algorithms})

    def _add_base_configs(
        self,
        space: SearchSpace,
        overrides: Mapping[str, Override],
        group_keys: Collection[str],
        stored_choices: ChoicesByEnv,
    ) -> SearchSpace:
        """Compose each group combination. An error is stored, to fail only its own trials."""
        fixed_overrides = space.fixed_overrides
        when_entries = list(self._parse_when_entries())
        composer = BaseConfigComposer(
            config=self._config,
            loader=self._loader,
            value_overrides=[
                line
                for key, line in fixed_overrides.items()
                if key not in group_keys and line not in self._tuning_overrides
            ],
            tuning_overrides=self._tuning_overrides,
            swept_values=dict(_list_values(space.dimensions)),
            conditional_values=[
                item for entry in when_entries for item in _list_values(entry.dimensions)
            ],
            conditions=[item for entry in when_entries for item in _list_values(entry.conditions)],
            env_inspector=self._env_inspector,
            has_swept_groups=bool(space.swept_groups),
        )
        base_configs: dict[str, BaseConfig] = {}
        auto_choices = {}
        for combination in space.iter_group_combinations():
            group_overrides = [line for key, line in fixed_overrides.items() if key in group_keys]
            for group, choice_key in combination.items():
                choice = format_value(space.dimensions[group].get_value(choice_key))
                group_overrides.append(f"{overrides[group].get_key_element()}={choice}")
            name = space.get_combination_name(combination)
            try:
                base_configs[name], auto_choices[name] = composer.compose_values(
                    group_overrides, stored_choices.get(combination.get("env"))
                )
            except ConfigError as error:
                base_configs[name] = str(error)
        return dataclasses.replace(space, base_configs=base_configs, auto_choices=auto_choices)

    def _create_builtin_spaces(
        self, space: SearchSpace, overridden_keys: set[str]
    ) -> Iterator[ConditionalSpace]:
        """Yield each group combination's built-in space, without the keys that the user set."""
        explicit = find_explicit_overrides(self._config.hydra, include_group_files=False)
        explicit = dataclasses.replace(explicit, keys=explicit.keys | overridden_keys)
        for combination in space.iter_group_combinations():
            dimensions = create_builtin_dimensions(space, combination, self._env_inspector)
            if dimensions is None:
                continue
            yield ConditionalSpace(
                conditions={group: [choice_key] for group, choice_key in combination.items()},
                dimensions={
                    key: dimension
                    for key, dimension in dimensions.items()
                    if not explicit.overlaps(key)
                },
                is_builtin=True,
            )

    def _parse_when_entries(self) -> Iterator[_WhenEntry]:
        entries = _check_mapping(self._sweeper["when"], "hydra.sweeper.when")
        for condition_text, params in entries.items():
            location = f"hydra.sweeper.when: {condition_text}"
            with translate_hydra_errors():
                terms = _CONDITION_SEPARATOR.split(str(condition_text).strip())
                conditions = parse_dimensions(terms)
                lines = convert_params_to_overrides(_check_mapping(params, location))
                dimensions = parse_dimensions(lines)
            yield _WhenEntry(location, conditions, dimensions)

    def _parse_conditional_spaces(self, space: SearchSpace) -> Iterator[ConditionalSpace]:
        """Yield the entries of `hydra.sweeper.when`, without the keys on the command line."""
        argument_keys = {get_override_key(argument) for argument in self._arguments}
        for location, conditions, dimensions in self._parse_when_entries():
            for key in dimensions:
                if self._is_group(key) or key in SEED_KEYS or key in conditions:
                    raise ConfigError(f"{location} cannot set {key}. Move it to params.")
            swept_conditions = self._reduce_conditions(conditions, space, location)
            if swept_conditions is not None:
                for key in argument_keys:
                    dimensions.pop(key, None)
                yield ConditionalSpace(swept_conditions, dimensions)

    def _reduce_conditions(
        self, conditions: Mapping[str, Dimension], space: SearchSpace, location: str
    ) -> dict[str, list[Any]] | None:
        """Return the conditions on swept keys, or None if one on a fixed key does not hold."""
        swept_conditions = {}
        is_satisfiable = True
        for key, condition in conditions.items():
            self._validate_condition(key, condition, space, location)
            if key in space.dimensions:
                swept_conditions[key] = condition.get_endpoints()
                continue
            fixed_value = self._get_fixed_value(key, space, location)
            if condition.find_key(to_choice_key(fixed_value)) is None:
                is_satisfiable = False
        return swept_conditions if is_satisfiable else None

    def _validate_condition(
        self, key: str, condition: Dimension, space: SearchSpace, location: str
    ) -> None:
        dimension = space.dimensions.get(key)
        if condition.value_range or (dimension and dimension.value_range):
            raise ConfigError(f"{location} needs listed values for {key}, not a range.")
        if not self._is_group(key):
            return
        options = self._loader.get_group_options(key)
        for choice in condition.get_endpoints():
            if choice not in options:
                raise ConfigError(
                    f"{location}: {choice} is unknown. Choose from: {', '.join(options)}."
                )

    def _get_fixed_value(self, key: str, space: SearchSpace, location: str) -> Any:
        """Return the value of a setting, or the choice of a group, that is not swept."""
        if key in space.fixed_overrides:
            (override,) = parse_overrides([space.fixed_overrides[key]])
            return override.value()
        group_choices = get_group_choices(self._config.hydra, self._config)
        group_choices |= space.get_shared_group_choices(group_choices)
        if key in group_choices:
            return group_choices[key]
        for base_config in space.base_configs.values():
            value = get_by_path(base_config, key)
            if value is not MISSING:
                return value
        check_keys_are_current([key])
        raise ConfigError(f"{location}: there is no setting {key}. Check its spelling.")


def _list_values(dimensions: Mapping[str, Dimension]) -> list[tuple[str, list[Any]]]:
    """Return each key with the choices or the range bounds of its dimension."""
    return [
        (key, [dimension.get_value(endpoint) for endpoint in dimension.get_endpoints()])
        for key, dimension in dimensions.items()
    ]


def _check_mapping(value: Any, location: str) -> dict[str, Any]:
    """Return `value` if it is a mapping, or an empty dict if it is empty."""
    if not value:
        return {}
    if not isinstance(value, dict):
        raise ConfigError(f"{location} must be a mapping from keys to their values.")
    return value


def _create_space_outline(
    overrides: Mapping[str, Override],
    group_keys: set[str],
    forced_dimensions: Mapping[str, Dimension],
) -> SearchSpace:
    """Split overrides into dimensions, seeds and fixed overrides. The space has no base configs."""
    dimensions = {
        key: Dimension.from_override(override)
        for key, override in overrides.items()
        if override.is_sweep_override()
    }
    dimensions.update(forced_dimensions)
    fixed_overrides = {
        key: str(override.input_line)
        for key, override in overrides.items()
        if key not in dimensions
    }
    seeds = dimensions.pop("seed").get_grid_keys("seed") if "seed" in dimensions else None
    for group in sorted(group_keys):
        override = overrides[group]
        if not override.is_delete() and "null" in Dimension.from_override(override).get_endpoints():
            raise ConfigError(f"{group} has an empty value. Give it a choice, or remove it.")
    swept_groups = sorted(group_keys & dimensions.keys())
    combination_count = math.prod(len(dimensions[group].get_endpoints()) for group in swept_groups)
    if combination_count > MAX_GROUP_COMBINATIONS:
        raise ConfigError(
            f"the swept groups {', '.join(swept_groups)} have {combination_count:,} combinations, "
            f"and the limit is {MAX_GROUP_COMBINATIONS:,}. Sweep fewer choices."
        )
    return SearchSpace(
        dimensions=dimensions,
        swept_groups=swept_groups,
        fixed_overrides=fixed_overrides,
        base_configs={},
        seeds=seeds,
    )
