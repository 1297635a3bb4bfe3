"""The disjoint ranges of env seeds for training, periodic evaluation and final evaluation.

Each range is `(low, high)` with `high` excluded, and lies within the 31 bits that EnvPool accepts.
A rollout sampler counts up from a training seed, so a gap follows the training range.
"""

import numpy as np

TRAINING_SEED_RANGE = (0, 2**29)
EVALUATION_SEED_RANGE = (2**30, 2**30 + 2**29)
FINAL_SEED_RANGE = (2**30 + 2**29, 2**31 - 64)


def sample_final_seeds(seed: int, episode_count: int) -> np.ndarray:
    """Return the env seeds of a final evaluation, `[episode_count]`, as a function of `seed`."""
    return np.random.default_rng(seed).integers(*FINAL_SEED_RANGE, episode_count)
