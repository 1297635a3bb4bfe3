"""Successive halving within runs (Karnin et al., 2013): trial promotion and seed allocation.

Every trial starts on one seed and pauses at the first rung. Each later rung has a smaller quota of
trials, inversely proportional to its progress and scaled by the budget. A trial is promoted to the
next rung as soon as the outstanding results cannot push it out of that quota, so the number of
jobs does not change which trials are promoted. The trials that finish are the finalists, and get
further seeds until the best of them is clear.

The default trial never pauses. It is usually among the best, which one noisy intermediate value
does not outweigh, and its run shows early what a finished run costs.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from hybrid_search.analysis.objectives import Objective
from hybrid_search.analysis.pareto import count_dominators
from hybrid_search.analysis.ranking import compute_pooled_std
from hybrid_search.sweep.results.trial import RunRequest, Trial, TrialState
from hybrid_search.sweep.scheduling.base import TrialFactory
from hybrid_search.sweep.scheduling.budget import Budget
from hybrid_search.sweep.scheduling.study import OptunaStudy

_SEED_ALLOCATION_FRACTION = 0.3
"""The fraction of a budget that is reserved for the finalists' further seeds."""
_MIN_RUNG_QUOTA = 2


def compute_rung_quotas(
    rungs: Sequence[float], run_budget: float, trial_count: float
) -> list[float]:
    """Compute how many trials are trained as far as each rung, and how many to the end.

    Args:
        rungs: The rungs, as ascending fractions of a run's budget.
        run_budget: The sweep's budget in whole runs, or infinity.
        trial_count: The number of trials, or infinity to derive it from `run_budget`.

    Returns:
        `len(rungs) + 1` quotas. Each is at most half of the one before, rounded up, but not below
        `_MIN_RUNG_QUOTA`. All are infinite if both limits are.
    """
    milestones = [*rungs, 1.0]
    first_rung = rungs[0]
    # The expected cost in runs of one trial's promotions, if a fraction `first_rung / end` of the
    # trials is trained up to each `end`.
    promotion_cost = sum((end - start) * first_rung / end for start, end in pairwise(milestones))
    halving_budget = (1 - _SEED_ALLOCATION_FRACTION) * run_budget
    if trial_count == math.inf:
        if run_budget == math.inf:
            return [math.inf] * len(milestones)
        trial_count = max(_MIN_RUNG_QUOTA, round(halving_budget / (first_rung + promotion_cost)))
    # The number of trials whose promotions the budget can pay for, after the first rung.
    funded_trial_count = trial_count
    if run_budget < math.inf:
        funded_trial_count = (halving_budget - trial_count * first_rung) / promotion_cost
    quotas = [trial_count]
    for milestone in milestones[1:]:
        quota = min(round(funded_trial_count * first_rung / milestone), math.ceil(quotas[-1] / 2))
        quotas.append(min(quotas[-1], max(_MIN_RUNG_QUOTA, quota)))
    return quotas


def estimate_max_runs(rungs: Sequence[float], trial_count: float, seed_count: int) -> float:
    """Return the cost in runs of halving without a budget, if every finalist gets every seed."""
    quotas = compute_rung_quotas(rungs, math.inf, trial_count)
    segments = pairwise([0, *rungs, 1])
    first_seed_cost = sum(
        quota * (end - start) for quota, (start, end) in zip(quotas, segments, strict=True)
    )
    return first_seed_cost + quotas[-1] * (seed_count - 1)


def allocate_seeds_lucb(finalists: Sequence[Trial]) -> Iterator[RunRequest]:
    """Yield further runs for the finalists whose confidence intervals overlap the best one's.

    This is LUCB (Kalyanakrishnan et al., 2012) with bounds of one standard error: the trial with
    the highest lower bound and the other trial with the highest upper bound come first. Runs in
    flight count as seeds. Nothing is yielded once no interval overlaps the best trial's.
    """
    if not finalists:
        return
    scores = {trial: trial.smoothed_scores for trial in finalists}
    pooled_std = compute_pooled_std(list(scores.values()))
    seed_counts = {trial: len(scores[trial]) + len(trial.in_flight) for trial in finalists}
    lower_bounds = {}
    upper_bounds = {}
    for trial in finalists:
        standard_error = pooled_std / math.sqrt(seed_counts[trial])
        lower_bounds[trial] = fmean(scores[trial]) - standard_error
        upper_bounds[trial] = fmean(scores[trial]) + standard_error

    best_trial = max(finalists, key=lower_bounds.__getitem__)
    challengers = [
        trial
        for trial in finalists
        if trial is not best_trial and upper_bounds[trial] > lower_bounds[best_trial]
    ]
    if not challengers:
        return
    challengers.sort(key=lambda trial: -upper_bounds[trial])
    candidates = [trial for trial in (best_trial, *challengers) if trial.get_pending_seeds()]
    top_pair = sorted(candidates[:2], key=seed_counts.__getitem__)
    for trial in (*top_pair, *candidates[2:]):
        yield RunRequest(trial, trial.get_pending_seeds()[0])


class SuccessiveHalvingScheduler:
    """Pauses trials at rungs, promotes the best, and allocates further seeds to the finalists.

    A trial's level is the number of milestones that its first run has passed. The milestones are
    the rungs, followed by the end of the run.

    Args:
        create_trial: Creates the next trial.
        budget: The sweep's budget.
        study: The study whose sampler learns from each trial's value at the first rung.
        objective: The sweep's objective.
        rungs: The rungs, as ascending fractions of a run's budget.
        trial_count: The number of trials, or infinity to let the budget decide.
    """

    def __init__(
        self,
        create_trial: TrialFactory,
        budget: Budget,
        study: OptunaStudy,
        objective: Objective,
        rungs: Sequence[float],
        trial_count: float,
    ) -> None:
        self._create_trial = create_trial
        self._budget = budget
        self._study = study
        self._objective = objective
        self._rungs = rungs
        self._milestones = [*rungs, 1.0]
        self._trial_count = trial_count
        self._trials: dict[int, Trial] = {}

    def on_trial_result(self, trial: Trial) -> None:
        """Record the trial, and tell the sampler its first intermediate value or its failure."""
        self._trials[trial.number] = trial
        if trial.intermediate_values:  # The first rung is the only one that all trials reach.
            value = self._objective.to_maximized(trial.intermediate_values[0])
            run = trial.runs[trial.seeds[0]]
            secondary_value = None
            if secondary := self._objective.secondary:
                secondary_value = secondary.to_maximized(run.intermediate_secondary_values[0])
            feasibility = next(iter(run.intermediate_feasibilities), None)
            self._study.finish_trial(
                trial.number, TrialState.COMPLETE, value, secondary_value, feasibility
            )
        elif not trial.is_healthy:
            self._study.finish_trial(trial.number, TrialState.FAILED, None)

    def get_next_request(self) -> RunRequest | None:
        """Return the request with the highest priority that the budget allows."""
        return next(filter(self._budget.is_within_budget, self._generate_requests()), None)

    def _generate_requests(self) -> Iterator[RunRequest]:
        """Yield first runs, then promotions, and further seeds once all promotions have ended."""
        remaining_runs = self._budget.estimate_remaining_runs()
        run_budget = self._count_used_runs() + remaining_runs
        quotas = compute_rung_quotas(self._rungs, run_budget, self._trial_count)
        healthy_trials = [trial for trial in self._trials.values() if trial.is_healthy]

        for trial in healthy_trials:
            is_unfinished_default = trial.is_default and not trial.is_run_finished(trial.seeds[0])
            if not trial.in_flight and (self._get_level(trial) == 0 or is_unfinished_default):
                yield self._create_next_rung_request(trial)
        while self._can_create_trial(quotas[0], remaining_runs):
            new_trial = self._create_trial()
            if new_trial is None:
                break
            self.on_trial_result(new_trial)
            if new_trial.is_healthy:
                yield self._create_next_rung_request(new_trial)

        running_levels = [
            self._get_level(trial) for trial in healthy_trials if trial.seeds[0] in trial.in_flight
        ]
        # If nothing is running, the sampler is not waiting for results: it has no more trials.
        uncreated_count = 0.0
        if running_levels and self._can_create_trial(quotas[0], remaining_runs):
            uncreated_count = quotas[0] - len(self._trials)
        outstanding_count = yield from self._generate_promotions(
            healthy_trials, quotas, running_levels, uncreated_count
        )
        if not (outstanding_count or running_levels):
            yield from self._allocate_seeds([trial for trial in healthy_trials if trial.scores])

    def _allocate_seeds(self, finalists: Sequence[Trial]) -> Iterator[RunRequest]:
        """Yield further runs for the feasible finalists, or else for the least infeasible."""
        violations = {trial: trial.feasibility.total_violation for trial in finalists}
        min_violation = min(violations.values(), default=0)
        contenders = [trial for trial in finalists if violations[trial] == min_violation]
        yield from allocate_seeds_lucb(contenders)
        if contenders and self._objective.constraints:  # The leader may be feasible by chance.
            leader = max(contenders, key=lambda trial: fmean(trial.smoothed_scores))
            for seed in leader.get_pending_seeds():
                yield RunRequest(leader, seed)

    def _generate_promotions(
        self,
        trials: Sequence[Trial],
        quotas: Sequence[float],
        running_levels: list[int],
        uncreated_count: float,
    ) -> Generator[RunRequest, None, float]:
        """Yield the promotions that no outstanding result can change, the lowest rung first.

        Args:
            trials: The healthy trials.
            quotas: The result of `compute_rung_quotas`.
            running_levels: The level of each trial whose first run is training.
            uncreated_count: The number of trials that may still be created.

        Returns:
            The number of trials that may yet be promoted from the last rung, or 0 if all results
            at the rungs are known.
        """
        outstanding_count = uncreated_count  # The results that may still arrive at the rung.
        for rung_index, quota in enumerate(quotas[1:]):
            outstanding_count += running_levels.count(rung_index)
            # One further result can change the dominance ranks of any number of trials.
            is_order_open = bool(outstanding_count and self._objective.secondary)
            promoted_count = 0
            for rank, trial in enumerate(self._rank_trials_at_rung(trials, rung_index)):
                is_paused = self._get_level(trial) == rung_index + 1 and not trial.in_flight
                if not is_paused:
                    promoted_count += 1
                elif rank + outstanding_count < quota and not is_order_open:
                    yield self._create_next_rung_request(trial)
            if outstanding_count:
                # At most the unused quota can still reach the next rung. The count stays at least
                # 1, so that seed allocation waits for the outstanding results.
                outstanding_count = max(1, quota - promoted_count)
        return outstanding_count

    def _create_next_rung_request(self, trial: Trial) -> RunRequest:
        """Return the request that trains the trial's first run to its next milestone."""
        target_progress = 1.0 if trial.is_default else self._milestones[self._get_level(trial)]
        return RunRequest(trial, trial.seeds[0], target_progress)

    def _rank_trials_at_rung(self, trials: Sequence[Trial], rung_index: int) -> list[Trial]:
        """Return the trials that have passed the rung: the default trial, then the best first.

        The order is by constraint violation, then by Pareto dominance, then by value.
        """
        runs = {
            trial: trial.runs[trial.seeds[0]]
            for trial in trials
            if self._get_level(trial) > rung_index
        }
        violations = {
            trial: run.intermediate_feasibilities[rung_index].total_violation
            for trial, run in runs.items()
            if self._objective.constraints
        }
        points = {
            trial: (
                run.intermediate_values[rung_index],
                run.intermediate_secondary_values[rung_index],
            )
            for trial, run in runs.items()
            if self._objective.secondary and not violations.get(trial)
        }
        dominator_counts = count_dominators(points)
        return sorted(
            runs,
            key=lambda trial: (
                not trial.is_default,
                violations.get(trial, 0),
                dominator_counts.get(trial, 0),
                -trial.intermediate_values[rung_index],
                trial.number,
            ),
        )

    def _get_level(self, trial: Trial) -> int:
        passed_rung_count = len(trial.intermediate_values)
        if trial.is_run_finished(trial.seeds[0]):
            return passed_rung_count + 1
        return passed_rung_count

    def _count_used_runs(self) -> float:
        """Sum the progress of all runs, counting a run in flight as having reached its target."""
        return sum(
            max(trial.get_progress(seed), trial.in_flight.get(seed, 0))
            for trial in self._trials.values()
            for seed in trial.seeds
        )

    def _can_create_trial(self, first_quota: float, remaining_runs: float) -> bool:
        return (
            len(self._trials) < first_quota
            and remaining_runs >= 1
            and self._budget.is_new_trial_within_budget(self._milestones[0])
        )
