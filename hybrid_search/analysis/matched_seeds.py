"""Compares samples that have different seeds, on the seeds that they share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean

type SeedScores = Mapping[int, float]
"""The score of each run of one configuration, by seed."""


def find_shared_seeds(samples: Iterable[Collection[int]]) -> set[int]:
    """Return the seeds that occur in every sample that is not empty."""
    seed_sets = [set(sample) for sample in samples if sample]
    return set.intersection(*seed_sets) if seed_sets else set()


def match_seeds(samples: Sequence[SeedScores], seed_count: int | None = None) -> list[list[float]]:
    """Reduce the samples to equally many scores.

    Each sample keeps the shared seeds first. If those are too few, as for experiments on disjoint
    seeds, it also keeps its lowest other seeds.

    Args:
        samples: At least one sample. None may be empty.
        seed_count: The number of scores to keep. The default is the size of the smallest sample.
    """
    shared_seeds = find_shared_seeds(samples)
    seed_count = seed_count or min(map(len, samples))
    matched_samples = []
    for sample in samples:
        seeds = sorted(sample, key=lambda seed: (seed not in shared_seeds, seed))
        matched_samples.append([sample[seed] for seed in seeds[:seed_count]])
    return matched_samples


def rank_on_matched_seeds[Key](samples: Mapping[Key, SeedScores]) -> list[Key]:
    """Return the keys by descending mean, such that every comparison uses matched seeds.

    The samples are ordered once for each sample size, among those that have at least that many
    seeds. The next key is that of the smallest sample which leads the order of its own size. A
    small sample therefore never decides between two larger ones. Ties keep the order of `samples`.
    """
    seed_counts = sorted({len(sample) for sample in samples.values()})
    orders = {seed_count: _order_on_seed_count(samples, seed_count) for seed_count in seed_counts}
    ranking = []
    for _ in samples:
        leaders = ((next(iter(order)), count) for count, order in orders.items() if order)
        best_key = next(key for key, seed_count in leaders if len(samples[key]) == seed_count)
        ranking.append(best_key)
        for order in orders.values():
            order.pop(best_key, None)
    return ranking


def _order_on_seed_count[Key](
    samples: Mapping[Key, SeedScores], seed_count: int
) -> dict[Key, None]:
    """Return, as an ordered set, the keys with at least `seed_count` seeds by descending mean."""
    keys = [key for key in samples if len(samples[key]) >= seed_count]
    matched_samples = match_seeds([samples[key] for key in keys])
    means = dict(zip(keys, map(fmean, matched_samples), strict=True))
    # Among equal means, a sample with further seeds comes first, so that they break the tie.
    keys.sort(key=lambda key: (-means[key], len(samples[key]) == seed_count))
    return dict.fromkeys(keys)
