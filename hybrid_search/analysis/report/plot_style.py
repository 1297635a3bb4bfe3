"""The sizes, colours, axes, legends and file formats that all figures of the report share."""

import io
import itertools
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

COLUMN_WIDTH = 3.25
"""The width of one column in inches, in ICML's and most other two-column templates."""
PAGE_WIDTH = 6.75
"""The width of both columns in inches."""
MARKER_SIZE = 2.5
BAND_ALPHA = 0.17
REFERENCE_LINE_COLOR = "#555555"

# The Okabe–Ito palette, which suits the common kinds of colour blindness, and a purple.
_ALGORITHM_COLORS = {
    "ppo": "#0072b2",
    "es": "#e69f00",
    "es_ppo": "#009e73",
    "max_ppo": "#d55e00",
    "alt_ppo": "#cc79a7",
    "adaptive_ppo": "#000000",
    "pbt": "#56b4e9",
    "sac": "#7a4fb0",
}
_PALETTE = tuple(_ALGORITHM_COLORS.values())
_SVG_DASHES = {"-": "none", "--": "7 3", ":": "2 3", "-.": "9 3 2 3"}
_DASH_PATTERNS = tuple(_SVG_DASHES)

_RC_PARAMS: Any = {
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "legend.fontsize": 7,
    "text.parse_math": False,  # A dollar sign in a user's label must not start math text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "lines.linewidth": 1.3,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Embeds TrueType fonts.
}

_COLUMN_DPI = 300
_PAGE_DPI = 200
_MAX_LEGEND_COLUMNS = 4
_LEGEND_ROW_HEIGHT = 0.15
_LEGEND_PADDING = 0.06
# Widths in characters.
_LEGEND_WIDTH = 52
_LEGEND_HANDLE_WIDTH = 7
_LEGEND_LABEL_WIDTH = 48


class LineStyle(NamedTuple):
    """The colour and dash pattern that identify one configuration in all figures."""

    color: str
    dashes: str

    @property
    def svg_dashes(self) -> str:
        """The dash pattern as an SVG `stroke-dasharray`."""
        return _SVG_DASHES[self.dashes]


BACKGROUND_STYLE = LineStyle("#c4c4c4", "-")
"""The style of the configurations that a figure does not highlight."""


def use_report_style() -> AbstractContextManager[None]:
    """Return a context manager that applies the report's Matplotlib settings."""
    return matplotlib.rc_context(_RC_PARAMS)


def assign_line_styles(algorithms: Mapping[str, str]) -> dict[str, LineStyle]:
    """Give each configuration a distinct style, until the styles are exhausted.

    The first configuration of a built-in algorithm gets that algorithm's fixed colour.

    Args:
        algorithms: The algorithm of each configuration, by configuration name.
    """
    first_names: dict[str, str] = {}
    for name, algorithm in algorithms.items():
        first_names.setdefault(algorithm, name)
    fixed_styles = {
        name: LineStyle(_ALGORITHM_COLORS[algorithm], "-")
        for algorithm, name in first_names.items()
        if algorithm in _ALGORITHM_COLORS
    }
    all_styles = (LineStyle(color, dashes) for dashes in _DASH_PATTERNS for color in _PALETTE)
    free_styles = itertools.cycle(
        [style for style in all_styles if style not in fixed_styles.values()]
    )
    return {name: fixed_styles.get(name) or next(free_styles) for name in algorithms}


def assign_reference_styles(names: Iterable[str]) -> dict[str, LineStyle]:
    """Give each function baseline a dark grey line with a dash pattern of its own."""
    dash_patterns = itertools.cycle(_DASH_PATTERNS[1:])
    return {name: LineStyle(REFERENCE_LINE_COLOR, next(dash_patterns)) for name in names}


def create_figure(width: float, height: float) -> Figure:
    """Create a figure of a size in inches, without pyplot's global state."""
    return Figure((width, height), layout="constrained")


def render_figure(figure: Figure) -> dict[str, bytes]:
    """Return the figure as PNG and as PDF, by file extension."""
    dpi = _COLUMN_DPI if figure.get_figwidth() <= COLUMN_WIDTH else _PAGE_DPI
    contents = {}
    for extension in ("png", "pdf"):
        output = io.BytesIO()
        figure.savefig(output, format=extension, dpi=dpi)
        # The layout takes half of the time, so the second format reuses it.
        figure.set_layout_engine("none")
        contents[extension] = output.getvalue()
    return contents


def wrap_label(label: str, width: int) -> str:
    """Wrap a label to lines of `width` characters, and truncate it after three lines."""
    return "\n".join(textwrap.wrap(label, width, max_lines=3, placeholder=" …"))


def count_lines(text: str) -> int:
    """Return the number of lines in a wrapped label."""
    return text.count("\n") + 1


def add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend below the axes, in as many columns as fit, and enlarge the figure for it."""
    labels = [wrap_label(label, _LEGEND_LABEL_WIDTH) for label in handles]
    entry_width = _LEGEND_HANDLE_WIDTH + max(map(len, labels))
    column_count = max(1, min(_MAX_LEGEND_COLUMNS, _LEGEND_WIDTH // entry_width))
    line_counts = [count_lines(label) for label in labels]
    row_count = max(column.sum() for column in np.array_split(line_counts, column_count))
    legend_height = _LEGEND_ROW_HEIGHT * row_count + _LEGEND_PADDING
    figure.set_figheight(figure.get_figheight() + legend_height)
    legend_top = legend_height / figure.get_figheight()
    figure.set_layout_engine("constrained", rect=(0, legend_top, 1, 1 - legend_top))
    figure.legend(
        list(handles.values()),
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, legend_top),
        borderaxespad=0,
        ncols=column_count,
        columnspacing=1.2,
    )


def get_height_above_legend(figure: Figure) -> float:
    """Return the height in inches that a figure had before `add_legend`, until it is rendered."""
    layout_engine = figure.get_layout_engine()
    assert isinstance(layout_engine, ConstrainedLayoutEngine)
    *_, height_fraction = layout_engine.get()["rect"]
    return figure.get_figheight() * height_fraction + _LEGEND_PADDING / 2


def draw_reference_line(axes: Axes, x: float) -> None:
    """Draw a thin, dashed vertical line."""
    axes.axvline(x, color=REFERENCE_LINE_COLOR, linewidth=0.6, linestyle="--")


def format_count_axis(axes: Axes, *, log_scale: bool = False) -> None:
    """Set the grid, scale and tick labels for an x axis of steps, seconds or iterations."""
    axes.grid(visible=True)
    if log_scale:
        axes.set_xscale("log", nonpositive="mask")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.set_xlim(left=0)
    si_formatter = EngFormatter(sep="")
    axes.xaxis.set_major_formatter(lambda x, _: si_formatter(x) if x >= 1000 else f"{x:g}")
