"""Processes that die, hang or lose their output, and unusual machine configurations."""

import errno
import fcntl
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from helpers import (
    QUICK_OVERRIDES,
    get_small_overrides,
    read_run_output,
    run_command,
    start_command,
    train_quickly,
    wait_until,
)

from hybrid_search._utils.worker_main import _RequestHandler
from hybrid_search.errors import DirectoryLockedError, EnvError, InfrastructureError
from hybrid_search.storage.locking import lock_directory
from hybrid_search.storage.run_directory import RunDirectory

FAILING_ENV_OVERRIDES = [
    "env.id=awkward_envs:FailureInjector-v0",
    *get_small_overrides("ppo"),
    "stop.max_iterations=30",
]
FAILURE_MODE_PATH = Path("failure_mode")
RUN_DIRECTORY = RunDirectory("run")


def train_on_failing_env(*overrides, run_dir="run"):
    return train_quickly("ppo", None, *FAILING_ENV_OVERRIDES, *overrides, run_dir=run_dir)


def start_on_failing_env(*overrides):
    return start_command(
        "algo=ppo", *QUICK_OVERRIDES, *FAILING_ENV_OVERRIDES, *overrides, "hydra.run.dir=run"
    )


@pytest.mark.slow
@pytest.mark.parametrize("failure_mode", ["kill", "usr2"])
def test_killed_or_signalled_worker_does_not_change_the_result(failure_mode):
    train_on_failing_env(run_dir="reference")
    FAILURE_MODE_PATH.write_text(failure_mode)
    train_on_failing_env("workers=2", "checkpoint.every_seconds=0")
    assert not FAILURE_MODE_PATH.exists()  # The env deletes it when it fails.
    assert read_run_output("run") == read_run_output("reference")


@pytest.mark.slow
def test_worker_that_always_dies_raises_without_marking_the_run_failed():
    FAILURE_MODE_PATH.write_text("always kill")
    with pytest.raises(InfrastructureError, match=r"worker process died \(Killed"):
        train_on_failing_env("workers=2")
    assert RUN_DIRECTORY.read_failure() is None


@pytest.mark.parametrize("worker_count", [1, 2])
def test_env_that_calls_exit_fails_the_run(worker_count):
    FAILURE_MODE_PATH.write_text("exit")
    with pytest.raises(EnvError, match=r"called exit\(0\)"):
        train_on_failing_env(f"workers={worker_count}")
    assert "exit(0)" in RUN_DIRECTORY.read_failure()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "worker_count"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)]
)
def test_second_signal_ends_a_run_whose_env_hangs(signal_number, worker_count):
    FAILURE_MODE_PATH.write_text("hang")
    with start_on_failing_env(f"workers={worker_count}") as process:
        wait_until(Path("hanging").exists, process)
        child_processes = psutil.Process(process.pid).children()
        process.send_signal(signal_number)
        assert any("Signal again" in line for line in process.stdout)
        time.sleep(0.3)
        process.send_signal(signal_number)
        assert process.wait(timeout=30) == 128 + signal_number
    assert not any(child.is_running() for child in child_processes)
    assert RUN_DIRECTORY.read_failure() is None


@pytest.mark.slow
def test_run_saves_a_checkpoint_after_its_output_pipe_is_closed():
    with start_on_failing_env("env.kwargs.verbose=true", "stop.max_iterations=1e6") as process:
        wait_until(lambda: process.stdout.readline() and RUN_DIRECTORY.read_metrics(), process)
        process.stdout.close()
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 128 + signal.SIGINT
    counters = RUN_DIRECTORY.read_checkpoint()["context"]["counters"]
    assert counters["iteration"] == len(RUN_DIRECTORY.read_metrics())
    assert RUN_DIRECTORY.read_failure() is None


def test_directory_lock_works_on_a_file_system_without_flock(monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    stale_lock_script = (
        "import filelock, os\n"
        "lock = filelock.SoftFileLock('run/.lock.holder')\n"
        "lock.acquire()\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", stale_lock_script], check=True)
    assert Path("run/.lock.holder").exists()

    result = train_quickly("es", "cartpole", "stop.max_iterations=1", run_dir="run")
    assert result.summary["iterations"] == 1
    with lock_directory(RUN_DIRECTORY.path), pytest.raises(DirectoryLockedError):
        train_quickly("es", "cartpole", "stop.max_iterations=2", run_dir="run")


@pytest.mark.slow
def test_sweep_starts_when_the_temporary_directory_has_a_long_path(tmp_path):
    temporary_directory = tmp_path / ("t" * 90)
    temporary_directory.mkdir()
    process = run_command(
        "-m",
        "algo=es",
        "stop.max_iterations=1",
        "hydra.sweep.dir=süß (1)",
        env=os.environ | {"TMPDIR": str(temporary_directory)},
    )
    assert process.returncode == 0, process.stderr
    assert Path("süß (1)/best.yaml").exists()


@pytest.mark.slow
def test_train_does_not_freeze_or_disable_the_callers_garbage_collector():
    script = (
        "import gc, hybrid_search\n"
        "hybrid_search.train('es', overrides=['stop.max_iterations=1'], quiet=True)\n"
        "print(gc.get_freeze_count(), gc.isenabled())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 True\n"
    assert gc.isenabled()


def test_module_that_trains_on_import_starts_no_run_in_a_worker(monkeypatch):
    Path("unguarded.py").write_text("import hybrid_search\nhybrid_search.train('ppo', 'Absent-v0')")
    handler = _RequestHandler()
    handler.pickled_factory = pickle.dumps(partial(importlib.import_module, "unguarded"))
    monkeypatch.syspath_prepend(Path.cwd())
    error = handler.handle_request("close", (), {})
    assert "unguarded.py starts training when a worker process imports it" in str(error)
