"""A sweep is extended in its directory, and trains only the new runs."""

import pytest
from helpers import snapshot_directory
from sweep_helpers import (
    SWEEP_DIRECTORY,
    TINY_OVERRIDES,
    find_summary_files,
    load_study_trials,
    read_results,
    run_resume_command,
    run_sweep_command,
)

ARGUMENTS = [
    "-m",
    "env.id=toy_envs:Sticky-v0",
    "network.hidden=[]",
    "compile=false",
    *TINY_OVERRIDES,
    "stop.max_iterations=1",
]
ES_ARGUMENTS = [*ARGUMENTS, "algo.population=2"]


def read_results_without_trial_numbers(directory):
    # The total also counts probes, whose number depends on the restarts.
    return [row | {"trial": None, "total_env_steps": None} for row in read_results(directory)]


@pytest.mark.slow
def test_added_values_seeds_keys_and_algorithms_rank_like_a_single_sweep():
    run_sweep_command(*ES_ARGUMENTS, "algo=es", "algo.sigma2=0.1,0.2")
    snapshots = {path: snapshot_directory(path.parent) for path in find_summary_files()}
    run_resume_command("sweep", "algo.sigma2=0.3", "seeds=2")
    assert len(find_summary_files()) == 6
    run_sweep_command(
        *ES_ARGUMENTS, "algo=es,ppo", "algo.sigma2=0.1,0.3", "algo.shaping=zscore,rank"
    )
    assert {path: snapshot_directory(path.parent) for path in snapshots} == snapshots
    assert len(find_summary_files()) == 14
    assert len(load_study_trials()) == 7
    assert not (SWEEP_DIRECTORY / "set-aside").exists()

    full_space = ["algo.sigma2=0.1,0.2,0.3", "algo=es,ppo", "algo.shaping=rank,zscore", "seed=0,1"]
    run_sweep_command(*ES_ARGUMENTS, *full_space, "hydra.sweep.dir=reference")
    expected_rows = read_results_without_trial_numbers("reference")
    assert read_results_without_trial_numbers(SWEEP_DIRECTORY) == expected_rows
    (SWEEP_DIRECTORY / "study.db").unlink()
    assert "nothing was trained" in run_resume_command("sweep").stderr


def test_sweep_of_the_default_algorithm_is_extended_by_another():
    arguments = [*ARGUMENTS, "algo.horizon=4", "algo.clip=0.1,0.2"]
    run_sweep_command(*arguments)
    run_path = SWEEP_DIRECTORY / "trial-0001" / "seed-0"
    snapshot = snapshot_directory(run_path)
    run_sweep_command(*arguments, "algo=ppo,adaptive_ppo")
    assert sorted(row["algo"] for row in read_results()) == ["adaptive_ppo"] * 2 + ["ppo"] * 2
    assert snapshot
    assert snapshot_directory(run_path) == snapshot
