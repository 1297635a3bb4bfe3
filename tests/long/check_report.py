"""`make test-report`: compiles the tables with pdfLaTeX, and lays out the page in Chromium."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from written_runs import write_experiment, write_run

from hybrid_search import write_report

MEASUREMENT_PAGE = """<iframe src="report/index.html" width="{width}" height="800" onload="
const page = this.contentDocument.documentElement;
const broken = [...page.querySelectorAll('img')].filter(image => !image.naturalWidth).length;
const tops = [...page.querySelectorAll('img')].map(image => image.getBoundingClientRect().top);
const columns = tops.filter(top => Math.abs(top - tops[0]) < 1).length;
const overflow = page.scrollWidth - page.clientWidth;
document.title = `overflow ${{overflow}} broken ${{broken}} columns ${{columns}}`
"></iframe>"""
CHROMIUM_OPTIONS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-component-update",
    "--disable-sync",
    "--disable-background-networking",
    "--allow-file-access-from-files",
    "--dump-dom",
]


def test_every_table_compiles_with_pdflatex():
    for task in ("One-v0", "Two_&-v0"):
        write_experiment("runs", (-100, 150, 20, 90), task=task)
    write_run("runs/special_characters", [1], 1, env__kwargs={"name": "$_#%{ü}^~\\<σ²>東京"})
    write_run("runs/plain", [1], 1)
    write_report("runs", axes=[], rename={"es": "*[ES] σ² → 50% & 東"})
    table_paths = sorted(Path("report/tables").glob("*.tex"))
    assert len(table_paths) > 10
    body = "\n\n".join(path.read_text("utf-8") for path in table_paths)
    Path("all.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}", "utf-8"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "all.tex"], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stdout[-2000:]


@pytest.mark.parametrize("configuration_count", [1, 7, 100])
def test_page_fits_narrow_and_wide_viewports(configuration_count):
    write_experiment("runs", np.linspace(50, 200, configuration_count))
    write_report("runs")
    measurement_path = Path("measure.html").absolute()
    profile_option = f"--user-data-dir={Path.cwd()}/profile"
    for width, column_count in ((360, 1), (1400, 3)):
        measurement_path.write_text(MEASUREMENT_PAGE.format(width=width))
        process = subprocess.run(
            ["chromium", *CHROMIUM_OPTIONS, profile_option, measurement_path.as_uri()],
            capture_output=True,
            text=True,
        )
        title = re.search("<title>(.*)</title>", process.stdout)[1]
        assert title == f"overflow 0 broken 0 columns {column_count}"
