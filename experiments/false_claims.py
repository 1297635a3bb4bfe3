"""How often a report finds a significant difference between equal algorithms.

Each cell has the highest false positive rate over `DISTRIBUTIONS`, and in parentheses the rate at
which a true difference of three standard deviations is detected.
"""

from collections.abc import Callable

import numpy as np

from hybrid_search.analysis.statistics.significance import (
    compare_best_to_others,
    compare_to_baseline,
)
from hybrid_search.analysis.tables import to_markdown

type ReturnSampler = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]
"""Samples returns of shape `[configurations, seeds]`. Every configuration has the same mean."""

REPORT_COUNT = 1000
TRUE_DIFFERENCE = 3
DISTRIBUTIONS: dict[str, ReturnSampler] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "bimodal": lambda rng, shape: rng.integers(2, size=shape) + 0.01 * rng.normal(size=shape),
    "capped with rare drops": lambda rng, shape: np.where(
        rng.random(shape) < 0.3, -rng.random(shape), 0.0
    ),
    "unequal variances": lambda rng, shape: (
        rng.normal(size=shape) * np.geomspace(5, 1, shape[0])[:, None]
    ),
}


def has_significant_claim(scores: np.ndarray) -> bool:
    """Return whether a report calls a comparison with the baseline, or its winner, significant."""
    comparisons = compare_to_baseline([(other, scores[0]) for other in scores[1:]])
    if any(comparison.significance == "yes" for comparison in comparisons):
        return True
    best_scores, *other_scores = sorted(scores, key=np.mean, reverse=True)
    return all(compare_best_to_others([(best_scores, other)]) == ["yes"] for other in other_scores)


def estimate_claim_rate(
    distribution: str,
    configuration_count: int,
    seed_count: int,
    report_count: int = REPORT_COUNT,
    true_difference: float = 0,
) -> float:
    """Return the fraction of simulated reports that claim a significant difference.

    The last configuration's mean is higher than the others' by `true_difference`.
    """
    rng = np.random.default_rng([configuration_count, seed_count])
    claim_count = 0
    for _ in range(report_count):
        scores = DISTRIBUTIONS[distribution](rng, (configuration_count, seed_count))
        scores[-1] += true_difference
        if has_significant_claim(scores):
            claim_count += 1
    return claim_count / report_count


def main() -> None:
    table = []
    for configuration_count in (2, 5, 15):
        row: dict[str, object] = {"Configurations": configuration_count}
        for seed_count in (2, 3, 5, 10):
            false_positive_rate = max(
                estimate_claim_rate(distribution, configuration_count, seed_count)
                for distribution in DISTRIBUTIONS
            )
            detection_rate = estimate_claim_rate(
                "normal", configuration_count, seed_count, true_difference=TRUE_DIFFERENCE
            )
            row[f"{seed_count} seeds"] = f"{false_positive_rate:.1%} ({detection_rate:.0%})"
        table.append(row)
    print(to_markdown(table))


if __name__ == "__main__":
    main()
