"""A sweep's progress, shown on a progress bar and written to `progress.json`."""

import json
import math
import time
from typing import NamedTuple

from hybrid_search.analysis.tables import format_cell
from hybrid_search.storage.files import FORMAT_VERSION, PROGRESS_FILE, read_bytes, write_atomically
from hybrid_search.sweep.results.summary import SweepSummary
from hybrid_search.sweep.results.trial import Trial, TrialState
from hybrid_search.sweep.scheduling.halving import estimate_max_runs
from hybrid_search.training.progress import ProgressBar


class _Measurement(NamedTuple):
    fraction: float
    monotonic_time: float


class SweepProgress:
    """Reports how far a sweep has come, and estimates the remaining time.

    Args:
        summary: The sweep's trials, which are read at each update.
        quiet: Whether to write only `progress.json`.
    """

    def __init__(self, summary: SweepSummary, *, quiet: bool) -> None:
        self._summary = summary
        self._path = summary.plan.directory / PROGRESS_FILE
        self._bar = ProgressBar("sweep", quiet=quiet)
        self._first_measurement: _Measurement | None = None

    def update(self, budget_fraction: float) -> None:
        """Report the larger of `budget_fraction` and the fraction of the runs that is done."""
        fraction = max(budget_fraction, self._compute_run_fraction())
        seconds_left = self._estimate_seconds_left(fraction)
        self._write_progress_file(fraction, seconds_left, has_ended=False)
        if self._bar.is_due:
            phase = ", now on unseen seeds" if self._summary.holdouts else ""
            self._bar.update(fraction, self._format_status() + phase, seconds_left)

    def write_line(self, line: str) -> None:
        """Print `line` above the progress bar."""
        self._bar.write_line(line)

    def mark_finished(self) -> None:
        """Report that the sweep has ended. A file that already says so is left unchanged."""
        if self._path.exists() and b'"has_ended": true' not in read_bytes(self._path):
            self._write_progress_file(1, 0, has_ended=True)
        self._bar.update(1, self._format_status(), None)

    def close(self) -> None:
        """Close the progress bar."""
        self._bar.close()

    def _format_status(self) -> str:
        summary = self._summary
        plan = summary.plan
        active_states = (TrialState.RUNNING, TrialState.PAUSED)
        ended_count = sum(trial.state not in active_states for trial in summary.ranking)
        if plan.rungs or plan.trial_count == math.inf:
            status = f"{len(summary.ranking)} trials started, {ended_count} ended"
        else:
            status = f"{ended_count}/{max(plan.trial_count, len(summary.trials))} trials"
        best_score = summary.best_trial.mean_score if summary.best_trial else None
        if best_score is not None:
            status += f", best {plan.objective.name} {format_cell(best_score)}"
            if summary.format_warning():
                status += " (infeasible)"
        return status

    def _compute_run_fraction(self) -> float:
        """Return the fraction of the planned runs that needs no more training."""
        summary = self._summary
        plan = summary.plan
        trials = (*summary.trials.values(), *summary.holdouts.values())
        search_run_count = plan.trial_count * len(plan.seeds)
        if plan.rungs and not plan.sweeper.has_budget:
            search_run_count = estimate_max_runs(plan.rungs, plan.trial_count, len(plan.seeds))
        if plan.is_noisy_gp and not plan.sweeper.has_budget:
            search_run_count = plan.trial_count + sum(
                max(0, _count_completed_runs(trial) - 1) for trial in summary.trials.values()
            )
        holdout_run_count = len(plan.holdout_seeds) * plan.holdout_trial_count
        return sum(map(_count_completed_runs, trials)) / (search_run_count + holdout_run_count)

    def _estimate_seconds_left(self, fraction: float) -> float | None:
        """Extrapolate from the progress since the first update, or return None if there is none."""
        now = time.monotonic()
        if self._first_measurement is None:
            self._first_measurement = _Measurement(fraction, now)
        gained_fraction = fraction - self._first_measurement.fraction
        if gained_fraction <= 0:
            return None
        return (1 - fraction) * (now - self._first_measurement.monotonic_time) / gained_fraction

    def _write_progress_file(
        self, fraction: float, seconds_left: float | None, *, has_ended: bool
    ) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "done": fraction,
            "seconds_left": seconds_left,
            "has_ended": has_ended,
            "at": time.time(),
        }
        write_atomically(self._path, json.dumps(content))


def _count_completed_runs(trial: Trial) -> float:
    """Sum the progress of a trial's runs. Failed, pruned and excluded runs count as whole runs."""
    if trial.is_pruned or trial.exclusion_reason:
        return len(trial.seeds)
    return sum(map(trial.get_progress, trial.seeds)) + len(trial.failures)
