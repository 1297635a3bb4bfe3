"""The measurements with which a new sweep is fitted to its budget, before it writes any file."""

import time

from hybrid_search.analysis.step_counts import count_total_steps
from hybrid_search.config.overrides import ExplicitOverrides
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.sweep.execution.factory import SweepExecutors
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.scheduling import budget_scaling
from hybrid_search.sweep.scheduling.budget_scaling import BudgetScaler, TimeEstimate
from hybrid_search.sweep.scheduling.budget_usage import BudgetUsage
from hybrid_search.sweep.scheduling.run_cost import RunCostModel
from hybrid_search.sweep.settings import DEFAULT_OBJECTIVE_STEPS
from hybrid_search.sweep.trial_screening import TrialScreener


def can_shorten_runs(plan: SweepPlan, explicit_overrides: ExplicitOverrides) -> bool:
    """Return whether a new sweep chooses its own `stop.max_env_steps`."""
    is_budgeted_tuning = plan.sweeper.tune and plan.sweeper.has_budget
    return is_budgeted_tuning and not explicit_overrides.overlaps("stop.max_env_steps")


def fit_runs_to_budget(
    plan: SweepPlan,
    explicit_overrides: ExplicitOverrides,
    executors: SweepExecutors,
    screener: TrialScreener,
    usage: BudgetUsage,
) -> dict[str, int | bool]:
    """Check that the budget of a new sweep suffices, and choose a tuning sweep's run length.

    Args:
        plan: The sweep's plan.
        explicit_overrides: The settings that the user has set, which are not changed.
        executors: The sweep's executors.
        screener: Probes the env.
        usage: Receives the steps of the calibration, and the cost of a run.

    Returns:
        The settings that the sweep's runs must have instead of the plan's, by dotted key.

    Raises:
        ConfigError: If the budget is too small. The message has the smallest that would do.
    """
    sweeper = plan.sweeper
    stop = plan.reference_settings.stop
    changes: dict[str, int | bool] = {}
    can_shorten = can_shorten_runs(plan, explicit_overrides)
    if sweeper.max_env_steps or (sweeper.tune and sweeper.timeout):
        try:
            cost_model = _create_cost_model(plan, screener)
        except HybridSearchError:
            if sweeper.tune:
                raise
            return changes  # The reference trial reports this error, and other trials can run.
        scaler = BudgetScaler(plan, cost_model, can_shorten=can_shorten)
        scaler.check_step_budget(executors.local.probe_step_count + screener.probe_step_count)
        time_estimate = None
        if sweeper.tune and sweeper.timeout:
            time_estimate = _calibrate_speed(plan, executors, usage)
            scaler.check_timeout(time_estimate)
        train_steps = stop.max_env_steps or DEFAULT_OBJECTIVE_STEPS
        if can_shorten:
            train_steps = scaler.compute_train_steps(time_estimate)
            changes["stop.max_env_steps"] = train_steps
        usage.max_run_steps = cost_model.compute_max_steps(train_steps)
        usage.job_probe_steps = cost_model.probe_step_count
    has_overshoot = stop.allow_overshoot and (can_shorten or stop.max_env_steps)
    if sweeper.tune and has_overshoot and not explicit_overrides.overlaps("stop.allow_overshoot"):
        changes["stop.allow_overshoot"] = False
    return changes


def check_default_trial_fits(plan: SweepPlan, screener: TrialScreener) -> None:
    """Raise `ConfigError` if the defaults, which tuning must compare with, cannot be trained."""
    reason = screener.find_exclusion_reason(plan, plan.default_params[0])
    if reason:
        raise ConfigError(
            f"the default trial cannot be trained: {reason}. Raise stop.max_env_steps, or set "
            "stop.allow_overshoot=true."
        )


def _create_cost_model(plan: SweepPlan, screener: TrialScreener) -> RunCostModel:
    settings = plan.reference_settings
    envs = screener.probe_envs(settings)
    return RunCostModel(
        settings=settings,
        iteration_steps=screener.count_iteration_steps(settings) or envs.first_episode_length,
        probe_step_count=envs.probe_step_count,
        time_limit=envs.time_limit,
        first_episode_length=envs.first_episode_length,
    )


def _calibrate_speed(
    plan: SweepPlan, executors: SweepExecutors, usage: BudgetUsage
) -> TimeEstimate:
    """Train the defaults for a few seconds."""
    settings = budget_scaling.build_calibration_settings(plan, is_local=executors.training.is_local)
    summary = executors.local.call_function(budget_scaling.run_calibration, settings=settings)
    usage.overhead_steps += count_total_steps(summary)
    return TimeEstimate(
        steps_per_second=(summary["env_steps"] + summary["eval_steps"]) / summary["train_seconds"],
        seconds_left=usage.deadline - time.time(),
        job_count=executors.training.max_jobs,
    )
