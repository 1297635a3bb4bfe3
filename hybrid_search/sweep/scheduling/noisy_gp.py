"""Bayesian optimization over runs, for the sampler `noisy_gp`.

One decision covers both what to try and what to repeat: the next run is the one from which the
model in `analysis/score_model.py` expects the largest gain in its best prediction. That run is
either a further seed of an existing trial, or the first seed of a random candidate.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from hybrid_search.analysis.objectives import get_tie_break_key
from hybrid_search.analysis.ranking import rank_trials
from hybrid_search.analysis.score_model import fit_score_model, select_modeled_trials
from hybrid_search.analysis.trial_record import TrialRecord
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.trial import RunRequest, Trial
from hybrid_search.sweep.scheduling.base import is_search_stalled
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.samplers import get_sampler_seed
from hybrid_search.sweep.space.dimension import TrialParams

CANDIDATE_COUNT = 128
"""The number of random candidates that one decision considers."""

_NEW_CANDIDATES_PER_TRIAL = 2
_MIN_REPEAT_GAIN = 1e-4
"""The knowledge gradient below which a further seed cannot change the winner."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class NoisyGpScheduler:
    """Trains whole runs, in the order of their knowledge gradient.

    Args:
        plan: The sweep's plan.
        trials: The sweep's trials by number, to which `create_trial` adds.
        create_trial: Creates a trial with the given parameters.
        budget: The sweep's budget.
    """

    def __init__(
        self,
        plan: SweepPlan,
        trials: Mapping[int, Trial],
        create_trial: Callable[[TrialParams], Trial],
        budget: Budget,
    ) -> None:
        self._plan = plan
        self._trials = trials
        self._create_trial = create_trial
        self._budget = budget
        self._param_stream = plan.space.sample_params(get_sampler_seed(plan))
        self._candidates: list[TrialRecord] = []

    def on_trial_result(self, trial: Trial) -> None:
        """Ignore the result, since each decision reads all trials."""

    def get_next_request(self) -> RunRequest | None:
        """Return an interrupted run, or else the most informative one, if the budget allows it."""
        while not (request := self._find_pending_run()):
            choice = self._choose_next_run()
            if isinstance(choice, RunRequest):
                request = choice
                break
            if choice is None or len(self._trials) >= self._plan.trial_count:
                request = self._request_seed_of_leader()
                break
            if not self._can_create_trial():
                return None
            self._create_trial(choice)  # It has no run to start if it is invalid or excluded.
        return request if request and self._budget.is_within_budget(request) else None

    def _find_pending_run(self) -> RunRequest | None:
        """Return a run that has a checkpoint, or the first run of a trial that has none."""
        for trial in self._trials.values():
            for seed in _get_trainable_seeds(trial):
                if seed in trial.runs or not trial.has_started:
                    return RunRequest(trial, seed)
        return None

    def _request_seed_of_leader(self) -> RunRequest | None:
        """Return a further seed of the best trial, by prediction or else by its observed mean.

        This ends a search that has no more trials to create, so that it confirms its winner.
        """
        records = [trial.to_record(self._plan.objective) for trial in self._trials.values()]
        unmodeled_records = [dataclasses.replace(record, offsets=None) for record in records]
        for ranked_records in (records, unmodeled_records):
            winner = rank_trials(ranked_records, use_smoothed_scores=False).winner
            if winner is not None and (seeds := _get_trainable_seeds(self._trials[winner])):
                return RunRequest(self._trials[winner], seeds[0])
        return None

    def _can_create_trial(self) -> bool:
        is_unbounded = self._plan.trial_count == math.inf
        if is_unbounded and is_search_stalled(list(self._trials.values())):
            return False
        return self._budget.is_new_trial_within_budget()

    def _choose_next_run(self) -> RunRequest | TrialParams | None:
        """Return a further seed of a trial, the parameters of a new one, or None if neither."""
        plan = self._plan
        used_keys = {get_tie_break_key(trial.params) for trial in self._trials.values()}
        for params in plan.default_params:
            if get_tie_break_key(params) not in used_keys:
                return params

        records = select_modeled_trials(
            [trial.to_record(plan.objective) for trial in self._trials.values()]
        )
        trials = [self._trials[record.number] for record in records]
        candidates = [
            candidate
            for candidate in self._sample_candidates()
            if get_tie_break_key(candidate.params) not in used_keys
        ]
        belief = fit_score_model(records + candidates, self._get_secondary_weight())
        for index, trial in enumerate(trials):
            for _ in trial.in_flight:  # This makes concurrent runs differ from each other.
                belief = belief.assume_observation(index)
        gains = belief.compute_knowledge_gradients()

        for index in np.argsort(-gains, kind="stable"):
            if index >= len(trials):
                return candidates[index - len(trials)].params
            seeds = _get_trainable_seeds(trials[index])
            if seeds and gains[index] > _MIN_REPEAT_GAIN:
                return RunRequest(trials[index], seeds[0])
        return None

    def _sample_candidates(self) -> list[TrialRecord]:
        """Return a window on the seeded stream of random trials. Each trial advances it."""
        start = _NEW_CANDIDATES_PER_TRIAL * len(self._trials)
        missing_count = max(0, start + CANDIDATE_COUNT - len(self._candidates))
        self._candidates += [
            TrialRecord(
                number=-1, state="paused", params=params, offsets=self._plan.compute_offsets(params)
            )
            for params in itertools.islice(self._param_stream, missing_count)
        ]
        return self._candidates[start:]

    def _get_secondary_weight(self) -> float:
        """Return the second objective's weight, which covers 0 to 1 evenly over the runs."""
        if self._plan.objective.secondary is None:
            return 0.0
        run_count = sum(len(trial.runs.keys() | trial.in_flight) for trial in self._trials.values())
        return run_count * _GOLDEN_RATIO % 1


def _get_trainable_seeds(trial: Trial) -> list[int]:
    return trial.get_pending_seeds() if trial.is_healthy and not trial.exclusion_reason else []
