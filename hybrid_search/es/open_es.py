"""OpenAI's evolution strategy (Salimans et al., 2017), which is the default ES update."""

import numpy as np
from torch import Tensor

from hybrid_search._utils.state import StateDict
from hybrid_search.es.base import Strategy, compute_weighted_noise_sum
from hybrid_search.es.fitness_shaping import shape_fitness
from hybrid_search.learners import optimizers
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import RecombineSettings
from hybrid_search.settings.optimizer import OptimizerSettings


def estimate_gradient(
    mean: Tensor, population: Tensor, weights: np.ndarray, sigma2: float
) -> Tensor:
    """Estimate the gradient of the expected fitness: 1/(kσ) Σ w_i ε_i, with ε_i = (θ_i - θ)/σ.

    This is equation 8 of the paper that docs/results/paper.md reproduces.

    Args:
        mean: The mean θ, of shape `[1, P]`.
        population: The k candidates θ_i, of shape `[k, P]`.
        weights: The shaped fitness w_i, of shape `[k]`.
        sigma2: The variance σ² of the noise.

    Returns:
        The estimate, of shape `[1, P]`.
    """
    return compute_weighted_noise_sum(mean, population, weights / (len(weights) * sigma2))


class OpenEs(Strategy):
    """Samples with a fixed variance, and follows the estimated gradient with an optimizer."""

    def __init__(
        self,
        context: RunContext,
        settings: RecombineSettings,
        optimizer_settings: OptimizerSettings,
    ) -> None:
        super().__init__(context, settings, optimizer_settings)
        self._optimizer_state = optimizers.OptimizerState(
            optimizer_settings.name, 1, context.architecture.param_count, context.device
        )

    def compute_update(
        self, mean: Tensor, population: Tensor, fitness: np.ndarray, lr: float
    ) -> Tensor:
        """Return the ES update: one optimizer step of gradient ascent on the shaped fitness."""
        weights = shape_fitness(fitness, self._settings.shaping)
        gradient = estimate_gradient(mean, population, weights, self._settings.sigma2)
        state = self._optimizer_state
        state.step_count += 1
        hyperparams = optimizers.compute_hyperparams(self._optimizer_settings, lr, state.step_count)
        # The optimizer returns what descent would subtract. Its rule is an odd function of the
        # gradient, so adding that value ascends.
        return optimizers.compute_update(
            self._optimizer_settings.name, gradient, state.moments, hyperparams
        )

    def state_dict(self) -> StateDict:
        """Return the optimizer's state."""
        return {"optimizer": self._optimizer_state.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the optimizer's state."""
        self._optimizer_state.load_state_dict(state["optimizer"])
