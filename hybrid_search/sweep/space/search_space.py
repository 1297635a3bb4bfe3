"""The search space: the swept keys, the conditions on them, and the config of each trial."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from omegaconf import OmegaConf
from optuna import Trial, create_study
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler

from hybrid_search.analysis.objectives import to_choice_key
from hybrid_search.config.compose import resolve_task_values
from hybrid_search.config.default_rule import AutoChoice
from hybrid_search.config.hydra_compat import translate_hydra_errors
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import format_value, get_by_path
from hybrid_search.sweep.settings import MAX_RUNS
from hybrid_search.sweep.space.dimension import Dimension, TrialParams, check_run_count

SEED_KEYS = ("seed", "seeds")
"""The keys that select the seeds of every trial. They are never dimensions."""

_OMEGACONF_SYNTAX = re.compile(r"\$\{|\?\?\?")

type BaseConfig = dict[str, Any] | str
"""The unresolved values of one group combination, or the error that composing them raised."""


def get_setting_key(optuna_name: str) -> str:
    """Return the dotted key of an Optuna parameter name.

    Optuna allows one distribution per name, so a conditional dimension is named `KEY (CONDITION)`.
    """
    return optuna_name.partition(" (")[0]


class OptunaParams(NamedTuple):
    """A trial's parameters and their distributions, by Optuna parameter name."""

    params: dict[str, Any]
    distributions: dict[str, BaseDistribution]


class _NamedDimension(NamedTuple):
    optuna_name: str
    dimension: Dimension


@dataclass(frozen=True)
class ConditionalSpace:
    """Dimensions that apply only to some trials.

    Attributes:
        conditions: Swept keys, each with the choice keys for which this space applies.
        dimensions: They override the sweep's dimensions and those of earlier conditional spaces.
        is_builtin: Whether this is an algorithm's `search_space`.
    """

    conditions: dict[str, list[Any]]
    dimensions: dict[str, Dimension]
    is_builtin: bool = False

    @property
    def condition_text(self) -> str:
        """The conditions as they are written under `hydra.sweeper.when`."""
        return " ".join(
            f"{key}={','.join(map(str, choice_keys))}"
            for key, choice_keys in self.conditions.items()
        )

    def to_json(self) -> dict[str, Any]:
        """Return the form that `sweep.json` stores."""
        return {
            "conditions": self.conditions,
            "dimensions": {key: dimension.to_json() for key, dimension in self.dimensions.items()},
            "is_builtin": self.is_builtin,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        dimensions = {key: Dimension.from_json(item) for key, item in data["dimensions"].items()}
        return cls(data["conditions"], dimensions, is_builtin=data["is_builtin"])


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """All trials that a sweep can run.

    It needs no config files, so a stored sweep does not change when they do. A *group combination*
    is one choice for each swept config group, such as `algo=ppo optimizer=sgd`.

    Attributes:
        dimensions: The unconditional dimensions, by swept key.
        swept_groups: The keys of `dimensions` that select a config group.
        fixed_overrides: The override lines that all trials share, by key.
        base_configs: By name of group combination, the config without the other swept keys.
        seeds: The values listed for `seed`, if it is swept. They repeat every trial.
        conditional_spaces: Further dimensions, in order of increasing priority.
        unused_keys: By name of group combination, the swept and fixed keys that have an effect
            only in other combinations.
        auto_choices: By name of group combination, what the rule for the defaults chose.
    """

    dimensions: dict[str, Dimension]
    swept_groups: list[str]
    fixed_overrides: dict[str, str]
    base_configs: dict[str, BaseConfig]
    seeds: list[int] | None = None
    conditional_spaces: list[ConditionalSpace] = field(default_factory=list)
    unused_keys: dict[str, list[str]] = field(default_factory=dict)
    auto_choices: dict[str, list[AutoChoice]] = field(default_factory=dict)

    @cached_property
    def keys(self) -> list[str]:
        """Every key that is swept in at least one trial."""
        conditional_keys = [key for space in self.conditional_spaces for key in space.dimensions]
        return list(dict.fromkeys([*self.dimensions, *conditional_keys]))

    @property
    def conditioning_keys(self) -> set[str]:
        """The keys whose values determine which dimensions apply to a trial."""
        condition_keys = {key for space in self.conditional_spaces for key in space.conditions}
        return {*self.swept_groups, *condition_keys}

    @property
    def is_unconditional(self) -> bool:
        """Whether the same dimensions apply to every trial."""
        return not (self.unused_keys or any(space.conditions for space in self.conditional_spaces))

    @property
    def grid_size(self) -> int:
        """The size of the grid if all of `dimensions`, and no others, applied to every trial."""
        return math.prod(
            len(dimension.get_grid_keys(key)) for key, dimension in self.dimensions.items()
        )

    def get_shared_group_choices(self, composed_choices: Mapping[str, str]) -> dict[str, str]:
        """Return the choice of each group that is not swept and is the same in all trials.

        Args:
            composed_choices: The choices of the sweep's config, before the automatic overrides.
        """
        choices_by_combination = [
            {**composed_choices, **{auto.group: auto.choice for auto in auto_choices}}
            for auto_choices in self.auto_choices.values()
        ] or [dict(composed_choices)]
        return {
            group: choice
            for group, choice in choices_by_combination[0].items()
            if group not in self.dimensions
            and all(choices.get(group) == choice for choices in choices_by_combination)
        }

    def iter_group_combinations(self) -> Iterator[TrialParams]:
        """Yield each combination of the swept groups. Without any, the only one is empty."""
        return _iter_product(
            {group: self.dimensions[group].get_endpoints() for group in self.swept_groups}
        )

    def get_combination_name(self, params: TrialParams) -> str:
        """Return the name of a trial's group combination, its key in `base_configs`.

        A group that the trial does not use counts as having its first choice.
        """
        return " ".join(
            f"{group}={params.get(group, self.dimensions[group].get_endpoints()[0])}"
            for group in self.swept_groups
        )

    def get_base_config(self, params: TrialParams) -> BaseConfig:
        """Return the base config of a trial's group combination."""
        return self.base_configs[self.get_combination_name(params)]

    def get_auto_choices(self, params: TrialParams) -> list[AutoChoice]:
        """Return what the rule for the defaults chose for a trial's group combination."""
        return self.auto_choices.get(self.get_combination_name(params), [])

    def get_dimensions(self, params: TrialParams) -> dict[str, Dimension]:
        """Return the dimensions that apply, given the `conditioning_keys` in `params`."""
        return {key: named.dimension for key, named in self._get_named_dimensions(params).items()}

    def _get_unused_keys(self, params: TrialParams) -> Sequence[str]:
        return self.unused_keys.get(self.get_combination_name(params), ())

    def _get_named_dimensions(self, params: TrialParams) -> dict[str, _NamedDimension]:
        """Return the dimensions that apply to `params`, with their Optuna parameter names."""
        unused_keys = self._get_unused_keys(params)
        named_dimensions = {
            key: _NamedDimension(key, dimension) for key, dimension in self.dimensions.items()
        }
        for space in self.conditional_spaces:
            if all(
                key not in unused_keys and params.get(key) in choice_keys
                for key, choice_keys in space.conditions.items()
            ):
                suffix = f" ({space.condition_text})" if space.conditions else ""
                for key, dimension in space.dimensions.items():
                    named_dimensions[key] = _NamedDimension(key + suffix, dimension)
        return {key: named for key, named in named_dimensions.items() if key not in unused_keys}

    def iter_params(
        self, get_choice_keys: Callable[[str, Dimension], Sequence[Any]]
    ) -> Iterator[TrialParams]:
        """Yield every combination of certain values of the dimensions that apply.

        Args:
            get_choice_keys: Returns the choice keys to combine, given a dimension's Optuna
                parameter name and the dimension.
        """
        conditioning_keys = self.conditioning_keys
        conditioning_choices = {
            key: get_choice_keys(key, dimension)
            for key, dimension in self.dimensions.items()
            if key in conditioning_keys
        }
        visited_branches = set()
        for branch in _iter_product(conditioning_choices):
            named_dimensions = self._get_named_dimensions(branch)
            choices: dict[str, Sequence[Any]] = {
                key: [choice_key] for key, choice_key in branch.items() if key in named_dimensions
            }
            # Branches that differ only in an unused key have the same trials.
            branch_id = repr(choices)
            if branch_id in visited_branches:
                continue
            visited_branches.add(branch_id)
            # Sorted, so that what a sampler draws does not depend on the order of the overrides.
            for key in sorted(named_dimensions.keys() - choices.keys()):
                named = named_dimensions[key]
                choices[key] = get_choice_keys(named.optuna_name, named.dimension)
            yield from _iter_product({key: choices[key] for key in named_dimensions})

    def build_grid(self) -> list[TrialParams]:
        """Return every trial. Raises `ConfigError` for a continuous range or too many trials."""
        check_run_count(self.grid_size)
        all_params = self.iter_params(lambda name, dimension: dimension.get_grid_keys(name))
        grid = list(itertools.islice(all_params, MAX_RUNS + 1))
        check_run_count(len(grid))
        return grid

    def suggest_params(self, trial: Trial) -> TrialParams:
        """Return the parameters that an Optuna trial samples."""
        return next(self.iter_params(lambda name, dimension: [dimension.suggest(trial, name)]))

    def sample_params(self, seed: int | None) -> Iterator[TrialParams]:
        """Yield parameters from Optuna's `RandomSampler`, without end."""
        study = create_study(sampler=RandomSampler(seed))
        while True:
            yield self.suggest_params(study.ask())

    def to_optuna(self, params: TrialParams) -> OptunaParams:
        """Convert a trial's parameters to Optuna's parameter names and distributions."""
        named_dimensions = self._get_named_dimensions(params)
        converted = OptunaParams(params={}, distributions={})
        for key, choice_key in params.items():
            named = named_dimensions[key]
            converted.params[named.optuna_name] = choice_key
            converted.distributions[named.optuna_name] = named.dimension.distribution
        return converted

    def from_optuna(self, optuna_params: Mapping[str, Any]) -> TrialParams | None:
        """Invert `to_optuna`. Returns None if the parameters are not in this space."""
        params = {get_setting_key(name): value for name, value in optuna_params.items()}
        dimensions = self.get_dimensions(params)
        if params.keys() != dimensions.keys():
            return None
        if any(dimensions[key].find_key(value) is None for key, value in params.items()):
            return None
        return params

    def get_default_params(self, fixed_params: TrialParams) -> TrialParams:
        """Return the trial in which every key has its default value.

        Args:
            fixed_params: The group combination, and any other keys to hold fixed.

        Returns:
            The parameters, without the keys whose dimension does not contain their default.

        Raises:
            ConfigError: If the group combination is invalid.
        """
        values = self.resolve_values(fixed_params)

        def find_defaults(dimensions: dict[str, Dimension]) -> TrialParams:
            params = {}
            for key, dimension in dimensions.items():
                default_key = dimension.find_key(to_choice_key(get_by_path(values, key)))
                choice_key = fixed_params.get(key, default_key)
                if choice_key is not None:
                    params[key] = choice_key
            return params

        # The defaults of the conditioning keys determine which other dimensions apply.
        conditioning_params = find_defaults(self.get_dimensions(fixed_params))
        return find_defaults(self.get_dimensions(conditioning_params))

    def is_constant(self, key: str) -> bool:
        """Return whether all runs of one group combination have the same value of `key`."""
        varying_keys = {*SEED_KEYS, *self.dimensions} - set(self.swept_groups)
        return not any(f"{key}.".startswith(f"{prefix}.") for prefix in varying_keys)

    def get_overrides(self, params: TrialParams) -> list[str]:
        """Return the override lines of a trial: the fixed ones, then the swept ones."""
        dimensions = self.get_dimensions(params)
        unused_keys = self._get_unused_keys(params)
        lines = [line for key, line in self.fixed_overrides.items() if key not in unused_keys]
        for key, choice_key in params.items():
            lines.append(f"{key}={format_value(dimensions[key].get_value(choice_key))}")
        return lines

    def resolve_values(self, params: TrialParams, seed: int | None = None) -> dict[str, Any]:
        """Return what composing a trial's overrides would give, in a fraction of the time.

        Args:
            params: The trial's parameters.
            seed: The run's seed, if it is not that of the base config.

        Returns:
            The run's values, with all interpolations resolved except secrets.

        Raises:
            ConfigError: If the group combination is invalid or a value cannot be resolved.
        """
        base_config = self.get_base_config(params)
        if isinstance(base_config, str):
            raise ConfigError(base_config)
        if seed is not None:
            base_config = base_config | {"seed": seed}
        swept_values = {
            key: dimension.get_value(params[key])
            for key, dimension in self.get_dimensions(params).items()
            if key in params and key not in self.swept_groups
        }
        if values := _assign_plain_values(base_config, swept_values):
            return values
        config = OmegaConf.create(base_config)
        with translate_hydra_errors():
            for key, value in swept_values.items():
                OmegaConf.update(config, key, value, force_add=True)
        return resolve_task_values(config)


def _assign_plain_values(
    base_config: dict[str, Any], swept_values: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return a copy of `base_config` with `swept_values`, or None if that needs OmegaConf.

    OmegaConf is much slower. It is needed for interpolations and missing values, and
    for any assignment other than that of a scalar or a list to an existing key.
    """
    if "hydra" in base_config or _OMEGACONF_SYNTAX.search(repr([base_config, swept_values])):
        return None
    values = copy.deepcopy(base_config)
    for key, value in swept_values.items():
        *parent_names, name = key.split(".")
        parent: Any = values
        for parent_name in parent_names:
            parent = parent.get(parent_name) if isinstance(parent, dict) else None
        if not isinstance(parent, dict) or name not in parent or isinstance(value, dict):
            return None
        parent[name] = copy.deepcopy(value)
    return values


def _iter_product(choices: Mapping[str, Sequence[Any]]) -> Iterator[TrialParams]:
    """Yield the Cartesian product of `choices`, as dicts with the same keys."""
    for combination in itertools.product(*choices.values()):
        yield dict(zip(choices, combination, strict=True))
