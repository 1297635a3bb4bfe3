"""Loads what a user may give as a policy: a run, a directory of runs, a policy or a function."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hybrid_search._utils.imports import is_function_reference
from hybrid_search._utils.working_directory import enter_working_directory
from hybrid_search.errors import ConfigError, CorruptFileError, convert_exit_to_error
from hybrid_search.rollouts.function_policy import (
    PolicyFunction,
    get_function_name,
    load_policy_function,
)
from hybrid_search.storage.policy import Policy, read_policy
from hybrid_search.storage.policy_env import select_env_config
from hybrid_search.storage.policy_location import PolicyLocation, locate_policy
from hybrid_search.storage.run_directory import RunDirectory

logger = logging.getLogger(__name__)

type PolicySource = str | os.PathLike[str] | Policy | PolicyFunction
"""A path, a `module:function` reference, a loaded policy or a callable."""


class LoadedFunction:
    """A function policy. A copy in another process imports a reference again.

    Attributes:
        name: The reference, or the callable's name.
        function: The callable.
    """

    def __init__(self, source: str | PolicyFunction, directory: Path | None = None) -> None:
        """Load `source`, resolving a reference against `directory` or else the current one."""
        self._source = source
        self._directory = directory or Path.cwd()
        self.name = get_function_name(source)
        with enter_working_directory(self._directory), convert_exit_to_error():
            self.function = load_policy_function(source)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the source, because a reference may name an object that cannot be pickled."""
        return LoadedFunction, (self._source, self._directory)


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainedPolicy:
    """A trained policy, with what its run has recorded about its evaluation.

    Attributes:
        policy: The policy.
        config: The run's settings. A policy without a run has only its `env` group and `seed`.
        summary: The run's summary, which is empty unless the run has finished.
        run_directory: The run, if the policy is in one.
        working_directory: The directory that the run's relative paths refer to, if it is known.
        location: The policy file, unless the policy was given as an object.
    """

    policy: Policy
    config: Mapping[str, Any]
    summary: Mapping[str, Any]
    run_directory: RunDirectory | None = None
    working_directory: Path | None = None
    location: PolicyLocation | None = None

    @classmethod
    def load(cls, source: Path | Policy, *, best: bool | None = None) -> Self:
        """Load a run's policy or a policy file, or look up the run of a loaded policy.

        Args:
            source: A run directory, a policy file or a policy.
            best: True for a run's best policy, False for its last, and None for its default.

        Raises:
            ConfigError: If `source` holds no policy, or the policy's env is unknown.
        """
        if isinstance(source, Policy):
            location = None
            directory = source.env.run_directory if source.env else None
        else:
            location = locate_policy_file(source, best=best)
            directory = location.directory
        is_directory_source = isinstance(source, Path) and not source.is_file()
        if directory is None or not (is_directory_source or directory.config_path.exists()):
            policy = source if isinstance(source, Policy) else read_policy(locate_policy(source))
            if policy.env is None:
                raise ConfigError("the policy does not record its env. Give its run directory.")
            config = {"seed": 0, **policy.env.config}
            return cls(policy=policy, config=config, summary={}, location=location)

        config = directory.read_config()
        working_directory = directory.find_working_directory()
        with enter_working_directory(working_directory):
            loaded_policy: Any = read_policy(location) if location else source
        return cls(
            policy=loaded_policy,
            config=config,
            summary=directory.read_summary() or {},
            run_directory=directory,
            working_directory=working_directory,
            location=location,
        )

    @property
    def env_config(self) -> dict[str, Any]:
        """The `env` group and the groups that it refers to, with literal secrets intact."""
        return {group: self.config[group] for group in select_env_config(self.config)}


type LoadedPolicy = LoadedFunction | TrainedPolicy
type PolicyGroups = dict[str, list[LoadedPolicy]]
"""By label, one policy or the seeds of one configuration."""


def locate_policy_file(path: Path, *, best: bool | None) -> PolicyLocation:
    """Find a policy file, where `best` is None unless the user has chosen the best or the last."""
    if best is not None and path.is_file():
        raise ConfigError(f"{path} is one policy, so remove --best or --last, or give its run.")
    best_path = RunDirectory(path).best_policy_path
    location = locate_policy(best_path if best and best_path.exists() else path, best=best is None)
    return location._replace(
        path=location.path.absolute(), directory=RunDirectory(location.directory.path.absolute())
    )


def load_policies(
    sources: Iterable[tuple[str | None, PolicySource]], *, best: bool | None
) -> PolicyGroups:
    """Load and label policies. A directory of runs gives one group for each configuration.

    Args:
        sources: Each source with its label, or with None for a default label.
        best: True for a run's best policy, False for its last, and None for its default.

    Raises:
        ConfigError: If a source is invalid, or two sources cannot be loaded in one process.
    """
    groups: PolicyGroups = {}
    for name, source in sources:
        for label, policies in _load_source(source, name, best=best).items():
            unique_label = label
            copy_number = 1
            while unique_label in groups:
                copy_number += 1
                unique_label = f"{label} ({copy_number})"
            groups[unique_label] = policies
    check_no_file_conflicts([policy for policies in groups.values() for policy in policies])
    return groups


def _load_source(source: PolicySource, name: str | None, *, best: bool | None) -> PolicyGroups:
    if isinstance(source, Policy):
        return {name or "policy": [TrainedPolicy.load(source)]}
    if callable(source):
        function = LoadedFunction(source)
        return {name or function.name: [function]}
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"a policy must be a path, module:function or a callable, not {source!r:.200}."
        )
    if ".py:" in os.fspath(source) and not Path(source).exists():
        raise ConfigError(f"{source}: write the module as in `import`, such as my_module:function.")
    if is_function_reference(source):
        return {name or os.fspath(source): [LoadedFunction(os.fspath(source))]}
    path = Path(source)
    if path.is_dir() and not RunDirectory(path).policy_path.exists():
        return _load_runs(path, name or str(path), best=best)
    return {name or str(path): [TrainedPolicy.load(path, best=best)]}


def _load_runs(root: Path, name: str, *, best: bool | None) -> PolicyGroups:
    """Load the finished runs under `root`, and group them by configuration as the report does."""
    from hybrid_search.analysis.loading.discovery import find_run_directories
    from hybrid_search.analysis.loading.groups import group_runs
    from hybrid_search.analysis.loading.runs import Run

    run_paths = find_run_directories([root])
    finished_paths = [path for path in run_paths if RunDirectory(path).summary_path.exists()]
    if not finished_paths:
        raise ConfigError(f"{root} holds no finished run, and no policy of its own.")
    if len(finished_paths) < len(run_paths):
        skipped_count = len(run_paths) - len(finished_paths)
        logger.warning(f"Skipped {skipped_count} unfinished or failed run(s) in {root}.")

    tasks = group_runs(map(Run.load, finished_paths))
    groups: PolicyGroups = {}
    for task in tasks:
        for group in task.groups:
            details = [group.label] if len(task.groups) > 1 else []
            if len(tasks) > 1:
                details.append(f"trained on {task.name}")
            label = f"{name}: {', '.join(details)}" if details else name
            groups[label] = [TrainedPolicy.load(run.path, best=best) for run in group.runs]
    return groups


def check_no_file_conflicts(policies: Sequence[LoadedPolicy]) -> None:
    """Reject policies whose working directories hold different files under the same name.

    A process imports a module only once, and conditions are compared by their relative paths.
    """
    runs = [policy for policy in policies if isinstance(policy, TrainedPolicy)]
    run_directories = {run.working_directory for run in runs if run.working_directory}
    module_directories = run_directories | ({Path.cwd()} if len(runs) < len(policies) else set())
    if len(module_directories) <= 1:
        return
    for name in sorted({name for run in runs for name in _list_user_files(run)}):
        directories = module_directories if name.endswith(".py") else run_directories
        paths = sorted(directory / name for directory in directories)
        paths_by_content = {path.read_bytes(): path for path in paths if path.is_file()}
        if len(paths_by_content) > 1:
            first_path, second_path, *_ = paths_by_content.values()
            raise ConfigError(
                f"{first_path} and {second_path} differ, and one evaluation can use only one "
                f"{name}. Make them equal, or evaluate the policies of each directory separately."
            )


def _list_user_files(run: TrainedPolicy) -> Iterable[str]:
    try:
        return run.run_directory.read_code_version().digests if run.run_directory else ()
    except CorruptFileError:  # A policy remains usable without `run.json`.
        return ()
