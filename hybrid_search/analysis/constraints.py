"""A sweep's constraints, and the rule that says whether a run or a trial is feasible."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self

from hybrid_search.analysis.tables import format_cell
from hybrid_search.errors import ConfigError

_CONSTRAINT_PATTERN = re.compile(r"(?P<metric>[^<>=]+?)\s*(?P<operator><=|>=)\s*(?P<limit>\S+)")
_SYNTAX_HINT = (
    "Write METRIC<=NUMBER or METRIC>=NUMBER, and quote it in a shell, as in "
    "hydra.sweeper.constraints='info.cost_sum<=1,final_return>=0'."
)


@dataclass(frozen=True, order=True)
class Constraint:
    """An inclusive bound on a metric of the final episodes.

    Attributes:
        metric: `final_return` or `info.NAME`.
        is_upper_bound: Whether the metric must be at most `limit`, as opposed to at least.
        limit: The bound.
    """

    metric: str
    is_upper_bound: bool
    limit: float

    def __str__(self) -> str:
        """Return the constraint in the syntax of `parse_constraints`."""
        operator = "<=" if self.is_upper_bound else ">="
        return f"{self.metric}{operator}{repr(self.limit).removesuffix('.0')}"

    def compute_violation(self, value: float) -> float:
        """Return by how much `value` is beyond the limit. It is negative within the limit."""
        if math.isclose(value, self.limit):  # The mean of 0.85 and 0.95 is rounded to below 0.9.
            return 0.0
        return value - self.limit if self.is_upper_bound else self.limit - value


def _parse_constraint(text: str) -> Constraint:
    match = _CONSTRAINT_PATTERN.fullmatch(text)
    try:
        limit = float(match["limit"]) if match else math.nan
    except ValueError:
        limit = math.nan
    if not (match and math.isfinite(limit)):
        raise ConfigError(f"hydra.sweeper.constraints: {text!r} is invalid. {_SYNTAX_HINT}")
    metric = match["metric"]
    if metric != "final_return" and not metric.startswith("info."):
        raise ConfigError(
            f"hydra.sweeper.constraints: the metric {metric!r} is unknown. Use final_return, or "
            f"info.NAME for a number in the env's info, as in info.{metric}."
        )
    return Constraint(metric, match["operator"] == "<=", limit)


def parse_constraints(value: str | Sequence[str] | None) -> tuple[Constraint, ...]:
    """Parse `hydra.sweeper.constraints`: a list, or one string with commas and optional brackets.

    Returns:
        The distinct constraints, in an order that does not depend on how they were written.

    Raises:
        ConfigError: If a constraint is malformed, or two bounds exclude every value of a metric.
    """
    if not value:
        return ()
    texts = value.strip("[] ").split(",") if isinstance(value, str) else value
    constraints = sorted({_parse_constraint(text.strip()) for text in texts})
    for lower in (constraint for constraint in constraints if not constraint.is_upper_bound):
        for upper in (constraint for constraint in constraints if constraint.is_upper_bound):
            if lower.metric == upper.metric and lower.limit > upper.limit:
                raise ConfigError(
                    f"hydra.sweeper.constraints: {lower} contradicts {upper}. Correct one of them."
                )
    return tuple(constraints)


@dataclass(frozen=True)
class Feasibility:
    """The constrained metrics of one run, or their means over the runs of a trial.

    Attributes:
        values: The value of each constraint's metric. It is empty in a sweep without constraints,
            and for a trial without a finished run.
    """

    values: Mapping[Constraint, float] = field(default_factory=dict)

    @classmethod
    def from_runs(cls, runs: Iterable[Feasibility]) -> Self:
        """Average the values of finished runs. A constraint applies to a trial's mean."""
        runs = list(runs)
        constraints = runs[0].values if runs else ()
        return cls({key: fmean(run.values[key] for run in runs) for key in constraints})

    @property
    def violations(self) -> dict[str, float]:
        """The signed violation by constraint, as Optuna takes it: at most 0 is feasible."""
        return {str(key): key.compute_violation(value) for key, value in self.values.items()}

    @property
    def total_violation(self) -> float:
        """The sum of the positive violations, by which infeasible results are ordered."""
        return sum(max(0.0, key.compute_violation(value)) for key, value in self.values.items())

    @property
    def is_feasible(self) -> bool:
        """Whether no constraint is violated."""
        return self.total_violation == 0

    def format_violations(self) -> str:
        """Return each violated constraint with the value of its metric."""
        return " and ".join(
            f"{constraint} (it has {format_cell(float(value))})"
            for constraint, value in self.values.items()
            if constraint.compute_violation(value) > 0
        )
