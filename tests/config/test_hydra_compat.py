"""Contract tests for each private part of Hydra and its Optuna sweeper that the package uses."""

import math
import re
from pathlib import Path

import hydra._internal.hydra
import pytest
from helpers import ROOT, compose_settings
from hydra._internal.utils import create_config_search_path_from_sources
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import OmegaConf
from optuna.distributions import FloatDistribution, IntDistribution

from hybrid_search.config import hydra_compat
from hybrid_search.config.compose import apply_overrides, compose_config, get_config_sources
from hybrid_search.config.overrides import parse_overrides
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.plugins import install_defaults

PRIVATE_API = re.compile(r"hydra\._internal|sweeper\._impl|\._to_grid_sampler|\._contains\(")


@pytest.fixture
def sweep_config():
    install_defaults()
    return compose_config(["hydra.sweep.dir=sweep"], is_multirun=True)


def create_distribution(value):
    return hydra_compat.create_distribution(parse_overrides([f"key={value}"])[0])


def test_no_other_module_uses_the_private_api():
    users = [
        path.name
        for path in (ROOT / "hybrid_search").rglob("*.py")
        if PRIVATE_API.search(path.read_text("utf-8"))
    ]
    assert users == ["hydra_compat.py"]


def test_hydra_main_creates_the_installed_loader(monkeypatch):
    monkeypatch.setattr(hydra._internal.hydra, "ConfigLoaderImpl", None)
    # Creating the app would replace the global Hydra instance of this process.
    monkeypatch.setattr("hydra.core.global_hydra.GlobalHydra.initialize", lambda *args: None)
    hydra_compat.install_config_loader()
    search_path = create_config_search_path_from_sources(get_config_sources())
    app = hydra._internal.hydra.Hydra.create_main_hydra2("test", search_path)
    assert isinstance(app.config_loader, hydra_compat.SweepConfigLoader)


def test_loader_accepts_settings_of_other_algorithms_only_in_a_sweep():
    install_defaults()
    overrides = ["algo=ppo", "algo.sigma2=0.5"]
    assert compose_config(overrides, is_multirun=True).algo.sigma2 == 0.5
    with pytest.raises(ConfigError, match=r"algo\.sigma2=0\.5 would have no effect"):
        compose_config(overrides)


def test_loader_applies_conditional_values_and_schema_defaults():
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/heavy.yaml").write_text(
        "defaults: [gym, _self_]\nid: Pendulum-v1\n_when_: {algo=ppo: {max_episode_steps: 7}}\n"
    )
    assert compose_config(["env=heavy", "algo=ppo"]).env.max_episode_steps == 7
    assert compose_config(["env=heavy", "algo=es"]).env.max_episode_steps is None
    assert compose_config(["stop.max_seconds=5"]).stop.max_seconds == 5


def test_conditions_see_the_selected_choices_and_not_their_base_files(monkeypatch):
    recorded_choices = {}
    monkeypatch.setattr(hydra_compat, "_merged_configs", {})
    monkeypatch.setattr(
        hydra_compat,
        "apply_conditional_values",
        lambda _, choices: recorded_choices.update(choices),
    )
    expected = {
        "algo": "es_ppo",
        "env": "pendulum",
        "preset": "tuned",
        "network": "gru",
        "optimizer": "rmsprop",
        "es_optimizer": "sgd",
    }
    compose_config([f"{group}={choice}" for group, choice in expected.items()])
    assert recorded_choices.items() >= expected.items()


def test_config_files_are_listed_with_their_origin():
    config = compose_config(["env=pendulum"])
    files = hydra_compat.list_config_files(config.hydra, ["env=pendulum"])
    files_by_path = {file.config_path: file for file in files}
    assert files_by_path["config"].is_primary
    assert "tracker" in files_by_path["config"].selected_groups
    assert files_by_path["tracker/none"].package == "tracker"
    assert files_by_path["tracker/none"].content.name == "none"
    assert files_by_path["tracker/none"].source == "pkg://hybrid_search_conf"
    assert files_by_path["hydra/config"].provider == "hydra"


def test_overrides_change_add_and_delete_values_of_a_copy():
    original = OmegaConf.create({"a": 1, "b": {"c": 2}})
    assert apply_overrides(original, ["a=3", "+d=4", "~b.c"]) == {"a": 3, "b": {}, "d": 4}
    assert original == {"a": 1, "b": {"c": 2}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sead=1"], "^sead=1 would have no effect: the chosen algo"),
        (["algo=ppo", "es_optimizer=sgd"], "^es_optimizer=sgd would have no effect: the chosen"),
        (["tracker=x"], r"^tracker=x is unknown\. Choose from: none, tensorboard, wandb\.$"),
        (["seed=(1"], r"^cannot parse 'seed=\(1' as key=value"),
        (["env=gym"], r"^env\.id is not set"),
        (["seed=${nowhere}"], "^Interpolation key 'nowhere' not found$"),
    ],
)
def test_hydra_error_is_translated_to_one_line(overrides, message):
    with pytest.raises(ConfigError, match=message):
        compose_settings(*overrides)


def test_enter_multirun_calls_hydra_callbacks_and_restores_the_global_config(
    sweep_config, monkeypatch
):
    events = []
    monkeypatch.setattr(Callback, "on_multirun_start", lambda *_, **__: events.append("start"))
    monkeypatch.setattr(Callback, "on_multirun_end", lambda *_, **__: events.append("end"))
    sweep_config.hydra.callbacks = {"test": {"_target_": "hydra.experimental.callback.Callback"}}
    previous_config = HydraConfig.instance().cfg
    with hydra_compat.enter_multirun(sweep_config) as context:
        assert events == ["start"]
        assert HydraConfig.get().mode == RunMode.MULTIRUN
        assert "ppo" in context.config_loader.get_group_options("algo")
    assert events == ["start", "end"]
    assert HydraConfig.instance().cfg is previous_config


def test_launcher_reads_a_job_from_its_stored_config(sweep_config):
    values = compose_settings("algo=es", "algo.sigma2=0.123").to_dict()
    RunDirectory("sweep/trial/seed-0").write_config(values)
    overrides = hydra_compat.encode_job_overrides(["seed=0"], "trial/seed-0", (0.25, math.inf))

    def describe_job(config):
        job = HydraConfig.get()
        return config.algo.sigma2, list(job.overrides.task), hydra_compat.get_job_pause(job)

    with hydra_compat.enter_multirun(sweep_config) as context:
        job_context = hydra_compat.use_stored_job_configs(context)
        assert isinstance(job_context, HydraContext)
        launcher = Plugins.instance().instantiate_launcher(job_context, describe_job, sweep_config)
        (job_result,) = launcher.launch([overrides], initial_job_idx=0)
    assert job_result.return_value == (0.123, ["seed=0"], (0.25, math.inf))


def test_sweep_overrides_become_optuna_distributions():
    assert create_distribution("tag(log,interval(0.1,1))") == FloatDistribution(0.1, 1, log=True)
    assert create_distribution("int(interval(2,5))") == IntDistribution(2, 5)
    assert create_distribution("a,b").choices == ("a", "b")


def test_grid_choices_exist_only_for_discrete_distributions():
    assert hydra_compat.get_grid_choices(create_distribution("range(0,6,2)")) == [0, 2, 4]
    with pytest.raises(ValueError):
        hydra_compat.get_grid_choices(FloatDistribution(0, 1))


def test_distribution_membership_respects_bounds_and_step():
    distribution = IntDistribution(0, 6, step=2)
    members = [value for value in range(9) if hydra_compat.is_in_distribution(distribution, value)]
    assert members == [0, 2, 4, 6]
