"""The scheduler that trains trials in order, with optional pruning between seeds."""

import itertools
from collections import deque
from collections.abc import Callable

from hybrid_search.sweep.results.store import TrialStore
from hybrid_search.sweep.results.trial import RunRequest, Trial
from hybrid_search.sweep.scheduling.base import TrialFactory
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.study import OptunaStudy


class FifoScheduler:
    """Trains each trial on all of its seeds, unless a pruner stops it between two of them.

    Args:
        create_trial: Creates the next trial.
        budget: The sweep's budget.
        study: The study that receives each trial's scores, and has the pruner.
        store: The store that records which trials are pruned.
        seed_count: The number of seeds of a trial.
        on_trial_end: Called with each trial that has no more runs to train.
    """

    def __init__(
        self,
        create_trial: TrialFactory,
        budget: Budget,
        study: OptunaStudy,
        store: TrialStore,
        seed_count: int,
        on_trial_end: Callable[[Trial], None],
    ) -> None:
        self._create_trial = create_trial
        self._budget = budget
        self._study = study
        self._store = store
        self._seed_count = seed_count
        self._on_trial_end = on_trial_end
        self._queue: deque[RunRequest] = deque()
        self._queued_requests: set[RunRequest] = set()

    def on_trial_result(self, trial: Trial) -> None:
        """Prune or end the trial, or queue its pending runs: one at a time with a pruner."""
        pending_seeds = trial.get_pending_seeds()
        if not trial.in_flight:
            leading_trial = _select_leading_seeds(trial)
            feasibilities = list(leading_trial.feasibility_by_seed.values())
            self._study.report_scores(trial.number, leading_trial.scores, feasibilities)
            if pending_seeds and self._is_pruning_point(trial, pending_seeds[0]):
                trial.is_pruned = self._apply_pruner(trial.number)
        if not trial.in_flight and (trial.is_pruned or not pending_seeds):
            self._study.finish_trial(
                trial.number,
                trial.state,
                trial.mean_score,
                trial.mean_secondary_score,
                trial.feasibility,
            )
            self._on_trial_end(trial)
            return
        if self._study.has_pruner:
            pending_seeds = pending_seeds[:1]
        for seed in pending_seeds:
            request = RunRequest(trial, seed)
            if request not in self._queued_requests:
                self._queued_requests.add(request)
                self._queue.append(request)

    def fill_queue(self) -> None:
        """Create the next trial before a job is free, unless that would change what is pruned."""
        if not self._study.has_pruner:
            self._create_trials()

    def get_next_request(self) -> RunRequest | None:
        """Return the oldest queued request, if the budget allows it."""
        self._create_trials()
        if not (self._queue and self._budget.is_within_budget(self._queue[0])):
            return None
        request = self._queue.popleft()
        self._queued_requests.remove(request)
        return request

    def _create_trials(self) -> None:
        """Create trials until a request is queued, while all seeds of a trial fit the budget."""
        while not self._queue and self._are_all_seeds_within_budget():
            trial = self._create_trial()
            if trial is None:
                return
            self.on_trial_result(trial)

    def _are_all_seeds_within_budget(self) -> bool:
        return (
            self._budget.is_new_trial_within_budget()
            and self._budget.estimate_remaining_runs() >= self._seed_count
        )

    def _is_pruning_point(self, trial: Trial, next_seed: int) -> bool:
        """Return whether the pruner has yet to decide on training `next_seed`."""
        # If that run or a later one has started or is queued, the pruner has already allowed it.
        return (
            trial.is_healthy
            and bool(trial.scores)
            and next_seed > max(trial.runs)
            and RunRequest(trial, next_seed) not in self._queued_requests
        )

    def _apply_pruner(self, number: int) -> bool:
        """Return whether the trial is pruned. A decision to prune is stored and never revised."""
        if not self._store.is_pruned(number) and self._study.should_prune(number):
            self._store.mark_pruned(number)
        return self._store.is_pruned(number)


def _select_leading_seeds(trial: Trial) -> Trial:
    """Return the trial with only the seeds before the first that has failed or is unfinished."""
    scores = trial.scores_by_seed
    return trial.select_seeds(set(itertools.takewhile(scores.__contains__, trial.seeds)))
