"""The env that a saved policy records, and `Policy.create_env`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.wrappers import TimeLimit
from helpers import ROOT, get_small_overrides, run_plain_episodes, train_quickly
from transfer_envs import Gauge, RotateAction

from hybrid_search import cli, load_policy
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.storage.policy_env import select_env_config

WRAPPER_NAME = "transfer_envs:RotateAction"
WRAPPER_OVERRIDE = f"env.wrappers=[{{name:'{WRAPPER_NAME}',kwargs:{{shift:1}}}}]"
SHORT_RUN = [*get_small_overrides("ppo"), "stop.max_iterations=3", "optimizer.lr=0.1"]


def train_short_run(*overrides, env_id="transfer_envs:Gauge-v0", run_dir="run"):
    env_overrides = [f"env.id={env_id}", "env.kwargs.reading_limit=20"]
    return train_quickly("ppo", "gym", *env_overrides, *SHORT_RUN, *overrides, run_dir=run_dir)


def compute_final_return(env, policy):
    return np.mean(run_plain_episodes(env, policy, sample_final_seeds(0, 3)))


def test_policy_file_alone_builds_its_wrapped_env(caplog):
    training_wrapper = "env.train_wrappers=[RecordEpisodeStatistics]"
    summary = train_short_run(WRAPPER_OVERRIDE, training_wrapper).summary
    shutil.copy("run/best.safetensors", "copy.safetensors")
    shutil.rmtree("run")
    policy = load_policy("copy.safetensors")
    assert WRAPPER_NAME in caplog.text
    assert policy.wrappers == [{"name": WRAPPER_NAME, "kwargs": {"shift": 1}}]
    assert compute_final_return(policy.create_env(), policy) == summary["best_return"]
    assert compute_final_return(TimeLimit(Gauge(20), 10), policy) < summary["best_return"]
    assert policy.create_env(reading_limit=7).unwrapped.reading_limit == 7


def test_onnx_model_records_the_wrappers(capsys):
    policy = train_short_run(WRAPPER_OVERRIDE).policy
    cli.main(["export", "run", "policy.onnx"])
    assert f"wrapped in {WRAPPER_NAME}" in capsys.readouterr().out
    metadata = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert metadata["env_id"] == "transfer_envs:Gauge-v0"
    assert json.loads(metadata["env_wrappers"]) == policy.wrappers != []


def test_only_create_env_imports_the_env_module(caplog, monkeypatch):
    Path("lazy_gauge.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('LazyGauge-v0', 'transfer_envs:Gauge', max_episode_steps=10)\n"
    )
    train_short_run(env_id="lazy_gauge:LazyGauge-v0")
    monkeypatch.delitem(sys.modules, "lazy_gauge")
    policy = load_policy("run")
    assert policy.wrappers == []
    assert not caplog.text
    assert "lazy_gauge" not in sys.modules
    with pytest.warns(UserWarning, match="Overriding environment"):
        policy.create_env()
    assert "lazy_gauge" in sys.modules


def test_secret_is_resolved_only_by_create_env(monkeypatch):
    monkeypatch.setenv("GAUGE_TOKEN", "s3cr3t-token")
    kwargs = "{shift:1,label:'${oc.env:GAUGE_TOKEN}-${seed}'}"
    train_short_run(f"env.wrappers=[{{name:'{WRAPPER_NAME}',kwargs:{kwargs}}}]")
    for name in ("policy.safetensors", "best.safetensors"):
        assert b"s3cr3t" not in Path("run", name).read_bytes()
    policy = load_policy("run")
    assert "s3cr3t" not in str(policy.env_settings)
    assert policy.create_env().label == "s3cr3t-token-0"


def test_factory_must_be_passed_to_create_env():
    def create_gauge():
        return TimeLimit(Gauge(), 10)

    policy = train_quickly("ppo", create_gauge, *SHORT_RUN, WRAPPER_OVERRIDE).policy
    with pytest.raises(ConfigError, match=r"function create_gauge.*factory="):
        policy.create_env()
    assert isinstance(policy.create_env(create_gauge), RotateAction)


def test_policy_of_an_earlier_format_takes_the_env_from_its_run():
    policy = load_policy(ROOT / "tests/storage/format_1/run")
    assert policy.create_env().observation_space == policy.observation_space

    bare_policy = load_policy(ROOT / "tests/storage/format_2/policy")
    assert bare_policy.env_settings is None
    with pytest.raises(ConfigError, match="does not record its env"):
        bare_policy.create_env()


def test_env_is_created_and_stepped_in_the_working_directory_of_its_run(monkeypatch):
    for name, bonus in (("project", "3"), ("elsewhere", "7")):
        Path(name).mkdir()
        Path(name, "bonus.txt").write_text(bonus)
    Path("project/file_bonus.py").write_text(
        "import pathlib, gymnasium\n"
        "class FileBonus(gymnasium.RewardWrapper):\n"
        "    def reward(self, reward):\n"
        "        return float(pathlib.Path('bonus.txt').read_text())\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir("project")
    result = train_short_run("env.wrappers=['file_bonus:FileBonus']")
    monkeypatch.chdir("../elsewhere")
    assert compute_final_return(result.policy.create_env(), result.policy) == 30
    assert Path.cwd().name == "elsewhere"


def test_literal_secret_is_replaced_by_a_reference():
    kwargs = {"api_key": "s3cr3t", "pad_token": "<pad>"}
    env_config = select_env_config({"env": {"kwargs": kwargs}})
    assert env_config["env"]["kwargs"] == {"api_key": "${oc.env:API_KEY}", "pad_token": "<pad>"}
