"""Fitness shaping: how the candidates' returns become their weights in the ES update."""

import numpy as np

_STD_PER_MEDIAN_ABSOLUTE_DEVIATION = 1.4826
_MAX_ROBUST_Z_SCORE = 3


def compute_centered_ranks(fitness: np.ndarray) -> np.ndarray:
    """Return the ranks, scaled to run from -0.5 to 0.5 (Salimans et al., 2017).

    Ties get their mean rank, so that the order of the candidates does not affect the update.
    """
    sorted_fitness = np.sort(fitness)
    lowest_ranks = sorted_fitness.searchsorted(fitness, "left")
    highest_ranks = sorted_fitness.searchsorted(fitness, "right") - 1
    ranks = (lowest_ranks + highest_ranks) / 2
    return ranks / (len(fitness) - 1) - 0.5


def compute_robust_z_scores(fitness: np.ndarray) -> np.ndarray:
    """Return clipped, centred z-scores that are based on the median.

    A rare failure then weighs more than its rank would, but does not mask the other differences.
    """
    deviations = fitness - np.median(fitness)
    robust_std = _STD_PER_MEDIAN_ABSOLUTE_DEVIATION * np.median(np.abs(deviations))
    z_scores = deviations / robust_std if robust_std else _MAX_ROBUST_Z_SCORE * np.sign(deviations)
    clipped_z_scores = z_scores.clip(-_MAX_ROBUST_Z_SCORE, _MAX_ROBUST_Z_SCORE)
    return clipped_z_scores - clipped_z_scores.mean()


def shape_fitness(fitness: np.ndarray, shaping: str) -> np.ndarray:
    """Return the candidates' weights.

    Args:
        fitness: The candidates' returns, of shape `[members]`. They must not all be equal.
        shaping: The value of `algo.shaping`: `none`, `zscore`, `robust` or `rank`.
    """
    if shaping == "none":
        return fitness
    if shaping == "zscore":
        return (fitness - fitness.mean()) / fitness.std()
    if shaping == "robust":
        return compute_robust_z_scores(fitness)
    return compute_centered_ranks(fitness)
