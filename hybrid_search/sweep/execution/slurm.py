"""The executor that submits a sweep's jobs to Slurm, and polls all of them from one thread.

Hydra's `SlurmLauncher.launch` blocks until its jobs have ended and does not return their ids. This
executor therefore submits the same callable with the same parameters through submitit itself.
"""

import itertools
import logging
import math
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from hydra.core.singleton import Singleton
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import OmegaConf

from hybrid_search._utils.retry import path_exists, retry_transient_errors
from hybrid_search.config.hydra_compat import encode_job_overrides
from hybrid_search.errors import DirectoryLockedError, InfrastructureError
from hybrid_search.storage.files import write_atomically
from hybrid_search.storage.locking import lock_directory, log_lock_wait
from hybrid_search.sweep.execution.base import JobResult
from hybrid_search.sweep.execution.job import Job
from hybrid_search.training.failures import get_retry_delay

logger = logging.getLogger(__name__)

_JOB_ID_FILE = ".slurm_job_id"
"""The file in a run directory that names the run's Slurm job, until that job has ended."""
_POLL_INTERVAL_SECONDS = 1.0
_SQUEUE_INTERVAL_SECONDS = 15.0
_SQUEUE_TIMEOUT_SECONDS = 60
_EXECUTOR_ARGUMENTS = ("max_num_timeout", "python")
"""The launcher's parameters that submitit takes in its executor's constructor."""


@dataclass(eq=False, kw_only=True)
class _TrackedJob:
    """A job from its submission to this executor until its end.

    Attributes:
        job: The job.
        start_time: The `time.monotonic` before which it is not sent to Slurm.
        slurm_job: Its Slurm job, once this process has submitted one.
        adopted_job_id: The id of the Slurm job that an earlier start of the sweep submitted for it.
        has_logged_lock_wait: Whether the wait for its directory's lock has been logged.
    """

    job: Job
    start_time: float
    slurm_job: submitit.Job | None = None
    adopted_job_id: str | None = None
    has_logged_lock_wait: bool = False

    @property
    def job_id_path(self) -> Path:
        return self.job.run_directory.path / _JOB_ID_FILE


class _SlurmQueue:
    """The ids of the user's pending and running Slurm jobs, cached between calls of `squeue`.

    `sacct` cannot replace it: its answer for a job that Slurm has forgotten is the same as for a
    job that was just submitted.
    """

    def __init__(self) -> None:
        self._job_ids: set[str] = set()
        self._expiry_time = -math.inf

    def has_job(self, job_id: str) -> bool:
        if time.monotonic() >= self._expiry_time:
            self._refresh()
        return job_id in self._job_ids

    def _refresh(self) -> None:
        command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
        try:
            output = subprocess.check_output(command, text=True, timeout=_SQUEUE_TIMEOUT_SECONDS)
            self._job_ids = set(output.split())
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning(f"Cannot list the Slurm jobs that were submitted before: {error}")
        self._expiry_time = time.monotonic() + _SQUEUE_INTERVAL_SECONDS


class SlurmJobExecutor:
    """Runs each job as a Slurm job, or adopts the one that an earlier start submitted for it.

    Args:
        max_jobs: The number of jobs that may be submitted at the same time.
        launcher: Hydra's `SlurmLauncher`, whose task function is `run_hydra_job`.
    """

    is_local = False

    def __init__(self, max_jobs: int, launcher: Any) -> None:
        self.max_jobs = max_jobs
        self._launcher = launcher
        self._tracked_jobs: list[_TrackedJob] = []
        self._queue = _SlurmQueue()
        self._job_numbers = itertools.count()
        self._next_poll_time = -math.inf

    def submit(self, job: Job, failure_count: int = 0) -> None:
        """Submit `job` at the next poll, or after a delay that grows with `failure_count`."""
        start_time = time.monotonic() + get_retry_delay(failure_count)
        self._tracked_jobs.append(_TrackedJob(job=job, start_time=start_time))

    def wait_for_results(self, timeout: float) -> list[JobResult]:
        """Return jobs that have ended, or an empty list if none ends within `timeout` seconds."""
        seconds_until_poll = self._next_poll_time - time.monotonic()
        time.sleep(max(0, min(timeout, seconds_until_poll)))
        if seconds_until_poll > timeout:
            return []
        # A submission expires submitit's cached `sacct` output, so submissions follow the polls.
        submitted_jobs = [tracked for tracked in self._tracked_jobs if tracked.slurm_job]
        waiting_jobs = [tracked for tracked in self._tracked_jobs if not tracked.slurm_job]
        results = []
        for tracked in (*submitted_jobs, *waiting_jobs):
            if result := self._poll_job(tracked):
                results.append(result)
                self._tracked_jobs.remove(tracked)
                with suppress(OSError):
                    tracked.job_id_path.unlink()
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        return results

    def close(self, timeout: float = 0) -> None:
        """Leave the submitted jobs running. The next start of the sweep adopts them."""
        self._tracked_jobs.clear()

    def _poll_job(self, tracked: _TrackedJob) -> JobResult | None:
        """Submit the job if that is due, and return its result if it has ended."""
        try:
            if tracked.slurm_job:
                has_ended = _check_slurm_job(tracked.slurm_job)
            elif path_exists(tracked.job.run_directory.summary_path):
                has_ended = True
            elif tracked.adopted_job_id:
                has_ended = not self._queue.has_job(tracked.adopted_job_id)
            else:
                has_ended = False
                if time.monotonic() >= tracked.start_time:
                    self._adopt_or_submit(tracked)
        except Exception as error:
            return JobResult(tracked.job, error)
        return JobResult(tracked.job, None) if has_ended else None

    def _adopt_or_submit(self, tracked: _TrackedJob) -> None:
        job = tracked.job
        if path_exists(tracked.job_id_path):
            job_id = retry_transient_errors(tracked.job_id_path.read_text).strip()
            if self._queue.has_job(job_id):
                tracked.adopted_job_id = job_id
                logger.warning(f"Waiting for Slurm job {job_id}, which trains {job.subdir}.")
                return
        try:
            with lock_directory(job.run_directory.path):
                job.write_config()
        except DirectoryLockedError as error:  # A suspended job, for example, holds the lock.
            if not tracked.has_logged_lock_wait:
                log_lock_wait(error)
            tracked.has_logged_lock_wait = True
            return
        job_number = next(self._job_numbers)
        tracked.slurm_job = _create_submitit_executor(self._launcher.params).submit(
            self._launcher,
            encode_job_overrides(job.overrides, job.subdir, job.pause),
            "hydra.sweep.dir",
            job_number,
            str(job_number),
            Singleton.get_state(),
        )
        job_id = tracked.slurm_job.job_id
        retry_transient_errors(lambda: write_atomically(tracked.job_id_path, f"{job_id}\n"))


def _create_submitit_executor(launcher_params: dict[str, Any]) -> submitit.AutoExecutor:
    """Create the executor that Hydra's launcher would create from its parameters."""
    params = dict(launcher_params)
    folder = params.pop("submitit_folder")
    arguments = {f"slurm_{key}": params.pop(key) for key in _EXECUTOR_ARGUMENTS if key in params}
    executor = submitit.AutoExecutor(folder, cluster="slurm", **arguments)
    generic_keys = OmegaConf.structured(BaseQueueConf).keys()
    executor.update_parameters(
        **{key if key in generic_keys else f"slurm_{key}": value for key, value in params.items()}
    )
    return executor


def _check_slurm_job(slurm_job: submitit.Job) -> bool:
    """Return whether the job has ended, and raise its error if it has one."""
    if not slurm_job.done():
        return False
    task = slurm_job.task(0)
    if not path_exists(task.paths.result_pickle):  # `result` would block, waiting for this file.
        raise InfrastructureError(
            f"Slurm job {slurm_job.job_id} ended as {slurm_job.state}; see {task.paths.stderr}"
        )
    task.result().return_value  # noqa: B018  (This property raises the job's exception.)
    return True
