"""The interface of an executor, which runs a sweep's jobs."""

from typing import NamedTuple, Protocol

from hybrid_search.sweep.execution.job import Job


class JobResult(NamedTuple):
    """A job that has ended, and the error that it raised, if any.

    Only the run's directory shows whether the job reached its target.
    """

    job: Job
    error: Exception | None


class JobExecutor(Protocol):
    """Runs jobs concurrently.

    Attributes:
        max_jobs: The number of jobs that may be submitted at the same time.
        is_local: Whether the jobs run in worker processes of this sweep.
    """

    max_jobs: int
    is_local: bool

    def submit(self, job: Job, failure_count: int = 0) -> None:
        """Start `job`, which has lost its worker `failure_count` times without making progress."""

    def wait_for_results(self, timeout: float) -> list[JobResult]:
        """Return jobs that have ended, or an empty list if none ends within `timeout` seconds."""

    def close(self, timeout: float = ...) -> None:
        """Release the jobs in flight, and give them `timeout` seconds to save a checkpoint."""
