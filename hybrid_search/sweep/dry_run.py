"""The dry run, which lists what a sweep would train and what that would cost. It writes nothing."""

import math
from typing import Any, NamedTuple

from hybrid_search.analysis.objectives import get_tie_break_key
from hybrid_search.analysis.tables import to_text
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.store import format_run_name, format_trial_name
from hybrid_search.sweep.results.trial_params import load_trial_params
from hybrid_search.sweep.scheduling.budget_scaling import MIN_ITERATIONS, TARGET_RUN_COUNT
from hybrid_search.sweep.scheduling.halving import compute_rung_quotas, estimate_max_runs
from hybrid_search.sweep.space.dimension import TrialParams

_MAX_LISTED_TRIALS = 1000


class _SearchEstimate(NamedTuple):
    """A listing of the search, and its remaining cost without halving. Costs may be infinite."""

    lines: list[str]
    run_count: float
    train_steps: float


def format_dry_run(plan: SweepPlan, *, is_run_length_scaled: bool) -> str:
    """Describe a sweep's trials, or its search space, and their cost.

    Args:
        plan: The sweep's plan.
        is_run_length_scaled: Whether the run length is chosen only when the sweep starts.
    """
    sweeper = plan.sweeper
    estimate = _estimate_grid(plan) if plan.is_grid else _estimate_sampled_search(plan)
    lines = list(estimate.lines)
    if estimate.run_count < math.inf:
        lines.append(_format_search_cost(plan, estimate))
    if plan.rungs and not sweeper.has_budget:
        lines.append(_format_rung_quotas(plan))
    if plan.holdout_seeds:
        lines.append(_format_holdout_cost(plan, is_run_length_scaled=is_run_length_scaled))
    if sweeper.has_budget:
        limits = []
        if sweeper.timeout:
            limits.append(f"{sweeper.timeout:,g} s")
        if sweeper.max_env_steps:
            limits.append(f"{sweeper.max_env_steps:,} env steps")
        lines.append(f"The whole sweep stays within {' and '.join(limits)}.")
    if is_run_length_scaled:
        lines.append(
            f"Runs are shortened until about {TARGET_RUN_COUNT} of them fit, but not below "
            f"{MIN_ITERATIONS} iterations of the defaults."
        )
    if sweeper.has_budget:
        lines.append("Whether the budget suffices is checked at the start, which probes the env.")
    return "\n".join(lines)


def _build_grid_row(plan: SweepPlan, params: TrialParams, number: int | None) -> dict[str, Any]:
    """Return a grid point's table row. `number` is None if its trial has not been created."""
    row = {key: params.get(key) for key in plan.space.keys}
    try:
        stop = plan.build_settings(params).stop
    except ConfigError as error:
        return row | {"runs left": 0, "steps each": None, "error": str(error)}
    finished_count = 0
    if number is not None:
        trial_path = plan.directory / format_trial_name(number)
        finished_count = sum(
            RunDirectory(trial_path / format_run_name(seed)).summary_path.exists()
            for seed in plan.seeds
        )
    return row | {"runs left": len(plan.seeds) - finished_count, "steps each": stop.max_env_steps}


def _estimate_grid(plan: SweepPlan) -> _SearchEstimate:
    numbers_by_key = {
        get_tie_break_key(params): number
        for number, params in load_trial_params(plan, study_params={}).items()
    }
    rows = [
        _build_grid_row(plan, params, numbers_by_key.get(get_tie_break_key(params)))
        for params in plan.grid[:_MAX_LISTED_TRIALS]
    ]
    lines = [to_text(rows)]
    if len(plan.grid) > len(rows):
        lines.append(f"... and {len(plan.grid) - len(rows):,} more, assumed to cost the same")
    pending_rows = [row for row in rows if row["runs left"]]
    run_count = sum(row["runs left"] for row in pending_rows)
    train_steps = sum(row["runs left"] * (row["steps each"] or math.inf) for row in pending_rows)
    scale = len(plan.grid) / len(rows)
    return _SearchEstimate(lines, scale * run_count, scale * train_steps)


def _estimate_sampled_search(plan: SweepPlan) -> _SearchEstimate:
    space = plan.space
    rows = [
        {"setting": key, "values": str(dimension)} for key, dimension in space.dimensions.items()
    ]
    for conditional_space in space.conditional_spaces:
        for key, dimension in conditional_space.dimensions.items():
            row = {"setting": key, "values": str(dimension)}
            if conditional_space.condition_text:
                row["only if"] = conditional_space.condition_text
            rows.append(row)
    lines = [to_text(rows)]
    if plan.default_params:
        lines.append("The defaults are tried first.")
    finished_count = len(list(plan.directory.glob("trial-*/seed-*/summary.json")))
    run_count = max(0, plan.trial_count * len(plan.seeds) - finished_count)
    steps_per_run = plan.reference_settings.stop.max_env_steps or math.inf
    train_steps = run_count * steps_per_run if run_count else 0
    return _SearchEstimate(lines, run_count, train_steps)


def _format_search_cost(plan: SweepPlan, estimate: _SearchEstimate) -> str:
    run_count = estimate.run_count
    train_steps = estimate.train_steps
    if run_count and plan.rungs and not plan.sweeper.has_budget:
        max_runs = math.ceil(estimate_max_runs(plan.rungs, plan.trial_count, len(plan.seeds)))
        fraction = min(1, max_runs / run_count)
        run_count *= fraction
        train_steps *= fraction
    cost = "no limit on their steps"
    if train_steps < math.inf:
        cost = f"{train_steps:,.0f} training steps"
    may_stop_early = plan.allocates_seeds or plan.sweeper.pruner or plan.sweeper.has_budget
    qualifier = "at most " if may_stop_early else ""
    return f"{plan.trial_count:,} trials: {qualifier}{run_count:,.0f} runs left, with {cost}."


def _format_rung_quotas(plan: SweepPlan) -> str:
    quotas = compute_rung_quotas(plan.rungs, math.inf, plan.trial_count)
    stages = ", ".join(
        f"{quota:,.0f} to {milestone:.0%}"
        for quota, milestone in zip(quotas, [*plan.rungs, 1.0], strict=True)
    )
    return f"Halving trains {stages} of a run, and gives the finalists more seeds."


def _format_holdout_cost(plan: SweepPlan, *, is_run_length_scaled: bool) -> str:
    run_count = len(plan.holdout_seeds) * plan.holdout_trial_count
    steps_per_run = plan.reference_settings.stop.max_env_steps
    length = f" of {steps_per_run:,} steps" if steps_per_run and not is_run_length_scaled else ""
    qualifier = "at most " if plan.sweeper.has_budget else ""
    return f"The holdout adds {qualifier}{run_count} runs{length}."
