"""`load_results`, `load_curves`, and the display of results in a notebook."""

from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, get_small_overrides, train_quickly
from nbclient import NotebookClient
from written_runs import write_run

from hybrid_search import load_curves, load_results
from hybrid_search.analysis.status import format_status
from hybrid_search.errors import ConfigError


def test_results_and_curves_match_run_files():
    overrides = ["env.id=rich_envs:MaskedChoice-v0", "stop.max_iterations=3", "seed=4"]
    result = train_quickly("ppo", "gym", *get_small_overrides("ppo"), *overrides, run_dir="runs/a")
    summary = result.summary

    (row,) = load_results("runs").to_dict("records")
    assert (row["state"], row["seed"], row["algo.name"]) == ("finished", 4, "ppo")
    assert row["final_return"] == summary["final_return"]
    assert row["seconds"] == summary["train_seconds"]
    assert summary["info"]
    assert {name: row[f"info.{name}"] for name in summary["info"]} == summary["info"]

    curves = load_curves("runs", metrics=["eval_return", "entropy"]).groupby("metric")
    expected_returns = [result.metrics[0]["untrained_return"]]
    expected_returns += [row["eval_return"] for row in result.metrics if "eval_return" in row]
    expected_steps = [row["env_steps"] for row in result.metrics]
    assert curves.get_group("eval_return")["value"].tolist() == expected_returns
    assert curves.get_group("entropy")["env_steps"].tolist() == expected_steps
    with pytest.raises(ConfigError, match="unknown logged metric 'entropie'"):
        load_curves("runs", metrics="entropie")

    assert "<img" in result._repr_html_()
    assert "max_iterations" in result._repr_html_()


def test_results_have_a_row_for_runs_in_every_state():
    write_run("runs/a", [1], 7)
    write_run("runs/duplicate", [1], 7)
    write_run("runs/failed", [], seed=1, failure="it diverged\n\nTraceback")
    write_run("runs/stopped", [1, 2], seed=2, stop__max_iterations=8)
    write_run("runs/truncated", [1], 1, seed=3)
    Path("runs/truncated/summary.json").write_text("{")
    results = load_results("runs").set_index("path").sort_index()
    assert results["state"].tolist() == ["finished", "finished", "failed", "stopped", "damaged"]
    assert results["is_repeat"].tolist() == [False, True, False, False, False]
    assert results["failure"]["runs/failed"] == "it diverged"
    assert results["env_steps"]["runs/stopped"] == 200


def test_return_auc_holds_each_evaluation_from_untrained_to_final_return():
    write_run("runs/long", [10, 20, 30, 40], 40, untrained_return=2)
    write_run("runs/short", [90], 80, "ppo", untrained_return=4)
    results = load_results("runs").set_index("path")
    assert results["return_auc"]["runs/long"] == (2 + 10 + 20 + 30) / 4
    assert results["return_auc"]["runs/short"] == (4 + 3 * 80) / 4
    assert results["early_return"].to_dict() == {"runs/long": 2, "runs/short": 4}


@pytest.mark.slow
def test_example_notebook_runs(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    display_data = [output["data"] for output in outputs if "data" in output]
    assert sum("<img" in data.get("text/html", "") for data in display_data) == 2
    assert any("image/png" in data for data in display_data)
    assert any("100%|" in output.get("text", "") for output in outputs)
    assert "finished" in format_status(Path("tour/tuned")).splitlines()[0]
    assert list(Path("tour/report/figures").glob("*_rungs.pdf"))
