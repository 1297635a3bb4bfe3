"""The best policy of a run, as opposed to its last."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, train_quickly

from hybrid_search import SweepResult, cli, load_policy
from hybrid_search.storage.files import read_safetensors

OBSERVATIONS = np.random.default_rng(0).normal(0, 0.2, (200, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def degraded_run(tmp_path_factory):
    """Return the result of a run that trains on after it has solved its task, and gets worse."""
    overrides = ["stop.target_return=null", "stop.max_iterations=400", "eval.final_episodes=100"]
    result = train_quickly("es", "cartpole", *overrides, run_dir=tmp_path_factory.mktemp("run"))
    assert result.summary["final_return"] < 150
    assert result.summary["best_return"] > 190
    return result


def read_parameters(path):
    arrays, _ = read_safetensors(path, "")
    return arrays["parameters"]


def assert_policy_is_from(policy, path):
    np.testing.assert_equal(policy.parameters, read_parameters(path))


def test_python_api_returns_the_best_policy_by_default(degraded_run):
    directory = degraded_run.folder
    best_path = directory / "best.safetensors"
    last_path = directory / "policy.safetensors"
    assert not np.array_equal(read_parameters(best_path), read_parameters(last_path))
    assert_policy_is_from(degraded_run.policy, best_path)
    assert_policy_is_from(SweepResult([], None, directory, directory).policy, best_path)
    assert_policy_is_from(load_policy(directory), best_path)
    assert_policy_is_from(load_policy(directory, best=False), last_path)
    assert_policy_is_from(load_policy(last_path), last_path)


def test_console_names_the_policy_and_both_returns(degraded_run, capsys):
    summary = degraded_run.summary
    assert summary["best_is_clearly_better"]
    cli.main(["resume", str(degraded_run.folder)])
    output = capsys.readouterr().out
    assert f"final return {summary['final_return']:.1f} ±" in output
    assert "mean ± standard deviation" in output
    best_steps = summary["best_env_steps"]
    assert f"the best, from step {best_steps:,}, with return {summary['best_return']:.1f}" in output


@pytest.mark.parametrize(
    ("file_name", "flags", "return_key", "description"),
    [
        ("", [], "best_return", "the best"),
        ("", ["--best"], "best_return", "the best"),
        ("", ["--last"], "final_return", "the last"),
        ("policy.safetensors", [], "final_return", "the last"),
    ],
)
def test_eval_selects_the_policy(degraded_run, file_name, flags, return_key, description, capsys):
    cli.main(["eval", str(degraded_run.folder / file_name), *flags])
    output = capsys.readouterr().out
    assert output.startswith(f"return {degraded_run.summary[return_key]:.1f} ±")
    assert f"policy: {description}" in output
    assert ("Give --seed" in output) == (return_key == "best_return")


@pytest.mark.slow
def test_play_and_export_use_the_best_policy(degraded_run, capsys):
    directory = str(degraded_run.folder)
    cli.main(["play", directory, "--video", "best.mp4"])
    assert float(capsys.readouterr().out.split()[1].removesuffix(":")) > 150

    cli.main(["export", directory, "best.onnx"])
    session = onnxruntime.InferenceSession("best.onnx")
    (exported_actions,) = session.run(None, {"observation": OBSERVATIONS})
    best_actions = list(map(load_policy(directory), OBSERVATIONS))
    last_actions = list(map(load_policy(directory, best=False), OBSERVATIONS))
    assert exported_actions.tolist() == best_actions != last_actions


@pytest.mark.parametrize(
    ("file_name", "overrides", "expected_file_name"),
    [
        ("", [], "best.safetensors"),
        ("policy.safetensors", [], "policy.safetensors"),
        ("", ["init_from_best=null"], "policy.safetensors"),
    ],
)
def test_init_from_selects_the_policy(degraded_run, file_name, overrides, expected_file_name):
    source_path = degraded_run.folder / file_name
    no_learning = ["stop.max_iterations=1", "optimizer.lr=1e-12"]
    result = train_quickly("es", "cartpole", f"init_from={source_path}", *no_learning, *overrides)
    expected_parameters = read_parameters(degraded_run.folder / expected_file_name)
    np.testing.assert_allclose(result.policy.parameters, expected_parameters, atol=1e-9)


@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_runs_of_format_2_return_their_best_policy(state):
    best_paths = sorted(ROOT.glob(f"tests/storage/format_2/{state}/*/best.safetensors"))
    earlier_paths = [
        path
        for path in best_paths
        if path.parent.name != "module"
        and path.read_bytes() != path.with_name("policy.safetensors").read_bytes()
    ]
    assert earlier_paths
    for path in earlier_paths:
        assert_policy_is_from(load_policy(path.parent), path)


def test_directory_without_a_best_policy_returns_the_last(degraded_run):
    Path("deployed").mkdir()
    shutil.copy(degraded_run.folder / "policy.safetensors", "deployed")
    assert_policy_is_from(load_policy("deployed"), Path("deployed/policy.safetensors"))


def test_last_policy_is_saved_as_best_if_none_is_better(capsys):
    summary = train_quickly("es", "cartpole", run_dir="run").summary
    assert summary["best_return"] == summary["final_return"]
    assert Path("run/best.safetensors").read_bytes() == Path("run/policy.safetensors").read_bytes()
    cli.main(["resume", "run"])
    assert "policy: the last" in capsys.readouterr().out
