"""The kernel cache: its key, its location, and its recovery from corrupt files."""

import ast
import os
import shutil
from pathlib import Path

import pytest
from helpers import read_run_output, run_command, train_quickly

from hybrid_search import _kernels
from hybrid_search._kernels.cache import (
    KERNEL_CACHE_DIRECTORY,
    compute_source_hash,
    get_cache_directory,
)
from hybrid_search._kernels.inference import sample_actions
from hybrid_search._kernels.ppo_mlp.epochs import run_ppo_epochs

KERNELS_DIRECTORY = Path(_kernels.__file__).parent


def find_source_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    return [path for path in files if "__pycache__" not in path.parts]


def find_imported_names(path):
    """Return the dotted names that a file imports, including those imported inside functions."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def test_editing_any_kernel_file_changes_the_cache_key(tmp_path):
    package_copy = shutil.copytree(KERNELS_DIRECTORY, tmp_path / "_kernels")
    cache_keys = [compute_source_hash(package_copy)]
    assert cache_keys == [KERNEL_CACHE_DIRECTORY.name]

    source_files = find_source_files(package_copy)
    assert any(path.parent != package_copy for path in source_files)
    for path in source_files:
        path.write_text(path.read_text() + "\n")
        cache_keys.append(compute_source_hash(package_copy))
    assert len(set(cache_keys)) == len(source_files) + 1


@pytest.mark.parametrize("kernel", [sample_actions, run_ppo_epochs])
def test_kernels_are_cached_under_the_source_hash(kernel):
    assert Path(kernel.stats.cache_path).is_relative_to(KERNEL_CACHE_DIRECTORY)


def test_kernels_import_no_constant_that_the_cache_key_misses():
    external_names = {
        name
        for path in find_source_files(KERNELS_DIRECTORY)
        for name in find_imported_names(path)
        if name.startswith("hybrid_search") and not name.startswith("hybrid_search._kernels")
    }
    assert external_names == {"hybrid_search.errors.ConfigError", "hybrid_search.errors.EnvError"}


def test_new_layer_sizes_optimizer_and_action_space_need_no_compilation():
    common_overrides = ["stop.max_iterations=1", "compile=true"]
    train_quickly("ppo", "cartpole", *common_overrides)
    changed_overrides = ["network.hidden=[9,3,20]", "optimizer=rmsprop", "algo.batch_size=50"]
    result = train_quickly("ppo", "pendulum", *common_overrides, *changed_overrides)
    assert result.summary["compiled"]
    assert len(run_ppo_epochs.signatures) == 1


@pytest.mark.slow
def test_truncated_cache_files_are_recompiled(tmp_path):
    overrides = ["stop.max_iterations=3", "eval.final_episodes=3", "compile=false"]
    expected_output = read_run_output(train_quickly("ppo", "cartpole", *overrides).folder)
    cache_root = tmp_path / "cache"
    cache_copy = cache_root / KERNEL_CACHE_DIRECTORY.relative_to(get_cache_directory().parent)
    shutil.copytree(KERNEL_CACHE_DIRECTORY, cache_copy, ignore=shutil.ignore_patterns("*.tmp*"))
    index_files = list(cache_copy.rglob("gae.compute_gae*.nbi"))
    code_files = list(cache_copy.rglob("gae.accumulate_returns*.nbc"))
    assert index_files and code_files
    for path in index_files + code_files:
        os.truncate(path, path.stat().st_size // 2)

    environment = os.environ | {"HYBRID_SEARCH_CACHE": str(cache_root)}
    result = run_command("algo=ppo", *overrides, "hydra.run.dir=run", env=environment)
    assert result.returncode == 0, result.stderr
    assert read_run_output("run") == expected_output


def test_each_cpu_model_has_its_own_cache_directory(monkeypatch):
    monkeypatch.setenv("HYBRID_SEARCH_CACHE", "cache")
    host_directory = get_cache_directory.__wrapped__()
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: "other-model")
    assert get_cache_directory.__wrapped__() != host_directory


def test_unwritable_cache_falls_back_to_a_temporary_directory(monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("HYBRID_SEARCH_CACHE", "file/cache")
    directory = get_cache_directory.__wrapped__()
    directory.mkdir()
    assert "cannot be written" in caplog.text
    assert os.environ["HYBRID_SEARCH_CACHE"] == str(directory.parent)
