"""Functions that run a sweep in the directory `sweep` and read its results."""

import csv
import io
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import optuna
from helpers import run_command

from hybrid_search import cli, run
from hybrid_search.sweep.plugins import SearchPath

SWEEP_DIRECTORY = Path("sweep")
TINY_OVERRIDES = ["stop.max_iterations=3", "eval.final_episodes=2", "hydra.sweep.dir=sweep"]
TINY_RUN_OVERRIDES = [override for override in TINY_OVERRIDES if not override.startswith("hydra.")]


def read_results(directory=SWEEP_DIRECTORY):
    """Return the rows of the sweep's `results.csv`."""
    with Path(directory, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_comparable_results(directory=SWEEP_DIRECTORY):
    """Return `read_results` without the totals, which depend on restarts and on timing."""
    return [
        {column: cell for column, cell in row.items() if not column.endswith("total_env_steps")}
        for row in read_results(directory)
    ]


def load_study_trials(directory=SWEEP_DIRECTORY):
    """Return the Optuna trials in the sweep's `study.db`."""
    return optuna.load_study(study_name="sweep", storage=f"sqlite:///{directory}/study.db").trials


def find_summary_files():
    """Return the `summary.json` of each finished run, without the holdout runs."""
    return sorted(SWEEP_DIRECTORY.glob("trial-*/seed-*/summary.json"))


def get_run_path(trial_number, seed):
    return SWEEP_DIRECTORY / f"trial-{int(trial_number):04d}" / f"seed-{seed}"


def check_exit_status(process, expected_status):
    """Assert that a completed process has the status and printed no traceback, and return it."""
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def run_in_process(main, args):
    """Call `main` as a command. Its workers come from a fork server that has imported torch."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    exit_status = 0
    with (
        mock.patch.object(sys, "argv", ["run", *args]),
        mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]),
        mock.patch.object(run, "configure_process"),
        mock.patch.object(SearchPath, "config_file_sources", []),
        mock.patch.object(logging.root, "handlers", []),
        mock.patch.dict(os.environ),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            exit_status = system_exit.code
    return subprocess.CompletedProcess(args, exit_status, stdout.getvalue(), stderr.getvalue())


def run_sweep_command(*args, exit_status=0, env=None):
    """Run `hybrid_search.run`: in this process, or in a new one with the variables `env`."""
    process = run_command(*args, env=env) if env else run_in_process(run.main, args)
    return check_exit_status(process, exit_status)


def run_resume_command(*args, exit_status=0):
    """Run `hybrid-search resume` in this process."""
    process = run_in_process(lambda: cli.main(["resume", *args]), args)
    return check_exit_status(process, exit_status)
