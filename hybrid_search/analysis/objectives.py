"""The objectives that a sweep can optimize, and the ordering of swept values."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from hybrid_search._utils.info_keys import NONFINITE_SUFFIX, SUM_SUFFIX, split_info_key
from hybrid_search.analysis.constraints import Constraint, Feasibility, parse_constraints
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.step_counts import get_allowed_steps
from hybrid_search.settings.base import format_value

INFO_PREFIX = "info."

_MISSED_TARGET_FACTOR = 2.0
"""A run that misses its target scores this multiple of the budget, worse than any that hits it."""


def to_choice_key(value: Any) -> Any:
    """Convert a swept value to a number or a string, the types that Optuna allows as choices."""
    return value if isinstance(value, str | int | float) else format_value(value)


def get_natural_sort_key(choice_key: Any) -> tuple[bool, Any]:
    """Return a key that sorts numbers by value, followed by strings alphabetically."""
    return isinstance(choice_key, str), choice_key


def get_tie_break_key(params: Mapping[str, Any]) -> tuple:
    """Return a key that sorts trials by their parameters.

    Trial numbers are unsuitable for this, because they depend on the order of the overrides.

    Args:
        params: The choice key of each swept setting.
    """
    return tuple(get_natural_sort_key(params[key]) for key in sorted(params))


@dataclass(frozen=True)
class Objective:
    """The quantity by which a sweep scores its runs, and what else it requires of them.

    Attributes:
        name: `final_return`, `return_auc`, `steps_to_target` or `info.NAME`.
        steps: The budget in env steps over which `return_auc` and `steps_to_target` are measured.
            It is the same for all trials.
        minimizes: Whether lower is better for an `info.NAME` objective. The direction of the other
            objectives follows from their names.
        secondary: The second objective of a sweep that has two. It does not affect the score.
        constraints: The bounds that a feasible result satisfies.
    """

    name: str
    steps: int
    _: KW_ONLY
    minimizes: bool = False
    secondary: Objective | None = None
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        """Create the objective from the migrated contents of a `sweep.json`."""
        secondary = manifest.get("secondary_objective")
        return cls(
            manifest["objective"],
            manifest["objective_steps"],
            minimizes=manifest["minimizes"],
            secondary=cls.from_manifest(secondary) if secondary else None,
            constraints=parse_constraints(manifest.get("constraints")),
        )

    def to_manifest(self) -> dict[str, Any]:
        """Return the entries of `sweep.json` that `from_manifest` reads."""
        return {
            "objective": self.name,
            "objective_steps": self.steps,
            "minimizes": self.minimizes,
            "secondary_objective": self.secondary.to_manifest() if self.secondary else None,
            "constraints": list(map(str, self.constraints)),
        }

    @property
    def components(self) -> list[Objective]:
        """This objective, and then the secondary one if there is one."""
        return [self, self.secondary] if self.secondary else [self]

    @property
    def constraint_metrics(self) -> dict[Constraint, Objective]:
        """The metric of each constraint, as an objective whose better values satisfy it."""
        return {
            constraint: Objective(
                constraint.metric, self.steps, minimizes=constraint.is_upper_bound
            )
            for constraint in self.constraints
        }

    @property
    def info_keys(self) -> set[str]:
        """The keys of the final episodes' `info` that the objectives and the constraints read."""
        metrics = [*self.components, *self.constraint_metrics.values()]
        return {metric._info_key for metric in metrics if metric._is_info}

    @property
    def direction(self) -> str:
        """Optuna's study direction: `minimize` or `maximize`."""
        return "minimize" if self.minimizes or self.name == "steps_to_target" else "maximize"

    @property
    def is_final(self) -> bool:
        """Whether the score depends only on the final episodes, so that `steps` is unused."""
        return self.name == "final_return" or self._is_info

    @property
    def metric_name(self) -> str:
        """The key in `metrics.jsonl` from which intermediate values are computed."""
        return f"eval_info/{self._info_key}" if self._is_info else "eval_return"

    @property
    def _is_info(self) -> bool:
        return self.name.startswith(INFO_PREFIX)

    @property
    def _info_key(self) -> str:
        return self.name.removeprefix(INFO_PREFIX)

    def get_column_titles(self) -> dict[str, str]:
        """Return titles for the `results.csv` columns of a second objective and the constraints."""
        titles = {"objective_2": self.secondary.name} if self.secondary else {}
        objective_names = [component.name for component in self.components]
        for constraint in self.constraints:
            if constraint.metric not in objective_names:
                titles[constraint.metric] = constraint.metric
        return (titles | {"is_feasible": "feasible"}) if self.constraints else titles

    def to_maximized(self, score: float) -> float:
        """Negate a score if lower is better. The function is its own inverse."""
        return -score if self.direction == "minimize" else score

    def apply_sign(self, value: float) -> float:
        """Convert between a value of `metric_name` and an intermediate value, in either direction.

        Unlike `to_maximized`, it does not negate for `steps_to_target`, whose metric is a return.
        """
        return -value if self.minimizes else value

    def get_missing_metric_error(self, run: Run) -> str | None:
        """Return the reason why a finished run cannot be scored, or None if it can."""
        assert run.summary is not None
        missing_keys = self.info_keys - run.summary["info"].keys()
        if not missing_keys:
            return self._get_nonfinite_metric_error(run.summary["info"])
        available_names = ", ".join(f"{INFO_PREFIX}{key}" for key in run.summary["info"])
        return (
            f"no final episode ended with {INFO_PREFIX}{min(missing_keys)}; "
            f"their numeric info entries are: {available_names or 'none'}"
        )

    def _get_nonfinite_metric_error(self, info: Mapping[str, float]) -> str | None:
        """Reject a constrained metric that skipped a step, since it would understate a cost."""
        for constraint in self.constraints:
            name, _ = split_info_key(constraint.metric.removeprefix(INFO_PREFIX), info)
            if f"{name}{NONFINITE_SUFFIX}{SUM_SUFFIX}" in info:
                return (
                    f"info[{name!r}] was NaN or infinite in a final episode, so {constraint} "
                    "cannot be checked"
                )
        return None

    def compute_score(self, run: Run) -> float:
        """Return the objective value of a finished run, in the objective's own direction."""
        assert run.summary is not None
        if self.name == "final_return":
            return run.summary["final_return"]
        if self._is_info:
            return run.summary["info"][self._info_key]
        if self.name == "return_auc":
            return run.compute_return_auc(self.steps)
        crossing = run.find_target_crossing()
        if crossing and crossing.env_steps <= self.steps:
            return crossing.env_steps
        return _MISSED_TARGET_FACTOR * self.steps

    def compute_feasibility(self, run: Run) -> Feasibility:
        """Return the values of the constrained metrics in a finished run's final episodes."""
        metrics = self.constraint_metrics
        return Feasibility({key: metric.compute_score(run) for key, metric in metrics.items()})

    def count_scored_steps(self, run: Run) -> int | None:
        """Return those of a finished run's `get_allowed_steps` on which its score depends."""
        allowed_steps = get_allowed_steps(run)
        if self.is_final or allowed_steps is None:
            return allowed_steps
        return min(allowed_steps, self.steps)

    def compute_smoothed_score(self, score: float, eval_returns: np.ndarray) -> float:
        """Predict a configuration's score on other seeds from one finished run. Higher is better.

        A final return is noisy, and many runs tie at an env's maximum return. It is therefore
        averaged with the mean of the second half of the run's evaluations. Other objectives are
        not smoothed.

        Args:
            score: The run's `compute_score`.
            eval_returns: The run's evaluation returns, of shape `[evaluations]`.
        """
        if self.name == "final_return" and len(eval_returns):
            late_mean = float(eval_returns[len(eval_returns) // 2 :].mean())
            return (score + late_mean) / 2
        return self.to_maximized(score)

    def compute_intermediate_value(self, progress: np.ndarray, values: np.ndarray) -> float:
        """Return the value by which an unfinished run is compared at a rung. Higher is better.

        For objectives that depend on the final episodes it is the latest value, because a mean
        would penalize a run that started slowly and is still improving. For those that reward
        learning speed it is the area under the curve, with the latest value held to the end.

        Args:
            progress: The fraction of the budget at each evaluation, of shape `[evaluations]`.
            values: The value of `metric_name` at each evaluation, of shape `[evaluations]`.
        """
        if self.is_final:
            return self.apply_sign(float(values[-1]))
        interval_lengths = np.diff([0, *np.minimum(progress[1:], 1), 1])
        return self.apply_sign(float(values @ interval_lengths))
