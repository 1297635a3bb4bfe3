"""Separable CMA-ES (Ros and Hansen, 2008), with the learning rates of the `cmaes` package.

The symbols are those of Hansen's tutorial, "The CMA Evolution Strategy" (2016).
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.es.base import DiagonalGaussianEs, compute_weighted_noise_sum
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import RecombineSettings
from hybrid_search.settings.optimizer import OptimizerSettings

_MIN_STD = 1e-12
_MAX_LOG_STEP_SIZE_CHANGE = 1
"""Candidates that PPO has trained can lie far outside the search distribution."""


@dataclass(frozen=True, kw_only=True)
class CmaConstants:
    """The constants of sep-CMA-ES for one dimension and population size.

    Attributes:
        weights: The recombination weights, from the best candidate to the worst.
        mu_eff: The variance effective selection mass.
        c_sigma: The learning rate of the step size's evolution path.
        d_sigma: The damping of the step size.
        c_c: The learning rate of the covariance's evolution path.
        c_1: The learning rate of the rank-one update.
        c_mu: The learning rate of the rank-μ update.
        chi_n: The expected norm of a standard normal vector.
    """

    weights: np.ndarray
    mu_eff: float
    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float
    chi_n: float

    @classmethod
    def from_sizes(cls, dimension: int, population_size: int) -> Self:
        """Compute the constants for `dimension` parameters and `population_size` candidates."""
        parent_count = population_size // 2
        weights = np.log((parent_count + 1) / np.arange(1, population_size + 1)).clip(min=0)
        weights /= weights.sum()
        mu_eff = 1 / (weights**2).sum()
        c_sigma = (mu_eff + 2) / (dimension + mu_eff + 3)
        c_1 = 2 / ((dimension + 1.3) ** 2 + mu_eff)
        rank_mu_term = (1 - 1 / mu_eff) * min(1, (2 * mu_eff - 1) / ((dimension + 2) ** 2 + mu_eff))
        full_covariance_rate = 2 / mu_eff / (dimension + math.sqrt(2)) ** 2 + rank_mu_term
        return cls(
            weights=weights,
            mu_eff=mu_eff,
            c_sigma=c_sigma,
            d_sigma=1 + c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (dimension + 1)) - 1),
            c_c=4 / (dimension + 4),
            c_1=c_1,
            c_mu=min((dimension + 2) / 3 * full_covariance_rate, 1 - c_1),
            chi_n=math.sqrt(dimension) * (1 - 1 / (4 * dimension) + 1 / (21 * dimension**2)),
        )


class SeparableCma(DiagonalGaussianEs):
    """CMA-ES with a diagonal covariance matrix C. Its `std` is the step size times √C."""

    def __init__(
        self,
        context: RunContext,
        settings: RecombineSettings,
        optimizer_settings: OptimizerSettings,
    ) -> None:
        super().__init__(context, settings, optimizer_settings)
        self._constants = CmaConstants.from_sizes(self.std.numel(), settings.population)
        self._step_size_path = torch.zeros_like(self.std)
        self._covariance_path = torch.zeros_like(self.std)
        self._step_size = self._sigma
        self._generation = 0

    def _assign_weights(self, fitness: np.ndarray) -> np.ndarray:
        """Return each candidate's recombination weight. Ties get the mean of their weights."""
        _, tie_groups, group_sizes = np.unique(-fitness, return_inverse=True, return_counts=True)
        group_starts = group_sizes.cumsum() - group_sizes
        group_weights = np.add.reduceat(self._constants.weights, group_starts) / group_sizes
        return group_weights[tie_groups]

    def _update_path(self, path: Tensor, rate: float, step: Tensor) -> None:
        """Update an evolution path in place: p ← (1 - c) p + √(c (2 - c) μ_eff) step."""
        step_factor = math.sqrt(rate * (2 - rate) * self._constants.mu_eff)
        path.mul_(1 - rate).add_(step, alpha=step_factor)

    def adapt_distribution(self, mean: Tensor, population: Tensor, fitness: np.ndarray) -> Tensor:
        """Update the paths, the covariance and the step size, and return the change of the mean."""
        constants = self._constants
        weights = self._assign_weights(fitness)
        mean_update = compute_weighted_noise_sum(mean, population, weights)
        self._generation += 1

        self._update_path(self._step_size_path, constants.c_sigma, mean_update / self.std)
        relative_path_length = self._step_size_path.norm().item() / constants.chi_n
        bias_correction = math.sqrt(1 - (1 - constants.c_sigma) ** (2 * (self._generation + 1)))
        # h_σ stalls the covariance's path while the step size is growing quickly.
        is_stalled = relative_path_length / bias_correction >= 1.4 + 2 / (mean.numel() + 1)
        h_sigma = 0.0 if is_stalled else 1.0
        normalized_update = mean_update * (h_sigma / self._step_size)
        self._update_path(self._covariance_path, constants.c_c, normalized_update)

        delta_h_sigma = (1 - h_sigma) * constants.c_c * (2 - constants.c_c)
        decay = 1 - constants.c_1 * (1 - delta_h_sigma) - constants.c_mu
        variance = decay * self.std.square()
        variance += constants.c_1 * (self._step_size * self._covariance_path).square()
        variance += constants.c_mu * self._compute_weighted_square_sum(mean, population, weights)

        log_step_size_change = constants.c_sigma / constants.d_sigma * (relative_path_length - 1)
        step_size_factor = math.exp(min(log_step_size_change, _MAX_LOG_STEP_SIZE_CHANGE))
        self._step_size *= step_size_factor
        self.std = (step_size_factor * variance.sqrt()).clamp(min=_MIN_STD)
        return mean_update

    def state_dict(self) -> StateDict:
        """Return the standard deviations, evolution paths, step size and generation count."""
        return super().state_dict() | {
            "step_size_path": self._step_size_path,
            "covariance_path": self._covariance_path,
            "step_size": self._step_size,
            "generation": self._generation,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        super().load_state_dict(state)
        load_array(state, "step_size_path", self._step_size_path)
        load_array(state, "covariance_path", self._covariance_path)
        self._step_size = state["step_size"]
        self._generation = state["generation"]
