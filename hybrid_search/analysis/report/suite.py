"""Compares the configurations that occur in several tasks, on normalized scores."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.analysis.matched_seeds import match_seeds
from hybrid_search.analysis.report.comparison import (
    EQUAL_STEPS_HINT,
    MAX_PLOTTED_CONFIGURATIONS,
    SIGNIFICANCE_COLUMN,
    UNEQUAL_STEPS_CELLS,
    TaskComparison,
)
from hybrid_search.analysis.report.options import ReportOptions, format_metric_name
from hybrid_search.analysis.statistics.aggregates import (
    estimate_iqm,
    estimate_probability_of_improvement,
    run_rank_permutation_test,
)
from hybrid_search.analysis.statistics.significance import BaselineComparison, assess_significance
from hybrid_search.analysis.tables import IMPROVEMENT_COLUMN, P_VALUE_COLUMN, Estimate, Table

NEUTRAL_PROBABILITY = 0.5
"""The probability of improvement between two equal configurations."""

_IQM_DECIMALS = 2


class _ScoreRange(NamedTuple):
    """The raw scores that are normalized to 0 and to 1."""

    zero: float
    one: float

    def normalize_scores(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.zero) / (self.one - self.zero)


class SuiteComparison:
    """The comparison of configurations across tasks.

    Args:
        tasks: The comparison on each task, by task name.
        untrained_returns: The mean return of the untrained policies, for each task that has one.
        options: The report's options.

    Attributes:
        tasks: The tasks in which some run has a score.
        shared_names: The configurations that have scores in all of those tasks.
        baseline: The configuration against which the others are tested.
    """

    def __init__(
        self,
        tasks: Mapping[str, TaskComparison],
        untrained_returns: Mapping[str, float],
        options: ReportOptions,
    ) -> None:
        self.tasks = {task_name: task for task_name, task in tasks.items() if task.scores}
        self._untrained_returns = untrained_returns
        self._options = options
        self._all_names = dict.fromkeys(
            name for task in self.tasks.values() for name in task.scores
        )
        self.shared_names = [
            name
            for name in self._all_names
            if all(name in task.scores for task in self.tasks.values())
        ]
        self.baseline = options.baseline_name
        if self.shared_names and self.baseline not in self.shared_names:
            self.baseline = self.shared_names[0]

    def _get_score_range(self, task_name: str) -> _ScoreRange:
        """Return the user's range, or else one that ends at the best configuration's mean."""
        options = self._options
        if task_name in options.ranges:
            return _ScoreRange(*options.ranges[task_name])
        task = self.tasks[task_name]
        maximized_scores = [options.sign * task.scores[name] for name in self.shared_names]
        best_mean = max(float(scores.mean()) for scores in maximized_scores)
        worst_score = min(float(scores.min()) for scores in maximized_scores)

        untrained_return = self._untrained_returns.get(task_name, np.nan)
        is_return = options.metric.endswith("_return") or options.metric == "return_auc"
        if is_return and options.sign > 0 and untrained_return < best_mean:
            zero = untrained_return
        else:
            zero = worst_score
        one = best_mean if best_mean > zero else zero + 1
        return _ScoreRange(options.sign * zero, options.sign * one)

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """The normalized `[tasks, seeds]` scores of each shared configuration.

        All have equally many seeds in all tasks, so that tasks weigh the same and configurations
        are compared on the same seeds.
        """
        names = self.shared_names
        seed_count = min(len(task.scores[name]) for task in self.tasks.values() for name in names)
        task_scores = []
        for task_name, task in self.tasks.items():
            scores = match_seeds([task.scores_by_seed[name] for name in names], seed_count)
            task_scores.append(self._get_score_range(task_name).normalize_scores(np.array(scores)))
        return dict(zip(names, np.stack(task_scores, axis=1), strict=True))

    def _describe_step_advantage(self, name: str, other_names: Sequence[str]) -> str | None:
        """Return a clause on the first task in which `name` had more steps than another."""
        for task_name, task in self.tasks.items():
            if step_advantage := task.describe_step_advantage(name, other_names):
                return f"on {task_name}, {step_advantage}"
        return None

    @cached_property
    def iqms(self) -> dict[str, Estimate]:
        """The interquartile mean of each shared configuration's normalized scores."""
        return {name: estimate_iqm(scores) for name, scores in self.scores.items()}

    @cached_property
    def ranking(self) -> list[str]:
        """The shared configurations, highest IQM first."""
        return sorted(self.shared_names, key=lambda name: -self.iqms[name].value)

    @property
    def plotted_names(self) -> list[str]:
        """The configurations in the figures: those chosen, or else the baseline and the best."""
        if self._options.show:
            return self.shared_names
        candidates = list(dict.fromkeys([self.baseline, *self.ranking]))
        selected_names = candidates[:MAX_PLOTTED_CONFIGURATIONS]
        return [name for name in self.shared_names if name in selected_names]

    def _compare_to_reference(
        self, names: Sequence[str], reference_name: str
    ) -> list[BaselineComparison]:
        """Test the probability that each of `names` improves on the reference, as one family."""
        reference = self.scores[reference_name]
        samples = [self.scores[name] for name in names]
        tests = [run_rank_permutation_test(sample, reference) for sample in samples]
        effects = [estimate_probability_of_improvement(sample, reference) for sample in samples]
        return assess_significance(tests, effects, null_value=NEUTRAL_PROBABILITY)

    def _is_significantly_better(self, name: str, reference_name: str) -> bool:
        (comparison,) = self._compare_to_reference([name], reference_name)
        return comparison.significance == "yes" and comparison.estimate.value >= NEUTRAL_PROBABILITY

    def format_conclusion(self) -> str:
        """State which configuration is best across the tasks, and whether that is significant."""
        best_name, *other_names = self.ranking
        subject = f"Over {len(self.tasks)} tasks, {best_name}"
        metric_name = format_metric_name(self._options.metric)
        best_iqm = self.iqms[best_name].format_fixed(_IQM_DECIMALS)
        if not other_names:
            return f"{subject} has a normalized IQM of {best_iqm} in {metric_name}."

        if step_advantage := self._describe_step_advantage(best_name, other_names):
            return (
                f"Over {len(self.tasks)} tasks, no configuration is named the best, because the "
                f"highest-ranked one had more steps: {step_advantage}. {EQUAL_STEPS_HINT}"
            )

        runner_up = other_names[0]
        text = (
            f"{subject} has the best normalized IQM in {metric_name}, {best_iqm}; "
            f"{runner_up} has {self.iqms[runner_up].format_fixed(_IQM_DECIMALS)}."
        )
        for name in other_names:
            if not self._is_significantly_better(best_name, name):
                return f"{text} Its improvement on {name} is not statistically significant."
        scope = "all others" if len(other_names) > 1 else runner_up
        return f"{text} Its improvement on {scope} is statistically significant."

    def create_summary_table(self) -> Table:
        """Return a row with each shared configuration's IQM and its test against the baseline."""
        rows: dict[str, dict[str, Any]] = {
            name: {
                "Configuration": name,
                "Seeds": self.scores[name].shape[1],
                "IQM": self.iqms[name],
            }
            for name in dict.fromkeys([*self.plotted_names, *self.ranking])
        }
        names = [name for name in rows if name != self.baseline]
        comparisons = self._compare_to_reference(names, self.baseline) if names else []
        for name, comparison in zip(names, comparisons, strict=True):
            rows[name] |= {
                IMPROVEMENT_COLUMN: comparison.estimate,
                P_VALUE_COLUMN: comparison.p_value,
                SIGNIFICANCE_COLUMN: comparison.significance,
            }
            is_better = comparison.estimate.value > NEUTRAL_PROBABILITY
            better, worse = (name, self.baseline) if is_better else (self.baseline, name)
            if self._describe_step_advantage(better, [worse]):
                rows[name] |= UNEQUAL_STEPS_CELLS
        return list(rows.values())

    def create_range_table(self) -> Table:
        """Return a row for each task with the scores that are normalized to 0 and to 1."""
        rows = []
        for task_name in self.tasks:
            score_range = self._get_score_range(task_name)
            rows.append(
                {
                    "Task": task_name,
                    "Counts as 0": f"{score_range.zero:.4g}",
                    "Counts as 1": f"{score_range.one:.4g}",
                }
            )
        return rows

    def iter_warnings(self) -> Iterator[str]:
        """Yield a warning for the configurations, and one for the runs, that are not compared."""
        omitted_count = len(self._all_names) - len(self.shared_names)
        if omitted_count:
            yield f"Omitted here: {omitted_count} configurations, which some task lacks."
        available_count = sum(
            len(task.scores[name]) for task in self.tasks.values() for name in self.shared_names
        )
        unused_count = available_count - sum(scores.size for scores in self.scores.values())
        if unused_count:
            yield (
                f"Unequal seeds: {unused_count} runs are omitted here, so that every configuration "
                "has equally many seeds in every task. Select configurations with --show."
            )
