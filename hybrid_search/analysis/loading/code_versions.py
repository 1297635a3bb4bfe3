"""Separates runs with the same settings that come from different versions of the user's code."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hybrid_search.analysis.loading.discovery import find_sweep_directory
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.storage.code_version import CodeVersion, format_sources


@dataclass
class CodePartition:
    """The runs of one version.

    Attributes:
        code: The merged version of the runs.
        runs: The runs.
    """

    code: CodeVersion
    runs: list[Run] = field(default_factory=list)


def partition_by_code(runs: Sequence[Run], *, env_only: bool) -> list[CodePartition]:
    """Partition runs so that no source has two versions within a partition.

    A run without digests is assumed to match if there is only one version. Otherwise it joins the
    other runs of its sweep, or else a last partition that has no sources.

    Args:
        runs: The runs.
        env_only: Whether to compare only the sources of the evaluation env.
    """
    partitions: list[CodePartition] = []
    unversioned_runs = []
    for run in sorted(runs, key=lambda run: run.path):
        code = run.code.filter_sources(run.code.env_sources.__contains__) if env_only else run.code
        if not code.digests:
            unversioned_runs.append(run)
            continue
        partition = next((item for item in partitions if not item.code.find_changes(code)), None)
        if partition is None:
            partition = CodePartition(code)
            partitions.append(partition)
        partition.code = partition.code.merge(code)
        partition.runs.append(run)
    if len(partitions) <= 1:
        return [CodePartition(partitions[0].code if partitions else CodeVersion(), list(runs))]

    remainder = CodePartition(CodeVersion())
    partitions_by_sweep = {
        find_sweep_directory(run.path): item for item in partitions for run in item.runs
    }
    partitions_by_sweep[None] = remainder
    for run in unversioned_runs:
        partitions_by_sweep.get(find_sweep_directory(run.path), remainder).runs.append(run)
    return [*partitions, remainder] if remainder.runs else partitions


def describe_changes(partitions: Sequence[CodePartition]) -> str:
    """Name the sources in which the partitions differ."""
    sources = {
        source
        for first in partitions
        for second in partitions
        for source in first.code.find_changes(second.code)
    }
    return format_sources(sorted(sources))
