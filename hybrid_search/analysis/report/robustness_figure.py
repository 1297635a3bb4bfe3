"""The figure of a robustness table: a panel for each measure, with a row for each condition."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.report.plot_style import (
    PAGE_WIDTH,
    assign_line_styles,
    create_figure,
    draw_reference_line,
    wrap_label,
)
from hybrid_search.analysis.robustness_table import select_info_columns

_INFO_PANELS_PER_ROW = 4
_MAX_INFO_PANELS = 8
_MARKERS = "osD^v"
_COLOR_COUNT = 8
_STRIPE_COLOR = "#f3f3f3"
# Heights in inches.
_POLICY_HEIGHT = 0.085
_MIN_CONDITION_HEIGHT = 0.32
_MAX_PANEL_HEIGHT = 30
_PANEL_MARGIN_HEIGHT = 0.55
_LEGEND_ROW_HEIGHT = 0.15
# Widths in characters.
_CONDITION_LABEL_WIDTH = 30
_TITLE_WIDTH = 24
_LEGEND_WIDTH = 120
_LEGEND_HANDLE_WIDTH = 8


class _Series(NamedTuple):
    """The rows of one policy, with their y coordinates and their style."""

    rows: pd.DataFrame
    y: np.ndarray
    color: str
    marker: str


def draw_robustness(table: pd.DataFrame, metrics: Sequence[str] = ()) -> Figure:
    """Draw the returns, the differences from the baseline, and the first `info` metrics.

    Args:
        table: A result of `evaluate`.
        metrics: The `info` metrics to draw. The default is the last values and sums that vary.
    """
    conditions = list(table["condition"].unique())
    series_by_policy = _create_series(table, conditions)
    all_series = list(series_by_policy.values())
    info_columns = select_info_columns(table, metrics)
    if not metrics:
        varying_columns = [column for column in info_columns if table[column].nunique() > 1]
        info_columns = varying_columns[:_MAX_INFO_PANELS]
    info_rows = list(itertools.batched(info_columns, _INFO_PANELS_PER_ROW, strict=False))
    condition_height = max(_MIN_CONDITION_HEIGHT, _POLICY_HEIGHT * (len(all_series) + 1))
    panel_height = min(_MAX_PANEL_HEIGHT, condition_height * len(conditions))
    figure = create_figure(PAGE_WIDTH, (panel_height + _PANEL_MARGIN_HEIGHT) * (1 + len(info_rows)))
    grid = figure.add_gridspec(1 + len(info_rows))

    def add_panels(row_index: int, panel_count: int) -> list[Axes]:
        row_grid = grid[row_index].subgridspec(1, panel_count)
        panels = [figure.add_subplot(row_grid[index]) for index in range(panel_count)]
        for axes in panels:
            _format_panel(axes, conditions, has_labels=axes is panels[0])
        return panels

    has_differences = table["difference"].notna().any()
    return_axes, *difference_panels = add_panels(0, 2 if has_differences else 1)
    _draw_returns(return_axes, all_series)
    for axes in difference_panels:
        _draw_differences(axes, all_series, table["baseline"].iloc[0])
    for row_index, columns in enumerate(info_rows, 1):
        panels = add_panels(row_index, len(info_rows[0]))
        for unused_axes in panels[len(columns) :]:
            unused_axes.remove()
        for axes, column in zip(panels, columns, strict=False):
            axes.set_title(wrap_label(column.removeprefix(INFO_PREFIX), _TITLE_WIDTH))
            for series in all_series:
                _draw_markers(axes, series, column)
    _add_legend(figure, series_by_policy)
    return figure


def _create_series(table: pd.DataFrame, conditions: list[str]) -> dict[str, _Series]:
    policies = list(table["policy"].unique())
    styles = assign_line_styles(dict.fromkeys(policies, ""))
    series_by_policy = {}
    for index, policy in enumerate(policies):
        rows = table[table["policy"] == policy]
        offset = (index + 1) / (len(policies) + 1) - 0.5
        y = np.array(list(map(conditions.index, rows["condition"]))) + offset
        marker = _MARKERS[index // _COLOR_COUNT % len(_MARKERS)]
        series_by_policy[policy] = _Series(rows, y, styles[policy].color, marker)
    return series_by_policy


def _format_panel(axes: Axes, conditions: Sequence[str], *, has_labels: bool) -> None:
    axes.set_yticks([])
    if has_labels:
        labels = [wrap_label(condition, _CONDITION_LABEL_WIDTH) for condition in conditions]
        axes.set_yticks(range(len(conditions)), labels)
    axes.set_ylim(len(conditions) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(visible=True, axis="x")
    axes.margins(x=0.08)
    for index in range(0, len(conditions), 2):
        axes.axhspan(index - 0.5, index + 0.5, color=_STRIPE_COLOR, linewidth=0, zorder=0)


def _draw_markers(axes: Axes, series: _Series, column: str, marker: str | None = None) -> None:
    axes.plot(
        series.rows[column],
        series.y,
        linestyle="none",
        marker=marker or series.marker,
        markersize=3.5,
        color=series.color,
    )


def _draw_estimates(axes: Axes, series: _Series, column: str, prefix: str) -> None:
    low, high = series.rows[f"{prefix}_low"], series.rows[f"{prefix}_high"]
    axes.hlines(series.y, low, high, color=series.color)
    _draw_markers(axes, series, column)


def _draw_returns(axes: Axes, all_series: Sequence[_Series]) -> None:
    axes.set_title("Mean return, 95% interval and worst decile (×)")
    for series in all_series:
        rows = series.rows
        axes.hlines(
            series.y, rows["worst_decile"], rows["mean_return"], series.color, ":", linewidth=0.5
        )
        _draw_markers(axes, series, "worst_decile", "x")
        _draw_estimates(axes, series, "mean_return", "return")
        for y in series.y[rows["error"].notna()]:
            transform = axes.get_yaxis_transform()
            axes.text(0.02, y, "failed", color=series.color, va="center", transform=transform)


def _draw_differences(axes: Axes, all_series: Sequence[_Series], baseline: str) -> None:
    axes.set_title(wrap_label(f"Paired difference from {baseline}", 2 * _TITLE_WIDTH))
    draw_reference_line(axes, 0)
    for series in all_series:
        _draw_estimates(axes, series, "difference", "difference")


def _add_legend(figure: Figure, series_by_policy: dict[str, _Series]) -> None:
    labels = [
        wrap_label(policy, _LEGEND_WIDTH - _LEGEND_HANDLE_WIDTH) for policy in series_by_policy
    ]
    handles = [
        Line2D([], [], color=series.color, marker=series.marker, markersize=3.5)
        for series in series_by_policy.values()
    ]
    column_count = max(1, _LEGEND_WIDTH // (_LEGEND_HANDLE_WIDTH + max(map(len, labels))))
    row_count = math.ceil(len(labels) / column_count)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT * (row_count + 1))
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count)
