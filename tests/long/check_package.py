"""`make test-package`: a wheel, and an install from git, work outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_run_output

UV = os.environ.get("UV", "uv")


def run_checked(*args):
    subprocess.run([str(argument) for argument in args], check=True)


def build_wheel():
    run_checked("git", "clone", "--quiet", ROOT, "clone")
    run_checked(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", "dist", "clone")
    (wheel,) = Path("dist").glob("*.whl")
    return wheel


@pytest.mark.parametrize(("source", "python_version"), [("wheel", "3.15"), ("git", "3.14")])
def test_installed_package_trains_sweeps_and_reports(source, python_version, tmp_path, monkeypatch):
    requirement = build_wheel() if source == "wheel" else f"git+{ROOT.as_uri()}"
    run_checked(UV, "venv", "--quiet", "--python", python_version, "venv")
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    # These are the commands of docs/install.md. Outside the checkout, Box2D needs swig on the PATH.
    run_checked(UV, "pip", "install", "--quiet", "swig")
    run_checked(UV, "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", requirement)

    run_checked(
        "python", "-m", "hybrid_search.run", "algo=es_ppo", "env=cartpole", "hydra.run.dir=run"
    )
    assert read_run_output("run").summary["stop_reason"] == "target_return"
    sweep_overrides = ["seeds=1", "stop.max_iterations=1", "hydra.sweep.dir=sweep"]
    run_checked("hybrid-search", "sweep", "-cn", "es_cartpole", *sweep_overrides)
    run_checked("hybrid-search", "report", "run", "sweep")
    assert (tmp_path / "report/index.html").exists()
    run_checked("python", "-c", "import gymnasium; gymnasium.make('LunarLander-v3').reset()")
