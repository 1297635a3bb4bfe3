"""Slurm jobs, against scripts that stand in for sbatch, srun, sacct and squeue."""

import os
from pathlib import Path
from unittest import mock

import pytest
from helpers import wait_until
from sweep_helpers import read_results, run_sweep_command

from hybrid_search.errors import InfrastructureError
from hybrid_search.storage.locking import lock_directory
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.stopping import NEVER_PAUSE

slurm = pytest.importorskip("hybrid_search.sweep.execution.slurm")

JOB_COUNT = 64
# Each file in `jobs/` has a job's id as its name, and the job's state as its content.
MOCK_COMMANDS = {
    "sbatch": """
        job_id=$(($(ls jobs | wc -l) + 1))
        echo PENDING > jobs/$job_id
        if [ -e run_jobs ]; then SLURM_JOB_ID=$job_id bash "$1" > jobs_$job_id.log 2>&1 & fi
        echo "Submitted batch job $job_id"
    """,
    "srun": """
        while [ "$2" != -u ]; do shift; done
        exec "$@"
    """,
    "sacct": """
        echo "JobID|State|NodeList"
        cd jobs && grep -H . * | tr : '|'
    """,
    "squeue": "cd jobs && grep -l PENDING * || true",
}


class StubLauncher:
    def __init__(self):
        self.params = {"submitit_folder": "submitit/%j", "partition": "short", "timeout_min": 7}

    def __call__(self, *_):
        raise AssertionError("the job stays pending")


@pytest.fixture(autouse=True)
def install_mock_commands(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "bin").mkdir()
    for name, body in MOCK_COMMANDS.items():
        path = tmp_path / "bin" / name
        path.write_text(f"#!/bin/sh\ncd {tmp_path}\necho {name} >> calls.log\n{body}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 0)
    watcher_class = type(slurm.submitit.SlurmJob.watcher)
    monkeypatch.setattr(slurm.submitit.SlurmJob, "watcher", watcher_class())


def count_calls(command):
    log_path = Path("calls.log")
    return log_path.read_text().split().count(command) if log_path.exists() else 0


def create_job(index):
    run_directory = RunDirectory(Path(f"run_{index}").absolute())
    return mock.Mock(
        run_directory=run_directory, overrides=[], subdir=f"run_{index}", pause=NEVER_PAUSE
    )


def start_executor(jobs):
    executor = slurm.SlurmJobExecutor(JOB_COUNT, StubLauncher())
    for job in jobs:
        executor.submit(job)
    with mock.patch.object(slurm.Singleton, "get_state", dict):
        assert executor.wait_for_results(0) == []
    return executor


def test_one_sacct_call_covers_all_jobs():
    jobs = [create_job(index) for index in range(JOB_COUNT)]
    executor = start_executor(jobs)
    Path("jobs/3").write_text("NODE_FAIL\n")
    (result,) = executor.wait_for_results(0)
    assert (count_calls("sbatch"), count_calls("sacct")) == (JOB_COUNT, 1)
    assert result.job is jobs[2]
    assert isinstance(result.error, InfrastructureError)
    assert "job 3 ended as NODE_FAIL" in str(result.error)
    script = Path("submitit/1/1_submission.sh").read_text()
    assert "--partition=short" in script
    assert "--time=7" in script


def test_rerun_adopts_pending_jobs_and_resubmits_lost_ones(monkeypatch):
    jobs = [create_job(index) for index in range(3)]
    start_executor(jobs).close()
    Path("jobs/3").write_text("CANCELLED\n")
    executor = start_executor(jobs)
    assert (count_calls("sbatch"), count_calls("squeue")) == (4, 1)

    jobs[0].run_directory.summary_path.touch()
    assert executor.wait_for_results(0) == [(jobs[0], None)]

    monkeypatch.setattr(slurm, "_SQUEUE_INTERVAL_SECONDS", 0)
    executor = start_executor(jobs[1:])
    Path("jobs/2").write_text("COMPLETED\n")  # It has paused, so it has no summary.
    assert executor.wait_for_results(0) == [(jobs[1], None)]
    assert count_calls("sbatch") == 4


def test_locked_run_is_reported_once_and_submitted_after_its_release(caplog):
    job = create_job(0)
    with lock_directory(job.run_directory.path):
        executor = start_executor([job])
        executor.wait_for_results(0)
        assert count_calls("sbatch") == 0
    assert caplog.text.count("Waiting for a lock") == 1
    wait_until(lambda: executor.wait_for_results(0) or count_calls("sbatch"))
    assert count_calls("sbatch") == 1


@pytest.mark.slow
def test_slurm_job_gives_the_result_of_a_local_job(monkeypatch):
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 0.5)
    Path("run_jobs").touch()
    args = ["-m", "algo=es", "algo.population=4", "stop.max_iterations=2", "eval.final_episodes=2"]
    run_sweep_command(*args, "hydra.sweep.dir=slurm", "hydra/launcher=slurm")
    run_sweep_command(*args, "hydra.sweep.dir=local")
    assert count_calls("srun") == 1
    (slurm_row,), (local_row,) = read_results("slurm"), read_results("local")
    for column in ("state", "objective", "final_return", "env_steps"):
        assert slurm_row[column] == local_row[column]
