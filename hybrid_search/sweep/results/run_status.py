"""The progress, cost and score of a finished or paused run, read from its directory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.analysis.constraints import Feasibility
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.objectives import Objective
from hybrid_search.analysis.step_counts import count_total_steps, get_step_budget
from hybrid_search.errors import CorruptFileError
from hybrid_search.settings.evaluation import EvalSettings
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.run_directory import RunDirectory

_MAX_UNFINISHED_PROGRESS = 1 - 1e-9


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """What a run has achieved and cost so far.

    Attributes:
        progress: The fraction of its budget that is saved. It is 1 only for a finished run.
        intermediate_values: Its value at each rung that it has passed. Higher is better.
        intermediate_secondary_values: The same for the second objective, if there is one.
        intermediate_feasibilities: Its constrained metrics at those rungs, if there are any.
        env_steps: Its training steps.
        total_steps: All of its calls of the env, evaluations and probes included.
        seconds: Its training time.
        projected_steps: The `total_steps` that it has, or is expected to have, when finished.
        projected_seconds: The `seconds` that it has, or is expected to have, when finished.
        score: Its objective value, if it has finished.
        secondary_score: The value of the second objective, if there is one and it has finished.
        feasibility: Its constrained metrics and their violations. It is empty until it finishes.
        final_return: Its final return, if it has finished.
        smoothed_score: Its `Objective.compute_smoothed_score`, if it has finished.
        scored_steps: Its `Objective.count_scored_steps`, if it has finished.
        step_budget: Its `get_step_budget`, if it has finished.
    """

    progress: float
    intermediate_values: tuple[float, ...]
    intermediate_secondary_values: tuple[float, ...] = ()
    intermediate_feasibilities: tuple[Feasibility, ...] = ()
    env_steps: int
    total_steps: int
    seconds: float
    projected_steps: float
    projected_seconds: float
    score: float | None = None
    secondary_score: float | None = None
    feasibility: Feasibility = field(default_factory=Feasibility)
    final_return: float | None = None
    smoothed_score: float | None = None
    scored_steps: int | None = None
    step_budget: int | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended and has its final result."""
        return self.progress == 1


class EvaluationCurve(NamedTuple):
    """One metric at each of a run's evaluations, beginning with the untrained policy's.

    Attributes:
        progress: The fraction of the run's budget at each evaluation, `[evaluations]`.
        values: The metric, `[evaluations]`. It is NaN where an evaluation lacks the metric.
    """

    progress: np.ndarray
    values: np.ndarray


def get_evaluation_curve(
    rows: Sequence[MetricsRow], stop: StopSettings, metric_name: str
) -> EvaluationCurve:
    """Extract the curve of `metric_name` from a run's evaluation `rows`."""
    progress = [stop.compute_progress(row["iteration"], row["env_steps"]) for row in rows]
    untrained_value = None
    if rows and metric_name == "eval_return":
        untrained_value = rows[0].get("untrained_return")
    values = [untrained_value, *(row.get(metric_name) for row in rows)]
    return EvaluationCurve(np.array([0, *progress]), np.array(values, float))


def compute_intermediate_values(
    objective: Objective, rungs: Sequence[float], curve: EvaluationCurve, *, is_finished: bool
) -> tuple[float, ...]:
    """Compute a run's value at each rung that it has passed.

    The curve is interpolated at the rung itself, so a run whose iterations are longer gains nothing
    from pausing later. Only the evaluations up to the first one at or after the rung are used, so
    training further never changes the value.

    Args:
        objective: The sweep's objective.
        rungs: The rungs, as ascending fractions of the run's budget.
        curve: The run's evaluations of `objective.metric_name`.
        is_finished: If True, the run counts as having passed all rungs, even if it ended early.

    Returns:
        One value per passed rung, where higher is better. It is minus infinity if no evaluation
        up to the rung has the metric.
    """
    intermediate_values = []
    for rung, evaluation_index in zip(rungs, np.searchsorted(curve.progress, rungs), strict=True):
        if not is_finished and evaluation_index >= len(curve.values):
            break
        indices = np.flatnonzero(~np.isnan(curve.values[: evaluation_index + 1]))
        value = -np.inf
        if len(indices):
            progress = curve.progress[indices]
            values = curve.values[indices]
            values[-1] = np.interp(rung, progress, values)
            value = objective.compute_intermediate_value(np.minimum(progress, rung), values)
        intermediate_values.append(value)
    return tuple(intermediate_values)


def _compute_rung_fields(
    objective: Objective,
    rungs: Sequence[float],
    rows: Sequence[MetricsRow],
    stop: StopSettings,
    *,
    is_finished: bool,
) -> dict[str, Any]:
    """Return the fields of `RunStatus` that have an entry for each rung that the run has passed."""

    def compute_values(metric: Objective) -> tuple[float, ...]:
        curve = get_evaluation_curve(rows, stop, metric.metric_name)
        return compute_intermediate_values(metric, rungs, curve, is_finished=is_finished)

    fields: dict[str, Any] = {"intermediate_values": compute_values(objective)}
    if objective.secondary:
        fields["intermediate_secondary_values"] = compute_values(objective.secondary)
    values_by_constraint = [
        map(metric.apply_sign, compute_values(metric))
        for metric in objective.constraint_metrics.values()
    ]
    fields["intermediate_feasibilities"] = tuple(
        Feasibility(dict(zip(objective.constraints, values, strict=True)))
        for values in zip(*values_by_constraint, strict=True)
    )
    return fields


def read_finished_status(
    run: Run, stop: StopSettings, objective: Objective, rungs: Sequence[float]
) -> RunStatus:
    """Return the status of a finished `run`, scored by `objective` at `rungs` and at its end."""
    summary = run.summary
    assert summary is not None
    rows = RunDirectory(run.path).read_metrics(required_key="eval_return") if rungs else []
    total_steps = count_total_steps(summary)
    score = objective.compute_score(run)
    return RunStatus(
        progress=1.0,
        **_compute_rung_fields(objective, rungs, rows, stop, is_finished=True),
        env_steps=summary["env_steps"],
        total_steps=total_steps,
        seconds=summary["train_seconds"],
        projected_steps=total_steps,
        projected_seconds=summary["train_seconds"],
        score=score,
        secondary_score=objective.secondary.compute_score(run) if objective.secondary else None,
        feasibility=objective.compute_feasibility(run),
        final_return=summary["final_return"],
        smoothed_score=objective.compute_smoothed_score(score, run.eval_returns),
        scored_steps=objective.count_scored_steps(run),
        step_budget=get_step_budget(run),
    )


def read_checkpoint_status(
    run_directory: RunDirectory,
    stop: StopSettings,
    evaluation: EvalSettings,
    objective: Objective,
    rungs: Sequence[float],
) -> RunStatus | None:
    """Return the status of an unfinished run, or None if it has no readable checkpoint.

    Only what the checkpoint covers is counted, since a resumed run repeats the later iterations.
    """
    try:
        checkpoint = run_directory.read_checkpoint()
        if checkpoint is None:
            return None
        rows = run_directory.read_metrics(checkpoint["metrics_size"], required_key="eval_return")
    except CorruptFileError:  # A job left by a killed sweep may be writing to this directory.
        return None
    counters = checkpoint["context"]["counters"]
    env_steps = counters["env_steps"]
    eval_steps = checkpoint["evaluator"]["eval_steps"]
    seconds = checkpoint["seconds"]
    progress = stop.compute_progress(counters["iteration"], env_steps, seconds)
    progress = min(progress, _MAX_UNFINISHED_PROGRESS)
    steps_per_evaluation = eval_steps / (len(rows) + 1)  # The untrained policy has no row.
    # The env's time limit is not stored, so an evaluation's steps stand in for it.
    plan = evaluation.create_plan(stop, max(1, round(steps_per_evaluation)))
    final_steps = steps_per_evaluation / plan.episodes * plan.final_episodes
    growing_steps = env_steps + eval_steps
    total_steps = checkpoint.get("total_env_steps", growing_steps)
    overhead_steps = total_steps - growing_steps
    completed_fraction = progress or 1  # Without progress, there is nothing to extrapolate from.
    return RunStatus(
        progress=progress,
        **_compute_rung_fields(objective, rungs, rows, stop, is_finished=False),
        env_steps=env_steps,
        total_steps=total_steps,
        seconds=seconds,
        projected_steps=growing_steps / completed_fraction + overhead_steps + final_steps,
        projected_seconds=seconds / completed_fraction,
    )


def count_unsaved_steps(run_directory: RunDirectory, status: RunStatus | None) -> int:
    """Count the training steps that a failed run took after the checkpoint that gave `status`."""
    try:
        rows = run_directory.read_metrics()
    except CorruptFileError:
        return 0
    if not rows:
        return 0
    saved_steps = status.env_steps if status else 0
    return rows[-1]["env_steps"] - saved_steps
