"""The scheduler that reruns the best trials on holdout seeds."""

from collections.abc import Sequence

from hybrid_search.sweep.results.trial import RunRequest, Trial
from hybrid_search.sweep.scheduling.budget import Budget


class HoldoutScheduler:
    """Trains the holdout candidates seed by seed.

    If the budget runs out, the candidates have then finished the same seeds, as the paired test
    requires.

    Args:
        candidates: The trials to rerun. For each seed, they start in this order.
        budget: The sweep's budget.
    """

    def __init__(self, candidates: Sequence[Trial], budget: Budget) -> None:
        self._candidates = candidates
        self._budget = budget

    def on_trial_result(self, trial: Trial) -> None:
        """Ignore the result, since the order of holdout runs does not depend on it."""

    def get_next_request(self) -> RunRequest | None:
        """Return the pending run with the lowest seed, if the budget allows it."""
        requests = [
            RunRequest(trial, seed)
            for trial in self._candidates
            for seed in trial.get_pending_seeds()
        ]
        if not requests:
            return None
        request = min(requests, key=lambda request: request.seed)
        return request if self._budget.is_within_budget(request) else None
