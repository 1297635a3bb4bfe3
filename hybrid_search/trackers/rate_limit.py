"""The choice of the rows of `metrics.jsonl` that a tracker receives.

A backend can take longer to log a row than a fast algorithm takes for an iteration, and W&B
recommends at most 100,000 points per metric. The interval between rows therefore grows with the
run's age, so that their number grows only with the logarithm of its duration.
"""

from collections.abc import Sequence

from hybrid_search.storage.metrics_log import MetricsRow

MAX_POINTS_PER_METRIC = 100_000

_MIN_SECONDS_BETWEEN_ROWS = 0.1
_MIN_ITERATION_RATIO = 1.02
# This ratio allows 2,500 rows for each factor of e: 32,000 in a year, and as many evaluations in
# 400 million iterations.
_MIN_AGE_RATIO = 1.0004


class RateLimiter:
    """Selects rows from a run's sequence of rows.

    Attributes:
        pending_row: The latest row if it was not selected, or else None.
    """

    def __init__(self) -> None:
        """Start before the run's first row."""
        self.pending_row: MetricsRow | None = None
        self._next_iteration = 0.0
        self._next_seconds = 0.0
        self._next_eval_iteration = 0.0
        self._follows_evaluation = False

    def select_row(self, row: MetricsRow) -> bool:
        """Return whether to send the run's next row."""
        iteration, seconds = row["iteration"], row["seconds"]
        has_evaluation = "eval_return" in row
        # Infrequent evaluations have their own limit, or the other rows would displace them.
        is_evaluation_due = (
            has_evaluation
            and not self._follows_evaluation
            and iteration >= self._next_eval_iteration
        )
        is_due = iteration >= self._next_iteration or seconds >= self._next_seconds
        self._follows_evaluation = has_evaluation
        if not (is_due or is_evaluation_due):
            self.pending_row = row
            return False
        self.pending_row = None
        self._next_iteration = _MIN_ITERATION_RATIO * iteration
        self._next_seconds = max(seconds + _MIN_SECONDS_BETWEEN_ROWS, _MIN_AGE_RATIO * seconds)
        if has_evaluation:
            self._next_eval_iteration = _MIN_AGE_RATIO * iteration
        return True


def limit_row_count(rows: Sequence[MetricsRow]) -> Sequence[MetricsRow]:
    """Return all rows of a finished run, or if they are too many, those sent during training."""
    if len(rows) < MAX_POINTS_PER_METRIC:
        return rows
    limiter = RateLimiter()
    return [*filter(limiter.select_row, rows[:-1]), rows[-1]]
