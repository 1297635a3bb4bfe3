"""`hybrid-search report`: loads runs, compares them, and writes the page."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from hybrid_search._utils.imports import is_function_reference
from hybrid_search.analysis.loading.choices import expand_patterns
from hybrid_search.analysis.loading.logs import MetricLogs
from hybrid_search.analysis.loading.results import RunCollection, StrPath
from hybrid_search.analysis.report.comparison import TaskComparison
from hybrid_search.analysis.report.function_baselines import TaskBaselines, evaluate_functions
from hybrid_search.analysis.report.metric_selection import to_logged_name
from hybrid_search.analysis.report.options import ReportOptions
from hybrid_search.analysis.report.page import Page
from hybrid_search.analysis.report.plot_style import use_report_style
from hybrid_search.analysis.report.robustness_section import add_robustness_section
from hybrid_search.analysis.report.sources import FunctionSource, ReportSources
from hybrid_search.analysis.report.suite import SuiteComparison
from hybrid_search.analysis.report.suite_section import fill_suite_section
from hybrid_search.analysis.report.summary_table import select_columns
from hybrid_search.analysis.report.sweep_section import fill_sweep_section
from hybrid_search.analysis.report.sweep_view import SweepView, load_sweep_views
from hybrid_search.analysis.report.task_section import TaskSectionBuilder
from hybrid_search.analysis.robustness_files import load_robustness_table
from hybrid_search.errors import StorageError


def write_report(
    *sources: StrPath | FunctionSource,
    out: StrPath = "report",
    show: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    baseline: str | None = None,
    metric: str = "final_return",
    lower_is_better: bool = False,
    ranges: Mapping[str, Sequence[float]] | None = None,
    axes: Sequence[str] = ("steps", "seconds"),
    plots: Sequence[str] = (),
    band: str = "ci",
    columns: Sequence[str] = (),
    wrap_functions: bool = False,
    env_factory: Callable[..., Any] | None = None,
) -> Path:
    """Write an HTML report that compares all runs under the directories.

    Args:
        *sources: Run or sweep directories, output directories of `evaluate`, or directories that
            contain them at any depth. A function, or its `module:function` reference, is evaluated
            on each run's final episodes and shown as a baseline.
        out: The output directory.
        show: The labels of the configurations to include, in order. `*` is a wildcard. The default
            is all configurations.
        rename: A display name for each of some configurations and functions.
        baseline: The configuration against which the others are tested. The default is `ppo`, the
            defaults of a tuning sweep, or else the first configuration.
        metric: The column of `load_results` by which configurations are compared.
        lower_is_better: Whether lower values of an `info.NAME` metric are better.
        ranges: For some tasks, the two scores that are normalized to 0 and 1.
        axes: The x axes of the learning curves: any of `steps`, `seconds` and `iterations`.
        plots: The logged metrics to plot against the first axis, such as `entropy` or
            `eval_info/cost_sum`. `*` is a wildcard. The default is the env's `info` metrics, the
            metrics of your callbacks and algorithms, and a few diagnostics.
        band: The error band of the curves: `ci` (95% confidence interval), `se` (standard error),
            `std` (standard deviation), `iqr` (interquartile range), `range` or `none`.
        columns: The columns of the summary table: results, `info.NAME` values, logged metrics and
            settings. `*` is a wildcard. The default is the returns, costs and success counts.
        wrap_functions: Whether function baselines act in the env with the runs' `env.wrappers`.
        env_factory: For function baselines, the factory of runs that were trained on one.

    Returns:
        The path of the page, `index.html` in `out`.

    Raises:
        ConfigError: If a directory contains no runs, an option is invalid for the runs, or a file
            in `out` would be overwritten that is not part of a report.
        HybridSearchError: If a function fails on every task.
    """
    if baseline and is_function_reference(baseline):
        sources = (*sources, baseline)
    inputs = ReportSources(sources)
    options = ReportOptions(
        show=_to_list(show),
        rename=rename or {},
        baseline=None if baseline in inputs.functions else baseline,
        metric=metric,
        lower_is_better=lower_is_better,
        ranges=ranges or {},
        axes=_to_list(axes),
        plots=_to_list(plots),
        band=band,
        columns=_to_list(columns),
        wrap_functions=wrap_functions,
        env_factory=env_factory,
        robustness_labels=_list_robustness_labels(inputs.robustness_paths),
    )
    page = Page(Path(out))
    run_count = 0
    load_errors = []
    with use_report_style():
        if inputs.run_roots or not inputs.robustness_paths:
            collection = RunCollection(inputs.run_roots)
            run_count = len(collection.runs)
            load_errors += _add_run_sections(page, collection, inputs.functions, options)
        load_errors += _add_robustness_sections(page, inputs.robustness_paths, options)
    return page.write_files(run_count, [f"Skipped: {error}" for error in load_errors])


def _add_run_sections(
    page: Page,
    collection: RunCollection,
    functions: Mapping[str, FunctionSource],
    options: ReportOptions,
) -> list[str]:
    """Add the sections about runs and sweeps, and return the errors of the unreadable ones."""
    sweeps = load_sweep_views(collection.runs)
    comparisons = _compare_tasks(collection, sweeps.views, list(functions), options)
    logs = MetricLogs(collection.runs)
    options = _expand_wildcards(options, comparisons, logs)
    baselines = evaluate_functions(functions, comparisons, options)
    _add_suite_section(page, collection, comparisons, options)
    _add_task_sections(page, collection, comparisons, baselines, logs, options)
    _add_sweep_sections(page, sweeps.views)
    return [*collection.load_errors.values(), *sweeps.errors]


def _list_robustness_labels(paths: Sequence[Path]) -> list[str]:
    labels = []
    for path in paths:
        with suppress(StorageError):  # `_add_robustness_sections` reports it.
            labels += load_robustness_table(path)["policy"].unique().tolist()
    return labels


def _add_robustness_sections(
    page: Page, paths: Sequence[Path], options: ReportOptions
) -> list[str]:
    """Add a section for each `robustness.csv`, and return the errors of the unreadable ones."""
    load_errors = []
    for path in paths:
        try:
            table = load_robustness_table(path)
        except StorageError as error:
            load_errors.append(str(error))
            continue
        for column in ("policy", "baseline"):
            table[column] = table[column].map(options.get_display_name)
        add_robustness_section(page, path.parent, table, options.columns)
    return load_errors


def _to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _expand_wildcards(
    options: ReportOptions, comparisons: Mapping[str, TaskComparison], logs: MetricLogs
) -> ReportOptions:
    """Replace the patterns in `plots` and `columns` by the names that they match in any task."""
    runs = pd.concat([comparison.runs for comparison in comparisons.values()])
    if options.plots:
        patterns = map(to_logged_name, options.plots)
        plots = expand_patterns("logged metric", patterns, logs.list_metrics(runs["path"]))
        options = dataclasses.replace(options, plots=plots)
    if options.columns:
        options = dataclasses.replace(options, columns=select_columns(options.columns, runs, logs))
    return options


def _compare_tasks(
    collection: RunCollection,
    sweeps: Sequence[SweepView],
    function_names: Sequence[str],
    options: ReportOptions,
) -> dict[str, TaskComparison]:
    """Return a comparison for each task that has a selected run, by task name."""
    results = collection.results
    unpaired_paths = [str(run.path) for sweep in sweeps for run in sweep.unpaired_runs]
    selected_runs = options.select_runs(
        results[~results["path"].isin(unpaired_paths)], function_names
    )
    comparisons = {}
    for task in collection.tasks:
        task_runs = selected_runs[selected_runs["task"] == task.name]
        if len(task_runs):
            comparisons[task.name] = TaskComparison(task_runs, options)
    return comparisons


def _add_suite_section(
    page: Page,
    collection: RunCollection,
    comparisons: Mapping[str, TaskComparison],
    options: ReportOptions,
) -> None:
    """Add the comparison across tasks, if several tasks share a configuration."""
    curves = collection.read_curves()
    untrained_means = curves[curves["env_steps"] == 0].groupby("task")["value"].mean()
    untrained_returns = {str(task_name): mean for task_name, mean in untrained_means.items()}
    suite = SuiteComparison(comparisons, untrained_returns, options)
    if len(suite.tasks) > 1 and suite.shared_names:
        section = page.add_section(
            "All tasks", "all_tasks", suite.format_conclusion(), suite.iter_warnings()
        )
        fill_suite_section(section, suite)


def _add_task_sections(
    page: Page,
    collection: RunCollection,
    comparisons: Mapping[str, TaskComparison],
    baselines: Mapping[str, TaskBaselines],
    logs: MetricLogs,
    options: ReportOptions,
) -> None:
    configurations_by_path = {str(run.path): run.configuration for run in collection.runs}
    for task in collection.tasks:
        comparison = comparisons.get(task.name)
        if comparison:
            functions, function_warnings = baselines[task.name]
            warnings = [*comparison.iter_warnings(), *task.warnings, *function_warnings]
            sentences = [comparison.format_conclusion()]
            sentences += [function.format_conclusion() for function in functions]
            section = page.add_section(task.name, task.name, " ".join(sentences).strip(), warnings)
            builder = TaskSectionBuilder(section, comparison, functions, logs, options)
            builder.fill_section(configurations_by_path)


def _add_sweep_sections(page: Page, sweeps: Sequence[SweepView]) -> None:
    """Add a section for each sweep that varies more than the seed."""
    for sweep in sweeps:
        if sweep.swept_keys:
            section = page.add_section(
                f"Sweep {sweep.path}",
                f"sweep_{sweep.path.name}",
                sweep.format_conclusion(),
                sweep.notices,
            )
            fill_sweep_section(section, sweep)
