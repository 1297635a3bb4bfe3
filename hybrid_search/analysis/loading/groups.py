"""Groups runs into tasks, and the runs of each task into labelled configurations."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hybrid_search.analysis.loading.code_versions import describe_changes, partition_by_code
from hybrid_search.analysis.loading.labels import create_labels
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.objectives import get_natural_sort_key
from hybrid_search.envs.fingerprint import describe_difference
from hybrid_search.storage.code_version import share_accepted_changes

_ALGORITHM_ORDER = (
    "es",
    "ppo",
    "es_ppo",
    "max_ppo",
    "alt_ppo",
    "pbt",
    "adaptive_ppo",
    "sac",
    "erl",
)
_TASK_KEY_PREFIXES = ("env.id", "env.kwargs", "env.wrappers", "env.eval_", "env.max_episode_steps")

type _TaskKey = tuple[tuple[str, str], ...]


@dataclass
class ConfigurationGroup:
    """The runs of one configuration on one task.

    Attributes:
        runs: One run for each seed.
        duplicates: Further runs with the seed of one of `runs`, which are not independent samples.
        label: The algorithm, and the settings that differ from its other configurations.
        code_label: Which version of the user's code the runs have, if the algorithm has several.
    """

    runs: list[Run] = field(default_factory=list)
    duplicates: list[Run] = field(default_factory=list)
    label: str = ""
    code_label: str = ""

    @property
    def algorithm(self) -> str:
        """The algorithm's name."""
        return self.runs[0].algorithm


@dataclass
class Task:
    """The runs that were evaluated in the same env, so that their returns are comparable.

    Attributes:
        name: The env id, and what distinguishes the task from others with that id.
        groups: The configurations.
        warnings: Caveats about the grouping, for the report.
    """

    name: str
    groups: list[ConfigurationGroup]
    warnings: list[str]


def group_runs(runs: Iterable[Run]) -> list[Task]:
    """Group runs by evaluation env, and within each env by configuration and code version."""
    runs_by_key: dict[_TaskKey, list[Run]] = defaultdict(list)
    for run in _share_accepted_changes(list(runs)):
        runs_by_key[_get_task_key(run)].append(run)

    tasks = []
    for task_key, task_runs in runs_by_key.items():
        variant_label = _get_variant_label(task_key, list(runs_by_key))
        name = f"{task_runs[0].settings['env.id']} {variant_label}".strip()
        code_partitions = partition_by_code(task_runs, env_only=True)
        partitions = [
            runs for item in code_partitions for runs in _partition_by_fingerprint(item.runs)
        ]
        if len(partitions) == 1:
            tasks.append(_create_task(name, partitions[0]))
            continue
        difference = describe_changes(code_partitions) or "its code, data or factory"
        for number, partition in enumerate(partitions, 1):
            task = _create_task(f"{name} (env {number} of {len(partitions)})", partition)
            task.warnings.append(
                f"Another env has the same name: this task is the env of {partition[0].path}. "
                f"It differs from the others in {difference}."
            )
            tasks.append(task)
    return tasks


def _share_accepted_changes(runs: Sequence[Run]) -> list[Run]:
    """Extend the version of every run by the changes that any run has accepted."""
    versions = share_accepted_changes(run.code for run in runs)
    return [
        run if code == run.code else dataclasses.replace(run, code=code)
        for run, code in zip(runs, versions, strict=True)
    ]


def _get_task_key(run: Run) -> _TaskKey:
    """Return the settings that define the run's evaluation env."""
    return tuple(
        (key, value)
        for key, value in run.configuration.items()
        if key.startswith(_TASK_KEY_PREFIXES)
    )


def _get_variant_label(task_key: _TaskKey, all_task_keys: Sequence[_TaskKey]) -> str:
    """Return the settings that distinguish a task from the others with the same env id."""
    env_settings = dict(task_key)
    variants = [
        variant
        for variant in map(dict, all_task_keys)
        if variant["env.id"] == env_settings["env.id"]
    ]
    return create_labels(variants)[variants.index(env_settings)]


def _has_same_env(first: Run, second: Run) -> bool:
    """Compare fingerprints. A run without one is assumed to match."""
    if not (first.env_fingerprint and second.env_fingerprint):
        return True
    return not describe_difference(
        first.env_fingerprint,
        second.env_fingerprint,
        ignore_factory=first.code.has_accepted_changes,
    )


def _partition_by_fingerprint(runs: Sequence[Run]) -> list[list[Run]]:
    """Separate runs whose envs differ although their settings are equal."""
    partitions: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: run.env_fingerprint is None):
        for partition in partitions:
            if _has_same_env(partition[0], run):
                partition.append(run)
                break
        else:
            partitions.append([run])
    return partitions


def _get_group_sort_key(group: ConfigurationGroup) -> tuple:
    """Sort by algorithm and then by setting values, independently of the order of the runs."""
    first_run = group.runs[0]
    setting_keys = []
    for key in first_run.full_configuration:
        value = first_run.settings.get(key, first_run.removed_settings.get(key))
        choice_key = value if isinstance(value, int | float) else str(value)
        setting_keys.append((key, get_natural_sort_key(choice_key)))
    algorithm_index = (*_ALGORITHM_ORDER, group.algorithm).index(group.algorithm)
    return algorithm_index, group.algorithm, first_run.is_holdout, setting_keys, group.code_label


def _assign_labels(groups: Sequence[ConfigurationGroup]) -> None:
    for algorithm in {group.algorithm for group in groups}:
        variants = [group for group in groups if group.algorithm == algorithm]
        labels = create_labels([group.runs[0].full_configuration for group in variants])
        for group, label in zip(variants, labels, strict=True):
            group.label = f"{algorithm} {label}" if label else algorithm
            if group.code_label:
                group.label += f" ({group.code_label})"
            if group.runs[0].is_holdout:
                group.label += " (unseen seeds)"


def _label_code_versions(runs: Sequence[Run]) -> tuple[dict[Path, str], list[str]]:
    """Return a label for each run whose algorithm has several code versions, and the warnings."""
    labels: dict[Path, str] = {}
    warnings = []
    for algorithm in sorted({run.algorithm for run in runs}):
        algorithm_runs = [run for run in runs if run.algorithm == algorithm]
        partitions = partition_by_code(algorithm_runs, env_only=False)
        versions = [partition for partition in partitions if partition.code.digests]
        if len(versions) <= 1:
            continue
        examples = []
        for number, version in enumerate(versions, 1):
            labels |= {run.path: f"code {number} of {len(versions)}" for run in version.runs}
            examples.append(f"code {number} is that of {version.runs[0].path}")
        warnings.append(
            f"The runs of {algorithm} differ in {describe_changes(versions)}, so they are not "
            f"pooled: {', '.join(examples)}."
        )
    return labels, warnings


def _create_task(name: str, runs: Sequence[Run]) -> Task:
    code_labels, warnings = _label_code_versions(runs)
    groups_by_key: dict[tuple, ConfigurationGroup] = defaultdict(ConfigurationGroup)
    # Finished runs sort first, so that an unfinished copy of a seed becomes the duplicate.
    for run in sorted(runs, key=lambda run: (run.seed, run.summary is None)):
        code_label = code_labels.get(run.path, "")
        group = groups_by_key[run.is_holdout, code_label, *run.full_configuration.items()]
        group.code_label = code_label
        if group.runs and group.runs[-1].seed == run.seed:
            group.duplicates.append(run)
        else:
            group.runs.append(run)
    groups = sorted(groups_by_key.values(), key=_get_group_sort_key)
    _assign_labels(groups)

    duplicate_count = sum(len(group.duplicates) for group in groups)
    if duplicate_count:
        warnings.append(
            f"Duplicate runs: {duplicate_count} with the settings and seed of another run "
            "are not counted."
        )
    return Task(name, groups, warnings)
