"""Automatic overrides: the algorithm, the network and the scale that suit a run or continue one.

They are composed like the user's overrides and precede them, so a group brings its defaults with it
and the user's overrides and files take precedence. `default_rule` has the criteria.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from hybrid_search.config import default_rule
from hybrid_search.config.compose import apply_overrides, resolve_task_values
from hybrid_search.config.default_rule import (
    GENERAL_ALGORITHM,
    MIN_LARGE_BUDGET,
    SAMPLE_EFFICIENT_ALGORITHM,
    AutoChoice,
    EnvTraits,
)
from hybrid_search.config.hydra_errors import translate_hydra_errors
from hybrid_search.config.overrides import SCALE_GROUPS, ExplicitOverrides
from hybrid_search.config.source_run import get_inherited_settings, locate_source_run
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.settings.base import flatten_dict, format_value, get_by_path
from hybrid_search.settings.run import RunSettings, is_teacher_reference

DEFAULT_NETWORK = "mlp"
"""The only choice of `network` that `cnn` replaces, and the only one for which SAC is chosen."""

_UNSCALED_PRESETS = ("paper", "classic")
"""The presets that reproduce published settings, whatever the budget."""
# The first of these keys that is set determines the choice of the `network` group.
_NETWORK_CHOICE_BY_KEY = {"target": "module", "gru_hidden_size": "gru", "convolutions": "cnn"}


class ResolvedConfig(NamedTuple):
    """A config with its automatic overrides.

    Attributes:
        config: The config.
        overrides: The automatic overrides.
        choices: The choices that the rule made, with their reasons.
    """

    config: DictConfig
    overrides: list[str]
    choices: list[AutoChoice]


class _SourceChoices(NamedTuple):
    """The `algo.name` and the `budget_size` of the run that `init_from` names."""

    algorithm: object
    budget_size: str


@dataclass(frozen=True, kw_only=True)
class ConfigResolver:
    """Applies the automatic overrides to the config of a run, or to a base config of a sweep.

    Attributes:
        config: The config as composed from the user's overrides alone.
        group_choices: The choice of each group in `config`. A complete config file has none, and
            gets no automatic override.
        find_explicit: Returns what the user set, which is never overridden.
        inspect_envs: Returns the traits of the env, or of each variant that a sweep has of it. It
            is called only if needed, because it creates the env.
        recompose: Composes the config again with the given overrides before the user's.
        swept_values: The choices or range bounds of each swept key. All trials of a base config
            get the same automatic overrides.
        conditional_values: Each key that an entry of `hydra.sweeper.when` sets, with its values.
        conditions: Each key that a condition of `hydra.sweeper.when` tests, with its values.
        stored_choices: By group, the automatic choices of a stored sweep's trials on this env, or
            None if there are no such trials. They replace the rule's choices of the algorithm and
            the scale. A group that is absent had its standard choice.
    """

    config: DictConfig
    group_choices: Mapping[str, str]
    find_explicit: Callable[[], ExplicitOverrides]
    inspect_envs: Callable[[], Sequence[EnvTraits]]
    recompose: Callable[[list[str]], DictConfig]
    swept_values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    conditional_values: Sequence[tuple[str, Sequence[Any]]] = ()
    conditions: Sequence[tuple[str, Sequence[Any]]] = ()
    stored_choices: Mapping[str, AutoChoice] | None = None

    def resolve_new_run(self) -> ResolvedConfig:
        """Return the config of a new run.

        Raises:
            ConfigError: If the config is invalid, or no one network suits all variants of the env.
        """
        if "network" not in self.group_choices:
            return ResolvedConfig(self.config, [], [])
        inherited_overrides = _get_source_run_overrides(self._source_run)
        choices = self._choose_network()
        scale_choices = self._choose_scale()
        choices += self._choose_algorithm(inherited_overrides, scale_choices)
        resolved = self._apply_choices(inherited_overrides, choices)
        if scale_choices:
            scaled = self._apply_choices(inherited_overrides, choices + scale_choices)
            # Choices for which the preset has no values are neither made nor reported.
            if _get_task_values(scaled.config) != _get_task_values(resolved.config):
                return scaled
        return resolved

    def resolve_stored_run(
        self, stored_values: Mapping[str, Any], stored_groups: Mapping[str, str]
    ) -> DictConfig:
        """Return the config with the automatic overrides with which a stored run began."""
        if "network" not in self.group_choices:
            return self.config
        overrides = _get_stored_network_overrides(stored_values)
        overrides += [
            f"{group}={stored_groups[group]}"
            for group in SCALE_GROUPS
            if stored_groups.get(group) not in (None, self.group_choices.get(group))
        ]
        is_stored_sac = get_by_path(stored_values, "algo.name") == SAMPLE_EFFICIENT_ALGORITHM
        if is_stored_sac and self._is_algorithm_open():
            overrides.append(f"algo={SAMPLE_EFFICIENT_ALGORITHM}")
        return self._apply_choices(overrides).config

    @cached_property
    def _explicit(self) -> ExplicitOverrides:
        return self.find_explicit()

    @cached_property
    def _envs(self) -> Sequence[EnvTraits]:
        return self.inspect_envs()

    @cached_property
    def _source_run(self) -> str | None:
        """The run that `init_from` names, or the first such run of a sweep."""
        values = self._list_set_values("init_from")
        return next((str(value) for value in values if not is_teacher_reference(value)), None)

    @cached_property
    def _source_choices(self) -> _SourceChoices | None:
        return _read_source_choices(self._source_run) if self._source_run else None

    @cached_property
    def _limited_budget(self) -> int | None:
        """The highest `stop.max_env_steps`, or None if the budget is large or not in steps alone.

        Other rollout lengths would change how many steps `stop.max_iterations` stands for.
        """
        if self._list_set_values("stop.max_iterations"):
            return None
        budget = max(self._budgets)
        return int(budget) if budget < MIN_LARGE_BUDGET else None

    @cached_property
    def _budgets(self) -> list[float]:
        """The values of `stop.max_env_steps`. Null is infinite, and so is an invalid value."""
        return [_parse_budget(value) for value in self._list_values("stop.max_env_steps")]

    def _list_values(self, key: str) -> Sequence[Any]:
        """Return the value of a setting, or its values in a sweep."""
        if key in self.swept_values:
            return self.swept_values[key]
        return [OmegaConf.select(self.config, key, throw_on_resolution_failure=False)]

    def _list_set_values(self, key: str) -> list[Any]:
        return [value for value in self._list_values(key) if value]

    def _apply_choices(
        self, overrides: list[str], choices: Sequence[AutoChoice] = ()
    ) -> ResolvedConfig:
        """Compose `overrides` and `choices`, except those of groups that the user selected."""
        lines = overrides + [
            choice.override
            for choice in choices
            if choice.choice != self.group_choices[choice.group]
        ]
        lines = [line for line in lines if line.partition("=")[0] not in self._explicit.groups]
        return ResolvedConfig(self.recompose(lines) if lines else self.config, lines, list(choices))

    def _choose_network(self) -> list[AutoChoice]:
        if self._source_run or self.group_choices["network"] != DEFAULT_NETWORK:
            return []
        has_images = {env.has_images for env in self._envs}
        if True not in has_images or "network" in self._explicit.groups:
            return []
        if False in has_images:
            raise ConfigError(
                "only some of the swept envs have image observations. Select a network, such as "
                "network=cnn or network=mlp."
            )
        return [AutoChoice("network", "cnn", "image observations")]

    def _choose_scale(self) -> list[AutoChoice]:
        """Return the choices of `SCALE_GROUPS`. The presets need none for a large budget."""
        if self.group_choices.get("preset") in _UNSCALED_PRESETS:
            return []
        if not all(group in self.group_choices for group in SCALE_GROUPS):
            return []
        choices = []
        stored_choices = self.stored_choices or {}
        if "budget_size" in self._explicit.groups:
            if self.group_choices["budget_size"] == "large":
                return []
        elif "budget_size" in stored_choices:
            choices.append(stored_choices["budget_size"])
        elif self.stored_choices is not None or self._limited_budget is None:
            return []
        elif self._source_choices and self._source_choices.budget_size == "large":
            return []  # A lower gamma would make its policy unlearn long-term behavior.
        else:
            choices.append(default_rule.choose_budget_size(self._limited_budget, self._envs))
        if "episode_length" not in self._explicit.groups:
            stored_choice = stored_choices.get("episode_length")
            choices.append(stored_choice or default_rule.choose_episode_length(self._envs))
        return choices

    def _is_algorithm_open(self) -> bool:
        """Return whether the algorithm is the default of `preset=tuned`, and not the user's."""
        return (
            self.group_choices.get("algo") == GENERAL_ALGORITHM
            and "algo" not in self._explicit.groups
            and "algo.name" not in self._explicit.keys
        )

    def _choose_algorithm(
        self, inherited_overrides: list[str], scale_choices: Sequence[AutoChoice]
    ) -> list[AutoChoice]:
        if not self._is_algorithm_open():
            return []
        if self.stored_choices is not None:
            return [self.stored_choices["algo"]] if "algo" in self.stored_choices else []
        if self._source_choices:
            is_sac = self._source_choices.algorithm == SAMPLE_EFFICIENT_ALGORITHM
            obstacle = None if is_sac else "init_from is not a run of SAC"
            sac_reason = "init_from is a run of SAC"
        else:
            obstacle = self._find_task_obstacle(scale_choices)
            sac_reason = "bounded continuous actions, and few steps"
        obstacle = obstacle or self._find_settings_obstacle(inherited_overrides, scale_choices)
        if obstacle:
            return [AutoChoice("algo", GENERAL_ALGORITHM, obstacle)]
        return [AutoChoice("algo", SAMPLE_EFFICIENT_ALGORITHM, sac_reason)]

    def _find_task_obstacle(self, scale_choices: Sequence[AutoChoice]) -> str | None:
        """Return why SAC does not suit the budget, the network or the env, if it does not."""
        # SAC takes fewer steps but more time, and has other iterations. Cloning is tuned for PPO.
        # A callback may change the rewards, which would leave outdated ones in the replay buffer.
        for key in ("stop.max_iterations", "stop.max_seconds", "init_from", "callbacks"):
            if self._list_set_values(key):
                return f"{key} is set"
        for network in self.swept_values.get("network", [self.group_choices["network"]]):
            if network != DEFAULT_NETWORK:
                return f"network={network} is selected"
        group_choices = {
            **self.group_choices,
            **{auto.group: auto.choice for auto in scale_choices},
        }
        env_obstacle = default_rule.find_env_obstacle(self._envs)
        return env_obstacle or default_rule.find_budget_obstacle(group_choices)

    def _find_settings_obstacle(
        self, inherited_overrides: list[str], scale_choices: Sequence[AutoChoice]
    ) -> str | None:
        """Return why SAC cannot follow the user's settings, if it cannot."""
        explicit = self._explicit
        name = default_rule.find_foreign_key(explicit) or default_rule.find_foreign_file(explicit)
        if name:
            return f"{name} does not apply to SAC"
        for key, values in self.conditions:
            if default_rule.is_foreign_condition(key, values):
                return f"the condition on {key} in hydra.sweeper.when excludes SAC"
        overrides = [*inherited_overrides, f"algo={SAMPLE_EFFICIENT_ALGORITHM}"]
        try:
            config = self._apply_choices(overrides, scale_choices).config
            settings = _parse_settings(config)
        except ConfigError:
            return "SAC does not accept the given settings"
        if override := self._find_rejected_value(config):
            return f"SAC does not accept {override}"
        if unused_key := default_rule.find_unused_key(settings, explicit.keys):
            return f"{unused_key} does not apply to SAC"
        min_budget = default_rule.compute_min_useful_budget(settings)
        if min(self._budgets) < min_budget:
            return f"SAC needs at least {min_budget:,} steps"
        return None

    def _find_rejected_value(self, sac_config: DictConfig) -> str | None:
        """Return the override of a swept value that adaptive PPO accepts and SAC does not."""
        for key, values in [*self.swept_values.items(), *self.conditional_values]:
            if key in self.group_choices:
                continue
            for value in _select_boundary_values(values):
                if not _is_valid_value(sac_config, key, value) and _is_valid_value(
                    self.config, key, value
                ):
                    return f"{key}={format_value(value)}"
        return None


def _parse_settings(config: DictConfig) -> RunSettings:
    return parse_run_settings(resolve_task_values(config) | {"seeds": None})


def _is_valid_value(config: DictConfig, key: str, value: Any) -> bool:
    """Return whether `config` is valid with `key` set to `value`."""
    variant = apply_overrides(config, [])
    try:
        with translate_hydra_errors():
            OmegaConf.update(variant, key, value, force_add=True)
        _parse_settings(variant)
    except ConfigError:
        return False
    return True


def _select_boundary_values(values: Sequence[Any]) -> list[Any]:
    """Return `values` without the numbers between the lowest and the highest."""
    numbers = sorted(value for value in values if type(value) in (int, float))
    other_values = [value for value in values if type(value) not in (int, float)]
    return [*numbers[:1], *numbers[1:][-1:], *other_values]


def _parse_budget(value: Any) -> float:
    try:
        budget = float(value)
    except TypeError, ValueError:
        return math.inf
    return budget if budget > 0 else math.inf


def _get_task_values(config: DictConfig) -> dict[str, Any]:
    """Return the unresolved values of a config, without its `hydra` node."""
    values: Any = OmegaConf.to_container(config)
    return values | {"hydra": None}


def _read_source_choices(init_from: str) -> _SourceChoices:
    """Read the choices of a run. Without its config or its metadata, they are the standard ones."""
    try:
        directory = locate_source_run(init_from).directory
        algorithm = get_by_path(directory.read_config(), "algo.name")
        groups = directory.read_metadata().get("groups", {})
    except ConfigError, CorruptFileError:
        return _SourceChoices(GENERAL_ALGORITHM, "large")
    return _SourceChoices(algorithm, groups.get("budget_size", "large"))


def _get_stored_network_overrides(stored_values: Mapping[str, Any]) -> list[str]:
    """Return the automatic overrides of the network with which a stored run began."""
    init_from = stored_values.get("init_from")
    if init_from and not is_teacher_reference(init_from):
        return _get_inheritance_overrides(
            stored_values["network"],
            normalize_observations=stored_values["algo"]["normalize_observations"],
        )
    return _get_network_group_overrides(stored_values.get("network", {}))


def _get_source_run_overrides(init_from: str | None) -> list[str]:
    """Return the overrides that reproduce the network of the policy that `init_from` names."""
    if init_from is None:
        return []

    from hybrid_search.storage.policy import read_policy_file

    try:
        location = locate_source_run(init_from)
        arrays, values = read_policy_file(location.directory.path, best=location.is_best)
    except ConfigError, CorruptFileError:
        # The run reports this itself, unless it has a checkpoint and no longer needs the policy.
        return []
    return _get_inheritance_overrides(values["network"], normalize_observations="scaling" in arrays)


def _get_inheritance_overrides(
    network: Mapping[str, Any], *, normalize_observations: bool
) -> list[str]:
    """Return the overrides that give a run the `network` of another."""
    inherited = get_inherited_settings(network, normalize_observations=normalize_observations)
    inherited["network.tied_layers"] = network["tied_layers"]
    overrides = _get_network_group_overrides(network)
    for key, value in flatten_dict(inherited).items():
        if key != "network.kwargs" or value is not None:
            overrides.append(f"++{key}={format_value(value)}")
    return overrides


def _get_network_group_overrides(network: Mapping[str, Any]) -> list[str]:
    """Return the override that selects the group of `network`, or none for an MLP."""
    for key, choice in _NETWORK_CHOICE_BY_KEY.items():
        if network.get(key) is not None:
            return [f"network={choice}"]
    return []
