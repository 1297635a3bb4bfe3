"""Keeps a sweep to one version of the user's code, and gives each version its own directory."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path

from hybrid_search._utils.env_interpolation import find_interpolations, has_interpolations
from hybrid_search._utils.retry import list_directory, path_exists
from hybrid_search._utils.working_directory import describe_working_directory
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.storage.code_version import CodeVersion, format_sources, is_inline_source
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.storage.sweep_manifest import MANIFEST_FILE, SweepIdentity, read_sweep_identity
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.space.search_space import SearchSpace
from hybrid_search.training.code_guard import check_same_code
from hybrid_search.training.user_code import (
    Reference,
    UserCode,
    find_references,
    iter_references,
)

logger = logging.getLogger(__name__)

ACCEPT_KEY = "accept_code_change"
_VERSION_SEPARATOR = "-v"
_MAX_INTERPOLATED_VARIANTS = 200


def is_change_accepted(space: SearchSpace) -> bool:
    """Return whether the command sets `accept_code_change=true`."""
    base_configs = space.base_configs.values()
    return any(isinstance(config, dict) and config.get(ACCEPT_KEY) for config in base_configs)


def select_default_directory(
    base_directory: Path, space: SearchSpace, env_factory: EnvFactory | None, config_file: str
) -> Path:
    """Choose among `NAME`, `NAME-v2` and so on the directory of the current code and sweep file.

    Args:
        base_directory: The directory `NAME`, which follows from the command's overrides.
        space: The command's search space.
        env_factory: The user's env factory, if any.
        config_file: The command's sweep file.

    Returns:
        The directory that matches, or else a new one. With `accept_code_change`, the directory that
        was used last takes the place of a new one.
    """
    directories = _list_version_directories(base_directory)
    if not directories:
        return base_directory
    current = _read_search_space_code(space, env_factory, seeds=()).version
    changes_by_directory = {}
    for directory in directories.values():
        stored = _load_identity(directory)
        if stored.config_file not in (None, config_file):
            continue
        stored_code = stored.code or CodeVersion()
        changed_sources = stored_code.find_changes(current.merge(_read_data_version(stored_code)))
        if not changed_sources:
            return directory
        changes_by_directory[directory] = changed_sources
    new_name = f"{base_directory.name}{_VERSION_SEPARATOR}{max(directories) + 1}"
    new_directory = base_directory.with_name(new_name)
    if changes_by_directory:
        last_directory = max(changes_by_directory, key=_get_last_use_time)
        if is_change_accepted(space):
            return last_directory
        logger.warning(
            f"{format_sources(changes_by_directory[last_directory])} changed after the sweep in "
            f"{last_directory} started, so a new sweep starts in {new_directory}."
        )
    return new_directory


def resolve_identity(
    directory: Path,
    space: SearchSpace,
    seeds: Sequence[int],
    *,
    stored_space: SearchSpace | None,
    env_factory: EnvFactory | None,
    config_file: str | None,
) -> SweepIdentity:
    """Check the current code against a sweep's, and return the identity to store.

    Args:
        directory: The sweep directory.
        space: The search space, merged with any stored one.
        seeds: The seeds of all runs.
        stored_space: The stored search space, or None for a new sweep.
        env_factory: The user's env factory, if any.
        config_file: The command's sweep file, or None to keep the stored one.

    Raises:
        CodeChangedError: If the code has changed and the user has not accepted that.
    """
    user_code = _read_search_space_code(space, env_factory, seeds)
    code = user_code.version
    stored = _load_identity(directory) if stored_space else SweepIdentity()
    if stored_space and stored.code and _has_progress(directory):
        if not is_change_accepted(space):
            check_same_code(stored.code, code, directory, "sweep")
        # A file that the stored settings name and the stored version lacks is an output of a run.
        known_paths = _read_search_space_code(stored_space, env_factory, seeds=()).data_paths
        outputs = known_paths.keys() - stored.code.digests.keys()
        code = stored.code.merge(code.filter_sources(lambda source: source not in outputs))
    return SweepIdentity(
        code=code,
        working_directory=describe_working_directory(directory),
        config_file=stored.config_file or config_file,
    )


def drop_outputs(identity: SweepIdentity) -> SweepIdentity:
    """Remove the data files that have changed since planning, which the env's probe wrote."""
    if identity.code is None:
        return identity
    outputs = identity.code.find_changes(_read_data_version(identity.code))
    code = identity.code.filter_sources(lambda source: source not in outputs)
    return dataclasses.replace(identity, code=code)


def _list_version_directories(base_directory: Path) -> dict[int, Path]:
    """Return the existing directories of one command, by ascending version number."""
    directories = {1: base_directory} if path_exists(base_directory) else {}
    prefix = base_directory.name + _VERSION_SEPARATOR
    for path in list_directory(base_directory.parent, f"*{_VERSION_SEPARATOR}*"):
        number = path.name.removeprefix(prefix)
        if number.isdecimal():
            directories[int(number)] = path
    return dict(sorted(directories.items()))


def _get_last_use_time(directory: Path) -> float:
    manifest_path = directory / MANIFEST_FILE
    return manifest_path.stat().st_mtime if path_exists(manifest_path) else 0


def _iter_runs(directory: Path) -> Iterator[RunDirectory]:
    for trial_path in list_directory(directory, "trial-*"):
        yield from map(RunDirectory, list_directory(trial_path, "seed-*"))


def _has_progress(directory: Path) -> bool:
    """Return whether any run has saved something. If none has, there is nothing to pool."""
    return any(
        path_exists(path)
        for run in _iter_runs(directory)
        for path in (run.summary_path, run.checkpoint_path, run.previous_checkpoint_path)
    )


def _load_identity(directory: Path) -> SweepIdentity:
    """Read a sweep's identity. If its manifest has no code version, its runs may have one."""
    identity = read_sweep_identity(directory)
    if identity.code:
        return identity
    code = CodeVersion()
    for run in _iter_runs(directory):
        with suppress(CorruptFileError):
            code = code.merge(run.read_code_version())
    return dataclasses.replace(identity, code=code if code.digests else None)


def _read_data_version(code: CodeVersion) -> CodeVersion:
    """Return the current version of the data files in `code`."""
    references = [
        Reference("env.kwargs.data", source, source)
        for source in code.digests
        if not (is_inline_source(source) or source.endswith(tuple(all_suffixes())))
    ]
    return UserCode(references, env_factory=None).version


def _read_search_space_code(
    space: SearchSpace, env_factory: EnvFactory | None, seeds: Sequence[int]
) -> UserCode:
    """Return the current state of every source that a trial of `space` can use."""
    references: set[Reference] = set()
    for combination in space.iter_group_combinations():
        for params, seed in _iter_interpolated_variants(space, combination, seeds):
            with suppress(ConfigError):  # The trials of this combination report the error.
                references |= find_references(space.resolve_values(params, seed))
    for dimensions in [space.dimensions, *(item.dimensions for item in space.conditional_spaces)]:
        for key, dimension in dimensions.items():
            if dimension.choices and key not in space.swept_groups:
                choices = list(dimension.choices.values())
                references.update(iter_references(key, choices, choices))
    return UserCode(references, env_factory)


def _iter_interpolated_variants(
    space: SearchSpace, combination: TrialParams, seeds: Sequence[int]
) -> Iterator[tuple[TrialParams, int | None]]:
    """Yield the parameters and seeds on which a path such as `data_${seed}.csv` depends."""
    base_config = space.get_base_config(combination)
    choices = {
        key: dimension.choices
        for key, dimension in space.get_dimensions(combination).items()
        if dimension.choices and key not in combination
    }
    env_values = [list(values.values()) for key, values in choices.items() if key.startswith("env")]
    if isinstance(base_config, dict):
        env_values.append([base_config.get("env")])
    text = " ".join(text for _, text in find_interpolations(env_values))
    keys = [
        key
        for key, values in choices.items()
        if f"${{{key}}}" in text or has_interpolations(list(values.values()))
    ]
    seed_choices: list[int | None] = [None, *seeds] if "${seed}" in text else [None]
    variants = itertools.product(itertools.product(*(choices[key] for key in keys)), seed_choices)
    for choice_keys, seed in itertools.islice(variants, _MAX_INTERPOLATED_VARIANTS):
        yield {**combination, **dict(zip(keys, choice_keys, strict=True))}, seed
