"""The contents of the section that compares configurations across tasks."""

from hybrid_search.analysis.report import figures
from hybrid_search.analysis.report.comparison import SIGNIFICANCE_CAPTION, select_banded_names
from hybrid_search.analysis.report.page import Section
from hybrid_search.analysis.report.plot_style import assign_line_styles
from hybrid_search.analysis.report.suite import NEUTRAL_PROBABILITY, SuiteComparison
from hybrid_search.analysis.tables import IMPROVEMENT_COLUMN


def fill_suite_section(section: Section, suite: SuiteComparison) -> None:
    """Add the figures and tables that compare configurations across tasks."""
    names = suite.plotted_names
    first_task = next(iter(suite.tasks.values()))
    styles = assign_line_styles(first_task.get_algorithms(names))
    section.add_figure(
        "iqm",
        "Normalized IQM",
        figures.plot_intervals(
            {name: suite.iqms[name] for name in names}, styles, "normalized IQM"
        ),
        "The mean of the middle half of all runs' normalized scores. The intervals in this section "
        "are 95% stratified bootstraps, which are too narrow with few seeds and tasks.",
    )
    summary_table = suite.create_summary_table()
    banded_names = select_banded_names(names, suite.ranking[0], suite.baseline)
    section.add_figure(
        "profiles",
        "Performance profiles",
        figures.plot_performance_profiles(
            {name: suite.scores[name] for name in names}, styles, banded_names
        ),
        "Higher is better at every score. Bands are 95% bootstrap intervals.",
    )
    probabilities = {
        row["Configuration"]: row[IMPROVEMENT_COLUMN]
        for row in summary_table
        if IMPROVEMENT_COLUMN in row and row["Configuration"] in names
    }
    if probabilities:
        x_label = f"P(improves on {suite.baseline})"
        section.add_figure(
            "improvement",
            "Probability of improvement",
            figures.plot_intervals(
                probabilities, styles, x_label, reference_value=NEUTRAL_PROBABILITY
            ),
            "On a random task, for a random seed of each configuration. Bands are 95% bootstrap "
            "intervals.",
        )
    section.start_group()
    section.add_table("summary", f"Against {suite.baseline}", summary_table, SIGNIFICANCE_CAPTION)
    section.add_table(
        "ranges",
        "Normalization",
        suite.create_range_table(),
        "Unless --range sets them, 0 is the untrained policy's return or else the worst run's "
        "score, and 1 is the best configuration's mean.",
    )
