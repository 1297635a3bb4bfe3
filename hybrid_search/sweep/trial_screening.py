"""Finds the trials whose smallest iteration does not fit their step budget, before they run.

The algorithm is set up in a local worker, on an env that is probed only once. A trial that is
excluded therefore takes no env steps.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from hybrid_search.config.validation import resolve_secrets
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError, CorruptFileError, HybridSearchError
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.files import FORMAT_VERSION, read_json, write_atomically
from hybrid_search.sweep.execution.local import LocalJobExecutor
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.store import format_trial_name
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.training.run_envs import bind_envs, open_envs
from hybrid_search.training.step_counts import count_probe_steps

_EXCLUSION_FILE = "excluded.json"
_MAX_CACHED_ENVS = 20


class ProbedEnvs(NamedTuple):
    """What a worker has found out about the envs of a run.

    Attributes:
        pickled_envs: The `RunEnvs`. Only workers unpickle them, since that imports the user's code.
        probe_step_count: The env steps of the probe, which every job repeats.
        time_limit: The evaluation env's maximum episode length, if it has one.
        first_episode_length: The length of the probe's first episode, or else the time limit.
    """

    pickled_envs: bytes
    probe_step_count: int
    time_limit: int | None
    first_episode_length: int


class StepRequirement(NamedTuple):
    """The `min_env_steps` and the `iteration_steps` of a `BudgetTooSmallError`."""

    min_env_steps: int
    iteration_steps: int


class TrialScreener:
    """Sets up algorithms in a local worker, to find out how many steps their iterations take.

    Args:
        executor: The executor whose workers do that.

    Attributes:
        probe_step_count: The env steps of all of its probes.
    """

    def __init__(self, executor: LocalJobExecutor) -> None:
        self._executor = executor
        self._envs_by_settings: dict[str, ProbedEnvs] = {}
        self.probe_step_count = 0

    def probe_envs(self, settings: RunSettings) -> ProbedEnvs:
        """Probe the envs of a run, unless a recent run had the same `env` settings."""
        key = repr(settings.env)
        if key not in self._envs_by_settings:
            if len(self._envs_by_settings) == _MAX_CACHED_ENVS:
                self._envs_by_settings.popitem()
            envs = self._executor.call_function(_probe_envs, settings=settings)
            self._envs_by_settings[key] = envs
            self.probe_step_count += envs.probe_step_count
        return self._envs_by_settings[key]

    def count_iteration_steps(self, settings: RunSettings) -> int:
        """Return the expected steps of one whole iteration, or 0 if they are unknown."""
        stop = settings.stop.model_copy(update={"max_env_steps": 1, "allow_overshoot": False})
        requirement = self._find_unmet_requirement(settings.model_copy(update={"stop": stop}))
        return requirement.iteration_steps if requirement else 0

    def find_exclusion_reason(self, plan: SweepPlan, params: TrialParams) -> str | None:
        """Return why a trial cannot train within its `stop.max_env_steps`, or None if it can."""
        try:
            settings = plan.build_settings(params, plan.seeds[0])
        except ConfigError:
            return None  # The dispatcher fails the trial.
        stop = settings.stop
        if stop.max_env_steps is None or stop.allow_overshoot:
            return None
        requirement = self._find_unmet_requirement(settings)
        if requirement is None:
            return None
        return (
            f"its smallest iteration needs stop.max_env_steps={requirement.min_env_steps}, "
            f"not {stop.max_env_steps}"
        )

    def _find_unmet_requirement(self, settings: RunSettings) -> StepRequirement | None:
        try:
            return self._executor.call_function(
                _set_up_algorithm,
                settings=settings.model_copy(update={"device": "cpu"}),
                pickled_envs=self.probe_envs(settings).pickled_envs,
            )
        except HybridSearchError:
            return None  # Any other error is left to the run, which reports it.


def save_exclusion(plan: SweepPlan, number: int, reason: str | None) -> None:
    """Record why the trial with `number` is excluded, or with None that it is not."""
    path = _get_exclusion_path(plan, number)
    # A sweep that starts over may find the file of an earlier trial with this number.
    if reason or path.exists():
        content = {"format_version": FORMAT_VERSION, "reason": reason}
        write_atomically(path, json.dumps(content, indent=2) + "\n")


def load_exclusion(plan: SweepPlan, number: int) -> str | None:
    """Return the reason that `save_exclusion` has recorded, if there is one."""
    with suppress(CorruptFileError):
        return read_json(_get_exclusion_path(plan, number), ["reason"], remedy="")["reason"]
    return None


def _get_exclusion_path(plan: SweepPlan, number: int) -> Path:
    return plan.directory / format_trial_name(number) / _EXCLUSION_FILE


def _probe_envs(env_factory: EnvFactory | None, *, settings: RunSettings) -> ProbedEnvs:
    """Open the envs of a run. This runs in a worker."""
    env_settings = resolve_secrets(settings).env
    envs = open_envs(env_settings, env_factory)
    return ProbedEnvs(
        pickled_envs=cloudpickle.dumps(envs),
        probe_step_count=count_probe_steps(envs, env_settings),
        time_limit=envs.eval.time_limit,
        first_episode_length=envs.eval.first_episode_length or envs.eval.time_limit or 1,
    )


def _set_up_algorithm(
    _env_factory: EnvFactory | None, *, settings: RunSettings, pickled_envs: bytes
) -> StepRequirement | None:
    """Return what the algorithm needs if its budget is too small. This runs in a worker."""
    from hybrid_search.runtime.step_budget import BudgetTooSmallError
    from hybrid_search.training.components import check_algorithm_setup

    settings = resolve_secrets(settings)
    envs = bind_envs(cloudpickle.loads(pickled_envs), settings, overrides=())
    try:
        check_algorithm_setup(settings, envs.train)
    except BudgetTooSmallError as error:
        return StepRequirement(error.min_env_steps, error.iteration_steps)
    return None
