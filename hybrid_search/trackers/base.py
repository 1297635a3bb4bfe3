"""The interface of a logging backend, and the `Tracker` that protects a run from it.

A backend receives a copy of the data. The run directory remains the source of truth.
"""

import logging
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, Self

from hybrid_search.errors import is_infrastructure_error
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.trackers.rate_limit import RateLimiter

logger = logging.getLogger(__name__)

type ExitStatus = Literal["finished", "failed", "interrupted"]


class LoggerBackend(Protocol):
    """A service or file format to which a run is logged. Any method may raise an exception."""

    def start(self, previous_rows: Sequence[MetricsRow]) -> None:
        """Open the log. For a resumed run, `previous_rows` are the rows before the checkpoint."""

    def log_metrics(self, row: MetricsRow) -> None:
        """Log one row of `metrics.jsonl`."""

    def log_pause(self, rung: float, eval_return: float) -> None:
        """Log that a sweep paused the run at a budget fraction, with its return there."""

    def log_summary(self, summary: dict[str, Any]) -> None:
        """Log the contents of `summary.json`, once the run has finished."""

    def close(self, exit_status: ExitStatus) -> None:
        """Flush and close the log."""


def _get_exit_status(error: BaseException | None) -> ExitStatus:
    if error is None:
        return "finished"
    is_run_error = isinstance(error, Exception) and not is_infrastructure_error(error)
    return "failed" if is_run_error else "interrupted"


class Tracker:
    """Forwards a run's metrics to a backend, with rate limiting and without propagating errors.

    After the backend's first error, the tracker logs one warning and only closes the backend. As a
    context manager, it calls `close` on exit.

    Args:
        backend: The backend, or None to log nothing.
    """

    def __init__(self, backend: LoggerBackend | None) -> None:
        self._backend = backend
        self._is_active = backend is not None
        self._rate_limiter = RateLimiter()

    def _call_backend(self, action: Callable[[LoggerBackend], None]) -> None:
        assert self._backend is not None
        try:
            action(self._backend)
        except Exception as error:
            if self._is_active:
                logger.warning(
                    f"The tracker failed ({error}). The run directory still has all results."
                )
            self._is_active = False

    def _flush_latest_row(self) -> None:
        """Send the latest row if the rate limit skipped it."""
        row = self._rate_limiter.pending_row
        if self._is_active and row is not None:
            self._call_backend(lambda backend: backend.log_metrics(row))

    def start(self, previous_rows: Sequence[MetricsRow]) -> None:
        """Open the log. For a resumed run, `previous_rows` are the rows before the checkpoint."""
        if self._is_active:
            rows = list(filter(self._rate_limiter.select_row, previous_rows))
            self._call_backend(lambda backend: backend.start(rows))

    def log_metrics(self, row: MetricsRow) -> float:
        """Send one row of `metrics.jsonl`, unless the rate limit skips it.

        Returns:
            The seconds spent in the backend, which must not count as training time.
        """
        if not (self._is_active and self._rate_limiter.select_row(row)):
            return 0.0
        start_time = time.perf_counter()
        self._call_backend(lambda backend: backend.log_metrics(row))
        return time.perf_counter() - start_time

    def log_pause(self, rung: float, eval_return: float) -> None:
        """Log that a sweep paused the run at a budget fraction, with its return there."""
        self._flush_latest_row()
        if self._is_active:
            self._call_backend(lambda backend: backend.log_pause(rung, eval_return))

    def log_summary(self, summary: dict[str, Any]) -> None:
        """Log the contents of `summary.json`, once the run has finished."""
        self._flush_latest_row()
        if self._is_active:
            self._call_backend(lambda backend: backend.log_summary(summary))

    def close(self, error: BaseException | None = None) -> None:
        """Close the backend. `error` is the exception that ended the run, if there was one."""
        if self._backend:
            self._call_backend(lambda backend: backend.close(_get_exit_status(error)))

    def __enter__(self) -> Self:
        """Return the tracker."""
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Close the backend, without suppressing `error`."""
        self.close(error)
