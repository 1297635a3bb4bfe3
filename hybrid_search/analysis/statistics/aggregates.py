"""Aggregate metrics over several tasks, as in rliable (Agarwal et al., 2021).

Every score array in this module has shape `[tasks, seeds]` and is normalized per task.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from hybrid_search.analysis.statistics.intervals import (
    MIN_SEEDS_FOR_INTERVAL,
    SIGNIFICANCE_LEVEL,
    compute_interquartile_mean,
)
from hybrid_search.analysis.statistics.significance import (
    PermutationResult,
    compute_probability_of_improvement,
    run_permutation_test,
)
from hybrid_search.analysis.tables import Estimate

_RESAMPLE_COUNT = 2000


def _resample_seeds(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample seeds with replacement within each task, giving `[resamples, tasks, seeds]`."""
    seed_indices = rng.integers(0, scores.shape[1], (_RESAMPLE_COUNT, *scores.shape))
    return np.take_along_axis(scores[None], seed_indices, axis=2)


def compute_stratified_bootstrap(
    statistic: Callable[..., np.ndarray], *samples: np.ndarray
) -> Estimate:
    """Return a statistic with its 95% percentile bootstrap interval, stratified by task.

    Args:
        statistic: A function of one `[..., tasks, seeds]` array per sample. It must preserve the
            leading axes.
        *samples: Score arrays, which are resampled independently.

    Returns:
        The estimate. Its bounds are NaN if a sample has one seed.
    """
    value = statistic(*samples)
    if min(sample.shape[1] for sample in samples) < MIN_SEEDS_FOR_INTERVAL:
        undefined_bound = np.full_like(value, np.nan)
        return Estimate(value, undefined_bound, undefined_bound)
    rng = np.random.default_rng(0)
    resampled_values = statistic(*(_resample_seeds(sample, rng) for sample in samples))
    quantiles = [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]
    low, high = np.quantile(resampled_values, quantiles, axis=0)
    return Estimate(value, low, high)


def _pool_tasks(scores: np.ndarray) -> np.ndarray:
    """Reshape `[..., tasks, seeds]` to `[..., tasks * seeds]`."""
    return scores.reshape(*scores.shape[:-2], -1)


def compute_pooled_iqm(scores: np.ndarray) -> np.ndarray:
    """Return the interquartile mean over all tasks and seeds of `[..., tasks, seeds]` scores."""
    return compute_interquartile_mean(_pool_tasks(scores))


def estimate_iqm(scores: np.ndarray) -> Estimate:
    """Return the interquartile mean over all tasks and seeds, with its bootstrap interval."""
    return compute_stratified_bootstrap(compute_pooled_iqm, scores)


def estimate_performance_profile(
    scores: np.ndarray, thresholds: Sequence[float] | np.ndarray
) -> Estimate:
    """Return the fraction of runs that score above each threshold, with bootstrap intervals."""

    def compute_fractions(sample: np.ndarray) -> np.ndarray:
        pooled = _pool_tasks(sample)
        return np.stack([(pooled > threshold).mean(-1) for threshold in thresholds], -1)

    return compute_stratified_bootstrap(compute_fractions, scores)


def _average_probability_of_improvement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return compute_probability_of_improvement(first, second).mean(-1)


def estimate_probability_of_improvement(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Return the probability that a run of `first` beats one of `second` on a random task."""
    return compute_stratified_bootstrap(_average_probability_of_improvement, first, second)


def run_rank_permutation_test(first: np.ndarray, second: np.ndarray) -> PermutationResult:
    """Test whether the probability of improvement differs from 0.5.

    Its distance from 0.5 is proportional to the difference between the samples' mean ranks, so the
    permutation test is applied to the ranks within each task.
    """
    ranks = stats.rankdata(np.hstack([first, second]), axis=1)
    first_count = first.shape[1]
    return run_permutation_test(
        [(task_ranks[:first_count], task_ranks[first_count:]) for task_ranks in ranks]
    )
