"""All trials of a sweep, with their ranking and the winner."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_search.analysis.constraints import Feasibility
from hybrid_search.analysis.objectives import to_choice_key
from hybrid_search.analysis.ranking import (
    compute_lower_bounds,
    find_paired_seeds,
    rank_trials,
)
from hybrid_search.analysis.trial_record import TrialRecord
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import MISSING, get_by_path
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.store import format_run_name
from hybrid_search.sweep.results.trial import Trial

type ResultRow = dict[str, Any]

_PROGRESS_DECIMALS = 3


class FinishedRun(NamedTuple):
    """A finished run of a trial, on a tuning or holdout seed. A higher `score` is better."""

    path: Path
    trial_number: int
    score: float
    feasibility: Feasibility


class SweepSummary:
    """The trials of a sweep, and their ranking as of the last `update_ranking`.

    `analysis.ranking.rank_trials` decides the order and the winner, as it does for the report.

    Attributes:
        plan: The sweep's plan.
        trials: By number, the trials of the search.
        holdouts: By number, the reruns of the holdout candidates on unseen seeds.
        ranking: The trials that have started. The winner, if there is one, comes first.
        best_trial: The winner, or the best trial so far.
        holdout_candidates: The trials to rerun on unseen seeds: the best trial without the
            default settings, and then the default trial, if there is one.
        verdict: A sentence on whether the defaults were beaten, once the holdout has decided it.
        notices: A sentence for each way in which the trials' steps or seeds are unequal.
        pareto_front: With two objectives, the feasible trials that no other one dominates.
        total_steps: All env steps of the sweep, evaluations and probes included.
    """

    def __init__(self, plan: SweepPlan) -> None:
        self.plan = plan
        self.trials: dict[int, Trial] = {}
        self.holdouts: dict[int, Trial] = {}
        self.ranking: list[Trial] = []
        self.best_trial: Trial | None = None
        self.holdout_candidates: list[Trial] = []
        self.verdict: str | None = None
        self.notices: list[str] = []
        self.pareto_front: list[Trial] = []
        self.total_steps = 0
        self._winner_warning: str | None = None
        self._unranked: set[int] = set()

    @property
    def failed_trials(self) -> list[Trial]:
        """The search and holdout trials that have failed or were interrupted."""
        trials = (*self.trials.values(), *self.holdouts.values())
        return [trial for trial in trials if not trial.is_healthy]

    def update_ranking(self, *, use_holdouts: bool = False) -> None:
        """Rank the trials by their results so far.

        Args:
            use_holdouts: Whether the holdout has ended, and decides between the best trial and
                the defaults.
        """
        ranking = rank_trials(
            [self._to_record(trial) for trial in self.trials.values() if trial.has_started],
            use_smoothed_scores=bool(self.plan.rungs),
            holdouts=self._get_paired_holdout_records() if use_holdouts else (),
        )
        self.ranking = [self.trials[number] for number in ranking.order]
        self.best_trial = None if ranking.winner is None else self.trials[ranking.winner]
        self.holdout_candidates = [self.trials[number] for number in ranking.holdout_candidates]
        self.verdict = ranking.verdict
        self.notices = ranking.notices
        self.pareto_front = [self.trials[number] for number in ranking.pareto_front]
        self._winner_warning = ranking.warning
        self._unranked = ranking.unranked

    def list_finished_runs(self, trial: Trial) -> list[FinishedRun]:
        """Return the finished runs of a trial of the search, followed by its holdout runs."""
        phases = [trial, self.holdouts[trial.number]] if trial.number in self.holdouts else [trial]
        return [
            FinishedRun(
                self.plan.directory / phase.subdir / format_run_name(seed),
                trial.number,
                score,
                phase.runs[seed].feasibility,
            )
            for phase in phases
            for seed, score in self._to_record(phase).scores.items()
        ]

    def find_best_run(self) -> Path | None:
        """Return the directory of the best trial's best feasible run, holdout runs included.

        If that trial has no feasible run, it is one of the highest-ranked trial that has. If none
        has, it is the best trial's run with the smallest violation.
        """
        best_run = self._select_best_run()
        return best_run.path if best_run else None

    def format_warning(self) -> str | None:
        """Return how the winner or the run in `best/` is infeasible, or None if neither is."""
        if self.best_trial is None or not self.plan.objective.constraints:
            return None
        sentences = [self._winner_warning] if self._winner_warning else []
        run = self._select_best_run()
        if run is None:
            return "UNVERIFIED: no run of the winner has finished, so it may be infeasible."
        holdout = self.holdouts.get(self.best_trial.number)
        if holdout and not sentences:
            # The ranking uses only the holdout seeds that both candidates have finished.
            if not holdout.scores:
                sentences.append("UNVERIFIED: the winner has no finished run on an unseen seed.")
            elif not holdout.feasibility.is_feasible:
                violations = holdout.feasibility.format_violations()
                sentences.append(f"INFEASIBLE: the winner violates {violations} on unseen seeds.")
        if not run.feasibility.is_feasible:
            violations = run.feasibility.format_violations()
            prefix = "The" if sentences else "INFEASIBLE: the"
            sentences.append(f"{prefix} policy in best/ violates {violations}.")
        elif run.trial_number != self.best_trial.number:
            sentences.append(
                f"No run of the winner is feasible, so best/ is a run of trial {run.trial_number}."
            )
        elif sentences:
            sentences.append("The single run in best/ is feasible on its own final episodes.")
        return " ".join(sentences) or None

    def to_rows(self) -> list[ResultRow]:
        """Return the rows of `results.csv`, in the order of the ranking."""
        lower_bounds = self._compute_lower_bounds() if self.plan.rungs else {}
        rows = [
            self._to_row(rank, trial, lower_bounds.get(trial))
            for rank, trial in enumerate(self.ranking, 1)
        ]
        if rows and self.plan.objective.constraints:
            rows[0]["warning"] = self.format_warning()
        return rows

    def _select_best_run(self) -> FinishedRun | None:
        if self.best_trial is None:
            return None
        runs = self.list_finished_runs(self.best_trial)
        if not runs:
            return None
        for trial in (self.best_trial, *self.ranking):
            trial_runs = self.list_finished_runs(trial)
            if any(run.feasibility.is_feasible for run in trial_runs):
                runs = trial_runs
                break
        return min(runs, key=lambda run: (run.feasibility.total_violation, -run.score))

    def _compute_lower_bounds(self) -> dict[Trial, float]:
        """Return the bounds by which halving allocates seeds, in the objective's own sign."""
        finalists = [trial for trial in self.ranking if trial.scores and trial.is_healthy]
        bounds = compute_lower_bounds([trial.smoothed_scores for trial in finalists])
        # `to_maximized` is its own inverse.
        return dict(zip(finalists, map(self.plan.objective.to_maximized, bounds), strict=True))

    def _find_paired_seeds(self) -> set[int]:
        return find_paired_seeds(map(self._to_record, self.holdouts.values()))

    def _get_paired_holdout_records(self) -> list[TrialRecord]:
        seeds = self._find_paired_seeds()
        return [self._to_record(trial.select_seeds(seeds)) for trial in self.holdouts.values()]

    def _to_record(self, trial: Trial) -> TrialRecord:
        return trial.to_record(self.plan.objective)

    def _to_row(self, rank: int, trial: Trial, lower_bound: float | None) -> ResultRow:
        is_ranked = trial.number not in self._unranked and not trial.exclusion_reason
        row: ResultRow = {
            "rank": rank if is_ranked else None,
            "trial": trial.number,
            "state": trial.state.value,
        }
        if self.plan.default_params:
            row["is_default"] = trial.is_default
        row |= self._get_param_columns(trial)
        row |= trial.summarize_runs() | _get_step_columns(trial)
        if self.plan.objective.secondary:
            row["is_pareto_optimal"] = trial in self.pareto_front
        if self.plan.rungs:
            row |= self._get_halving_columns(trial) | {"score_lower_bound": lower_bound}
        if holdout := self.holdouts.get(trial.number):
            columns = holdout.summarize_runs(self._find_paired_seeds()) | _get_step_columns(holdout)
            row |= {f"holdout_{name}": value for name, value in columns.items()}
        return row

    def _get_param_columns(self, trial: Trial) -> ResultRow:
        """Return each swept key's value, even a default that its dimension does not contain."""
        space = self.plan.space
        params = dict(trial.params)
        default_keys = space.get_dimensions(params).keys() - params.keys()
        if default_keys:
            with suppress(ConfigError):
                config = self.plan.build_settings(params).to_dict()
                for key in default_keys:
                    value = get_by_path(config, key)
                    if value is not MISSING:
                        params[key] = to_choice_key(value)
        return {key: params.get(key) for key in space.keys}

    def _get_halving_columns(self, trial: Trial) -> ResultRow:
        """Return the columns of successive halving, with values in the objective's own sign."""
        objective = self.plan.objective
        intermediate_value = None
        if trial.intermediate_values and not trial.scores:
            intermediate_value = objective.apply_sign(trial.intermediate_values[-1])
        return {
            "progress": round(trial.get_progress(self.plan.seeds[0]), _PROGRESS_DECIMALS),
            "intermediate_value": intermediate_value,
        }


def _get_step_columns(trial: Trial) -> ResultRow:
    scored_steps = trial.scored_steps
    return {
        "scored_steps": None if scored_steps is None else round(scored_steps),
        "total_env_steps": sum(run.total_steps for run in trial.runs.values()),
    }
