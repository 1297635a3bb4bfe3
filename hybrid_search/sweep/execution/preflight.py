"""The checks that a sweep runs in a local worker before it trains anything."""

from collections.abc import Mapping
from contextlib import suppress

from hybrid_search.errors import ConfigError, CorruptFileError, HybridSearchError
from hybrid_search.settings.env import EnvSettings
from hybrid_search.storage.code_version import CodeVersion
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.execution.factory import SweepExecutors
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.store import format_run_name, format_trial_name
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.training.run_envs import check_same_envs

_MAX_CHECKED_ENVS = 20


def check_any_trial_can_start(plan: SweepPlan, executors: SweepExecutors, *, is_new: bool) -> None:
    """Check that at least one trial can start training.

    Args:
        plan: The sweep's plan.
        executors: The sweep's executors. This machine is checked only if it trains the runs.
        is_new: Whether the sweep has no trials yet. Only then is `init_from` checked.

    Raises:
        HybridSearchError: The first trial's error, if no trial can start. In a tuning sweep, the
            default trial must be able to start.
        ConfigError: If the objective is `steps_to_target` and there is no target.
    """
    errors = []
    checked_setups = []
    for params, settings in plan.iter_valid_trials():
        setup = (settings.env, settings.algo, settings.network, settings.callbacks)
        if setup in checked_setups:
            continue
        checked_setups.append(setup)
        try:
            result = executors.local.run_preflight_check(
                settings,
                plan.space.get_overrides(params),
                check_machine=executors.training.is_local,
                check_warm_start=is_new,
            )
        except HybridSearchError as error:
            errors.append(error)
            if plan.default_params:  # Without the defaults, there is no baseline to tune against.
                break
            continue
        has_target = result.reward_threshold is not None or settings.stop.target_return is not None
        if plan.objective.name == "steps_to_target" and not has_target:
            raise ConfigError("objective=steps_to_target needs a target. Set stop.target_return.")
        return
    raise errors[0]


def check_envs_unchanged(
    plan: SweepPlan, executors: SweepExecutors, params_by_trial: Mapping[int, TrialParams]
) -> None:
    """Check that the envs of the stored runs still have the same code and data.

    New runs would otherwise be ranked against runs on a different env. One run is checked for each
    distinct env setting, up to `_MAX_CHECKED_ENVS`.

    Raises:
        ConfigError: If an env's fingerprint differs from the stored one.
    """
    code = plan.manifest.identity.code or CodeVersion()
    checked_envs: list[EnvSettings] = []
    for number, params in sorted(params_by_trial.items()):
        if len(checked_envs) >= _MAX_CHECKED_ENVS:
            return
        for seed in plan.seeds:
            path = plan.directory / format_trial_name(number) / format_run_name(seed)
            run_directory = RunDirectory(path)
            if not run_directory.checkpoint_path.exists():
                continue
            settings = plan.build_settings(params, seed)
            if settings.env not in checked_envs and run_directory.metadata_path.exists():
                checked_envs.append(settings.env)
                result = executors.local.run_preflight_check(settings)
                with suppress(CorruptFileError):
                    check_same_envs(run_directory, result.fingerprints, code)
            break  # The trial's first run with a checkpoint stands for all of its runs.
