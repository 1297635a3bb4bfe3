"""The metrics that components log during one iteration."""

from dataclasses import dataclass, field

from hybrid_search.envs.info import EpisodeInfo


@dataclass(slots=True)
class IterationMetrics:
    """Collects what the trainer writes to the current iteration's row of `metrics.jsonl`.

    Attributes:
        values: The metrics, by name.
        episode_infos: The numeric `info` values of the episodes that ended in this iteration.
    """

    values: dict[str, float] = field(default_factory=dict)
    episode_infos: list[EpisodeInfo] = field(default_factory=list)

    def reset(self) -> None:
        """Start a new iteration."""
        self.values = {}
        self.episode_infos = []
