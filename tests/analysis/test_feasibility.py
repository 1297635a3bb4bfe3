"""The syntax of constraints, and how feasibility and a second objective affect a ranking."""

import pytest

from hybrid_search.analysis.constraints import Constraint, Feasibility, parse_constraints
from hybrid_search.analysis.ranking import TrialRecord, rank_trials
from hybrid_search.errors import ConfigError

(COST_LIMIT,) = parse_constraints("info.cost<=1")


@pytest.mark.parametrize(
    "value",
    [
        "info.a b<=1e-3,final_return>=-5",
        "[final_return >= -5, info.a b <= 0.001]",
        ["info.a b <= .001", "final_return>=-5.0", "final_return>=-5"],
    ],
)
def test_spellings_give_the_same_constraints(value):
    assert list(map(str, parse_constraints(value))) == ["final_return>=-5", "info.a b<=0.001"]


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("final_return", "quote it in a shell"),
        ("info.a<1", "METRIC<=NUMBER"),
        ("info.a<=nan", "is invalid"),
        ("info.a<=1,000", "'000' is invalid"),
        ("cost<=1", "as in info.cost"),
        ("info.a<=1,info.a>=2", "info.a>=2 contradicts info.a<=1"),
    ],
)
def test_invalid_constraint_is_rejected(value, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        parse_constraints(value)


def test_mean_that_equals_the_limit_up_to_rounding_is_feasible():
    constraint = Constraint("info.is_success", is_upper_bound=False, limit=0.9)
    runs = [Feasibility({constraint: 0.85}), Feasibility({constraint: 0.95})]
    assert not runs[0].is_feasible
    assert Feasibility.from_runs(runs).is_feasible


def create_record(number, score, cost, secondary_score=None):
    """Return a trial with three seeds. Trial 0 has the defaults."""
    seeds = range(3)
    return TrialRecord(
        number=number,
        state="complete",
        is_default=number == 0,
        scores=dict.fromkeys(seeds, score),
        secondary_scores={} if secondary_score is None else dict.fromkeys(seeds, secondary_score),
        feasibility_by_seed=dict.fromkeys(seeds, Feasibility({COST_LIMIT: cost})),
    )


def test_feasible_trials_rank_by_score_and_the_others_by_violation():
    results = [(9, 3), (8, 2), (1, 0), (2, 1)]
    trials = [create_record(number, *result) for number, result in enumerate(results)]
    ranking = rank_trials(trials, use_smoothed_scores=False)
    assert ranking.order == [3, 2, 1, 0]
    assert ranking.warning is None
    warning = rank_trials(trials[:2], use_smoothed_scores=False).warning
    assert "trial 1, violates info.cost<=1 (it has 2)" in warning
    assert "No trial satisfies" in warning


@pytest.mark.parametrize(
    ("default_costs", "challenger_costs", "challenger_score", "expected_winner", "seed_kind"),
    [
        ((0, 0), (0, 0), 9, 1, None),
        ((0, 0), (0, 2), 9, 0, None),
        ((0, 2), (0, 0), 1, 1, None),
        ((2, 0), (0, 0), 1, 1, None),
        ((5, 5), (0, 2), 1, 1, "unseen seeds"),
        ((5, 5), (2, 0), 1, 1, "the seeds of the search"),
    ],
)
def test_holdout_prefers_the_candidate_that_is_feasible_on_both_kinds_of_seeds(
    default_costs, challenger_costs, challenger_score, expected_winner, seed_kind
):
    trials, holdouts = (
        [create_record(0, 5, default_cost), create_record(1, challenger_score, challenger_cost)]
        for default_cost, challenger_cost in zip(default_costs, challenger_costs, strict=True)
    )
    ranking = rank_trials(trials, use_smoothed_scores=False, holdouts=holdouts)
    assert ranking.winner == expected_winner
    assert seed_kind in ranking.warning if seed_kind else ranking.warning is None


def test_only_holdout_candidate_is_reported_if_it_is_infeasible_on_unseen_seeds():
    holdouts = [create_record(1, 5, 2)]
    ranking = rank_trials([create_record(1, 5, 0)], use_smoothed_scores=False, holdouts=holdouts)
    assert ranking.warning.endswith("violates info.cost<=1 (it has 2) on unseen seeds.")


def test_pareto_front_has_the_feasible_trials_that_are_not_dominated():
    results = [(3, 0, 0), (3, 0, 1), (1, 0, 3), (1, 0, 3), (2, 0, 1), (9, 5, 9)]
    trials = [create_record(number, *result) for number, result in enumerate(results)]
    ranking = rank_trials(trials, use_smoothed_scores=False)
    assert ranking.pareto_front == [1, 2, 3]
    assert ranking.winner == 1
