"""Intervals and significance tests, against SciPy, rliable and simulated experiments."""

import numpy as np
import pytest
from scipy import stats

from hybrid_search.analysis.statistics import aggregates, intervals, significance


def sample_normal_scores(rng, shape):
    return rng.normal(size=shape)


def sample_bimodal_scores(rng, shape):
    return rng.integers(2, size=shape) + 0.01 * rng.normal(size=shape)


def sample_saturated_scores(rng, shape):
    is_failure = rng.random(shape) < 0.3
    return np.where(is_failure, -rng.random(shape), 0.0)


def sample_heteroscedastic_scores(rng, shape):
    configuration_count, _ = shape
    return rng.normal(size=shape) * np.geomspace(5, 1, configuration_count)[:, None]


SCORE_SAMPLERS = [
    sample_normal_scores,
    sample_bimodal_scores,
    sample_saturated_scores,
    sample_heteroscedastic_scores,
]


def simulate_rejection_rate(sample_scores, configuration_count, seed_count, report_count, effect=0):
    """Return the fraction of reports that claim a difference.

    All configurations have the same mean, except that `effect` is added to the last.
    """
    rng = np.random.default_rng([configuration_count, seed_count])
    rejection_count = 0
    for _ in range(report_count):
        scores = sample_scores(rng, (configuration_count, seed_count))
        scores[-1] += effect
        comparisons = significance.compare_to_baseline([(other, scores[0]) for other in scores[1:]])
        best, *others = sorted(scores, key=np.mean, reverse=True)
        if any(comparison.significance == "yes" for comparison in comparisons) or all(
            significance.compare_best_to_others([(best, other)]) == ["yes"] for other in others
        ):
            rejection_count += 1
    return rejection_count / report_count


def compute_absolute_mean_difference(first, second, axis):
    return np.abs(first.mean(axis) - second.mean(axis))


def test_statistics_match_values_worked_by_hand():
    assert intervals.compute_interquartile_mean(np.array([0, 1, 2, 3, 4, 5, 6, 1000])) == 3.5
    assert str(intervals.compute_mean_interval(np.array([0.0, 2.0]))) == "1 [-11.71, 13.71]"
    assert str(intervals.compute_mean_interval(np.array([7.0]))) == "7"
    probability = significance.compute_probability_of_improvement(
        np.array([1, 3]), np.array([1, 2])
    )
    assert probability == 2.5 / 4
    corrected_p_values = significance.apply_holm_correction([0.04, 0.01, 0.03])
    assert corrected_p_values.tolist() == pytest.approx([0.06, 0.03, 0.06])


@pytest.mark.parametrize(
    ("first_count", "second_count"), [(2, 2), (3, 6), (5, 5), (12, 9), (70, 40)]
)
def test_welch_interval_and_permutation_test_match_scipy(first_count, second_count):
    rng = np.random.default_rng([first_count, second_count])
    first = rng.normal(0.4, 1, first_count)
    second = rng.normal(0, 2, second_count)
    expected_interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    difference = intervals.compute_difference_interval(first, second)
    assert (difference.low, difference.high) == pytest.approx(tuple(expected_interval))

    expected_test = stats.permutation_test(
        (first, second), compute_absolute_mean_difference, alternative="greater", rng=0
    )
    test = significance.run_permutation_test([(first, second)])
    assert test.p_value == pytest.approx(expected_test.pvalue, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("seed_count", [2, 3, 5, 10])
@pytest.mark.parametrize("configuration_count", [2, 6])
def test_false_positive_rate_is_near_significance_level(configuration_count, seed_count):
    rates = [
        simulate_rejection_rate(sampler, configuration_count, seed_count, report_count=150)
        for sampler in SCORE_SAMPLERS
    ]
    assert np.mean(rates) <= 0.06
    assert max(rates) <= 0.09


def test_effect_of_three_standard_deviations_is_detected():
    assert simulate_rejection_rate(sample_normal_scores, 2, 5, report_count=100, effect=3) > 0.9
    assert simulate_rejection_rate(sample_normal_scores, 15, 10, report_count=20, effect=3) > 0.9


def test_rank_test_across_tasks_has_few_false_positives_and_detects_effects():
    rng = np.random.default_rng(0)
    task_offsets = 10 * np.arange(4)[:, None]
    score_pairs = rng.normal(size=(200, 2, 4, 3)) + task_offsets
    p_values = np.array(
        [
            aggregates.run_rank_permutation_test(first, second).p_value
            for first, second in score_pairs
        ]
    )
    assert np.mean(p_values <= 0.05) <= 0.07
    first, second = score_pairs[0]
    assert aggregates.run_rank_permutation_test(first + 9, second).p_value < 0.001


def assert_estimate_matches(estimate, value, low, high):
    np.testing.assert_allclose(estimate.value, value)
    np.testing.assert_allclose([estimate.low, estimate.high], [low, high], atol=0.026)


def test_aggregates_match_rliable():
    """The expected values are those of rliable 1.2.0 on these arrays, transposed."""
    rng = np.random.default_rng(7)
    first = rng.gamma(2, 0.4, (4, 10)).round(1)
    second = rng.gamma(2, 0.3, (4, 10)).round(1)
    assert_estimate_matches(aggregates.estimate_iqm(first), 0.58, low=0.46, high=0.71)
    assert_estimate_matches(
        aggregates.estimate_probability_of_improvement(first, second),
        0.5825,
        low=0.4525,
        high=0.7075,
    )
    assert_estimate_matches(
        aggregates.estimate_performance_profile(first, [0.25, 0.5, 1.0]),
        [0.8, 0.55, 0.175],
        low=[0.675, 0.4, 0.075],
        high=[0.925, 0.7, 0.3],
    )
