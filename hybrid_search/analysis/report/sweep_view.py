"""A sweep as its directory shows it, finished or not: its trials, their ranking and the winner."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.analysis.loading.discovery import DEFAULT_TRIAL_NAME, find_sweep_directory
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.loading.sweep_files import read_result_rows, read_trial_entry
from hybrid_search.analysis.objectives import Objective, to_choice_key
from hybrid_search.analysis.ranking import find_paired_seeds, rank_trials
from hybrid_search.analysis.statistics.intervals import compute_mean_interval
from hybrid_search.analysis.step_counts import compute_mean_steps, get_step_budget
from hybrid_search.analysis.sweep_usage import read_sweep_usage
from hybrid_search.analysis.tables import Estimate, Table, format_cell
from hybrid_search.analysis.trial_record import TrialRecord
from hybrid_search.errors import ConfigError, CorruptFileError, StorageError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.run import is_constructor_argument
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.storage.sweep_manifest import is_noisy_gp_sweep, read_sweep_manifest

_TRIAL_NAME_PATTERN = re.compile(r"trial-(\d+)")
_ABSENT = ""
"""The value of a swept key in a trial whose algorithm has no such setting."""


@dataclass(frozen=True, kw_only=True)
class TrialView:
    """The runs of one trial, either on the tuning seeds or on the holdout seeds.

    Attributes:
        name: The name of the trial's directory.
        runs: All of its runs, finished or not.
        params: The value of each swept key in the settings of its scored runs.
        scores: The objective value of each scored run, of shape `[seeds]`.
        secondary_scores: The same for the second objective. It is empty without one.
        record: The input to `rank_trials`.
    """

    name: str
    runs: Sequence[Run]
    params: dict[str, Any]
    scores: np.ndarray
    secondary_scores: np.ndarray
    record: TrialRecord

    @property
    def mean_score(self) -> float:
        """The mean of `scores`."""
        return float(self.scores.mean())

    @property
    def score_estimate(self) -> Estimate:
        """The mean of `scores`, with its interval."""
        return compute_mean_interval(self.scores)

    @property
    def is_complete(self) -> bool:
        """Whether it has finished all seeds that it needs, without a failure."""
        return self.record.state == "complete"


class ScoreHistory(NamedTuple):
    """The course of a search. Each field has the shape `[complete trials]`.

    Attributes:
        cumulative_steps: The training steps of all trials up to this one.
        scores: Its mean score.
        best_scores: The mean score of the highest-ranked trial up to this one.
        is_feasible: Whether it satisfies the constraints.
    """

    cumulative_steps: np.ndarray
    scores: np.ndarray
    best_scores: np.ndarray
    is_feasible: np.ndarray


def _load_original_result(run: Run) -> Run:
    """Return the run as it was before the user extended it beyond the sweep's budget."""
    archived_results = RunDirectory(run.path).list_archived_results()
    if not archived_results:
        return run
    try:
        return replace(Run.load(archived_results[0].path), path=run.path)
    except ConfigError, CorruptFileError:
        return run


def _count_training_steps(run: Run) -> float:
    """Return a run's training steps, or those at its last evaluation if it is unfinished."""
    return run.summary["env_steps"] if run.summary else run.env_steps.max(initial=0)


def _get_seed_independent_settings(run: Run) -> tuple:
    """Return the configuration without the settings that may interpolate the seed."""
    return tuple(
        (key, value)
        for key, value in run.configuration.items()
        if not (is_constructor_argument(key) or key == "init_from")
    )


def _select_consistent_runs(runs: Iterable[Run]) -> list[Run]:
    """Keep the runs that are in their seed's directory and have the most common configuration."""
    runs = [run for run in runs if run.path.name == f"seed-{run.seed}"]
    if not runs:
        return []
    ((majority_settings, _),) = Counter(map(_get_seed_independent_settings, runs)).most_common(1)
    return [run for run in runs if _get_seed_independent_settings(run) == majority_settings]


def _get_swept_value(run: Run, swept_key: str) -> Any:
    """Return a swept key's value. A config group is represented by the settings that it sets."""
    key = swept_key.rpartition("@")[2]
    for candidate in (key, f"{key}.name", f"{key}.id"):
        if candidate in run.settings:
            value = run.settings[candidate]
            return format_value(value) if isinstance(value, list) else value
    group_values = [value for name, value in run.settings.items() if name.startswith(f"{key}.")]
    return " ".join(map(format_value, group_values)) if group_values else _ABSENT


class SweepView:
    """The trials of one sweep, ranked by `rank_trials` as in the sweep's `results.csv`.

    Args:
        path: The sweep directory.
        runs: The sweep's runs, including those on holdout seeds.

    Attributes:
        path: The sweep directory.
        swept_keys: The swept settings and config groups.
        objective: The sweep's objective.
        notices: Caveats about the ranking.
        rungs: The budget fractions at which successive halving pauses runs, if it is enabled.
        ranking: The ranking, including any holdout comparison with the defaults.
        complete_trials: The complete trials, ranked by their results on the tuning seeds.
        unpaired_runs: The finished holdout runs whose seed the other candidate has not finished.
            No score includes them.
        total_steps: All env steps of the sweep, if it has recorded them.

    Raises:
        StorageError: If the manifest cannot be read.
    """

    def __init__(self, path: Path, runs: Iterable[Run]) -> None:
        manifest = read_sweep_manifest(path)
        sweeper = manifest.get("sweeper", {})
        self.path = path
        self.swept_keys: list[str] = manifest["swept"]
        self.objective = Objective.from_manifest(manifest)
        self.total_steps: int | None = read_sweep_usage(path).get("total_env_steps")
        self._seed_count = len(manifest["seeds"])
        self._uses_halving = bool(sweeper.get("halving"))
        self._is_noisy_gp = is_noisy_gp_sweep(sweeper)
        self._is_tuning = bool(sweeper.get("tune"))
        self.rungs: list[float] = sweeper.get("rungs", []) if self._uses_halving else []
        self._result_rows = {row.get("trial"): row for row in read_result_rows(path)}

        runs = [_load_original_result(run) for run in runs]
        self._trials = self._create_trials(run for run in runs if not run.is_holdout)
        self._holdouts = self._create_trials(run for run in runs if run.is_holdout)

        records = [trial.record for trial in self._trials.values()]
        tuning_ranking = rank_trials(records, use_smoothed_scores=self._uses_halving)
        self.unpaired_runs = self._remove_unpaired_runs(tuning_ranking.holdout_candidates)
        self.ranking = rank_trials(
            records,
            use_smoothed_scores=self._uses_halving,
            holdouts=self._get_holdout_records(tuning_ranking.holdout_candidates),
        )
        self.notices: list[str] = [*manifest["notices"], *self.ranking.notices]
        self.complete_trials = [
            self._trials[number]
            for number in tuning_ranking.order
            if self._trials[number].is_complete and number not in tuning_ranking.unranked
        ]

    def _remove_unpaired_runs(self, candidates: Sequence[int]) -> list[Run]:
        """Reduce the candidates' holdouts to their paired seeds, and return the removed runs."""
        holdouts = {
            number: self._holdouts[number] for number in candidates if number in self._holdouts
        }
        paired_seeds = find_paired_seeds(holdout.record for holdout in holdouts.values())
        unpaired_runs = []
        for number, holdout in holdouts.items():
            unpaired_seeds = holdout.record.scores.keys() - paired_seeds
            unpaired_runs += [run for run in holdout.runs if run.seed in unpaired_seeds]
            if kept_runs := [run for run in holdout.runs if run.seed not in unpaired_seeds]:
                self._holdouts[number] = self._create_trial(number, kept_runs)
        return unpaired_runs

    def _create_trials(self, runs: Iterable[Run]) -> dict[int, TrialView]:
        """Group runs by their trial directory, and return the trials by number."""
        runs_by_number: dict[int, list[Run]] = defaultdict(list)
        for run in runs:
            name_match = _TRIAL_NAME_PATTERN.fullmatch(run.trial_name)
            if name_match:
                runs_by_number[int(name_match[1])].append(run)
        return {
            number: self._create_trial(number, trial_runs)
            for number, trial_runs in sorted(runs_by_number.items())
        }

    def _create_trial(self, number: int, runs: Sequence[Run]) -> TrialView:
        objective = self.objective
        name = runs[0].trial_name
        scored_runs = _select_consistent_runs(
            run for run in runs if run.summary and not objective.get_missing_metric_error(run)
        )
        scores = {run.seed: objective.compute_score(run) for run in scored_runs}
        secondary = objective.secondary
        secondary_scores = {
            run.seed: secondary.compute_score(run) for run in scored_runs if secondary
        }
        example_run = (scored_runs or runs)[0]
        params = {key: _get_swept_value(example_run, key) for key in self.swept_keys}
        for key, value in params.items():
            if value == _ABSENT:  # Only `results.csv` has the value of a setting that was removed.
                params[key] = self._get_result_row(number).get(key) or _ABSENT
        choice_keys = read_trial_entry(self.path / name, "params") or {
            key: to_choice_key(value) for key, value in params.items() if value != _ABSENT
        }
        record = TrialRecord(
            number=number,
            state=self._get_trial_state(number, runs, len(scored_runs)),
            params=choice_keys,
            scores={seed: objective.to_maximized(score) for seed, score in scores.items()},
            smoothed_scores=[
                objective.compute_smoothed_score(scores[run.seed], run.eval_returns)
                for run in scored_runs
            ],
            secondary_scores={
                seed: secondary.to_maximized(score)
                for seed, score in secondary_scores.items()
                if secondary
            },
            feasibility_by_seed={
                run.seed: objective.compute_feasibility(run) for run in scored_runs
            },
            is_default=self._is_tuning and name == DEFAULT_TRIAL_NAME,
            steps=compute_mean_steps(map(objective.count_scored_steps, scored_runs)),
            step_budget=next(filter(None, map(get_step_budget, scored_runs)), None),
            offsets=read_trial_entry(self.path / name, "offsets") if self._is_noisy_gp else None,
        )
        return TrialView(
            name=name,
            runs=runs,
            params=params,
            scores=np.array(list(scores.values())),
            secondary_scores=np.array(list(secondary_scores.values())),
            record=record,
        )

    def _get_result_row(self, number: int) -> Mapping[str, str]:
        return self._result_rows.get(str(number), {})

    def _get_trial_state(self, number: int, runs: Sequence[Run], scored_count: int) -> str:
        """Infer the state from the runs, and from `results.csv` where they cannot show it."""
        lacks_metric = any(
            run.summary and self.objective.get_missing_metric_error(run) for run in runs
        )
        if lacks_metric or any(run.failure for run in runs):
            return "failed"
        allocates_seeds = self._uses_halving or self._is_noisy_gp
        if not allocates_seeds and scored_count >= self._seed_count:
            return "complete"
        recorded_state = self._get_result_row(number).get("state")
        if recorded_state in ("pruned", "interrupted"):
            return recorded_state
        return "complete" if allocates_seeds and scored_count else "paused"

    def _get_holdout_records(self, candidates: Sequence[int]) -> list[TrialRecord]:
        """Return the holdout records of the current candidates, ignoring those of earlier ones."""
        records = []
        for number in candidates:
            if number in self._holdouts:
                records.append(self._holdouts[number].record)
            elif self._holdouts or self._get_result_row(number).get("holdout_seeds"):
                # The holdout has begun, but this candidate has no run in it.
                is_default = self._trials[number].record.is_default
                records.append(TrialRecord(number=number, state="paused", is_default=is_default))
        return records

    def get_trials_with_keys(self, *keys: str) -> list[TrialView]:
        """Return the complete trials whose algorithm has all of these settings, best first."""
        return [
            trial
            for trial in self.complete_trials
            if all(trial.params[key] != _ABSENT for key in keys)
        ]

    def create_ranking_table(self) -> Table:
        """Return a row for each trial with a finished run, best first."""
        ranked_trials = (self._trials[number] for number in self.ranking.order)
        scored_trials = [trial for trial in ranked_trials if len(trial.scores)]
        return [
            {
                "Rank": self._get_rank_cell(trial, rank),
                "Trial": trial.name,
                **{key: format_cell(value) for key, value in trial.params.items()},
                "Seeds": len(trial.scores),
                self.objective.name: trial.score_estimate,
                **self._get_other_metric_cells(trial),
            }
            for rank, trial in enumerate(scored_trials, 1)
        ]

    def _get_other_metric_cells(self, trial: TrialView) -> dict[str, Any]:
        """Return the cells of the second objective and of the constraints, if there are any."""
        record = trial.record
        cells: dict[str, Any] = {}
        if secondary := self.objective.secondary:
            cells[secondary.name] = compute_mean_interval(trial.secondary_scores)
        for constraint in self.objective.constraints:
            values = [run.values[constraint] for run in record.feasibility_by_seed.values()]
            cells[constraint.metric] = compute_mean_interval(np.array(values))
        if self.objective.constraints:
            cells["Feasible"] = "yes" if record.feasibility.is_feasible else "no"
        if secondary:
            cells["Pareto-optimal"] = "yes" if record.number in self.ranking.pareto_front else "no"
        return cells

    def _get_rank_cell(self, trial: TrialView, rank: int) -> int | str:
        if trial.record.number in self.ranking.unranked:
            return "unequal steps"
        return rank if trial.is_complete else "incomplete"

    def compute_score_history(self) -> ScoreHistory:
        """Return the complete trials' scores against the sweep's cost, in order of trial number."""
        ranks_by_name = {trial.name: rank for rank, trial in enumerate(self.complete_trials)}
        total_steps = 0.0
        cumulative_steps = []
        ranks = []
        for trial in self._trials.values():
            total_steps += sum(map(_count_training_steps, trial.runs))
            if trial.name in ranks_by_name:
                cumulative_steps.append(total_steps)
                ranks.append(ranks_by_name[trial.name])
        scores_by_rank = np.array([trial.mean_score for trial in self.complete_trials])
        best_ranks = np.minimum.accumulate(ranks, dtype=int)
        is_feasible = [self.complete_trials[rank].record.feasibility.is_feasible for rank in ranks]
        return ScoreHistory(
            np.array(cumulative_steps),
            scores_by_rank[ranks],
            scores_by_rank[best_ranks],
            np.array(is_feasible, bool),
        )

    def group_first_runs_by_outcome(self) -> dict[str, list[Run]]:
        """Group the first seed of each trial into `paused`, `promoted` and `failed` runs."""
        runs_by_outcome: dict[str, list[Run]] = {"paused": [], "promoted": [], "failed": []}
        for trial in self._trials.values():
            run = min(trial.runs, key=lambda run: run.seed)
            # A run that is paused at the last rung has exactly one evaluation at or beyond it.
            if run.failure:
                outcome = "failed"
            elif run.summary or (run.progress >= max(self.rungs)).sum() > 1:
                outcome = "promoted"
            else:
                outcome = "paused"
            runs_by_outcome[outcome].append(run)
        return runs_by_outcome

    def format_conclusion(self) -> str:
        """Name the winner with its score, after a warning if it is infeasible."""
        return " ".join(filter(None, [self.ranking.warning, self._format_winner()]))

    def _format_winner(self) -> str:
        if self.ranking.verdict:
            return " ".join([self.ranking.verdict, *self._format_holdout_scores()])
        if not self.complete_trials:
            return "No trial has finished all of its seeds."
        assert self.ranking.winner is not None
        winner = self._trials[self.ranking.winner]
        holdout = self._holdouts.get(self.ranking.winner)
        if holdout is None or not len(holdout.scores):
            return (
                f"The best so far is {winner.name}, with {self.objective.name} "
                f"{winner.score_estimate}. It has not been rerun on unseen seeds, so that score is "
                "biased by its selection."
            )
        return (
            f"The winner is {winner.name}: {self.objective.name} {holdout.score_estimate} on "
            f"{len(holdout.scores)} unseen seeds, against {winner.score_estimate} on the seeds "
            "that selected it."
        )

    def _format_holdout_scores(self) -> list[str]:
        """Return a sentence for each holdout candidate that has finished a holdout run."""
        sentences = []
        for number in self.ranking.holdout_candidates:
            holdout = self._holdouts.get(number)
            if holdout and len(holdout.scores):
                role = "the defaults" if holdout.record.is_default else "the challenger"
                sentences.append(
                    f"On {len(holdout.scores)} unseen seeds, {holdout.name} ({role}) has "
                    f"{self.objective.name} {holdout.score_estimate}."
                )
        return sentences


class LoadedSweeps(NamedTuple):
    """The sweeps that could be read, and the error message for each that could not."""

    views: list[SweepView]
    errors: list[str]


def load_sweep_views(runs: Iterable[Run]) -> LoadedSweeps:
    """Create a view of each sweep to which one of the runs belongs."""
    runs_by_sweep: dict[Path, list[Run]] = defaultdict(list)
    for run in runs:
        sweep_path = find_sweep_directory(run.path)
        if sweep_path:
            runs_by_sweep[sweep_path].append(run)
    sweeps = LoadedSweeps(views=[], errors=[])
    for sweep_path, sweep_runs in runs_by_sweep.items():
        try:
            sweeps.views.append(SweepView(sweep_path, sweep_runs))
        except StorageError as error:
            sweeps.errors.append(str(error))
    return sweeps
