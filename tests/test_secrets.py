"""The value of an environment variable reaches the env, but no file, file name or message."""

from pathlib import Path

import pytest
import wandb
from helpers import get_small_overrides, run_command, train_quickly

from hybrid_search import cli
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory

SECRET = "hunter2-swordfish"
SMALL_ES = get_small_overrides("es")
ENV_OVERRIDES = ["env.id=awkward_envs:FailureInjector-v0", *SMALL_ES, "optimizer.schedule=null"]
PASSWORD = "env.kwargs.password=${oc.env:PW}"


@pytest.fixture(autouse=True)
def set_password_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("PW", SECRET)
    for name in ("CACHE", "DATA", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield
    wandb.teardown()


def find_files_with_secret():
    paths = [path for path in Path().rglob("*") if path.is_file()]
    assert paths
    return [path for path in paths if SECRET in str(path) or SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_sweep_tracker_and_report_hold_only_the_interpolation(monkeypatch):
    Path("mine.yaml").write_text(
        "hydra: {job: {env_copy: [PW]}, sweeper: {holdout_seeds: 0, params: {algo.sigma2: [0.1],"
        " env.kwargs.code: ['db://${oc.env:PW}/a', '${env.kwargs.password}']}}}"
    )
    args = ["-cn", "mine", "algo=es", *ENV_OVERRIDES, PASSWORD, "seeds=1", "stop.max_iterations=1"]
    process = run_command(*args, "tracker=wandb")
    assert process.returncode == 0, process.stderr
    cli.main(["report", "multirun"])
    assert not find_files_with_secret()
    assert SECRET not in process.stdout + process.stderr
    (best_config_path,) = Path("multirun").glob("*/best.yaml")
    assert "password: ${oc.env:PW}" in best_config_path.read_text()
    monkeypatch.setenv("PW", "a new one")
    assert "nothing was trained" in run_command(*args).stderr


def test_env_receives_the_secret_and_its_error_is_redacted():
    Path("failure_mode").write_text("raise")
    process = run_command("algo=es", *ENV_OVERRIDES, PASSWORD, "workers=1", "hydra.run.dir=run")
    assert process.returncode == 1
    for text in (process.stderr, RunDirectory("run").read_failure()):
        assert "cannot log in with ${oc.env:PW}" in text
        assert SECRET not in text
    assert not find_files_with_secret()


def test_config_error_is_redacted():
    with pytest.raises(ConfigError, match="pasword") as error_info:
        train_quickly("es", None, *ENV_OVERRIDES, PASSWORD.replace("password", "pasword"))
    assert SECRET not in str(error_info.value)


def test_run_resumes_with_a_new_password_and_reports_a_missing_one(monkeypatch, capsys):
    train_quickly("es", None, *ENV_OVERRIDES, PASSWORD, "stop.max_iterations=1", run_dir="run")
    monkeypatch.setenv("PW", "a new one")
    cli.main(["resume", "run", "stop.max_iterations=2"])
    assert RunDirectory("run").read_summary()["iterations"] == 2
    monkeypatch.delenv("PW")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["eval", "run"])
    assert "'PW' not found" in capsys.readouterr().err


def test_number_from_an_environment_variable_is_stored(monkeypatch):
    monkeypatch.setenv("TASK", "7")
    seed_override = "seed='${oc.decode:${oc.env:TASK}}'"
    result = train_quickly("es", "cartpole", seed_override, "stop.max_iterations=1")
    assert RunDirectory(result.folder).read_config()["seed"] == 7


def test_variable_that_changes_the_env_does_not_return_the_stored_result(monkeypatch):
    overrides = ["env.kwargs.g='${oc.decode:${oc.env:G}}'", *SMALL_ES, "stop.max_iterations=1"]
    monkeypatch.setenv("G", "5.0")
    train_quickly("es", "pendulum", *overrides, run_dir="run")
    monkeypatch.setenv("G", "6.0")
    with pytest.raises(ConfigError, match="holds a run on another env"):
        train_quickly("es", "pendulum", *overrides, run_dir="run")
