"""Compares the configurations of one task: the conclusion, its tables and its warnings."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from hybrid_search.analysis.loading.discovery import DEFAULT_TRIAL_NAME
from hybrid_search.analysis.loading.labels import find_varying_keys, round_setting
from hybrid_search.analysis.loading.runs import Configuration
from hybrid_search.analysis.matched_seeds import match_seeds, rank_on_matched_seeds
from hybrid_search.analysis.report.options import ReportOptions, format_metric_name
from hybrid_search.analysis.statistics.intervals import (
    SIGNIFICANCE_LEVEL,
    compute_difference_interval,
    compute_mean_interval,
)
from hybrid_search.analysis.statistics.significance import (
    SamplePair,
    compare_best_to_others,
    compare_to_baseline,
    compute_probability_of_improvement,
)
from hybrid_search.analysis.step_counts import compute_mean_steps, has_more_steps
from hybrid_search.analysis.tables import (
    IMPROVEMENT_COLUMN,
    P_VALUE_COLUMN,
    Table,
    get_decimal_count,
)

MAX_PLOTTED_CONFIGURATIONS = 8
SIGNIFICANCE_COLUMN = f"Significant at {SIGNIFICANCE_LEVEL:.0%}"
UNEQUAL_STEPS_CELLS = {P_VALUE_COLUMN: None, SIGNIFICANCE_COLUMN: "unequal steps"}
"""What replaces a test's result in a table if the better side had more training steps."""
EQUAL_STEPS_HINT = (
    "Compare them at equal steps with --metric common_step_return, or select others with --show."
)
SIGNIFICANCE_CAPTION = (
    "Both sides of a row have equally many seeds, and brackets are 95% confidence intervals. "
    "P(improvement) is the probability that a random seed does better than one of the baseline. "
    "The p-value is that of a permutation test, with Holm's correction over all rows. A difference "
    "is significant only if its interval agrees with the test. There is no test if the better side "
    "had more training steps."
)

_MAX_OVERLAPPING_BANDS = 3
_MIN_RECOMMENDED_SEEDS = 5


def select_banded_names(
    names: Sequence[str], best_name: str | None, baseline: str | None
) -> list[str]:
    """Return the curves of a panel that get a band: all if few, or the best and the baseline."""
    if len(names) <= _MAX_OVERLAPPING_BANDS:
        return list(names)
    return [name for name in names if name in (best_name, baseline)]


class TaskComparison:
    """The comparison of all configurations on one task.

    Args:
        runs: The task's rows of `ReportOptions.select_runs`.
        options: The report's options.

    Attributes:
        runs: The same rows.
        groups: The rows of each configuration, by display name.
        scores_by_seed: The scores of each configuration that has any, by seed.
        scores: The same scores, of shape `[seeds]`.
        steps: The mean `scored_steps` of each configuration, or None if they do not matter.
        ranking: The names in `scores`, best first on the seeds that they share.
        baseline: The configuration against which the others are tested, if any has a score.
    """

    def __init__(self, runs: pd.DataFrame, options: ReportOptions) -> None:
        self.runs = runs
        self._options = options
        self.groups = {
            str(name): group for name, group in runs.groupby("configuration", sort=False)
        }
        self._first_runs = {name: group.iloc[0] for name, group in self.groups.items()}
        self.scores_by_seed: dict[str, dict[int, float]] = {
            name: group.set_index("seed")["score"].dropna().to_dict()
            for name, group in self.groups.items()
            if group["score"].notna().any()
        }
        self.scores = {
            name: np.array(list(scores.values())) for name, scores in self.scores_by_seed.items()
        }
        self.steps = {
            name: compute_mean_steps(group["scored_steps"].dropna())
            for name, group in self.groups.items()
        }
        self.ranking = self._rank_configurations(list(self.scores))
        self._eligible_ranking = self._rank_configurations(
            self._exclude_tuning_trials(list(self.scores))
        )
        self.baseline = max(self.scores, key=self._get_baseline_priority, default=None)

    def _rank_configurations(self, names: Sequence[str]) -> list[str]:
        sign = self._options.sign
        maximized_scores = {
            name: {seed: sign * score for seed, score in self.scores_by_seed[name].items()}
            for name in names
        }
        return rank_on_matched_seeds(maximized_scores)

    def _match_pair(self, name: str, other_name: str) -> SamplePair:
        """Return the scores of two configurations on matched seeds."""
        first, second = match_seeds([self.scores_by_seed[name], self.scores_by_seed[other_name]])
        return np.array(first), np.array(second)

    def describe_step_advantage(self, name: str, other_names: Sequence[str]) -> str | None:
        """Return a clause on the first of `other_names` that had fewer steps than `name`."""
        for other_name in other_names:
            if has_more_steps(self.steps[name], self.steps[other_name]):
                return (
                    f"{name} had {self.steps[name]:,.0f} training steps per run, and {other_name} "
                    f"had {self.steps[other_name]:,.0f}"
                )
        return None

    def _exclude_tuning_trials(self, names: Sequence[str]) -> list[str]:
        """Drop the trials of sweeps that have holdout results, as selection biases their scores."""
        is_scored_holdout = self.runs["is_holdout"] & self.runs["score"].notna()
        sweeps_with_holdout = set(self.runs.loc[is_scored_holdout, "sweep"].dropna())
        return [
            name
            for name in names
            if self._first_runs[name]["is_holdout"]
            or self._first_runs[name]["sweep"] not in sweeps_with_holdout
        ]

    def _get_baseline_priority(self, name: str) -> tuple[bool, ...]:
        """Return a key whose maximum is the most suitable baseline."""
        run = self._first_runs[name]
        is_requested = name == self._options.baseline_name
        is_eligible = name in self._eligible_ranking
        is_sweep_default = run["is_holdout"] and run["trial"] == DEFAULT_TRIAL_NAME
        is_ppo = run["method"] == "ppo"
        return is_requested, is_eligible, is_sweep_default, is_ppo

    @cached_property
    def plotted_names(self) -> list[str]:
        """The configurations that the figures highlight.

        These are all of them if they were chosen with `show` or are few. Otherwise they are the
        best two, the baseline, the best of each algorithm, and then the next in the ranking.
        """
        if self._options.show or len(self.groups) <= MAX_PLOTTED_CONFIGURATIONS:
            return list(self.groups)
        best_by_algorithm = {
            self._first_runs[name]["method"]: name for name in reversed(self.ranking)
        }
        candidates = [
            *self._eligible_ranking[:2],
            self.baseline,
            *best_by_algorithm.values(),
            *(self.ranking or self.groups),
        ]
        unique_candidates = dict.fromkeys(filter(None, candidates))
        selected_names = set(itertools.islice(unique_candidates, MAX_PLOTTED_CONFIGURATIONS))
        return [name for name in self.table_order if name in selected_names]

    @property
    def best_name(self) -> str | None:
        """The highest-ranked configuration that the conclusion may name, if any has a score."""
        return next(iter(self._eligible_ranking), None)

    @cached_property
    def table_order(self) -> list[str]:
        """All configurations, in the order of `show` or, if there are many, by rank."""
        if self._options.show or len(self.groups) <= MAX_PLOTTED_CONFIGURATIONS:
            return list(self.groups)
        return list(dict.fromkeys([*self._eligible_ranking, *self.ranking, *self.groups]))

    def get_algorithms(self, names: Sequence[str]) -> dict[str, str]:
        """Return the algorithm of each of the named configurations."""
        return {name: self._first_runs[name]["method"] for name in names}

    def format_conclusion(self) -> str:
        """State which configuration is best, by how much, and whether that is significant."""
        metric = self._options.metric
        metric_name = format_metric_name(metric)
        if not self._eligible_ranking:
            return f"No run has a {metric_name} yet."
        best_name, *other_names = self._eligible_ranking
        best_scores = self.scores[best_name]
        decimals = get_decimal_count(scores.mean() for scores in self.scores.values())
        seed_noun = "seed" if len(best_scores) == 1 else "seeds"
        mean_text = compute_mean_interval(best_scores).format_fixed(decimals)
        result_text = f"{mean_text} over {len(best_scores)} {seed_noun}"
        if penalized_count := len(best_scores) - self.groups[best_name][metric].count():
            result_text += f", of which {penalized_count} had none and count as the worst"
        if not other_names:
            return f"{best_name} has a mean {metric_name} of {result_text}."

        if step_advantage := self.describe_step_advantage(best_name, other_names):
            return (
                f"No configuration is named the best in {metric_name}, because the highest-ranked "
                f"one had more steps: {step_advantage}. {EQUAL_STEPS_HINT}"
            )

        runner_up = other_names[0]
        sign = self._options.sign
        matched_scores, runner_up_scores = self._match_pair(best_name, runner_up)
        difference = compute_difference_interval(sign * matched_scores, sign * runner_up_scores)
        scope = ""
        if len(best_scores) != len(self.scores[runner_up]):
            scope = f", on {len(matched_scores)} of the seeds of each"
        if not difference.value:
            return (
                f"{best_name} and {runner_up} tie for the best {metric_name}{scope}. "
                f"{best_name} has {result_text}."
            )
        return (
            f"{best_name} has the best {metric_name}, {result_text}. "
            f"That is {difference.format_fixed(decimals)} better than {runner_up}{scope}. "
            f"{self._format_significance(best_name, other_names)}"
        )

    def _format_significance(self, best_name: str, other_names: Sequence[str]) -> str:
        pairs = [self._match_pair(best_name, name) for name in other_names]
        significances = compare_best_to_others(pairs)
        for index, (best_scores, other_scores) in enumerate(pairs):
            # A pair can share more seeds than those that ranked it, and its order can differ there.
            if self._options.sign * (best_scores.mean() - other_scores.mean()) < 0:
                significances[index] = "no"
        inconclusive_names = [
            name
            for name, significance in zip(other_names, significances, strict=True)
            if significance != "yes"
        ]
        if not inconclusive_names:
            scope = " against all others" if len(other_names) > 1 else ""
            return f"The difference is statistically significant{scope}."
        if significances[0] == "too few seeds":
            return "There are too few seeds for a significance test, which needs four each."
        first_name, *further_names = inconclusive_names
        suffix = f" or from {len(further_names)} more" if further_names else ""
        return f"It does not differ significantly from {first_name}{suffix}."

    def create_baseline_table(self) -> Table:
        """Return a row for each configuration's test against the baseline."""
        names = [name for name in self.table_order if name in self.scores and name != self.baseline]
        if not (names and self.baseline):
            return []
        sign = self._options.sign
        pairs = [self._match_pair(name, self.baseline) for name in names]
        rows = []
        for name, pair, comparison in zip(names, pairs, compare_to_baseline(pairs), strict=True):
            scores, baseline_scores = pair
            probability = compute_probability_of_improvement(sign * scores, sign * baseline_scores)
            row = {
                "Configuration": name,
                "Seeds": len(scores),
                "Difference": comparison.estimate,
                IMPROVEMENT_COLUMN: float(probability),
                P_VALUE_COLUMN: comparison.p_value,
                SIGNIFICANCE_COLUMN: comparison.significance,
            }
            is_better = sign * comparison.estimate.value > 0
            better, worse = (name, self.baseline) if is_better else (self.baseline, name)
            if has_more_steps(self.steps[better], self.steps[worse]):
                row |= UNEQUAL_STEPS_CELLS
            rows.append(row)
        return rows

    def create_settings_table(self, configurations_by_path: Mapping[str, Configuration]) -> Table:
        """Return all settings that differ within an algorithm, since labels may omit some.

        Args:
            configurations_by_path: The configuration of each run, by its `path` column.
        """
        algorithms = self.get_algorithms(self.table_order)
        rows = {name: {"Configuration": name} for name in algorithms}
        for algorithm in set(algorithms.values()):
            configurations = {
                name: configurations_by_path[self._first_runs[name]["path"]]
                for name in algorithms
                if algorithms[name] == algorithm
            }
            for key in find_varying_keys(list(configurations.values())):
                for name, configuration in configurations.items():
                    rows[name][key] = round_setting(key, configuration.get(key, "null"))
        return [row for row in rows.values() if len(row) > 1]

    def iter_warnings(self) -> Iterator[str]:
        """Yield each reason why the comparison may be unreliable or unfair."""
        runs = self.runs
        finished_groups = runs[runs["state"] == "finished"].groupby("configuration")

        sufficient_count = int((finished_groups.size() >= _MIN_RECOMMENDED_SEEDS).sum())
        if sufficient_count < len(self.groups):
            yield (
                f"Few seeds: {len(self.groups) - sufficient_count} of {len(self.groups)} "
                f"configurations have fewer than {_MIN_RECOMMENDED_SEEDS} finished runs."
            )

        budgets = runs.filter(regex=r"^stop\.").drop_duplicates()
        if len(budgets) > 1:
            varying_keys = (str(key) for key in budgets if budgets[key].nunique(dropna=False) > 1)
            yield f"Unequal budgets: the runs differ in {', '.join(varying_keys)}."

        mean_steps = finished_groups["env_steps"].mean()
        if len(mean_steps) and has_more_steps(mean_steps.max(), mean_steps.min()):
            yield (
                f"Unequal steps: {mean_steps.idxmax()} used {mean_steps.max():,.0f} env steps per "
                f"run, and {mean_steps.idxmin()} {mean_steps.min():,.0f}, so their results did not "
                "cost the same."
            )

        if self._options.metric == "common_step_return" and runs["common_steps"].notna().any():
            yield (
                f"Equal steps: each run is scored at {runs['common_steps'].max():,.0f} training "
                "steps, which for a longer run is its latest evaluation up to there."
            )

        if len({frozenset(self.scores_by_seed[name]) for name in self._eligible_ranking}) > 1:
            yield (
                "Unequal seeds: each mean covers all seeds of its configuration. The order, the "
                "differences and the tests use equally many seeds of each, the shared ones first."
            )

        failed_runs = runs[runs["state"] == "failed"]
        if len(failed_runs):
            first_failure = failed_runs.iloc[0]
            yield (
                f"Failed runs: {len(failed_runs)}. In comparisons each counts as this task's "
                f"worst. The first is {first_failure['path']}: {first_failure['failure']}"
            )

        unfinished_count = runs["state"].isin(["running", "stopped"]).sum()
        if unfinished_count:
            yield (
                f"Unfinished or paused runs: {unfinished_count}. They are in the curves, but have "
                "no final return."
            )

        if runs["sweep"].notna().any() and len(self.groups) > runs["method"].nunique():
            yield (
                "Selection bias: the best of a sweep's many trials has an optimistic score, except "
                "on unseen seeds."
            )
