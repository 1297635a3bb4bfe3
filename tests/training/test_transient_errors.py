"""A transient error of the machine is retried, and is never recorded as a run's failure."""

import errno
import fcntl
import os
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import read_run_output, train_quickly
from sweep_helpers import SWEEP_DIRECTORY, find_summary_files, read_results, run_sweep_command

from hybrid_search._utils import retry
from hybrid_search.errors import (
    DirectoryLockedError,
    InfrastructureError,
    StorageError,
    convert_transient_error,
    is_transient_error,
)
from hybrid_search.storage import locking
from hybrid_search.storage.files import translate_write_errors
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training import failures

RUN_OVERRIDES = ["algo.population=4", "network.hidden=[]", "stop.max_iterations=6", "workers=1"]
FLAKY_ENV_SOURCE = """
import errno
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class FlakyEnv(CartPoleEnv):
    def step(self, action):
        marker_path = Path({marker_path!r})
        if marker_path.exists() and any(marker_path.parent.glob("sweep/*/*/run.json")):
            marker_path.unlink()
            raise OSError(errno.ESTALE, "Stale file handle")
        return super().step(action)


gym.register("Flaky-v0", FlakyEnv, max_episode_steps=20)
"""


@pytest.fixture(autouse=True)
def remove_delays(monkeypatch):
    monkeypatch.setattr(failures, "_BASE_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0))


def raise_stale_handle(*_):
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


def exhaust_cpu_memory():
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_gpu_memory():
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")


def fail_write():
    with translate_write_errors(Path("file")):
        raise_stale_handle()


def train_with_errors(raise_error, error_count):
    """Train on an env that calls `raise_error` in `error_count` attempts, after a checkpoint."""
    # The count is kept outside the factory, whose variables are part of the run's identity.
    for index in range(error_count):
        Path(f"pending_error_{index}").touch()
    run_directory = RunDirectory(f"run_{error_count}")

    class FailingWrapper(gym.Wrapper):
        def step(self, action):
            if run_directory.checkpoint_path.exists():
                for marker_path in Path().glob("pending_error_*"):
                    marker_path.unlink()
                    raise_error()
            return super().step(action)

    def create_env():
        return FailingWrapper(gym.make("CartPole-v1", max_episode_steps=20))

    overrides = [*RUN_OVERRIDES, "checkpoint.every_seconds=0"]
    train_quickly("es", create_env, *overrides, run_dir=run_directory.path)
    assert not any(Path().glob("pending_error_*"))
    return read_run_output(run_directory.path)


@pytest.mark.parametrize(
    "raise_error", [raise_stale_handle, exhaust_cpu_memory, exhaust_gpu_memory, fail_write]
)
def test_run_resumes_after_transient_errors(raise_error):
    summaries = [train_with_errors(raise_error, count).summary for count in (0, 2)]
    for key in ("final_return", "env_steps"):
        assert summaries[0][key] == summaries[1][key]


def test_persistent_error_ends_the_run_without_failing_it():
    with pytest.raises(torch.OutOfMemoryError):
        train_with_errors(exhaust_gpu_memory, error_count=9)
    assert RunDirectory("run_9").read_failure() is None


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "missing"),
        RuntimeError("shape"),
        ValueError("out of memory"),
    ],
)
def test_errors_of_the_run_are_not_transient(error):
    assert not is_transient_error(error)


def test_transient_storage_error_stays_retryable_in_another_process():
    with pytest.raises(StorageError) as error_info:
        fail_write()
    assert isinstance(convert_transient_error(error_info.value), InfrastructureError)


def test_sweep_loses_neither_a_trial_nor_a_finished_run(monkeypatch):
    marker_path = Path("fail_once").absolute()
    marker_path.touch()
    Path("flaky_env.py").write_text(FLAKY_ENV_SOURCE.format(marker_path=str(marker_path)))
    args = ["-m", "algo=es", "env.id=flaky_env:Flaky-v0", *RUN_OVERRIDES, "hydra.sweep.dir=sweep"]
    run_sweep_command(*args)
    assert not marker_path.exists()
    assert [row["state"] for row in read_results()] == ["complete"]

    (summary_path,) = find_summary_files()
    expected_mtime = summary_path.stat().st_mtime_ns
    failed_calls = set()

    def fail_first_call_on_each_path(function):
        def call_function(path, *args, **kwargs):
            call = (function, str(path))
            if "trial-0000" in str(path) and call not in failed_calls:
                failed_calls.add(call)
                raise_stale_handle()
            return function(path, *args, **kwargs)

        return call_function

    with monkeypatch.context() as patch:
        for owner, name in [(os, "stat"), (os, "listdir"), (Path, "open"), (Path, "read_bytes")]:
            patch.setattr(owner, name, fail_first_call_on_each_path(getattr(owner, name)))
        assert "nothing was trained" in run_sweep_command(*args).stderr
    assert failed_calls
    assert summary_path.stat().st_mtime_ns == expected_mtime
    assert not (SWEEP_DIRECTORY / "set-aside").exists()


def test_path_is_not_absent_while_its_file_system_fails(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", raise_stale_handle)
        with pytest.raises(StorageError, match=r"cannot read summary\.json"):
            retry.path_exists(Path("summary.json"))


def test_failing_flock_does_not_fall_back_to_a_soft_lock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raise_stale_handle)
    with pytest.raises(StorageError, match="cannot lock"), locking.lock_directory(Path("run")):
        pass


def test_wait_for_a_soft_lock_names_the_file_once(monkeypatch, caplog):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    monkeypatch.setattr(locking, "_SOFT_LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(locking, "_POLL_INTERVAL_SECONDS", 0)
    with locking.lock_directory(Path("run")), pytest.raises(DirectoryLockedError) as error_info:
        locking.lock_directory(Path("run")).__enter__()
    errors = [error_info.value] * 3

    def raise_until_released():
        if errors:
            raise errors.pop()

    locking.retry_until_unlocked(raise_until_released)
    assert caplog.text.count("delete run/.lock.holder") == 1
