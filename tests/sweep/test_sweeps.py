"""End-to-end tests of grid and sampled sweeps, with real worker processes."""

import json
import signal
from pathlib import Path

import optuna
import pytest
from helpers import (
    kill_and_wait_for_workers,
    read_run_output,
    snapshot_directory,
    start_command,
    train_quickly,
    wait_until,
)
from omegaconf import OmegaConf
from sweep_helpers import (
    SWEEP_DIRECTORY,
    TINY_OVERRIDES,
    TINY_RUN_OVERRIDES,
    find_summary_files,
    get_run_path,
    load_study_trials,
    read_comparable_results,
    read_results,
    run_sweep_command,
)

from hybrid_search.storage.run_directory import RunDirectory

TOY_OVERRIDES = ["algo=es", "env.id=toy_envs:Sticky-v0", "algo.population=2", "network.hidden=[]"]
TPE_CONFIG = """
defaults:
  - config
  - override algo: es
  - override hydra/sweeper/sampler: tpe
seeds: 3
hydra:
  sweeper:
    n_trials: 10
    holdout_seeds: 1
    sampler: {seed: 1, n_startup_trials: 3}
    pruner: {_target_: optuna.pruners.ThresholdPruner, lower: 10}
    params:
      algo.sigma2: tag(log, interval(1e-4, 1.0))
"""


def snapshot_trials():
    return {path: snapshot_directory(path) for path in SWEEP_DIRECTORY.glob("trial-*")}


def is_run_in_progress(min_finished_count):
    """Return whether enough runs have finished, and another has a checkpoint but no summary."""
    checkpoint_paths = SWEEP_DIRECTORY.glob("trial-*/seed-*/checkpoint.safetensors")
    return len(find_summary_files()) >= min_finished_count and any(
        not path.with_name("summary.json").exists() for path in checkpoint_paths
    )


def test_grid_trains_each_point_once_and_matches_single_run():
    args = [
        "-m",
        "algo=es",
        "algo.sigma2=0.1,0.01,0.10,1e-3",
        "algo.population=range(2,4)",
        "seed=0,1",
        "hydra.sweeper.n_jobs=2",
        *TINY_OVERRIDES,
    ]
    stdout = run_sweep_command(*args).stdout
    trials = load_study_trials()
    points = [tuple(trial.params.values()) for trial in trials]
    assert len(points) == len(set(points)) == 6
    assert len(find_summary_files()) == 12
    scores = [float(row["objective"]) for row in read_results()]
    assert scores == sorted((trial.value for trial in trials), reverse=True)
    assert stdout.split()[:3] == ["rank", "trial", "state"]

    overrides = [f"{key}={value}" for key, value in trials[3].params.items()]
    single_run = train_quickly("es", "cartpole", *overrides, "seed=1", *TINY_RUN_OVERRIDES)
    assert read_run_output(get_run_path(3, seed=1)) == read_run_output(single_run.folder)

    expected_snapshots = snapshot_trials()
    assert "nothing was trained" in run_sweep_command(*args).stderr
    assert "eval.episodes" in run_sweep_command(*args, "eval.episodes=2", exit_status=2).stderr
    assert snapshot_trials() == expected_snapshots
    assert len(load_study_trials()) == 6


def test_builtin_sweep_accepts_fixed_values_runs_holdout_and_writes_runnable_config():
    fixed_overrides = ["algo.population=5", "optimizer.lr=1e-3"]
    stdout = run_sweep_command("-cn", "es_cartpole", *fixed_overrides, *TINY_OVERRIDES).stdout
    expected_params = [{"algo.sigma2": sigma2} for sigma2 in (0.1, 1e-3, 1e-4)]
    assert [trial.params for trial in load_study_trials()] == expected_params
    run_names = {path.parent.name for path in find_summary_files()}
    assert run_names == {f"seed-{seed}" for seed in range(5)}
    winner = read_results()[0]
    holdout_paths = sorted(SWEEP_DIRECTORY.glob(f"holdout/trial-000{winner['trial']}/seed-*"))
    summaries = [read_run_output(path).summary for path in holdout_paths]
    assert [summary["seed"] for summary in summaries] == list(range(1000, 1005))
    expected_return = sum(summary["final_return"] for summary in summaries) / 5
    assert float(winner["holdout_final_return"]) == pytest.approx(expected_return)
    assert "on 5 unseen seeds" in stdout

    run_sweep_command("-cn", "sweep/best.yaml", "hydra.run.dir=best")
    assert read_run_output("best") == read_run_output(holdout_paths[0])


@pytest.mark.slow
def test_sweep_compares_algorithms():
    algorithms = ["ppo", "es", "max_ppo"]
    run_sweep_command(
        "-m", f"algo={','.join(algorithms)}", "seed=range(2)", "compile=false", *TINY_OVERRIDES
    )
    assert sorted(row["algo"] for row in read_results()) == sorted(algorithms)
    assert {row["seeds"] for row in read_results()} == {"2"}


@pytest.mark.slow
def test_killed_or_terminated_grid_resumes_without_repeating_runs():
    run_overrides = [
        *TOY_OVERRIDES,
        "env.kwargs.delay=1e-4",
        "stop.max_iterations=25",
        "eval.final_episodes=2",
    ]
    args = [
        "-m",
        *run_overrides,
        "algo.sigma2=0.1,0.2,0.3,0.4,0.5",
        "seed=0,1",
        "checkpoint.every_seconds=0",
        "hydra.sweep.dir=sweep",
        "hydra.sweeper.n_jobs=2",
    ]
    with start_command(*args) as process:
        wait_until(lambda: is_run_in_progress(2), process)
        assert kill_and_wait_for_workers(process) >= 2
    assert optuna.trial.TrialState.RUNNING in {trial.state for trial in load_study_trials()}
    snapshots = {path.parent: snapshot_directory(path.parent) for path in find_summary_files()}
    with start_command(*args) as process:
        wait_until(lambda: is_run_in_progress(len(snapshots) + 1), process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    run_sweep_command(*args)

    assert {path: snapshot_directory(path) for path in snapshots} == snapshots
    trials = load_study_trials()
    assert [(trial.state.name, *trial.params.values()) for trial in trials] == [
        ("COMPLETE", sigma2) for sigma2 in (0.1, 0.2, 0.3, 0.4, 0.5)
    ]
    for trial in trials:
        sigma2_override = f"algo.sigma2={trial.params['algo.sigma2']}"
        single_run = train_quickly("es", None, *run_overrides, sigma2_override, "seed=1")
        expected_output = read_run_output(single_run.folder)
        assert read_run_output(get_run_path(trial.number, seed=1)) == expected_output


@pytest.mark.slow
def test_killed_tpe_sweep_samples_new_points_and_prunes():
    Path("tpe_sweep.yaml").write_text(TPE_CONFIG)
    args = [
        "-cn",
        "tpe_sweep",
        *TINY_OVERRIDES,
        "stop.max_iterations=60",
        "hydra.sweeper.objective=final_return",
    ]
    with start_command(*args) as process:
        wait_until(lambda: len(find_summary_files()) >= 3, process)
        kill_and_wait_for_workers(process)
    run_sweep_command(*args)
    trials = load_study_trials()
    assert len({trial.params["algo.sigma2"] for trial in trials}) == len(trials) == 10
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for row in read_results():
        run_count = len(list(SWEEP_DIRECTORY.glob(f"trial-{int(row['trial']):04d}/seed-*")))
        assert run_count == int(row["seeds"])
        assert (run_count == 3) == (row["state"] == "complete")


def test_failed_trials_are_recorded_and_sweep_continues():
    args = [
        "-m",
        *TOY_OVERRIDES,
        "env.kwargs.after_steps=3",
        "env.kwargs.failure=nan_observation,null,raise,nan_reward",
        "algo.sigma2=0,0.1",
        *TINY_OVERRIDES,
    ]
    assert "7 of 8 trials failed" in run_sweep_command(*args, exit_status=3).stderr
    reasons = {int(row["trial"]): row["reason"] for row in read_results()}
    assert "algo.sigma2=0" in reasons[0]
    assert "an observation that is not finite" in reasons[1]
    assert reasons[3] == ""
    assert "ZeroDivisionError: the user's own bug" in reasons[5]
    assert 'toy_envs.py", line' in (get_run_path(5, seed=0) / "failure.txt").read_text()
    assert "a reward that is not finite" in reasons[7]
    study_states = [trial.state.name for trial in load_study_trials()]
    assert study_states == ["FAIL"] * 3 + ["COMPLETE"] + ["FAIL"] * 4
    assert "nothing was trained" in run_sweep_command(*args, exit_status=3).stderr


@pytest.mark.parametrize(
    "invalid_override", ["algo.sigma=0.1", "env.id=Nope-v0", "algo.population=1000000000"]
)
def test_override_that_would_fail_every_trial_stops_sweep_before_start(invalid_override):
    process = run_sweep_command(
        "-m", "algo=es", "optimizer.lr=0.1,0.2", invalid_override, *TINY_OVERRIDES, exit_status=2
    )
    assert len(process.stderr.splitlines()) == 1
    assert invalid_override in process.stderr
    assert not SWEEP_DIRECTORY.exists()


def test_env_missing_from_envpool_stops_sweep_before_start():
    args = ["-m", *TOY_OVERRIDES, "env.backend=envpool", "optimizer.lr=0.1,0.2", *TINY_OVERRIDES]
    assert "envpool does not have" in run_sweep_command(*args, exit_status=2).stderr
    assert not SWEEP_DIRECTORY.exists()


@pytest.mark.slow
def test_idle_worker_does_not_wait_for_slow_run():
    args = [
        "-m",
        *TOY_OVERRIDES,
        "env.kwargs.delay=5,0,1e-9,1e-8",
        "env.kwargs.after_steps=1",
        "hydra.sweeper.n_jobs=2",
        *TINY_OVERRIDES,
    ]
    with start_command(*args) as process:
        wait_until(lambda: len(find_summary_files()) == 3, process)
        assert not (get_run_path(0, seed=0) / "summary.json").exists()


def test_external_storage_with_default_directory_continues_same_study():
    storage_url = "sqlite:///shared.db"
    args = [
        "-m",
        "algo=es",
        "algo.sigma2=0.1,0.2",
        *TINY_RUN_OVERRIDES,
        f"hydra.sweeper.storage={storage_url}",
        "hydra.sweeper.objective=steps_to_target",
    ]
    run_sweep_command(*args)
    assert "nothing was trained" in run_sweep_command(*args).stderr
    study = optuna.load_study(study_name=None, storage=storage_url)
    assert study.direction == optuna.study.StudyDirection.MINIMIZE
    assert [trial.value for trial in study.trials] == [2e6, 2e6]


def test_stock_optuna_sweeper_maximizes_final_return():
    run_sweep_command(
        "-m",
        "algo=es",
        "algo.sigma2=interval(0.01,0.5)",
        "stop.max_iterations=20",
        "eval.final_episodes=10",
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.sampler.seed=0",
    )
    (directory,) = Path("multirun").iterdir()
    final_returns = [
        json.loads(path.read_text())["final_return"] for path in directory.glob("*/summary.json")
    ]
    assert len(final_returns) == 4
    assert min(final_returns) < max(final_returns)
    results_text = (directory / "optimization_results.yaml").read_text()
    assert f"best_value: {max(final_returns)}" in results_text


@pytest.mark.slow
def test_submitit_local_matches_single_run_and_records_failures():
    run_sweep_command(
        "-m",
        *TOY_OVERRIDES,
        "env.kwargs.after_steps=3",
        "env.kwargs.failure=null,raise",
        "hydra/launcher=submitit_local",
        *TINY_RUN_OVERRIDES,
        exit_status=3,
    )
    (directory,) = Path("multirun").iterdir()
    single_run = train_quickly("es", None, *TOY_OVERRIDES, *TINY_RUN_OVERRIDES)
    assert read_run_output(directory / "trial-0000/seed-0") == read_run_output(single_run.folder)
    assert "the user's own bug" in (directory / "results.csv").read_text()


@pytest.mark.slow
def test_strings_in_sweep_file_reach_env_and_run_configs_unchanged():
    codes = ["600519", "2024_01", "1.10", "1.1", "1e3", "a,b", "Zürich", "null", "it's"]
    config = {"hydra": {"sweeper": {"holdout_seeds": 0, "params": {"env.kwargs.code": codes}}}}
    Path("codes.yaml").write_text(json.dumps(config, ensure_ascii=False), "utf-8")
    args = [
        "-cn",
        "codes",
        "algo=es",
        "env.id=awkward_envs:FailureInjector-v0",
        "env=gym",
        "seeds=1",
        *TINY_OVERRIDES,
    ]
    run_sweep_command(*args)
    assert sorted(row["env.kwargs.code"] for row in read_results()) == sorted(codes)
    assert {row["final_return"] for row in read_results()} == {"10.0"}
    run_configs = [RunDirectory(path.parent).read_config() for path in find_summary_files()]
    assert [run_config["env"]["kwargs"]["code"] for run_config in run_configs] == codes
    config_path = get_run_path(codes.index("1e3"), seed=0) / "config.yaml"
    assert OmegaConf.load(config_path).env.kwargs.code == "1e3"
    (SWEEP_DIRECTORY / "study.db").unlink()
    assert "nothing was trained" in run_sweep_command(*args).stderr
    for path in (SWEEP_DIRECTORY / "study.db", *SWEEP_DIRECTORY.glob("trial-*/trial.json")):
        path.unlink()
    assert "nothing was trained" in run_sweep_command(*args).stderr


@pytest.mark.slow
def test_override_order_changes_no_result_and_setting_can_interpolate_seed():
    fixed_overrides = [
        "env.id=awkward_envs:Curriculum-v0",
        "env.kwargs.level=${seed}",
        "eval.final_episodes=2",
        "compile=false",
        "algo.population=2",
        "stop.allow_overshoot=true",
    ]
    swept_overrides_by_directory = {
        "a": ["algo=es,max_ppo", "stop.max_env_steps=20,40", "seed=1,2"],
        "b": ["seed=2,1", "stop.max_env_steps=40,20", "algo=max_ppo,es"],
    }
    rows_by_directory = {}
    for directory, swept_overrides in swept_overrides_by_directory.items():
        process = run_sweep_command(
            "-m", *swept_overrides, *fixed_overrides, f"hydra.sweep.dir={directory}"
        )
        assert "budget of 40 env steps" in process.stdout
        rows_by_directory[directory] = [
            row | {"trial": None} for row in read_comparable_results(directory)
        ]
    assert rows_by_directory["a"] == rows_by_directory["b"]
    assert {row["final_return"] for row in rows_by_directory["a"]} == {"3.0"}
    assert Path("a/best.yaml").read_text() == Path("b/best.yaml").read_text()
    process = run_sweep_command(
        "-m", *swept_overrides_by_directory["b"], *fixed_overrides, "hydra.sweep.dir=a"
    )
    assert "nothing was trained" in process.stderr
