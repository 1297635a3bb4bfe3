"""Composes the base config of each group combination, including its automatic overrides."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf

from hybrid_search.config.auto_overrides import ConfigResolver
from hybrid_search.config.compose import (
    apply_overrides,
    drop_hydra_node,
    find_explicit_overrides,
    get_group_choices,
    resolve_task_values,
)
from hybrid_search.config.default_rule import AutoChoice, EnvTraits
from hybrid_search.config.env_inspector import EnvInspector
from hybrid_search.config.hydra_compat import translate_hydra_errors
from hybrid_search.config.overrides import ExplicitOverrides, get_override_key
from hybrid_search.settings.base import MISSING, get_by_path
from hybrid_search.settings.run import OPTIMIZER_GROUPS, normalize_init_from

_MAX_INSPECTED_ENVS = 20


def is_unknown_setting(values: Any, key: str) -> bool:
    """Return whether `key` is under `algo` or an optimizer group and is absent from `values`."""
    group = key.partition(".")[0]
    return group in ("algo", *OPTIMIZER_GROUPS) and get_by_path(values, key) is MISSING


class ComposedValues(NamedTuple):
    """An unresolved base config, and the choices that the rule for the defaults made for it."""

    values: dict[str, Any]
    auto_choices: list[AutoChoice]


@dataclass(frozen=True, kw_only=True)
class BaseConfigComposer:
    """Composes the base configs of one sweep.

    Attributes:
        config: The sweep's config, with its `hydra` node.
        loader: Hydra's config loader.
        value_overrides: The fixed overrides that do not select a group.
        tuning_overrides: The overrides that fit a tuning sweep's runs to its budget. They can
            depend on the clock, so they are applied after the automatic overrides.
        swept_values: The choices or range bounds of each swept key.
        conditional_values: Each key that an entry of `hydra.sweeper.when` sets, with its values.
        conditions: Each key that a condition of `hydra.sweeper.when` tests, with its values.
        env_inspector: Reads the traits of the envs.
        has_swept_groups: If True, an override that applies only to the algorithm or optimizer of
            another group combination is skipped instead of rejected.
    """

    config: DictConfig
    loader: ConfigLoader
    value_overrides: list[str]
    tuning_overrides: Sequence[str]
    swept_values: Mapping[str, Sequence[Any]]
    conditional_values: Sequence[tuple[str, Sequence[Any]]]
    conditions: Sequence[tuple[str, Sequence[Any]]]
    env_inspector: EnvInspector
    has_swept_groups: bool

    def compose_values(
        self, group_overrides: list[str], stored_choices: Mapping[str, AutoChoice] | None
    ) -> ComposedValues:
        """Return the unresolved base config of one group combination.

        Args:
            group_overrides: The overrides that select the groups.
            stored_choices: By group, the automatic choices of the stored trials on the same env,
                or None if there are no such trials.

        Raises:
            ConfigError: If the groups and the fixed overrides cannot be composed.
        """
        if self.has_swept_groups:
            group_overrides = self._drop_unused_optimizers(group_overrides)
        group_config = self._load_groups(group_overrides)
        base_config = self._apply_value_overrides(group_config)

        def recompose(auto_overrides: list[str]) -> DictConfig:
            config = self._load_groups([*auto_overrides, *group_overrides])
            return self._apply_value_overrides(config)

        with translate_hydra_errors():
            resolved = ConfigResolver(
                config=base_config,
                group_choices=get_group_choices(group_config.hydra, group_config),
                find_explicit=lambda: self._find_explicit_overrides(group_config),
                inspect_envs=lambda: self._inspect_envs(base_config),
                recompose=recompose,
                swept_values=self.swept_values,
                conditional_values=self.conditional_values,
                conditions=self.conditions,
                stored_choices=stored_choices,
            ).resolve_new_run()
        values: Any = OmegaConf.to_container(
            apply_overrides(resolved.config, self.tuning_overrides)
        )
        init_from = values.get("init_from")
        if isinstance(init_from, str) and not init_from.startswith("${"):
            # The sweep may be resumed from another working directory.
            values["init_from"] = normalize_init_from(init_from)
        return ComposedValues(values, resolved.choices)

    def _load_groups(self, overrides: list[str]) -> DictConfig:
        with translate_hydra_errors():
            return self.loader.load_sweep_config(self.config, overrides)

    def _find_explicit_overrides(self, group_config: DictConfig) -> ExplicitOverrides:
        """Return what the user fixed or swept in the trials of one group combination."""
        explicit = find_explicit_overrides(group_config.hydra)
        fixed_keys = map(get_override_key, self.value_overrides)
        keys = explicit.keys.union(fixed_keys, self.swept_values, dict(self.conditional_values))
        return ExplicitOverrides(keys - explicit.groups.keys(), explicit.groups, explicit.files)

    def _drop_unused_optimizers(self, group_overrides: list[str]) -> list[str]:
        """Drop the overrides of optimizer groups that the selected algorithm does not have."""
        other_overrides = [
            line for line in group_overrides if get_override_key(line) not in OPTIMIZER_GROUPS
        ]
        if other_overrides == group_overrides:
            return group_overrides
        config = self._load_groups(other_overrides)
        return [
            line
            for line in group_overrides
            if line in other_overrides or line.startswith("+") or get_override_key(line) in config
        ]

    def _apply_value_overrides(self, group_config: DictConfig) -> DictConfig:
        """Return the run's part of `group_config` after `value_overrides`."""
        task_config = drop_hydra_node(group_config)
        overrides = self.value_overrides
        if self.has_swept_groups:
            values = OmegaConf.to_container(task_config)
            overrides = [
                line
                for line in overrides
                if line.startswith("+") or not is_unknown_setting(values, get_override_key(line))
            ]
        return apply_overrides(task_config, overrides)

    def _inspect_envs(self, base_config: DictConfig) -> list[EnvTraits]:
        """Return the traits of each swept variant of the env that can be built."""
        swept_env_values = {
            key: values for key, values in self.swept_values.items() if key.startswith("env.")
        }
        env_variants = itertools.product(*swept_env_values.values())
        config = apply_overrides(base_config, [])
        all_traits = []
        for variant in itertools.islice(env_variants, _MAX_INSPECTED_ENVS):
            with translate_hydra_errors():
                for key, value in zip(swept_env_values, variant, strict=True):
                    OmegaConf.update(config, key, value, force_add=True)
            if traits := self.env_inspector.get_traits(resolve_task_values(config)):
                all_traits.append(traits)
        return all_traits
