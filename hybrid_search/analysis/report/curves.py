"""Bins the curves of single runs, and averages them over seeds with an error band."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from hybrid_search.analysis.loading.logs import COUNTER_COLUMNS, MetricLogs
from hybrid_search.analysis.statistics.intervals import compute_mean_interval

BIN_COUNT = 40
MIN_SEEDS_FOR_INTERVAL_BAND = 3

_MEAN_CURVE_POINTS = 2 * BIN_COUNT


class Band(NamedTuple):
    """A kind of error band.

    Attributes:
        description: What the band covers, for captions.
        compute_bounds: Maps `[points, seeds]` values to the lower and upper bounds at each point.
        min_seed_count: The band is omitted for fewer seeds.
    """

    description: str
    compute_bounds: Callable[[np.ndarray], Iterable[np.ndarray]]
    min_seed_count: int = 2


def _compute_std_bounds(values: np.ndarray, factor: float = 1) -> Iterable[np.ndarray]:
    mean = values.mean(-1)
    margin = factor * values.std(-1, ddof=1)
    return mean - margin, mean + margin


BANDS: dict[str, Band | None] = {
    "ci": Band(
        "the mean's 95% confidence interval",
        lambda values: compute_mean_interval(values)[1:],
        MIN_SEEDS_FOR_INTERVAL_BAND,
    ),
    "se": Band(
        "one standard error on each side of the mean",
        lambda values: _compute_std_bounds(values, factor=values.shape[-1] ** -0.5),
    ),
    "std": Band("one standard deviation on each side of the mean", _compute_std_bounds),
    "iqr": Band(
        "the seeds' interquartile range", lambda values: np.quantile(values, [0.25, 0.75], axis=-1)
    ),
    "range": Band(
        "the range from the lowest to the highest seed",
        lambda values: (values.min(-1), values.max(-1)),
    ),
    "none": None,
}
"""The band for each value of `--band`."""


class SeedCurve(NamedTuple):
    """The binned curve of one metric in one run, and the run's state."""

    x: np.ndarray
    values: np.ndarray
    state: str


class MeanCurve(NamedTuple):
    """The mean of several curves, and the `[2, points]` bounds of its band if it has one."""

    x: np.ndarray
    values: np.ndarray
    bounds: np.ndarray | None


def read_seed_curves(
    logs: MetricLogs, runs: pd.DataFrame, metric: str, x_column: str
) -> list[SeedCurve]:
    """Average each run's finite values within `BIN_COUNT` equal bins that span the longest run.

    Args:
        logs: The runs' logs.
        runs: One configuration's rows of `load_results`. Those without the metric are omitted.
        metric: A key of `metrics.jsonl`.
        x_column: One of `COUNTER_COLUMNS`.
    """
    x_index = COUNTER_COLUMNS.index(x_column)
    raw_curves = []
    for path, state in zip(runs["path"], runs["state"], strict=True):
        points = logs.read_curve(path, metric)
        points = points[np.isfinite(points[:, -1])]
        if len(points):
            raw_curves.append(SeedCurve(points[:, x_index], points[:, -1], state))

    max_x = max((curve.x.max() for curve in raw_curves), default=0) or 1
    binned_curves = []
    for curve in raw_curves:
        bins = np.unique_all(np.ceil(curve.x / max_x * BIN_COUNT))
        mean_x = np.bincount(bins.inverse_indices, weights=curve.x) / bins.counts
        mean_values = np.bincount(bins.inverse_indices, weights=curve.values) / bins.counts
        binned_curves.append(SeedCurve(mean_x, mean_values, curve.state))
    return binned_curves


def compute_mean_curve(curves: Sequence[SeedCurve], band: Band | None) -> MeanCurve | None:
    """Average at least one curve over the x range that all of them cover.

    Beyond the first run's end, a mean would be biased towards the slow seeds.

    Returns:
        The mean curve, or None if there is no such range.
    """
    start = max(curve.x[0] for curve in curves)
    end = min(curve.x[-1] for curve in curves)
    if start > end:
        return None
    grid = np.linspace(start, end, _MEAN_CURVE_POINTS)
    values = np.stack([np.interp(grid, curve.x, curve.values) for curve in curves], axis=1)
    bounds = None
    if band and len(curves) >= band.min_seed_count:
        bounds = np.array(list(band.compute_bounds(values)))
    return MeanCurve(grid, values.mean(-1), bounds)
