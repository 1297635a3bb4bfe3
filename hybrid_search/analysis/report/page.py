"""The report's HTML page, and the separate files for its figures and tables."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from hybrid_search.analysis import tables
from hybrid_search.analysis.report import plot_style
from hybrid_search.errors import ConfigError
from hybrid_search.storage.files import translate_write_errors

BRACKETS_CAPTION = "Brackets are 95% confidence intervals of the mean over seeds."

_MAX_DISPLAYED_ROWS = 100
_MAX_UNCOLLAPSED_ROWS = 16
_COLLAPSED_ROWS = 12
_MAX_SLUG_LENGTH = 80
_TITLE_TAG = b"<title>hybrid-search report</title>"
_TITLE_SEARCH_BYTES = 1000


def _reserve_slug(name: str, used_slugs: set[str]) -> str:
    """Convert a name to a part of a file name that is not in `used_slugs`, and add it there."""
    slug = re.sub(r"[^A-Za-z0-9-]+", "_", name)[-_MAX_SLUG_LENGTH:].strip("_")
    # Slugs are compared in lower case, because some file systems ignore case.
    while slug.lower() in used_slugs:
        slug = f"{slug}_{len(used_slugs) + 1}"
    used_slugs.add(slug.lower())
    return slug


@dataclass(frozen=True, kw_only=True)
class _Block:
    """A paragraph, figure or table, with the fields that `report.html` reads."""

    caption: str
    heading: str = ""
    image: str = ""
    width: float = 0
    height: float = 0
    cells: Sequence[Sequence[str]] = ()
    numeric_mask: Sequence[bool] = ()

    @property
    def visible_row_count(self) -> int:
        """The number of a table's rows that the page shows until the reader expands it."""
        row_count = len(self.cells[1:])
        return row_count if row_count <= _MAX_UNCOLLAPSED_ROWS else _COLLAPSED_ROWS

    @cached_property
    def interval_mask(self) -> list[bool]:
        """For each column, whether it has intervals, which the page aligns in their own cells."""
        return [
            is_numeric and any(" [" in row[index] for row in self.cells[1:])
            for index, is_numeric in enumerate(self.numeric_mask)
        ]


@dataclass(frozen=True, kw_only=True)
class _Group:
    """Blocks that the page places side by side as far as they fit. See `Section.start_group`."""

    heading: str = ""
    caption: str = ""
    legend: Mapping[str, plot_style.LineStyle] | None = None
    is_grid: bool = False
    blocks: list[_Block] = field(default_factory=list)


class Section:
    """A part of the page, for one task, one sweep, or all tasks together.

    Args:
        title: The heading.
        slug: The section's anchor, and the prefix of its files' names.
        conclusion: The main result, which is shown first.
        warnings: Caveats, which are shown below the conclusion.

    Attributes:
        groups: The contents, in order.
        files: The contents of the figure and table files, by path relative to the report.
    """

    def __init__(self, title: str, slug: str, conclusion: str, warnings: Iterable[str]) -> None:
        self.title = title
        self.slug = slug
        self.conclusion = conclusion
        self.warnings = list(warnings)
        self.groups = [_Group()]
        self.files: dict[str, bytes] = {}
        self._figure_names: set[str] = set()

    def _add_files(self, directory_name: str, name: str, contents: Mapping[str, bytes]) -> None:
        for extension, content in contents.items():
            self.files[f"{directory_name}/{self.slug}_{name}.{extension}"] = content

    def start_group(
        self,
        heading: str = "",
        caption: str = "",
        *,
        legend: Mapping[str, plot_style.LineStyle] | None = None,
        is_grid: bool = False,
    ) -> None:
        """Start a new row of the page for the following blocks. An empty group is omitted.

        Args:
            heading: The text above the blocks.
            caption: The text below the blocks.
            legend: The style of each label. The page shows it once, instead of the figures' own
                legends, which remain in their files.
            is_grid: Whether the blocks are small figures of equal size.
        """
        self.groups.append(_Group(heading=heading, caption=caption, legend=legend, is_grid=is_grid))

    def add_paragraph(self, text: str) -> None:
        """Append plain text."""
        self.groups[-1].blocks.append(_Block(caption=text))

    def add_figure(self, name: str, heading: str, figure: Figure, caption: str = "") -> None:
        """Append a figure, which is also saved as `figures/SLUG_NAME.png` and `.pdf`.

        Args:
            name: The end of the file names.
            heading: The text above the figure.
            figure: The figure.
            caption: The text below the figure.
        """
        height = figure.get_figheight()
        if self.groups[-1].legend:
            height = plot_style.get_height_above_legend(figure)
        contents = plot_style.render_figure(figure)
        self._add_files("figures", _reserve_slug(name, self._figure_names), contents)
        self.groups[-1].blocks.append(
            _Block(
                heading=heading,
                image=base64.b64encode(contents["png"]).decode(),
                width=figure.get_figwidth(),
                height=round(height, 3),
                caption=caption,
            )
        )

    def add_table(self, name: str, heading: str, table: tables.Table, caption: str) -> None:
        """Append a table, which is also saved as `tables/SLUG_NAME.csv`, `.md` and `.tex`.

        An empty table is omitted, and the page shows only the first rows of a long one.

        Args:
            name: The end of the file names.
            heading: The text above the table.
            table: The rows.
            caption: The text below the table.
        """
        if not table:
            return
        formatted_table = tables.format_numeric_columns(table)
        contents = {
            "csv": tables.to_csv(table).encode(),
            "md": tables.to_markdown(formatted_table).encode(),
            "tex": tables.to_latex(formatted_table).encode(),
        }
        self._add_files("tables", name, contents)
        if len(table) > _MAX_DISPLAYED_ROWS:
            caption += f" All {len(table):,} rows are in tables/{self.slug}_{name}.csv."
        header, *body = tables.format_cells(formatted_table)
        self.groups[-1].blocks.append(
            _Block(
                heading=heading,
                cells=[header, *body[:_MAX_DISPLAYED_ROWS]],
                numeric_mask=tables.get_numeric_column_mask(formatted_table),
                caption=caption,
            )
        )


class Page:
    """A report under construction. No file is written before `write_files`.

    Args:
        output_directory: The directory for `index.html`, `figures/` and `tables/`.

    Raises:
        ConfigError: If the directory has an `index.html` that is not a report.
    """

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._index_path = output_directory / "index.html"
        self._sections: list[Section] = []
        self._slugs: set[str] = set()
        self._check_no_conflicting_files([self._index_path])

    def _check_no_conflicting_files(self, paths: Iterable[Path]) -> None:
        """Allow existing files to be overwritten only if `index.html` is an earlier report."""
        if self._index_path.is_file():
            page_start = self._index_path.read_bytes()[:_TITLE_SEARCH_BYTES]
            if _TITLE_TAG in page_start:
                return
        for path in paths:
            if path.exists():
                raise ConfigError(
                    f"{path} exists and is not part of a report. "
                    "Choose another directory with --out."
                )

    def add_section(
        self, title: str, name: str, conclusion: str, warnings: Iterable[str] = ()
    ) -> Section:
        """Append an empty section, whose slug is derived from `name`, and return it."""
        section = Section(title, _reserve_slug(name, self._slugs), conclusion, warnings)
        self._sections.append(section)
        return section

    def write_files(self, run_count: int, warnings: Sequence[str]) -> Path:
        """Write the page and the files of all sections.

        Args:
            run_count: The number of runs, for the footer.
            warnings: Caveats that concern the whole report.

        Returns:
            The path of `index.html`.

        Raises:
            ConfigError: If a file would be overwritten that is not part of a report.
        """
        source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, trim_blocks=True)
        html = template.render(sections=self._sections, run_count=run_count, warnings=warnings)
        # The page is written first, because it marks the other files as part of a report.
        files = {self._index_path: html.encode()}
        for section in self._sections:
            files |= {self._output_directory / name: data for name, data in section.files.items()}
        self._check_no_conflicting_files(files)
        for path, content in files.items():
            with translate_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return self._index_path
