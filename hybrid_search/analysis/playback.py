"""One policy in one env: the unit that `eval`, `play` and the report's baselines run."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym

from hybrid_search._utils.call_arguments import convert_kwargs
from hybrid_search._utils.working_directory import enter_working_directory
from hybrid_search.analysis.policy_sources import LoadedFunction, LoadedPolicy, TrainedPolicy
from hybrid_search.envs.descriptor import EnvDescriptor, open_env
from hybrid_search.envs.factory import EnvFactory, validate_call_signature
from hybrid_search.envs.spaces import are_spaces_compatible
from hybrid_search.errors import ConfigError, convert_exit_to_error
from hybrid_search.rollouts.executors.factory import create_executor, run_final_episodes
from hybrid_search.rollouts.function_episodes import Episode
from hybrid_search.settings.base import format_value
from hybrid_search.settings.env import EnvSettings
from hybrid_search.storage.policy import Policy
from hybrid_search.storage.policy_env import get_evaluation_backend, resolve_env_settings


@dataclass(frozen=True, kw_only=True)
class PlaybackEnv:
    """The env in which to evaluate a policy.

    Attributes:
        config: The `env` group and the groups that it refers to, with secrets unresolved.
        factory: The user's factory, which gets `env.kwargs`, or None to look up `env.id`.
        working_directory: The directory that relative paths refer to, or None for the current one.
        truncate_at: The step at which the run truncated endless episodes, if it did.
    """

    config: Mapping[str, Any]
    factory: EnvFactory | None = None
    working_directory: Path | None = None
    truncate_at: int | None = None

    @classmethod
    def from_run(cls, run: TrainedPolicy, factory: EnvFactory | None = None) -> Self:
        """Return the env of a run's final episodes."""
        env_values = run.config["env"] | {"backend": get_evaluation_backend(run.config["env"])}
        return cls(
            config=run.env_config | {"env": env_values},
            factory=factory,
            working_directory=run.working_directory,
            truncate_at=run.summary.get("episodes_cut_at"),
        )

    @property
    def values(self) -> dict[str, Any]:
        """The `env` group, with secrets unresolved."""
        return self.config["env"]

    @property
    def key(self) -> tuple[Any, ...]:
        """A value that is equal for equal envs."""
        return repr(self.config), id(self.factory), self.working_directory, self.truncate_at

    def with_values(self, **values: Any) -> Self:
        """Return a copy in which some values of the `env` group are replaced."""
        return replace(self, config={**self.config, "env": self.values | values})

    def resolve_settings(self) -> EnvSettings:
        """Return the settings, with secrets resolved."""
        return resolve_env_settings(self.config)

    def probe(self) -> EnvDescriptor:
        """Build and probe the env.

        Raises:
            ConfigError: If the settings are invalid, or the env is not supported.
        """
        settings = self.resolve_settings()
        factory = self.factory
        kwargs = settings.resolve_for_purpose("eval").kwargs
        if factory and kwargs:
            validate_call_signature(factory, (), kwargs, f"env.kwargs={format_value(kwargs)}")
            factory = partial(factory, **convert_kwargs(factory, kwargs, "env.kwargs"))
        with enter_working_directory(self.working_directory):
            return open_env(settings, factory, "eval").with_reference_backend()


class Playback(NamedTuple):
    """The episodes of one policy in one env.

    Attributes:
        policy: The policy.
        env: The env.
        seed: The seed from which the episodes' seeds are derived.
        episode_count: The number of episodes. A vector env may round it up.
    """

    policy: LoadedPolicy
    env: PlaybackEnv
    seed: int
    episode_count: int = 1


def get_function_wrappers(
    function: LoadedFunction, run: TrainedPolicy, *, wrap_functions: bool
) -> list[Any] | None:
    """Return the run's `env.wrappers` if the function expects them, and otherwise None.

    A function is written for the bare env, unless the run has cloned it through those wrappers.
    """
    is_teacher = run.config.get("init_from") == function.name
    return run.config["env"]["wrappers"] if wrap_functions or is_teacher else None


def check_env_compatibility(
    policy: Policy, env_id: str, spaces: tuple[gym.Space, gym.Space], *, has_action_mask: bool
) -> None:
    """Check that a trained policy can act in an env with these observation and action spaces.

    Raises:
        ConfigError: If the spaces or the use of action masks differ from those in training.
    """
    if not are_spaces_compatible((policy.observation_space, policy.action_space), spaces):
        observation_space, action_space = spaces
        raise ConfigError(
            f"{env_id} no longer has the spaces that this policy was trained for: it has "
            f"{observation_space} and {action_space}, not {policy.observation_space} and "
            f"{policy.action_space}."
        )
    expects_action_mask = policy.architecture.action.is_masked
    if has_action_mask and not expects_action_mask:
        raise ConfigError(
            f"{env_id} has an action mask, and the policy was trained without one. "
            "Add env.use_masks=false."
        )
    if expects_action_mask and not has_action_mask:
        raise ConfigError(f"{env_id} has no action mask, and the policy was trained with one.")


def run_trained_policy(
    playback: Playback, descriptor: EnvDescriptor, worker_count: int
) -> list[Episode]:
    """Run a trained policy deterministically. Its run's seed and env give the final episodes.

    Raises:
        ConfigError: If the policy is incompatible with the env.
    """
    run = playback.policy
    assert isinstance(run, TrainedPolicy)
    policy = run.policy
    has_action_mask = descriptor.action_layout.is_masked
    check_env_compatibility(
        policy, descriptor.id, descriptor.spaces, has_action_mask=has_action_mask
    )
    # Training may have detected a state leak between episodes that the short probe misses.
    may_leak_state = descriptor.reuse_instances and not run.summary.get("repeatable")
    is_sequential = bool(descriptor.nondeterminism_reason) or may_leak_state
    descriptor = descriptor.with_network_layout(policy.network)
    descriptor = descriptor.with_offset(policy.observation_offset)
    with (
        enter_working_directory(playback.env.working_directory),
        convert_exit_to_error(),
        closing(create_executor(descriptor, worker_count, is_evaluation=True)) as executor,
    ):
        executor.truncate_at = playback.env.truncate_at
        results = run_final_episodes(
            executor,
            policy.policy_params,
            playback.seed,
            playback.episode_count,
            sequential=is_sequential,
        )
    infos = results.episode_infos or [{} for _ in results.returns]
    return list(
        map(Episode, results.returns.tolist(), results.lengths.tolist(), infos, strict=True)
    )
