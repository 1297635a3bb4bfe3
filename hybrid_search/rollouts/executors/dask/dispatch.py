"""Assigns the jobs of one batch to Dask workers."""

import queue
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

_PREFETCH_DEPTH = 2
"""Jobs per thread while many remain. A queued job hides the round trip through the scheduler."""


class Job(NamedTuple):
    """A task, and the key that determines its preferred worker.

    Attributes:
        task: A task from `tasks`.
        affinity_key: Jobs with the same non-empty key go to the same worker if possible, because
            any other worker must first replay their episodes.
    """

    task: Any
    affinity_key: str = ""


class JobDispatcher:
    """Submits jobs to the least loaded workers, a few at a time.

    Dask would run most jobs on the worker that holds their shared data, so this class chooses the
    workers. Dask may override the choice, and does so when a worker is lost.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        submit_job: Callable[[int, str], Any],
        worker_affinity: dict[str, str],
    ) -> None:
        """Create a dispatcher that has not submitted anything.

        Args:
            jobs: The batch.
            submit_job: Takes a job's index and a worker's address, and returns a Dask future.
            worker_affinity: The last worker of each affinity key. It is updated in place.
        """
        self._jobs = jobs
        self._submit_job = submit_job
        self._worker_affinity = worker_affinity
        self._pending_indices = list(reversed(range(len(jobs))))  # The last one is next.
        self._futures_by_index: dict[int, Any] = {}
        self._workers_by_running_future: dict[Any, str] = {}
        self._running_counts: Counter[str] = Counter()
        self._completed_futures: queue.SimpleQueue[Any] = queue.SimpleQueue()

    @property
    def is_finished(self) -> bool:
        """Whether every job has completed."""
        return not (self._pending_indices or self._workers_by_running_future)

    def get_futures(self) -> list[Any]:
        """Return the futures of the finished batch, in the order of the jobs."""
        return [self._futures_by_index[index] for index in range(len(self._jobs))]

    def _start_job(self, job_index: int, worker: str) -> None:
        future = self._submit_job(job_index, worker)
        self._futures_by_index[job_index] = future
        self._workers_by_running_future[future] = worker
        self._running_counts[worker] += 1
        affinity_key = self._jobs[job_index].affinity_key
        if affinity_key:
            self._worker_affinity[affinity_key] = worker
        future.add_done_callback(self._completed_futures.put)

    def start_jobs_with_affinity(self, thread_counts: Mapping[str, int]) -> None:
        """Start each job whose previous worker is in `thread_counts` and has a free thread."""
        for job_index, job in enumerate(self._jobs):
            worker = self._worker_affinity.get(job.affinity_key)
            if worker and self._running_counts[worker] < thread_counts.get(worker, 0):
                self._pending_indices.remove(job_index)
                self._start_job(job_index, worker)

    def start_pending_jobs(self, thread_counts: Mapping[str, int]) -> None:
        """Start jobs until every worker is saturated, given each worker's number of threads."""
        total_thread_count = sum(thread_counts.values())
        while self._pending_indices and thread_counts:
            worker = min(
                thread_counts,
                key=lambda address: self._running_counts[address] / thread_counts[address],
            )
            # The last jobs are not queued, so that they go to whichever worker is free first.
            has_backlog = len(self._pending_indices) > total_thread_count
            jobs_per_thread = _PREFETCH_DEPTH if has_backlog else 1
            if self._running_counts[worker] >= jobs_per_thread * thread_counts[worker]:
                return
            self._start_job(self._pending_indices.pop(), worker)

    def wait_for_job(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for one job to complete, and raise its error if any."""
        try:
            future = self._completed_futures.get(timeout=timeout)
        except queue.Empty:
            return
        worker = self._workers_by_running_future.pop(future)
        self._running_counts[worker] -= 1
        if future.status in ("error", "cancelled"):
            future.result()
