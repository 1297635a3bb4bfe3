"""Formats numbers, and tables as CSV, Markdown, LaTeX and aligned text.

Each format escapes user-supplied text, so that it is never interpreted as markup or a formula.
The module imports no third-party package, because the CLI loads it at start-up.
"""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hybrid_search._utils.info_keys import SUM_SUFFIX, split_info_key

type Table = Sequence[Mapping[str, Any]]
"""A sequence of rows, each of which maps column names to cells."""

IMPROVEMENT_COLUMN = "P(improvement)"
P_VALUE_COLUMN = "Corrected p"

_INFO_TITLES = {
    "": "info at the last step",
    SUM_SUFFIX: "info summed over the episode",
}
_FIXED_COLUMN_DECIMALS = {IMPROVEMENT_COLUMN: 2, P_VALUE_COLUMN: 4}
_MAX_DECIMALS = 6
_MIN_GROUPED_MAGNITUDE = 1000
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MARKDOWN_SYNTAX = re.compile(r"[\\|*`<&]|\](?=[(\[])|\b_|_\b")
_MINUS_SIGN = re.compile(r"(?<![e\w])-(?=\d)")
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "σ": r"$\sigma$",
        "²": r"$^2$",
        "×": r"$\times$",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        **{character: "\\" + character for character in "&%$#_{}"},
    }
)


class Estimate(NamedTuple):
    """A point estimate with its confidence interval.

    Attributes:
        value: The estimate, as a scalar or an array.
        low: The lower bound, or NaN if there are too few samples for an interval.
        high: The upper bound, or NaN likewise.
    """

    value: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        """Format a scalar estimate as `value [low, high]`, with four significant digits."""
        value, low, high = (format_cell(float(number)) for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"

    def format_fixed(self, decimals: int) -> str:
        """Format a scalar estimate as `value [low, high]`, with `decimals` decimal digits."""
        value, low, high = (_format_fixed(number, decimals) for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


class FormattedNumber(str):
    """A cell that was numeric before formatting, and is therefore aligned to the right."""


def _format_fixed(number: float, decimals: int) -> str:
    """Use fixed-point notation, or scientific notation beyond `_MAX_DECIMALS` decimals."""
    if decimals > _MAX_DECIMALS:
        return f"{number:.2e}"
    return f"{number:z,.{decimals}f}"


def get_decimal_count(numbers: Iterable[float], significant_digits: int = 4) -> int:
    """Return the number of decimals with which to print a column of numbers.

    Args:
        numbers: The column. Non-finite entries are ignored.
        significant_digits: The digits to give the largest magnitude. A magnitude below 10 gets
            one fewer.
    """
    max_magnitude = max((abs(number) for number in numbers if math.isfinite(number)), default=0)
    exponent = math.floor(math.log10(max_magnitude)) if max_magnitude else 0
    if exponent < 1:
        significant_digits -= 1
    return max(0, significant_digits - 1 - exponent)


def _get_column_decimals(column: str, cells: Sequence[float | Estimate]) -> int:
    if all(isinstance(cell, int) for cell in cells):
        return 0
    if column in _FIXED_COLUMN_DECIMALS:
        return _FIXED_COLUMN_DECIMALS[column]
    return get_decimal_count(
        float(cell.value if isinstance(cell, Estimate) else cell) for cell in cells
    )


def format_numeric_columns(table: Table) -> Table:
    """Format all numbers of each column with one precision, and drop empty columns.

    Returns:
        A copy of the table in which numbers and estimates are `FormattedNumber` strings.
    """
    filled_columns = {column for row in table for column, cell in row.items() if cell is not None}
    rows = [{column: row[column] for column in row if column in filled_columns} for row in table]
    for column in filled_columns:
        numeric_rows = [row for row in rows if isinstance(row.get(column), int | float | Estimate)]
        decimals = _get_column_decimals(column, [row[column] for row in numeric_rows])
        for row in numeric_rows:
            cell = row[column]
            if isinstance(cell, Estimate):
                row[column] = FormattedNumber(cell.format_fixed(decimals))
            else:
                row[column] = FormattedNumber(_format_fixed(cell, decimals))
    return rows


def get_numeric_column_mask(table: Table) -> list[bool]:
    """Return, for each column, whether it contains a `FormattedNumber`."""
    return [
        any(isinstance(row.get(column), FormattedNumber) for row in table)
        for column in get_columns(table)
    ]


def get_columns(table: Table) -> list[str]:
    """Return the column names of all rows, in order of first occurrence."""
    return list(dict.fromkeys(column for row in table for column in row))


def format_cell(value: Any) -> str:
    """Format a value on one line: a float with four significant digits, and None as empty."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= _MIN_GROUPED_MAGNITUDE else f"{value:.4g}"
    return " ".join(str(value).split())


def format_return(mean: float, std: float | None = None) -> str:
    """Format an episode return with at least one decimal and three significant digits.

    Args:
        mean: The mean return.
        std: Its standard deviation, which is appended with the same precision.
    """
    decimals = 1
    if math.isfinite(mean) and mean:
        decimals = max(1, 2 - math.floor(math.log10(abs(mean))))
    format_spec = f".{decimals}f" if decimals <= _MAX_DECIMALS else ".3g"
    if std is None:
        return f"{mean:{format_spec}}"
    return f"{mean:{format_spec}} ± {std:{format_spec}}"


def format_info(info_means: Mapping[str, float]) -> str:
    """Format the means of an env's numeric `info`, with a line for last values and one for sums."""
    sections: dict[str, list[str]] = {title: [] for title in _INFO_TITLES.values()}
    for key, mean in info_means.items():
        _, suffix = split_info_key(key, info_means)
        if suffix in _INFO_TITLES:
            sections[_INFO_TITLES[suffix]].append(f"{key} {format_cell(mean)}")
    return "\n".join(
        f"{title}: {', '.join(entries)}" for title, entries in sections.items() if entries
    )


def format_cells(table: Table) -> list[list[str]]:
    """Return the table as a grid of strings whose first row is the header."""
    columns = get_columns(table)
    body = [[format_cell(row.get(column)) for column in columns] for row in table]
    return [columns, *body]


def _escape_formula(value: Any) -> Any:
    """Quote text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value


def unescape_formula(text: str) -> str:
    """Invert the quoting that `to_csv` applies to a formula."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_PREFIXES) else text


def _expand_estimates(row: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `Estimate` by three columns: `NAME`, `NAME low` and `NAME high`."""
    expanded_row = {}
    for column, cell in row.items():
        if not isinstance(cell, Estimate):
            expanded_row[column] = cell
            continue
        for suffix, number in (("", cell.value), (" low", cell.low), (" high", cell.high)):
            expanded_row[column + suffix] = None if math.isnan(number) else float(number)
    return expanded_row


def to_csv(table: Table) -> str:
    """Return the table as CSV at full precision, with three columns for each `Estimate`."""
    rows = [_expand_estimates(row) for row in table]
    columns = get_columns(rows)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(_escape_formula, columns))
    for row in rows:
        writer.writerow(_escape_formula(row.get(column)) for column in columns)
    return output.getvalue()


def _format_markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in cells) + " |"


def to_markdown(table: Table) -> str:
    """Return the table as a Markdown pipe table."""
    header, *body = map(_format_markdown_row, format_cells(table))
    separator = "|" + " --- |" * len(get_columns(table))
    return "\n".join([header, separator, *body]) + "\n"


def _is_latin(character: str) -> bool:
    """Return whether the character is printable ASCII or an accented letter of Latin-1."""
    has_ascii_base = " " <= unicodedata.normalize("NFD", character)[0] <= "~"
    return character == "ß" or (has_ascii_base and character <= "ÿ")


def _escape_latex(cell: str, *, is_numeric: bool) -> str:
    # pdfLaTeX aborts on a character that its fonts lack, so its code point is printed instead.
    escaped_cell = "".join(
        character if _is_latin(character) else rf"\texttt{{U+{ord(character):04X}}}"
        for character in cell.translate(_LATEX_ESCAPES)
    )
    return _MINUS_SIGN.sub("$-$", escaped_cell) if is_numeric else escaped_cell


def to_latex(table: Table) -> str:
    """Return the table as a LaTeX `tabular` that pdfLaTeX compiles without extra packages."""
    numeric_mask = get_numeric_column_mask(table)

    def format_row(cells: Sequence[str]) -> str:
        escaped_cells = (
            _escape_latex(cell, is_numeric=is_numeric)
            for cell, is_numeric in zip(cells, numeric_mask, strict=True)
        )
        return " & ".join(escaped_cells) + r" \\"

    header, *body = map(format_row, format_cells(table))
    alignment = "".join("r" if is_numeric else "l" for is_numeric in numeric_mask)
    begin = r"\begin{tabular}{" + alignment + "}"
    lines = [begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def to_text(table: Table) -> str:
    """Return the table as left-aligned plain text."""
    rows = format_cells(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
