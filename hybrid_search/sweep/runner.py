"""Runs a sweep from start to end: preflight checks, budget scaling, search, holdout and outputs."""

import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from hybrid_search._utils.env_interpolation import has_interpolations
from hybrid_search.config.validation import resolve_secrets
from hybrid_search.errors import HybridSearchError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.env import FACTORY_PREFIX
from hybrid_search.storage.locking import lock_directory
from hybrid_search.sweep.default_notices import format_default_notices, warn_about_mixed_algorithms
from hybrid_search.sweep.dry_run import format_dry_run
from hybrid_search.sweep.execution.dispatcher import Dispatcher
from hybrid_search.sweep.execution.factory import SweepExecutors, create_executors
from hybrid_search.sweep.execution.launch_context import LaunchContext
from hybrid_search.sweep.execution.preflight import check_any_trial_can_start, check_envs_unchanged
from hybrid_search.sweep.metric_check import check_metrics_are_reported
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.progress import SweepProgress
from hybrid_search.sweep.results import outputs, trial_params
from hybrid_search.sweep.results.optuna_export import StudyExporter, preload_storage_modules
from hybrid_search.sweep.results.own_settings import collect_own_settings, save_own_settings
from hybrid_search.sweep.results.store import (
    TrialStore,
    format_holdout_subdir,
    format_trial_name,
    has_runs,
)
from hybrid_search.sweep.results.summary import SweepSummary
from hybrid_search.sweep.results.trial import Trial, TrialState
from hybrid_search.sweep.scheduling.base import TrialScheduler, is_search_stalled
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.budget_usage import BudgetUsage
from hybrid_search.sweep.scheduling.fifo import FifoScheduler
from hybrid_search.sweep.scheduling.halving import SuccessiveHalvingScheduler
from hybrid_search.sweep.scheduling.holdout import HoldoutScheduler
from hybrid_search.sweep.scheduling.noisy_gp import NoisyGpScheduler
from hybrid_search.sweep.scheduling.study import OptunaStudy, TrialProposal
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.startup import (
    can_shorten_runs,
    check_default_trial_fits,
    fit_runs_to_budget,
)
from hybrid_search.sweep.trial_screening import (
    TrialScreener,
    load_exclusion,
    save_exclusion,
)
from hybrid_search.trackers import log_sweep_results
from hybrid_search.training.signals import SignalHandler

logger = logging.getLogger(__name__)

_MIN_SAVE_INTERVAL_SECONDS = 1.0
_MAX_SAVE_TIME_FRACTION = 0.03
"""The fraction of the wall-clock time that ranking and saving the results may take."""


class TrialsFailedError(HybridSearchError):
    """A sweep has ended with trials that failed or were interrupted."""

    exit_status = 3


def run_sweep(
    plan: SweepPlan,
    launch_context: LaunchContext,
    rebuild_plan: Callable[[Sequence[str]], SweepPlan] | None = None,
    *,
    save_manifest: bool = True,
) -> SweepSummary:
    """Run or continue a sweep, and print its results.

    Args:
        plan: The sweep's plan.
        launch_context: How the sweep was started.
        rebuild_plan: Returns the plan with further overrides, over which the user's own take
            precedence. A new tuning sweep needs it to scale its runs to the budget.
        save_manifest: Whether to write the plan's manifest to `sweep.json`.

    Returns:
        The trials and their ranking. A dry run has no trials.

    Raises:
        HybridSearchError: If the sweep cannot start or continue. Failed trials raise no error;
            see `check_sweep_succeeded`.
    """
    quiet = launch_context.quiet
    OptunaStudy(plan)  # This rejects an invalid sampler or pruner before any process starts.
    is_new = not has_runs(plan.directory)
    explicit_overrides = None
    if is_new and rebuild_plan:
        explicit_overrides = plan.manifest.get_explicit_overrides(launch_context.config)
    warn_about_mixed_algorithms(plan.space)
    for line in format_default_notices(plan.space):
        _print_notice(line, quiet=quiet and not plan.sweeper.dry_run)
    if plan.sweeper.dry_run:
        is_scaled = explicit_overrides is not None and can_shorten_runs(plan, explicit_overrides)
        print(format_dry_run(plan, is_run_length_scaled=is_scaled))
        return SweepSummary(plan)

    usage = BudgetUsage(plan, launch_context.start_time, is_new=is_new)
    executors = create_executors(plan.directory, plan.sweeper.n_jobs, launch_context)
    screener = TrialScreener(executors.local)
    own_settings = None
    with SignalHandler(quiet=True), ExitStack() as stack:
        stack.callback(executors.local.close)
        if is_new:  # Nothing is written before this check, so a sweep that fails it leaves no file.
            preload_storage_modules()
            check_any_trial_can_start(plan, executors, is_new=True)
        check_metrics_are_reported(plan, executors.local, screener)
        if rebuild_plan and explicit_overrides is not None:
            changes = fit_runs_to_budget(plan, explicit_overrides, executors, screener, usage)
            if plan.sweeper.tune:
                own_settings = collect_own_settings(plan, changes)
            if overrides := [f"{key}={format_value(value)}" for key, value in changes.items()]:
                _print_notice(f"For tuning, runs have {', '.join(overrides)}.", quiet=quiet)
                plan = rebuild_plan(overrides)
                check_default_trial_fits(plan, screener)
        stack.enter_context(lock_directory(plan.directory))
        stack.callback(executors.local.close)  # The workers must stop before the lock is released.
        if own_settings is not None:
            save_own_settings(plan, own_settings)
        runner = SweepRunner(plan, executors, usage, quiet=quiet, screener=screener)
        try:
            runner.run_trials(save_manifest=save_manifest)
        except KeyboardInterrupt, SystemExit:
            _print_notice("Saving the active runs. The same command continues them.", quiet=quiet)
            runner.save_after_interrupt()
            raise

    if not (runner.has_trained or is_new):
        notice = "This sweep had already finished; nothing was trained."
        if plan.sweeper.has_budget:
            notice += " A larger budget continues it."
        _print_notice(notice, quiet=quiet)
    if not quiet:
        print(outputs.format_summary(runner.summary), flush=True)
    elif warning := runner.summary.format_warning():
        logger.warning(warning)
    if runner.has_trained:
        tracker_settings = resolve_secrets(plan.reference_settings).tracker
        log_sweep_results(tracker_settings, plan.directory, runner.summary.to_rows())
    return runner.summary


def check_sweep_succeeded(summary: SweepSummary) -> None:
    """Check that no trial failed. A tuning sweep expects failures, and needs only a winner.

    Raises:
        TrialsFailedError: If the check fails.
    """
    has_tuning_winner = summary.plan.sweeper.tune and summary.best_trial is not None
    if summary.failed_trials and not has_tuning_winner:
        raise TrialsFailedError(outputs.format_failure_counts(summary))


def _print_notice(text: str, *, quiet: bool) -> None:
    if not quiet:
        print(text, file=sys.stderr, flush=True)


class SweepRunner:
    """Loads a sweep's stored trials, runs the search, and reruns the best on holdout seeds.

    The caller must hold the lock of the sweep directory. The runner is its dispatcher's callback.

    Args:
        plan: The sweep's plan.
        executors: The executors for checks and for training.
        usage: What the sweep has spent outside its runs.
        quiet: Whether to suppress the progress bar.
        screener: Excludes the trials that do not fit their step budget. The default is a new one.

    Attributes:
        summary: The trials and their ranking.
    """

    def __init__(
        self,
        plan: SweepPlan,
        executors: SweepExecutors,
        usage: BudgetUsage,
        *,
        quiet: bool,
        screener: TrialScreener | None = None,
    ) -> None:
        self.summary = SweepSummary(plan)
        self._plan = plan
        self._executors = executors
        self._usage = usage
        self._quiet = quiet
        self._screener = screener or TrialScreener(executors.local)
        self._counted_probe_steps = 0
        self._study = OptunaStudy(plan)
        self._store = TrialStore(plan.directory, plan.objective.constraints)
        self._budget = Budget(
            max_steps=plan.sweeper.max_env_steps or math.inf,
            deadline=usage.deadline,
            job_count=executors.training.max_jobs,
            train_steps_per_run=plan.reference_settings.stop.max_env_steps or 1,
            step_bound_per_run=usage.max_run_steps,
        )
        self._budget.spent_steps += usage.overhead_steps
        self._dispatcher = Dispatcher(plan, self._store, executors.training, self._budget, self)
        self._is_resumed = has_runs(plan.directory)
        self._stored_params: dict[int, TrialParams] = {}
        self._last_stored_number: int | None = None
        self._next_save_time = 0.0
        self._has_unsaved_results = True

    @property
    def has_trained(self) -> bool:
        """Whether any job has been submitted."""
        return self._dispatcher.has_trained

    def run_trials(self, *, save_manifest: bool) -> None:
        """Run the search and the holdout, and save the results.

        Args:
            save_manifest: Whether to write the plan's manifest to `sweep.json`.
        """
        self._open_directory(save_manifest=save_manifest)
        self._count_probe_steps()
        self._proposals = self._study.generate_trials(
            self._stored_params, trial_params.load_running_numbers(self._plan.directory)
        )
        self._progress = SweepProgress(self.summary, quiet=self._quiet)
        with closing(self._progress):
            scheduler = self._create_scheduler()
            # The scheduler must know every stored result before it decides anything.
            while self._has_unloaded_trials():
                trial = self._load_next_trial()
                if trial and not trial.exclusion_reason:
                    scheduler.on_trial_result(trial)
            stored_holdouts = self._load_stored_holdouts()
            self._run_search(scheduler)
            if self._plan.holdout_seeds:
                self._run_holdout(stored_holdouts)
            self.summary.update_ranking(use_holdouts=True)
            self._progress.mark_finished()
        self._save_results()

    def save_after_interrupt(self) -> None:
        """Save the results so far, in which the interrupted runs count as paused."""
        if self.has_trained:
            for trial in self.summary.trials.values():
                trial.in_flight.clear()
            self.summary.update_ranking()
            self._save_results()

    def on_train_start(self) -> None:
        """Run the preflight checks of a resumed sweep, which a finished one does not need."""
        if self._is_resumed:
            check_any_trial_can_start(self._plan, self._executors, is_new=not self._stored_params)
            check_envs_unchanged(self._plan, self._executors, self._stored_params)
            self._count_probe_steps()
        self._update_progress()

    def on_run_stop(self, trial: Trial, seed: int) -> None:
        """Mark the saved results as stale, and print the run's failure if it has one."""
        self._has_unsaved_results = True
        if reason := trial.failures.get(seed) or trial.worker_failures.get(seed):
            self._add_overhead_steps(self._usage.job_probe_steps)  # No checkpoint has them.
            self._progress.write_line(f"trial {trial.number} {trial.state}: {reason}")

    def on_poll(self) -> None:
        """Save the results and the budget usage and update the progress, if that is due."""
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        if self._has_unsaved_results:
            self._update_ranking()
            self._save_results()
            self._has_unsaved_results = False
        else:
            self._usage.save(self._budget.spent_steps)
        save_seconds = time.monotonic() - start_time
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, save_seconds / _MAX_SAVE_TIME_FRACTION)
        self._next_save_time = start_time + interval
        self._update_progress()

    def _open_directory(self, *, save_manifest: bool) -> None:
        """Write the manifest, open the exported study, and load the stored trials' parameters."""
        plan = self._plan
        if not self._is_resumed:
            if save_manifest:  # It comes first, because it marks the other files as a sweep's.
                plan.manifest.save(plan.directory)
            trial_params.delete_trial_params(plan.directory)
            self._exporter = StudyExporter(plan)
            return
        self._exporter = StudyExporter(plan)
        study_params = self._exporter.initial_params
        self._stored_params = trial_params.load_trial_params(plan, study_params)
        self._last_stored_number = max(self._stored_params, default=None)
        for number in self._exporter.initial_pruned_numbers:  # Restore missing `pruned` markers.
            is_same_trial = self._stored_params.get(number) == study_params[number]
            if is_same_trial and not self._store.is_pruned(number):
                self._store.mark_pruned(number)
        if save_manifest:  # It comes last, so that a plan that matches no run changes nothing.
            plan.manifest.save(plan.directory)
        # A variable or a factory can stand for another env, so even a finished sweep is checked.
        env_config = plan.reference_settings.to_dict()["env"]
        if has_interpolations(env_config) or env_config["id"].startswith(FACTORY_PREFIX):
            check_envs_unchanged(plan, self._executors, self._stored_params)

    def _create_scheduler(self) -> TrialScheduler:
        plan = self._plan
        if plan.is_noisy_gp:
            return NoisyGpScheduler(plan, self.summary.trials, self._append_trial, self._budget)
        if plan.rungs:
            return SuccessiveHalvingScheduler(
                self._create_trial,
                self._budget,
                self._study,
                objective=plan.objective,
                rungs=plan.rungs,
                trial_count=plan.trial_count,
            )
        return FifoScheduler(
            self._create_trial,
            self._budget,
            self._study,
            store=self._store,
            seed_count=len(plan.seeds),
            on_trial_end=self._export_trial,
        )

    def _run_search(self, scheduler: TrialScheduler) -> None:
        self._update_ranking()
        # A grid's next trial depends on no result, so it can be created while workers are busy.
        prefetch = None
        is_unlimited_grid = self._plan.is_grid and not self._budget.is_limited
        if is_unlimited_grid and isinstance(scheduler, FifoScheduler):
            prefetch = scheduler.fill_queue
        self._dispatcher.run_scheduler(scheduler, prefetch)
        for trial in self.summary.trials.values():
            self._export_trial(trial)
        self._exporter.remove_extra_trials()
        self._update_ranking()

    def _run_holdout(self, stored_holdouts: dict[int, Trial]) -> None:
        candidates = self.summary.holdout_candidates
        self._budget.reserve_holdout(candidates, seed_count=0, is_fixed=True)
        self.summary.holdouts = {
            trial.number: stored_holdouts.get(trial.number) or self._load_holdout(trial)
            for trial in candidates
        }
        # The defaults train first: if the budget runs out they win, and need a trained policy.
        holdouts = list(reversed(self.summary.holdouts.values()))
        self._dispatcher.run_scheduler(HoldoutScheduler(holdouts, self._budget))

    def _has_unloaded_trials(self) -> bool:
        last_number = self._last_stored_number
        return last_number is not None and last_number not in self.summary.trials

    def _create_trial(self) -> Trial | None:
        """Create the next trial that is not excluded, or return None if there is none now."""
        is_unbounded = self._plan.trial_count == math.inf
        while not (is_unbounded and is_search_stalled(self.summary.trials.values())):
            trial = self._load_next_trial()
            if trial is None or not trial.exclusion_reason:
                return trial
        return None

    def _load_next_trial(self) -> Trial | None:
        """Create the next trial and load its runs, or return None if there is none at present."""
        proposal = next(self._proposals, None)
        return self._load_trial(proposal) if proposal else None

    def _append_trial(self, params: TrialParams) -> Trial:
        """Create a trial with parameters that the scheduler has chosen."""
        return self._load_trial(TrialProposal(len(self.summary.trials), params))

    def _load_trial(self, proposal: TrialProposal) -> Trial:
        """Create a trial, and load the runs that it already has."""
        plan = self._plan
        offsets = plan.compute_offsets(proposal.params)
        exclusion_reason = self._screen_trial(proposal.number, proposal.params)
        trial_params.write_trial_params(
            plan.directory, proposal.number, proposal.params, proposal.running_numbers, offsets
        )
        self._exporter.export_new_trial(proposal.number, proposal.params)
        trial = Trial(
            number=proposal.number,
            params=proposal.params,
            subdir=format_trial_name(proposal.number),
            seeds=plan.seeds,
            required_seed_count=1 if plan.allocates_seeds else len(plan.seeds),
            is_default=bool(plan.default_params) and proposal.params == plan.default_params[0],
            exclusion_reason=exclusion_reason,
            offsets=offsets,
        )
        self.summary.trials[trial.number] = trial
        if exclusion_reason:
            self._study.finish_trial(trial.number, TrialState.EXCLUDED, None)
        else:
            self._dispatcher.load_runs(trial)
        return trial

    def _screen_trial(self, number: int, params: TrialParams) -> str | None:
        """Return why a trial is excluded, if it is. Only a new trial is checked."""
        if number in self._stored_params:
            return load_exclusion(self._plan, number)
        reason = self._screener.find_exclusion_reason(self._plan, params)
        self._count_probe_steps()
        save_exclusion(self._plan, number, reason)
        return reason

    def _count_probe_steps(self) -> None:
        """Charge the budget for the sweep's own probes since the last call."""
        probe_steps = self._executors.local.probe_step_count + self._screener.probe_step_count
        self._add_overhead_steps(probe_steps - self._counted_probe_steps)
        self._counted_probe_steps = probe_steps

    def _add_overhead_steps(self, step_count: int) -> None:
        self._usage.overhead_steps += step_count
        self._budget.spent_steps += step_count

    def _export_trial(self, trial: Trial) -> None:
        """Export an ended trial, with the values that its pruner saw or its values at the rungs."""
        rung_values = map(self._plan.objective.apply_sign, trial.intermediate_values)
        values = self._study.reported_values.get(trial.number, dict(enumerate(rung_values)))
        self._exporter.export_ended_trial(trial, values)

    def _load_stored_holdouts(self) -> dict[int, Trial]:
        """Load the holdouts of all earlier winners, since they count towards the sweep's steps."""
        return {
            number: self._load_holdout(self.summary.trials[number])
            for number in self._stored_params
            if (self._plan.directory / format_holdout_subdir(number)).exists()
        }

    def _load_holdout(self, trial: Trial) -> Trial:
        """Return the rerun of `trial` on the holdout seeds, with the runs that it already has."""
        holdout = Trial(
            number=trial.number,
            params=trial.params,
            subdir=format_holdout_subdir(trial.number),
            seeds=self._plan.holdout_seeds,
            required_seed_count=len(self._plan.holdout_seeds),
            is_default=trial.is_default,
        )
        self._dispatcher.load_runs(holdout)
        return holdout

    def _update_ranking(self) -> None:
        """Rank the trials, and until the holdout starts, reserve the budget for its candidates."""
        sweeper = self._plan.sweeper
        self.summary.update_ranking()
        if self.summary.holdouts:
            return
        candidates = self.summary.holdout_candidates
        unknown_count = self._plan.holdout_trial_count - len(candidates)
        self._budget.reserve_holdout(
            [*candidates, *[None] * unknown_count],
            seed_count=len(self._plan.holdout_seeds),
            is_fixed=sweeper.holdout_seeds is not None,
        )

    def _save_results(self) -> None:
        self.summary.total_steps = self._budget.spent_steps
        outputs.save_outputs(self.summary)
        if self.has_trained or self._counted_probe_steps:
            self._usage.save(self._budget.spent_steps)

    def _update_progress(self) -> None:
        time_fraction = self._usage.seconds / (self._plan.sweeper.timeout or math.inf)
        step_fraction = self._budget.spent_steps / self._budget.max_steps
        self._progress.update(max(time_fraction, step_fraction))
