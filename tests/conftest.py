"""The environment variables, markers and fixtures that all tests use."""

import gc
import os
from pathlib import Path

import pytest

# These must be set before anything imports wandb, in this process or in a child process.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "support")
os.environ["OMP_NUM_THREADS"] = "1"
# Hydra and Numba create many short-lived objects, and each collection traverses a large heap.
gc.set_threshold(200_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch sees no GPU")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def blank_figures(monkeypatch):
    """Skip rendering, which takes most of a report's time, in tests of its text and tables."""
    monkeypatch.setattr(
        "hybrid_search.analysis.report.plot_style.render_figure", lambda figure: {"png": b""}
    )
