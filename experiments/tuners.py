"""Tuners that are replayed on a table of recorded learning curves.

A tuner is called with a table, a budget in env steps, the table's seeds that it may use, and the
index of the repeat, which seeds its sampling. It returns the index of its winner in the table.
Every tuner pays for its evaluations and final episodes.
"""

import math
from collections.abc import Callable, Sequence
from unittest.mock import patch

import numpy as np
import optuna

from experiments import curves
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.run_status import (
    EvaluationCurve,
    RunStatus,
    compute_intermediate_values,
)
from hybrid_search.sweep.results.summary import SweepSummary
from hybrid_search.sweep.results.trial import Trial
from hybrid_search.sweep.scheduling import noisy_gp
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.halving import SuccessiveHalvingScheduler
from hybrid_search.sweep.scheduling.study import OptunaStudy
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.space.search_space import SearchSpace

TUNING_SEED_COUNT = 3
DEFAULT_TRIAL_INDEX = 0
ZOO_EVALUATION_COUNT = 20
_SAMPLED_FRACTION = 0.85


class CurveTable:
    """A task's recorded trials, with the plan of a tuning sweep over the same search space.

    Attributes:
        plan: The plan, with `overrides` applied.
        params: Each trial's parameters.
        curves: Each trial's learning curve for each seed.
        final_returns: `[trials, seeds]`. A failed run has the lowest return in the table.
        mean_run_steps: The mean cost of a whole run.
    """

    def __init__(self, task: str, *overrides: str) -> None:
        self.plan = curves.create_tuning_plan(
            task, f"seeds={TUNING_SEED_COUNT}", "hydra.sweeper.max_env_steps=1e12", *overrides
        )
        self._dimensions = self.plan.space.get_dimensions({})
        trials = curves.load_table(task)
        self.params = [
            {key: self._parse_choice_key(key, trial.row[key]) for key in self._dimensions}
            for trial in trials
        ]
        self.curves = [trial.curves for trial in trials]
        final_returns = np.array(
            [[curve.final_return for curve in trial.curves] for trial in trials], float
        )
        self.final_returns = np.nan_to_num(final_returns, nan=np.nanmin(final_returns))
        self.mean_run_steps = curves.compute_mean_run_steps(task)
        self._positions = np.array([self._get_position(params) for params in self.params])

    def find_nearest_trial(self, params: TrialParams, excluded_indices: list[int]) -> int:
        """Return the index of the trial that replaces sampled `params`, which the table lacks."""
        distances = np.square(self._positions - self._get_position(params)).sum(axis=1)
        distances[excluded_indices] = np.inf
        return int(distances.argmin())

    def _parse_choice_key(self, key: str, text: str) -> object:
        dimension = self._dimensions[key]
        if dimension.choices:
            return next(choice_key for choice_key in dimension.choices if str(choice_key) == text)
        return dimension.find_key(float(text))

    def _get_position(self, params: TrialParams) -> list[float]:
        """Return the coordinates of `params` in the unit cube."""
        return [dimension.get_position(params[key]) for key, dimension in self._dimensions.items()]


type Tuner = Callable[[CurveTable, float, Sequence[int], int], int]


def replay_run(plan: SweepPlan, curve: curves.LearningCurve, target_progress: float) -> RunStatus:
    """Return the status that the recorded run would have after training to `target_progress`."""
    evaluation_count = np.searchsorted(curve.progress, target_progress) + 1
    is_finished = target_progress == 1 or evaluation_count >= len(curve.progress)
    final_return = None
    if is_finished:
        evaluations = EvaluationCurve(curve.progress, curve.returns)
        progress = 1
        steps = curve.total_steps
        final_return = curve.final_return
    else:
        evaluations = EvaluationCurve(
            curve.progress[:evaluation_count], curve.returns[:evaluation_count]
        )
        progress = evaluations.progress[-1]
        steps = round(progress * curve.steps)
    smoothed_score = None
    if final_return is not None:
        trained_returns = curve.returns[1:]
        smoothed_score = plan.objective.compute_smoothed_score(final_return, trained_returns)
    return RunStatus(
        progress=progress,
        intermediate_values=compute_intermediate_values(
            plan.objective, plan.rungs, evaluations, is_finished=is_finished
        ),
        env_steps=steps,
        total_steps=steps,
        seconds=0,
        projected_steps=curve.total_steps,
        projected_seconds=0,
        score=final_return,
        final_return=final_return,
        smoothed_score=smoothed_score,
    )


def run_package_search(
    table: CurveTable, max_steps: float, seeds: Sequence[int], repeat: int
) -> int:
    """Replay the search of the table's plan, with the package's own scheduler and ranking.

    Its random samples are 85% of the table's trials, so that repeats differ in them.
    """
    shuffled_params = np.random.default_rng(repeat).permutation(table.params[1:])
    sampled_params = shuffled_params[: round(_SAMPLED_FRACTION * len(shuffled_params))]
    with (
        patch.object(SearchSpace, "sample_params", lambda *_: iter(sampled_params)),
        # The candidates' window must not move past the end of the table.
        patch.object(noisy_gp, "_NEW_CANDIDATES_PER_TRIAL", 0),
    ):
        return _replay_scheduler(table, max_steps, seeds, repeat)


def _replay_scheduler(
    table: CurveTable, max_steps: float, seeds: Sequence[int], repeat: int
) -> int:
    plan = table.plan
    plan.sweeper.sampler["seed"] = repeat
    summary = SweepSummary(plan)
    budget = Budget(max_steps, train_steps_per_run=plan.reference_settings.stop.max_env_steps)
    table_indices = []  # By trial number.

    def create_trial(params: TrialParams) -> Trial:
        number = len(table_indices)
        table_indices.append(table.find_nearest_trial(params, table_indices))
        summary.trials[number] = Trial(
            number=number,
            params=params,
            subdir="",
            seeds=plan.seeds,
            required_seed_count=1,
            is_default=params in plan.default_params,
            offsets=plan.compute_offsets(params),
        )
        return summary.trials[number]

    if plan.is_noisy_gp:
        scheduler = noisy_gp.NoisyGpScheduler(plan, summary.trials, create_trial, budget)
    else:
        study = OptunaStudy(plan)
        proposals = study.generate_trials({})

        def create_proposed_trial() -> Trial | None:
            proposal = next(proposals, None) if len(table_indices) < len(table.curves) else None
            return proposal and create_trial(proposal.params)

        scheduler = SuccessiveHalvingScheduler(
            create_proposed_trial, budget, study, plan.objective, plan.rungs, trial_count=math.inf
        )
    while request := scheduler.get_next_request():
        trial = request.trial
        curve = table.curves[table_indices[trial.number]][seeds[request.seed]]
        status = replay_run(plan, curve, request.target_progress)
        budget.update_run(trial.runs.get(request.seed), status)
        trial.runs[request.seed] = status
        if status.is_finished and status.score is None:
            trial.failures[request.seed] = "failed"
        scheduler.on_trial_result(trial)
    summary.update_ranking()
    return table_indices[summary.best_trial.number]


def run_random_search(
    table: CurveTable, max_steps: float, seeds: Sequence[int], repeat: int, *, defaults_first: bool
) -> int:
    """Replay a random search that trains each trial to the end on one seed."""
    seed = seeds[0]
    indices = list(1 + np.random.default_rng(repeat).permutation(len(table.curves) - 1))
    if defaults_first:
        indices.insert(0, DEFAULT_TRIAL_INDEX)
    cumulative_steps = np.cumsum([table.curves[index][seed].total_steps for index in indices])
    affordable_count = np.searchsorted(cumulative_steps, max_steps, side="right")
    return max(indices[:affordable_count], key=lambda index: table.final_returns[index, seed])


def run_zoo_search(
    table: CurveTable,
    max_steps: float,
    seeds: Sequence[int],
    repeat: int,
    *,
    defaults_first: bool,
    startup_trial_count: int,
) -> int:
    """Replay RL Zoo's search: multivariate TPE, and a median pruner after a third of a run."""
    seed = seeds[0]
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=startup_trial_count, seed=repeat, multivariate=True
    )
    pruner = optuna.pruners.MedianPruner(
        n_startup_trials=startup_trial_count, n_warmup_steps=ZOO_EVALUATION_COUNT // 3
    )
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    excluded_indices = []
    if defaults_first:
        study.enqueue_trial(table.plan.default_params[0])
    else:
        excluded_indices.append(DEFAULT_TRIAL_INDEX)
    table_indices = []  # By trial number.
    steps_left = max_steps
    while len(table_indices) < len(table.curves) - 1:
        trial = study.ask()
        params = table.plan.space.suggest_params(trial)
        index = table.find_nearest_trial(params, excluded_indices + table_indices)
        table_indices.append(index)
        curve = table.curves[index][seed]
        pruned_progress = _report_until_pruned(trial, curve)
        if pruned_progress is None:
            steps_left -= curve.total_steps
        else:
            steps_left -= pruned_progress * curve.steps
        if steps_left < 0:
            break
        if pruned_progress is None:
            study.tell(trial, table.final_returns[index, seed])
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return table_indices[study.best_trial.number]


def _report_until_pruned(trial: optuna.Trial, curve: curves.LearningCurve) -> float | None:
    """Report the curve at equal intervals. Return the progress at which it is pruned, or None."""
    for step in range(1, ZOO_EVALUATION_COUNT):
        progress = step / ZOO_EVALUATION_COUNT
        latest_index = np.searchsorted(curve.progress, progress, side="right") - 1
        trial.report(curve.returns[latest_index], step)
        if trial.should_prune():
            return progress
    return None
