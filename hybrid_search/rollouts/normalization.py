"""Standardization and clipping of features in NumPy, as the inference kernel does it."""

import numpy as np

from hybrid_search.rollouts.policy_params import PolicyParams


def normalize_features(features: np.ndarray, policy: PolicyParams) -> np.ndarray:
    """Standardize and clip `[..., feature_dim]` features.

    Beyond the limit c, the soft clip maps a standardized value z to ±c (1 + log(|z| / c)). That
    continues the identity smoothly, keeps outliers small, and maps no two values to the same one.
    """
    mean, inv_std = policy.observation_scaling[:, : features.shape[-1]]
    limit = policy.observation_clip
    standardized = (features - mean) * inv_std
    magnitudes = np.abs(standardized)
    if magnitudes.max(initial=0) <= limit:
        return standardized
    clipped = standardized.clip(-limit, limit)
    if not policy.architecture.observation.has_soft_clip:
        return clipped
    return clipped * (1 + np.log(np.maximum(magnitudes / limit, 1)))
