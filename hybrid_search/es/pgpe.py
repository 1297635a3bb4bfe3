"""PGPE (Sehnke et al., 2010) with the ClipUp optimizer (Toklu et al., 2020)."""

import numpy as np
import torch
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.es.base import DiagonalGaussianEs, compute_weighted_noise_sum
from hybrid_search.es.fitness_shaping import compute_centered_ranks
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import RecombineSettings
from hybrid_search.settings.optimizer import OptimizerSettings

# Toklu et al. recommend these values.
_RADIUS_TO_MAX_SPEED_RATIO = 15
_MOMENTUM = 0.9
_STD_LEARNING_RATE = 0.1
_MAX_RELATIVE_STD_CHANGE = 0.2


class Pgpe(DiagonalGaussianEs):
    """Follows the gradient of the expected rank for both the mean and the standard deviations."""

    def __init__(
        self,
        context: RunContext,
        settings: RecombineSettings,
        optimizer_settings: OptimizerSettings,
    ) -> None:
        super().__init__(context, settings, optimizer_settings)
        self._velocity = torch.zeros_like(self.std)
        initial_radius = self.std.norm().item()
        self._max_speed = initial_radius / _RADIUS_TO_MAX_SPEED_RATIO

    def adapt_distribution(self, mean: Tensor, population: Tensor, fitness: np.ndarray) -> Tensor:
        """Take a clipped gradient step on `std`, and return ClipUp's velocity for the mean."""
        weights = compute_centered_ranks(fitness) / len(fitness)

        square_sum = self._compute_weighted_square_sum(mean, population, weights)
        std_change = _STD_LEARNING_RATE * square_sum / self.std
        max_std_change = _MAX_RELATIVE_STD_CHANGE * self.std
        self.std += std_change.clamp(-max_std_change, max_std_change)

        gradient = compute_weighted_noise_sum(mean, population, weights)
        direction = torch.nn.functional.normalize(gradient)
        self._velocity.mul_(_MOMENTUM).add_(direction, alpha=self._max_speed / 2)
        clip_factor = (self._max_speed / self._velocity.norm()).clamp(max=1)
        return self._velocity.mul_(clip_factor)

    def state_dict(self) -> StateDict:
        """Return the standard deviations and the velocity."""
        return super().state_dict() | {"velocity": self._velocity}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the standard deviations and the velocity."""
        super().load_state_dict(state)
        load_array(state, "velocity", self._velocity)
