"""Training, validating, storing and loading a user's `torch.nn.Module`."""

import subprocess
import sys
from pathlib import Path

import modules
import numpy as np
import pytest
import torch
from helpers import QUICK_OVERRIDES, ROOT, get_small_overrides, train_quickly

import hybrid_search
from hybrid_search import load_policy
from hybrid_search.errors import ConfigError
from hybrid_search.networks import module_spec
from hybrid_search.storage.files import read_safetensors, serialize_safetensors
from hybrid_search.storage.run_directory import RunDirectory

SHORT_RUN_OVERRIDES = [*get_small_overrides("ppo"), "stop.max_iterations=2"]


def train_module(target, *overrides, run_dir=None):
    all_overrides = [*SHORT_RUN_OVERRIDES, f"network.target={target}", *overrides]
    return train_quickly("ppo", "pendulum", *all_overrides, run_dir=run_dir)


def test_example_module_learns_and_the_critic_has_its_own_copy(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    result = train_quickly(
        "ppo",
        "gym",
        "env.id=toy_envs:Probe-v0",
        "env.kwargs.reward=match",
        "algo.horizon=16",
        "network.target=residual:Net",
        "stop.max_iterations=6",
    )
    assert [result.policy(np.float32([0, cue])) for cue in (-1, 1)] == [0, 1]
    params = RunDirectory(result.folder).read_checkpoint()["params"]
    assert params.shape[1] == 2 * result.policy.parameters.shape[1]


def test_local_class_trains_and_must_be_passed_to_load_policy(monkeypatch):
    class LocalModule(modules.Plain):
        pass

    rng_state = torch.get_rng_state()
    overrides = [*QUICK_OVERRIDES, *SHORT_RUN_OVERRIDES]
    result = hybrid_search.train("ppo", "pendulum", overrides, quiet=True, network=LocalModule)
    assert torch.equal(torch.get_rng_state(), rng_state)

    monkeypatch.setattr(module_spec, "_REGISTERED_CLASSES", {})
    with pytest.raises(ConfigError, match="pass the class as `network`"):
        load_policy(result.folder)
    loaded_policy = load_policy(result.folder, network=LocalModule)
    assert loaded_policy(np.ones(3)) == result.policy(np.ones(3))


@pytest.mark.parametrize("layer", ["Dropout", "BatchNorm1d"])
def test_frozen_submodule_keeps_its_weights_and_runs_in_evaluation_mode(layer):
    kwargs = f"network.kwargs={{layer:{layer},frozen:true}}"
    early_policy = train_module("modules:Plain", kwargs, "stop.max_iterations=1").policy
    late_policy = train_module("modules:Plain", kwargs, "stop.max_iterations=3").policy
    assert not early_policy.is_equivalent_to(late_policy)
    late_spec = late_policy.architecture.module
    assert list(late_spec.param_shapes) == ["first.weight", "first.bias"]
    assert "extra.0.weight" in late_spec.constants
    np.testing.assert_equal(early_policy.architecture.module.constants, late_spec.constants)


@pytest.mark.parametrize(
    ("target", "kwargs", "message"),
    [
        ("modules:InputBatchNorm", ["track_running_stats=false"], r"norm \(BatchNorm1d\) has"),
        ("modules:Plain", ["depth=2"], "takes width, layer, frozen"),
        ("modules:Noisy", [], "is random"),
        ("modules:Mixing", [], "mixes the rows"),
        ("modules:Pair", [], "returns tuple"),
        ("modules:Absent", [], "has no .*'Absent'"),
        ("modules.Plain", [], "module:Class"),
    ],
)
def test_invalid_module_is_rejected_before_the_run_directory_is_created(target, kwargs, message):
    overrides = [f"network.kwargs.{kwarg}" for kwarg in kwargs]
    with pytest.raises(ConfigError, match=message):
        train_module(target, *overrides, run_dir="run")
    assert not Path("run").exists()


def test_policy_file_with_a_changed_class_or_a_function_target_is_rejected():
    run_dir = train_module("modules:Plain").folder
    policy_path = run_dir / "policy.safetensors"
    arrays, metadata = read_safetensors(policy_path, "")
    cases = [
        ("network", {"kwargs": {"width": 9}}, "first.weight has a different shape"),
        ("module", {"target": "modules:Mixing"}, "different outputs"),
        ("module", {"target": "builtins:print"}, "not a subclass"),
    ]
    for key, changes, message in cases:
        changed_metadata = metadata | {key: metadata[key] | changes}
        policy_path.write_bytes(serialize_safetensors(arrays, changed_metadata))
        with pytest.raises(ConfigError, match=message):
            load_policy(run_dir, best=False)


def test_builtin_network_acts_without_importing_torch():
    overrides = ["env.id=rich_envs:PixelLocation-v0", "network=gru", *SHORT_RUN_OVERRIDES]
    run_dir = train_quickly("ppo", "gym", *overrides).folder
    script = (
        "import sys, hybrid_search\n"
        "policy = hybrid_search.load_policy(sys.argv[1])\n"
        "policy(policy.observation_space.sample())\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script, run_dir], check=True)
