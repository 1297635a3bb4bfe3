"""Composition reuses parsed and merged files, and never returns a stale result."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from hybrid_search.config.compose import compose_config
from hybrid_search.config.config_copy import copy_config


def write_env_file(name, text):
    path = Path(f"conf/env/{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (0, 0))  # The cache must not rely on modification times.


def test_second_composition_parses_and_merges_no_file(monkeypatch):
    compose_config(["algo=ppo", "seed=1"])
    for target in (
        "hydra._internal.config_repository.ConfigRepository._create_defaults_list",
        "hydra._internal.config_loader_impl.ConfigLoaderImpl._load_single_config",
    ):
        monkeypatch.setattr(target, lambda *_, **__: pytest.fail("The cache was not used."))
    assert compose_config(["algo=ppo", "seed=2"]).seed == 2


def test_changes_to_one_config_do_not_reach_the_next():
    expected = OmegaConf.to_container(compose_config(["algo=ppo"]))
    changed = compose_config(["algo=ppo", "algo.epochs=77", "+env.kwargs.size=3"])
    changed.network.hidden.append(5)
    assert OmegaConf.to_container(compose_config(["algo=ppo"])) == expected


def test_edited_file_of_equal_size_and_modification_time_is_read_again():
    for step_limit in (7, 8):
        write_env_file("short", f"defaults: [gym, _self_]\nmax_episode_steps: {step_limit}\n")
        assert compose_config(["env=short"]).env.max_episode_steps == step_limit


def test_optional_file_is_found_once_it_exists():
    write_env_file("short", "defaults: [gym, _self_]\n")
    assert compose_config(["env=short"]).seed == 0
    Path("conf/preset/env").mkdir(parents=True)
    Path("conf/preset/env/tuned_short.yaml").write_text("# @package _global_\nseed: 9\n")
    assert compose_config(["env=short"]).seed == 9


def test_environment_variable_that_a_merge_resolves_is_read_again(monkeypatch):
    write_env_file("base", "defaults: [gym, _self_]\nkwargs: ${oc.create:${oc.env:KWARGS}}\n")
    write_env_file("derived", "defaults: [base, _self_]\nkwargs: {b: 0}\n")
    for value in (1, 2):
        monkeypatch.setenv("KWARGS", f"{{a: {value}}}")
        assert compose_config(["env=derived"]).env.kwargs == {"a": value, "b": 0}


def test_each_composition_gets_its_own_timestamp():
    assert compose_config([]).hydra.run.dir != compose_config([]).hydra.run.dir


def test_replaced_config_store_entry_is_read_again(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    for size in (1, 2):
        store.store("entry", {"size": size}, group="extra", replace=True)
        assert compose_config(["+extra=entry"]).extra.size == size


@dataclass
class Schema:
    choice: int | str = 1
    sizes: list[int] = field(default_factory=lambda: [1])
    reference: str = "${choice}"


def test_copy_is_independent_and_keeps_types():
    original = OmegaConf.structured(Schema)
    clone = copy_config(original)
    clone.choice = "two"
    clone.sizes.append(2)
    OmegaConf.set_readonly(clone, value=True)
    assert clone == {"choice": "two", "sizes": [1, 2], "reference": "${choice}"}
    assert clone.reference == "two"
    assert original == OmegaConf.structured(Schema)
    assert not OmegaConf.is_readonly(original)
