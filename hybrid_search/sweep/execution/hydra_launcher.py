"""Jobs that Hydra sets up: under a launcher, or locally with Hydra's job hooks."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from hybrid_search._utils.retry import path_exists
from hybrid_search.config.hydra_compat import build_job_config, encode_job_overrides, get_job_pause
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import HybridSearchError, convert_transient_error, format_error
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.locking import wait_until_unlocked
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.execution.base import JobResult
from hybrid_search.sweep.execution.job import Job, JobRunner, PreflightResult, execute_run
from hybrid_search.sweep.execution.worker_environment import WorkerEnvironment
from hybrid_search.training.failures import get_retry_delay
from hybrid_search.training.options import RunOptions
from hybrid_search.training.stopping import PauseCondition


def run_hydra_job(
    config: DictConfig, *, quiet: bool = False, env_factory: EnvFactory | None = None
) -> float | None:
    """Train the run of the current Hydra job. This is the task function that Hydra calls.

    Args:
        config: Hydra's task config. It is unused, since the run's `config.yaml` has the settings.
        quiet: Whether to suppress the run's progress output.
        env_factory: The user's env factory, if any.

    Returns:
        The final return, or None if the run has paused.

    Raises:
        HybridSearchError: If the run fails, whatever the type of the original error.
    """
    hydra_config = HydraConfig.get()
    run_directory = RunDirectory(hydra_config.runtime.output_dir)
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)
    try:
        settings = parse_run_settings(run_directory.read_config())
        pause = PauseCondition(*get_job_pause(hydra_config))
        options = RunOptions(overrides=overrides, env_factory=env_factory, quiet=quiet, pause=pause)
        result_directory = execute_run(settings, run_directory, options)
    except HybridSearchError as error:
        redacted_error = convert_transient_error(error)
    except Exception as error:
        redacted_error = HybridSearchError(format_error(error))
    else:
        return (result_directory.read_summary() or {}).get("final_return")
    # A launcher stores the exception with its context, and the original may contain a secret.
    raise redacted_error


class LauncherJobExecutor:
    """Submits jobs through any Hydra launcher but Slurm's, which has `SlurmJobExecutor`.

    A launcher blocks until its whole batch has ended, so each job is launched as a batch of one,
    on a thread of its own.

    Args:
        max_jobs: The number of jobs that may be submitted at the same time.
        launcher: A launcher whose task function is `run_hydra_job`.
    """

    is_local = False

    def __init__(self, max_jobs: int, launcher: Launcher) -> None:
        self.max_jobs = max_jobs
        self._launcher = launcher
        self._results: queue.Queue[JobResult] = queue.Queue()
        self._job_numbers = itertools.count()

    def submit(self, job: Job, failure_count: int = 0) -> None:
        """Launch `job`, after a delay that grows exponentially with `failure_count`."""
        delay_seconds = get_retry_delay(failure_count)
        launch_job = partial(self._launch_job, job, next(self._job_numbers), delay_seconds)
        threading.Thread(target=launch_job, daemon=True).start()

    def wait_for_results(self, timeout: float) -> list[JobResult]:
        """Return a job that has ended, or an empty list if none ends within `timeout` seconds."""
        try:
            return [self._results.get(timeout=timeout)]
        except queue.Empty:
            return []

    def close(self, timeout: float = 0) -> None:
        """Leave the submitted jobs running. The next start of the sweep finds their results."""

    def _launch_job(self, job: Job, job_number: int, delay_seconds: float) -> None:
        """Launch `job`, wait for it to end, and queue its result."""
        try:
            time.sleep(delay_seconds)
            # A job that is suspended, or was left by a killed sweep, may still hold the lock.
            wait_until_unlocked(job.run_directory.path)
            if not path_exists(job.run_directory.summary_path):
                job.write_config()
                overrides = encode_job_overrides(job.overrides, job.subdir, job.pause)
                (job_return,) = self._launcher.launch([overrides], initial_job_idx=job_number)
                job_return.return_value  # noqa: B018  (This property raises the job's exception.)
        except Exception as error:
            self._results.put(JobResult(job, error))
        else:
            self._results.put(JobResult(job, None))


class HydraJobRunner(JobRunner):
    """A local job runner for a sweep that uses Hydra's job hooks, such as callbacks or `env_set`.

    Args:
        worker_environment: The state of the sweep's process to install in the worker.
        sweep_config: The sweep's config, whose `hydra` node has the hooks.
        hydra_context: Hydra's config loader and callbacks.
    """

    def __init__(
        self,
        worker_environment: WorkerEnvironment,
        sweep_config: DictConfig,
        hydra_context: HydraContext,
    ) -> None:
        super().__init__(worker_environment)
        self._sweep_config = sweep_config
        self._hydra_context = hydra_context
        setup_globals()

    def run_preflight_check(
        self,
        settings: RunSettings,
        overrides: Sequence[str],
        *,
        check_machine: bool,
        check_warm_start: bool,
    ) -> PreflightResult:
        """Run the check with the environment variables that a job would have."""
        with self._enter_job_environment(settings, overrides):
            return super().run_preflight_check(
                settings, overrides, check_machine=check_machine, check_warm_start=check_warm_start
            )

    def call_function(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """Call `function` with the environment variables of a job with `kwargs["settings"]`."""
        with self._enter_job_environment(kwargs["settings"], []):
            return super().call_function(function, kwargs)

    def execute_job(self, job: Job, job_number: int) -> None:
        """Train the job's run as the Hydra job with `job_number`."""
        job.write_config()
        config = build_job_config(
            self._sweep_config, job.settings.to_dict(), job.overrides, job.pause
        )
        config.hydra.sweep.subdir = job.subdir
        config.hydra.job.num = job_number
        config.hydra.job.id = str(job_number)
        job_return = run_job(
            task_function=partial(run_hydra_job, quiet=True, env_factory=self._env_factory),
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self._hydra_context,
        )
        job_return.return_value  # noqa: B018  (This property raises the job's exception.)

    def _enter_job_environment(
        self, settings: RunSettings, overrides: Sequence[str]
    ) -> AbstractContextManager:
        """Set Hydra's global config to a job's, and return a context with its `env_set`."""
        config = build_job_config(self._sweep_config, settings.to_dict(), list(overrides))
        HydraConfig.instance().set_config(config)
        return env_override(dict(config.hydra.job.env_set))
