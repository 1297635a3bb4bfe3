"""The figures of a sweep: its progress, its trade-offs, its rungs, a heat map and importances."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from hybrid_search.analysis.constraints import Constraint
from hybrid_search.analysis.report.plot_style import (
    COLUMN_WIDTH,
    MARKER_SIZE,
    REFERENCE_LINE_COLOR,
    add_legend,
    create_figure,
    draw_reference_line,
    format_count_axis,
)
from hybrid_search.analysis.report.sweep_view import SweepView
from hybrid_search.analysis.tables import format_cell

_MAX_GRID_SIDE = 7
_MAX_CURVE_POINTS = 40
_MAX_LABELLED_TRIALS = 15
_BLUE = "#0072b2"
_GREY = "#999999"
_RED = "#d55e00"
_OUTCOME_COLORS = {"paused": _GREY, "promoted": _BLUE, "failed": _RED}
_OUTCOME_MARKERS = {"paused": "s", "promoted": "o", "failed": "x"}
_MID_GREY_RGB_SUM = 1.5

type _ScoresByPoint = Mapping[tuple[float, float], float]


def _draw_trials(axes: Axes, points: np.ndarray, is_feasible: np.ndarray) -> dict[str, Line2D]:
    """Draw `points`, of shape `[trials, 2]`, and return the legend's entries."""
    feasible_label = "a complete trial" if is_feasible.all() else "feasible"
    groups = [(feasible_label, is_feasible, "o", _GREY), ("infeasible", ~is_feasible, "x", _RED)]
    return {
        label: axes.plot(*points[mask].T, marker, color=color, markersize=MARKER_SIZE)[0]
        for label, mask, marker, color in groups
        if mask.any()
    }


def plot_best_so_far(sweep: SweepView) -> Figure:
    """Plot each complete trial's score, and the running best, against the sweep's env steps."""
    history = sweep.compute_score_history()
    figure = create_figure(COLUMN_WIDTH, 2.2)
    axes = figure.subplots()
    points = np.column_stack([history.cumulative_steps, history.scores])
    legend_lines = _draw_trials(axes, points, history.is_feasible)
    (best_line,) = axes.step(
        history.cumulative_steps, history.best_scores, where="post", color=_BLUE
    )
    axes.set(xlabel="env steps of the trials so far", ylabel=sweep.objective.name)
    format_count_axis(axes)
    add_legend(figure, legend_lines | {"the best so far": best_line})
    return figure


def plot_pareto_front(sweep: SweepView) -> Figure:
    """Plot each complete trial's means of the two objectives, and connect the Pareto front."""
    objective = sweep.objective
    assert objective.secondary is not None
    trials = sweep.complete_trials
    points = np.array([(trial.mean_score, trial.secondary_scores.mean()) for trial in trials])
    figure = create_figure(COLUMN_WIDTH, 2.6)
    axes = figure.subplots()
    is_feasible = np.array([trial.record.feasibility.is_feasible for trial in trials])
    legend_lines = _draw_trials(axes, points, is_feasible)
    front = sorted(
        (objective.to_maximized(x), x, y, trial.record.number)
        for trial, (x, y) in zip(trials, points, strict=True)
        if trial.record.number in sweep.ranking.pareto_front
    )
    if front:
        _, x_values, y_values, numbers = zip(*front, strict=True)
        # The steps are the boundary of the region that the front dominates.
        (legend_lines["Pareto front"],) = axes.step(
            x_values, y_values, "o-", where="pre", color=_BLUE, markersize=1.5 * MARKER_SIZE
        )
        if len(front) <= _MAX_LABELLED_TRIALS:
            for x, y, number in zip(x_values, y_values, numbers, strict=True):
                axes.annotate(str(number), (x, y), (3, 3), textcoords="offset points", color=_BLUE)
    x_label, y_label = (f"{item.name} ({item.direction})" for item in objective.components)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.margins(0.08)
    add_legend(figure, legend_lines)
    return figure


def plot_constraint(sweep: SweepView, constraint: Constraint) -> Figure:
    """Plot each complete trial's objective against a constrained metric, with the limit."""
    trials = sweep.complete_trials
    feasibilities = [trial.record.feasibility for trial in trials]
    values = [feasibility.values[constraint] for feasibility in feasibilities]
    points = np.column_stack([values, [trial.mean_score for trial in trials]])
    figure = create_figure(COLUMN_WIDTH, 2.2)
    axes = figure.subplots()
    is_feasible = np.array([feasibility.is_feasible for feasibility in feasibilities])
    legend_lines = _draw_trials(axes, points, is_feasible)
    draw_reference_line(axes, constraint.limit)
    axes.set(xlabel=constraint.metric, ylabel=sweep.objective.name)
    add_legend(figure, legend_lines)
    return figure


def plot_rungs(sweep: SweepView) -> Figure:
    """Plot the learning curve of each trial's first seed, coloured by its outcome in halving."""
    figure = create_figure(COLUMN_WIDTH, 2.2)
    axes = figure.subplots()
    legend_lines = {}
    for outcome, runs in sweep.group_first_runs_by_outcome().items():
        evaluated_runs = [run for run in runs if len(run.eval_returns)]
        for run in evaluated_runs:
            positions = np.linspace(0, len(run.eval_returns) - 1, _MAX_CURVE_POINTS)
            indices = np.unique(positions.round().astype(int))
            (line,) = axes.plot(
                run.progress[indices],
                run.eval_returns[indices],
                color=_OUTCOME_COLORS[outcome],
                alpha=0.8,
                linewidth=0.6,
                marker=_OUTCOME_MARKERS[outcome],
                markersize=MARKER_SIZE,
                markevery=[-1],
            )
            legend_lines[f"{outcome} ({len(evaluated_runs)})"] = line
    for rung in sweep.rungs:
        draw_reference_line(axes, rung)
    axes.set(xlabel="fraction of the run's budget", ylabel="evaluation return", xlim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    if legend_lines:
        add_legend(figure, legend_lines)
    return figure


def _draw_score_grid(
    axes: Axes,
    scores: _ScoresByPoint,
    x_values: list[float],
    y_values: list[float],
    colormap: str,
) -> ScalarMappable:
    """Draw a cell for each pair of values, labelled with its score."""
    cells = np.array([[scores.get((x, y), np.nan) for x in x_values] for y in y_values])
    image = axes.imshow(cells, cmap=colormap, origin="lower", aspect="auto")
    axes.set_xticks(range(len(x_values)), [f"{x:.2g}" for x in x_values])
    axes.set_yticks(range(len(y_values)), [f"{y:.2g}" for y in y_values])
    for (x, y), score in scores.items():
        red, green, blue, _ = image.to_rgba(np.array(score))
        is_light_cell = red + green + blue > _MID_GREY_RGB_SUM
        axes.text(
            x_values.index(x),
            y_values.index(y),
            format_cell(score),
            color="black" if is_light_cell else "white",
            ha="center",
            va="center",
            fontsize=6,
        )
    return image


def _draw_score_scatter(axes: Axes, scores: _ScoresByPoint, colormap: str) -> ScalarMappable:
    """Draw a dot for each pair of values, on logarithmic axes."""
    markers = axes.scatter(
        [x for x, _ in scores],
        [y for _, y in scores],
        c=list(scores.values()),
        cmap=colormap,
        s=12,
        edgecolors=REFERENCE_LINE_COLOR,
        linewidths=0.4,
    )
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    return markers


def plot_heat_map(sweep: SweepView, x_key: str, y_key: str) -> Figure:
    """Plot the best trial's score at each pair of values of two swept settings.

    The plot is a scatter if the values do not form a small grid.
    """
    best_scores: dict[tuple[float, float], float] = {}
    for trial in sweep.get_trials_with_keys(x_key, y_key):
        best_scores.setdefault((trial.params[x_key], trial.params[y_key]), trial.mean_score)
    x_values = sorted({x for x, _ in best_scores})
    y_values = sorted({y for _, y in best_scores})
    colormap = "cividis" if sweep.objective.direction == "maximize" else "cividis_r"

    figure = create_figure(COLUMN_WIDTH, 2.3)
    axes = figure.subplots()
    if max(len(x_values), len(y_values)) <= _MAX_GRID_SIDE:
        mappable = _draw_score_grid(axes, best_scores, x_values, y_values, colormap)
    else:
        mappable = _draw_score_scatter(axes, best_scores, colormap)
    axes.set(xlabel=x_key, ylabel=y_key)
    figure.colorbar(mappable, label=sweep.objective.name)
    return figure


def plot_importances(importances: Mapping[str, float]) -> Figure:
    """Plot a horizontal bar for the importance of each swept key."""
    figure = create_figure(COLUMN_WIDTH, 0.5 + 0.2 * len(importances))
    axes = figure.subplots()
    bars = axes.barh(list(importances), list(importances.values()), color="#777777")
    axes.bar_label(bars, fmt=" %.2f")
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.2), xlabel="relative importance")
    return figure
