"""The version of the user's code and data, which is part of an experiment's identity."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from hybrid_search.errors import ConfigError, StorageError

_MAX_LISTED_SOURCES = 3


class CodeChangedError(ConfigError, StorageError):
    """A directory holds results of another version of the user's code or data.

    As a `StorageError`, it stops a sweep and does not fail the trial that met it.
    """


def name_inline_source(description: str) -> str:
    """Return the source name for code or values that are in a script or a notebook."""
    return f"<{description}>"


def is_inline_source(source: str) -> bool:
    """Return whether `source` is a result of `name_inline_source`, as opposed to a file."""
    return source.startswith("<")


def format_sources(sources: list[str]) -> str:
    """Name the first few sources, for a message."""
    names = [
        source[1:-1] if is_inline_source(source) else source
        for source in sources[:_MAX_LISTED_SOURCES]
    ]
    remaining_count = len(sources) - len(names)
    return ", ".join(names) + (f" and {remaining_count} more" if remaining_count else "")


@dataclass(frozen=True)
class CodeVersion:
    """Digests of an experiment's sources: the user's modules, inline definitions and data files.

    Two versions are compared only on the sources that both have. A source can appear or disappear
    only if a setting or another source changes. A run that stored no digests matches every version.

    Attributes:
        digests: By source, the digests that count as the same version. There are several after
            `accept_code_change`.
        env_sources: The sources that define the evaluation env.
    """

    digests: Mapping[str, frozenset[str]] = field(default_factory=dict)
    env_sources: frozenset[str] = frozenset()

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> Self:
        """Invert `to_json`. None gives the version without sources."""
        if not data:
            return cls()
        digests = {source: frozenset(items) for source, items in data["digests"].items()}
        return cls(digests, frozenset(data["env_sources"]))

    def to_json(self) -> dict[str, Any]:
        """Return the form that `run.json` and `sweep.json` store."""
        return {
            "digests": {source: sorted(self.digests[source]) for source in sorted(self.digests)},
            "env_sources": sorted(self.env_sources),
        }

    @property
    def has_accepted_changes(self) -> bool:
        """Whether the user has declared two versions of a source to be one."""
        return any(len(digests) > 1 for digests in self.digests.values())

    def find_changes(self, other: CodeVersion) -> list[str]:
        """Return the sorted sources of which `other` has another version."""
        return sorted(
            source
            for source, digests in self.digests.items()
            if digests.isdisjoint(other.digests.get(source, digests))
        )

    def merge(self, other: CodeVersion) -> CodeVersion:
        """Return the version that has the sources of both, and that matches both."""
        digests = dict(self.digests)
        for source, other_digests in other.digests.items():
            digests[source] = other_digests | digests.get(source, frozenset())
        return CodeVersion(digests, self.env_sources | other.env_sources)

    def filter_sources(self, predicate: Callable[[str], bool]) -> CodeVersion:
        """Return the version with only the sources for which `predicate` is true."""
        digests = {source: items for source, items in self.digests.items() if predicate(source)}
        return CodeVersion(digests, self.env_sources.intersection(digests))


def share_accepted_changes(versions: Iterable[CodeVersion]) -> list[CodeVersion]:
    """Return the versions, each extended by every change that any of them has accepted."""
    versions = list(versions)
    equivalents: dict[tuple[str, str], frozenset[str]] = {}
    for version in versions:
        for source, digests in version.digests.items():
            merged = digests.union(*(equivalents.get((source, item), ()) for item in digests))
            equivalents |= {(source, item): merged for item in merged}
    return [
        CodeVersion(
            {source: equivalents[source, min(items)] for source, items in version.digests.items()},
            version.env_sources,
        )
        for version in versions
    ]
