"""A trial: one set of parameters on several seeds, with the results of its runs so far."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import optuna

from hybrid_search.analysis.constraints import Feasibility
from hybrid_search.analysis.objectives import Objective
from hybrid_search.analysis.step_counts import compute_mean_steps
from hybrid_search.analysis.trial_record import TrialRecord
from hybrid_search.sweep.results.run_status import RunStatus
from hybrid_search.sweep.space.dimension import TrialParams


class TrialState(StrEnum):
    """The state of a trial, as the `state` column of `results.csv` shows it."""

    COMPLETE = "complete"
    PRUNED = "pruned"
    RUNNING = "running"
    PAUSED = "paused"
    INTERRUPTED = "interrupted"
    """One of its runs lost its worker too often. The next start of the sweep resumes it."""
    FAILED = "failed"
    """It has invalid settings, or one of its runs raised an error."""
    EXCLUDED = "excluded"
    """Its smallest iteration does not fit its `stop.max_env_steps`, so it is never trained."""

    def to_optuna(self) -> optuna.trial.TrialState:
        """Return the closest Optuna state. Optuna has no paused, interrupted or excluded one."""
        return _OPTUNA_STATES[self]


_OPTUNA_STATES = {
    TrialState.COMPLETE: optuna.trial.TrialState.COMPLETE,
    TrialState.PRUNED: optuna.trial.TrialState.PRUNED,
    TrialState.RUNNING: optuna.trial.TrialState.RUNNING,
    TrialState.PAUSED: optuna.trial.TrialState.PRUNED,
    TrialState.INTERRUPTED: optuna.trial.TrialState.FAIL,
    TrialState.FAILED: optuna.trial.TrialState.FAIL,
    TrialState.EXCLUDED: optuna.trial.TrialState.PRUNED,
}


@dataclass(eq=False, kw_only=True)
class Trial:
    """One set of parameters, trained once on each of several seeds.

    Attributes:
        number: The trial's number, which is also its number in the Optuna study.
        params: The value of each swept key.
        subdir: The trial's directory, relative to the sweep directory.
        seeds: The seeds that it may be trained on, in order.
        required_seed_count: The number of finished seeds that makes it complete.
        is_default: Whether it has the default settings, which a tuning sweep tries to beat.
        runs: By seed, the status of each run that has saved any progress.
        in_flight: By seed, the progress at which each run that is training will stop.
        failures: By seed, the error of each run that failed.
        worker_failures: By seed, the cause for each run that lost its worker too often.
        is_pruned: Whether an Optuna pruner has stopped it.
        exclusion_reason: Why it is excluded from the search, if it is.
        offsets: Its `TrialRecord.offsets`.
    """

    number: int
    params: TrialParams
    subdir: str
    seeds: list[int]
    required_seed_count: int
    is_default: bool = False
    runs: dict[int, RunStatus] = field(default_factory=dict)
    in_flight: dict[int, float] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    worker_failures: dict[int, str] = field(default_factory=dict)
    is_pruned: bool = False
    exclusion_reason: str | None = None
    offsets: dict[str, float] | None = None

    @property
    def is_healthy(self) -> bool:
        """Whether no run has failed or been interrupted."""
        return not (self.failures or self.worker_failures)

    @property
    def has_started(self) -> bool:
        """Whether any run has saved progress, is training or has failed, or it is excluded."""
        return bool(self.runs or self.in_flight or self.exclusion_reason) or not self.is_healthy

    @property
    def state(self) -> TrialState:
        """The trial's state, derived from its runs."""
        if self.exclusion_reason:
            return TrialState.EXCLUDED
        if self.failures:
            return TrialState.FAILED
        if self.worker_failures:
            return TrialState.INTERRUPTED
        if self.is_pruned:
            return TrialState.PRUNED
        if len(self.scores) >= self.required_seed_count:
            return TrialState.COMPLETE
        return TrialState.RUNNING if self.in_flight else TrialState.PAUSED

    @property
    def scores_by_seed(self) -> dict[int, float]:
        """The objective value of each finished run, in seed order."""
        return {seed: run.score for seed, run in sorted(self.runs.items()) if run.score is not None}

    @property
    def scores(self) -> list[float]:
        """The objective values of the finished runs, in seed order."""
        return list(self.scores_by_seed.values())

    @property
    def mean_score(self) -> float | None:
        """The trial's objective value, or None if no run has finished."""
        scores = self.scores
        return statistics.fmean(scores) if scores else None

    @property
    def secondary_scores_by_seed(self) -> dict[int, float]:
        """With two objectives, the second one's value of each finished run, in seed order."""
        scores = {seed: run.secondary_score for seed, run in sorted(self.runs.items())}
        return {seed: score for seed, score in scores.items() if score is not None}

    @property
    def mean_secondary_score(self) -> float | None:
        """The trial's value of the second objective, if there is one and a run has finished."""
        scores = self.secondary_scores_by_seed.values()
        return statistics.fmean(scores) if scores else None

    @property
    def feasibility_by_seed(self) -> dict[int, Feasibility]:
        """The constrained metrics and violations of each finished run, in seed order."""
        return {seed: self.runs[seed].feasibility for seed in self.scores_by_seed}

    @property
    def feasibility(self) -> Feasibility:
        """The constrained metrics, averaged over the finished runs."""
        return Feasibility.from_runs(self.feasibility_by_seed.values())

    @property
    def smoothed_scores(self) -> list[float]:
        """The smoothed scores of the finished runs, in seed order. Higher is better."""
        runs = (run for _, run in sorted(self.runs.items()))
        return [run.smoothed_score for run in runs if run.smoothed_score is not None]

    @property
    def scored_steps(self) -> float | None:
        """The mean of `RunStatus.scored_steps` over the finished runs, if it is known."""
        return compute_mean_steps(run.scored_steps for run in self.runs.values())

    @property
    def step_budget(self) -> int | None:
        """The `stop.max_env_steps` of the finished runs, if it is what limited them."""
        return next(filter(None, (run.step_budget for run in self.runs.values())), None)

    @property
    def intermediate_values(self) -> tuple[float, ...]:
        """The first seed's value at each rung that it has passed. Higher is better."""
        first_run = self.runs.get(self.seeds[0])
        return first_run.intermediate_values if first_run else ()

    @property
    def failure_reason(self) -> str | None:
        """The distinct causes of all failed and interrupted runs, or None if there are none."""
        reasons = {*self.failures.values(), *self.worker_failures.values()}
        return "; ".join(sorted(reasons)) or None

    def get_progress(self, seed: int) -> float:
        """Return the saved fraction of the budget of the run with `seed`."""
        return self.runs[seed].progress if seed in self.runs else 0.0

    def is_run_finished(self, seed: int) -> bool:
        """Return whether the run with `seed` has finished."""
        return seed in self.runs and self.runs[seed].is_finished

    def get_pending_seeds(self) -> list[int]:
        """Return the seeds whose runs are unfinished, have not failed and are not training."""
        excluded_seeds = self.in_flight.keys() | self.failures.keys() | self.worker_failures.keys()
        return [
            seed
            for seed in self.seeds
            if seed not in excluded_seeds and not self.is_run_finished(seed)
        ]

    def select_seeds(self, seeds: Collection[int]) -> Trial:
        """Return a copy that has only the runs with these seeds."""
        return replace(self, runs={seed: run for seed, run in self.runs.items() if seed in seeds})

    def to_record(self, objective: Objective) -> TrialRecord:
        """Return the trial's results for ranking, with scores in which higher is better."""
        secondary = objective.secondary
        return TrialRecord(
            number=self.number,
            state=self.state.value,
            params=self.params,
            scores={
                seed: objective.to_maximized(score) for seed, score in self.scores_by_seed.items()
            },
            smoothed_scores=self.smoothed_scores,
            secondary_scores={
                seed: secondary.to_maximized(score)
                for seed, score in self.secondary_scores_by_seed.items()
                if secondary
            },
            feasibility_by_seed=self.feasibility_by_seed,
            intermediate_values=self.intermediate_values,
            is_default=self.is_default,
            steps=self.scored_steps,
            step_budget=self.step_budget,
            offsets=self.offsets,
        )

    def summarize_runs(self, scored_seeds: Collection[int] | None = None) -> dict[str, Any]:
        """Return the trial's result columns of `results.csv`.

        Args:
            scored_seeds: The seeds that the scores cover, by default all. Steps always cover all.
        """
        scored_trial = self if scored_seeds is None else self.select_seeds(scored_seeds)
        scores = scored_trial.scores
        final_returns = [
            run.final_return for run in scored_trial.runs.values() if run.final_return is not None
        ]
        return {
            "objective": scored_trial.mean_score,
            "objective_std": statistics.stdev(scores) if len(scores) > 1 else None,
            **scored_trial._summarize_other_metrics(),
            "final_return": statistics.fmean(final_returns) if final_returns else None,
            "seeds": len(scores),
            "env_steps": sum(run.env_steps for run in self.runs.values()),
            "reason": self.failure_reason or self.exclusion_reason,
        }

    def _summarize_other_metrics(self) -> dict[str, Any]:
        """Return the columns of the second objective and of the constraints, if there are any."""
        columns: dict[str, Any] = {}
        if scores := self.secondary_scores_by_seed.values():
            columns["objective_2"] = self.mean_secondary_score
            columns["objective_2_std"] = statistics.stdev(scores) if len(scores) > 1 else None
        feasibility = self.feasibility
        if feasibility.values:
            columns |= {key.metric: value for key, value in feasibility.values.items()}
            columns["is_feasible"] = feasibility.is_feasible
            runs = self.feasibility_by_seed.values()
            columns["feasible_seeds"] = sum(run.is_feasible for run in runs)
        return columns


@dataclass(frozen=True)
class RunRequest:
    """A scheduler's request to train one of a trial's runs.

    Attributes:
        trial: The trial that the run belongs to.
        seed: The run's seed.
        target_progress: The fraction of the run's budget at which it pauses, or 1 to finish it.
    """

    trial: Trial
    seed: int
    target_progress: float = 1.0
