"""The results of one trial, in the form in which a sweep and its report both rank them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hybrid_search.analysis.constraints import Feasibility


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """The results of one trial, as far as ranking needs them. Higher scores are better.

    Attributes:
        number: The trial's number in its sweep.
        state: `complete`, `pruned`, `running`, `paused`, `interrupted`, `failed` or `excluded`.
        params: The choice key of each swept setting. They only break ties.
        scores: The objective value of each finished run, by seed.
        smoothed_scores: `Objective.compute_smoothed_score` of each run, in the order of `scores`.
        secondary_scores: With two objectives, the second one's value of each finished run, by seed.
        feasibility_by_seed: The constrained metrics and violations of each finished run.
        intermediate_values: The first seed's intermediate value at each rung that it has reached.
        is_default: Whether the trial has the default settings, which a tuning sweep must beat.
        steps: The mean of `Objective.count_scored_steps` over its finished runs, if it is known.
        step_budget: Its `stop.max_env_steps`, if that limited its finished runs.
        offsets: Under the sampler `noisy_gp`, its coordinates relative to the defaults, in units
            of each dimension's length. An omitted coordinate is 0.
    """

    number: int
    state: str
    params: Mapping[str, Any] = field(default_factory=dict)
    scores: Mapping[int, float] = field(default_factory=dict)
    smoothed_scores: Sequence[float] = ()
    secondary_scores: Mapping[int, float] = field(default_factory=dict)
    feasibility_by_seed: Mapping[int, Feasibility] = field(default_factory=dict)
    intermediate_values: Sequence[float] = ()
    is_default: bool = False
    steps: float | None = None
    step_budget: int | None = None
    offsets: Mapping[str, float] | None = None

    @cached_property
    def feasibility(self) -> Feasibility:
        """The constrained metrics, averaged over the finished runs."""
        return Feasibility.from_runs(self.feasibility_by_seed.values())

    @property
    def is_healthy(self) -> bool:
        """Whether none of the trial's runs failed or was lost to a worker failure."""
        return self.state not in ("failed", "interrupted")

    @property
    def can_win(self) -> bool:
        """Whether the trial is healthy, was not pruned, and has a result to compare."""
        has_result = bool(self.scores or self.intermediate_values)
        return self.is_healthy and self.state != "pruned" and has_result

    def get_violation(self, seed: int) -> float:
        """Return the total constraint violation of the finished run with `seed`."""
        return self.feasibility_by_seed.get(seed, Feasibility()).total_violation
