"""Reads an env's spaces and time limit without taking a step in it."""

import json
from contextlib import closing
from typing import Any

from hybrid_search._utils.env_interpolation import resolve_interpolations
from hybrid_search.config.default_rule import EnvTraits
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.factory import EnvFactory, create_env_factory
from hybrid_search.envs.instance import EnvInstance, EnvProperties, IsolatedEnvInstance
from hybrid_search.errors import ConfigError, convert_exit_to_error
from hybrid_search.settings.base import parse_settings
from hybrid_search.settings.env import EnvSettings


class EnvInspector:
    """Answers questions about the spaces of envs, and builds each env only once."""

    def __init__(self, env_factory: EnvFactory | None) -> None:
        """Create an inspector. `env_factory` is the user's callable, if the env comes from one."""
        self._env_factory = env_factory
        self._properties_by_env: dict[str, EnvProperties | None] = {}

    def get_traits(self, values: dict[str, Any]) -> EnvTraits | None:
        """Return the traits of a run's env, or None if it cannot be built or is not supported."""
        properties = self._get_properties(values)
        try:
            return EnvTraits.from_env(properties) if properties else None
        except ConfigError:
            return None  # A run that uses this env reports the error.

    def has_continuous_actions(self, values: dict[str, Any]) -> bool:
        """Return whether a run's env can be built and has continuous actions."""
        properties = self._get_properties(values)
        if properties is None:
            return False
        return ActionLayout.from_space(properties.action_space).continuous_dim > 0

    def _get_properties(self, values: dict[str, Any]) -> EnvProperties | None:
        env_values = resolve_interpolations(values)["env"]
        cache_key = json.dumps(env_values)
        if cache_key not in self._properties_by_env:
            self._properties_by_env[cache_key] = self._read_properties(env_values)
        return self._properties_by_env[cache_key]

    def _read_properties(self, env_values: dict[str, Any]) -> EnvProperties | None:
        try:
            settings = parse_settings(EnvSettings, env_values, "env").resolve_for_purpose("train")
            instance_class = IsolatedEnvInstance if settings.isolate else EnvInstance
            with convert_exit_to_error():
                factory = create_env_factory(settings, self._env_factory)
                with closing(instance_class(factory, use_masks=False)) as instance:
                    return instance.get_properties()
        except Exception:
            return None  # A run that uses this env reports the error.
