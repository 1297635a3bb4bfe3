"""Runs and policies that earlier releases stored must open. Never regenerate these fixtures.

`format_2/commands.json` has the overrides of each run in `format_2/finished`. The run of the same
name in `format_2/unfinished` had the same overrides, and was interrupted about half way.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import compose_settings, read_run_output, run_command, snapshot_directory

import hybrid_search
from hybrid_search import cli, load_policy
from hybrid_search.algorithms.adaptive_ppo import Phase
from hybrid_search.settings.base import flatten_dict
from hybrid_search.storage.files import read_safetensors
from hybrid_search.storage.migrations.renames import RENAMED_KEYS
from hybrid_search.storage.migrations.settings import migrate_settings
from hybrid_search.storage.run_directory import RunDirectory

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
FORMAT_2_COMMANDS = json.loads((FORMAT_2 / "commands.json").read_text())
RUNS_WITH_REMOVED_SETTINGS = ("ending_relief", "adaptive_genetic")
KEYS_WITH_NEW_DEFAULTS = {
    "stop.allow_overshoot",
    "eval.episodes",
    "eval.final_episodes",
    "env.convert_lists",
    "env.find_hidden_masks",
}


def copy_run(source):
    """Copy a stored run into the working directory, and return its `RunDirectory`."""
    return RunDirectory(shutil.copytree(source, source.name))


@pytest.fixture(autouse=True)
def add_fixture_modules_to_path(monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_2)


def assert_same_training(run_directory, expected_run_directory):
    """Compare two runs up to rounding, which differs between processors and releases."""
    output = read_run_output(run_directory.path)
    expected_output = read_run_output(expected_run_directory.path)
    for row, expected_row in zip(output.metrics, expected_output.metrics, strict=True):
        # The earlier releases did not log the reductions of `info` values.
        comparable_row = {
            name: value
            for name, value in row.items()
            if not name.endswith(("_sum", "_mean", "_min", "_max")) or name in expected_row
        }
        assert comparable_row == pytest.approx(expected_row, rel=1e-3, abs=1e-4)
    for key in ("final_return", "best_return"):
        assert output.summary[key] == pytest.approx(expected_output.summary[key], rel=1e-3)
    for key in ("env_steps", "eval_steps", "init_from"):
        assert output.summary[key] == expected_output.summary[key]
    np.testing.assert_allclose(
        run_directory.read_checkpoint()["params"],
        expected_run_directory.read_checkpoint()["params"],
        atol=1e-4,
    )


@pytest.mark.parametrize(
    "name", [name for name in FORMAT_2_COMMANDS if name not in RUNS_WITH_REMOVED_SETTINGS]
)
def test_unfinished_format_2_run_resumes_to_result_of_its_release(name):
    run_directory = copy_run(FORMAT_2 / "unfinished" / name)
    stored_metrics = run_directory.read_metrics()
    cli.main(["resume", name])
    metrics = run_directory.read_metrics()
    assert len(metrics) > len(stored_metrics) > 1
    assert metrics[: len(stored_metrics)] == stored_metrics
    assert_same_training(run_directory, RunDirectory(FORMAT_2 / "finished" / name))
    _, checkpoint_values = read_safetensors(run_directory.checkpoint_path, "")
    assert checkpoint_values["format_version"] == 3


@pytest.mark.parametrize("name", FORMAT_2_COMMANDS)
def test_finished_format_2_run_is_unchanged_by_resume_and_evaluates_to_stored_return(name, capsys):
    run_directory = copy_run(FORMAT_2 / "finished" / name)
    files_before = snapshot_directory(name)
    cli.main(["resume", name])
    assert snapshot_directory(name) == files_before
    capsys.readouterr()
    cli.main(["eval", name, "--last", "--episodes", "2"])
    printed_return = float(capsys.readouterr().out.split("return ")[1].split()[0])
    assert printed_return == pytest.approx(run_directory.read_summary()["final_return"], abs=0.06)


@pytest.mark.parametrize("name", ["ppo", "es_ppo", "max_ppo", "pbt", "adaptive_novelty", "gru"])
def test_format_2_run_continues_by_its_command_with_new_setting_names(name):
    command = FORMAT_2_COMMANDS[name].replace("algo.rival_share=null", "")
    for old_key, new_key in RENAMED_KEYS.items():
        command = command.replace(f"{old_key}=", f"{new_key}=")
    run_directory = copy_run(FORMAT_2 / "unfinished" / name)
    stored_values = flatten_dict(run_directory.read_config())
    current_values = flatten_dict(compose_settings(*command.split()).to_dict())
    assert stored_values["stop.allow_overshoot"]
    assert stored_values.keys() <= current_values.keys()
    changed_keys = {key for key, value in stored_values.items() if value != current_values[key]}
    assert changed_keys <= KEYS_WITH_NEW_DEFAULTS
    hybrid_search.train(overrides=command.split(), run_dir=name, quiet=True)
    assert_same_training(run_directory, RunDirectory(FORMAT_2 / "finished" / name))


def test_finished_format_2_run_is_archived_and_extended():
    run_directory = copy_run(FORMAT_2 / "finished/alt_ppo")
    stored_summary = run_directory.read_summary()
    cli.main(["resume", "alt_ppo", "stop.max_iterations=10"])
    assert run_directory.read_summary()["iterations"] == 10
    (archived_run,) = run_directory.list_archived_results()
    assert archived_run.read_summary() == stored_summary


def test_format_2_run_with_removed_settings_resumes_with_warning(caplog):
    run_directory = copy_run(FORMAT_2 / "unfinished/ending_relief")
    cli.main(["resume", "ending_relief"])
    assert run_directory.read_summary()["iterations"] == 8
    for key in ("algo.ending_relief", "algo.advantage_memory"):
        assert f"The stored run has {key}=" in caplog.text


def test_format_2_run_stopped_in_genetic_phase_continues_with_ppo_from_incumbent(caplog):
    run_directory = copy_run(FORMAT_2 / "unfinished/adaptive_genetic")
    stored_metrics = run_directory.read_metrics()
    stored_arrays, _ = read_safetensors(run_directory.checkpoint_path, "")
    stored_incumbent = stored_arrays["algorithm.0/incumbent"]
    assert stored_metrics[-1]["stage"] == 3
    assert not np.array_equal(stored_arrays["algorithm.0/candidate"], stored_incumbent)
    candidate = run_directory.read_checkpoint()["algorithm"]["candidate"]
    assert np.array_equal(candidate, stored_incumbent)

    cli.main(["resume", "adaptive_genetic"])
    metrics = run_directory.read_metrics()
    assert metrics[:21] == stored_metrics
    assert [row["stage"] for row in metrics[21:]] == [Phase.PPO] * 19 + [Phase.ES] * 10
    assert run_directory.read_summary()["iterations"] == 50
    assert "algo.rival_share=0.5, which was removed" in caplog.text


def test_init_from_format_2_run_equals_that_of_its_release():
    copy_run(FORMAT_2 / "finished/ppo")
    overrides = FORMAT_2_COMMANDS["warm_start"].replace("finished/ppo", "ppo").split()
    overrides += ["init_from_best=false", "adapt_inherited_stats=false"]
    result = hybrid_search.train(overrides=overrides, quiet=True)
    expected_metrics = RunDirectory(FORMAT_2 / "finished/warm_start").read_metrics()
    for name in ("value_loss", "eval_return"):
        expected_values = [row[name] for row in expected_metrics]
        assert [row[name] for row in result.metrics] == pytest.approx(expected_values, rel=1e-3)


def test_format_2_policy_file_gives_stored_actions():
    policy = load_policy(FORMAT_2 / "policy")
    stored = json.loads((FORMAT_2 / "policy/actions.json").read_text())
    actions = [policy(np.array(observation)) for observation in stored["observations"]]
    np.testing.assert_allclose(actions, stored["actions"], rtol=1e-4)
    assert policy.network.gru_hidden_size == 4


def test_migration_keeps_user_defined_setting_that_has_an_old_builtin_name():
    algo = {"name": "custom:custom", "spread": 2, "archive": 5, "replay": True}
    assert migrate_settings({"algo": algo}) == {"algo": algo}


@pytest.mark.parametrize("streak_key", ["patience", "target_streak"])
def test_migration_adds_no_setting_to_user_defined_algorithm(streak_key):
    names = ["population", "shared_seeds", "sigma2", "mirrored", "gae_lambda", "ppo_iterations"]
    algo = dict.fromkeys(names, 1) | {"name": "custom:custom"}
    values = {"init_from": None, "algo": algo, "stop": {streak_key: None}}
    assert migrate_settings(values)["algo"] == algo


@pytest.mark.parametrize("algorithm", ["adaptive_ppo", "es_ppo", "max_ppo", "pbt", "es"])
def test_migration_leaves_format_3_settings_unchanged(algorithm):
    values = compose_settings(f"algo={algorithm}", "env=pendulum").to_dict()
    assert migrate_settings(values) == values


def test_format_1_run_evaluates_to_stored_return_and_extends(capsys):
    run_directory = copy_run(FORMAT_1 / "run")
    stored_summary = run_directory.read_summary()
    stored_metrics = run_directory.read_metrics()
    assert stored_metrics[0]["untrained_return"] == stored_metrics[0]["eval_return"]
    assert load_policy("run")(np.zeros(2)).shape == (2,)
    assert load_policy("run", best=True).is_equivalent_to(load_policy("run", best=False))
    cli.main(["eval", "run", "--episodes", "3"])
    assert f"return {stored_summary['final_return']:.1f} ±" in capsys.readouterr().out

    cli.main(["resume", "run", "stop.max_iterations=3"])
    summary = run_directory.read_summary()
    assert run_directory.read_metrics()[:2] == stored_metrics
    assert summary["iterations"] == 3
    assert summary["stretches"][0]["versions"]["hybrid-search"] == "0.1.0"
    assert RunDirectory("run/earlier/154-steps").read_summary() == stored_summary


def test_unfinished_format_1_run_continues_by_its_command_to_result_of_its_release():
    run_directory = copy_run(FORMAT_1 / "unfinished")
    process = run_command(
        "algo=ppo", "env=lunar_lander", "compile=false", "workers=1", "network.hidden=[3]",
        "algo.horizon=8", "algo.num_envs=2", "algo.epochs=1", "stop.max_env_steps=640",
        "eval.final_episodes=2", "eval.episodes=1", "hydra.run.dir=unfinished",
    )  # fmt: skip
    assert "Keeping the stored algo.entropy_coef=0.01, algo.gae_lambda=0.98" in process.stderr
    stored_values = run_directory.read_config()
    assert not stored_values["env"]["reuse_instances"]
    assert stored_values["eval"]["every_steps"] == 50000
    summary = run_directory.read_summary()
    assert summary["final_return"] == pytest.approx(-619.9386)
    assert summary["repeatable"]


def test_finished_format_1_adaptive_run_extends_in_es_phase():
    run_directory = copy_run(FORMAT_1 / "adaptive")
    files_before = snapshot_directory("adaptive")
    stored_metrics = run_directory.read_metrics()
    cli.main(["resume", "adaptive"])
    assert snapshot_directory("adaptive") == files_before
    cli.main(["resume", "adaptive", "stop.max_iterations=22"])
    metrics = run_directory.read_metrics()
    assert metrics[:20] == stored_metrics
    assert [row["stage"] for row in metrics[20:]] == [Phase.ES, Phase.ES]


def test_format_1_adaptive_run_killed_during_race_continues_with_best_learner():
    run_directory = copy_run(FORMAT_1 / "adaptive_race")
    stored_arrays, _ = read_safetensors(run_directory.checkpoint_path, "")
    checkpoint = run_directory.read_checkpoint()
    assert np.array_equal(checkpoint["algorithm"]["candidate"], stored_arrays["algorithm.1/leader"])
    actor_params = load_policy("adaptive_race", best=False).parameters
    assert np.array_equal(checkpoint["params"][:, : actor_params.shape[1]], actor_params)

    stored_metrics = run_directory.read_metrics(checkpoint["metrics_size"])
    cli.main(["resume", "adaptive_race"])
    metrics = run_directory.read_metrics()
    assert metrics[: len(stored_metrics)] == stored_metrics
    assert run_directory.read_summary()["env_steps"] >= 2400
    assert {row["stage"] for row in metrics[len(stored_metrics) :]} == {Phase.PPO, Phase.ES}
