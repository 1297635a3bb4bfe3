"""Augmented random search (Mania et al., 2018)."""

import numpy as np
from torch import Tensor

from hybrid_search.es.base import Strategy, compute_weighted_noise_sum


class Ars(Strategy):
    """ARS with mirrored sampling, on the better half of the sampled directions."""

    def compute_update(
        self, mean: Tensor, population: Tensor, fitness: np.ndarray, lr: float
    ) -> Tensor:
        """Return α / (b σ_R) Σ (r⁺ - r⁻) δ over the best b directions δ (algorithm 2, line 7).

        σ_R is the standard deviation of the 2b returns that enter the sum.
        """
        # Row 0 holds each direction's return r⁺, and row 1 the return r⁻ of its mirror image.
        paired_fitness = fitness.reshape(2, -1)
        top_count = max(1, paired_fitness.shape[1] // 2)
        top_directions = np.argsort(-paired_fitness.max(0), kind="stable")[:top_count]
        top_fitness = paired_fitness[:, top_directions]
        denominator = top_count * top_fitness.std(ddof=1)

        weights = np.zeros_like(paired_fitness)
        if denominator:
            weights[:, top_directions] = (top_fitness - top_fitness.mean()) / denominator
        return compute_weighted_noise_sum(mean, population, weights.ravel() * lr / self._sigma)
