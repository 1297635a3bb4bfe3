"""One dimension of a search space: the values of one swept key.

Optuna's categorical choices must be numbers or strings, so each value has a *choice key*: the
value itself if it is a number or a string, and its command-line form otherwise.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from hydra.core.override_parser.types import Override
from optuna import Trial
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
    json_to_distribution,
)

from hybrid_search.analysis.objectives import get_natural_sort_key, to_choice_key
from hybrid_search.config.hydra_compat import (
    create_distribution,
    get_grid_choices,
    is_in_distribution,
)
from hybrid_search.config.overrides import complete_overrides, parse_overrides
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import flatten_dict, format_value
from hybrid_search.settings.run import is_constructor_argument
from hybrid_search.sweep.settings import MAX_RUNS

TrialParams = Mapping[str, Any]
"""The choice key of each swept key that applies to a trial. An omitted key has its default."""

_LIST_VALUED_SETTINGS = (
    "network.hidden",
    "env.wrappers",
    "env.train_wrappers",
    "env.eval_wrappers",
    "tracker.tags",
)
_GRAMMAR_CHARACTERS = frozenset(",([{'\"")


@dataclass(frozen=True)
class Dimension:
    """The values of one swept key. Exactly one of the two attributes is set.

    Attributes:
        choices: The listed values by choice key, in the order that the user gave them.
        value_range: A numeric range, whose values are their own choice keys.
    """

    choices: dict[Any, Any] | None = None
    value_range: IntDistribution | FloatDistribution | None = None

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> Self:
        """Create a dimension that lists `values`."""
        return cls(choices={to_choice_key(value): value for value in values})

    @classmethod
    def from_override(cls, override: Override) -> Self:
        """Create the dimension of a parsed override. A plain override has a single choice."""
        if not override.is_sweep_override():
            return cls.from_values([override.value()])
        try:
            distribution = create_distribution(override)
        except ValueError as error:
            raise ConfigError(f"{override.input_line}: {error}") from None
        if isinstance(distribution, IntDistribution | FloatDistribution):
            return cls(value_range=distribution)
        # The distribution's choices do not record which were quoted, so each is parsed again.
        lines = [f"value={text}" for text in override.sweep_string_iterator()]
        return cls.from_values([choice.value() for choice in parse_overrides(lines)])

    @classmethod
    def from_json(cls, data: list[Any] | dict[str, Any]) -> Self:
        """Invert `to_json`."""
        if isinstance(data, list):
            return cls.from_values(data)
        distribution = json_to_distribution(json.dumps(data))
        assert isinstance(distribution, IntDistribution | FloatDistribution)
        return cls(value_range=distribution)

    def to_json(self) -> list[Any] | dict[str, Any]:
        """Return the listed values, or Optuna's JSON form of the range."""
        if self.value_range is not None:
            return json.loads(distribution_to_json(self.value_range))
        return [self.get_value(choice_key) for choice_key in self._choice_keys]

    @property
    def _choice_keys(self) -> list[Any]:
        return list(self.choices or ())

    @cached_property
    def _sorted_choice_keys(self) -> list[Any]:
        return sorted(self._choice_keys, key=get_natural_sort_key)

    @cached_property
    def distribution(self) -> BaseDistribution:
        """The Optuna distribution, which does not depend on the order of `choices`."""
        return self.value_range or CategoricalDistribution(self._sorted_choice_keys)

    @property
    def is_ordered(self) -> bool:
        """Whether all values are numbers."""
        return not any(isinstance(choice_key, str) for choice_key in self._choice_keys)

    def __str__(self) -> str:
        """Describe the values for a message."""
        value_range = self.value_range
        if value_range is None:
            return format_value([self.get_value(key) for key in self._sorted_choice_keys])
        bounds = f"{value_range.low} to {value_range.high}"
        if value_range.log:
            return f"{bounds} on a log scale"
        return f"{bounds} in steps of {value_range.step}" if value_range.step else bounds

    def get_value(self, choice_key: Any) -> Any:
        """Return the value of the setting for a choice key."""
        return self.choices[choice_key] if self.choices else choice_key

    def get_endpoints(self) -> list[Any]:
        """Return the two bounds of a range, or the keys of all listed choices."""
        if self.value_range is None:
            return self._choice_keys
        return [self.value_range.low, self.value_range.high]

    def get_grid_keys(self, name: str) -> list[Any]:
        """Return every choice key.

        Args:
            name: The swept key, for error messages.

        Raises:
            ConfigError: If the range is continuous or has too many values.
        """
        value_range = self.value_range
        if value_range is None:
            return self._choice_keys
        if isinstance(value_range, IntDistribution):
            check_run_count((value_range.high - value_range.low) // value_range.step)
        try:
            return get_grid_choices(value_range)
        except ValueError:
            raise ConfigError(
                f"{name} is a continuous range, which a grid cannot cover. "
                "List its values, or use hydra/sweeper/sampler=tpe."
            ) from None

    def suggest(self, trial: Trial, name: str) -> Any:
        """Return the choice key that an Optuna trial samples for the parameter `name`."""
        bounds = self.value_range
        if bounds is None:
            return trial.suggest_categorical(name, self._sorted_choice_keys)
        if isinstance(bounds, IntDistribution):
            return trial.suggest_int(
                name, bounds.low, bounds.high, step=bounds.step, log=bounds.log
            )
        return trial.suggest_float(name, bounds.low, bounds.high, step=bounds.step, log=bounds.log)

    def get_position(self, choice_key: Any) -> float:
        """Map a choice key to [0, 1]. The dimension must have more than one value.

        A range maps on its own scale, linear or logarithmic. Listed choices map by their rank.
        """
        if self.value_range is None:
            sorted_keys = self._sorted_choice_keys
            return sorted_keys.index(choice_key) / (len(sorted_keys) - 1)
        transform = math.log if self.value_range.log else float
        low = transform(self.value_range.low)
        high = transform(self.value_range.high)
        return (transform(choice_key) - low) / (high - low)

    def find_key(self, choice_key: Any) -> Any:
        """Return this dimension's key that equals `choice_key` (as 2 equals 2.0), or None."""
        if self.value_range is None:
            return next((key for key in self._choice_keys if key == choice_key), None)
        if isinstance(choice_key, int | float) and is_in_distribution(self.value_range, choice_key):
            return self.value_range.to_external_repr(choice_key)
        return None

    def union(self, other: Dimension) -> Dimension | None:
        """Return a dimension with the values of both, those of `self` first.

        Returns:
            None unless both list their choices, or one is a range that contains the other.
        """
        if self.choices and other.choices:
            added = {key: value for key, value in other.choices.items() if key not in self.choices}
            return Dimension(choices=self.choices | added)
        if self._is_range_containing(other):
            return self
        return other if other._is_range_containing(self) else None

    def _is_range_containing(self, other: Dimension) -> bool:
        if self.value_range is None:
            return False
        if other.value_range is not None:
            is_same_type = type(self.value_range) is type(other.value_range)
            if not is_same_type or self.value_range.step != other.value_range.step:
                return False
        return all(self.find_key(key) is not None for key in other.get_endpoints())


def check_run_count(run_count: int) -> None:
    """Raise `ConfigError` if a sweep with `run_count` runs exceeds `MAX_RUNS`."""
    if run_count > MAX_RUNS:
        raise ConfigError(
            f"the sweep has {run_count:,} runs or more, and the limit is {MAX_RUNS:,}. "
            "Reduce the search space, or use hydra/sweeper/sampler=tpe."
        )


def index_overrides(lines: Sequence[str]) -> dict[str, Override]:
    """Parse override lines and index them by key. The last override of a key is kept."""
    return {
        override.get_key_element().lstrip("+~"): override for override in parse_overrides(lines)
    }


def parse_dimensions(lines: Sequence[str]) -> dict[str, Dimension]:
    """Return the dimension of each override line, by key."""
    return {key: Dimension.from_override(item) for key, item in index_overrides(lines).items()}


def convert_params_to_overrides(params: Mapping[str, Any]) -> list[str]:
    """Convert a `params` mapping to override lines.

    Args:
        params: Values in hydra-optuna-sweeper's grammar, or YAML lists of choices. The keys may be
            dotted or nested.

    Raises:
        ConfigError: If a list of choices is empty.
    """
    lines = [f"{key}={_format_param(key, value)}" for key, value in flatten_dict(params).items()]
    return complete_overrides(lines, imply_groups=False)


def _format_param(key: str, value: Any) -> str:
    """Format one entry of `params` in the override grammar."""
    is_choice_list = isinstance(value, list) and (
        key not in _LIST_VALUED_SETTINGS or any(isinstance(item, list) for item in value)
    )
    if is_choice_list and not value:
        raise ConfigError(f"hydra.sweeper.params lists no values for {key}. Add at least one.")
    # A constructor may expect a string that looks like a number, so its strings stay strings.
    is_argument = is_constructor_argument(key.lstrip("+")) or ".kwargs." in key
    is_plain_string = isinstance(value, str) and _GRAMMAR_CHARACTERS.isdisjoint(value)
    has_literal_strings = is_argument and (is_choice_list or is_plain_string)
    items = value if is_choice_list else [value]
    return ",".join(
        item if isinstance(item, str) and not has_literal_strings else format_value(item)
        for item in items
    )
