"""The migration of trials and Optuna studies of formats 1 and 2."""

import json
import shutil

import optuna
from sweep_helpers import SWEEP_DIRECTORY, read_results, run_resume_command, run_sweep_command

from hybrid_search.storage.migrations.sweep_trials import infer_trial_params, migrate_study_params


def test_inference_prefers_params_that_match_most_runs():
    matches_by_run = [[{"lr": 1}], [{"lr": 3}, {"lr": 2}], [], [{"lr": 2}]]
    assert infer_trial_params(matches_by_run) == [{"lr": 2}, {"lr": 1}, {"lr": 3}]


def test_study_params_are_renamed_only_before_format_3():
    params = {"algo.archive (algo=adaptive_ppo)": 8, "algo.keep_progress": "null", "algo": "es"}
    expected = {"algo.archive_size": 8, "algo.keep_optimizer_state": False, "algo": "es"}
    assert migrate_study_params(params, format_version=2) == expected
    assert migrate_study_params(params, format_version=3) == params


def test_external_study_with_old_names_restores_deleted_trial_and_is_rewritten():
    storage_url = "sqlite:///shared.db"
    run_sweep_command(
        "-m",
        "algo=es",
        "eval.every_steps=auto",
        "eval.max_interval_steps=int(interval(100,100000))",
        "stop.max_iterations=2",
        "eval.final_episodes=2",
        "hydra/sweeper/sampler=random",
        "hydra.sweeper.sampler.seed=0",
        "hydra.sweeper.n_trials=3",
        "hydra.sweep.dir=sweep",
        f"hydra.sweeper.storage={storage_url}",
    )
    expected_rows = read_results()
    expected_trials = optuna.load_study(study_name="sweep", storage=storage_url).trials

    optuna.delete_study(study_name="sweep", storage=storage_url)
    old_study = optuna.create_study(study_name="sweep", storage=storage_url, direction="maximize")
    sweep_id = json.loads((SWEEP_DIRECTORY / "sweep.json").read_text())["id"]
    old_study.set_user_attr("hybrid_search", {"format_version": 2, "id": sweep_id})
    old_study.set_user_attr("note", "written by the user")
    for trial in expected_trials:
        old_trial = optuna.trial.create_trial(
            params={"eval.longest_gap": trial.params["eval.max_interval_steps"]},
            distributions={"eval.longest_gap": trial.distributions["eval.max_interval_steps"]},
            value=trial.value,
            user_attrs=trial.user_attrs,
        )
        old_study.add_trial(old_trial)
    shutil.rmtree(SWEEP_DIRECTORY / "trial-0001")  # Only the study still has its parameters.

    run_resume_command("sweep")
    assert read_results() == expected_rows
    study = optuna.load_study(study_name="sweep", storage=storage_url)
    assert [trial.params for trial in study.trials] == [trial.params for trial in expected_trials]
    assert [trial.value for trial in study.trials] == [trial.value for trial in expected_trials]
    assert study.user_attrs == {
        "hybrid_search": {"format_version": 3, "id": sweep_id},
        "note": "written by the user",
    }
