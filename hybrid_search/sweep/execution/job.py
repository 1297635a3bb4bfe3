"""A job, which trains one run of a sweep, and the worker-side code that executes it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from hybrid_search._utils.retry import path_exists
from hybrid_search.analysis.loading.discovery import find_sweep_directory
from hybrid_search.config.validation import resolve_secrets
from hybrid_search.envs.fingerprint import Fingerprint
from hybrid_search.errors import StorageError
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.files import write_atomically
from hybrid_search.storage.locking import retry_until_unlocked
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.storage.sweep_manifest import read_sweep_identity
from hybrid_search.sweep.execution.trial_choices import read_trial_choices
from hybrid_search.sweep.execution.worker_environment import WorkerEnvironment
from hybrid_search.training.callbacks.factory import create_callbacks
from hybrid_search.training.callbacks.instances import use_instances
from hybrid_search.training.code_guard import SweepCode
from hybrid_search.training.failures import format_failure_report, is_run_error
from hybrid_search.training.options import RunOptions
from hybrid_search.training.resume import find_finished_run
from hybrid_search.training.run_envs import bind_envs, open_envs
from hybrid_search.training.runner import run_training
from hybrid_search.training.stopping import NEVER_PAUSE, PauseCondition
from hybrid_search.training.warm_start import check_init_from


@dataclass(frozen=True, kw_only=True)
class Job:
    """The training of one run, until it finishes or pauses.

    Attributes:
        settings: The run's settings.
        overrides: The overrides that would give a single run these settings.
        subdir: The run's directory, relative to the sweep directory.
        run_directory: The run's directory, as an absolute path.
        pause: When the run saves a checkpoint and stops.
    """

    settings: RunSettings
    overrides: list[str]
    subdir: str
    run_directory: RunDirectory
    pause: PauseCondition = NEVER_PAUSE

    def write_config(self) -> None:
        """Write the run's `config.yaml`, from which a job that Hydra sets up reads its settings.

        Raises:
            ConfigError: If the directory contains a run with other settings.
        """
        find_finished_run(self.settings, self.run_directory)  # Called for its check alone.
        self.run_directory.write_config(self.settings.to_dict())


@dataclass(frozen=True, kw_only=True)
class PreflightResult:
    """What a preflight check has found out about a run's envs.

    Attributes:
        reward_threshold: The return at which the evaluation env counts as solved, if it has one.
        fingerprints: By purpose, the fingerprint of each env.
        probe_step_count: The env steps that the check took.
    """

    reward_threshold: float | None
    fingerprints: dict[str, Fingerprint]
    probe_step_count: int = 0


def execute_run(
    settings: RunSettings, run_directory: RunDirectory, options: RunOptions
) -> RunDirectory:
    """Train a run once its directory is unlocked, and record its failure if it fails.

    An error of the run itself writes `failure.txt`, for which the dispatcher fails the trial. An
    infrastructure error writes nothing, so the dispatcher submits the job again.

    Returns:
        The directory that contains the run's result.
    """
    sweep_code = _read_sweep_code(run_directory)
    group_choices, auto_choices = read_trial_choices(run_directory.path, options.overrides)
    options = replace(options, group_choices=group_choices, auto_choices=auto_choices)
    try:
        return retry_until_unlocked(
            lambda: run_training(settings, run_directory, options, sweep_code)
        )
    except Exception as error:
        if is_run_error(error):
            with suppress(StorageError):
                if not path_exists(
                    run_directory.config_path
                ):  # A report needs it to count the seed.
                    run_directory.write_config(settings.to_dict())
                write_atomically(run_directory.failure_path, format_failure_report(error))
        raise


def _read_sweep_code(run_directory: RunDirectory) -> SweepCode | None:
    """Return the version of the code with which the run's sweep started, if it has stored one."""
    sweep_directory = find_sweep_directory(run_directory.path)
    if sweep_directory is None:
        return None
    identity = read_sweep_identity(sweep_directory)
    return SweepCode(sweep_directory, identity.code) if identity.code else None


class JobRunner:
    """The object in a local worker process that executes jobs and checks.

    Args:
        worker_environment: The state of the sweep's process to install in the worker.
    """

    def __init__(self, worker_environment: WorkerEnvironment) -> None:
        worker_environment.install()
        self._copy_callbacks = worker_environment.copy_callbacks
        self._env_factory = worker_environment.env_factory
        # Forked workers would otherwise give the same numbers to an env that uses the global RNG.
        np.random.seed()

    def handle_request(self, method_name: str, pickled_kwargs: bytes) -> Any:
        """Call a method with keyword arguments that were serialized by cloudpickle.

        Settings may be of a class in the user's script, which plain pickle cannot send.
        """
        with use_instances(self._copy_callbacks()):
            return getattr(self, method_name)(**cloudpickle.loads(pickled_kwargs))

    def run_preflight_check(
        self,
        settings: RunSettings,
        overrides: Sequence[str],
        *,
        check_machine: bool,
        check_warm_start: bool,
    ) -> PreflightResult:
        """Raise the error that would stop a run at its start, if there is one.

        Args:
            settings: The run's settings.
            overrides: The run's overrides.
            check_machine: Whether to also set up the algorithm, which checks this machine's
                memory and device.
            check_warm_start: Whether to also load the run that `init_from` names.
        """
        from hybrid_search.trackers import validate_tracker
        from hybrid_search.training.components import check_algorithm_setup

        settings = resolve_secrets(settings)
        create_callbacks(settings.callbacks)
        probed_envs = open_envs(settings.env, self._env_factory)
        probe_step_count = probed_envs.train.probe_step_count
        if probed_envs.eval is not probed_envs.train:
            probe_step_count += probed_envs.eval.probe_step_count
        envs = bind_envs(probed_envs, settings, overrides)
        validate_tracker(settings.tracker)
        module_spec = None
        if settings.init_from and check_warm_start:
            module_spec = check_init_from(settings, envs.train)
        if check_machine:
            check_algorithm_setup(settings, envs.train, module_spec)
        return PreflightResult(
            reward_threshold=envs.eval.reward_threshold,
            fingerprints=envs.fingerprints,
            probe_step_count=probe_step_count,
        )

    def call_function(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """Return `function(env_factory, **kwargs)`, with the user's env factory or None."""
        return function(self._env_factory, **kwargs)

    def execute_job(self, job: Job, job_number: int) -> None:
        """Train the job's run. `job_number` counts the sweep's jobs, and is used only by Hydra."""
        options = RunOptions(
            overrides=job.overrides, env_factory=self._env_factory, quiet=True, pause=job.pause
        )
        execute_run(job.settings, job.run_directory, options)
