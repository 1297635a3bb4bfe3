"""The options of a run that are not settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.stopping import NEVER_PAUSE, PauseCondition

if TYPE_CHECKING:
    from hybrid_search.config.default_rule import AutoChoice
    from hybrid_search.envs.factory import EnvFactory
    from hybrid_search.training.run_envs import RunEnvs


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How one call of `run_training` executes a run.

    Attributes:
        overrides: The user's overrides, none of which may set a setting that the env leaves unused.
        env_factory: A function that creates the env, in place of `env.id`.
        quiet: Whether to suppress progress output.
        group_choices: The choice of each config group. A new run stores them, so that a later
            command can be compared with them.
        auto_choices: Those of the choices that the rule for the defaults made. A new run prints
            and stores them.
        envs: The run's envs, if they have already been probed.
        pause: When to checkpoint the run and return without finishing it.
        callbacks: Observers that are not part of the run's identity or checkpoints, unlike those of
            the `callbacks` setting. They run after those and before the tracker.
    """

    overrides: Sequence[str] = ()
    env_factory: EnvFactory | None = None
    quiet: bool = False
    group_choices: Mapping[str, str] = field(default_factory=dict)
    auto_choices: Sequence[AutoChoice] = ()
    envs: RunEnvs | None = None
    pause: PauseCondition = NEVER_PAUSE
    callbacks: Sequence[Callback] = ()


DEFAULT_OPTIONS = RunOptions()
