"""Resumes, sweeps and reports never pool the results of two versions of the user's code."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import compose_settings, snapshot_directory, train_quickly
from sweep_helpers import read_results, run_resume_command, run_sweep_command

from hybrid_search import cli
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.analysis.loading.discovery import find_run_directories
from hybrid_search.analysis.loading.groups import group_runs
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.config.compose import compose_config
from hybrid_search.errors import ConfigError
from hybrid_search.storage.code_version import CodeChangedError
from hybrid_search.storage.migrations.settings import migrate_settings
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep import plugins
from hybrid_search.training.code_guard import SweepCode
from hybrid_search.training.options import RunOptions
from hybrid_search.training.provenance import Provenance
from hybrid_search.training.resume import diff_configs
from hybrid_search.training.runner import run_training
from hybrid_search.training.user_code import read_user_code

ENV_SOURCE = '''
import os
import gymnasium as gym
import numpy as np

PAYOUT = 1.0

class Payday(gym.Env):
    """Pays once, later than the steps that a fingerprint covers."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, rate_file="", visits=""):
        self.rate = float(open(rate_file).read()) if rate_file else 1
        if visits:
            open(visits, "a").write(".")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.day += 1
        is_payday = self.day == 140
        return np.zeros(1, np.float32), self.rate * PAYOUT * is_payday, is_payday, False, {}

gym.register("Payday-v0", Payday, max_episode_steps=140)
'''
ALGORITHM_SOURCE = """
from hybrid_search import register
from hybrid_search.algorithms.registry import find_algorithm

DIRECTION = 1

@register("directed")
class Directed(find_algorithm("es")):
    def iterate(self, params):
        return DIRECTION * super().iterate(params)
"""
EDITING_CALLBACK_SOURCE = """
from pathlib import Path
from hydra.experimental.callback import Callback

class EditEnv(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        path = Path("payday.py")
        path.write_text(path.read_text().replace("PAYOUT = 1.0", "PAYOUT = 100.0"))
"""
OVERRIDES = [
    "env.id=payday:Payday-v0",
    "algo.population=2",
    "network.hidden=[]",
    "stop.max_iterations=1",
    "optimizer.schedule=null",
    "eval.episodes=1",
    "eval.final_episodes=1",
    "compile=false",
]
SWEEP_ARGS = ["-m", "algo=es", *OVERRIDES, "hydra.sweeper.n_jobs=1"]


def unload_modules():
    for name in ("payday", "directed"):
        sys.modules.pop(name, None)
    gym.registry.pop("Payday-v0", None)
    ALGORITHMS.pop("directed", None)
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("payday.py").write_text(ENV_SOURCE)
    Path("directed.py").write_text(ALGORITHM_SOURCE)
    yield
    unload_modules()


def edit_file(file_name, old_text, new_text):
    """Edit a module as if between two commands."""
    path = Path(file_name)
    path.write_text(path.read_text().replace(old_text, new_text))
    unload_modules()


def train_run(directory, *overrides):
    return train_quickly("es", None, *OVERRIDES, *overrides, run_dir=directory)


def load_tasks(directory):
    return group_runs(map(Run.load, find_run_directories([Path(directory)])))


def get_seeds(directory):
    """Return the seeds of each group of each task, as a report pools them."""
    tasks = load_tasks(directory)
    return [[[run.seed for run in group.runs] for group in task.groups] for task in tasks]


def test_edited_algorithm_is_refused_and_reported_apart_until_the_edit_is_accepted():
    algorithm = "algo.name=directed:directed"
    train_run("runs/a", algorithm)
    edit_file("directed.py", "DIRECTION = 1", "DIRECTION = -1")
    snapshot = snapshot_directory("runs/a")
    for budget in ("stop.max_iterations=1", "stop.max_iterations=2"):
        with pytest.raises(ConfigError, match=r"of other code: directed\.py changed"):
            train_run("runs/a", algorithm, budget)
    assert snapshot_directory("runs/a") == snapshot

    train_run("runs/b", algorithm, "seed=1")
    (task,) = load_tasks("runs")
    assert [group.label for group in task.groups] == [
        "directed (code 1 of 2)",
        "directed (code 2 of 2)",
    ]
    assert "directed.py" in task.warnings[0]

    cli.main(["resume", "runs/a", "accept_code_change=true"])
    assert get_seeds("runs") == [[[0, 1]]]
    train_run("runs/a", algorithm, "stop.max_iterations=2")
    edit_file("directed.py", "DIRECTION = -1", "DIRECTION = 2")
    run_resume_command("runs/a", exit_status=2)


def test_module_that_was_edited_after_its_import_is_refused():
    train_run("a")
    Path("payday.py").write_text(ENV_SOURCE.replace("1.0", "2.0"))
    with pytest.raises(ConfigError, match=r"payday\.py changed after this process imported it"):
        train_run("b")


def test_file_that_the_env_writes_is_not_its_data():
    Path("visits.txt").touch()
    train_run("run", "env.kwargs.visits=visits.txt")
    result = train_run("run", "env.kwargs.visits=visits.txt", "stop.max_iterations=2")
    assert result.summary["iterations"] == 2


def test_commands_from_another_directory_use_the_files_of_the_run(
    monkeypatch, tmp_path, capsys, caplog
):
    Path("rate.txt").write_text("3")
    train_run("run", "env.kwargs.rate_file=rate.txt")
    monkeypatch.chdir(tmp_path)
    Path("rate.txt").write_text("7")
    shutil.move("project", "moved")
    unload_modules()
    with pytest.raises(ConfigError, match=r"payday"):
        train_run("other")

    cli.main(["eval", "moved/run", "--episodes", "1"])
    assert "return 3.0" in capsys.readouterr().out
    cli.main(["eval", "moved/run", "--episodes", "1", "env.kwargs.rate_file=rate.txt"])
    assert "return 7.0" in capsys.readouterr().out
    cli.main(["resume", "moved/run", "stop.max_iterations=2"])
    assert Run.load(Path("moved/run")).summary["final_return"] == 3
    assert Path.cwd() == tmp_path
    with pytest.raises(ConfigError, match=r"on another env: rate\.txt changed"):
        train_run("moved/run", "env.kwargs.rate_file=rate.txt", "stop.max_iterations=3")

    Path("moved/rate.txt").write_text("4")
    cli.main(["eval", "moved/run", "--episodes", "1"])
    assert "rate.txt changed" in caplog.text


def test_default_sweep_directory_follows_the_code(monkeypatch):
    run_sweep_command(*SWEEP_ARGS)
    (first_directory,) = Path("multirun").absolute().iterdir()
    edit_file("payday.py", "Pays once", "Pays one time")
    assert "nothing was trained" in run_sweep_command(*SWEEP_ARGS).stderr

    edit_file("payday.py", "PAYOUT = 1.0", "PAYOUT = 100.0")
    run_sweep_command(*SWEEP_ARGS)
    assert float(read_results(f"{first_directory}-v2")[0]["objective"]) == 100
    assert float(read_results(first_directory)[0]["objective"]) == 1
    assert get_seeds("multirun") == [[[0]], [[0]]]
    process = run_sweep_command(
        *SWEEP_ARGS, "seeds=2", f"hydra.sweep.dir={first_directory}", exit_status=2
    )
    assert "payday.py changed" in process.stderr

    edit_file("payday.py", "PAYOUT = 100.0", "PAYOUT = 1.0")
    assert f"{first_directory}\n" in run_sweep_command(*SWEEP_ARGS).stdout

    edit_file("payday.py", "import os", "import sys")
    with monkeypatch.context() as patch:
        patch.chdir("..")
        run_resume_command(str(first_directory), "seeds=2", "accept_code_change=true")
    assert get_seeds(first_directory) == [[[0, 1]]]
    assert "accept_code_change" not in (first_directory / "sweep.json").read_text()
    assert f"{first_directory}\n" in run_sweep_command(*SWEEP_ARGS).stdout


@pytest.mark.parametrize(
    "launcher", ["basic", pytest.param("submitit_local", marks=pytest.mark.slow)]
)
def test_edit_during_a_sweep_stops_it_and_no_password_is_stored(launcher):
    Path("editing.py").write_text(EDITING_CALLBACK_SOURCE)
    args = [
        *SWEEP_ARGS,
        "seeds=2",
        "hydra.sweep.dir=sweep",
        f"hydra/launcher={launcher}",
        "hydra.output_subdir=.hydra",
        "hydra.sweeper.storage='sqlite:///trials.db?password=hunter2'",
    ]
    callback = "+hydra.callbacks.edit._target_=editing.EditEnv"
    assert "payday.py changed" in run_sweep_command(*args, callback, exit_status=2).stderr
    assert get_seeds("sweep") == [[[0]]]
    assert not list(Path("sweep").rglob("failure.txt"))
    files = [path for path in Path("sweep").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def test_run_of_a_sweep_does_not_finish_on_data_that_was_edited_while_it_trained(monkeypatch):
    def edit_data(self):
        Path("rate.txt").write_text("7")
        return original_state_dict(self)

    Path("rate.txt").write_text("3")
    settings = compose_settings("algo=es", "workers=1", *OVERRIDES, "env.kwargs.rate_file=rate.txt")
    sweep_code = SweepCode(Path("sweep"), read_user_code(settings.to_dict()).version)
    original_state_dict = Provenance.state_dict
    monkeypatch.setattr(Provenance, "state_dict", edit_data)  # Every checkpoint calls it.
    with pytest.raises(CodeChangedError, match=r"rate\.txt changed"):
        run_training(settings, RunDirectory("run"), RunOptions(quiet=True), sweep_code)
    assert RunDirectory("run").get_state() == "stopped"


def plan_directory(config_file, *overrides):
    """Return the default directory that the name of a sweep file gives."""
    plugins.install_defaults()
    config_name = plugins.store_config_file(config_file, None)
    return Path(
        compose_config(overrides, is_multirun=True, config_name=config_name).hydra.sweep.dir
    )


def test_sweep_files_with_similar_names_get_separate_directories():
    for name in ("lr_config.yaml", "lr_sweep.yaml"):
        Path(name).write_text("seed: 1")
    assert plan_directory("lr_config") == Path("multirun/lr_config")
    assert plan_directory("lr_sweep") == Path("multirun/lr_sweep")


def test_directory_that_an_earlier_release_named_is_found():
    Path("lr_config.yaml").write_text("seed: 1")
    Path("multirun/lr_sweep").mkdir(parents=True)
    assert plan_directory("lr_config") == Path("multirun/lr_sweep")


@pytest.mark.slow
def test_sweep_files_with_one_name_get_separate_directories():
    for directory, seed in (("first", 1), ("second", 2)):
        Path(directory).mkdir()
        Path(directory, "lr.yaml").write_text(f"seed: {seed}")
        run_sweep_command(*SWEEP_ARGS, "env=gym", "-cn", f"{directory}/lr.yaml")
    manifests = sorted(Path("multirun").glob("*/sweep.json"))
    assert sorted(json.loads(path.read_text())["seeds"] for path in manifests) == [[1], [2]]


def test_sweep_does_not_search_the_directory_of_an_earlier_sweep_file():
    Path("lr.yaml").write_text("seed: 1")
    config_name = plugins.store_config_file("lr", None)
    assert plugins.get_config_file_sources(config_name) == [f"file://{Path.cwd()}"]
    assert plugins.get_config_file_sources("config") == []
    assert plugins.get_config_file_sources(plugins.store_config_file("tune", None)) == []


def test_stored_null_flag_equals_false():
    algo = {"name": "es_ppo", "ppo_iterations": 2, "keep_progress": None}
    stored_values = migrate_settings({"algo": algo, "init_from": None})
    flags = {"keep_optimizer_state": False, "apply_mean_update": False}
    assert not diff_configs(stored_values, stored_values | {"algo": stored_values["algo"] | flags})
    assert not diff_configs({"env": {"convert_lists": None}}, {"env": {"convert_lists": False}})
    assert diff_configs({"env": {"convert_lists": None}}, {"env": {"convert_lists": True}})
