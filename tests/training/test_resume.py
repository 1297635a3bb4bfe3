"""Resuming a run after kills, signals, corrupt files and a full disk."""

import errno
import itertools
import os
import signal
import time
from pathlib import Path

import pytest
from helpers import (
    QUICK_OVERRIDES,
    get_small_overrides,
    kill_and_wait_for_workers,
    mark_slow_except,
    read_run_output,
    read_training_output,
    run_command,
    snapshot_directory,
    start_command,
    train_quickly,
    wait_until,
)

from hybrid_search import cli, load_policy
from hybrid_search.errors import ConfigError, StorageError
from hybrid_search.storage.files import FORMAT_VERSION
from hybrid_search.storage.run_directory import RunDirectory

STICKY = ["env.id=toy_envs:Sticky-v0", "optimizer.schedule=null", *get_small_overrides("max_ppo")]
CHECKPOINT_ALWAYS = "checkpoint.every_seconds=0"
RUN = RunDirectory("run")


def train_until(iteration_count, *overrides, run_dir="run"):
    budget = f"stop.max_iterations={iteration_count}"
    return train_quickly("max_ppo", "gym", *STICKY, budget, *overrides, run_dir=run_dir)


def count_metrics_rows():
    return len(RUN.read_metrics())


def get_checkpoint_iteration():
    return RUN.read_checkpoint()["context"]["counters"]["iteration"]


def assert_equals_uninterrupted_run(iteration_count):
    train_until(iteration_count, run_dir="uninterrupted")
    assert read_training_output("run") == read_training_output("uninterrupted")


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
@pytest.mark.slow
def test_resume_after_sigkill_is_exact_on_bipedal_walker(backend):
    overrides = [
        "env=bipedal_walker",
        "preset=tuned",
        f"env.backend={backend}",
        *get_small_overrides("alt_ppo"),
        "algo.es_every=4",
        "env.max_episode_steps=70",
        "stop.max_iterations=40",
    ]
    uninterrupted = train_quickly("alt_ppo", None, *overrides)
    args = ["algo=alt_ppo", *QUICK_OVERRIDES, *overrides, CHECKPOINT_ALWAYS, "hydra.run.dir=run"]
    for row_count, worker_count, delay in ((3, 2, 0.013), (17, 1, 0.004)):
        with start_command(*args, f"workers={worker_count}") as process:
            wait_until(lambda row_count=row_count: count_metrics_rows() >= row_count, process)
            time.sleep(delay)
            expected_child_count = 2 if worker_count == 2 else 0
            assert kill_and_wait_for_workers(process) == expected_child_count
        assert not RUN.summary_path.exists()
    cli.main(["resume", "run"])
    assert read_run_output("run") == read_run_output(uninterrupted.folder)


def test_resume_after_sigkill_is_exact_in_a_compiled_run():
    overrides = ["compile=true", "stop.target_return=null", "stop.max_iterations=120"]
    uninterrupted = train_quickly("ppo", "cartpole", *overrides)
    args = ["algo=ppo", *QUICK_OVERRIDES, *overrides, CHECKPOINT_ALWAYS, "hydra.run.dir=run"]
    with start_command(*args) as process:
        wait_until(lambda: count_metrics_rows() >= 5, process)
        kill_and_wait_for_workers(process)
    assert not RUN.summary_path.exists()
    cli.main(["resume", "run"])
    assert read_run_output("run") == read_run_output(uninterrupted.folder)
    assert uninterrupted.summary["compiled"]


@pytest.mark.slow
def test_resume_is_exact_after_a_kill_between_any_two_writes(monkeypatch):
    class SimulatedKill(BaseException):
        pass

    replace_path = Path.replace

    def create_failing_replace(fatal_index):
        call_indices = itertools.count()

        def replace_or_kill(path, target):
            if next(call_indices) == fatal_index:
                raise SimulatedKill
            return replace_path(path, target)

        return replace_or_kill

    expected = read_run_output(train_until(2, run_dir="uninterrupted").folder)
    for fatal_index in range(99):
        run_dir = f"run{fatal_index}"
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", create_failing_replace(fatal_index))
            try:
                train_until(2, CHECKPOINT_ALWAYS, run_dir=run_dir)
                break
            except SimulatedKill:
                pass
        assert read_run_output(train_until(2, run_dir=run_dir).folder) == expected
    assert fatal_index > 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_signal_saves_a_checkpoint_and_a_second_process_is_rejected(
    signal_number, exit_status, capsys
):
    overrides = ["env.kwargs.delay=1e-4", "checkpoint.every_seconds=1e6", "hydra.run.dir=run"]
    with start_command("algo=max_ppo", *QUICK_OVERRIDES, *STICKY, *overrides) as process:
        wait_until(count_metrics_rows, process)
        config_mtime = RUN.config_path.stat().st_mtime_ns
        with pytest.raises(SystemExit, match="2"):
            cli.main(["resume", "run"])
        assert "another process is using" in capsys.readouterr().err
        assert RUN.config_path.stat().st_mtime_ns == config_mtime
        assert not RUN.checkpoint_path.exists()
        process.send_signal(signal_number)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == exit_status
    assert "hybrid-search resume" in output
    assert "Traceback" not in output
    assert get_checkpoint_iteration() == count_metrics_rows()
    assert load_policy("run").action_space.shape == (2,)


def test_finished_run_is_not_modified():
    expected_summary = train_until(3).summary
    files_before = snapshot_directory("run")
    assert train_until(3, "workers=2").summary == expected_summary
    assert snapshot_directory("run") == files_before


def test_run_that_reached_its_target_is_not_extended_by_a_larger_budget():
    train_until(9, "stop.target_return=-1e9")
    files_before = snapshot_directory("run")
    assert train_until(99, "stop.target_return=-1e9").summary["iterations"] == 1
    assert snapshot_directory("run") == files_before


def test_resume_accepts_a_larger_budget(capsys):
    train_until(2)
    cli.main(["resume", "run", "stop.max_iterations=5"])
    assert "5 iterations" in capsys.readouterr().out
    assert_equals_uninterrupted_run(5)


@pytest.mark.parametrize("override", ["seed=1", "algo.clip=0.3", "stop.max_iterations=2"])
def test_different_config_is_rejected_without_modifying_the_directory(override):
    train_until(3)
    files_before = snapshot_directory("run")
    args = ["algo=max_ppo", *QUICK_OVERRIDES, *STICKY, "stop.max_iterations=3", "hydra.run.dir=run"]
    process = run_command(*args, override)
    assert process.returncode == 2
    assert f"holds a run with {override.partition('=')[0]}=" in process.stderr
    assert snapshot_directory("run") == files_before


@pytest.mark.parametrize("file_name", ["config.yaml", "metrics.jsonl", "summary.json"])
def test_unrelated_file_is_never_overwritten(file_name):
    RUN.path.mkdir()
    (RUN.path / file_name).write_text("mine: 1")
    files_before = snapshot_directory("run")
    with pytest.raises(ConfigError, match=file_name):
        train_until(1)
    assert snapshot_directory("run") == files_before


def truncate_to_half(content):
    return content[: len(content) // 2]


def truncate_to_empty(content):
    return b""


def flip_one_bit(content):
    corrupted = bytearray(content)
    corrupted[-9] ^= 1
    return bytes(corrupted)


@pytest.mark.parametrize("corrupt", [truncate_to_half, truncate_to_empty, flip_one_bit])
def test_corrupt_checkpoint_is_reported_and_the_previous_one_resumes(corrupt):
    train_until(3, CHECKPOINT_ALWAYS)
    RUN.checkpoint_path.write_bytes(corrupt(RUN.checkpoint_path.read_bytes()))
    files_before = snapshot_directory("run")
    with pytest.raises(
        StorageError, match=r"checkpoint.safetensors is corrupt.*previous checkpoint"
    ):
        train_until(5)
    assert snapshot_directory("run") == files_before
    RUN.checkpoint_path.unlink()
    train_until(5)
    assert_equals_uninterrupted_run(5)


def test_missing_metrics_rows_are_reported():
    train_until(3)
    RUN.metrics_path.write_text("")
    with pytest.raises(StorageError, match=r"metrics.jsonl is corrupt"):
        train_until(5)


@pytest.mark.slow
@pytest.mark.parametrize("first_failing_sync", mark_slow_except([2, 11, 13], [2, 9, 11, 12, 13]))
def test_full_disk_is_reported_and_keeps_the_last_checkpoint(first_failing_sync, monkeypatch):
    train_until(2)
    sync_numbers = itertools.count(1)
    sync_file = os.fsync

    def sync_until_disk_is_full(descriptor):
        if next(sync_numbers) >= first_failing_sync:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync_file(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_disk_is_full)
        with pytest.raises(StorageError, match="No space left on device"):
            train_until(5)
    assert get_checkpoint_iteration() >= 2
    train_until(5)
    assert_equals_uninterrupted_run(5)


def test_env_that_ignores_its_seed_resumes_with_one_warning(caplog):
    train_until(1, "env.kwargs.failure=unseeded")
    summary = train_until(2, "env.kwargs.failure=unseeded").summary
    assert summary["iterations"] == 2
    assert summary["repeatable"] is False
    assert caplog.text.count("respond differently to the same seeds") == 1


def test_newer_format_is_rejected(monkeypatch):
    newer_version = FORMAT_VERSION + 1
    with monkeypatch.context() as patch:
        patch.setattr("hybrid_search.storage.files.FORMAT_VERSION", newer_version)
        train_until(1)
    with pytest.raises(StorageError, match=f"format version {newer_version}"):
        train_until(2)
