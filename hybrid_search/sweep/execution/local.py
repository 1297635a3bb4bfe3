"""The executor that runs a sweep's jobs in worker processes on this machine."""

import dataclasses
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cloudpickle

from hybrid_search._utils.processes import Worker, close_workers, wait_for_ready
from hybrid_search.errors import HybridSearchError, InfrastructureError
from hybrid_search.settings.run import RunSettings
from hybrid_search.sweep.execution.base import JobResult
from hybrid_search.sweep.execution.gpus import create_on_gpu, list_visible_gpus, select_gpu
from hybrid_search.sweep.execution.job import Job, JobRunner, PreflightResult
from hybrid_search.training.failures import MAX_CONSECUTIVE_RETRIES, get_retry_delay

_CHECKPOINT_TIMEOUT_SECONDS = 20


class _QueuedJob(NamedTuple):
    job: Job
    is_exclusive: bool


class LocalJobExecutor:
    """A pool of worker processes, each started when it is first needed.

    Args:
        max_jobs: The number of jobs that may run at the same time.
        create_job_runner: Called in each new worker to create the object that runs its jobs.
        reuse_workers: If False, every job and every check gets a new worker.

    Attributes:
        probe_step_count: The env steps of all preflight checks.
    """

    is_local = True

    def __init__(
        self, max_jobs: int, create_job_runner: Callable[[], JobRunner], *, reuse_workers: bool
    ) -> None:
        self.max_jobs = max_jobs
        self.probe_step_count = 0
        self._create_job_runner = create_job_runner
        self._reuse_workers = reuse_workers
        self._idle_workers: list[Worker] = []
        self._jobs_by_worker: dict[Worker, Job] = {}
        self._gpu_by_worker = WeakKeyDictionary[Worker, str | None]()
        self._queued_jobs: deque[_QueuedJob] = deque()
        self._is_running_exclusively = False
        self._job_numbers = itertools.count()

    def run_preflight_check(
        self,
        settings: RunSettings,
        overrides: Sequence[str] = (),
        *,
        check_machine: bool = False,
        check_warm_start: bool = False,
    ) -> PreflightResult:
        """Call `JobRunner.run_preflight_check` in a worker, and wait for its result."""
        result = self._call_with_retry(
            "run_preflight_check",
            settings=settings,
            overrides=overrides,
            check_machine=check_machine,
            check_warm_start=check_warm_start,
        )
        self.probe_step_count += result.probe_step_count
        return result

    def call_function[T](
        self, function: Callable[..., T], *, settings: RunSettings, **kwargs: object
    ) -> T:
        """Return `function(env_factory, settings=settings, **kwargs)`, computed in a worker."""
        kwargs["settings"] = settings
        return self._call_with_retry("call_function", function=function, kwargs=kwargs)

    def submit(self, job: Job, failure_count: int = 0) -> None:
        """Start `job`. Its run uses one core, unless its `workers` setting says more.

        A job's last retry runs alone, since the other jobs may hold the memory that it lacks. It
        waits until they have ended, and later jobs wait for it.
        """
        is_exclusive = failure_count >= MAX_CONSECUTIVE_RETRIES
        self._queued_jobs.append(_QueuedJob(job, is_exclusive))
        self._start_queued_jobs()

    def wait_for_results(self, timeout: float) -> list[JobResult]:
        """Return jobs that have ended, or an empty list if none ends within `timeout` seconds."""
        results = []
        for worker in wait_for_ready(self._jobs_by_worker, timeout):
            job = self._jobs_by_worker.pop(worker)
            self._idle_workers.append(worker)
            try:
                worker.receive_reply()
            except HybridSearchError as error:
                results.append(JobResult(job, error))
                worker.close()  # The error may have left the process in an invalid state.
            else:
                results.append(JobResult(job, None))
        self._start_queued_jobs()
        return results

    def close(self, timeout: float = _CHECKPOINT_TIMEOUT_SECONDS) -> None:
        """Stop all workers, after giving their runs `timeout` seconds to save a checkpoint."""
        saving_workers = set(self._jobs_by_worker)
        all_workers = [*self._idle_workers, *self._jobs_by_worker]
        self._idle_workers = []
        self._jobs_by_worker = {}
        self._queued_jobs.clear()
        try:
            for worker in saving_workers:
                worker.interrupt()
            while saving_workers and (ready_workers := wait_for_ready(saving_workers, timeout)):
                saving_workers.difference_update(ready_workers)
        finally:
            close_workers(all_workers)

    @functools.cached_property
    def _gpu_ids(self) -> list[str]:
        return list_visible_gpus()

    def _start_queued_jobs(self) -> None:
        while self._queued_jobs:
            job, is_exclusive = self._queued_jobs[0]
            if self._jobs_by_worker and (is_exclusive or self._is_running_exclusively):
                return
            self._queued_jobs.popleft()
            self._is_running_exclusively = is_exclusive
            if is_exclusive:  # Idle workers hold memory too.
                close_workers(self._idle_workers)
                self._idle_workers = []
            self._start_job(job)

    def _start_job(self, job: Job) -> None:
        gpu_id = None
        if job.settings.device == "cuda":
            gpu_id = select_gpu(self._gpu_ids, map(self._gpu_by_worker.get, self._jobs_by_worker))
        worker = self._acquire_worker(gpu_id)
        self._jobs_by_worker[worker] = job
        settings = job.settings.model_copy(update={"workers": job.settings.workers or 1})
        kwargs = {
            "job": dataclasses.replace(job, settings=settings),
            "job_number": next(self._job_numbers),
        }
        worker.send_request("handle_request", "execute_job", cloudpickle.dumps(kwargs))

    def _acquire_worker(self, gpu_id: str | None = None) -> Worker:
        """Return a usable idle worker, or start a new one. A `gpu_id` of None accepts any."""
        # That GPU's workers are popped first, so others are closed only if none is usable.
        self._idle_workers.sort(key=lambda worker: self._gpu_by_worker[worker] == gpu_id)
        while self._idle_workers:
            worker = self._idle_workers.pop()
            # An idle worker has no reply to send, so its pipe is readable only if it has died.
            is_usable = worker.is_alive and not wait_for_ready([worker], timeout=0)
            if self._reuse_workers and is_usable and gpu_id in (None, self._gpu_by_worker[worker]):
                return worker
            worker.close()
        factory = functools.partial(create_on_gpu, self._create_job_runner, gpu_id)
        worker = Worker(factory, use_fork_server=True)
        self._gpu_by_worker[worker] = gpu_id
        return worker

    def _call_with_retry(self, method_name: str, **kwargs: object) -> Any:
        """Call a method of `JobRunner`, and again if its worker dies or has a transient error."""
        for failure_count in range(MAX_CONSECUTIVE_RETRIES):
            with suppress(InfrastructureError):
                return self._call_in_worker(method_name, kwargs)
            time.sleep(get_retry_delay(failure_count))
        return self._call_in_worker(method_name, kwargs)

    def _call_in_worker(self, method_name: str, kwargs: dict[str, object]) -> Any:
        worker = self._acquire_worker()
        self._idle_workers.append(worker)
        return worker.call_method("handle_request", method_name, cloudpickle.dumps(kwargs))
