"""Point estimates and confidence intervals for means over seeds."""

import numpy as np
from scipy import stats

from hybrid_search.analysis.tables import Estimate

SIGNIFICANCE_LEVEL = 0.05
MIN_SEEDS_FOR_INTERVAL = 2


def compute_t_interval(
    value: np.ndarray, variance: np.ndarray, degrees_of_freedom: float
) -> Estimate:
    """Return the two-sided t interval around `value`, whose sampling variance is `variance`."""
    margin = stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, degrees_of_freedom) * np.sqrt(variance)
    return Estimate(value, value - margin, value + margin)


def compute_mean_interval(scores: np.ndarray) -> Estimate:
    """Return the mean over seeds with Student's 95% interval.

    A bootstrap interval would be too narrow for few seeds.

    Args:
        scores: Values of shape `[..., seeds]`.

    Returns:
        An estimate whose fields have shape `[...]`. With one seed, the bounds are NaN.
    """
    seed_count = scores.shape[-1]
    mean = scores.mean(-1)
    if seed_count < MIN_SEEDS_FOR_INTERVAL:
        undefined_bound = np.full_like(mean, np.nan)
        return Estimate(mean, undefined_bound, undefined_bound)
    return compute_t_interval(mean, scores.var(-1, ddof=1) / seed_count, seed_count - 1)


def compute_difference_interval(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Return `mean(first) - mean(second)` with Welch's 95% interval.

    Args:
        first: Scores of shape `[seeds]`.
        second: Scores of shape `[seeds]`. The seed count may differ from that of `first`.

    Returns:
        A scalar estimate. The bounds are NaN if either sample has one seed.
    """
    difference = first.mean() - second.mean()
    seed_counts = np.array([len(first), len(second)])
    if seed_counts.min() < MIN_SEEDS_FOR_INTERVAL:
        return Estimate(difference, np.nan, np.nan)
    mean_variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / seed_counts
    variance = mean_variances.sum()
    # The Welch–Satterthwaite equation is 0/0 for two constant samples, whose margin is 0 anyway.
    degrees_of_freedom = 1
    if mean_variances.any():
        degrees_of_freedom = variance**2 / (mean_variances**2 / (seed_counts - 1)).sum()
    return compute_t_interval(difference, variance, degrees_of_freedom)


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean of the middle 50% (IQM) along the last axis."""
    return stats.trim_mean(scores, proportiontocut=0.25, axis=-1)
