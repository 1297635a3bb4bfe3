"""Fixtures for the report's tests."""

import pytest

from hybrid_search.analysis.report.page import Section


@pytest.fixture
def axes_by_figure(blank_figures, monkeypatch):
    """Collect the first axes of each figure that a report adds, by the figure's name."""
    collected_axes = {}
    add_figure = Section.add_figure

    def collect_axes(section, name, heading, figure, *args):
        collected_axes[name] = figure.axes[0]
        add_figure(section, name, heading, figure, *args)

    monkeypatch.setattr(Section, "add_figure", collect_axes)
    return collected_axes
