"""Start-up trials near the defaults, which replace an Optuna sampler's uniformly random ones.

In a sweep of a few dozen trials most are start-up trials, and most of a wide search space is far
worse than the defaults.
"""

import itertools

from hybrid_search.analysis.objectives import get_tie_break_key
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.space.offsets import OffsetEncoder
from hybrid_search.sweep.space.search_space import SearchSpace

_SAMPLES_PER_TRIAL = 3


def sample_near_defaults(space: SearchSpace, count: int, seed: int | None) -> list[TrialParams]:
    """Sample random trials and keep those nearest to the defaults of their own algorithm.

    Args:
        space: The search space.
        count: The maximum number of trials to return.
        seed: The seed of the random sampler.

    Returns:
        Distinct trials in order of increasing distance.
    """
    encoder = OffsetEncoder(space)

    def compute_mean_squared_offset(params: TrialParams) -> float:
        offsets = encoder.compute_offsets(params, params.keys() - space.conditioning_keys)
        return sum(offset**2 for offset in offsets.values()) / len(params)

    samples = itertools.islice(space.sample_params(seed), _SAMPLES_PER_TRIAL * count)
    valid_samples = {
        get_tie_break_key(params): params
        for params in samples
        if not isinstance(space.get_base_config(params), str)
    }
    return sorted(valid_samples.values(), key=compute_mean_squared_offset)[:count]
