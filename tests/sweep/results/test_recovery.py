"""A sweep recovers from its run directories when any other file is lost, corrupt or edited."""

import json
import os
import random
import re
import shutil
import signal
import sqlite3
import statistics
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import optuna
import pytest
import yaml
from helpers import (
    kill_and_wait_for_workers,
    read_run_output,
    snapshot_directory,
    start_command,
    wait_until,
)
from sweep_helpers import (
    SWEEP_DIRECTORY,
    TINY_OVERRIDES,
    TINY_RUN_OVERRIDES,
    find_summary_files,
    get_run_path,
    load_study_trials,
    read_results,
    run_resume_command,
    run_sweep_command,
)

from hybrid_search import cli
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.objectives import Objective
from hybrid_search.errors import StorageError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.results import trial_params
from hybrid_search.sweep.results.optuna_export import StudyExporter

RUN_STEPS = 600
RUN_OVERRIDES = [
    "algo=es",
    "env.id=toy_envs:Sticky-v0",
    "algo.population=2",
    "network.hidden=[]",
    f"stop.max_env_steps={RUN_STEPS}",
    "eval.final_episodes=2",
    "eval.episodes=1",
]
ONE_SEED_GRID_ARGS = ["-m", *RUN_OVERRIDES, "algo.sigma2=0.1,0.2", "hydra.sweep.dir=sweep"]
HOLDOUT_SWEEP_ARGS = [
    "-m",
    *RUN_OVERRIDES,
    "hydra.sweep.dir=sweep",
    "checkpoint.every_seconds=0",
    "hydra.sweeper.holdout_seeds=1",
]
GRID_ARGS = [*HOLDOUT_SWEEP_ARGS, "algo.sigma2=0.3,0.1,0.2", "optimizer=sgd,adam", "seed=0,1"]
TPE_ARGS = [
    *HOLDOUT_SWEEP_ARGS,
    "algo.sigma2=interval(0.01,1.0)",
    "seeds=2",
    "hydra/sweeper/sampler=tpe",
    "hydra.sweeper.n_trials=5",
    "hydra.sweeper.sampler.n_startup_trials=2",
]


def assert_results_match_runs(trial_count):
    """Assert that `results.csv`, `study.db` and `best.yaml` agree with the run directories."""
    rows = read_results()
    study_trials = load_study_trials()
    assert sorted(int(row["trial"]) for row in rows) == list(range(trial_count))
    assert [trial.number for trial in study_trials] == list(range(trial_count))
    for row in rows:
        runs = [Run.load(get_run_path(row["trial"], seed)) for seed in (0, 1)]
        assert [run.settings["seed"] for run in runs] == [0, 1]
        for run in runs:
            assert run.settings["algo.sigma2"] == float(row["algo.sigma2"])
            assert run.settings["optimizer.name"] == row.get("optimizer", "adam")
        expected_score = statistics.fmean(run.compute_return_auc(RUN_STEPS) for run in runs)
        study_trial = study_trials[int(row["trial"])]
        assert float(row["objective"]) == expected_score == study_trial.value
        assert study_trial.params["algo.sigma2"] == float(row["algo.sigma2"])
        assert read_trial_params(row["trial"]) == study_trial.params
    scores = [float(row["objective"]) for row in rows]
    assert scores == sorted(scores, reverse=True)

    best_config = yaml.safe_load((SWEEP_DIRECTORY / "best.yaml").read_text())
    holdout_run = RunDirectory(SWEEP_DIRECTORY / f"holdout/trial-000{rows[0]['trial']}/seed-1000")
    for group in ("algo", "optimizer", "seed"):
        assert best_config[group] == holdout_run.read_config()[group]
    assert best_config["algo"]["sigma2"] == float(rows[0]["algo.sigma2"])
    assert float(rows[0]["holdout_final_return"]) == holdout_run.read_summary()["final_return"]


def get_trial_file(trial_number):
    return SWEEP_DIRECTORY / f"trial-{int(trial_number):04d}" / "trial.json"


def read_trial_params(trial_number):
    return json.loads(get_trial_file(trial_number).read_text())["params"]


def choose_file_to_corrupt(rng, run_paths):
    sweep_files = [SWEEP_DIRECTORY / "study.db", SWEEP_DIRECTORY / "sweep.json"]
    existing_sweep_files = [path for path in sweep_files if path.exists()]
    if existing_sweep_files and rng.random() < 0.3:
        return rng.choice(existing_sweep_files)
    trial_files = sorted(SWEEP_DIRECTORY.glob("trial-*/trial.json"))
    if trial_files and rng.random() < 0.3:
        return rng.choice(trial_files)
    run_files = [
        path
        for run_path in run_paths
        for path in sorted(run_path.iterdir())
        if not path.name.startswith(".") and path.suffix != ".png"
    ]
    return rng.choice(run_files)


def corrupt_sweep(rng):
    """Make one random change that a disk, a synchronization tool or a user might make."""
    run_paths = sorted(SWEEP_DIRECTORY.glob("trial-*/seed-*"))
    if len(run_paths) < 2:
        return
    corruption = rng.choice(
        ["truncate", "truncate", "empty", "empty_json", "delete", "replace_run", "delete_run"]
    )
    if corruption == "replace_run":
        source, destination = rng.sample(run_paths, 2)
        shutil.rmtree(destination)
        shutil.copytree(source, destination)
    elif corruption == "delete_run":
        later_trial_runs = [path for path in run_paths if path.parent != run_paths[0].parent]
        shutil.rmtree(rng.choice(later_trial_runs or run_paths))
    else:
        path = choose_file_to_corrupt(rng, run_paths)
        content = path.read_bytes()
        path.unlink()
        if corruption == "truncate":
            path.write_bytes(content[: rng.randrange(len(content) or 1)])
        elif corruption == "empty":
            path.write_bytes(b"")
        elif corruption == "empty_json":
            path.write_bytes(b"{}")


def has_reached_run_count(run_count, process):
    return len(find_summary_files()) >= run_count or process.poll() == 0


def clear_trial_numbers(rows):
    return [row | {"trial": None} for row in rows]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CORRUPTED_SWEEPS", 2))))
@pytest.mark.slow
def test_results_match_runs_after_random_kills_and_corruption(seed):
    rng = random.Random(seed)
    is_grid = seed % 2 == 0
    trial_count = 6 if is_grid else 5
    args = [*(GRID_ARGS if is_grid else TPE_ARGS), "env.kwargs.delay=1e-4"]
    for _ in range(2):
        run_count = min(len(find_summary_files()) + rng.randint(3, 4), 2 * trial_count)
        with start_command(*args) as process:
            wait_until(partial(has_reached_run_count, run_count, process))
            time.sleep(0.05 * rng.random())
            if process.poll() is None and rng.random() < 0.7:
                kill_and_wait_for_workers(process)
            process.send_signal(signal.SIGTERM)
            process.wait(60)
        for _ in range(4):
            corrupt_sweep(rng)
    run_sweep_command(*args)
    assert_results_match_runs(trial_count)
    first_rows = read_results()
    for _ in range(5):
        corrupt_sweep(rng)
    run_sweep_command(*args)
    assert_results_match_runs(trial_count)
    if is_grid:  # Runs are deterministic, so only the trial numbers may change.
        assert clear_trial_numbers(read_results()) == clear_trial_numbers(first_rows)


@pytest.mark.slow
def test_missing_or_modified_study_is_rebuilt_without_training():
    run_sweep_command(*TPE_ARGS)
    expected_rows = read_results()
    trial_snapshot = snapshot_directory(SWEEP_DIRECTORY / "trial-0003")
    (SWEEP_DIRECTORY / "study.db").unlink()
    assert "nothing was trained" in run_sweep_command(*TPE_ARGS).stderr
    assert_results_match_runs(5)

    study = optuna.load_study(study_name="sweep", storage="sqlite:///sweep/study.db")
    study.tell(study.ask(), state=optuna.trial.TrialState.FAIL)
    assert "nothing was trained" in run_resume_command("sweep").stderr
    assert_results_match_runs(5)
    assert read_results() == expected_rows
    assert snapshot_directory(SWEEP_DIRECTORY / "trial-0003") == trial_snapshot

    for seed in (0, 1):
        config_path = get_run_path(1, seed) / "config.yaml"
        config_path.write_text(re.sub(r"sigma2: .*", "sigma2: 0.5", config_path.read_text()))
    shutil.copy(get_run_path(0, seed=1) / "summary.json", get_run_path(2, seed=1) / "summary.json")
    run_resume_command("sweep")
    assert read_results() == expected_rows

    storage_url = "sqlite:///other.db"
    run_resume_command("sweep", "hydra.sweeper.n_trials=6", f"hydra.sweeper.storage={storage_url}")
    moved_trials = optuna.load_study(study_name="sweep", storage=storage_url).trials
    expected_params = [trial.params for trial in load_study_trials()]
    assert [trial.params for trial in moved_trials[:5]] == expected_params
    assert len({trial.params["algo.sigma2"] for trial in moved_trials}) == 6
    process = run_resume_command("sweep", "hydra/sweeper/sampler=random", exit_status=2)
    assert "RandomSampler" in process.stderr
    process = run_resume_command("sweep", "algo.population=4", exit_status=2)
    assert "algo.population=2, not 4" in process.stderr


def test_trial_file_provides_params_and_is_recovered_from_runs():
    run_sweep_command(*ONE_SEED_GRID_ARGS)
    expected_rows = read_results()
    expected_params = [{"algo.sigma2": 0.1}, {"algo.sigma2": 0.2}]
    assert [read_trial_params(number) for number in (0, 1)] == expected_params

    (SWEEP_DIRECTORY / "study.db").unlink()
    with mock.patch.object(trial_params, "infer_trial_params") as infer_trial_params:
        assert "nothing was trained" in run_resume_command("sweep").stderr
    infer_trial_params.assert_not_called()

    # One file is truncated, and the other has valid parameters that contradict its run.
    (SWEEP_DIRECTORY / "study.db").unlink()
    shutil.copy(get_trial_file(0), get_trial_file(1))
    get_trial_file(0).write_text('{"format_ver')
    assert "nothing was trained" in run_resume_command("sweep").stderr
    assert [read_trial_params(number) for number in (0, 1)] == expected_params
    assert read_results() == expected_rows


def test_run_replaced_by_another_trials_run_is_the_only_one_retrained():
    run_sweep_command(*ONE_SEED_GRID_ARGS)
    expected_rows = read_results()
    intact_snapshot = snapshot_directory(SWEEP_DIRECTORY / "trial-0001")
    shutil.rmtree(get_run_path(0, seed=0))
    shutil.copytree(get_run_path(1, seed=0), get_run_path(0, seed=0))
    run_resume_command("sweep")
    assert read_results() == expected_rows
    assert snapshot_directory(SWEEP_DIRECTORY / "trial-0001") == intact_snapshot
    assert (SWEEP_DIRECTORY / "set-aside/trial-0000/seed-0.1/summary.json").exists()


def test_sweep_without_runs_discards_trial_files_of_earlier_command():
    run_sweep_command(*ONE_SEED_GRID_ARGS)
    for number in (0, 1):
        shutil.rmtree(get_run_path(number, seed=0))
    run_sweep_command("-m", *RUN_OVERRIDES, "algo.population=4", "hydra.sweep.dir=sweep")
    assert [path.name for path in SWEEP_DIRECTORY.glob("trial-*")] == ["trial-0000"]
    assert read_trial_params(0) == {}


def test_extended_run_and_edited_best_config_are_kept_and_change_no_result(blank_figures):
    run_sweep_command(*ONE_SEED_GRID_ARGS)
    expected_rows = read_results()
    cli.main(["resume", "sweep/trial-0001/seed-0", "stop.max_env_steps=900"])
    best_config_path = SWEEP_DIRECTORY / "best.yaml"
    edited_config = best_config_path.read_text().replace("seed: 0", "seed: 5")
    best_config_path.write_text(edited_config)
    assert "nothing was trained" in run_sweep_command(*ONE_SEED_GRID_ARGS).stderr
    assert read_results() == expected_rows
    assert (SWEEP_DIRECTORY / "set-aside/best.yaml.1").read_text() == edited_config
    cli.main(["report", "sweep"])
    report_ranking = Path("report/tables/sweep_sweep_ranking.csv").read_text()
    assert all(row["objective"] in report_ranking for row in expected_rows)


def test_directories_with_same_name_get_separate_studies():
    storage_url = "sqlite:///shared.db"
    args = ["-m", "algo=es", "algo.sigma2=0.1,0.2", *TINY_RUN_OVERRIDES]
    for directory in ("a/s", "b/s"):
        run_sweep_command(
            *args, f"hydra.sweeper.storage={storage_url}", f"hydra.sweep.dir={directory}"
        )
        assert read_run_output(f"{directory}/trial-0001/seed-0").summary["iterations"] == 3
    assert "nothing was trained" in run_resume_command("b/s").stderr
    assert [study.n_trials for study in optuna.get_all_study_summaries(storage_url)] == [2, 2]


@pytest.mark.parametrize("file_name", ["best.yaml", "sweep.json", "study.db"])
def test_user_file_in_sweep_directory_is_not_overwritten(file_name):
    SWEEP_DIRECTORY.mkdir()
    (SWEEP_DIRECTORY / file_name).write_text(json.dumps({"user_data": 1}))
    expected_snapshot = snapshot_directory(SWEEP_DIRECTORY)
    process = run_sweep_command("-m", "algo=es", *TINY_OVERRIDES, exit_status=2)
    assert f"{file_name} belongs to no sweep" in process.stderr
    assert snapshot_directory(SWEEP_DIRECTORY) == expected_snapshot


def test_study_storage_error_names_its_root_cause(monkeypatch):
    def raise_disk_full(*args, **kwargs):
        cause = sqlite3.OperationalError("database or disk is full")
        raise optuna.exceptions.StorageInternalError("cannot commit") from cause

    monkeypatch.setattr(optuna.storages.RDBStorage, "create_new_study", raise_disk_full)
    plan = SimpleNamespace(
        directory=Path(),
        sweeper=SimpleNamespace(storage=None, study_name=None),
        manifest=SimpleNamespace(id="x"),
        objective=Objective("final_return", 1),
    )
    with pytest.raises(StorageError, match=r"database or disk is full\. The runs are intact"):
        StudyExporter(plan)


@pytest.mark.slow
def test_sweep_does_not_continue_on_changed_env():
    env_override = "env.id=awkward_envs:FailureInjector-v0"
    args = ["-m", "algo=es", env_override, "algo.sigma2=0.1,0.2", *TINY_OVERRIDES]
    run_sweep_command(*args)
    shutil.rmtree(SWEEP_DIRECTORY / "trial-0001")
    process = run_sweep_command(*args, exit_status=2, env=os.environ | {"REWARD_SCALE": "2"})
    assert "on another env" in process.stderr
