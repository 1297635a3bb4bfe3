"""A renamed or removed setting is rejected, with its new name, wherever the user gives it."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, compose_settings, run_command

import hybrid_search
from hybrid_search import cli
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.errors import ConfigError
from hybrid_search.settings.algo import AlgoSettings
from hybrid_search.storage.migrations.renames import REMOVED_KEYS, RENAMED_KEYS

STORED_RUN = ROOT / "tests/storage/format_2/finished/es"
STORED_SWEEP = ROOT / "tests/storage/format_2/sweeps/grid"


@pytest.mark.parametrize(("old_key", "new_key"), RENAMED_KEYS.items())
def test_every_renamed_key_is_rejected_with_its_new_name(old_key, new_key):
    for override in (f"{old_key}=1", f"+{old_key}=1", f"++{old_key}=1", f"~{old_key}"):
        with pytest.raises(ConfigError, match=f"{old_key}.*{new_key}"):
            hybrid_search.train(overrides=[override])


@pytest.mark.parametrize("key", REMOVED_KEYS)
def test_every_removed_key_is_reported_as_removed(key):
    with pytest.raises(ConfigError, match=f"{key}.* removed"):
        hybrid_search.train("ppo", overrides=[f"+{key}=0.5"])


@pytest.mark.parametrize("algo", ["es_ppo", "max_ppo", "alt_ppo"])
def test_classic_preset_of_a_hybrid_is_reported_as_removed(algo):
    with pytest.raises(ConfigError, match=f"preset=classic was removed for algo={algo}"):
        compose_settings(f"algo={algo}", "preset=classic")


@pytest.mark.parametrize(
    ("args", "file_content"),
    [
        ("stop.patience=3", ""),
        pytest.param("+stop.patience=3", "", marks=pytest.mark.slow),
        pytest.param("-m stop.patience=2,3", "", marks=pytest.mark.slow),
        ("-cn mine", "stop: {patience: 3}"),
        pytest.param("-cn mine", "stop: {patience: null}", marks=pytest.mark.slow),
        pytest.param("-m -cn mine algo=es,ppo", "stop: {patience: 3}", marks=pytest.mark.slow),
        pytest.param(
            "-cn mine",
            "hydra: {sweeper: {params: {stop.patience: [2, 3]}}}",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "-cn mine",
            "hydra: {sweeper: {when: {algo=es_ppo: {stop.patience: [2, 3]}}}}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_command_with_renamed_key_exits_with_status_2(args, file_content):
    Path("mine.yaml").write_text(file_content)
    process = run_command(*args.split())
    assert process.returncode == 2, process.stderr
    assert "stop.target_streak" in process.stderr
    assert not list(Path().rglob("config.yaml"))


def test_renamed_key_in_a_user_group_file_is_rejected():
    Path("conf/network").mkdir(parents=True)
    Path("conf/network/mine.yaml").write_text("defaults: [gru, _self_]\nmemory: 8\n")
    with pytest.raises(ConfigError, match=r"network\.memory.*network\.gru_hidden_size"):
        hybrid_search.train("ppo", network="mine")


@pytest.mark.parametrize("subcommand", ["resume", "eval", "play"])
def test_subcommand_with_renamed_key_exits_with_status_2(subcommand, capsys):
    shutil.copytree(STORED_RUN, "run")
    with pytest.raises(SystemExit, match="2"):
        cli.main([subcommand, "run", "stop.patience=3"])
    assert "stop.target_streak" in capsys.readouterr().err


def test_user_algorithm_may_declare_a_name_that_a_builtin_one_gave_up(monkeypatch):
    class SpreadSettings(AlgoSettings):
        spread: float

    class SpreadSearch(hybrid_search.Algorithm):
        Settings = SpreadSettings

    monkeypatch.setitem(ALGORITHMS, "spread_search", SpreadSearch)
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/spread_search.yaml").write_text(
        "defaults: [/network@_global_.network: mlp]\n"
        "name: spread_search\nnormalize_observations: false\nspread: 1.0\n"
    )
    assert compose_settings("algo=spread_search", "algo.spread=2.0").algo.spread == 2
    with pytest.raises(ConfigError, match=r"algo\.init_perturbation_factor"):
        compose_settings("algo=pbt", "+algo.spread=2.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "args",
    [
        pytest.param("algo=pbt algo.spread=2", marks=pytest.mark.slow),
        pytest.param("algo=pbt +algo.spread=2", marks=pytest.mark.slow),
        pytest.param("algo=pbt algo.spread=2,3", marks=pytest.mark.slow),
        pytest.param("algo=pbt,ppo algo.spread=2", marks=pytest.mark.slow),
        "algo=pbt,ppo +algo.spread=2,3",
        pytest.param("algo=pbt,ppo -cn conditional", marks=pytest.mark.slow),
    ],
)
def test_sweep_of_a_builtin_algorithm_rejects_a_renamed_algo_key(args):
    Path("conditional.yaml").write_text(
        "hydra: {sweeper: {when: {algo=pbt: {algo.spread: [2, 3]}}}}"
    )
    process = run_command("-m", *args.split())
    assert process.returncode == 2, process.stderr
    assert "algo.init_perturbation_factor" in process.stderr


@pytest.mark.parametrize("directory", [STORED_RUN, STORED_SWEEP], ids=["run", "sweep"])
@pytest.mark.parametrize("prefix", ["", "+"])
def test_resume_of_a_builtin_algorithm_rejects_a_renamed_algo_key(prefix, directory, capsys):
    shutil.copytree(directory, "run")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["resume", "run", f"{prefix}algo.spread=2"])
    assert "algo.init_perturbation_factor" in capsys.readouterr().err
