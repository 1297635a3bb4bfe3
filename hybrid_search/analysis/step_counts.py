"""The step counts by which runs are compared, and the rule that says when two are equal.

No result counts as better than one that had fewer training steps.
"""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from hybrid_search.analysis.loading.runs import Run

MAX_STEP_RATIO = 1.05
"""Step counts within this ratio are equal. A run may end up to 2% above its budget."""


def has_more_steps(steps: float | None, other_steps: float | None) -> bool:
    """Return whether `steps` exceeds `other_steps` by more than the tolerance, if both exist."""
    if steps is None or other_steps is None:
        return False
    return bool(steps > MAX_STEP_RATIO * other_steps)


def get_step_budget(run: Run) -> int | None:
    """Return a finished run's `stop.max_env_steps`, unless iterations or seconds limited it."""
    assert run.summary is not None
    settings = run.settings
    has_other_budget = settings["stop.max_iterations"] or settings["stop.max_seconds"]
    stop_reason = run.summary.get("stop_reason")
    if stop_reason == "max_env_steps" or (stop_reason == "target_return" and not has_other_budget):
        return settings["stop.max_env_steps"]
    return None


def get_allowed_steps(run: Run) -> int | None:
    """Return the training steps that a finished run was allowed to take.

    A run that stopped at its target return counts with its whole step budget. The result is None
    if such a run has no step budget.
    """
    assert run.summary is not None
    env_steps = run.summary["env_steps"]
    if run.summary.get("stop_reason") != "target_return":
        return env_steps
    step_budget = get_step_budget(run)
    return max(env_steps, step_budget) if step_budget else None


def count_total_steps(summary: Mapping[str, Any]) -> int:
    """Return all recorded calls of the env's `step` by the run with this `summary.json`."""
    keys = ("env_steps", "eval_steps", "final_steps", "overhead_steps")
    return sum(summary.get(key) or 0 for key in keys)


def compute_mean_steps(step_counts: Iterable[float | None]) -> float | None:
    """Return the mean of the step counts that are not None, or None if there are none."""
    known_counts = [count for count in step_counts if count is not None]
    return fmean(known_counts) if known_counts else None


def describe_unequal_steps(steps_by_name: Mapping[str, float | None]) -> str | None:
    """Return a sentence that names the largest and the smallest count, unless they are equal."""
    known_steps = {name: steps for name, steps in steps_by_name.items() if steps is not None}
    if not known_steps:
        return None
    longest = max(known_steps, key=known_steps.__getitem__)
    shortest = min(known_steps, key=known_steps.__getitem__)
    if not has_more_steps(known_steps[longest], known_steps[shortest]):
        return None
    return (
        f"Unequal steps: {longest} had {known_steps[longest]:,.0f} training steps per run, and "
        f"{shortest} had {known_steps[shortest]:,.0f}, so their scores are not a comparison at "
        "equal cost."
    )
