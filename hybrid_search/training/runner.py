"""Execution of a run in its directory: start, resume or extend it, or find it finished.

NumPy, Gymnasium and torch are imported only when they are needed, so that a config error or a
finished run is reported at once.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from hybrid_search._utils.console import suspend_gc_for_imports
from hybrid_search._utils.env_interpolation import has_interpolations
from hybrid_search._utils.retry import path_exists
from hybrid_search._utils.working_directory import describe_working_directory
from hybrid_search.config.default_rule import format_auto_choices
from hybrid_search.config.validation import resolve_secrets
from hybrid_search.errors import (
    DirectoryLockedError,
    StorageError,
    convert_exit_to_error,
    format_error,
)
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.code_version import CodeVersion
from hybrid_search.storage.files import translate_write_errors, write_atomically
from hybrid_search.storage.locking import lock_directory
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.trackers import create_tracker
from hybrid_search.trackers.base import Tracker
from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.callbacks.stopping import PauseCallback, StopRuleCallback
from hybrid_search.training.callbacks.tracking import LearningCurveCallback, TrackerCallback
from hybrid_search.training.code_guard import CodeGuard, SweepCode
from hybrid_search.training.failures import RetryCounter, format_failure_report, is_run_error
from hybrid_search.training.final_evaluation import finalize_run, format_run_title
from hybrid_search.training.options import DEFAULT_OPTIONS, RunOptions
from hybrid_search.training.resume import check_checkpoint_settings, find_finished_run
from hybrid_search.training.signals import SignalHandler
from hybrid_search.training.stopping import NEVER_PAUSE

if TYPE_CHECKING:
    from hybrid_search.training.run_envs import RunEnvs
    from hybrid_search.training.trainer import Trainer

logger = logging.getLogger(__name__)


def run_training(
    settings: RunSettings,
    run_directory: RunDirectory,
    options: RunOptions = DEFAULT_OPTIONS,
    sweep_code: SweepCode | None = None,
) -> RunDirectory:
    """Train a run until it finishes or pauses, resuming from its checkpoint if it has one.

    After an infrastructure error, such as a lost worker, the run resumes from its last checkpoint.

    Args:
        settings: The run's settings, with secrets unresolved.
        run_directory: Where the run is stored.
        options: The env factory, callbacks and other options of this call.
        sweep_code: The version of the user's code that the run's sweep has stored, if any.

    Returns:
        The directory that holds the result: `run_directory`, or one of its archived results. A
        paused run has no summary yet.

    Raises:
        ConfigError: If the run cannot start or continue. The directory is left unchanged.
    """
    retry_counter = RetryCounter(run_directory)
    code_guard = CodeGuard(
        run_directory,
        settings.to_dict(),
        options.env_factory,
        accept_change=settings.accept_code_change,
        sweep_code=sweep_code,
    )
    with SignalHandler(quiet=options.quiet) as signals, convert_exit_to_error():
        while True:
            try:
                return _run_attempt(settings, run_directory, options, signals, code_guard)
            except Exception as error:
                if not retry_counter.prepare_retry(error):
                    raise
                cause = format_error(error).rstrip(".")
                logger.warning(f"Continuing from the last checkpoint, because {cause}.")


def _run_attempt(
    settings: RunSettings,
    run_directory: RunDirectory,
    options: RunOptions,
    signals: SignalHandler,
    code_guard: CodeGuard,
) -> RunDirectory:
    """Check the run, lock its directory and train it. No check changes the directory."""
    stored_settings = settings.to_dict()
    finished_run = find_finished_run(settings, run_directory)
    if finished_run:
        return _reuse_result(finished_run, settings, options, code_guard)

    from hybrid_search.training.callbacks.factory import create_callbacks
    from hybrid_search.training.run_envs import check_same_task

    code_guard.check_sweep_modules()
    resolved_settings = resolve_secrets(settings)
    user_callbacks = create_callbacks(resolved_settings.callbacks)
    envs = _prepare_envs(resolved_settings, options)
    tracker = create_tracker(resolved_settings.tracker, settings.to_dict(), run_directory)

    with ExitStack() as stack:
        with suspend_gc_for_imports():
            stack.enter_context(_precompile_in_background(resolved_settings))
            from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
            from hybrid_search.training.trainer import Trainer, use_deterministic_torch

        is_new = not path_exists(run_directory.config_path)
        if not is_new:
            stack.enter_context(lock_directory(run_directory.path))
            # Another process may have finished the run before this one took the lock.
            finished_run = find_finished_run(settings, run_directory)
            if finished_run:
                return _reuse_result(finished_run, settings, options, code_guard)
        checkpoint = run_directory.read_checkpoint()
        code = code_guard.verify_version(envs.modified_state, has_progress=bool(checkpoint))
        if checkpoint:
            check_checkpoint_settings(checkpoint, stored_settings, run_directory)
            check_same_task(run_directory, envs, code)

        stack.enter_context(use_deterministic_torch())
        cluster = None
        if resolved_settings.cluster:
            cluster = stack.enter_context(closing(ClusterConnection(resolved_settings.cluster)))
        if options.auto_choices and not options.quiet:
            choices_text = format_auto_choices(options.auto_choices)
            print(f"Defaults: {choices_text}.", file=sys.stderr, flush=True)
        if settings.has_teacher and not (checkpoint or options.quiet):
            print(f"Cloning {settings.init_from}...", file=sys.stderr, flush=True)
        trainer = Trainer(
            resolved_settings,
            stored_settings,
            envs,
            run_directory,
            checkpoint,
            cluster,
            user_callbacks,
        )
        stack.callback(trainer.close)
        if is_new:
            stack.enter_context(_lock_new_directory(run_directory))
        # A sweep may have written `config.yaml` before the run's first start.
        metadata = run_directory.read_metadata() or {
            "groups": dict(options.group_choices),
            "auto_choices": [choice._asdict() for choice in options.auto_choices],
        }
        choices = {"groups": metadata["groups"], "auto_choices": metadata.get("auto_choices", [])}
        if checkpoint and (removed_settings := run_directory.read_removed_settings()):
            choices["removed_settings"] = removed_settings
        _prepare_directory(run_directory, stored_settings, choices, envs, code)

        stack.enter_context(tracker)
        with _record_run_error(run_directory), convert_exit_to_error():
            summary = _train_and_finalize(
                settings, trainer, run_directory, tracker, options, signals, code_guard
            )
        if summary:
            tracker.log_summary(summary)
        return run_directory


def _prepare_envs(resolved_settings: RunSettings, options: RunOptions) -> RunEnvs:
    """Probe the run's envs unless that has been done, and bind them to its network."""
    from hybrid_search.training.run_envs import bind_envs, open_envs

    envs = options.envs or open_envs(resolved_settings.env, options.env_factory)
    return bind_envs(envs, resolved_settings, options.overrides)


def _reuse_result(
    finished_run: RunDirectory, settings: RunSettings, options: RunOptions, code_guard: CodeGuard
) -> RunDirectory:
    """Return `finished_run` if it has the current code and env, and record an accepted edit."""
    code = code_guard.check_finished_run(finished_run)
    # The name of a factory or of an environment variable does not identify the env.
    if options.env_factory or has_interpolations(settings.to_dict()["env"]):
        from hybrid_search.training.run_envs import check_same_task

        check_same_task(finished_run, _prepare_envs(resolve_secrets(settings), options), code)
    if code != finished_run.read_code_version():
        finished_run.write_code_version(code)
    return finished_run


@contextmanager
def _precompile_in_background(settings: RunSettings) -> Iterator[None]:
    """Fill the kernel cache on another core while this process imports torch."""
    from hybrid_search.learners.warmup import precompile_in_background

    with precompile_in_background(
        settings.algo,
        settings.network,
        device=settings.device,
        use_kernel=settings.compile,
        worker_count=settings.workers,
    ):
        yield


@contextmanager
def _lock_new_directory(run_directory: RunDirectory) -> Iterator[None]:
    """Create and lock the directory of a new run, unless another process has started one there."""
    with lock_directory(run_directory.path):
        if path_exists(run_directory.config_path):
            raise DirectoryLockedError(
                f"another process has just started a run in {run_directory.path}."
            )
        yield


def _prepare_directory(
    run_directory: RunDirectory,
    stored_settings: dict[str, Any],
    choices: dict[str, Any],
    envs: RunEnvs,
    code: CodeVersion,
) -> None:
    """Archive any previous result, and write the config and the metadata of the run."""
    run_directory.archive_result()
    with translate_write_errors(run_directory.path):
        run_directory.summary_path.unlink(missing_ok=True)
        run_directory.failure_path.unlink(missing_ok=True)
    run_directory.write_config(stored_settings)
    run_directory.write_metadata(
        {
            **choices,
            "settings": stored_settings,
            "envs": envs.fingerprints,
            "code": code.to_json(),
            "working_directory": describe_working_directory(run_directory.path),
        }
    )


@contextmanager
def _record_run_error(run_directory: RunDirectory) -> Iterator[None]:
    """Write `failure.txt` if the run's settings or code cause an exception."""
    try:
        yield
    except Exception as error:
        if is_run_error(error):
            with suppress(StorageError):  # The original error is the one to report.
                write_atomically(run_directory.failure_path, format_failure_report(error))
        raise


def _train_and_finalize(
    settings: RunSettings,
    trainer: Trainer,
    run_directory: RunDirectory,
    tracker: Tracker,
    options: RunOptions,
    signals: SignalHandler,
    code_guard: CodeGuard,
) -> dict[str, Any] | None:
    """Train with the built-in and user callbacks. Return the summary, or None after a pause."""
    with suspend_gc_for_imports():
        from hybrid_search.training.callbacks.progress import ProgressCallback
        from hybrid_search.training.curve import LearningCurve
        from hybrid_search.training.progress import ProgressBar

    curve = LearningCurve()
    callbacks: list[Callback] = [StopRuleCallback(settings.stop)]
    if options.pause != NEVER_PAUSE:
        callbacks.append(PauseCallback(options.pause, settings.stop, tracker.log_pause))
    # The user's callbacks precede those that report metrics, so that they can add metrics.
    if settings.callbacks:
        callbacks.append(trainer.user_callbacks)
    callbacks += [*options.callbacks, LearningCurveCallback(curve), TrackerCallback(tracker)]
    with closing(ProgressBar(format_run_title(settings), quiet=options.quiet)) as bar:
        if not options.quiet:
            callbacks.append(ProgressCallback(bar, settings.stop, run_directory.path))
        trainer.train(callbacks, signals)
    if not trainer.state.stop_reason:
        return None
    code_guard.check_sweep_data()
    return finalize_run(settings, trainer.components, trainer.state, curve, run_directory)
