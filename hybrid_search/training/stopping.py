"""The conditions under which a run stops or pauses, as functions of its metrics."""

import math
from typing import NamedTuple

from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.metrics_log import MetricsRow


class PauseCondition(NamedTuple):
    """When a sweep checkpoints and suspends a run. It is not a setting, as it changes no result.

    Attributes:
        rung: The fraction of the run's budget at which it pauses.
        deadline: The value of `time.time()` at which it pauses.
    """

    rung: float = math.inf
    deadline: float = math.inf


NEVER_PAUSE = PauseCondition()


def has_reached_rung(rung: float, settings: StopSettings, metrics: MetricsRow) -> bool:
    """Return whether an iteration was evaluated at or after the fraction `rung` of the budget.

    A run waits for a scheduled evaluation, because an extra one could change its best policy.
    """
    if "eval_return" not in metrics:
        return False
    return settings.compute_progress(metrics["iteration"], metrics["env_steps"]) >= rung


def get_exhausted_budget(settings: StopSettings, metrics: MetricsRow) -> str | None:
    """Return the name of the first budget that an iteration has exhausted, or None."""
    if metrics["iteration"] >= (settings.max_iterations or math.inf):
        return "max_iterations"
    if metrics["env_steps"] >= (settings.max_env_steps or math.inf):
        return "max_env_steps"
    if metrics["seconds"] >= (settings.max_seconds or math.inf):
        return "max_seconds"
    return None


class StopRule:
    """Decides from the metrics of successive iterations whether a run has ended.

    Attributes:
        reason: The `stop` setting that ends the run after the latest iteration, or None.
    """

    def __init__(self, settings: StopSettings) -> None:
        """Create the rule for a run that has no iterations yet."""
        self._settings = settings
        self._success_streak = 0
        self.reason: str | None = None

    def update(self, metrics: MetricsRow) -> None:
        """Update `reason` with the metrics of the next iteration."""
        settings = self._settings
        if settings.target_return is not None and "eval_return" in metrics:
            is_success = metrics["eval_return"] >= settings.target_return
            self._success_streak = self._success_streak + 1 if is_success else 0
        if self._success_streak >= (settings.target_streak or 1):
            self.reason = "target_return"
        else:
            self.reason = get_exhausted_budget(settings, metrics)
