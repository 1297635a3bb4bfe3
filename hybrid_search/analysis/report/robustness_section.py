"""The section for the robustness table that `hybrid-search eval --out` has written."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from hybrid_search.analysis.loading.choices import is_match
from hybrid_search.analysis.report.options import get_info_columns
from hybrid_search.analysis.report.page import Page
from hybrid_search.analysis.report.robustness_figure import draw_robustness
from hybrid_search.analysis.robustness_files import load_chosen_metrics
from hybrid_search.analysis.robustness_table import TABLE_CAPTION, to_display_tables


def _format_conclusion(table: pd.DataFrame) -> str:
    """State in how many conditions each policy has the highest mean return."""
    condition_count = table["condition"].nunique()
    scored_rows = table.dropna(subset="mean_return")
    if scored_rows.empty:
        return "Every evaluation failed."
    if table["policy"].nunique() == 1:
        worst_row = scored_rows.loc[scored_rows["mean_return"].idxmin()]
        return f"{worst_row['policy']} has its lowest mean return in {worst_row['condition']}."
    best_returns = scored_rows.groupby("condition")["mean_return"].transform("max")
    win_counts = scored_rows.loc[
        scored_rows["mean_return"] == best_returns, "policy"
    ].value_counts()
    (best_policy, win_count), *other_wins = win_counts.items()
    noun = "condition" if condition_count == 1 else "conditions"
    text = f"{best_policy} has the highest mean return in {win_count} of {condition_count} {noun}"
    return text + "".join(f", and {policy} in {count}" for policy, count in other_wins) + "."


def add_robustness_section(
    page: Page, directory: Path, table: pd.DataFrame, column_patterns: Sequence[str]
) -> None:
    """Add the figure and the tables of one evaluation.

    Args:
        page: The report.
        directory: The evaluation's output directory.
        table: The contents of its `robustness.csv`.
        column_patterns: The values of `--column`. If they match no `info` metric of the table, the
            evaluation's own choice is shown.
    """
    info_columns = get_info_columns(table)
    matches = [
        column
        for pattern in column_patterns
        for column in info_columns
        if is_match(column, pattern)
    ]
    metrics = list(dict.fromkeys(matches)) or load_chosen_metrics(directory)
    section = page.add_section(
        f"Robustness {directory}",
        f"robustness_{directory.absolute().name}",
        _format_conclusion(table),
    )
    section.add_figure("conditions", "Policies by condition", draw_robustness(table, metrics))
    for rows in to_display_tables(table, metrics):
        if "Mean return" in rows[0]:
            section.add_table("returns", "Returns", rows, TABLE_CAPTION)
        elif "Error" in rows[0]:
            section.add_table("errors", "Failed evaluations", rows, "")
        else:
            section.add_table("info", "Episode info", rows, "Means over the same episodes.")
