"""The figures of a metric over training: all means in one panel, or a panel per configuration."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hybrid_search.analysis.report.curves import Band, MeanCurve, SeedCurve, compute_mean_curve
from hybrid_search.analysis.report.plot_style import (
    BACKGROUND_STYLE,
    BAND_ALPHA,
    COLUMN_WIDTH,
    MARKER_SIZE,
    PAGE_WIDTH,
    LineStyle,
    add_legend,
    create_figure,
    format_count_axis,
    wrap_label,
)

_AXIS_LABELS = {"env_steps": "env steps", "seconds": "training seconds", "iteration": "iterations"}
_END_MARKERS = {"failed": "x", "finished": "o"}
_UNFINISHED_END_MARKER = ">"
_MAX_LINEAR_LENGTH_RATIO = 8
"""Above this ratio of the longest curve to the shortest, the x axis is logarithmic."""
_BANDED_LINE_WIDTH = 1.6
_PLAIN_LINE_WIDTH = 0.9
_Y_MARGIN_FRACTION = 0.05
_EARLY_FRACTION = 0.2
_PAGE_TITLE_CHARACTERS = 100
_Y_LABEL_CHARACTERS = 32


@dataclass(frozen=True, kw_only=True)
class CurvePlot:
    """The data and appearance of one metric's curves on one task.

    Attributes:
        curves: The seeds' curves of each highlighted configuration that has the metric.
        background_curves: The same for further configurations, whose means are drawn in grey.
        reference_values: The height of a horizontal line for each function baseline.
        styles: The style of each highlighted configuration and function baseline.
        band: The kind of error band, if any.
        banded_names: The configurations that have a band where all means share a panel.
        x_column: `env_steps`, `seconds` or `iteration`.
        y_label: The metric's name.
        clips_early_minima: Whether the y axis ignores the minima of each curve's first fifth,
            except its starting value. An early drop in the return would compress the rest.
    """

    curves: Mapping[str, Sequence[SeedCurve]]
    background_curves: Sequence[Sequence[SeedCurve]]
    reference_values: Mapping[str, float]
    styles: Mapping[str, LineStyle]
    band: Band | None
    banded_names: Collection[str]
    x_column: str
    y_label: str
    clips_early_minima: bool


def format_background_label(configuration_count: int) -> str:
    """Return the legend's label for the configurations that are drawn in grey."""
    return f"{configuration_count} other{'s' if configuration_count > 1 else ''}"


def _draw_mean_curve(axes: Axes, curve: MeanCurve, style: LineStyle) -> Line2D:
    """Draw the mean with a marker at its end, and its band if it has one."""
    if curve.bounds is not None:
        axes.fill_between(curve.x, *curve.bounds, color=style.color, alpha=BAND_ALPHA, linewidth=0)
    (line,) = axes.plot(
        curve.x,
        curve.values,
        color=style.color,
        linestyle=style.dashes,
        marker="o",
        markersize=MARKER_SIZE,
        markevery=[-1],
    )
    return line


def _draw_seed_curves(axes: Axes, curves: Sequence[SeedCurve], color: str) -> Line2D:
    """Draw thin lines that end in a marker for their run's state, and return the last line."""
    for curve in curves:
        marker = _END_MARKERS.get(curve.state, _UNFINISHED_END_MARKER)
        (line,) = axes.plot(
            curve.x,
            curve.values,
            color=color,
            alpha=0.55,
            linewidth=0.5,
            marker=marker,
            markersize=MARKER_SIZE,
            markevery=[-1],
        )
    return line


def _draw_reference_values(axes: Axes, plot: CurvePlot) -> dict[str, Line2D]:
    return {
        name: axes.axhline(
            value, color=plot.styles[name].color, linestyle=plot.styles[name].dashes, linewidth=0.9
        )
        for name, value in plot.reference_values.items()
    }


def _draw_background_curves(axes: Axes, plot: CurvePlot) -> dict[str, Line2D]:
    """Draw the other configurations' means behind all else, and return their legend entry."""
    legend_entry = {}
    label = format_background_label(len(plot.background_curves))
    for seed_curves in plot.background_curves:
        if curve := compute_mean_curve(seed_curves, band=None):
            (legend_entry[label],) = axes.plot(
                curve.x, curve.values, color=BACKGROUND_STYLE.color, linewidth=0.6, zorder=0.9
            )
    return legend_entry


def _set_y_limits(axes: Axes, plot: CurvePlot, curves: Sequence[np.ndarray]) -> None:
    """Fit the y axis to the reference lines and to `curves`, each of shape `[points]`."""
    low = min(plot.reference_values.values(), default=math.inf)
    high = max(plot.reference_values.values(), default=-math.inf)
    for values in curves:
        start = math.ceil(_EARLY_FRACTION * (len(values) - 1)) if plot.clips_early_minima else 0
        low = min(low, values[0], values[start:].min())
        high = max(high, values.max())
    margin = _Y_MARGIN_FRACTION * (high - low or abs(high) or 1)
    axes.set_ylim(low - margin, high + margin)


def plot_mean_curves(plot: CurvePlot) -> Figure:
    """Plot the mean curve of each configuration in one panel."""
    figure = create_figure(COLUMN_WIDTH, 2.3)
    axes = figure.subplots()
    lines = {}
    visible_values = []
    for name, seed_curves in plot.curves.items():
        seed_values = np.concatenate([curve.values for curve in seed_curves])
        curve = compute_mean_curve(seed_curves, plot.band if name in plot.banded_names else None)
        if curve is None:
            lines[name] = _draw_seed_curves(axes, seed_curves, plot.styles[name].color)
            visible_values += [seed_curve.values for seed_curve in seed_curves]
            continue
        lines[name] = _draw_mean_curve(axes, curve, plot.styles[name])
        if name in plot.banded_names:
            lines[name].set(linewidth=_BANDED_LINE_WIDTH, zorder=3)
        else:
            lines[name].set(linewidth=_PLAIN_LINE_WIDTH)
        visible_values.append(curve.values)
        if curve.bounds is not None:
            # The interval of few seeds can far exceed the observed values.
            visible_values.extend(curve.bounds.clip(seed_values.min(), seed_values.max()))

    # On a linear axis, a much shorter curve would be indistinguishable from the y axis.
    lengths = [np.asarray(line.get_xdata()).max() for line in lines.values()]
    log_scale = min(lengths) > 0 and max(lengths) > _MAX_LINEAR_LENGTH_RATIO * min(lengths)
    format_count_axis(axes, log_scale=log_scale)
    axes.set_xlim(axes.get_xlim())  # The background curves must not extend the axis.
    lines |= _draw_reference_values(axes, plot) | _draw_background_curves(axes, plot)
    _set_y_limits(axes, plot, visible_values)
    x_label = _AXIS_LABELS[plot.x_column] + (" (log scale)" if log_scale else "")
    axes.set(xlabel=x_label, ylabel=wrap_label(plot.y_label, _Y_LABEL_CHARACTERS))
    add_legend(figure, lines)
    return figure


def _get_grid_column_count(panel_count: int) -> int:
    if panel_count <= 3:
        return panel_count
    if panel_count == 4:
        return 2
    return 3 if panel_count <= 6 else 4


def plot_seed_curves(plot: CurvePlot) -> Figure:
    """Plot a panel for each highlighted configuration, with its seeds, their mean and its band."""
    column_count = _get_grid_column_count(len(plot.curves))
    row_count = math.ceil(len(plot.curves) / column_count)
    figure = create_figure(PAGE_WIDTH if column_count > 1 else COLUMN_WIDTH, 1.5 * row_count + 0.4)
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    title_width = _PAGE_TITLE_CHARACTERS // max(2, column_count)
    for (name, seed_curves), axes in zip(plot.curves.items(), panels, strict=False):
        _draw_seed_curves(axes, seed_curves, plot.styles[name].color)
        if mean_curve := compute_mean_curve(seed_curves, plot.band):
            _draw_mean_curve(axes, mean_curve, plot.styles[name]).set_marker("")
        _draw_reference_values(axes, plot)
        axes.set_title(wrap_label(name, title_width))
        format_count_axis(axes)
    for unused_axes in panels[len(plot.curves) :]:
        unused_axes.remove()
    seed_values = [curve.values for curves in plot.curves.values() for curve in curves]
    _set_y_limits(panels[0], plot, seed_values)
    figure.supxlabel(_AXIS_LABELS[plot.x_column], fontsize="medium")
    figure.supylabel(plot.y_label, fontsize="medium")
    return figure
