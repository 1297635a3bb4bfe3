"""Config files that Hydra or YAML would misread give what their author meant, or an error."""

import sys
from pathlib import Path

import pytest
from helpers import compose_settings
from hydra.core.config_store import ConfigStore

from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.config.compose import compose_config, resolve_task_values
from hybrid_search.config.user_files import load_primary_config
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import to_yaml
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.space.dimension import convert_params_to_overrides

ALGORITHM_SOURCE = """
from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import PerturbSettings, RefineSettings

class TruncationSettings(PerturbSettings, RefineSettings):
    survivors: int

@register("truncation")
class Truncation(Algorithm):
    Settings = TruncationSettings
"""


def compose_file(text, *, encoding="utf-8", is_multirun=False):
    install_defaults()
    path = Path("mine.yaml")
    path.write_text(text, encoding)
    ConfigStore.instance().store("mine-from-file", load_primary_config(path), replace=True)
    return compose_config([], config_name="mine-from-file", is_multirun=is_multirun)


def load_file_settings(text, **options):
    return parse_run_settings(resolve_task_values(compose_file(text, **options)))


def write_group_file(name, text, encoding="utf-8"):
    path = Path(f"conf/{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("algo: es\nenv: acrobot\nseed: 4", "algo=es env=acrobot seed=4"),
        ("env: ALE/Pong-v5\noptimizer: sgd", "env.id=ALE/Pong-v5 optimizer=sgd"),
        ("algo: ppo\npreset: classic\nalgo.clip: 0.3", "algo=ppo preset=classic algo.clip=0.3"),
        ("defaults: [config, _self_]\nalgo: ppo", "algo=ppo"),
        ("defaults: [algo: ppo, env: acrobot]\nseed: 4", "algo=ppo env=acrobot seed=4"),
        ("defaults: [override algo: es]", "algo=es"),
        ("algo:\nstop:\n  # max_env_steps: 5\nseed: 4", "seed=4"),
        ("env: {id: Acrobot-v1}", "env.id=Acrobot-v1"),
        ("algo: {name: ppo, clip: 0.3}", "algo=ppo algo.clip=0.3"),
        ("defaults: [config, override env: acrobot]\nenv: {id: X-v0}", "env=acrobot env.id=X-v0"),
        ("defaults: [_self_, config, override algo: es]\nseed: 4", "algo=es seed=4"),
        ("stop: {max_env_steps: 04000}\nseed: 010", "stop.max_env_steps=4000 seed=10"),
    ],
)
def test_file_gives_the_settings_of_the_equivalent_command(text, command):
    assert load_file_settings(text) == compose_settings(*command.split())


def test_swept_env_id_does_not_inherit_the_default_env():
    text = "hydra: {sweeper: {params: {env.id: [Acrobot-v1, Pendulum-v1]}}}"
    config = compose_file(text, is_multirun=True)
    assert (config.preset, config.stop.target_return) == ("tuned", None)


def test_generated_config_is_read_back_unchanged():
    settings = compose_settings("env.kwargs={a:'010',b:'09',c:'16:9',d:'1,2',e:[1,0,100]}")
    assert load_file_settings(to_yaml(settings.to_dict())) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nenv.kwargs.g: 2,000", "mine.yaml, line 2: .* 2,000 is ambiguous"),
        ("env.kwargs.g: [2,000, 3,000]", "line 1: .* 2,000 is ambiguous"),
        ("optimizer.lr: 0,001", "0,001 is ambiguous"),
        ("hydra.sweeper.params: \n  a: 1,500, 2,500", "1,500, 2,500 is ambiguous"),
        ("env.kwargs.ratio: 16:9", "reads 16:9 as a number in base 60"),
        ("stop.max_env_steps: 20 000", "20 000 is not a number"),
        ("seed: 08", "08 is not a number. Write it without leading zeros"),
        ("algo: {clip: 0.1}\nalgo.clip: 0.2", "sets algo.clip twice"),
        ("algo: [ppo, es]", "algo must be one choice .* use hydra.sweeper.params"),
        ("algo: td3", "algo=td3 is unknown"),
        ("n_steps: 64", "Use algo.horizon"),
    ],
)
def test_ambiguous_file_is_rejected_with_its_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        load_file_settings(text)


def test_thousands_separator_is_rejected_in_overrides_but_lists_are_not():
    with pytest.raises(ConfigError, match=r"^stop.max_env_steps: .* 1,000,000 is ambiguous"):
        compose_config(["stop.max_env_steps=1,000,000"], is_multirun=True)
    params = {"a": "64,128", "b": "0.1,0.01,0", "c": "001,002", "d": "'1,000',b", "e": "1,0.05"}
    assert convert_params_to_overrides(params) == [f"{key}={params[key]}" for key in params]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_group_file_keeps_its_header_and_values_with_self_first(encoding):
    text = "# @package _global_\ndefaults: [_self_, ppo]\nalgo: {epochs: 012}\n"
    write_group_file("algo/mine", text, encoding)
    assert compose_settings("algo=mine").algo.epochs == 12


def test_self_stays_before_another_user_file():
    write_group_file("env/later", "max_episode_steps: 2\n")
    write_group_file("env/mine", "defaults: [gym, _self_, later]\nid: X-v0\nmax_episode_steps: 1\n")
    assert compose_settings("env=mine").env.max_episode_steps == 2


@pytest.mark.parametrize(
    ("name", "command"),
    [("algo/mine", "algo=mine"), ("preset/ppo/env/tuned_acrobot", "algo=ppo env=acrobot")],
)
def test_missing_package_header_is_reported(name, command):
    write_group_file(name, "algo: {epochs: 2}\n")
    with pytest.raises(ConfigError, match=f"{name}.yaml .* Add `# @package _global_`"):
        compose_settings(*command.split())


@pytest.fixture
def write_algorithm_files():
    def write_files(extra_values=""):
        Path("truncation.py").write_text(ALGORITHM_SOURCE)
        values = f"algo: {{name: 'truncation:truncation', survivors: 2, {extra_values}}}"
        write_group_file("algo/mine", f"# @package _global_\ndefaults: [es_ppo, _self_]\n{values}")

    yield write_files
    ALGORITHMS.pop("truncation", None)
    sys.modules.pop("truncation", None)


def test_algorithm_inherits_only_the_settings_that_it_has(write_algorithm_files):
    write_algorithm_files()
    settings = compose_settings("algo=mine", "env=acrobot")
    assert settings.algo.sigma2 == compose_settings("algo=es_ppo", "env=acrobot").algo.sigma2
    assert settings.es_optimizer is None


@pytest.mark.parametrize(
    ("extra_values", "override", "key"),
    [
        ("shaping: rank", "seed=0", "algo.shaping"),
        ("", "algo.shaping=rank", "algo.shaping"),
        ("", "es_optimizer=sgd", "es_optimizer"),
        ("", "es_optimizer.lr=0.5", "es_optimizer"),
    ],
)
def test_setting_that_the_user_gave_is_still_rejected(
    write_algorithm_files, extra_values, override, key
):
    write_algorithm_files(extra_values)
    with pytest.raises(ConfigError, match=f"^{key}.* would have no effect"):
        compose_settings("algo=mine", "env=acrobot", override)
