"""Which GPU a local job gets, and when it starts. The workers are real, and nothing trains."""

import os
import time
from contextlib import closing
from pathlib import Path

import cloudpickle
import pytest
from helpers import compose_settings

from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.execution import gpus
from hybrid_search.sweep.execution.job import Job
from hybrid_search.sweep.execution.local import LocalJobExecutor
from hybrid_search.sweep.plugins import prepare_workers
from hybrid_search.training.failures import MAX_CONSECUTIVE_RETRIES

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setenv(GPU_VARIABLE, "3,GPU-8f2a")

    class RecordingRunner:
        """Records its GPU in the job's path, and runs until that file is deleted."""

        def __init__(self):
            os.environ[GPU_VARIABLE] = "3,GPU-8f2a"

        def handle_request(self, method_name, pickled_kwargs):
            path = cloudpickle.loads(pickled_kwargs)["job"].run_directory.path
            path.with_suffix(".partial").write_text(os.environ[GPU_VARIABLE])
            path.with_suffix(".partial").rename(path)
            while path.exists():
                time.sleep(0.01)

    prepare_workers()
    with closing(LocalJobExecutor(4, RecordingRunner, reuse_workers=True)) as local_executor:
        yield local_executor


def submit_job(executor, name, device="cuda", failure_count=0):
    job = Job(
        settings=compose_settings("algo=es").model_copy(update={"device": device}),
        overrides=[],
        subdir=name,
        run_directory=RunDirectory(Path(name).absolute()),
    )
    executor.submit(job, failure_count)


def wait_for_gpu(executor, name):
    while not Path(name).exists():
        assert executor.wait_for_results(0.01) == []
    return Path(name).read_text()


def end_job(executor, name):
    wait_for_gpu(executor, name)
    Path(name).unlink()
    (result,) = executor.wait_for_results(60)
    assert (result.job.subdir, result.error) == (name, None)


def test_each_job_gets_the_gpu_with_the_fewest_jobs(executor):
    for name in "abc":
        submit_job(executor, name)
    assert [wait_for_gpu(executor, name) for name in "abc"] == ["3", "GPU-8f2a", "3"]
    for name in "bc":
        end_job(executor, name)
    submit_job(executor, "d")
    assert wait_for_gpu(executor, "d") == "GPU-8f2a"


def test_last_retry_runs_alone(executor):
    submit_job(executor, "running", "cpu")
    assert wait_for_gpu(executor, "running") == "3,GPU-8f2a"
    submit_job(executor, "retry", "cpu", failure_count=MAX_CONSECUTIVE_RETRIES)
    submit_job(executor, "later", "cpu")
    for name, waiting_name in [("running", "retry"), ("retry", "later")]:
        wait_for_gpu(executor, name)
        assert executor.wait_for_results(0.5) == []
        assert not Path(waiting_name).exists()
        end_job(executor, name)
    end_job(executor, "later")


@pytest.mark.parametrize(
    ("variable", "expected_ids"), [("", []), ("-1", []), ("2, 0", ["2", "0"]), ("1,-1,0", ["1"])]
)
def test_visible_gpus_follow_the_variable(monkeypatch, variable, expected_ids):
    monkeypatch.setenv(GPU_VARIABLE, variable)
    assert gpus.list_visible_gpus() == expected_ids


def test_all_gpus_are_visible_without_the_variable(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delenv(GPU_VARIABLE, raising=False)
    prepare_workers()
    assert gpus.list_visible_gpus() == list(map(str, range(torch.cuda.device_count())))
