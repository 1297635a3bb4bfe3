"""The description of its env that a policy carries, and the creation of that env."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from hybrid_search._utils.env_interpolation import find_interpolations, resolve_interpolations
from hybrid_search._utils.working_directory import enter_working_directory
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import parse_settings
from hybrid_search.settings.env import FACTORY_PREFIX, EnvSettings
from hybrid_search.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from hybrid_search.envs.factory import EnvFactory

_REFERENCED_GROUP_PATTERN = re.compile(r"\$\{\s*(?:oc\.select:\s*|\.*)(\w+)")
_SECRET_NAME_PATTERN = re.compile(
    r"\w*(password|secret|credentials?|(api|access|auth)_?(key|token))", re.IGNORECASE
)


def select_env_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `env` group of a run's settings, and the groups that its interpolations refer to.

    Args:
        settings: The run's settings as they are stored, with secrets unresolved.
    """
    env_config: dict[str, Any] = {}
    pending_groups = ["env"]
    while pending_groups:
        group = pending_groups.pop()
        if group in settings and group not in env_config:
            env_config[group] = settings[group]
            for _, text in find_interpolations(settings[group]):
                pending_groups += _REFERENCED_GROUP_PATTERN.findall(text)
    return replace_literal_secrets(env_config)


def replace_literal_secrets(value: Any, name: str = "") -> Any:
    """Replace each string that is named like a secret by a reference to an environment variable.

    Users share policy files, unlike the run directory's `config.yaml`.
    """
    if isinstance(value, Mapping):
        return {key: replace_literal_secrets(child, str(key)) for key, child in value.items()}
    if isinstance(value, list):
        return [replace_literal_secrets(child) for child in value]
    is_literal = isinstance(value, str) and "${" not in value
    if is_literal and _SECRET_NAME_PATTERN.fullmatch(name):
        return f"${{oc.env:{name.upper()}}}"
    return value


def resolve_env_settings(config: Mapping[str, Any]) -> EnvSettings:
    """Return the `env` group of `config`, with its secrets resolved."""
    return parse_settings(EnvSettings, resolve_interpolations(dict(config))["env"], "env")


def get_evaluation_backend(env_values: Mapping[str, Any]) -> str:
    """Return the `env.backend` of the final episodes of a run with this `env` group."""
    from hybrid_search.envs.descriptor import is_envpool_substitute

    settings = parse_settings(EnvSettings, dict(env_values), "env")
    return "gymnasium" if is_envpool_substitute(settings) else settings.backend


def create_evaluation_env(
    settings: EnvSettings, factory: EnvFactory | None, extra_kwargs: Mapping[str, Any]
) -> gym.Env:
    """Create one instance of the evaluation env, with additional constructor arguments."""
    from hybrid_search.envs.factory import create_env_factory

    eval_settings = settings.resolve_for_purpose("eval")
    kwargs = {**eval_settings.kwargs, **extra_kwargs}
    return create_env_factory(eval_settings.model_copy(update={"kwargs": kwargs}), factory)()


class _WorkingDirectoryWrapper(gym.Wrapper):
    """Resets, steps and renders an env in the directory that its relative paths refer to."""

    def __init__(self, env: gym.Env, directory: Path) -> None:
        super().__init__(env)
        self._directory = directory

    def reset(self, **kwargs: Any) -> Any:
        with enter_working_directory(self._directory):
            return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        with enter_working_directory(self._directory):
            return self.env.step(action)

    def render(self) -> Any:
        with enter_working_directory(self._directory):
            return self.env.render()


@dataclass(frozen=True)
class PolicyEnv:
    """The env in which a policy was evaluated. Only `create_env` imports or runs any of its code.

    Attributes:
        config: The result of `select_env_config`.
        run_directory: The run that the policy was loaded from, if any.
    """

    config: Mapping[str, Any]
    run_directory: RunDirectory | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The `env` group, with secrets unresolved."""
        return self.config["env"]

    @property
    def wrappers(self) -> list[dict[str, Any]]:
        """The `name` and `kwargs` of each wrapper of the evaluation env, innermost first."""
        settings = parse_settings(EnvSettings, self.settings, "env").resolve_for_purpose("eval")
        return [wrapper.model_dump() for wrapper in settings.wrappers]

    def format_wrapper_notice(self) -> str | None:
        """Return the sentence that names the wrappers, or None if the env has none."""
        wrapper_names = [wrapper["name"] for wrapper in self.wrappers]
        if not wrapper_names:
            return None
        return (
            f"The policy needs {self.settings['id']} wrapped in {', '.join(wrapper_names)}. "
            "policy.create_env() builds that env."
        )

    def to_onnx_metadata(self) -> dict[str, str]:
        """Return the entries of an ONNX model's `metadata_props` that describe the env."""
        return {
            "env_id": self.settings["id"],
            "env_wrappers": json.dumps(self.wrappers),
        }

    def create_env(self, factory: EnvFactory | None, kwargs: Mapping[str, Any]) -> gym.Env:
        """Implement `Policy.create_env`."""
        env_id = self.settings["id"]
        if env_id.startswith(FACTORY_PREFIX) and factory is None:
            raise ConfigError(
                f"the policy's env came from the function {env_id.removeprefix(FACTORY_PREFIX)}, "
                "which a policy file cannot store. Pass it as create_env(factory=...)."
            )
        if factory and kwargs:
            raise ConfigError(
                f"create_env does not pass {', '.join(kwargs)} to `factory`. Set that in the "
                "factory instead."
            )
        env_values = self.settings | {"backend": get_evaluation_backend(self.settings)}
        settings = resolve_env_settings({**self.config, "env": env_values})
        directory = self._find_other_working_directory() if factory is None else None
        with enter_working_directory(directory):
            env = create_evaluation_env(settings, factory, kwargs)
        return _WorkingDirectoryWrapper(env, directory) if directory else env

    def _find_other_working_directory(self) -> Path | None:
        """Return the run's working directory if it is not the current one and the env needs it."""
        if self.run_directory is None:
            return None
        directory = self.run_directory.find_working_directory()
        if directory in (None, Path.cwd()):
            return None
        return directory if self.run_directory.read_code_version().env_sources else None
