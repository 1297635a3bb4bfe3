"""What a changed budget, default or override does to a stored run."""

import shutil
from pathlib import Path

import pytest
from helpers import (
    QUICK_OVERRIDES,
    get_small_overrides,
    read_run_output,
    read_training_output,
    run_command,
    snapshot_directory,
    train_quickly,
)

from hybrid_search import cli
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.resume import diff_configs

STICKY_PPO = ["env.id=toy_envs:Sticky-v0", *get_small_overrides("ppo"), "optimizer.schedule=null"]


def train_ppo(*overrides, run_dir="run"):
    return train_quickly("ppo", None, *STICKY_PPO, *overrides, run_dir=run_dir)


def test_missing_setting_equals_null_unless_it_is_an_env_argument():
    stored = {"seed": 0}
    current = {"seed": 0, "algo.newer": None, "env.kwargs.wind": None, "env.train_wrappers": []}
    assert diff_configs(stored, current) == ["env.kwargs.wind"]
    assert diff_configs(stored, {"seed": 0, "algo.newer": 3}) == ["algo.newer"]


def test_extending_archives_the_result_and_its_command_still_finds_it():
    first = train_ppo("stop.max_env_steps=200")
    first_output = read_run_output("run")
    extended = train_ppo("stop.max_env_steps=400")
    assert read_run_output("run/earlier/200-steps") == first_output
    assert extended.summary["best_return"] >= first.summary["best_return"]
    repeated = train_ppo("stop.max_env_steps=200")
    assert repeated.folder.name == "200-steps"
    assert repeated.summary == first.summary
    with pytest.raises(ConfigError, match=r"is past that, at 10 iterations and 400 env steps"):
        train_ppo("stop.max_env_steps=300")


def test_budget_can_be_lowered_to_any_that_the_run_has_not_passed(monkeypatch):
    train_ppo("stop.max_env_steps=200")
    write_checkpoint = RunDirectory.write_checkpoint

    def write_then_interrupt(run_directory, checkpoint):
        write_checkpoint(run_directory, checkpoint)
        if checkpoint["context"]["counters"]["env_steps"] == 400:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "write_checkpoint", write_then_interrupt)
        train_ppo("stop.max_env_steps=2e9", "checkpoint.every_seconds=0")
    assert RunDirectory("run/earlier/200-steps").read_summary()["env_steps"] == 200
    shutil.copytree("run", "copy")
    with pytest.raises(ConfigError, match="is past that"):
        train_ppo("stop.max_env_steps=390", run_dir="copy")
    assert train_ppo("stop.max_env_steps=395", run_dir="copy").summary["env_steps"] == 400
    cli.main(["resume", "run", "stop.max_env_steps=600"])
    train_ppo("stop.max_env_steps=600", run_dir="uninterrupted")
    assert read_training_output("run") == read_training_output("uninterrupted")


def test_stored_settings_take_precedence_over_defaults_but_not_overrides(caplog):
    overrides = ["algo.clip=0.3", "network.activation=relu"]
    train_ppo("stop.max_iterations=2", *overrides)
    train_ppo("stop.max_iterations=4")
    assert "Keeping the stored algo.clip=0.3, network.activation=relu." in caplog.text
    train_ppo("stop.max_iterations=4", *overrides, run_dir="uninterrupted")
    assert read_training_output("run") == read_training_output("uninterrupted")
    for override in ("algo.clip=0.2", "optimizer=sgd", "network=paper_es", "preset=paper"):
        with pytest.raises(ConfigError, match="holds a run with"):
            train_ppo(override)


def test_command_without_algo_continues_with_the_stored_algorithm():
    overrides = ["algo.horizon=8", "algo.epochs=1", "eval.episodes=1"]
    train_quickly("es_ppo", "acrobot", *overrides, "stop.max_iterations=1", run_dir="run")
    result = train_quickly(None, "acrobot", *overrides, "stop.max_iterations=2", run_dir="run")
    assert result.summary["algo"] == "es_ppo"
    assert result.summary["iterations"] == 2


def test_value_in_a_user_config_file_is_an_explicit_override():
    Path("conf/env").mkdir(parents=True)
    env_file = Path("conf/env/heavy.yaml")
    env_file.write_text("defaults: [gym, _self_]\nid: Pendulum-v1\nkwargs: {g: 12.0}\n")
    overrides = get_small_overrides("es")
    train_quickly("es", "heavy", *overrides, "stop.max_iterations=1", run_dir="run")
    env_file.write_text(env_file.read_text().replace("12.0", "13.0"))
    with pytest.raises(ConfigError, match=r"env\.kwargs\.g=12\.0, not 13\.0"):
        train_quickly("es", "heavy", *overrides, "stop.max_iterations=2", run_dir="run")


def test_edited_config_cannot_continue_the_checkpoint(capsys):
    train_ppo("stop.max_iterations=2")
    config_path = Path("run/config.yaml")
    config_path.write_text(config_path.read_text().replace("clip: 0.2", "clip: 0.4"))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["resume", "run", "stop.max_iterations=3"])
    assert "was trained with algo.clip=0.2, not 0.4" in capsys.readouterr().err


@pytest.mark.parametrize("file_name", ["metrics.jsonl", "config.yaml", "best.safetensors"])
def test_copied_run_config_does_not_allow_overwriting_user_files(file_name):
    train_ppo("stop.max_iterations=1", run_dir="original")
    Path("run").mkdir()
    config_text = Path("original/config.yaml").read_text()
    Path("run/config.yaml").write_text(config_text)
    Path("run", file_name).write_text("# My notes.\n" + config_text)
    files_before = snapshot_directory("run")
    process = run_command("-cn", "run/config.yaml", *QUICK_OVERRIDES, "hydra.run.dir=run")
    assert process.returncode == 2
    assert snapshot_directory("run") == files_before
    assert f"{file_name} that belongs to no run" in process.stderr
