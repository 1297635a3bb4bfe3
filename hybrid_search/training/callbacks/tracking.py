"""Callbacks that record a run's metrics outside `metrics.jsonl`."""

from typing import TYPE_CHECKING

from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.trackers.base import Tracker
from hybrid_search.training.callbacks.base import Callback, TrainingState

if TYPE_CHECKING:
    from hybrid_search.training.curve import LearningCurve


class TrackerCallback(Callback):
    """Sends metrics to W&B or TensorBoard."""

    def __init__(self, tracker: Tracker) -> None:
        """Create the callback. The caller logs the summary and closes `tracker`."""
        self._tracker = tracker

    def on_train_start(self, state: TrainingState) -> None:
        """Start the tracker with the metrics from before a resume."""
        self._tracker.start(state.previous_metrics)

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Log the iteration. The time that this takes is not training time."""
        elapsed_seconds = self._tracker.log_metrics(metrics)
        if elapsed_seconds:
            state.exclude_time(elapsed_seconds)


class LearningCurveCallback(Callback):
    """Collects the points of `curve.png`."""

    def __init__(self, curve: LearningCurve) -> None:
        """Create the callback, which adds points to `curve`."""
        self._curve = curve

    def on_train_start(self, state: TrainingState) -> None:
        """Add the iterations from before a resume."""
        for metrics in state.previous_metrics:
            self._curve.add_metrics(metrics)

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Add a new iteration."""
        self._curve.add_metrics(metrics)
