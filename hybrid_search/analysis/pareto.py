"""Pareto dominance between results with two objectives, where higher is better in both."""

from collections.abc import Mapping

import numpy as np


def count_dominators[Key](points: Mapping[Key, tuple[float, float]]) -> dict[Key, int]:
    """Count, for each point, the others that are no worse in both objectives and better in one.

    The points with a count of 0 are the Pareto front.
    """
    array = np.array(list(points.values()))
    return {
        key: int(((array >= point).all(axis=1) & (array > point).any(axis=1)).sum())
        for key, point in points.items()
    }
