"""Callbacks that stop and pause a run."""

import time
from collections.abc import Callable

from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.training.callbacks.base import Callback, TrainingState
from hybrid_search.training.stopping import PauseCondition, StopRule, has_reached_rung


class StopRuleCallback(Callback):
    """Stops the run when it exhausts a budget or reaches `stop.target_return`.

    Its stop requests are not persistent, because a later command may raise the budget.
    """

    def __init__(self, settings: StopSettings) -> None:
        """Create the callback for the run's `stop` settings."""
        self._rule = StopRule(settings)

    def on_train_start(self, state: TrainingState) -> None:
        """Apply the rule to the iterations before a resume."""
        for metrics in state.previous_metrics:
            self._rule.update(metrics)
        if self._rule.reason:
            state.request_stop(self._rule.reason, persistent=False)

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Apply the rule to a new iteration."""
        self._rule.update(metrics)
        if self._rule.reason:
            state.request_stop(self._rule.reason, persistent=False)


class PauseCallback(Callback):
    """Pauses a sweep's run at a rung of successive halving, or at the sweep's deadline."""

    def __init__(
        self,
        condition: PauseCondition,
        stop_settings: StopSettings,
        log_rung: Callable[[float, float], None],
    ) -> None:
        """Create the callback.

        Args:
            condition: The rung and the deadline.
            stop_settings: The budget of which the rung is a fraction.
            log_rung: Called with the rung and the evaluation return, once the run has reached the
                rung and saved its checkpoint.
        """
        self._condition = condition
        self._stop_settings = stop_settings
        self._log_rung = log_rung
        self._rung_return: float | None = None

    def on_train_start(self, state: TrainingState) -> None:
        """Pause at once if the run reached the rung before this resume."""
        if any(map(self._has_reached_rung, state.previous_metrics)):
            state.request_pause()

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Pause if this iteration reached the rung or the deadline."""
        if self._has_reached_rung(metrics):
            self._rung_return = metrics["eval_return"]
            state.request_pause()
        elif time.time() >= self._condition.deadline:
            state.request_pause()

    def on_train_end(self, state: TrainingState) -> None:
        """Log the rung, if an iteration since the last resume reached it."""
        if self._rung_return is not None:
            self._log_rung(self._condition.rung, self._rung_return)

    def _has_reached_rung(self, metrics: MetricsRow) -> bool:
        return has_reached_rung(self._condition.rung, self._stop_settings, metrics)
