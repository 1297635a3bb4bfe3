"""Permutation tests between configurations, with Holm's correction for multiple comparisons."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from hybrid_search.analysis.statistics.intervals import (
    SIGNIFICANCE_LEVEL,
    compute_difference_interval,
)
from hybrid_search.analysis.tables import Estimate

type Significance = Literal["yes", "no", "too few seeds"]
type SamplePair = tuple[np.ndarray, np.ndarray]
"""The scores of two configurations, each of shape `[seeds]`."""

_MAX_PERMUTATIONS = 20_000
_MAX_SEEDS_TO_PERMUTE = 60
"""For both samples together. Above it, the null distribution is approximated as normal."""
_TIE_TOLERANCE = 1e-9


class PermutationResult(NamedTuple):
    """The result of a two-sided permutation test.

    Attributes:
        p_value: The probability of an absolute mean difference at least as large as the observed
            one, if both samples come from one distribution.
        min_p_value: The smallest p-value that these sample sizes allow.
    """

    p_value: float
    min_p_value: float


class BaselineComparison(NamedTuple):
    """One comparison out of a family.

    Attributes:
        estimate: The effect size, with its interval.
        p_value: The p-value after Holm's correction over the family.
        significance: Whether the effect is statistically significant.
    """

    estimate: Estimate
    p_value: float
    significance: Significance


def compute_probability_of_improvement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the probability that a random seed of `first` scores above one of `second`.

    This is the Mann–Whitney U statistic divided by the number of pairs. A tie counts half.

    Args:
        first: Scores of shape `[..., first_seeds]`.
        second: Scores of shape `[..., second_seeds]`.

    Returns:
        Probabilities of shape `[...]`.
    """
    ranks = stats.rankdata(np.concatenate([first, second], -1), axis=-1)
    first_count = first.shape[-1]
    return (ranks[..., :first_count].mean(-1) - (first_count + 1) / 2) / second.shape[-1]


@functools.lru_cache(maxsize=16)
def _get_assignment_masks(first_count: int, total_count: int) -> np.ndarray:
    """Return `[permutations, total_count]` masks that are 1 for the seeds of the first sample.

    All assignments are enumerated if there are at most `_MAX_PERMUTATIONS`; otherwise that many
    are sampled. Row 0 is the observed assignment.
    """
    if math.comb(total_count, first_count) <= _MAX_PERMUTATIONS:
        first_indices = np.array(list(itertools.combinations(range(total_count), first_count)))
        return np.eye(total_count)[first_indices].sum(1)
    masks = np.tile(np.arange(total_count) < first_count, (_MAX_PERMUTATIONS, 1)).astype(float)
    masks[1:] = np.random.default_rng(0).permuted(masks[1:], axis=1)
    return masks


def _compute_null_distribution(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean difference under each permutation. Entry 0 is the observed difference."""
    pooled = np.concatenate([first, second])
    first_count = len(first)
    # After this scaling, the sum over the first sample equals the difference of the two means.
    contributions = (pooled - pooled.mean()) * (1 / first_count + 1 / len(second))
    if len(pooled) <= _MAX_SEEDS_TO_PERMUTE:
        return _get_assignment_masks(first_count, len(pooled)) @ contributions
    null_std = contributions.std(ddof=1) * math.sqrt(first_count * len(second) / len(pooled))
    differences = np.random.default_rng(0).normal(0, null_std, _MAX_PERMUTATIONS)
    differences[0] = contributions[:first_count].sum()
    return differences


def run_permutation_test(strata: Sequence[SamplePair]) -> PermutationResult:
    """Run a two-sided, stratified permutation test of the difference between two means.

    Returns often concentrate at a ceiling or at a failure value, where a t-test on few seeds is
    invalid.

    Args:
        strata: For each task, the two samples of shape `[seeds]`. Seeds are exchanged only within
            their task, and the test statistic is the sum of the tasks' mean differences.
    """
    distributions = [_compute_null_distribution(first, second) for first, second in strata]
    if len(distributions) > 1:
        rng = np.random.default_rng(1)
        distributions = [
            np.append(differences[0], rng.choice(differences, _MAX_PERMUTATIONS - 1))
            for differences in distributions
        ]
    magnitudes = np.abs(np.sum(distributions, axis=0))
    observed_magnitude = magnitudes[0]
    p_value = float(np.mean(magnitudes >= observed_magnitude * (1 - _TIE_TOLERANCE)))

    assignment_count = math.prod(
        math.comb(len(first) + len(second), len(first)) for first, second in strata
    )
    # With equal sample sizes, swapping the samples gives a second, equally extreme assignment.
    is_balanced = all(len(first) == len(second) for first, second in strata)
    extreme_count = 2 if is_balanced else 1
    min_p_value = max(extreme_count / assignment_count, 1 / _MAX_PERMUTATIONS)
    return PermutationResult(max(p_value, min_p_value), min_p_value)


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Adjust p-values to control the family-wise error rate (Holm, 1979)."""
    order = np.argsort(p_values)
    multipliers = np.arange(len(p_values), 0, -1)
    corrected = np.zeros(len(p_values))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * multipliers)
    return np.minimum(corrected, 1)


def assess_significance(
    tests: Sequence[PermutationResult], effects: Sequence[Estimate], null_value: float = 0.0
) -> list[BaselineComparison]:
    """Decide which comparisons of one family are statistically significant.

    The permutation test is anti-conservative when a few high-variance seeds are compared with many
    low-variance ones, so the effect's interval must also exclude `null_value`.

    Args:
        tests: The permutation test of each comparison.
        effects: The effect size of each comparison.
        null_value: The effect size that means no difference.
    """
    p_values = apply_holm_correction([test.p_value for test in tests]).tolist()
    min_p_values = apply_holm_correction([test.min_p_value for test in tests])
    comparisons = []
    for effect, p_value, min_p_value in zip(effects, p_values, min_p_values, strict=True):
        excludes_null = effect.low > null_value or effect.high < null_value
        significance: Significance
        if min_p_value > SIGNIFICANCE_LEVEL or np.isnan(effect.low):
            significance = "too few seeds"
        elif p_value <= SIGNIFICANCE_LEVEL and excludes_null:
            significance = "yes"
        else:
            significance = "no"
        comparisons.append(BaselineComparison(effect, p_value, significance))
    return comparisons


def compare_best_to_others(pairs: Sequence[SamplePair]) -> list[Significance]:
    """Test the best configuration against each other one, without correction.

    The claim that it is the best requires every test to be significant (an intersection–union
    test), so no correction for multiple comparisons is needed.

    Args:
        pairs: For each other configuration, the best one's scores and its own.
    """
    return [compare_to_baseline([pair])[0].significance for pair in pairs]


def compare_to_baseline(pairs: Sequence[SamplePair]) -> list[BaselineComparison]:
    """Test each configuration against the baseline, as one family of comparisons.

    Args:
        pairs: For each configuration, its scores and the baseline's.

    Returns:
        For each pair, a comparison whose estimate is the first mean minus the second.
    """
    tests = [run_permutation_test([pair]) for pair in pairs]
    differences = [compute_difference_interval(*pair) for pair in pairs]
    return assess_significance(tests, differences)
