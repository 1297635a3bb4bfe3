"""Rejects an objective or a constraint on an `info` key that the env does not report."""

import difflib
import itertools
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from hybrid_search._utils.info_keys import SUM_SUFFIX, split_info_key
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError, HybridSearchError, StorageError
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.execution.local import LocalJobExecutor
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.trial_screening import TrialScreener

if TYPE_CHECKING:
    from hybrid_search.envs.instance import AnyEnvInstance, StepResult

_MAX_EPISODES = 5
_MAX_ENVS = 3


class _ReportedKeys(NamedTuple):
    """The keys of the scripted episodes that ended, or None if none did, and their env steps."""

    keys: set[str] | None
    step_count: int


class _InfoRecorder:
    """Wraps an env instance, and keeps the info of each episode that ends."""

    def __init__(self, instance: AnyEnvInstance) -> None:
        self.reset = instance.reset
        self.episode_infos: list[dict[str, float]] = []
        self._instance = instance

    def step(self, action: Any) -> StepResult:
        result = self._instance.step(action)
        *_, episode_info = result
        if episode_info is not None:
            self.episode_infos.append(episode_info)
        return result


def check_metrics_are_reported(
    plan: SweepPlan, executor: LocalJobExecutor, screener: TrialScreener
) -> None:
    """Check `plan.new_info_keys` against the finished runs, or else against scripted episodes.

    Args:
        plan: The sweep's plan.
        executor: The executor whose worker runs the episodes.
        screener: Probes the envs. The episodes' steps are added to its `probe_step_count`.

    Raises:
        ConfigError: If a key is never reported. The message lists those that are.
    """
    expected_keys = plan.new_info_keys
    if not (expected_keys and plan.sweeper.check_metrics):
        return
    sources = {
        "the sweep's finished runs": _iter_stored_keys(plan),
        "episodes with random actions": _iter_scripted_keys(plan, executor, screener),
    }
    for source_name, key_sets in sources.items():
        reported_keys: set[str] | None = None
        for keys in key_sets:
            reported_keys = {*(reported_keys or ()), *keys}
            if expected_keys <= reported_keys:
                return
        if reported_keys is not None:
            missing_key = min(expected_keys - reported_keys)
            raise ConfigError(_format_missing_key(missing_key, reported_keys, source_name))


def _format_missing_key(key: str, reported_keys: Collection[str], source_name: str) -> str:
    names = sorted({split_info_key(reported, reported_keys)[0] for reported in reported_keys})
    message = f"{source_name} do not report {INFO_PREFIX}{key}."
    if close_keys := difflib.get_close_matches(key, sorted(reported_keys), n=1):
        message += f" Did you mean {INFO_PREFIX}{close_keys[0]}?"
    available_names = ", ".join(["final_return", *(INFO_PREFIX + name for name in names)])
    message += f" For hydra.sweeper.objective and hydra.sweeper.constraints, use {available_names}."
    if any(reported.endswith(SUM_SUFFIX) for reported in reported_keys):
        message += " An info name takes the suffix _sum, _mean, _min or _max."
    return f"{message} If only some policies cause that key, set hydra.sweeper.check_metrics=false."


def _iter_stored_keys(plan: SweepPlan) -> Iterator[Collection[str]]:
    for summary_path in plan.directory.glob("trial-*/seed-*/summary.json"):
        with suppress(StorageError):
            if summary := RunDirectory(summary_path.parent).read_summary():
                yield summary["info"]


def _iter_scripted_keys(
    plan: SweepPlan, executor: LocalJobExecutor, screener: TrialScreener
) -> Iterator[Collection[str]]:
    """Yield the keys of the first few distinct envs in the search space."""
    checked_envs = []
    for _, settings in plan.iter_valid_trials():
        if settings.env in checked_envs:
            continue
        checked_envs.append(settings.env)
        with suppress(HybridSearchError):  # The trial's runs report such an error.
            result = executor.call_function(
                _run_scripted_episodes,
                settings=settings,
                pickled_envs=screener.probe_envs(settings).pickled_envs,
                expected_keys=plan.new_info_keys,
            )
            screener.probe_step_count += result.step_count
            if result.keys is not None:
                yield result.keys
        if len(checked_envs) == _MAX_ENVS:
            return


def _run_scripted_episodes(
    _env_factory: EnvFactory | None,
    *,
    settings: RunSettings,
    pickled_envs: bytes,
    expected_keys: set[str],
) -> _ReportedKeys:
    """Run episodes of the evaluation env until it has reported `expected_keys`, in a worker."""
    from hybrid_search.envs.descriptor import FALLBACK_TIME_LIMIT
    from hybrid_search.envs.step_counter import StepCounter
    from hybrid_search.envs.trace import ScriptedPolicy

    env = cloudpickle.loads(pickled_envs).eval
    step_counter = StepCounter()
    keys: set[str] = set()
    with closing(env.create_instance(step_counter)) as instance:
        recorder: Any = _InfoRecorder(instance)
        steps = ScriptedPolicy(env.spaces).iter_steps(recorder)
        max_steps = _MAX_EPISODES * (env.time_limit or FALLBACK_TIME_LIMIT)
        for step in itertools.islice(steps, 0 if env.is_endless else max_steps + _MAX_EPISODES):
            if step.done:
                keys.update(recorder.episode_infos[-1])
                if expected_keys <= keys or len(recorder.episode_infos) == _MAX_EPISODES:
                    break
    return _ReportedKeys(keys if recorder.episode_infos else None, step_counter.count)
