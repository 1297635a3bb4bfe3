"""Bundles an env with the user's modules, for workers that do not share a file system."""

import ast
import importlib.util
import io
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from hybrid_search._utils.imports import is_installed
from hybrid_search.errors import ConfigError

_BYTES_PER_MB = 2**20
MAX_BUNDLE_BYTES = 200 * _BYTES_PER_MB
"""The limit on the total uncompressed size of the user's modules."""


class CodeBundle(NamedTuple):
    """What a worker needs to create the env and the user's network.

    Attributes:
        archive: A zip archive of the user's modules and their data files.
        pickled_spec: A pickle of the pair `(gym_specs, runner_spec)`. It can be loaded only once
            the archive's modules are importable.
    """

    archive: bytes
    pickled_spec: bytes


class _ModuleRecordingPickler(cloudpickle.Pickler):
    """Records the names of the modules that unpickling will import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
        else:
            self.module_names.add(str(getattr(value, "__module__", "")))
        return super().reducer_override(value)


def _find_user_package_paths(package: str) -> list[Path]:
    """Return the file or the directories of a top-level module, unless it is installed."""
    if package in ("__main__", "hybrid_search") or package in sys.stdlib_module_names:
        return []
    try:
        spec = importlib.util.find_spec(package)
    except ImportError, ValueError:
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations:
        paths = [Path(location) for location in spec.submodule_search_locations]
    elif spec.has_location:
        paths = [Path(str(spec.origin))]
    else:
        return []
    return [path for path in paths if not is_installed(path)]


def _walk_files(path: Path) -> Iterator[Path]:
    """Yield `path` or the files under it, except hidden files and bytecode caches."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not (child.name.startswith(".") or child.name == "__pycache__"):
                yield from _walk_files(child)


def _find_absolute_imports(source_path: Path) -> Iterator[str]:
    """Yield the modules that a source file imports anywhere, or none if it cannot be parsed."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source_path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _collect_user_files(module_names: Iterable[str]) -> dict[str, Path]:
    """Map archive names to the files of these modules' packages and their transitive imports."""
    files = {}
    visited_packages = set()
    pending_modules = list(module_names)
    while pending_modules:
        package = pending_modules.pop().partition(".")[0]
        if package in visited_packages:
            continue
        visited_packages.add(package)
        for root in _find_user_package_paths(package):
            archive_root = root.name if root.is_file() else package
            for path in _walk_files(root):
                files[str(archive_root / path.relative_to(root))] = path
                if path.suffix == ".py":
                    pending_modules.extend(_find_absolute_imports(path))
    return files


def _get_entry_point_module(spec: EnvSpec) -> str:
    entry_point = spec.entry_point or spec.vector_entry_point
    if isinstance(entry_point, str):
        return entry_point.partition(":")[0]
    return str(entry_point.__module__)


def _create_archive(files: dict[str, Path]) -> bytes:
    """Zip the files under their archive names, after checking their total size."""
    total_bytes = sum(path.stat().st_size for path in files.values())
    if total_bytes > MAX_BUNDLE_BYTES:
        largest_path = max(files.values(), key=lambda path: path.stat().st_size)
        raise ConfigError(
            f"the env's modules contain {total_bytes / _BYTES_PER_MB:,.0f} MB (the largest file is "
            f"{largest_path}), and at most {MAX_BUNDLE_BYTES // _BYTES_PER_MB} MB are sent to the "
            "cluster. Install them on the workers instead."
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for archive_name, path in files.items():
            archive.write(path, archive_name)
    return buffer.getvalue()


def create_code_bundle(runner_spec: object, module_names: Iterable[str]) -> CodeBundle:
    """Pickle `runner_spec`, and archive the user's modules that it needs.

    Args:
        runner_spec: The object from which a worker creates its env runner.
        module_names: The env's modules. They are included even if the pickle does not name them.

    Returns:
        The bundle.

    Raises:
        ConfigError: If `runner_spec` cannot be pickled, or the modules exceed `MAX_BUNDLE_BYTES`.
    """
    env_modules = set(module_names)
    # A factory may call `gymnasium.make` with an ID that only the user's script has registered.
    registering_modules = env_modules | {"__main__"}
    gym_specs = {
        env_id: spec
        for env_id, spec in gym.registry.items()
        if _get_entry_point_module(spec) in registering_modules
    }
    buffer = io.BytesIO()
    pickler = _ModuleRecordingPickler(buffer)
    try:
        pickler.dump((gym_specs, runner_spec))
    except Exception as error:
        raise ConfigError(
            f"the env cannot be sent to the cluster ({error}). Define it in a module."
        ) from None
    files = _collect_user_files(env_modules | pickler.module_names)
    return CodeBundle(archive=_create_archive(files), pickled_spec=buffer.getvalue())
