"""A failure of a worker or a launcher does not fail the trial."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from helpers import read_run_output, start_command, train_quickly, wait_until
from sweep_helpers import (
    SWEEP_DIRECTORY,
    find_summary_files,
    get_run_path,
    read_results,
    run_resume_command,
    run_sweep_command,
)

RUN_OVERRIDES = [
    "algo=es",
    "env.id=awkward_envs:FailureInjector-v0",
    "algo.population=4",
    "network.hidden=[]",
    "stop.max_iterations=40",
    "eval.final_episodes=2",
]
SWEEP_ARGS = ["-m", *RUN_OVERRIDES, "algo.sigma2=0.1,0.2", "hydra.sweep.dir=sweep"]
FAILURE_MODE_PATH = Path("failure_mode")
CALLBACK_SOURCE = """
from hydra.experimental.callback import Callback

class JobLogger(Callback):
    def on_job_end(self, config, job_return, **_):
        with open("jobs.log", "a") as log_file:
            print(config.algo.sigma2, config.seed, job_return.return_value, file=log_file)
"""


def read_trial_states():
    return [row["state"] for row in read_results()]


def test_killed_worker_does_not_change_results():
    expected_outputs = [
        read_run_output(train_quickly("es", None, *RUN_OVERRIDES, f"algo.sigma2={sigma2}").folder)
        for sigma2 in (0.1, 0.2)
    ]
    FAILURE_MODE_PATH.write_text("kill")
    run_sweep_command(*SWEEP_ARGS, "checkpoint.every_seconds=0")
    assert not FAILURE_MODE_PATH.exists()
    assert [read_run_output(path.parent) for path in find_summary_files()] == expected_outputs


@pytest.mark.slow
def test_repeated_worker_failure_interrupts_trial_and_failed_trial_needs_retry_flag():
    FAILURE_MODE_PATH.write_text("always kill")
    assert "2 of 2 trials were interrupted" in run_sweep_command(*SWEEP_ARGS, exit_status=3).stderr
    assert read_trial_states() == ["interrupted"] * 2
    assert "died (Killed), 4 times in a row" in read_results()[0]["reason"]

    FAILURE_MODE_PATH.write_text("raise")
    assert "retry_failed=true" in run_resume_command("sweep", exit_status=3).stderr
    FAILURE_MODE_PATH.unlink()
    assert "nothing was trained" in run_resume_command("sweep", exit_status=3).stderr
    assert read_trial_states() == ["failed"] * 2
    run_resume_command("sweep", "hydra.sweeper.retry_failed=true")
    assert read_trial_states() == ["complete"] * 2


@pytest.mark.slow
def test_sigint_with_closed_stdout_fails_no_trial():
    args = [*SWEEP_ARGS, "env.kwargs.verbose=true", "stop.max_iterations=100"]
    with start_command(*args) as process:
        assert "training\n" in process.stdout
        process.stdout.close()
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert any(SWEEP_DIRECTORY.glob("*/*/checkpoint*"))
    assert not any(SWEEP_DIRECTORY.glob("*/*/failure.txt"))
    run_sweep_command(*args)
    assert read_trial_states() == ["complete"] * 2


@pytest.mark.slow
def test_job_that_launcher_cannot_start_is_resubmitted():
    args = [
        "-m",
        *RUN_OVERRIDES,
        "hydra.sweep.dir=sweep",
        "hydra/launcher=submitit_local",
        f"+hydra.launcher.python={Path.cwd()}/python",  # It does not exist yet.
        "+hydra.job.env_set.REWARD_SCALE=100",
    ]
    with start_command(*args) as process:
        wait_until(lambda: any(SWEEP_DIRECTORY.glob("trial-*/*/config.yaml")), process)
        time.sleep(1.5)
        assert not any(SWEEP_DIRECTORY.glob("*/*/run.json"))
        script_path = Path("script")
        script_path.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        script_path.chmod(0o755)
        script_path.rename("python")
        assert process.wait(120) == 0, process.stdout.read()
    assert read_trial_states() == ["complete"]
    assert float(read_results()[0]["final_return"]) >= 100


@pytest.mark.slow
def test_resumed_jobs_get_environment_variables_and_callbacks():
    Path("job_logger.py").write_text(CALLBACK_SOURCE)
    run_sweep_command(
        "-m",
        *RUN_OVERRIDES,
        "algo.sigma2=0.1",
        "seed=1,2",
        "hydra.sweep.dir=sweep",
        "+hydra.callbacks.logger._target_=job_logger.JobLogger",
        "+hydra.job.env_set.REWARD_SCALE=${seed}00",
    )
    (get_run_path(0, seed=2) / "summary.json").unlink()
    run_resume_command("sweep")
    first_return, second_return = (
        read_run_output(path.parent).summary["final_return"] for path in find_summary_files()
    )
    assert first_return >= 100
    assert second_return >= 200
    logged_lines = sorted(Path("jobs.log").read_text().splitlines())
    assert logged_lines == [f"0.1 1 {first_return}", *[f"0.1 2 {second_return}"] * 2]
    assert "REWARD_SCALE" not in os.environ
