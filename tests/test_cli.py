"""The `train`, `sweep` and `tune` commands, and the help of `hybrid-search`."""

import subprocess
import sys

import pytest
from helpers import QUICK_OVERRIDES, train_quickly
from sweep_helpers import check_exit_status, run_in_process

from hybrid_search import cli, run
from hybrid_search.storage.run_directory import RunDirectory


def run_cli(*arguments):
    return run_in_process(lambda: cli.main(arguments), arguments)


def test_help_lists_every_command_without_heavy_imports():
    script = (
        "import atexit, sys; from hybrid_search import cli\n"
        "atexit.register(lambda: print(sys.modules.keys() & {'hydra', 'numpy', 'pydantic'}))\n"
        "cli.main(['--help'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    for command in ("train", "sweep", "tune", "eval", "report"):
        assert f"\n    {command} " in output
    assert output.endswith("set()\n")


@pytest.mark.parametrize(
    ("command", "flags"), [("train", []), ("sweep", ["-m"]), ("tune", ["-cn", "tune"])]
)
def test_command_passes_its_arguments_to_the_hydra_entry_point(command, flags, monkeypatch):
    received_arguments = []
    monkeypatch.setattr(run, "main", lambda: received_arguments.extend(sys.argv[1:]))
    run_cli(command, "algo=es", "--cfg", "job")
    assert received_arguments == [*flags, "algo=es", "--cfg", "job"]


def test_train_command_equals_the_python_api_on_a_gymnasium_id():
    overrides = ["stop.max_iterations=1", "algo.population=4", "eval.episodes=1"]
    arguments = ["algo=es", "env=MountainCarContinuous-v0", "hydra.run.dir=run", *overrides]
    process = check_exit_status(run_cli("train", *arguments, *QUICK_OVERRIDES), 0)
    summary = RunDirectory("run").read_summary()
    assert f"total env steps: {summary['total_env_steps']:,} (training " in process.stdout

    api_summary = train_quickly("es", "MountainCarContinuous-v0", *overrides).summary
    assert api_summary["env"] == "MountainCarContinuous-v0"
    assert api_summary["final_return"] == summary["final_return"]
