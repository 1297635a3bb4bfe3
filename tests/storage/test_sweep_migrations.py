"""Sweeps that earlier releases stored must open and continue. Never regenerate the fixtures."""

import json
import shutil
from itertools import product, takewhile
from pathlib import Path

import pytest
import yaml
from helpers import run_command, snapshot_directory
from sweep_helpers import load_study_trials, read_results, run_resume_command, run_sweep_command

from hybrid_search import cli, load_results
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.report.sweep_view import SweepView
from hybrid_search.config.compose import compose_config
from hybrid_search.errors import ConfigError
from hybrid_search.storage.migrations.renames import RENAMED_KEYS
from hybrid_search.storage.migrations.sweep_v2 import (
    check_no_removed_settings,
    list_format_2_spellings,
)
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.storage.sweep_manifest import read_sweep_manifest
from hybrid_search.sweep.manifest import load_manifest
from hybrid_search.sweep.plugins import install_defaults

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
FORMAT_2_COMMANDS = json.loads((FORMAT_2 / "sweep_commands.json").read_text())
PPO_GRID = "multirun/sweep_84ca883b"
FINISHED_FORMAT_2_SWEEPS = [name for name in FORMAT_2_COMMANDS if not name.endswith("paused")]


def copy_fixture(root, name):
    shutil.copytree(root / name, name, symlinks=True)


def snapshot_runs(directory):
    """Snapshot every run's files, except the lock file that checking a paused run creates."""
    snapshots = {
        path: snapshot
        for run_path in Path(directory).glob("**/seed-*")
        for path, snapshot in snapshot_directory(run_path).items()
        if path.name != ".lock"
    }
    assert snapshots
    return snapshots


def get_upgraded_command(name):
    """Return a format-2 sweep's original arguments with the current names."""
    arguments = []
    for argument in FORMAT_2_COMMANDS[name].split():
        key, separator, value = argument.partition("=")
        value = value.replace("mean_return", "return_auc")
        arguments.append(RENAMED_KEYS.get(key, key) + separator + value)
    return arguments


def continue_sweep(name, entry_point):
    if entry_point == "resume":
        return run_resume_command(name)
    return run_sweep_command(*get_upgraded_command(name))


def assert_same_results(rows, format_2_rows):
    """Check the ranking, the parameters and the scores against a format-2 `results.csv`."""
    assert len(rows) == len(format_2_rows)
    for row, old_row in zip(rows, format_2_rows, strict=True):
        for column, old_value in old_row.items():
            if column in ("objective", "holdout_objective") and old_value:
                assert float(row[column]) == pytest.approx(float(old_value), rel=1e-4)
            elif column in ("rank", "trial", "state", "seeds") or "." in column:
                assert row[RENAMED_KEYS.get(column, column)] == old_value


def write_format_2_manifest(**changes):
    """Write a variant of the grid fixture's manifest to `sweep/`."""
    manifest = json.loads((FORMAT_2 / "sweeps/grid/sweep.json").read_text()) | changes
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps(manifest))


def read_format_2_base_config(**algo_values):
    base_config = json.loads((FORMAT_2 / "sweeps/grid/sweep.json").read_text())["bases"][""]
    base_config["algo"] |= algo_values
    return base_config


def update_algo_settings(config_path, **algo_values):
    """Change settings in a copied config file, and keep the comments at its start."""
    text = config_path.read_text()
    header = "".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True)))
    config = yaml.safe_load(text)
    config["algo"] |= algo_values
    config_path.write_text(header + yaml.safe_dump(config, sort_keys=False))


def create_sweep_with_removed_setting(*, is_swept):
    """Copy the PPO grid fixture to `sweep/`, as if it had used `algo.ending_relief`."""
    shutil.copytree(FORMAT_2 / PPO_GRID, "sweep", symlinks=True)
    manifest_path = Path("sweep/sweep.json")
    manifest = json.loads(manifest_path.read_text())
    if is_swept:
        # The fixture's two values of `algo.clip` become those of the removed setting.
        manifest = json.loads(json.dumps(manifest).replace("algo.clip", "algo.ending_relief"))
        results_path = Path("sweep/results.csv")
        results_path.write_text(results_path.read_text().replace("algo.clip", "algo.ending_relief"))
        trial_settings = [{"clip": 0.2, "ending_relief": value} for value in (0.1, 0.2)]
    else:
        manifest["fixed"]["algo.ending_relief"] = "algo.ending_relief=0.5"
        manifest["bases"][""]["algo"]["ending_relief"] = 0.5
        trial_settings = [{"ending_relief": 0.5}] * 2
    manifest_path.write_text(json.dumps(manifest))
    run_paths = sorted(Path("sweep").glob("trial-*/seed-0"))
    for run_path, algo_values in zip(run_paths, trial_settings, strict=True):
        update_algo_settings(run_path / "config.yaml", **algo_values)


def read_grid_trials():
    """Return the sorted values of the three settings that vary in the copied grid fixture."""
    configs = [
        RunDirectory(path).read_config() for path in Path().glob("sweeps/grid/trial-*/seed-0")
    ]
    keys = ("reuse_rollouts", "keep_optimizer_state", "apply_mean_update")
    return sorted(tuple(config["algo"][key] for key in keys) for config in configs)


def test_format_1_sweep_is_recognized_as_finished():
    copy_fixture(FORMAT_1, "sweep")
    snapshots = snapshot_runs("sweep")
    arguments = (
        "-m algo=es network.hidden=[3] algo.sigma2=0.1,0.2 stop.max_iterations=2 "
        "eval.final_episodes=1 hydra.sweep.dir=sweep"
    )
    assert "nothing was trained" in run_command(*arguments.split()).stderr
    assert snapshot_runs("sweep") == snapshots


def test_format_1_sweep_is_extended():
    copy_fixture(FORMAT_1, "sweep")
    snapshot = snapshot_directory("sweep/trial-0001/seed-0")
    run_resume_command("sweep", "seeds=2", "algo.sigma2=0.3")
    process = run_resume_command("sweep")
    assert "nothing was trained" in process.stderr
    assert "began in release 0.1.0" in process.stdout
    trials = sorted((row["algo.sigma2"], row["seeds"]) for row in read_results())
    assert trials == [("0.1", "2"), ("0.2", "2"), ("0.3", "2")]
    assert snapshot_directory("sweep/trial-0001/seed-0") == snapshot
    assert read_sweep_manifest(Path("sweep"))["source_format_version"] == 1


def test_format_1_adaptive_sweep_is_recognized_despite_changed_defaults():
    copy_fixture(FORMAT_1, "adaptive_sweep")
    snapshots = snapshot_runs("adaptive_sweep")
    arguments = (
        "-m algo=adaptive_ppo env=deep_sea env.kwargs.size=3 network.hidden=[3] compile=false "
        "algo.horizon=2 algo.clip=0.1,0.2 stop.max_iterations=2 eval.final_episodes=1 "
        "hydra.sweep.dir=adaptive_sweep"
    )
    assert "nothing was trained" in run_sweep_command(*arguments.split()).stderr
    assert snapshot_runs("adaptive_sweep") == snapshots


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["command", "resume"])
def test_format_1_tpe_sweep_keeps_its_ranking_and_retrains_a_missing_run(entry_point):
    copy_fixture(FORMAT_1, "tpe_sweep")
    shutil.copy(FORMAT_1 / "tpe.yaml", ".")
    old_rows = read_results("tpe_sweep")
    old_params = [trial.params for trial in load_study_trials("tpe_sweep")]
    shutil.rmtree("tpe_sweep/trial-0001/seed-1")
    if entry_point == "command":
        run_sweep_command("-cn", "tpe", "hydra.sweep.dir=tpe_sweep")
        Path("tpe_sweep/study.db").unlink()
        run_resume_command("tpe_sweep")
    else:
        run_resume_command("tpe_sweep", "hydra.sweeper.holdout_seeds=1")
    for old_row, row in zip(old_rows, read_results("tpe_sweep"), strict=True):
        assert float(row["objective"]) == pytest.approx(float(old_row["objective"]))
        assert all(row[key] == old_row[key] for key in ("trial", "state", "algo", "optimizer.lr"))
    assert [trial.params for trial in load_study_trials("tpe_sweep")] == old_params
    assert "pruned" in {row["state"] for row in old_rows}


@pytest.mark.parametrize("entry_point", ["command", "resume"])
@pytest.mark.parametrize("name", FINISHED_FORMAT_2_SWEEPS)
def test_finished_format_2_sweep_keeps_its_runs_and_ranking(name, entry_point):
    copy_fixture(FORMAT_2, name)
    snapshots = snapshot_runs(name)
    assert "nothing was trained" in continue_sweep(name, entry_point).stderr
    assert snapshot_runs(name) == snapshots
    assert_same_results(read_results(name), read_results(FORMAT_2 / name))
    assert json.loads(Path(name, "sweep.json").read_text())["format_version"] == 3
    assert not Path(name, "set-aside").exists()


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["command", "resume"])
def test_paused_format_2_tuning_sweep_ends_like_the_uninterrupted_one(entry_point):
    name = "sweeps/tuning_paused"
    copy_fixture(FORMAT_2, name)
    continue_sweep(name, entry_point)
    assert_same_results(read_results(name), read_results(FORMAT_2 / "sweeps/tuning_finished"))
    assert not Path(name, "set-aside").exists()


def test_swept_keep_progress_sets_both_successors_in_new_trials():
    copy_fixture(FORMAT_2, "sweeps/grid")
    run_resume_command("sweeps/grid", "algo.reuse_rollouts=3")
    expected_trials = [(count, flag, flag) for count in (1, 2, 3) for flag in (False, True)]
    assert read_grid_trials() == expected_trials


def test_sweep_over_keep_progress_is_rebuilt_without_training_if_its_manifest_is_lost():
    name = "sweeps/grid"
    copy_fixture(FORMAT_2, name)
    Path(name, "sweep.json").unlink()
    snapshots = snapshot_runs(name)
    assert "nothing was trained" in continue_sweep(name, "command").stderr
    assert snapshot_runs(name) == snapshots


def test_sweeping_both_successors_of_keep_progress_trains_only_new_configurations():
    name = "sweeps/grid"
    copy_fixture(FORMAT_2, name)
    snapshots = snapshot_runs(name)
    run_sweep_command(*get_upgraded_command(name), "algo.apply_mean_update=true,false")
    assert read_grid_trials() == list(product((1, 2), (False, True), (False, True)))
    assert snapshots.items() <= snapshot_runs(name).items()
    assert len(read_results(name)) == 8


@pytest.mark.parametrize("is_swept", [False, True], ids=["fixed", "swept"])
def test_sweep_with_a_removed_setting_is_readable_but_not_continued(
    is_swept, blank_figures, capsys
):
    create_sweep_with_removed_setting(is_swept=is_swept)
    snapshot = snapshot_directory("sweep")
    resume_process = run_resume_command("sweep", "seeds=2", exit_status=2)
    arguments = [*get_upgraded_command(PPO_GRID), "seeds=2", "hydra.sweep.dir=sweep"]
    command_process = run_sweep_command(*arguments, exit_status=2)
    for process in (resume_process, command_process):
        assert "algo.ending_relief" in process.stderr
        assert "reported but not continued" in process.stderr
    assert snapshot_directory("sweep") == snapshot

    assert len(load_results("sweep")) == 2
    cli.main(["status", "sweep"])
    assert "2 complete" in capsys.readouterr().out
    cli.main(["report", "sweep"])
    assert "Skipped" not in Path("report/index.html").read_text()
    if is_swept:
        view = SweepView(Path("sweep"), map(Run.load, Path("sweep").glob("trial-*/seed-0")))
        assert {row["algo.ending_relief"] for row in view.create_ranking_table()} == {"0.1", "0.2"}


def test_sweep_whose_runs_had_the_genetic_search_continues_unless_it_is_swept(caplog):
    config_path = FORMAT_2 / "finished/adaptive_genetic/config.yaml"
    stored_configs = [yaml.safe_load(config_path.read_text())]
    check_no_removed_settings(Path("sweep"), stored_configs)
    assert "had a genetic search (algo.rival_share)" in caplog.text
    with pytest.raises(ConfigError, match=r"over algo\.rival_share, which was removed"):
        check_no_removed_settings(Path("sweep"), stored_configs, ["algo.rival_share"])


def test_sweep_with_a_removed_setting_is_not_continued_if_its_manifest_is_lost():
    create_sweep_with_removed_setting(is_swept=False)
    Path("sweep/sweep.json").unlink()
    snapshot = snapshot_directory("sweep")
    arguments = [*get_upgraded_command(PPO_GRID), "seeds=2", "hydra.sweep.dir=sweep"]
    assert "algo.ending_relief=0.5" in run_sweep_command(*arguments, exit_status=2).stderr
    assert snapshot_directory("sweep") == snapshot


def test_format_1_sweep_with_a_removed_setting_is_not_continued():
    copy_fixture(FORMAT_1, "tpe_sweep")
    manifest_path = Path("tpe_sweep/sweep.json")
    manifest = json.loads(manifest_path.read_text())
    manifest["identity"]["algo.advantage_memory (for algo=ppo)"] = "0.9"
    manifest_path.write_text(json.dumps(manifest))
    assert "algo.advantage_memory=0.9" in run_resume_command("tpe_sweep", exit_status=2).stderr


def test_best_config_with_a_removed_setting_runs_with_one_warning():
    shutil.copy(FORMAT_2 / PPO_GRID / "best.yaml", ".")
    update_algo_settings(Path("best.yaml"), ending_relief=0.5)
    process = run_sweep_command("-cn", "best.yaml", "hydra.run.dir=rerun")
    assert process.stderr.count("The stored run has algo.ending_relief=0.5") == 1


def test_run_added_to_a_format_1_sweep_keeps_its_score_when_it_is_extended():
    copy_fixture(FORMAT_1, "sweep")
    run_resume_command("sweep", "seed=0,7")
    expected_scores = {row["trial"]: row["objective"] for row in read_results()}
    run_resume_command("sweep/trial-0000/seed-7", "stop.max_iterations=3")
    assert "nothing was trained" in run_resume_command("sweep").stderr
    assert {row["trial"]: row["objective"] for row in read_results()} == expected_scores


@pytest.mark.parametrize(
    ("root", "name", "has_notice"),
    [(FORMAT_1, "sweep", True), (FORMAT_2, "sweeps/grid", False)],
    ids=["format-1", "format-2"],
)
def test_only_a_format_1_sweep_has_the_return_auc_notice(root, name, has_notice, blank_figures):
    copy_fixture(root, name)
    notice = "began in release 0.1.0"
    assert (notice in run_resume_command(name).stdout) == has_notice
    cli.main(["report", name])
    assert (notice in Path("report/index.html").read_text()) == has_notice


def test_manifest_keys_are_renamed_in_conditions_overrides_and_interpolations():
    write_format_2_manifest(
        swept=["algo.scale_noise", "algo.least_noise"],
        values={"algo.scale_noise": [None, True]},
        cases=[
            {
                "when": {"algo.scale_noise": ["null"]},
                "axes": {"algo.least_noise": [0.1, 0.2]},
                "is_shipped": False,
            }
        ],
        fixed={
            "eval.longest_gap": "++eval.longest_gap=${algo.replay}",
            "env.use_masks": "++env.use_masks=null",
            "algo.ending_relief": "algo.ending_relief=null",
        },
        bases={"": read_format_2_base_config(epochs="${algo.replay}")},
    )
    space = load_manifest(Path("sweep")).space
    grid = space.build_grid()
    assert grid == [
        {"algo.scale_noise": False, "algo.min_action_std": 0.1},
        {"algo.scale_noise": False, "algo.min_action_std": 0.2},
        {"algo.scale_noise": True},
    ]
    assert space.fixed_overrides == {
        "eval.max_interval_steps": "++eval.max_interval_steps=${algo.reuse_rollouts}",
        "env.use_masks": "++env.use_masks=false",
    }
    algo = space.resolve_values(grid[0])["algo"]
    assert algo["epochs"] == algo["reuse_rollouts"] == 8


def test_fixed_keep_progress_sets_the_mean_update_only_for_es_ppo():
    write_format_2_manifest(
        swept=["algo"],
        values={"algo": ["es_ppo", "max_ppo"]},
        swept_groups=["algo"],
        fixed={"algo.keep_progress": "algo.keep_progress=true"},
        bases={
            "algo=es_ppo": read_format_2_base_config(),
            "algo=max_ppo": read_format_2_base_config(name="max_ppo"),
        },
    )
    space = load_manifest(Path("sweep")).space
    assert space.get_overrides({"algo": "es_ppo"}) == [
        "algo.keep_optimizer_state=true",
        "algo.apply_mean_update=true",
        "algo=es_ppo",
    ]
    assert space.get_overrides({"algo": "max_ppo"}) == [
        "algo.keep_optimizer_state=true",
        "algo=max_ppo",
    ]


def test_setting_of_a_user_algorithm_keeps_a_name_that_a_builtin_one_gave_up():
    write_format_2_manifest(
        swept=["algo.spread"],
        values={"algo.spread": [1, 2]},
        bases={"": read_format_2_base_config(name="my_module:my_algorithm", spread=1)},
    )
    assert load_manifest(Path("sweep")).space.keys == ["algo.spread"]


@pytest.mark.parametrize(
    ("overrides", "format_2_name"),
    [
        ("algo.reuse_rollouts=1,2 eval.max_interval_steps=9", "sweep_8d423dec"),
        ("algo.scale_noise=false,true", "sweep_21641af6"),
        (
            "algo.sigma2=1,2 algo.keep_optimizer_state=false algo.apply_mean_update=false",
            "sweep_60de2f1a",
        ),
    ],
)
def test_default_directory_of_a_format_2_sweep_is_found_under_the_new_keys(
    overrides, format_2_name
):
    install_defaults()
    format_2_directory = Path("multirun", format_2_name)

    def get_sweep_directory():
        return Path(compose_config(overrides.split(), is_multirun=True).hydra.sweep.dir)

    assert get_sweep_directory() != format_2_directory
    format_2_directory.mkdir(parents=True)
    assert get_sweep_directory() == format_2_directory


@pytest.mark.parametrize(
    ("optimizer_state", "mean_update", "is_same_sweep"),
    [
        ("true,false", "${algo.keep_optimizer_state}", True),
        ("true", "true", True),
        ("true,false", "false", False),
        ("true,false", "true,false", False),
        ("true", "false", False),
    ],
)
def test_mean_update_has_a_format_2_spelling_only_if_it_follows_the_optimizer_state(
    optimizer_state, mean_update, is_same_sweep
):
    spellings = list_format_2_spellings(
        [f"algo.keep_optimizer_state={optimizer_state}", f"algo.apply_mean_update={mean_update}"]
    )
    assert ([f"algo.keep_progress={optimizer_state}"] in spellings) == is_same_sweep


@pytest.mark.parametrize(
    ("root", "config_path"),
    [
        (FORMAT_1, "sweep/best.yaml"),
        (FORMAT_1, "sweep/trial-0000/seed-0/config.yaml"),
        (FORMAT_2, "sweeps/grid/best.yaml"),
        (FORMAT_2, "sweeps/grid/trial-0000/seed-0/config.yaml"),
    ],
    ids=["format-1-best", "format-1-run", "format-2-best", "format-2-run"],
)
def test_generated_config_file_of_an_earlier_format_runs(root, config_path):
    copy_fixture(root, Path(config_path).parent)
    run_sweep_command("-cn", config_path, "hydra.run.dir=rerun")
    assert RunDirectory("rerun").read_summary()["iterations"] in (2, 3)


def test_user_config_file_with_an_old_key_is_rejected():
    Path("custom.yaml").write_text("stop: {patience: 3}\n")
    process = run_sweep_command("-cn", "custom", exit_status=2)
    assert "stop.patience was renamed to stop.target_streak" in process.stderr


def test_sweeps_of_both_formats_are_reported(blank_figures):
    copy_fixture(FORMAT_1, "tpe_sweep")
    copy_fixture(FORMAT_2, "sweeps/grid")
    cli.main(["report", "."])
    page = Path("report/index.html").read_text()
    assert "Skipped" not in page
    assert "The winner is trial-0003: return_auc -8.063" in page
    assert "The best so far is trial-0001" in page
    assert "algo.keep_optimizer_state" in page
    assert "algo.keep_progress" not in page
