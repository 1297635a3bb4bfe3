"""Ranks the trials of a sweep and selects the winner.

A sweep's `results.csv` and the report both call `rank_trials`. Higher is better for every score in
this module: callers convert with `Objective.to_maximized`.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from hybrid_search.analysis.matched_seeds import find_shared_seeds, rank_on_matched_seeds
from hybrid_search.analysis.objectives import get_tie_break_key
from hybrid_search.analysis.pareto import count_dominators
from hybrid_search.analysis.score_model import predict_scores
from hybrid_search.analysis.step_counts import describe_unequal_steps, has_more_steps
from hybrid_search.analysis.tables import Estimate, format_cell
from hybrid_search.analysis.trial_record import TrialRecord

UNEQUAL_SEEDS_NOTICE = (
    "Unequal seeds: each mean covers all seeds of its trial, but trials are ranked on the seeds "
    "that they share."
)
PREDICTED_RANKING_NOTICE = (
    "Trials are ranked by their predicted score on new seeds, which also draws on similar trials, "
    "so the observed means need not fall with the rank."
)

_ONE_SIDED_CONFIDENCE = 0.95
_MIN_PAIRED_SEEDS = 2
_STATE_PRIORITY = {
    "complete": 0,
    "pruned": 1,
    "running": 2,
    "paused": 2,
    "interrupted": 3,
    "failed": 4,
    "excluded": 5,
}


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The result of `rank_trials`. Trials are identified by their numbers.

    Attributes:
        order: All trials, best first.
        unranked: The trials that cannot win, because they exceeded their step budget and others
            did not. They follow the other trials of their state.
        winner: The best trial, or None if no trial can win yet.
        holdout_candidates: The trials to rerun on holdout seeds: the best trial other than the
            defaults, followed by the defaults. Either is omitted if it does not exist.
        verdict: The outcome of the holdout comparison with the defaults, if there was one.
        notices: A sentence for each way in which the trials' steps or seeds are unequal.
        warning: How the winner violates the constraints, on its tuning or holdout seeds. It is
            None if the winner is feasible on both.
        pareto_front: With two objectives, the complete, feasible trials that no other such trial
            dominates, best first.
    """

    order: list[int]
    unranked: set[int]
    winner: int | None
    holdout_candidates: list[int]
    verdict: str | None
    notices: list[str]
    warning: str | None
    pareto_front: list[int]


class HoldoutDecision(NamedTuple):
    """Whether the challenger beats the defaults, and a sentence that gives the reason."""

    challenger_wins: bool
    verdict: str


def rank_trials(
    trials: Iterable[TrialRecord],
    *,
    use_smoothed_scores: bool,
    holdouts: Iterable[TrialRecord] = (),
) -> Ranking:
    """Rank trials by state, then by constraint violation, then by score, and select the winner.

    Scores are compared on the seeds that the trials share, or by `predict_scores` if the trials
    have `offsets`. Within one state, trials without a finished run come last, ordered by the number
    of rungs that they have reached and then by their latest intermediate value. Ties are broken by
    the secondary objective, then by the parameters, and finally by the trial number.

    Args:
        trials: The trials that have started.
        use_smoothed_scores: Rank by `smoothed_scores` instead of `scores`, as halving does.
        holdouts: The results of the `holdout_candidates` on holdout seeds. If they include both a
            challenger and the defaults, their comparison determines the first two ranks.

    Returns:
        The order of the trials, the winner and the holdout candidates.
    """
    trials = list(trials)
    unranked = _find_trials_with_excess_steps(trials)
    ranked_trials = _sort_trials(trials, unranked, use_smoothed_scores=use_smoothed_scores)
    order = [trial.number for trial in ranked_trials]
    eligible_trials = [trial for trial in ranked_trials if trial.number not in unranked]
    winner = next((trial.number for trial in eligible_trials if trial.can_win), None)
    verdict = None

    holdouts = list(holdouts)
    trials_by_number = {trial.number: trial for trial in trials}
    challenger = next((trial for trial in holdouts if not trial.is_default), None)
    defaults = next((trial for trial in holdouts if trial.is_default), None)
    if challenger and defaults:
        decision = _decide_holdout(challenger, defaults, trials_by_number)
        finalists = [challenger.number, defaults.number]
        if not decision.challenger_wins:
            finalists.reverse()
        order = finalists + [number for number in order if number not in finalists]
        winner = order[0]
        verdict = decision.verdict

    warning = None
    if winner is not None:
        holdout = next((trial for trial in holdouts if trial.number == winner), None)
        warning = _create_warning(trials_by_number[winner], holdout, eligible_trials)

    return Ranking(
        order=order,
        unranked=unranked,
        winner=winner,
        holdout_candidates=_select_holdout_candidates(eligible_trials),
        verdict=verdict,
        notices=_create_notices(ranked_trials, unranked),
        warning=warning,
        pareto_front=_find_pareto_front(eligible_trials),
    )


def find_paired_seeds(holdouts: Iterable[TrialRecord]) -> set[int]:
    """Return the seeds on which the holdout results of the candidates are shown and compared."""
    return find_shared_seeds(trial.scores for trial in holdouts)


def _find_trials_with_excess_steps(trials: Sequence[TrialRecord]) -> set[int]:
    """Return the trials with more steps than both their budget and that budget's reference trial.

    The reference is the default trial, or else the complete trial with the fewest steps.
    """
    complete_trials = [trial for trial in trials if trial.state == "complete" and trial.steps]
    complete_trials.sort(key=lambda trial: (not trial.is_default, trial.steps))
    reference_steps = {trial.step_budget: trial.steps for trial in reversed(complete_trials)}
    return {
        trial.number
        for trial in trials
        if has_more_steps(trial.steps, trial.step_budget)
        and has_more_steps(trial.steps, reference_steps.get(trial.step_budget))
    }


def _sort_trials(
    trials: Sequence[TrialRecord], unranked: set[int], *, use_smoothed_scores: bool
) -> list[TrialRecord]:
    """Return the trials, best first."""

    def get_category(trial: TrialRecord) -> tuple[int, bool, bool, float]:
        priority = _STATE_PRIORITY[trial.state]
        violation = trial.feasibility.total_violation
        return priority, trial.number in unranked, not trial.scores, violation

    def get_sort_key(trial: TrialRecord) -> tuple:
        secondary_score = fmean(trial.secondary_scores.values() or [0])
        return get_category(trial), -secondary_score, get_tie_break_key(trial.params), trial.number

    def get_ranked_scores(trial: TrialRecord) -> Mapping[int, float]:
        if use_smoothed_scores:
            return dict(zip(trial.scores, trial.smoothed_scores, strict=True))
        return trial.scores

    trials = sorted(trials, key=get_sort_key)
    predicted_scores = predict_scores([trial for trial in trials if _is_predictable(trial)])
    ranked_trials = []
    for _, category_trials in itertools.groupby(trials, get_category):
        group = list(category_trials)
        if _is_predictable(group[0]):
            group.sort(key=lambda trial: -fmean(trial.scores.values()))
            ranked_trials += sorted(
                group, key=lambda trial: -predicted_scores.get(trial.number, -math.inf)
            )
        elif group[0].scores:
            indices = rank_on_matched_seeds(dict(enumerate(map(get_ranked_scores, group))))
            ranked_trials += [group[index] for index in indices]
        else:
            ranked_trials += sorted(group, key=_get_rung_key, reverse=True)
    return ranked_trials


def _is_predictable(trial: TrialRecord) -> bool:
    return trial.offsets is not None and bool(trial.scores)


def _get_rung_key(trial: TrialRecord) -> tuple[float, ...]:
    """Return the number of rungs that a trial has reached, and its value at the last one."""
    return len(trial.intermediate_values), *trial.intermediate_values[-1:]


def _create_notices(ranked_trials: Sequence[TrialRecord], unranked: set[int]) -> list[str]:
    notices = []
    if unranked:
        example = next(trial for trial in ranked_trials if trial.number in unranked)
        others = f", and {len(unranked) - 1} more trials exceeded it" if len(unranked) > 1 else ""
        notices.append(
            f"Not ranked: trial {example.number} had {example.steps:,.0f} training steps per run "
            f"under stop.max_env_steps={example.step_budget}{others}. Such a trial cannot win. "
            "A new sweep with stop.allow_overshoot=false gives every trial equal steps."
        )
    compared_trials = [
        trial for trial in ranked_trials if trial.scores and trial.number not in unranked
    ]
    steps_by_name = {f"trial {trial.number}": trial.steps for trial in compared_trials}
    if steps_notice := describe_unequal_steps(steps_by_name):
        notices.append(steps_notice)
    if sum(map(_is_predictable, compared_trials)) > 1:
        notices.append(PREDICTED_RANKING_NOTICE)
    elif len({frozenset(trial.scores) for trial in compared_trials}) > 1:
        notices.append(UNEQUAL_SEEDS_NOTICE)
    return notices


def _find_pareto_front(ranked_trials: Sequence[TrialRecord]) -> list[int]:
    points = {
        trial.number: (fmean(trial.scores.values()), fmean(trial.secondary_scores.values()))
        for trial in ranked_trials
        if trial.secondary_scores and trial.state == "complete" and trial.feasibility.is_feasible
    }
    return [number for number, count in count_dominators(points).items() if count == 0]


class _Violation(NamedTuple):
    """A trial's total violation on the seeds where it is larger, and a phrase that describes it."""

    total: float
    description: str


def _find_violation(trial: TrialRecord, holdout: TrialRecord | None) -> _Violation:
    """Measure a holdout candidate, which must be feasible on its tuning and its holdout seeds."""
    feasibility = trial.feasibility
    seed_kind = "the seeds of the search"
    if holdout and holdout.feasibility.total_violation >= feasibility.total_violation:
        feasibility = holdout.feasibility
        seed_kind = "unseen seeds"
    description = f"{feasibility.format_violations()} on {seed_kind}"
    return _Violation(feasibility.total_violation, description)


def _create_warning(
    winner: TrialRecord, holdout: TrialRecord | None, trials: Sequence[TrialRecord]
) -> str | None:
    violation = _find_violation(winner, holdout)
    if not violation.total:
        return None
    warning = f"INFEASIBLE: the winner, trial {winner.number}, violates {violation.description}."
    if not any(trial.scores and trial.feasibility.is_feasible for trial in trials):
        warning += " No trial satisfies the constraints."
    return warning


def _select_holdout_candidates(ranked_trials: Sequence[TrialRecord]) -> list[int]:
    challengers = [trial for trial in ranked_trials if trial.can_win and not trial.is_default]
    defaults = [trial for trial in ranked_trials if trial.is_default and trial.is_healthy]
    return [trial.number for trial in challengers[:1] + defaults[:1]]


def _decide_holdout(
    challenger: TrialRecord, defaults: TrialRecord, trials_by_number: Mapping[int, TrialRecord]
) -> HoldoutDecision:
    """Compare two holdout records: by failures, steps, constraints, and only then by scores."""
    name = f"trial {challenger.number}"
    if challenger.state == "failed":
        verdict = f"The defaults win, because {name} failed on an unseen seed."
        return HoldoutDecision(challenger_wins=False, verdict=verdict)
    if defaults.state == "failed":
        verdict = f"The defaults failed on an unseen seed, and {name} did not."
        return HoldoutDecision(challenger_wins=True, verdict=verdict)
    if has_more_steps(challenger.steps, defaults.steps):
        verdict = (
            f"The defaults win without a test, because {name} had {challenger.steps:,.0f} training "
            f"steps per run and the defaults had {defaults.steps:,.0f}. A test needs equal steps: "
            "limit the runs by stop.max_env_steps alone, with stop.allow_overshoot=false."
        )
        return HoldoutDecision(challenger_wins=False, verdict=verdict)
    decision = _compare_violations(name, challenger, defaults, trials_by_number)
    if decision is None:
        decision = compare_with_defaults(name, challenger.scores, defaults.scores)
    steps_notice = describe_unequal_steps(
        {name: challenger.steps, "the default trial": defaults.steps}
    )
    if steps_notice:
        return decision._replace(verdict=f"{decision.verdict} {steps_notice}")
    return decision


def _compare_violations(
    name: str,
    challenger_holdout: TrialRecord,
    default_holdout: TrialRecord,
    trials_by_number: Mapping[int, TrialRecord],
) -> HoldoutDecision | None:
    """Prefer the candidate with the smaller violation. Return None if they are equal or unknown."""
    violations = []
    for holdout in (challenger_holdout, default_holdout):
        trial = trials_by_number[holdout.number]
        if not (trial.scores or holdout.scores):
            return None
        violations.append(_find_violation(trial, holdout))
    challenger, defaults = violations
    if challenger.total < defaults.total:
        remark = "violates the constraints less" if challenger.total else "is feasible"
        verdict = (
            f"The winner is {name}, because it {remark} and the defaults violate "
            f"{defaults.description}."
        )
        return HoldoutDecision(challenger_wins=True, verdict=verdict)
    if defaults.total < challenger.total:
        remark = "violate the constraints less" if defaults.total else "are feasible"
        verdict = (
            f"The defaults win, because they {remark} and {name} violates {challenger.description}."
        )
        return HoldoutDecision(challenger_wins=False, verdict=verdict)
    return None


def compare_with_defaults(
    name: str, challenger_scores: Mapping[int, float], default_scores: Mapping[int, float]
) -> HoldoutDecision:
    """Test whether a trial is significantly better than the defaults, by a paired t-test.

    Runs with the same seed are paired, because they are evaluated on the same episodes.

    Args:
        name: The challenger's name in the verdict.
        challenger_scores: The challenger's holdout scores, by seed.
        default_scores: The defaults' holdout scores, by seed.
    """
    differences = [
        score - default_scores[seed]
        for seed, score in challenger_scores.items()
        if seed in default_scores
    ]
    if len(differences) < _MIN_PAIRED_SEEDS:
        verdict = (
            f"Fewer than {_MIN_PAIRED_SEEDS} unseen seeds compare {name} with the defaults, "
            "so the defaults win."
        )
        return HoldoutDecision(challenger_wins=False, verdict=verdict)

    difference = compute_paired_interval(differences)
    difference_text = (
        f"{format_cell(difference.value)} "
        f"over {len(differences)} paired seeds (90% confidence interval "
        f"{format_cell(difference.low)} to {format_cell(difference.high)})"
    )
    if difference.low > 0:
        verdict = (
            f"On unseen seeds, {name} is significantly better than the defaults: "
            f"the mean difference is {difference_text}."
        )
        return HoldoutDecision(challenger_wins=True, verdict=verdict)
    verdict = (
        "No trial is significantly better than the defaults, so the defaults win: "
        f"the mean difference of {name} is {difference_text}."
    )
    return HoldoutDecision(challenger_wins=False, verdict=verdict)


def _sum_squared_deviations(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values)


def compute_pooled_std(trial_scores: Sequence[Sequence[float]]) -> float:
    """Estimate the standard deviation between seeds, pooled over trials.

    The variance between the trials' means enters as a prior with one degree of freedom, so that
    there is an estimate even if every trial has one seed.

    Args:
        trial_scores: For each trial, the scores of its seeds.
    """
    if not trial_scores:
        return 0.0
    trial_means = [fmean(scores) for scores in trial_scores]
    prior_variance = _sum_squared_deviations(trial_means) / max(1, len(trial_scores) - 1)
    within_trial_squares = sum(map(_sum_squared_deviations, trial_scores))
    degrees_of_freedom = 1 + sum(len(scores) - 1 for scores in trial_scores)
    return math.sqrt((prior_variance + within_trial_squares) / degrees_of_freedom)


def compute_lower_bounds(trial_scores: Sequence[Sequence[float]]) -> list[float]:
    """Return each trial's mean score minus its standard error.

    Args:
        trial_scores: For each trial, the scores of its seeds.
    """
    pooled_std = compute_pooled_std(trial_scores)
    return [fmean(scores) - pooled_std / math.sqrt(len(scores)) for scores in trial_scores]


def compute_paired_interval(differences: Sequence[float]) -> Estimate:
    """Return the mean of paired differences, with Student's one-sided 95% bound at each end.

    Args:
        differences: At least two paired differences.
    """
    from scipy.special import stdtrit

    mean = fmean(differences)
    count = len(differences)
    standard_error = math.sqrt(_sum_squared_deviations(differences) / (count - 1) / count)
    margin = float(stdtrit(count - 1, _ONE_SIDED_CONFIDENCE)) * standard_error
    return Estimate(mean, mean - margin, mean + margin)
