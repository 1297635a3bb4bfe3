"""The formatting and escaping of numbers and tables."""

import pytest

from hybrid_search.analysis import tables
from hybrid_search.envs.info import SUM_SUFFIX


def test_numeric_column_has_one_precision():
    rows = [{"a": tables.Estimate(312.34, 300.0, 1324.68), "b": 7}, {"a": -0.0123, "b": 12000}]
    _, *body = tables.format_cells(tables.format_numeric_columns(rows))
    assert body == [["312.3 [300.0, 1,324.7]", "7"], ["0.0", "12,000"]]


def test_user_text_is_escaped_in_every_format():
    rows = [{"name": "=cmd|x_1 <b>$5 [a](b) \\end", "value": -1.5}]
    _, csv_row = tables.to_csv(rows).splitlines()
    assert csv_row.startswith("'=cmd")
    assert csv_row.endswith(",-1.5")
    assert r"| =cmd\|x_1 \<b>$5 [a\](b) \\end | -1.5 |" in tables.to_markdown(rows)
    expected_latex = r"x\_1 \textless{}b\textgreater{}\$5 {[}a{]}(b) \textbackslash{}end"
    assert expected_latex in tables.to_latex(rows)


@pytest.mark.parametrize(
    ("mean", "std", "expected_text"),
    [(0.955, 0.02, "0.955 ± 0.020"), (-176.31, 109.27, "-176.3 ± 109.3"), (0.0, None, "0.0")],
)
def test_format_return_keeps_three_significant_digits(mean, std, expected_text):
    assert tables.format_return(mean, std) == expected_text


def test_info_sums_are_printed_apart_from_last_step_values():
    assert tables.format_info({"cost": 0.0, f"cost{SUM_SUFFIX}": 12.0}).splitlines() == [
        "info at the last step: cost 0",
        "info summed over the episode: cost_sum 12",
    ]
