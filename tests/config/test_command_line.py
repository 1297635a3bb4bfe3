"""The output and the import cost of the entry points."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run_command
from sweep_helpers import run_sweep_command


def find_imported_modules(imports, candidates):
    """Return the text of the list of `candidates` that importing `imports` loads."""
    script = f"import sys, {imports}\nprint(sorted({candidates!r} & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


@pytest.mark.parametrize("override", ["algo.sigma2=0", "algo.sigam2=1", "env.id=Nope-v0", "seed"])
def test_invalid_command_prints_one_line_and_leaves_no_run_directory(override, tmp_path):
    process = run_command(override, "hydra.run.dir=run")
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1
    assert override.partition("=")[0] in process.stderr
    assert not (tmp_path / "run").exists()


def test_entry_points_import_no_heavy_library():
    heavy_libraries = {"torch", "numba", "optuna", "wandb", "matplotlib"}
    assert find_imported_modules("hybrid_search.run, hybrid_search.cli", heavy_libraries) == "[]"


def test_sweeper_imports_no_library_that_only_runs_or_reports_need():
    heavy_libraries = {"torch", "numba", "scipy.stats", "matplotlib"}
    assert find_imported_modules("hybrid_search.sweep.commands", heavy_libraries) == "[]"


def test_help_lists_the_algorithms_and_describes_the_settings(monkeypatch):
    monkeypatch.setenv("PW", "hunter2")
    output = run_command("--help", "algo=ppo", "env.kwargs.password=${oc.env:PW}").stdout
    assert "algo: adaptive_ppo, alt_ppo, erl, es, es_ppo, max_ppo, pbt, ppo, sac" in output
    assert re.search(r"^algo\.gamma=\S+ +Discount factor", output, re.MULTILINE)
    assert "${oc.env:PW}" in output
    assert "hunter2" not in output


def test_cfg_flag_prints_the_config_of_a_sweep_unless_it_lists_values():
    assert "name: es\n" in run_sweep_command("-m", "algo=es", "--cfg", "job").stdout
    process = run_sweep_command("-m", "algo=es,ppo", "--cfg", "job", exit_status=2)
    assert "algo=es,ppo lists several values" in process.stderr


def test_settings_page_is_up_to_date():
    page = (ROOT / "docs/reference/settings.md").read_text("utf-8")
    # A separate process has none of the algorithms that other tests register.
    command = [Path(sys.executable).with_name("hybrid-search"), "settings"]
    assert page == subprocess.check_output(command, encoding="utf-8"), "run `make settings-doc`"
