"""The callback that reports a run's progress on stderr."""

import math
import shlex
from pathlib import Path

from hybrid_search.analysis.tables import format_return
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.training.callbacks.base import Callback, TrainingState
from hybrid_search.training.progress import ProgressBar


class ProgressCallback(Callback):
    """Updates a progress bar, and prints how to resume an interrupted run."""

    def __init__(self, bar: ProgressBar, stop_settings: StopSettings, run_path: Path) -> None:
        """Create the callback.

        Args:
            bar: The progress bar, which the caller closes.
            stop_settings: The budget against which progress is measured.
            run_path: The run directory, for the resume command.
        """
        self._bar = bar
        self._stop_settings = stop_settings
        self._run_path = run_path
        self._eval_return = math.nan

    def on_train_start(self, state: TrainingState) -> None:
        """Take the latest evaluation return from before a resume."""
        for metrics in state.previous_metrics:
            self._eval_return = metrics.get("eval_return", self._eval_return)

    def on_evaluation(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Store the evaluation return for the status text."""
        self._eval_return = metrics["eval_return"]

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Update the bar if its refresh interval has passed."""
        if self._bar.is_due:
            self._update_bar(state)

    def on_checkpoint(self, state: TrainingState) -> None:
        """Print the resume command if the run was interrupted."""
        if state.is_interrupted:
            self._bar.write_line(
                f"Saved at iteration {state.iteration}. "
                f"Continue with: hybrid-search resume {shlex.quote(str(self._run_path))}"
            )

    def on_train_end(self, state: TrainingState) -> None:
        """Show the final status."""
        if state.iteration:
            self._update_bar(state)

    def _update_bar(self, state: TrainingState) -> None:
        status = (
            f"iteration {state.iteration:,}, {state.env_steps:,} steps, "
            f"return {format_return(self._eval_return)}, "
            f"{state.env_steps / state.seconds:,.0f} steps/s"
        )
        if state.stop_reason:
            self._bar.update(1, status, seconds_left=None)
            return
        fraction = self._stop_settings.compute_progress(
            state.iteration, state.env_steps, state.seconds
        )
        seconds_left = state.seconds * (1 - fraction) / fraction if fraction else None
        self._bar.update(fraction, status, seconds_left)
