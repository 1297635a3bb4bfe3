"""The loop that turns a scheduler's requests into jobs, and reads their results from disk."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from hybrid_search._utils.retry import path_exists
from hybrid_search.analysis.loading.runs import summarize_failure
from hybrid_search.errors import (
    ConfigError,
    CorruptFileError,
    InfrastructureError,
    StorageError,
    format_error,
    is_transient_error,
)
from hybrid_search.storage.files import translate_write_errors
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.execution.base import JobExecutor
from hybrid_search.sweep.execution.job import Job
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.run_status import (
    RunStatus,
    count_unsaved_steps,
    read_checkpoint_status,
    read_finished_status,
)
from hybrid_search.sweep.results.store import RunOutcome, TrialStore, format_run_name
from hybrid_search.sweep.results.trial import RunRequest, Trial
from hybrid_search.sweep.scheduling.base import TrialScheduler
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.training.failures import MAX_CONSECUTIVE_RETRIES, RetryCounter
from hybrid_search.training.stopping import PauseCondition

_POLL_INTERVAL_SECONDS = 0.5
_PAUSE_TIMEOUT_SECONDS = 1.0
"""How long after the deadline the dispatcher waits for runs to pause."""
_JOB_CACHE_SIZE = 256
"""The number of trials whose jobs are cached, since building their settings is slow."""


class DispatcherCallback(Protocol):
    """Receives the dispatcher's events."""

    def on_train_start(self) -> None:
        """Handle the start of training, before the first job is submitted."""

    def on_run_stop(self, trial: Trial, seed: int) -> None:
        """Handle a run that has finished, paused or failed."""

    def on_poll(self) -> None:
        """Do periodic work while jobs are running."""


class _InFlightJob(NamedTuple):
    request: RunRequest
    retry_counter: RetryCounter


class Dispatcher:
    """Keeps the executor busy with a scheduler's requests, and updates trials as jobs end.

    Args:
        plan: The sweep's plan.
        store: The store that verifies and loads runs.
        executor: The executor that runs the jobs.
        budget: The sweep's budget, which is told the cost of every run.
        callback: The receiver of the dispatcher's events.

    Attributes:
        has_trained: Whether any job has been submitted.
    """

    def __init__(
        self,
        plan: SweepPlan,
        store: TrialStore,
        executor: JobExecutor,
        budget: Budget,
        callback: DispatcherCallback,
    ) -> None:
        self.has_trained = False
        self._plan = plan
        self._store = store
        self._executor = executor
        self._budget = budget
        self._callback = callback
        self._get_jobs = functools.lru_cache(_JOB_CACHE_SIZE)(self._create_jobs)
        self._in_flight: dict[str, _InFlightJob] = {}  # By `Job.subdir`.

    def load_runs(self, trial: Trial) -> None:
        """Fill in a new `trial` from its run directories, or fail it for invalid settings."""
        try:
            jobs = self._get_jobs(trial)
        except ConfigError as error:
            trial.failures = dict.fromkeys(trial.seeds, str(error))
            return
        for job in jobs.values():
            outcome = self._load_outcome(job)
            if outcome.failure and self._plan.sweeper.retry_failed:
                with translate_write_errors(job.run_directory.failure_path):
                    job.run_directory.failure_path.unlink()
                outcome = self._load_outcome(job)
            self._record_outcome(trial, job, outcome)

    def run_scheduler(
        self, scheduler: TrialScheduler, prefetch: Callable[[], None] | None = None
    ) -> None:
        """Execute the scheduler's requests until it has no more, or the deadline has passed.

        Args:
            scheduler: The source of requests, which is also told each result.
            prefetch: Called while the executor is busy. It must not change what is trained.

        Raises:
            StorageError: If a job cannot write its files.
            InfrastructureError: If the launcher repeatedly fails to start a job.
        """
        while True:
            while len(self._in_flight) < self._executor.max_jobs:
                request = scheduler.get_next_request()
                if request is None:
                    break
                self._start_job(request)
            seconds_left = self._budget.deadline + _PAUSE_TIMEOUT_SECONDS - time.time()
            if not self._in_flight:
                return
            if seconds_left <= 0:
                self._cancel_jobs()
                return
            if prefetch:
                prefetch()
            self._callback.on_poll()
            timeout = min(seconds_left, _POLL_INTERVAL_SECONDS)
            for result in self._executor.wait_for_results(timeout):
                self._handle_job_end(scheduler, result.job, result.error)

    def _create_jobs(self, trial: Trial) -> dict[int, Job]:
        """Create the trial's job for each seed."""
        overrides = self._plan.space.get_overrides(trial.params)
        jobs = {}
        for settings in self._plan.build_seeded_settings(trial.params, trial.seeds):
            subdir = f"{trial.subdir}/{format_run_name(settings.seed)}"
            jobs[settings.seed] = Job(
                settings=settings,
                overrides=[*overrides, f"seed={settings.seed}"],
                subdir=subdir,
                run_directory=RunDirectory((self._plan.directory / subdir).absolute()),
            )
        return jobs

    def _load_outcome(self, job: Job) -> RunOutcome:
        return self._store.load_outcome(job.run_directory, job.settings.to_dict())

    def _record_outcome(self, trial: Trial, job: Job, outcome: RunOutcome) -> None:
        """Update `trial` and the budget with the state of the job's run."""
        settings = job.settings
        objective = self._plan.objective
        rungs = self._plan.rungs
        failure = outcome.failure
        if outcome.finished_run:
            failure = objective.get_missing_metric_error(outcome.finished_run)
        status: RunStatus | None
        if outcome.finished_run and not failure:
            status = read_finished_status(outcome.finished_run, settings.stop, objective, rungs)
        else:
            status = read_checkpoint_status(
                job.run_directory, settings.stop, settings.eval, objective, rungs
            )
        if failure:
            trial.failures[settings.seed] = f"seed {settings.seed}: {summarize_failure(failure)}"
            self._budget.spent_steps += count_unsaved_steps(job.run_directory, status)
        self._budget.update_run(trial.runs.pop(settings.seed, None), status)
        if status:
            trial.runs[settings.seed] = status

    def _start_job(self, request: RunRequest) -> None:
        if not self.has_trained:
            self._callback.on_train_start()
            self.has_trained = True
        job = self._get_jobs(request.trial)[request.seed]
        rung = request.target_progress if request.target_progress < 1 else math.inf
        pause = PauseCondition(rung=rung, deadline=self._budget.deadline)
        request.trial.in_flight[request.seed] = request.target_progress
        self._in_flight[job.subdir] = _InFlightJob(request, RetryCounter(job.run_directory))
        self._budget.on_job_start(request)
        self._executor.submit(dataclasses.replace(job, pause=pause))

    def _handle_job_end(self, scheduler: TrialScheduler, job: Job, error: Exception | None) -> None:
        """Report the job's result, or submit the job again if it lost its worker."""
        if isinstance(error, StorageError) and _affects_all_jobs(error):
            raise error
        in_flight_job = self._in_flight[job.subdir]
        request = in_flight_job.request
        trial = request.trial
        previous_seconds = _get_train_seconds(request)
        self._record_outcome(trial, job, self._load_outcome(job))
        if not self._is_request_resolved(request) and time.time() < self._budget.deadline:
            if in_flight_job.retry_counter.record_failure():
                self._executor.submit(job, in_flight_job.retry_counter.failure_count)
                return
            self._record_worker_failure(trial, job, error)
        del self._in_flight[job.subdir]
        del trial.in_flight[request.seed]
        self._budget.on_job_end(request, _get_train_seconds(request) - previous_seconds)
        scheduler.on_trial_result(trial)
        self._callback.on_run_stop(trial, request.seed)

    def _is_request_resolved(self, request: RunRequest) -> bool:
        """Return whether the requested run has finished, failed or passed its target rung."""
        trial = request.trial
        if trial.is_run_finished(request.seed) or request.seed in trial.failures:
            return True
        if request.seed not in trial.runs:
            return False
        passed_rung_count = len(trial.runs[request.seed].intermediate_values)
        return request.target_progress in self._plan.rungs[:passed_rung_count]

    def _record_worker_failure(self, trial: Trial, job: Job, error: Exception | None) -> None:
        """Mark the trial as interrupted, or stop the sweep if the job never even started."""
        cause = summarize_failure(format_error(error)) if error else "it ended without a result"
        if not (self._executor.is_local or path_exists(job.run_directory.metadata_path)):
            raise InfrastructureError(
                f"the launcher cannot start {job.run_directory.path}: {cause}"
            )
        seed = job.settings.seed
        failure_count = MAX_CONSECUTIVE_RETRIES + 1
        trial.worker_failures[seed] = f"seed {seed}: {cause}, {failure_count} times in a row"

    def _cancel_jobs(self) -> None:
        """Stop the runs that a long iteration kept from pausing. Their checkpoints remain."""
        self._executor.close(timeout=0)
        for in_flight_job in self._in_flight.values():
            request = in_flight_job.request
            del request.trial.in_flight[request.seed]
        self._in_flight.clear()


def _affects_all_jobs(error: StorageError) -> bool:
    """Return whether `error`, such as a full disk, would stop any other job and any retry too."""
    return not (isinstance(error, CorruptFileError) or is_transient_error(error))


def _get_train_seconds(request: RunRequest) -> float:
    """Return the saved training time of the requested run."""
    status = request.trial.runs.get(request.seed)
    return status.seconds if status else 0
