"""A file that cannot be read at the moment is neither corrupt nor absent."""

import errno
import os
from pathlib import Path

import pytest
from helpers import get_small_overrides, snapshot_directory, train_quickly

from hybrid_search._utils import retry
from hybrid_search.errors import CorruptFileError, StorageError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.results.store import TrialStore

FILE_NAMES = ["config.yaml", "run.json", "summary.json", "metrics.jsonl"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "trial-0000" / "seed-0"
    overrides = [*get_small_overrides("es"), "stop.max_iterations=1"]
    train_quickly("es", "cartpole", *overrides, run_dir=path)
    return RunDirectory(path)


def inject_errors(monkeypatch, operation, file_name, error_count):
    """Make the first `error_count` reads or stats of a file fail. Return the errors left."""
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0))
    owner = {"read_bytes": Path, "stat": os}[operation]
    original_function = getattr(owner, operation)
    errors = [OSError(errno.ESTALE, "Stale file handle")] * error_count

    def call_or_fail(path, **kwargs):
        if errors and str(path).endswith(file_name):
            raise errors.pop()
        return original_function(path, **kwargs)

    monkeypatch.setattr(owner, operation, call_or_fail)
    return errors


@pytest.mark.parametrize("operation", ["read_bytes", "stat"])
@pytest.mark.parametrize("file_name", FILE_NAMES)
@pytest.mark.parametrize("error_count", [1, 1000])
def test_finished_run_of_a_sweep_is_never_quarantined(
    operation, file_name, error_count, finished_run, monkeypatch
):
    sweep_directory = finished_run.path.parents[1]
    store = TrialStore(sweep_directory)
    config = finished_run.read_config()
    snapshot = snapshot_directory(finished_run.path)
    with monkeypatch.context() as patch:
        errors = inject_errors(patch, operation, file_name, error_count)
        if error_count == 1:
            assert store.load_outcome(finished_run, config).finished_run
            assert not errors
        else:
            with pytest.raises(StorageError, match=f"cannot read .*{file_name}: Stale"):
                store.load_outcome(finished_run, config)
    assert snapshot_directory(finished_run.path) == snapshot
    assert not (sweep_directory / "set-aside").exists()


def test_unreadable_checkpoint_is_not_corrupt(finished_run, monkeypatch):
    inject_errors(monkeypatch, "read_bytes", "checkpoint.safetensors", 4)
    with pytest.raises(StorageError) as error_info:
        finished_run.read_checkpoint()
    assert not isinstance(error_info.value, CorruptFileError)
    assert finished_run.read_checkpoint()["metrics_size"] > 0
