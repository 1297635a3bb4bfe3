"""The figures that compare configurations: intervals and performance profiles."""

from collections.abc import Collection, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hybrid_search.analysis.report.curves import MIN_SEEDS_FOR_INTERVAL_BAND
from hybrid_search.analysis.report.plot_style import (
    BAND_ALPHA,
    COLUMN_WIDTH,
    MARKER_SIZE,
    LineStyle,
    add_legend,
    count_lines,
    create_figure,
    draw_reference_line,
    wrap_label,
)
from hybrid_search.analysis.statistics.aggregates import estimate_performance_profile
from hybrid_search.analysis.tables import Estimate

_ROW_LABEL_FONT_SIZE = 6.5
_MIN_ROW_HEIGHT = 0.125
_MAX_ROW_HEIGHT = 0.45
_PREFERRED_AXES_HEIGHT = 1.85
_SEED_JITTER = 0.15
_PROFILE_POINTS = 120
_PROFILE_MARGIN = 0.02


def _draw_interval_row(
    axes: Axes, row: int, estimate: Estimate, seed_scores: np.ndarray, color: str
) -> None:
    has_too_few_seeds = 0 < len(seed_scores) < MIN_SEEDS_FOR_INTERVAL_BAND
    if not has_too_few_seeds:
        axes.plot(
            [estimate.low, estimate.high],
            [row, row],
            color=color,
            linewidth=6,
            alpha=0.3,
            solid_capstyle="butt",
        )
    axes.plot(estimate.value, row, "|", color="black", markersize=8, markeredgewidth=1.3, zorder=3)
    max_jitter = _SEED_JITTER if len(seed_scores) > 1 else 0
    jitter = np.linspace(-max_jitter, max_jitter, len(seed_scores))
    axes.plot(seed_scores, row + jitter, "o", color=color, markersize=MARKER_SIZE)


def plot_intervals(
    estimates: Mapping[str, Estimate],
    styles: Mapping[str, LineStyle],
    x_label: str,
    *,
    seed_scores: Mapping[str, np.ndarray] | None = None,
    reference_value: float | None = None,
) -> Figure:
    """Plot each configuration's estimate and interval in a row of its own.

    Args:
        estimates: A scalar estimate for each configuration.
        styles: The style of each configuration.
        x_label: The name of the estimated quantity.
        seed_scores: The scores of the individual seeds, which are drawn as dots.
        reference_value: The position of a dashed vertical line.
    """
    seed_scores = seed_scores or {}
    labels = [wrap_label(name, width=26) for name in estimates]
    row_height = min(_PREFERRED_AXES_HEIGHT / len(labels), _MAX_ROW_HEIGHT)
    row_height = max(row_height, _MIN_ROW_HEIGHT * max(map(count_lines, labels)))
    figure = create_figure(COLUMN_WIDTH, 0.45 + row_height * len(labels))
    axes = figure.subplots()
    for row, (name, estimate) in enumerate(estimates.items()):
        scores = seed_scores.get(name, np.zeros(0))
        _draw_interval_row(axes, row, estimate, scores, styles[name].color)
    if reference_value is not None:
        draw_reference_line(axes, reference_value)
    axes.set_yticks(range(len(labels)), labels, fontsize=_ROW_LABEL_FONT_SIZE)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=wrap_label(x_label, width=34))
    axes.locator_params(axis="x", nbins=4)
    axes.grid(visible=True, axis="x")
    return figure


def plot_performance_profiles(
    scores: Mapping[str, np.ndarray], styles: Mapping[str, LineStyle], banded_names: Collection[str]
) -> Figure:
    """Plot the fraction of each configuration's runs above each normalized score.

    Args:
        scores: The normalized `[tasks, seeds]` scores of each configuration.
        styles: The style of each configuration.
        banded_names: The configurations whose interval is drawn.
    """
    all_scores = np.concatenate([sample.ravel() for sample in scores.values()])
    # The lower limit keeps one run far below the untrained policy from compressing the axis.
    min_threshold = np.clip(all_scores.min(), -1, 0) - _PROFILE_MARGIN
    max_threshold = max(1, all_scores.max()) + _PROFILE_MARGIN
    thresholds = np.linspace(min_threshold, max_threshold, _PROFILE_POINTS)

    figure = create_figure(COLUMN_WIDTH, 2.3)
    axes = figure.subplots()
    lines = {}
    for name, sample in scores.items():
        style = styles[name]
        profile = estimate_performance_profile(sample, thresholds)
        if name in banded_names:
            axes.fill_between(
                thresholds,
                profile.low,
                profile.high,
                color=style.color,
                alpha=BAND_ALPHA,
                linewidth=0,
                step="post",
            )
        (lines[name],) = axes.step(
            thresholds, profile.value, where="post", color=style.color, linestyle=style.dashes
        )
    axes.set(
        xlabel="normalized score",
        ylabel="fraction of runs above it",
        ylim=(-_PROFILE_MARGIN, 1 + _PROFILE_MARGIN),
    )
    axes.grid(visible=True)
    add_legend(figure, lines)
    return figure
