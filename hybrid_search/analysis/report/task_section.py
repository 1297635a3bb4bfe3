"""The contents of a task's section: its figures, tables and captions, in order."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from hybrid_search._utils.info_keys import SUM_SUFFIX, select_main_info_keys
from hybrid_search.analysis.loading.logs import RETURN_METRIC, MetricLogs
from hybrid_search.analysis.loading.runs import Configuration
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.report import curve_figures, figures, metric_selection, plot_style
from hybrid_search.analysis.report.comparison import (
    SIGNIFICANCE_CAPTION,
    TaskComparison,
    select_banded_names,
)
from hybrid_search.analysis.report.curves import BANDS, BIN_COUNT, SeedCurve, read_seed_curves
from hybrid_search.analysis.report.function_baselines import FunctionBaseline
from hybrid_search.analysis.report.options import (
    AXIS_COLUMNS,
    ReportOptions,
    format_metric_name,
    get_info_columns,
)
from hybrid_search.analysis.report.page import BRACKETS_CAPTION, Section
from hybrid_search.analysis.report.summary_table import (
    DEFAULT_COLUMNS,
    TRAINING_COLUMNS,
    create_summary_table,
)
from hybrid_search.analysis.statistics.intervals import compute_mean_interval
from hybrid_search.analysis.tables import Table

_MAX_RANKING_FIGURES = 3
_MAX_RANKING_FIGURE_ROWS = 14
_MAX_LISTED_METRICS = 40
_GREY_ROW_STYLE = plot_style.LineStyle("#999999", "-")

_SEED_SCORES_CAPTION = (
    "Dots are seeds, the black line is their mean, and the bar is its 95% confidence interval. "
    "A failed run has the task's worst score."
)
_SEED_CURVES_CAPTION = (
    f"Thin lines are single seeds, averaged within {BIN_COUNT} bins of their panel. They end in a "
    "dot (finished), an arrow (unfinished) or a cross (failed)."
)
_SUMMARY_CAPTION = (
    "Final return is the mean over the finished seeds of fresh episodes, and IQM the mean of the "
    "middle half. Env steps (training), total env steps (every call of the env) and seconds are "
    "means over whole runs; earlier steps trained the policy that a run started from. Solved: the "
    "final return reaches Gymnasium's threshold, or the run's target if there is none. The medians "
    f"cover all seeds, and are blank unless most seeds reached the target. {BRACKETS_CAPTION} "
    "Choose other columns with --column."
)
_CHOSEN_COLUMNS_CAPTION = (
    "Results and info values are those of the final episodes, and a logged metric is its last "
    f"value in each finished run. {BRACKETS_CAPTION}"
)
_INFO_CAPTION = (
    "The numeric info entries of the final episodes, averaged within each seed. NAME is the last "
    f"step's value, and NAME_sum the sum over the episode. {BRACKETS_CAPTION}"
)
_TRAINING_CAPTION = (
    "Return AUC is the area under the learning curve over the first AUC steps, divided by them, "
    "and early return is the same over a quarter of those steps. Both are comparable only between "
    "rows with equal AUC steps. The curve holds each evaluation until the next, starting with the "
    "untrained policy's, and holds the final return after a run has stopped. Volatility is the "
    f"mean absolute change between evaluations. {BRACKETS_CAPTION}"
)
_DIFFERENCE_CAPTION = (
    "Each run's result minus the function's on that run's final episodes, averaged over seeds. "
    "Brackets are paired 95% confidence intervals, without correction for the number of rows. "
    "A single run is paired by episode, so its interval says nothing about other seeds. A failed "
    "run has the task's worst result."
)


class TaskSectionBuilder:
    """Fills a section with the figures and tables that compare the configurations of one task.

    Args:
        section: The section to fill.
        task: The task's comparison.
        functions: The function baselines, evaluated on this task.
        logs: The logs of all runs.
        options: The report's options, in which `plots` and `columns` have no wildcards.
    """

    def __init__(
        self,
        section: Section,
        task: TaskComparison,
        functions: Sequence[FunctionBaseline],
        logs: MetricLogs,
        options: ReportOptions,
    ) -> None:
        self._section = section
        self._task = task
        self._functions = functions
        self._logs = logs
        self._options = options
        self._band = BANDS[options.band]
        self._background_names = [name for name in task.groups if name not in task.plotted_names]
        self._banded_names = select_banded_names(task.plotted_names, task.best_name, task.baseline)
        self._styles = plot_style.assign_line_styles(task.get_algorithms(task.plotted_names))
        self._styles |= plot_style.assign_reference_styles(function.name for function in functions)

    def fill_section(self, configurations_by_path: Mapping[str, Configuration]) -> None:
        """Add all contents. `configurations_by_path` has the configuration of each run."""
        self._add_overview()
        if self._background_names:
            self._add_ranking()
        self._add_results()
        if self._options.axes:
            self._add_logged_metrics()
            self._add_seed_curves()
        self._section.start_group("Training and settings")
        self._section.add_table(
            "training", "During training", self._create_table(TRAINING_COLUMNS), _TRAINING_CAPTION
        )
        self._section.add_table(
            "settings",
            "Settings",
            self._task.create_settings_table(configurations_by_path),
            "All settings that differ between the configurations of one algorithm.",
        )

    def _get_function_results(self, column: str | None) -> dict[str, pd.Series]:
        """Return the values of each function baseline that has this result."""
        return {
            function.name: function.results[column].dropna()
            for function in self._functions
            if column in function.results
        }

    def _create_plot(self, metric: str, axis: str) -> curve_figures.CurvePlot | None:
        """Return the curves of a logged metric, or None if no highlighted run has logged it."""
        x_column = AXIS_COLUMNS[axis]

        def read_curves(names: Sequence[str]) -> dict[str, list[SeedCurve]]:
            curves = {
                name: read_seed_curves(self._logs, self._task.groups[name], metric, x_column)
                for name in names
            }
            return {name: seed_curves for name, seed_curves in curves.items() if seed_curves}

        curves = read_curves(self._task.plotted_names)
        if not curves:
            return None
        is_return = metric == RETURN_METRIC
        # Other metrics would need the whole log of every run to be parsed.
        background_curves = read_curves(self._background_names if is_return else [])
        function_results = self._get_function_results(metric_selection.to_result_column(metric))
        return curve_figures.CurvePlot(
            curves=curves,
            background_curves=list(background_curves.values()),
            reference_values={name: values.mean() for name, values in function_results.items()},
            styles=self._styles,
            band=self._band,
            banded_names=self._banded_names,
            x_column=x_column,
            y_label="evaluation return" if is_return else metric,
            clips_early_minima=is_return,
        )

    def _describe_mean_curves(self) -> str:
        text = "Curves are means over seeds, and each ends where its shortest run ends."
        if self._band and self._banded_names:
            text += f" Bands show {self._band.description}"
            if len(self._banded_names) < len(self._task.plotted_names):
                text += f", only for the best and the baseline ({', '.join(self._banded_names)})"
            text += f". A band needs {self._band.min_seed_count} seeds."
        if self._functions:
            text += " A horizontal line is a function's mean on the final episodes."
        return text

    def _add_overview(self) -> None:
        """Add the mean learning curves, and each seed's score."""
        legend = dict(self._styles)
        caption = self._describe_mean_curves() if self._options.axes else ""
        if self._background_names:
            background_label = curve_figures.format_background_label(len(self._background_names))
            legend[background_label] = plot_style.BACKGROUND_STYLE
            caption += (
                f" The colours and the axis limits are those of {len(self._task.plotted_names)} of "
                f"{len(self._task.groups)} configurations: the baseline and the best. "
                "Choose others with --show."
            )
        self._section.start_group(caption=f"{caption} {_SEED_SCORES_CAPTION}", legend=legend)
        for axis in self._options.axes:
            if plot := self._create_plot(RETURN_METRIC, axis):
                figure = curve_figures.plot_mean_curves(plot)
                self._section.add_figure(f"comparison_{axis}", f"Return against {axis}", figure)
        metric = self._options.metric
        self._add_seed_scores(
            "final_returns" if metric == "final_return" else "scores",
            f"Each seed's {format_metric_name(metric)}",
            self._task.plotted_names,
        )

    def _add_ranking(self) -> None:
        """Add the seeds' scores of many configurations, in up to three figures side by side."""
        names = self._task.ranking[: _MAX_RANKING_FIGURES * _MAX_RANKING_FIGURE_ROWS]
        if not names:
            return
        self._section.start_group(
            f"Ranking by {format_metric_name(self._options.metric)}",
            f"Each figure has its own scale. {_SEED_SCORES_CAPTION}",
        )
        figure_count = math.ceil(len(names) / _MAX_RANKING_FIGURE_ROWS)
        for number, indices in enumerate(np.array_split(range(len(names)), figure_count), 1):
            heading = f"Ranks {indices[0] + 1} to {indices[-1] + 1}"
            self._add_seed_scores(f"ranking_{number}", heading, [names[index] for index in indices])

    def _add_seed_scores(self, file_name: str, heading: str, names: Sequence[str]) -> None:
        """Add a figure with a row for each function and, best first, each named configuration."""
        task = self._task
        scores = {name: task.scores[name] for name in task.ranking if name in names}
        if not scores:
            return
        function_results = self._get_function_results(self._options.metric)
        function_scores = {name: values.to_numpy() for name, values in function_results.items()}
        scores = function_scores | scores
        figure = figures.plot_intervals(
            {name: compute_mean_interval(values) for name, values in scores.items()},
            dict.fromkeys(scores, _GREY_ROW_STYLE) | self._styles,
            format_metric_name(self._options.metric),
            seed_scores=scores,
            reference_value=next((values.mean() for values in function_scores.values()), None),
        )
        self._section.add_figure(file_name, heading, figure)

    def _create_table(self, columns: Sequence[str]) -> Table:
        groups = {name: self._task.groups[name] for name in self._task.table_order}
        function_results = {function.name: function.results for function in self._functions}
        return create_summary_table(groups, function_results, columns, self._logs)

    def _add_results(self) -> None:
        section = self._section
        options = self._options
        info_columns = select_main_info_keys(get_info_columns(self._task.runs))
        section.start_group("Results")
        section.add_table(
            "summary",
            "Summary",
            self._create_table(options.columns or DEFAULT_COLUMNS),
            _CHOSEN_COLUMNS_CAPTION if options.columns else _SUMMARY_CAPTION,
        )
        chosen_info_columns = [name for name in options.columns if name.startswith(INFO_PREFIX)]
        sum_columns = [name for name in info_columns if name.endswith(SUM_SUFFIX)]
        for number, function in enumerate(self._functions, 1):
            section.add_table(
                f"function_{number}",
                f"Difference from {function.name}",
                function.create_difference_table(chosen_info_columns or sum_columns),
                _DIFFERENCE_CAPTION,
            )
        section.add_table(
            "pairs",
            f"Against {self._task.baseline}, in {format_metric_name(options.metric)}",
            self._task.create_baseline_table(),
            SIGNIFICANCE_CAPTION,
        )
        section.add_table("info", "Episode info", self._create_table(info_columns), _INFO_CAPTION)

    def _add_logged_metrics(self) -> None:
        """Add a small figure for each chosen or default metric, against the first axis."""
        task = self._task
        paths = task.runs.loc[task.runs["configuration"].isin(task.plotted_names), "path"]
        logged_metrics = self._logs.list_metrics(paths)
        metrics = self._options.plots or metric_selection.select_default_metrics(
            logged_metrics, self._options.metric
        )
        caption = self._describe_mean_curves()
        other_metrics = [name for name in logged_metrics if name not in (*metrics, RETURN_METRIC)]
        if other_metrics:
            caption += f" Plot others with --plot: {', '.join(other_metrics[:_MAX_LISTED_METRICS])}"
            caption += ", …" if len(other_metrics) > _MAX_LISTED_METRICS else "."
        self._section.start_group(
            "Metrics over training", caption, legend=self._styles, is_grid=True
        )
        for metric in metrics:
            if plot := self._create_plot(metric, self._options.axes[0]):
                figure = curve_figures.plot_mean_curves(plot)
                self._section.add_figure(f"metric_{metric}", metric, figure)
            elif self._options.plots:
                self._section.add_paragraph(f"None of these configurations has logged {metric}.")

    def _add_seed_curves(self) -> None:
        caption = _SEED_CURVES_CAPTION
        if self._band:
            caption += f" Bands show {self._band.description}."
        self._section.start_group("Each seed's return", caption)
        for axis in self._options.axes:
            if plot := self._create_plot(RETURN_METRIC, axis):
                figure = curve_figures.plot_seed_curves(plot)
                self._section.add_figure(f"curves_{axis}", f"Each seed against {axis}", figure)
