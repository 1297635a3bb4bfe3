"""`hybrid-search status` on runs and sweeps."""

import shutil
from pathlib import Path

import pytest
from helpers import (
    QUICK_OVERRIDES,
    ROOT,
    kill_and_wait_for_workers,
    snapshot_directory,
    start_command,
    wait_until,
)
from written_runs import write_run, write_sweep_manifest

from hybrid_search import load_results
from hybrid_search.analysis.status import format_status


def test_status_describes_failed_corrupt_and_stopped_runs_without_writing():
    write_run("runs/finished", [1], 7)
    write_run("runs/failed", [], seed=1, failure="it diverged\n\nTraceback")
    write_run("runs/stopped", [1, 2], seed=2, stop__max_iterations=8)
    write_run("runs/truncated", [1], 1, seed=3)
    Path("runs/truncated/summary.json").write_text("{")
    snapshot = snapshot_directory("runs")
    status = format_status(Path("runs"))
    assert "finished: finished, final return 7.00 after 100 steps and 0:00:02" in status
    assert "failed: failed, it diverged" in status
    assert "truncated: corrupt" in status
    assert "stopped: stopped, 25%, 200 steps, return 2.00, at most 0:00:12 left" in status
    assert snapshot_directory("runs") == snapshot


def test_status_shows_no_time_left_for_run_that_its_sweep_has_paused():
    run = write_run("sweeps/tuning/trial-0001/seed-0", [1, 2], stop__max_iterations=5)
    write_sweep_manifest("sweeps/tuning", ["algo.sigma2"], [0], halving=True)
    for path in (Path("sweeps"), run.path):
        assert "stopped, 40%" in format_status(path)
        assert "left" not in format_status(path)


def test_status_qualifies_stored_ranking_on_unequal_steps_and_seeds():
    write_run("sweep/trial-0000/seed-0", [1], 1)
    write_run("sweep/trial-0001/seed-0", [9] * 6, 9)
    write_sweep_manifest("sweep", [], [0])
    rows = ["trial,state,seeds,objective,holdout_objective,holdout_seeds"]
    rows += ["1,complete,1,9.0,7.0,2", "0,complete,1,1.0,3.0,3"]
    Path("sweep/results.csv").write_text("\n".join(rows))
    status = format_status(Path("sweep"))
    assert "trial 1 had 600 training steps per run, and trial 0 had 100" in status
    assert "on unseen seeds" not in status


@pytest.mark.slow
def test_status_describes_sweep_while_running_and_after_kill():
    arguments = [
        "-m",
        "algo=es",
        "algo.sigma2=0,0.1",
        "stop.max_iterations=2,1000000",
        "stop.target_return=null",
        *QUICK_OVERRIDES,
        "hydra.sweep.dir=sweep",
        "hydra.sweeper.n_jobs=1",
    ]
    expected_parts = ("1 complete", "seed-0: running, 0%", "left\ntrials", "failed: ")

    def has_expected_status():
        status = format_status(Path("sweep"))
        return all(part in status for part in expected_parts)

    with start_command(*arguments) as process:
        wait_until(Path("sweep/results.csv").exists, process)
        wait_until(has_expected_status, process, timeout=60)
        running_status = format_status(Path("sweep"))
        kill_and_wait_for_workers(process)
    assert running_status.startswith("sweep: running, ")
    assert "algo.sigma2" in running_status.partition("failed: ")[2]

    first_line = format_status(Path("sweep")).splitlines()[0]
    assert "stopped" in first_line
    assert "hybrid-search resume sweep" in first_line
    assert load_results("sweep")["state"].tolist() == ["finished", "stopped"]


def test_status_reads_format_1_sweep():
    shutil.copytree(ROOT / "tests/storage/format_1/sweep", "sweep")
    assert format_status(Path("sweep")).startswith("sweep: finished\ntrials: 2 complete\n")


def test_status_shows_renamed_settings_of_format_2_sweep():
    shutil.copytree(ROOT / "tests/storage/format_2/sweeps/grid", "sweep")
    _, _, header, first_row, *_ = format_status(Path("sweep")).splitlines()
    expected_columns = "trial algo.keep_optimizer_state algo.reuse_rollouts seeds return_auc"
    assert header.split() == expected_columns.split()
    assert first_row.split() == ["1", "True", "2", "1", "-53.09"]


def test_status_shows_every_swept_setting():
    swept_keys = [f"env.kwargs.key_{index}" for index in range(6)]
    write_run("sweep/trial-0000/seed-0", [1], 1)
    write_sweep_manifest("sweep", swept_keys, [0])
    rows = [f"trial,state,{','.join(swept_keys)},seeds,objective", "0,complete,0,1,2,3,4,5,1,1.0"]
    Path("sweep/results.csv").write_text("\n".join(rows))
    lines = [line.split() for line in format_status(Path("sweep")).splitlines()]
    assert all([key, str(index)] in lines for index, key in enumerate(swept_keys))
